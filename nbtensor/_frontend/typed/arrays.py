"""Arrays as the front end sees them: layouts over buffers, and expressions that are not yet computed.

Whole-array arithmetic stays an expression until it is stored or reduced, so it becomes one loop.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nbtensor._base.dtypes import DType, float64, int64
from nbtensor._njit.builder import Builder, Loop
from nbtensor._njit.program import (
    CLAMP,
    ONE,
    TRUE,
    ZERO,
    Failure,
    Ownership,
    Schedule,
    Value,
    constant,
    linear_form,
)

UNROLLED = 4  # a loop with a constant count up to this is written out
LARGEST = 2.0**58  # elements, beyond which a size could overflow

Shape: TypeAlias = tuple[Value, ...]


class Flat(tuple[Value]):
    """One index that counts all the elements in C order."""


@dataclass(frozen=True)
class Array:
    """Counted in elements. `is_dense` says that it is known to be in C order, with no gaps."""

    buffer: Value
    offset: Value
    shape: Shape
    strides: Shape
    is_dense: bool
    owners: frozenset[Ownership] = frozenset()
    is_writable: bool = True

    @staticmethod
    def dense(buffer: Value, shape: Shape, offset: Value = ZERO) -> Array:
        return Array(buffer, offset, shape, tuple(size_of(shape[k + 1 :]) for k in range(len(shape))), True)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def viewed(
        self, shape: Sequence[Value], strides: Sequence[Value], is_dense: bool = False, **changes: Any
    ) -> Array:
        return dataclasses.replace(
            self, shape=tuple(shape), strides=tuple(strides), is_dense=is_dense, **changes
        )


@dataclass(eq=False)
class Expression:
    """`element` takes indices, which may be `Flat` if it `is_dense`.

    `reads` are the arrays behind it, each with whether it is read at those very indices.
    """

    shape: Shape
    dtype: DType
    element: Callable[[Shape], Value]
    is_dense: bool
    reads: list[tuple[Array, bool]]
    stored: Array | None = None


ARRAYS = (Array, Expression)


def size_of(shape: Shape) -> Value:
    return math.prod(shape, start=ONE)


def shape_of(x: Any) -> Shape:
    return x.shape if isinstance(x, ARRAYS) else ()


def number(x: Any) -> Value:
    if isinstance(x, ARRAYS):
        raise TypeError("this needs a number, but gets an array; index it, or use sum, any or all")
    if isinstance(x, complex | np.complexfloating):
        raise TypeError("complex numbers are not supported")
    if not isinstance(x, Value | bool | int | float | np.number | np.bool_):
        raise TypeError(f"{'None' if x is None else f'a {type(x).__name__}'} is not a number")
    if type(x) is int and not -(2**63) <= x < 2**64:
        raise OverflowError(f"{x} does not fit 64 bits")
    return constant(np.uint64(x) if type(x) is int and x >= 2**63 else x)


def dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x, ARRAYS) else number(x).dtype


def static(x: Any) -> Any:
    """With Python's numbers for constants. It raises for a number that is not one."""
    if isinstance(x, tuple):
        return tuple(map(static, x))
    if isinstance(x, Value):
        return bool(x) if x.constant is None else x.constant.item()
    return x


class Arrays:
    """Loops over arrays, for one program. `counter` is that of the parallel loop around the current code."""

    def __init__(self, b: Builder, on_gpu: bool) -> None:
        self.b, self.on_gpu = b, on_gpu
        self.counter: Value | None = None
        self._pending: list[Expression] = []  # which nothing has used yet

    def failure(self, kind: type[BaseException], message: str) -> Failure:
        return Failure(kind, message, self.b.place)

    def require(self, holds: Value, message: str, *operands: Value) -> None:
        self.b.check(self.b.negated(holds), self.failure(ValueError, message), *operands)

    def integer(self, x: Any) -> Value:
        if (x := number(x)).dtype.kind == "f":
            raise TypeError("this needs an integer, but gets a float; convert it with int()")
        return self.b.cast(x, int64)

    # Elements

    def owners(self, x: Array, axis: int | None, index: Value) -> frozenset[Ownership]:
        """That of an index which moves with the parallel loop, along an axis that is the same throughout."""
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
        may_wrap = step < 0 or any(not y.is_natural or n < 0 for y, n in terms.items())
        return frozenset({Ownership(counter.number, key, offset // step, may_wrap)})

    def place(self, x: Array, indices: Shape) -> tuple[Value, Value, frozenset[Ownership]]:
        if type(indices) is Flat:
            return x.buffer, x.offset + indices[0], x.owners | self.owners(x, None, indices[0])
        owners = x.owners.union(*(self.owners(x, axis, i) for axis, i in enumerate(indices)))
        return x.buffer, sum((i * n for i, n in zip(indices, x.strides, strict=True)), x.offset), owners

    def element(self, x: Any, indices: Shape) -> Value:
        if isinstance(x, Array):
            return self.b.load(*self.place(x, indices))
        return x.element(indices) if isinstance(x, Expression) else number(x)

    def put(self, x: Array, indices: Shape, value: Any) -> None:
        if not x.is_writable:
            raise TypeError("this array may be a copy, so a write would be lost; write to the original")
        buffer, index, owners = self.place(x, indices)
        self.b.store(buffer, index, value, owners)

    def over(
        self,
        shape: Shape,
        step: Callable[..., Any],
        firsts: Sequence[Value] = (),
        is_flat: bool = False,
        is_independent: bool = True,
    ) -> Sequence[Value]:
        """`step` takes each tuple of indices, and the carried values. On a GPU, one loop is parallel."""
        b, sizes = self.b, (size_of(shape),) if is_flat and len(shape) > 1 else shape

        def nested(indices: Shape, carried: Sequence[Value]) -> Sequence[Value]:
            if len(indices) == len(sizes):
                return step(indices if sizes is shape else Flat(indices), *carried) or ()
            count, is_parallel = sizes[len(indices)], self.on_gpu and self.counter is None and is_independent
            if (
                count.constant is not None
                and count.constant <= (UNROLLED if len(indices) + 1 == len(sizes) else 1)
                and not is_parallel
            ):
                for k in range(count.constant):
                    carried = nested((*indices, constant(k)), carried)
                return carried
            loop, outer = Loop(b, count, Schedule(is_independent, is_ours=True)), self.counter
            if is_parallel:
                self.counter, loop.schedule = loop.counter, Schedule(True, loop.counter.number)
            try:
                with b.within(loop.body):
                    nexts = nested((*indices, loop.counter), [*map(loop.carry, carried)])
            finally:
                self.counter = outer
            return loop.close(TRUE, nexts)[1:]

        return nested((), firsts)

    # Memory

    def empty(self, shape: Shape, dtype: DType) -> Array:
        if len(shape) > 1 or (shape and shape[0].op is not None):
            total = math.prod((self.b.cast(n, float64) for n in shape), start=constant(1.0))
            self.b.check(total > LARGEST, self.failure(MemoryError, "the array is larger than any memory"))
        return Array.dense(self.b.allocate(size_of(shape), dtype), shape)

    def copy(self, x: Any, dtype: DType | None = None) -> Array:
        x = self.used(x)
        out = self.empty(shape_of(x), dtype or dtype_of(x))
        self.over(
            out.shape, lambda at: self.put(out, at, self.element(x, at)), (), getattr(x, "is_dense", True)
        )
        return out

    def stored(self, x: Any) -> Any:
        """`x`, with memory for each expression."""
        if isinstance(x, Expression):
            x.stored = x.stored or self.copy(x)
            return x.stored
        return rebuilt(x, map(self.stored, x)) if isinstance(x, tuple) else x

    def used(self, x: Any) -> Any:
        """For an operand that is about to become part of a loop, or of a larger expression."""
        if isinstance(x, Expression):
            self._pending = [other for other in self._pending if other is not x]
            return x.stored or x
        return x

    def settle(self) -> None:
        """Compute the expressions that wait, before code that may write to what they read."""
        while self._pending:
            self.stored(self._pending[0])

    def forget(self) -> None:
        self._pending = []

    # Expressions

    def expression(
        self, shape: Shape, element: Callable[[Shape], Value], is_dense: bool, reads: Any, dtype: DType
    ) -> Expression:
        self._pending.append(Expression(shape, dtype, element, is_dense, reads))
        return self._pending[-1]

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        b, found = self.b, []
        for axis in range(-max(map(len, shapes)), 0):
            size, *others = [shape[axis] for shape in shapes if len(shape) >= -axis]
            for other in others:
                if size is not other and ONE not in (size, other):
                    fits = b.equal(size, other) | b.equal(size, 1) | b.equal(other, 1)
                    self.require(fits, "cannot broadcast an axis of size {} with one of {}", size, other)
                is_settled = other in (size, ONE) or (size.constant is not None and size is not ONE)
                size = (
                    size
                    if is_settled
                    else other
                    if other.constant is not None
                    else b.select(b.equal(size, 1), other, size)
                )
            found.append(size)
        return tuple(found)

    def spread(self, x: Any, shape: Shape) -> Expression:
        """`x`, as it broadcasts to `shape`. An expression is stored if it would plainly be repeated."""
        x, own = self.used(x), shape_of(x)
        if isinstance(x, Expression) and (len(own) < len(shape) or own.count(ONE) > shape.count(ONE)):
            x = self.stored(x)
        is_whole, sizes = own == shape, shape[len(shape) - len(own) :]

        def element(indices: Shape) -> Value:
            if is_whole or not own:
                return self.element(x, indices)
            triples = zip(indices[len(shape) - len(own) :], own, sizes, strict=True)
            return self.element(
                x, tuple(i if n is size else self.b.index(i, n, CLAMP) for i, n, size in triples)
            )

        reads = x.reads if isinstance(x, Expression) else [(x, True)] * bool(own)
        reads = [(y, is_aligned and len(own) == len(shape)) for y, is_aligned in reads]
        return Expression(shape, dtype_of(x), element, not own or (is_whole and x.is_dense), reads)

    def mapped(self, function: Callable[..., Value], *operands: Any) -> Any:
        """`function` of each element, or of the operands themselves if they are numbers."""
        if not any(isinstance(x, ARRAYS) for x in operands):
            return function(*map(number, operands))
        shape = self.broadcast([*map(shape_of, operands)])
        parts = [self.spread(x, shape) for x in operands]
        with self.b.within(Loop(self.b, ZERO).body):  # which is thrown away
            stand_ins = [Value(dtype_of(x), self.b.block) if shape_of(x) else number(x) for x in operands]
            dtype = function(*stand_ins).dtype
        return self.expression(
            shape,
            lambda indices: function(*(x.element(indices) for x in parts)),
            all(x.is_dense for x in parts),
            [pair for x in parts for pair in x.reads],
            dtype,
        )

    def fitted(self, x: Any, shape: Shape) -> Expression:
        """`spread`, for a value that is assigned."""
        b, own = self.b, shape_of(x)
        if (extra := len(own) - len(shape)) > 0:
            x = self.stored(x)
            for size in own[:extra]:
                self.require(b.equal(size, 1), "cannot assign an array that has more axes")
            x, own = x.viewed(own[extra:], x.strides[extra:]), own[extra:]
            x = x if own else self.element(x, ())
        for size, wanted in zip(own, shape[len(shape) - len(own) :], strict=True):
            fits = b.equal(size, wanted) | b.equal(size, 1)
            self.require(fits, "cannot assign an axis of size {} to one of {}", size, wanted)
        return self.spread(x, shape)

    def assign(self, target: Array, x: Any) -> None:
        """As in NumPy, the value is that from before the write."""
        source: Any = self.fitted(x, target.shape)
        if any(may_alias(y, target) and not (is_aligned and y == target) for y, is_aligned in source.reads):
            source = self.copy(source)
        is_flat = target.is_dense and source.is_dense
        self.over(target.shape, lambda at: self.put(target, at, self.element(source, at)), (), is_flat)


def may_alias(x: Array, y: Array) -> bool:
    """A buffer that a branch or a loop hands on may be any."""
    is_chosen = (z.buffer.op.blocks if z.buffer.op else z.buffer.block.parent for z in (x, y))
    return x.buffer is y.buffer or (x.dtype == y.dtype and any(is_chosen))


def rebuilt(model: tuple[Any, ...], items: Any) -> tuple[Any, ...]:
    return model._make(items) if hasattr(model, "_make") else tuple(items)
