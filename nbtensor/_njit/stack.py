"""The layout of saved values on the stack, which the forward sweep fills for the reverse sweep.

Each execution of a loop has a frame, whose address is saved in the enclosing frame. A counted loop reserves
its whole frame at once. Any other loop reserves one record for each iteration, and links the records into a
list: each starts with the address of the previous one.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from nbtensor._base.dtypes import DType, int64
from nbtensor._njit.builder import ProgramBuilder
from nbtensor._njit.program import PRIVATE, ZERO, AliasSet, Block, LoopProgram, Op, Opcode, Value
from nbtensor._njit.saving import enclosing_body

MAX_TRIP_COUNT = 1 << 44  # trip counts are clamped to this, so that a frame's size cannot overflow


class FrameCursor(NamedTuple):
    """A position in the frame at `address`: one `iteration` out of `length`."""

    address: Value
    length: Value = ZERO
    iteration: Value = ZERO


class StackFrame:
    """The layout of the values that one loop saves.

    `address` is the forward sweep's value for the frame's address, or for that of its last linked record. A
    loop that may be vectorized stores a column for each value, and any other a row for each iteration.
    """

    def __init__(self, body: Block, saved: Sequence[Value]) -> None:
        loop = body.owner
        self.address = Value(int64, body if loop is None else loop.block, name="frame")
        self.link = Value(int64, body, name="record") if loop and not loop.is_counted else None
        self._has_columns = bool(loop and loop.is_counted) and not any(op.blocks for op in body.ops)
        self._slots: dict[Value, tuple[int, AliasSet]] = {}
        self.width = 0
        for value in sorted([self.link, *saved] if self.link is not None else saved, key=_order):
            self._slots[value] = self.width, AliasSet()
            self.width += _stored_as(value).itemsize
        if not self._has_columns:
            self.width += -self.width % 8  # padding, so that each row is aligned

    def __contains__(self, value: Value) -> bool:
        return value in self._slots

    def _element(self, b: ProgramBuilder, value: Value, at: FrameCursor) -> tuple[Value, Value]:
        (offset, alias_set), dtype = self._slots[value], _stored_as(value)
        if self._has_columns:
            return b.pointer(at.address + at.length * offset, dtype, alias_set), at.iteration
        index = at.iteration * (self.width // dtype.itemsize) + offset // dtype.itemsize
        return b.pointer(at.address, dtype, self._slots[next(iter(self._slots))][1]), index

    def store(self, b: ProgramBuilder, value: Value, at: FrameCursor) -> None:
        b.emit(Opcode.STORE, [*self._element(b, value, at), b.address(value)], [], PRIVATE)

    def load(self, b: ProgramBuilder, value: Value, at: FrameCursor) -> Value:
        found = b.single(Opcode.LOAD, self._element(b, value, at), _stored_as(value), PRIVATE)
        found.name, found.is_nonnegative = value.name, value.is_nonnegative
        return b.pointer(found, value.dtype, value.alias_set) if value.alias_set else found


def _stored_as(value: Value) -> DType:
    return int64 if value.alias_set else value.dtype


def _order(value: Value) -> int:
    """The sort key that puts the widest values first, so that all are aligned."""
    return -_stored_as(value).itemsize


class Stack:
    """Lays out the frames, and inserts the ops that fill them into the forward sweep."""

    def __init__(self, forward: LoopProgram, saved: Sequence[Value]) -> None:
        self.frames: dict[Block, StackFrame] = {}
        # The number of ops that were inserted at the start of each body.
        self.prologues: dict[Block, int] = {}
        self._saved: dict[Block, list[Value]] = collections.defaultdict(list)
        for value in saved:
            self._saved[enclosing_body(value.block)].append(value)
        bodies = [forward.body, *(op.blocks[0] for op in forward.body.walk() if op.kind is Opcode.LOOP)]
        for body in reversed(bodies):
            if self._saved[body]:
                frame = self.frames[body] = StackFrame(body, self._saved[body])
                outer = body.parent and enclosing_body(body.parent)
                if outer and not (outer.owner and outer.owner.detail.is_checkpointed):
                    self._saved[outer].append(frame.address)
        with ProgramBuilder(forward.body) as self._builder:
            self._fill(forward.body, None)

    def _fill(self, block: Block, at: FrameCursor | None) -> None:
        with self._builder.refilling(block) as ops:
            at = self._start(block, at)
            for op in ops:
                self._op(op, self.frames.get(enclosing_body(block)), at)

    def _start(self, block: Block, at: FrameCursor | None) -> FrameCursor | None:
        b, frame, loop = self._builder, self.frames.get(block), block.owner
        if frame is not None:
            if loop is None:
                b.emit(Opcode.RESERVE, [frame.width], [frame.address])
                b.single(Opcode.RUNTIME, [frame.address], int64, "keep_frame")
                at = FrameCursor(frame.address)
            elif frame.link is None:
                at = FrameCursor(frame.address, loop.inputs[0], block.parameters[0])
            else:
                at = FrameCursor(b.single(Opcode.RESERVE, [frame.width]))
                loop.inputs.append(ZERO)
                block.parameters.append(frame.link)
                block.results.append(at.address)
                loop.outputs.append(frame.address)
                frame.address.op = loop
            self._save(block.parameters, frame, at)
        self.prologues[block] = len(block.ops)
        return at

    def _op(self, op: Op, frame: StackFrame | None, at: FrameCursor | None) -> None:
        b, inner = self._builder, self.frames.get(op.blocks[0]) if op.blocks else None
        if inner is not None and inner.link is None:
            b.emit(Opcode.RESERVE, [b.minimum(op.inputs[0], MAX_TRIP_COUNT) * inner.width], [inner.address])
            self._save([inner.address], frame, at)
        for block in op.blocks:
            self._fill(block, at)
        op.block.ops.append(op)
        self._save(op.outputs, frame, at)

    def _save(self, values: Sequence[Value], frame: StackFrame | None, at: FrameCursor | None) -> None:
        for value in values:
            if frame is not None and at is not None and value in frame:
                frame.store(self._builder, value, at)
