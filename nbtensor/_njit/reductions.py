"""Cutting each parallel loop into pieces, whose totals are joined in order afterwards.

The pieces depend on the count alone, so the bits do not depend on the threads. This comes before the
derivative, which then finds ordinary loops. A loop whose iterations depend on each other stays serial.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor._njit.analysis import aliases, depending
from nbtensor._njit.builder import Loop
from nbtensor._njit.formulas import larger, nan_larger, nan_smaller, smaller
from nbtensor._njit.program import (
    PRIVATE,
    TRUE,
    WRITES,
    Block,
    Kind,
    Op,
    Program,
    Schedule,
    Value,
    constant,
)
from nbtensor._njit.rewriting import Rewriter, simplified
from nbtensor._njit.sharing import Sharing, mark_promises

PIECES = 64  # the most threads that one loop can use on the CPU
GPU_PIECES, GPU_TOTALS = 1 << 20, 1 << 13  # the second where one thread has to join them

_JOINS: dict[str, Callable[..., Any]] = {
    "add": nbt.add, "subtract": nbt.add, "multiply": nbt.multiply, "divide": nbt.multiply, "min": smaller,
    "max": larger, "nan_min": nan_smaller, "nan_max": nan_larger, "minimum": nbt.minimum,
    "maximum": nbt.maximum, "bitwise_or": nbt.bitwise_or, "bitwise_xor": nbt.bitwise_xor,
    "bitwise_and": nbt.bitwise_and,
}  # fmt: skip


def in_pieces(program: Program, on_gpu: bool) -> tuple[Program, dict[str, str]]:
    """With why each parallel loop that stays serial does, by its line."""
    if not any(op.kind is Kind.LOOP and op.detail.parallel is not None for op in program.body.walk()):
        return program, {}
    rewriter = _Cutting(on_gpu)
    return simplified(rewriter.program(program)), rewriter.serial


class Joining(Rewriter):
    """For the parallel loops of a reverse sweep, which carry nothing but sums."""

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.detail.parallel is None or len(inputs) == 1:
            return super().loop(op, inputs)

        def piece(k: Value, *firsts: Value) -> list[Value]:
            self.values |= zip(op.blocks[0].parameters, (k, *firsts), strict=True)
            return self.block(op.blocks[0])[1:]

        return [inputs[0], *self._joined(op, inputs, [nbt.add] * (len(inputs) - 1), piece)]

    def _joined(
        self, op: Op, inputs: list[Value], joins: Sequence[Any], piece: Callable[..., Any]
    ) -> list[Value]:
        b, (pieces, *firsts) = self.b, inputs
        totals = [b.allocate(pieces, x.dtype) for x in firsts]

        def each(k: Value) -> None:
            starts = [
                constant(identity(join, x.dtype), x.dtype) for join, x in zip(joins, firsts, strict=True)
            ]
            for pointer, total in zip(totals, piece(k, *starts), strict=True):
                b.store(pointer, k, total, PRIVATE)

        def join(k: Value, *sofar: Value) -> list[Value]:
            return [
                b.call(f, x, b.load(pointer, k)) for f, x, pointer in zip(joins, sofar, totals, strict=True)
            ]

        b.repeat(pieces, each, (), Schedule(True, op.detail.parallel))
        return b.repeat(pieces, join, firsts) if firsts else []


class _Cutting(Joining):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu, self.serial = on_gpu, dict[str, str]()

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.detail.parallel is None:
            return Rewriter.loop(self, op, inputs)
        b, (body,), count = self.b, op.blocks, inputs[0]
        _mark_private(body)
        mark_promises(op)
        joins = [_join_of(body, k) for k in range(1, len(body.parameters))]
        sharing = Sharing(op)
        if reason := _obstacle(op, joins, sharing):
            self.serial[op.place] = reason
            op.detail = op.detail._replace(parallel=None)
            return Rewriter.loop(self, op, inputs)
        if self._on_gpu:
            pieces = b.least(count, GPU_TOTALS if joins else GPU_PIECES)
        else:
            pieces = b.least(count // sharing.reach, PIECES)
            pieces = b.most(pieces, b.least(count, 1))

        def piece(k: Value, *firsts: Value) -> list[Value]:
            """On a GPU, neighbouring threads take neighbouring iterations."""
            b.emit(Kind.WORK, [count], [])
            start, step = (k, pieces) if self._on_gpu else (count * k // pieces, constant(1))
            length = (count - k + pieces - 1) // pieces if self._on_gpu else count * (k + 1) // pieces - start
            loop = Loop(b, length, Schedule(op.detail.is_independent))
            with b.within(loop.body):
                given = [start + loop.counter * step, *map(loop.carry, firsts)]
                self.values |= zip(body.parameters, given, strict=True)
                nexts = self.block(body)[1:]
            return loop.close(TRUE, nexts)[1:]

        return [count, *self._joined(op, [pieces, *inputs[1:]], joins, piece)]


def _mark_private(body: Block) -> None:
    shared = aliases(body, [x for x in (*body.free_values(), *body.parameters) if x.space])
    for op in body.walk():
        if op.kind in (Kind.LOAD, *WRITES) and op.inputs[0] not in shared:
            op.detail = PRIVATE


def _obstacle(loop: Op, joins: Sequence[Any], sharing: Sharing) -> str | None:
    (body,) = loop.blocks
    if not loop.is_counted:
        return "it can end early"
    for join, x in zip(joins, body.parameters[1:], strict=True):
        if join is None:
            return f"`{x.name or 'a variable'}` outlives an iteration, and is no sum, product, min or max"
    moving = depending(body, body.parameters[0])
    for op in body.walk():
        if op.kind is Kind.STORE and op.detail != PRIVATE and op.inputs[1] not in moving:
            return f"its iterations write to the same elements of `{op.inputs[0].name or 'an array'}`"
    return sharing.obstacle


def _join_of(body: Block, position: int) -> Any:
    """The op by which this carried value only gathers terms, or else None."""
    running, joins = {body.parameters[position]}, set()
    if body.parameters[position].space:
        return None

    def follows(block: Block) -> bool:
        for op in block.ops:
            own = [x in running for x in op.inputs]
            if op.kind is Kind.LOOP:
                running.update(
                    x for x, is_own in zip(op.blocks[0].parameters[1:], own[1:], strict=True) if is_own
                )
            if not all(map(follows, op.blocks)):
                return False
            if op.blocks:
                sides = [[x in running for x in inner.results] for inner in op.blocks]
                sides += [own] * (op.kind is Kind.LOOP)
                if own[0] or sides[0] != sides[1]:
                    return False
                running.update(x for x, is_own in zip(op.outputs, sides[0], strict=True) if is_own)
            elif any(own):
                name = op.detail.name if op.kind is Kind.COMPUTE else ""
                if name in _JOINS and sum(own) == 1 and (own[0] or name not in ("subtract", "divide")):
                    joins.add(_JOINS[name])
                elif name != "where" or own != [False, True, True]:
                    return False
                running.add(op.outputs[0])
        return True

    is_alone = follows(body) and [k for k, x in enumerate(body.results) if x in running] == [position]
    return joins.pop() if is_alone and len(joins) == 1 else None


def identity(join: Any, dtype: np.dtype[Any]) -> Any:
    limits = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
    if join in (smaller, nan_smaller, nbt.minimum):
        return most
    return (
        least
        if join in (larger, nan_larger, nbt.maximum)
        else {nbt.multiply: 1, nbt.bitwise_and: -1}.get(join, 0)
    )
