"""For `vmap`: the program that runs another on each example."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nbtensor._base.dtypes import int64
from nbtensor._njit.analysis import written
from nbtensor._njit.builder import INDEPENDENT, Builder, Loop
from nbtensor._njit.program import ONE, TRUE, ZERO, Kind, Ownership, Program, Result, Schedule, Space, Value
from nbtensor._njit.reductions import in_pieces
from nbtensor._njit.rewriting import Rewriter, simplified


def batched_program(old: Program, flags: Sequence[bool], on_gpu: bool) -> Program:
    """A flagged buffer holds all examples. The results' shapes and the count follow the numbers.

    The examples run in parallel, unless one of them already uses several threads.
    """
    is_parallel = not any(
        op.kind is Kind.PRODUCT or (op.kind is Kind.LOOP and op.detail.parallel is not None)
        for op in old.body.walk()
    )
    with Builder() as b:
        copy, new, targets = Rewriter(b), Program(b.block), written(old)
        new.numbers = [*map(copy.parameter, old.numbers)]
        sizes = copy.hoisted(old.sizes)
        shapes = [tuple(_size(new) for _ in x.shape) for x in old.results]
        count = _size(new)
        new.buffers = [Value(x.dtype, b.block, Space(), x.name) for x in old.buffers]
        new.sizes = [count * size if flag else size for size, flag in zip(sizes, flags, strict=True)]
        lengths = [math.prod(shape, start=ONE) for shape in shapes]
        for x, shape, length in zip(old.results, shapes, lengths, strict=True):
            new.results.append(Result(b.allocate(count * length, x.pointer.dtype), (count, *shape)))
        loop = Loop(b, count)
        loop.schedule = Schedule(parallel=loop.counter.number if is_parallel else None)
        owned = frozenset({Ownership(loop.counter.number, (), 0)})

        def move(size: Value, source: Value, target: Value, is_read: bool, is_stack: bool = True) -> None:
            """From or to the example's part of a stack."""
            start, tags = (loop.counter * size, owned) if is_stack else (ZERO, frozenset())
            if is_read:
                b.repeat(size, lambda k: b.store(target, k, b.load(source, start + k, tags)), (), INDEPENDENT)
            else:
                b.repeat(size, lambda k: b.store(target, start + k, b.load(source, k), tags), (), INDEPENDENT)

        with b.within(loop.body):
            for k, (own, whole, size) in enumerate(zip(old.buffers, new.buffers, sizes, strict=True)):
                if flags[k] or k in targets:
                    copy.values[own] = b.allocate(size, own.dtype, own.space)
                    move(size, whole, copy.values[own], True, flags[k])
                else:
                    copy.values[own] = whole
                    own.space.merge(whole.space)
            copy.block(old.body)
            for x, stack, length in zip(old.results, new.results, lengths, strict=True):
                move(length, copy.value(x.pointer), stack.pointer, False)
        loop.close(TRUE, ())
    return in_pieces(simplified(new), on_gpu)[0] if is_parallel else simplified(new)


def _size(program: Program) -> Value:
    program.numbers.append(x := Value(int64, program.body, name="size"))
    x.is_natural = True
    return x
