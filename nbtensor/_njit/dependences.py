"""Dependence analysis: how the iterations of a parallel loop can safely write to the same buffers."""

from __future__ import annotations

import collections
import itertools

from nbtensor._njit.program import PRIVATE, WRITES, Op, Opcode, Ownership, Value

# The largest dependence distance, in iterations, that red-black ordering handles. Chunks must be at least
# that long, so a larger limit leaves fewer of them.
MAX_RED_BLACK_DISTANCE = 8


class Dependences:
    """The strategy for each buffer that a parallel loop writes.

    A buffer needs nothing if each iteration owns a slice of it. Iterations may also add to the same elements,
    as the reverse of a shared load does. If only neighbouring iterations collide, the even tasks run before
    the odd ones (red-black ordering). Otherwise the buffer is privatized: each task adds to its own copy.
    """

    def __init__(self, loop: Op) -> None:
        self.serial_reason: str | None = None  # why the loop must stay serial, if it must
        self.red_black: list[Value] = []  # the buffers that need red-black ordering
        self.copied: list[Value] = []  # the buffers that are privatized
        self.distinct: list[tuple[Value, Value]] = []  # pairs of pointers that must differ at run time
        # The minimum length of a chunk. It is enough for any subset of the accesses that a sweep keeps.
        self.reach = 1
        self._loop = loop
        accesses = _accesses(loop)
        written = [x for x, ops in accesses.items() if any(op.writes for op in ops)]
        for pointer, ops in accesses.items():
            self._choose_strategy(pointer, ops)
        for x, y in itertools.product(written, accesses):
            if x.alias_set is y.alias_set and loop.blocks[0].holds(y):
                self.serial_reason = (
                    f"{array_name(y)} may share memory with an array that other iterations use"
                )
            elif x.alias_set is y.alias_set and x is not y:
                self.distinct.append((x, y))

    def _choose_strategy(self, pointer: Value, ops: list[Op]) -> None:
        kinds, offsets = {op.kind for op in ops}, _offsets(self._loop, ops, False)
        reach = min((_span(own) for own in offsets if len(own) == len(ops)), default=None)
        self.reach = max([self.reach, *(min(_span(own), MAX_RED_BLACK_DISTANCE) for own in offsets)])
        if reach == 0 or kinds == {Opcode.LOAD}:
            return
        if kinds == {Opcode.ADD_TO}:
            is_local = reach is not None and reach <= MAX_RED_BLACK_DISTANCE
            (self.red_black if is_local else self.copied).append(pointer)
        else:
            self.serial_reason = f"an iteration may use elements of {array_name(pointer)} that another writes"


def array_name(pointer: Value) -> str:
    """Return how a message refers to a buffer."""
    return f"`{pointer.name}`" if pointer.name else "an array"


def trust_prange(loop: Op) -> None:
    """Tag accesses as owned where the analysis cannot tell, since `prange` promises independent iterations.

    That applies to a buffer that is only stored to, or that is stored to and otherwise accessed at a single
    index that depends on the counter. The accesses of the derivatives inherit the tag.
    """
    promise = frozenset({Ownership(loop.detail.parallel, (), 0)})
    for ops in _accesses(loop).values():
        spreads = [len({*own}) for own in _offsets(loop, ops, True) if len(own) == len(ops)]
        stores = [op.kind is Opcode.STORE for op in ops]
        if (all(stores) and not spreads) or (any(stores) and 1 in spreads):
            for op in ops:
                op.detail |= promise


def _accesses(loop: Op) -> dict[Value, list[Op]]:
    found = collections.defaultdict(list)
    for op in loop.blocks[0].walk():
        if op.kind in (Opcode.LOAD, *WRITES) and op.detail != PRIVATE:
            found[op.inputs[0]].append(op)
    return found


def _offsets(loop: Op, ops: list[Op], may_wrap: bool) -> list[list[int]]:
    """For each axis that some of `ops` index by the loop's counter, return the offsets of those ops."""
    found = collections.defaultdict(list)
    for op in ops:
        tags = [x for x in op.detail if x.loop == loop.detail.parallel and x.may_wrap <= may_wrap]
        for axis, offset in {x.axis: x.offset for x in tags}.items():
            found[axis].append(offset)
    return [*found.values()]


def _span(offsets: list[int]) -> int:
    """Return the largest distance between colliding iterations.

    A negative offset may wrap around to the end.
    """
    return max(*offsets, 0) - min(offsets)
