"""Mixed-precision allocation: one option per layer, for the least total cost within a size budget."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# The most partial solutions to keep after each layer. More are slower but nearer the optimum, and the result
# is exact if there are no more distinct total sizes than this.
MAX_STATES = 1 << 14


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], budget: int) -> list[int]:
    """Return the index of the option chosen for each layer. The smallest options must fit in `budget`.

    This is a multiple-choice knapsack problem, solved by dynamic programming. After each layer, only the
    Pareto frontier of (total size, total cost) is kept.
    """
    slack = min(budget, sum(map(max, sizes))) - sum(map(min, sizes))
    used, cost, frontiers = np.zeros(1, np.int64), np.zeros(1), []
    for layer_sizes, layer_costs in zip(sizes, costs, strict=True):
        used = np.add.outer(used, np.subtract(layer_sizes, min(layer_sizes))).ravel()
        cost = np.add.outer(cost, layer_costs).ravel()
        frontier = np.lexsort((cost, used))
        frontier = frontier[used[frontier] <= slack]
        # A state stays only if it is cheaper than every smaller one.
        frontier = frontier[np.append(True, cost[frontier[1:]] < np.minimum.accumulate(cost[frontier])[:-1])]
        if len(frontier) > MAX_STATES:
            # Thin the frontier to its smallest state, and the cheapest in each range of sizes.
            ranges = np.append(-1, used[frontier[1:]] * MAX_STATES // slack)
            frontier = frontier[np.append(ranges[:-1] != ranges[1:], True)]
        used, cost = used[frontier], cost[frontier]
        frontiers.append(frontier.astype(np.int32))
    state, chosen = -1, []  # backtrack from the last state, which is the cheapest
    for frontier, layer_sizes in zip(reversed(frontiers), reversed(sizes), strict=True):
        state, option = divmod(int(frontier[state]), len(layer_sizes))
        chosen.append(option)
    return chosen[::-1]
