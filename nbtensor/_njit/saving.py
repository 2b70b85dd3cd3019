"""Choosing which forward values the reverse sweep saves, and which it recomputes.

Cheap arithmetic is recomputed, and memory that has not been overwritten is loaded again. The other values are
saved. A minimum cut between the needed values and those that cannot be recomputed finds the fewest bytes to
save, as in Enzyme.

Overwritten memory can also be restored, by undoing each write. That is chosen for an array that is read in
deeper loops than it is written in, as in a matrix factorization.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbtensor._njit.program import WRITES, AliasSet, Block, LoopProgram, Op, Opcode, Value

ASSUMED_TRIP_COUNT = 16  # the trip count that the cost model assumes for every loop


class SavingPlan(NamedTuple):
    """The values to save on the stack, and the loads that the reverse sweep may repeat."""

    saved: list[Value]
    reloaded: set[Op]


def enclosing_body(block: Block) -> Block:
    """Return the body of the innermost loop that contains `block`, or else the body of the program."""
    return next(outer for outer in block.outward() if outer.is_body or outer.parent is None)


def is_replayed(value: Value) -> bool:
    """Return whether the reverse sweep gets `value` by recomputing a checkpointed iteration."""
    loop = enclosing_body(value.block).owner
    return loop is not None and loop.detail.is_checkpointed and value.op is not None


def is_cheap(op: Op) -> bool:
    """Return whether `op` is worth recomputing.

    It must also give the same bits each time, or else the two sweeps could take different branches.
    """
    if op.kind is Opcode.COMPUTE:
        return op.detail.cheap
    return op.kind in (Opcode.INDEX, Opcode.POINTER)


class Timeline:
    """The order of a forward sweep's reads and writes, which shows whether memory may be overwritten."""

    def __init__(self, program: LoopProgram) -> None:
        self.positions: dict[Op, int] = {}  # the index of each op within its block
        self.writers: dict[AliasSet, list[Op]] = collections.defaultdict(list)
        self._times: dict[Op, int] = {}  # all ops within one loop have the same time
        self._first_reads: dict[AliasSet, int] = {}
        self._written: dict[Op, set[AliasSet]] = {}
        self._visit(program.body, None)

    def _visit(self, block: Block, time: int | None) -> set[AliasSet]:
        for position, op in enumerate(block.ops):
            self.positions[op] = position
            now = self._times[op] = len(self._times) if time is None else time
            for pointer in op.reads:
                self._first_reads.setdefault(pointer.alias_set, now)
            for pointer in op.writes:
                self.writers[pointer.alias_set].append(op)
            inner = [self._visit(part, now if op.kind is Opcode.LOOP else time) for part in op.blocks]
            self._written[op] = {pointer.alias_set for pointer in op.writes}.union(*inner)
        return set().union(*map(self._written.__getitem__, block.ops))

    def is_overwritten(self, reader: Op, alias_set: AliasSet) -> bool:
        return (
            bool(self.writers[alias_set]) and self._times[self.writers[alias_set][-1]] >= self._times[reader]
        )

    def destructive(self, alias_set: AliasSet) -> list[Op]:
        """Return the writes that may follow a read. Matrix products are left out: they add to fresh zeros."""
        first = self._first_reads.get(alias_set, math.inf)
        return [op for op in self.writers[alias_set] if op.kind in WRITES and self._times[op] >= first]

    def is_unchanged(self, load: Op, position: int) -> bool:
        """Return whether no op after `load` in its block, through `position`, writes to its memory."""
        later = load.block.ops[self.positions[load] + 1 : position + 1]
        return not any(load.inputs[0].alias_set in self._written[op] for op in later)

    def position_in(self, outer: Block, inner: Block) -> int:
        """Return the position in `outer` of the op that contains `inner`."""
        return next(self.positions[block.owner] for block in inner.outward() if block.parent is outer)


def worth_restoring(timeline: Timeline, needs: dict[Value, int]) -> set[AliasSet]:
    """Return the overwritten alias sets that are read in deeper loops than they are written in."""
    found = set()
    for value in _operands(timeline, needs, None):
        if (op := value.op) is not None and op.kind is Opcode.LOAD:
            alias_set = op.inputs[0].alias_set
            depths = [writer.block.depth for writer in timeline.destructive(alias_set)]
            if timeline.is_overwritten(op, alias_set) and op.block.depth > max(depths, default=math.inf):
                found.add(alias_set)
    return found


def plan(timeline: Timeline, needs: dict[Value, int], restored: set[AliasSet]) -> SavingPlan:
    """Choose what to save. `needs` maps each value to the position of the last op whose reverse uses it."""
    operands = _operands(timeline, needs, restored)
    saved = _minimum_cut([x for x in needs if x in operands], operands)
    loads = [x.op for x, own in operands.items() if own is not None and x.op.kind is Opcode.LOAD]
    return SavingPlan(sorted(saved, key=lambda x: x.number), set(loads))


def _is_free(value: Value) -> bool:
    """Return whether `value` needs no saving: it is a constant, an argument or a counter, or is replayed."""
    if value.block is None or is_replayed(value):
        return True
    return value.op is None and (value.block.owner is None or value is value.block.parameters[0])


def _operands(
    timeline: Timeline, needs: dict[Value, int], restored: set[AliasSet] | None
) -> dict[Value, list[Value] | None]:
    """Map each needed value, transitively, to the values that recompute it, or to None if none can.

    With `restored=None`, every load counts as repeatable.
    """
    needs, found = dict(needs), dict[Value, Any]()
    pending = [(-x.number, x) for x in needs if not _is_free(x)]
    heapq.heapify(pending)
    while pending:
        op = (value := heapq.heappop(pending)[1]).op
        if op is not None and op.kind is Opcode.LOAD:
            alias_set = op.inputs[0].alias_set
            is_repeatable = restored is None or not timeline.is_overwritten(op, alias_set)
            is_repeatable = is_repeatable or (
                alias_set in (restored or ()) and timeline.is_unchanged(op, needs[value])
            )
        else:
            is_repeatable = op is not None and is_cheap(op)
        found[value] = [x for x in op.inputs if not _is_free(x)] if is_repeatable else None
        for x in found[value] or ():
            position = needs[value] if x.block is value.block else timeline.position_in(x.block, value.block)
            if x not in needs:
                heapq.heappush(pending, (-x.number, x))
            needs[x] = max(position, needs.get(x, 0))
    return found


def _minimum_cut(needed: list[Value], operands: dict[Value, list[Value] | None]) -> list[Value]:
    """Return the values to save, by the max-flow algorithm of Edmonds and Karp.

    Each value is split into two nodes, joined by an edge whose capacity is the cost of saving it. The sink is
    None. Of all minimum cuts, this finds the one nearest to `needed`, which leaves the least to recompute.
    """
    capacity: dict[Any, dict[Any, float]] = collections.defaultdict(dict)
    for value, own in operands.items():
        cost = (8 if value.alias_set else value.dtype.itemsize) * ASSUMED_TRIP_COUNT**value.block.depth
        capacity[value, 0][value, 1] = cost
        capacity[value, 1] = dict.fromkeys([None] if own is None else [(x, 0) for x in own], math.inf)

    def reached(starts: Iterable[Any]) -> dict[Any, Any]:
        previous = dict.fromkeys(queue := list(starts))
        for node in queue:  # a breadth-first search, so the queue grows during the loop
            for following, residual in capacity[node].items():
                if residual and following not in previous:
                    previous[following] = node
                    if following is None:
                        return previous
                    queue.append(following)
        return previous

    for value in needed:
        while None in (previous := reached([(value, 0)])):
            path = [(previous[None], None)]
            while (earlier := previous[path[-1][0]]) is not None:
                path.append((earlier, path[-1][0]))
            flow = min(capacity[x][y] for x, y in path)
            for x, y in path:
                capacity[x][y] -= flow
                capacity[y][x] = capacity[y].get(x, 0) + flow
    near = reached((value, 0) for value in needed)
    return [value for value in operands if (value, 0) in near and (value, 1) not in near]
