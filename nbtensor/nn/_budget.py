"""Choosing one option for each layer, for the least total cost within a total size: a knapsack problem."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

STATES = 1 << 14  # partial choices that are kept. With no more distinct total sizes, the answer is exact


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], budget: int) -> list[int]:
    """The number of each layer's option. The smallest options must fit in `budget`.

    Layer by layer, it keeps the choices so far that nothing smaller beats.
    """
    spare = min(budget, sum(map(max, sizes))) - sum(map(min, sizes))
    used, cost, steps = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_costs in zip(sizes, costs, strict=True):
        used = np.add.outer(used, np.subtract(own_sizes, min(own_sizes))).ravel()
        cost = np.add.outer(cost, own_costs).ravel()
        kept = np.lexsort((cost, used))
        kept = kept[used[kept] <= spare]
        kept = kept[np.append(True, cost[kept[1:]] < np.minimum.accumulate(cost[kept])[:-1])]
        if len(kept) > STATES:  # the smallest stays, and the best of each range of sizes
            ranges = np.append(-1, used[kept[1:]] * STATES // spare)
            kept = kept[np.append(ranges[:-1] != ranges[1:], True)]
        used, cost = used[kept], cost[kept]
        steps.append(kept.astype(np.int32))
    state, chosen = -1, []
    for kept, own_sizes in zip(reversed(steps), reversed(sizes), strict=True):
        state, option = divmod(int(kept[state]), len(own_sizes))
        chosen.append(option)
    return chosen[::-1]
