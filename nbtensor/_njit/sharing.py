"""How the iterations of a parallel loop can share the buffers that they write to."""

from __future__ import annotations

import collections
import itertools

from nbtensor._njit.program import PRIVATE, WRITES, Kind, Op, Value

FARTHEST = 8  # iterations between two that add to one element, for neighbouring pieces to take turns


class Sharing:
    """A buffer is safe as it is if each iteration owns a slice of it, or only assigns elements of its own.

    Iterations may also add to the same elements, as the reverse of their reads does. If only neighbours do,
    odd and even pieces take turns. Otherwise each task adds to a copy of its own.
    """

    def __init__(self, loop: Op) -> None:
        self.obstacle: str | None = None  # which keeps it serial
        self.in_turns: list[Value] = []
        self.copied: list[Value] = []
        self.distinct: list[tuple[Value, Value]] = []  # pointers that must turn out to differ
        self.reach = 1  # the fewest iterations that a piece may have
        self._loop = loop
        accesses: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in loop.blocks[0].walk():
            if op.kind in (Kind.LOAD, *WRITES) and op.detail != PRIVATE:
                accesses[op.inputs[0]].append(op)
        written = [x for x, ops in accesses.items() if any(op.writes for op in ops)]
        for pointer, ops in accesses.items():
            self._admit(pointer, ops)
        for x, y in itertools.product(written, accesses):
            if x.space is y.space and loop.blocks[0].holds(y):
                self.obstacle = f"`{y.name or 'an array'}` may be an array that other iterations use"
            elif x.space is y.space and x is not y:
                self.distinct.append((x, y))

    def _admit(self, pointer: Value, ops: list[Op]) -> None:
        kinds, reach = {op.kind for op in ops}, self._reach(ops)
        is_near = reach is not None and reach <= FARTHEST
        if reach is not None and is_near:
            self.reach = max(self.reach, reach)
        if reach == 0 or kinds == {Kind.LOAD}:
            return
        if kinds == {Kind.ADD_TO}:
            (self.in_turns if is_near else self.copied).append(pointer)
        elif Kind.ADD_TO in kinds or reach is not None:
            self.obstacle = (
                f"an iteration may use elements of `{pointer.name or 'an array'}` that another writes"
            )

    def _reach(self, ops: list[Op]) -> int | None:
        """How far apart two iterations can be that meet the same element, if that is known.

        A negative offset counts from the end, where it may meet the last iterations.
        """
        tags = [{x.axis: x.offset for x in op.detail if x.loop == self._loop.detail.parallel} for op in ops]
        offsets = [[own[axis] for own in tags] for axis in tags[0] if all(axis in own for own in tags)]
        return min((max(*own, 0 if min(own) < 0 else min(own)) - min(own) for own in offsets), default=None)
