"""How the iterations of a parallel loop can share the buffers that they write to."""

from __future__ import annotations

import collections
import itertools

from nbtensor._njit.program import PRIVATE, WRITES, Kind, Op, Ownership, Value

FARTHEST = 8  # iterations between two that add to one element, for neighbouring pieces to take turns


class Sharing:
    """A buffer is safe as it is if each iteration owns a slice of it.

    Iterations may also add to the same elements, as the reverse of their reads does. If only neighbours do,
    odd and even pieces take turns. Otherwise each task adds to a copy of its own.
    """

    def __init__(self, loop: Op) -> None:
        self.obstacle: str | None = None  # which keeps it serial
        self.in_turns: list[Value] = []
        self.copied: list[Value] = []
        self.distinct: list[tuple[Value, Value]] = []  # pointers that must turn out to differ
        self.reach = 1  # the fewest iterations that a piece may have, whichever accesses a sweep keeps
        self._loop = loop
        accesses = _accesses(loop)
        written = [x for x, ops in accesses.items() if any(op.writes for op in ops)]
        for pointer, ops in accesses.items():
            self._admit(pointer, ops)
        for x, y in itertools.product(written, accesses):
            if x.space is y.space and loop.blocks[0].holds(y):
                self.obstacle = f"`{y.name or 'an array'}` may be an array that other iterations use"
            elif x.space is y.space and x is not y:
                self.distinct.append((x, y))

    def _admit(self, pointer: Value, ops: list[Op]) -> None:
        kinds, offsets = {op.kind for op in ops}, _offsets(self._loop, ops, False)
        reach = min((_span(own) for own in offsets if len(own) == len(ops)), default=None)
        self.reach = max([self.reach, *(min(_span(own), FARTHEST) for own in offsets)])
        if reach == 0 or kinds == {Kind.LOAD}:
            return
        if kinds == {Kind.ADD_TO}:
            (self.in_turns if reach is not None and reach <= FARTHEST else self.copied).append(pointer)
        else:
            name = pointer.name or "an array"
            self.obstacle = f"an iteration may use elements of `{name}` that another writes"


def mark_promises(loop: Op) -> None:
    """Take the user's word that iterations write elements of their own, where nothing speaks against it.

    That is for a buffer which is only assigned, or assigned and used at one index that moves with the loop.
    The mark passes to the accesses of the derivatives.
    """
    promise = frozenset({Ownership(loop.detail.parallel, (), 0)})
    for ops in _accesses(loop).values():
        spreads = [len({*own}) for own in _offsets(loop, ops, True) if len(own) == len(ops)]
        stores = [op.kind is Kind.STORE for op in ops]
        if (all(stores) and not spreads) or (any(stores) and 1 in spreads):
            for op in ops:
                op.detail |= promise


def _accesses(loop: Op) -> dict[Value, list[Op]]:
    found = collections.defaultdict(list)
    for op in loop.blocks[0].walk():
        if op.kind in (Kind.LOAD, *WRITES) and op.detail != PRIVATE:
            found[op.inputs[0]].append(op)
    return found


def _offsets(loop: Op, ops: list[Op], may_wrap: bool) -> list[list[int]]:
    """For each axis along which some of these move with the loop, the offsets of those."""
    found = collections.defaultdict(list)
    for op in ops:
        tags = [x for x in op.detail if x.loop == loop.detail.parallel and x.may_wrap <= may_wrap]
        for axis, offset in {x.axis: x.offset for x in tags}.items():
            found[axis].append(offset)
    return [*found.values()]


def _span(offsets: list[int]) -> int:
    """How far apart two iterations can be that meet. A negative offset may meet the last iterations."""
    return max(*offsets, 0) - min(offsets)
