"""Symbolic arrays: strided views of buffers, and lazy expressions.

Whole-array arithmetic stays a lazy expression until it is stored or reduced, so it fuses into one loop.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base.dtypes import DType, float64, int64
from nbtensor._frontend.messages import type_name
from nbtensor._njit.builder import LoopBuilder, ProgramBuilder
from nbtensor._njit.program import (
    CLAMP,
    ONE,
    TRUE,
    ZERO,
    Failure,
    LoopInfo,
    Ownership,
    Value,
    constant,
    linear_form,
)

MAX_UNROLLED = 4  # a loop whose constant trip count is at most this is unrolled, at a cost in compile time
MAX_ELEMENTS = 2.0**58  # an array with more elements could overflow its size in bytes

Dims: TypeAlias = tuple[Value, ...]  # one value for each axis: a shape, strides or indices


class FlatIndex(tuple[Value]):
    """A single index into the elements in C order, in place of an index for each axis."""


@dataclass(frozen=True)
class ArrayView:
    """A view of a buffer.

    `offset` and `strides` count elements. `is_contiguous` means known to be in C order.
    """

    buffer: Value
    offset: Value
    shape: Dims
    strides: Dims
    is_contiguous: bool
    owners: frozenset[Ownership] = frozenset()
    is_writable: bool = True

    @staticmethod
    def contiguous(buffer: Value, shape: Dims, offset: Value = ZERO) -> ArrayView:
        return ArrayView(
            buffer, offset, shape, tuple(size_of(shape[k + 1 :]) for k in range(len(shape))), True
        )

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def with_layout(
        self, shape: Sequence[Value], strides: Sequence[Value], is_contiguous: bool = False, **changes: Any
    ) -> ArrayView:
        return dataclasses.replace(
            self, shape=tuple(shape), strides=tuple(strides), is_contiguous=is_contiguous, **changes
        )


@dataclass(eq=False)
class Expression:
    """A lazy array, for which `element(indices)` emits one element.

    If `is_contiguous`, `element` also takes a `FlatIndex`. `reads` lists the arrays that it reads, each with
    whether it is read at exactly those indices.
    """

    shape: Dims
    dtype: DType
    element: Callable[[Dims], Value]
    is_contiguous: bool
    reads: list[tuple[ArrayView, bool]]
    materialized: ArrayView | None = None


ARRAYS = (ArrayView, Expression)


def size_of(shape: Dims) -> Value:
    return math.prod(shape, start=ONE)


def shape_of(x: Any) -> Dims:
    return x.shape if isinstance(x, ARRAYS) else ()


def number(x: Any) -> Value:
    """Return `x` as a scalar `Value`, or raise if it is not a supported number."""
    if isinstance(x, ARRAYS):
        raise TypeError(
            f"a number is needed here, but this is a {len(x.shape)}-d array; "
            "index it, or reduce it with sum, any or all"
        )
    if isinstance(x, complex | np.complexfloating):
        raise TypeError("complex numbers are not supported; keep the real and imaginary parts separately")
    if not isinstance(x, Value | bool | int | float | np.number | np.bool_):
        raise TypeError(f"a number or an array is needed here, not {type_name(x)}")
    if type(x) is int and not -(2**63) <= x < 2**64:
        raise OverflowError(f"the integer {x} does not fit in 64 bits; write it as a float")
    return constant(np.uint64(x) if type(x) is int and x >= 2**63 else x)


def dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, ARRAYS) else number(x).dtype


def static(x: Any) -> Any:
    """Return `x` with Python numbers in place of constants.

    Raise TypeError for a value that is not constant.
    """
    if isinstance(x, tuple):
        return tuple(map(static, x))
    if isinstance(x, Value):
        return bool(x) if x.constant is None else x.constant.item()  # `Value.__bool__` raises the error
    return x


class ArrayBuilder:
    """Emits operations on symbolic arrays.

    `counter` is that of the enclosing parallel loop, if there is one.
    """

    def __init__(self, b: ProgramBuilder, on_gpu: bool) -> None:
        self.b, self.on_gpu = b, on_gpu
        self.counter: Value | None = None
        self._pending: list[Expression] = []  # the expressions that nothing has consumed yet

    def failure(self, kind: type[BaseException], message: str) -> Failure:
        return Failure(kind, message, self.b.location)

    def require(self, holds: Value, message: str, *operands: Value) -> None:
        self.b.check(self.b.negated(holds), self.failure(ValueError, message), *operands)

    def integer(self, x: Any) -> Value:
        if (x := number(x)).dtype.kind == "f":
            raise TypeError(f"an integer is needed here, not a {x.dtype}; convert it with int()")
        return self.b.cast(x, int64)

    # Elements

    def owners(self, x: ArrayView, axis: int | None, index: Value) -> frozenset[Ownership]:
        """Return the ownership tag of an index that is affine in the parallel loop's counter.

        The set is empty for any other index, or if the layout of `x` changes between iterations.
        """
        counter, layout = self.counter, (x.offset, *x.shape, *x.strides)
        if counter is None or not counter.block.holds(index) or any(map(counter.block.holds, layout)):
            return frozenset()
        terms = linear_form(index)
        step, offset = terms.pop(counter, 0), terms.pop(ONE, 0)
        if not step or any(map(counter.block.holds, terms)):
            return frozenset()
        rest = sorted((y.number, n) for y, n in terms.items())
        key = (
            -1 if axis is None else axis,
            step,
            *(y.number for y in layout),
            *(n for pair in rest for n in pair),
        )
        may_wrap = step < 0 or any(not y.is_nonnegative or n < 0 for y, n in terms.items())
        return frozenset({Ownership(counter.number, key, offset // step, may_wrap)})

    def locate(self, x: ArrayView, indices: Dims) -> tuple[Value, Value, frozenset[Ownership]]:
        """Return the buffer, the flat index and the ownership tags of an element."""
        if type(indices) is FlatIndex:
            return x.buffer, x.offset + indices[0], x.owners | self.owners(x, None, indices[0])
        owners = x.owners.union(*(self.owners(x, axis, i) for axis, i in enumerate(indices)))
        return x.buffer, sum((i * n for i, n in zip(indices, x.strides, strict=True)), x.offset), owners

    def element(self, x: Any, indices: Dims) -> Value:
        if isinstance(x, ArrayView):
            return self.b.load(*self.locate(x, indices))
        return x.element(indices) if isinstance(x, Expression) else number(x)

    def store_element(self, x: ArrayView, indices: Dims, value: Any) -> None:
        if not x.is_writable:
            raise TypeError(
                "this array is from ravel, reshape or ascontiguousarray of one that may not be contiguous, "
                "so it is a copy, and a write would be lost; write to the original, or to an explicit copy()"
            )
        buffer, index, owners = self.locate(x, indices)
        self.b.store(buffer, index, value, owners)

    def loop_over(
        self,
        shape: Dims,
        step: Callable[..., Any],
        initials: Sequence[Value] = (),
        is_flat: bool = False,
        is_independent: bool = True,
    ) -> Sequence[Value]:
        """Emit a loop nest over `shape`, whose body is `step(indices, *carried)`.

        Return the final carried values. With `is_flat`, a single loop covers all axes. On a GPU, the
        outermost loop is parallel if it is independent.
        """
        b, sizes = self.b, (size_of(shape),) if is_flat and len(shape) > 1 else shape

        def nested(indices: Dims, carried: Sequence[Value]) -> Sequence[Value]:
            if len(indices) == len(sizes):
                return step(indices if sizes is shape else FlatIndex(indices), *carried) or ()
            count, is_parallel = sizes[len(indices)], self.on_gpu and self.counter is None and is_independent
            max_unrolled = MAX_UNROLLED if len(indices) + 1 == len(sizes) else 1
            if count.constant is not None and count.constant <= max_unrolled and not is_parallel:
                for k in range(count.constant):
                    carried = nested((*indices, constant(k)), carried)
                return carried
            loop, outer = LoopBuilder(b, count, LoopInfo(is_independent, is_library_code=True)), self.counter
            if is_parallel:
                self.counter, loop.info = loop.counter, LoopInfo(True, loop.counter.number)
            try:
                with b.within(loop.body):
                    updates = nested((*indices, loop.counter), [*map(loop.carry, carried)])
            finally:
                self.counter = outer
            return loop.close(TRUE, updates)[1:]

        return nested((), initials)

    # Memory

    def empty(self, shape: Dims, dtype: DType) -> ArrayView:
        if len(shape) > 1 or (shape and shape[0].op is not None):
            total = math.prod((self.b.cast(n, float64) for n in shape), start=constant(1.0))
            self.b.check(
                total > MAX_ELEMENTS,
                self.failure(MemoryError, "an array of this shape is larger than any memory"),
            )
        return ArrayView.contiguous(self.b.allocate(size_of(shape), dtype), shape)

    def copy(self, x: Any, dtype: DType | None = None) -> ArrayView:
        x = self.consume(x)
        out = self.empty(shape_of(x), dtype or dtype_of(x))
        self.loop_over(
            out.shape,
            lambda at: self.store_element(out, at, self.element(x, at)),
            (),
            getattr(x, "is_contiguous", True),
        )
        return out

    def materialized(self, x: Any) -> Any:
        """Return `x`, with each lazy expression in it computed into memory."""
        if isinstance(x, Expression):
            x.materialized = x.materialized or self.copy(x)
            return x.materialized
        return tuple_like(x, map(self.materialized, x)) if isinstance(x, tuple) else x

    def consume(self, x: Any) -> Any:
        """Mark an operand as no longer pending, because it is being fused into a loop or an expression."""
        if isinstance(x, Expression):
            self._pending = [other for other in self._pending if other is not x]
            return x.materialized or x
        return x

    def materialize_pending(self) -> None:
        """Compute all pending expressions. Call this before code that may write to what they read."""
        while self._pending:
            self.materialized(self._pending[0])

    def discard_pending(self) -> None:
        self._pending = []

    # Expressions

    def expression(
        self, shape: Dims, element: Callable[[Dims], Value], is_contiguous: bool, reads: Any, dtype: DType
    ) -> Expression:
        self._pending.append(Expression(shape, dtype, element, is_contiguous, reads))
        return self._pending[-1]

    def broadcast(self, shapes: Sequence[Dims]) -> Dims:
        b, found = self.b, []
        for axis in range(-max(map(len, shapes)), 0):
            size, *others = [shape[axis] for shape in shapes if len(shape) >= -axis]
            for other in others:
                if size is not other and ONE not in (size, other):
                    fits = b.equal(size, other) | b.equal(size, 1) | b.equal(other, 1)
                    self.require(fits, "cannot broadcast an axis of size {} with one of size {}", size, other)
                is_settled = other in (size, ONE) or (size.constant is not None and size is not ONE)
                if not is_settled:
                    size = other if other.constant is not None else b.select(b.equal(size, 1), other, size)
            found.append(size)
        return tuple(found)

    def broadcast_to(self, x: Any, shape: Dims) -> Expression:
        """Return `x` broadcast to `shape`.

        An expression is materialized if it would evidently be recomputed.
        """
        x, own = self.consume(x), shape_of(x)
        if isinstance(x, Expression) and (len(own) < len(shape) or own.count(ONE) > shape.count(ONE)):
            x = self.materialized(x)
        is_whole, sizes = own == shape, shape[len(shape) - len(own) :]

        def element(indices: Dims) -> Value:
            if is_whole or not own:
                return self.element(x, indices)
            triples = zip(indices[len(shape) - len(own) :], own, sizes, strict=True)
            return self.element(
                x, tuple(i if n is size else self.b.index(i, n, CLAMP) for i, n, size in triples)
            )

        reads = [(x, True)] if own else []
        if isinstance(x, Expression):
            reads = x.reads
        reads = [(y, is_aligned and len(own) == len(shape)) for y, is_aligned in reads]
        return Expression(shape, dtype_of(x), element, not own or (is_whole and x.is_contiguous), reads)

    def mapped(self, function: Callable[..., Value], *operands: Any) -> Any:
        """Apply `function` elementwise, lazily. If all operands are scalars, apply it to them at once."""
        if not any(isinstance(x, ARRAYS) for x in operands):
            return function(*map(number, operands))
        shape = self.broadcast([*map(shape_of, operands)])
        parts = [self.broadcast_to(x, shape) for x in operands]
        # A scratch block, only to find the result's dtype.
        with self.b.within(LoopBuilder(self.b, ZERO).body):
            stand_ins = [Value(dtype_of(x), self.b.block) if shape_of(x) else number(x) for x in operands]
            dtype = function(*stand_ins).dtype
        return self.expression(
            shape,
            lambda indices: function(*(x.element(indices) for x in parts)),
            all(x.is_contiguous for x in parts),
            [pair for x in parts for pair in x.reads],
            dtype,
        )

    def broadcast_for_assignment(self, x: Any, shape: Dims) -> Expression:
        """Broadcast `x` for assignment to an array of `shape`.

        As in NumPy, extra leading axes of size 1 are dropped.
        """
        b, own = self.b, shape_of(x)
        if (extra := len(own) - len(shape)) > 0:
            x, target = self.materialized(x), f"a {len(shape)}-d one" if shape else "an element"
            message = f"cannot assign a {len(own)}-d array to {target}, unless its extra axes have size 1"
            for size in own[:extra]:
                self.require(b.equal(size, 1), message)
            x, own = x.with_layout(own[extra:], x.strides[extra:]), own[extra:]
            x = x if own else self.element(x, ())
        for size, wanted in zip(own, shape[len(shape) - len(own) :], strict=True):
            fits = b.equal(size, wanted) | b.equal(size, 1)
            self.require(fits, "cannot assign an axis of size {} to one of size {}", size, wanted)
        return self.broadcast_to(x, shape)

    def assign(self, target: ArrayView, x: Any) -> None:
        """Assign `x` to `target`.

        As in NumPy, the result is as if `x` had been read entirely before the write.
        """
        source: Any = self.broadcast_for_assignment(x, target.shape)
        if any(may_alias(y, target) and not (is_aligned and y == target) for y, is_aligned in source.reads):
            source = self.copy(source)
        is_flat = target.is_contiguous and source.is_contiguous
        self.loop_over(
            target.shape, lambda at: self.store_element(target, at, self.element(source, at)), (), is_flat
        )


def may_alias(x: ArrayView, y: ArrayView) -> bool:
    """Return whether two arrays may share memory.

    A buffer that a branch or loop passes on may be any other.
    """
    is_chosen = (z.buffer.op.blocks if z.buffer.op else z.buffer.block.parent for z in (x, y))
    return x.buffer is y.buffer or (x.dtype == y.dtype and any(is_chosen))


def tuple_like(template: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    """Return `items` as a tuple of the same type as `template`, which may be a named tuple."""
    return template._make(items) if hasattr(template, "_make") else tuple(items)
