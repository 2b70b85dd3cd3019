"""Splitting each parallel loop into chunks, whose partial reductions are combined in order afterwards.

The chunks depend only on the trip count, so results are bitwise the same at any thread count. This pass runs
before differentiation, which then sees ordinary loops. A loop whose iterations depend on each other stays
serial.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._njit import scalar_ops
from nbtensor._njit.analysis import aliases, depending
from nbtensor._njit.builder import LoopBuilder
from nbtensor._njit.dependences import Dependences, array_name, trust_prange
from nbtensor._njit.formulas import larger, nan_larger, nan_smaller, smaller
from nbtensor._njit.program import (
    PRIVATE,
    TRUE,
    WRITES,
    Block,
    LoopInfo,
    LoopProgram,
    Op,
    Opcode,
    Value,
    constant,
)
from nbtensor._njit.rewriting import Rewriter, simplified

MAX_CHUNKS = 64  # on the CPU, and so the most threads that one loop can use
MAX_GPU_CHUNKS = 1 << 20  # the threads of one kernel, beyond which each runs several iterations
MAX_GPU_REDUCTION_CHUNKS = 1 << 13  # fewer, since a single thread combines the partial results

# For each op by which a variable may be reduced, the op that combines the results of two chunks.
_COMBINERS: dict[str, Callable[..., Any]] = {
    "add": scalar_ops.add, "subtract": scalar_ops.add,
    "multiply": scalar_ops.multiply, "divide": scalar_ops.multiply,
    "min": smaller, "nan_min": nan_smaller, "minimum": scalar_ops.minimum,
    "max": larger, "nan_max": nan_larger, "maximum": scalar_ops.maximum,
    "bitwise_or": scalar_ops.bitwise_or, "bitwise_xor": scalar_ops.bitwise_xor,
    "bitwise_and": scalar_ops.bitwise_and,
}  # fmt: skip


def chunked(program: LoopProgram, on_gpu: bool) -> tuple[LoopProgram, dict[str, str]]:
    """Return the chunked program, and by source line, the reason for each parallel loop that stays serial."""
    if not any(op.kind is Opcode.LOOP and op.detail.parallel is not None for op in program.body.walk()):
        return program, {}
    rewriter = _Chunking(on_gpu)
    return simplified(rewriter.program(program)), rewriter.serial


class PartialReductions(Rewriter):
    """Turns the carried sums of a reverse sweep's parallel loops into partial sums, added up serially."""

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.detail.parallel is None or len(inputs) == 1:
            return super().loop(op, inputs)

        def chunk(k: Value, *initials: Value) -> list[Value]:
            self.values |= zip(op.blocks[0].parameters, (k, *initials), strict=True)
            return self.block(op.blocks[0])[1:]

        return [inputs[0], *self._reduce_chunks(op, inputs, [scalar_ops.add] * (len(inputs) - 1), chunk)]

    def _reduce_chunks(
        self, op: Op, inputs: list[Value], combiners: Sequence[Any], chunk: Callable[..., Any]
    ) -> list[Value]:
        b, (chunks, *initials) = self.b, inputs
        totals = [b.allocate(chunks, x.dtype) for x in initials]

        def each(k: Value) -> None:
            starts = [
                constant(identity(combiner, x.dtype), x.dtype)
                for combiner, x in zip(combiners, initials, strict=True)
            ]
            for pointer, total in zip(totals, chunk(k, *starts), strict=True):
                b.store(pointer, k, total, PRIVATE)

        def combine(k: Value, *accumulators: Value) -> list[Value]:
            return [
                b.call(f, x, b.load(pointer, k))
                for f, x, pointer in zip(combiners, accumulators, totals, strict=True)
            ]

        b.repeat(chunks, each, (), LoopInfo(True, op.detail.parallel))
        return b.repeat(chunks, combine, initials) if initials else []


class _Chunking(PartialReductions):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu, self.serial = on_gpu, dict[str, str]()

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.detail.parallel is None:
            return Rewriter.loop(self, op, inputs)
        b, (body,), count = self.b, op.blocks, inputs[0]
        _mark_private(body)
        trust_prange(op)
        combiners = [_combiner_of(body, k) for k in range(1, len(body.parameters))]
        dependences = Dependences(op)
        if reason := _serial_reason(op, combiners, dependences):
            self.serial[op.location] = reason
            op.detail = op.detail._replace(parallel=None)
            return Rewriter.loop(self, op, inputs)
        if self._on_gpu:
            chunks = b.minimum(count, MAX_GPU_REDUCTION_CHUNKS if combiners else MAX_GPU_CHUNKS)
        else:
            chunks = b.minimum(count // dependences.reach, MAX_CHUNKS)
            chunks = b.maximum(chunks, b.minimum(count, 1))

        def chunk(k: Value, *initials: Value) -> list[Value]:
            """Emit chunk `k`.

            On a GPU its iterations are strided, so neighbouring threads take neighbouring ones.
            """
            b.emit(Opcode.WORK, [count], [])
            start, step = (k, chunks) if self._on_gpu else (count * k // chunks, constant(1))
            length = (count - k + chunks - 1) // chunks if self._on_gpu else count * (k + 1) // chunks - start
            loop = LoopBuilder(b, length, LoopInfo(op.detail.is_independent))
            with b.within(loop.body):
                given = [start + loop.counter * step, *map(loop.carry, initials)]
                self.values |= zip(body.parameters, given, strict=True)
                updates = self.block(body)[1:]
            return loop.close(TRUE, updates)[1:]

        return [count, *self._reduce_chunks(op, [chunks, *inputs[1:]], combiners, chunk)]


def _mark_private(body: Block) -> None:
    """Tag the accesses to arrays that are local to one iteration."""
    shared = aliases(body, [x for x in (*body.free_values(), *body.parameters) if x.alias_set])
    for op in body.walk():
        if op.kind in (Opcode.LOAD, *WRITES) and op.inputs[0] not in shared:
            op.detail = PRIVATE


def _serial_reason(loop: Op, combiners: Sequence[Any], dependences: Dependences) -> str | None:
    """Return why `loop` cannot run in parallel, or None if it can."""
    (body,) = loop.blocks
    if not loop.is_counted:
        return "a `break` or `return` can make it end early"
    for combiner, x in zip(combiners, body.parameters[1:], strict=True):
        if combiner is None:
            name = f"`{x.name}`" if x.name else "a variable"
            return f"{name} is carried between iterations, but not as a sum, product, min or max"
    varying = depending(body, body.parameters[0])
    for op in body.walk():
        if op.kind is Opcode.STORE and op.detail != PRIVATE and op.inputs[1] not in varying:
            return f"its iterations write to the same elements of {array_name(op.inputs[0])}"
    return dependences.serial_reason


def _combiner_of(body: Block, position: int) -> Any:
    """Return the combining op if the carried value at `position` is a pure reduction, and else None."""
    running, combiners = {body.parameters[position]}, set()
    if body.parameters[position].alias_set:
        return None

    def follows(block: Block) -> bool:
        for op in block.ops:
            own = [x in running for x in op.inputs]
            if op.kind is Opcode.LOOP:
                running.update(
                    x for x, is_own in zip(op.blocks[0].parameters[1:], own[1:], strict=True) if is_own
                )
            if not all(map(follows, op.blocks)):
                return False
            if op.blocks:
                sides = [[x in running for x in inner.results] for inner in op.blocks]
                if op.kind is Opcode.LOOP:
                    sides.append(own)
                if own[0] or sides[0] != sides[1]:
                    return False
                running.update(x for x, is_own in zip(op.outputs, sides[0], strict=True) if is_own)
            elif any(own):
                name = op.detail.name if op.kind is Opcode.COMPUTE else ""
                if name in _COMBINERS and sum(own) == 1 and (own[0] or name not in ("subtract", "divide")):
                    combiners.add(_COMBINERS[name])
                elif name != "where" or own != [False, True, True]:
                    return False
                running.add(op.outputs[0])
        return True

    is_reduction = follows(body) and [k for k, x in enumerate(body.results) if x in running] == [position]
    return combiners.pop() if is_reduction and len(combiners) == 1 else None


def identity(combiner: Any, dtype: np.dtype[Any]) -> Any:
    """Return the identity element of the reduction by `combiner`."""
    limits = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    lowest, highest = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
    if combiner in (smaller, nan_smaller, scalar_ops.minimum):
        return highest
    if combiner in (larger, nan_larger, scalar_ops.maximum):
        return lowest
    return {scalar_ops.multiply: 1, scalar_ops.bitwise_and: -1}.get(combiner, 0)
