"""Where saved values go. Each run of a loop has a frame, whose address is saved in the frame around it.

A loop that knows its count reserves its whole frame at once. One that does not reserves a record for each
iteration, which starts with the address of the one before.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from nbtensor._base.dtypes import DType, int64
from nbtensor._njit.builder import Builder
from nbtensor._njit.program import PRIVATE, ZERO, Block, Kind, Op, Program, Space, Value
from nbtensor._njit.saving import frame_of

LONGEST = 1 << 44  # a count beyond any memory, which keeps the size of a frame from overflowing


class Cursor(NamedTuple):
    """The iteration that a sweep is at, within the frame at `address`."""

    address: Value
    length: Value = ZERO
    iteration: Value = ZERO


class Frame:
    """`address` is the forward sweep's value for where it is, or for where its last record is.

    A loop that may run in vectors has a column for each value. Others have a row for each iteration.
    """

    def __init__(self, body: Block, saved: Sequence[Value]) -> None:
        loop = body.owner
        self.address = Value(int64, body if loop is None else loop.block, name="frame")
        self.link = Value(int64, body, name="record") if loop and not loop.is_counted else None
        self._has_columns = bool(loop and loop.is_counted) and not any(op.blocks for op in body.ops)
        self._slots: dict[Value, tuple[int, Space]] = {}
        self.width = 0
        for value in sorted([self.link, *saved] if self.link is not None else saved, key=_order):
            self._slots[value] = self.width, Space()
            self.width += _stored_as(value).itemsize
        self.width += 0 if self._has_columns else -self.width % 8

    def __contains__(self, value: Value) -> bool:
        return value in self._slots

    def _place(self, b: Builder, value: Value, at: Cursor) -> tuple[Value, Value]:
        (offset, space), dtype = self._slots[value], _stored_as(value)
        if self._has_columns:
            return b.pointer(at.address + at.length * offset, dtype, space), at.iteration
        index = at.iteration * (self.width // dtype.itemsize) + offset // dtype.itemsize
        return b.pointer(at.address, dtype, self._slots[next(iter(self._slots))][1]), index

    def store(self, b: Builder, value: Value, at: Cursor) -> None:
        b.emit(Kind.STORE, [*self._place(b, value, at), b.address(value)], [], PRIVATE)

    def load(self, b: Builder, value: Value, at: Cursor) -> Value:
        found = b.single(Kind.LOAD, self._place(b, value, at), _stored_as(value), PRIVATE)
        found.name, found.is_natural = value.name, value.is_natural
        return b.pointer(found, value.dtype, value.space) if value.space else found


def _stored_as(value: Value) -> DType:
    return int64 if value.space else value.dtype


def _order(value: Value) -> int:
    """The widest come first, so that all are aligned."""
    return -_stored_as(value).itemsize


class Stack:
    """Lays the frames out, and adds to the forward sweep the ops that fill them."""

    def __init__(self, forward: Program, saved: Sequence[Value]) -> None:
        self.frames: dict[Block, Frame] = {}
        self.prologues: dict[Block, int] = {}  # how many ops at the start of each body are ours
        self._saved: dict[Block, list[Value]] = collections.defaultdict(list)
        for value in saved:
            self._saved[frame_of(value.block)].append(value)
        bodies = [forward.body, *(op.blocks[0] for op in forward.body.walk() if op.kind is Kind.LOOP)]
        for body in reversed(bodies):
            if self._saved[body]:
                frame = self.frames[body] = Frame(body, self._saved[body])
                outer = body.parent and frame_of(body.parent)
                if outer and not (outer.owner and outer.owner.detail.is_checkpointed):
                    self._saved[outer].append(frame.address)
        with Builder(forward.body) as self._builder:
            self._fill(forward.body, None)

    def _fill(self, block: Block, at: Cursor | None) -> None:
        with self._builder.refilling(block) as ops:
            at = self._start(block, at)
            for op in ops:
                self._op(op, self.frames.get(frame_of(block)), at)

    def _start(self, block: Block, at: Cursor | None) -> Cursor | None:
        b, frame, loop = self._builder, self.frames.get(block), block.owner
        if frame is not None:
            if loop is None:
                b.emit(Kind.RESERVE, [frame.width], [frame.address])
                b.single(Kind.RUNTIME, [frame.address], int64, "keep_frame")
                at = Cursor(frame.address)
            elif frame.link is None:
                at = Cursor(frame.address, loop.inputs[0], block.parameters[0])
            else:
                at = Cursor(b.single(Kind.RESERVE, [frame.width]))
                loop.inputs.append(ZERO)
                block.parameters.append(frame.link)
                block.results.append(at.address)
                loop.outputs.append(frame.address)
                frame.address.op = loop
            self._save(block.parameters, frame, at)
        self.prologues[block] = len(block.ops)
        return at

    def _op(self, op: Op, frame: Frame | None, at: Cursor | None) -> None:
        b, inner = self._builder, self.frames.get(op.blocks[0]) if op.blocks else None
        if inner is not None and inner.link is None:
            b.emit(Kind.RESERVE, [b.least(op.inputs[0], LONGEST) * inner.width], [inner.address])
            self._save([inner.address], frame, at)
        for block in op.blocks:
            self._fill(block, at)
        op.block.ops.append(op)
        self._save(op.outputs, frame, at)

    def _save(self, values: Sequence[Value], frame: Frame | None, at: Cursor | None) -> None:
        for value in values:
            if frame is not None and at is not None and value in frame:
                frame.store(self._builder, value, at)
