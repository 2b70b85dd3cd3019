"""The `vmap` rule, which wraps a program in a loop over the examples of a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.analysis import written
from nbtensor._njit.builder import INDEPENDENT, LoopBuilder, ProgramBuilder
from nbtensor._njit.chunking import chunked
from nbtensor._njit.program import (
    ONE,
    TRUE,
    ZERO,
    AliasSet,
    LoopInfo,
    LoopProgram,
    Opcode,
    Ownership,
    ResultBuffer,
    Value,
)
from nbtensor._njit.rewriting import Rewriter, simplified


def batched_program(old: LoopProgram, flags: Sequence[bool], on_gpu: bool) -> LoopProgram:
    """Return a program that runs `old` on each example. The buffers marked in `flags` are batched.

    Its scalar arguments are those of `old`, then the results' shapes, and then the batch size. The examples
    run in parallel, unless `old` already uses several threads.
    """
    is_parallel = not any(
        op.kind is Opcode.PRODUCT or (op.kind is Opcode.LOOP and op.detail.parallel is not None)
        for op in old.body.walk()
    )
    with ProgramBuilder() as b:
        copy, new, targets = Rewriter(b), LoopProgram(b.block), written(old)
        new.numbers = [*map(copy.parameter, old.numbers)]
        sizes = copy.hoisted(old.sizes)
        shapes = [tuple(_size(new) for _ in x.shape) for x in old.results]
        count = _size(new)
        new.buffers = [Value(x.dtype, b.block, AliasSet(), x.name) for x in old.buffers]
        new.sizes = [count * size if flag else size for size, flag in zip(sizes, flags, strict=True)]
        lengths = [math.prod(shape, start=ONE) for shape in shapes]
        for x, shape, length in zip(old.results, shapes, lengths, strict=True):
            new.results.append(ResultBuffer(b.allocate(count * length, x.pointer.dtype), (count, *shape)))
        loop = LoopBuilder(b, count)
        loop.info = LoopInfo(parallel=loop.counter.number if is_parallel else None)
        owned = frozenset({Ownership(loop.counter.number, (), 0)})

        def move(size: Value, source: Value, target: Value, is_read: bool, is_batched: bool = True) -> None:
            """Copy one example's slice out of a batched buffer if `is_read`, and else into it."""
            start, tags = (loop.counter * size, owned) if is_batched else (ZERO, frozenset())
            if is_read:
                b.repeat(size, lambda k: b.store(target, k, b.load(source, start + k, tags)), (), INDEPENDENT)
            else:
                b.repeat(size, lambda k: b.store(target, start + k, b.load(source, k), tags), (), INDEPENDENT)

        with b.within(loop.body):
            for k, (own, whole, size) in enumerate(zip(old.buffers, new.buffers, sizes, strict=True)):
                if flags[k] or k in targets:
                    copy.values[own] = b.allocate(size, own.dtype, own.alias_set)
                    move(size, whole, copy.values[own], True, flags[k])
                else:
                    copy.values[own] = whole
                    own.alias_set.merge(whole.alias_set)
            copy.block(old.body)
            for x, stack, length in zip(old.results, new.results, lengths, strict=True):
                move(length, copy.value(x.pointer), stack.pointer, False)
        loop.close(TRUE, ())
    return chunked(simplified(new), on_gpu)[0] if is_parallel else simplified(new)


def _size(program: LoopProgram) -> Value:
    program.numbers.append(x := Value(int64, program.body, name="size"))
    x.is_nonnegative = True
    return x
