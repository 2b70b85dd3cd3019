"""Choosing how the reverse sweep gets the values of the forward sweep that it needs.

Cheap arithmetic is done again, and memory that still holds what it did is read again. The rest is saved,
at the fewest bytes: that is a minimum cut between what is needed and what cannot be computed again.

Memory that is overwritten can also be put back as it was, write by write. That is chosen for an array that
is read in deeper loops than it is written in, as in a factorization.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbtensor._njit.formulas import CHEAP, unordered_add
from nbtensor._njit.program import WRITES, Block, Kind, Op, Program, Space, Value

ITERATIONS = 16  # that each loop is taken to have


class Plan(NamedTuple):
    saved: list[Value]
    reloaded: set[Op]


def frame_of(block: Block) -> Block:
    """The body of the loop around it, or else of the program."""
    return next(outer for outer in block.outward() if outer.is_body or outer.parent is None)


def is_replayed(value: Value) -> bool:
    """Whether the reverse sweep has it from running a checkpointed iteration again."""
    loop = frame_of(value.block).owner
    return loop is not None and loop.detail.is_checkpointed and value.op is not None


def is_cheap(op: Op) -> bool:
    """It must also give the same bits each time, or the sweeps could take different branches."""
    if op.kind is Kind.COMPUTE:
        return op.detail.name in CHEAP and op.detail.primitive is not unordered_add.primitive
    return op.kind in (Kind.INDEX, Kind.POINTER)


class Timeline:
    """Which reads and writes of a forward sweep may follow which."""

    def __init__(self, program: Program) -> None:
        self.positions: dict[Op, int] = {}  # within their blocks
        self.writers: dict[Space, list[Op]] = collections.defaultdict(list)
        self._times: dict[Op, int] = {}  # all ops within one loop count as at the same time
        self._first_reads: dict[Space, int] = {}
        self._written: dict[Op, set[Space]] = {}
        self._visit(program.body, None)

    def _visit(self, block: Block, time: int | None) -> set[Space]:
        for position, op in enumerate(block.ops):
            self.positions[op] = position
            now = self._times[op] = len(self._times) if time is None else time
            for pointer in op.reads:
                self._first_reads.setdefault(pointer.space, now)
            for pointer in op.writes:
                self.writers[pointer.space].append(op)
            inner = [self._visit(part, now if op.kind is Kind.LOOP else time) for part in op.blocks]
            self._written[op] = {pointer.space for pointer in op.writes}.union(*inner)
        return set().union(*map(self._written.__getitem__, block.ops))

    def is_overwritten(self, reader: Op, space: Space) -> bool:
        return bool(self.writers[space]) and self._times[self.writers[space][-1]] >= self._times[reader]

    def destructive(self, space: Space) -> list[Op]:
        """The writes that may follow a read. A product adds to zeros that have just been written."""
        first = self._first_reads.get(space, math.inf)
        return [op for op in self.writers[space] if op.kind in WRITES and self._times[op] >= first]

    def lasts(self, load: Op, position: int) -> bool:
        """Whether its memory is untouched up to and including the op at this position of its block."""
        later = load.block.ops[self.positions[load] + 1 : position + 1]
        return not any(load.inputs[0].space in self._written[op] for op in later)

    def position_in(self, outer: Block, inner: Block) -> int:
        return next(self.positions[block.owner] for block in inner.outward() if block.parent is outer)


def worth_restoring(timeline: Timeline, needs: dict[Value, int]) -> set[Space]:
    found = set()
    for value in _operands(timeline, needs, None):
        if (op := value.op) is not None and op.kind is Kind.LOAD:
            space = op.inputs[0].space
            depths = [writer.block.depth for writer in timeline.destructive(space)]
            if timeline.is_overwritten(op, space) and op.block.depth > max(depths, default=math.inf):
                found.add(space)
    return found


def plan(timeline: Timeline, needs: dict[Value, int], restored: set[Space]) -> Plan:
    """`needs` gives each value the position, in its block, of the last op whose reverse needs it."""
    operands = _operands(timeline, needs, restored)
    saved = _minimum_cut([x for x in needs if x in operands], operands)
    loads = [x.op for x, own in operands.items() if own is not None and x.op.kind is Kind.LOAD]
    return Plan(sorted(saved, key=lambda x: x.number), set(loads))


def _is_free(value: Value) -> bool:
    if value.block is None or is_replayed(value):
        return True
    return value.op is None and (value.block.owner is None or value is value.block.parameters[0])


def _operands(
    timeline: Timeline, needs: dict[Value, int], restored: set[Space] | None
) -> dict[Value, list[Value] | None]:
    """What each value on the way is computed again from, or None if it cannot be.

    With None for `restored`, every load is followed.
    """
    needs, found = dict(needs), dict[Value, Any]()
    pending = [(-x.number, x) for x in needs if not _is_free(x)]
    heapq.heapify(pending)
    while pending:
        op = (value := heapq.heappop(pending)[1]).op
        if op is not None and op.kind is Kind.LOAD:
            space = op.inputs[0].space
            repeats = restored is None or not timeline.is_overwritten(op, space)
            repeats = repeats or (space in (restored or ()) and timeline.lasts(op, needs[value]))
        else:
            repeats = op is not None and is_cheap(op)
        found[value] = [x for x in op.inputs if not _is_free(x)] if repeats else None
        for x in found[value] or ():
            position = needs[value] if x.block is value.block else timeline.position_in(x.block, value.block)
            if x not in needs:
                heapq.heappush(pending, (-x.number, x))
            needs[x] = max(position, needs.get(x, 0))
    return found


def _minimum_cut(needed: list[Value], operands: dict[Value, list[Value] | None]) -> list[Value]:
    """Of all the cheapest cuts, the one nearest to what is needed, since that leaves the least to compute.

    Each value is two nodes, with its cost as the capacity between them.
    """
    capacity: dict[Any, dict[Any, float]] = collections.defaultdict(dict)
    for value, own in operands.items():
        cost = (8 if value.space else value.dtype.itemsize) * ITERATIONS**value.block.depth
        capacity[value, 0][value, 1] = cost
        capacity[value, 1] = dict.fromkeys([None] if own is None else [(x, 0) for x in own], math.inf)

    def reached(starts: Iterable[Any]) -> dict[Any, Any]:
        previous = dict.fromkeys(queue := list(starts))
        for node in queue:  # which grows meanwhile
            for following, room in capacity[node].items():
                if room and following not in previous:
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
