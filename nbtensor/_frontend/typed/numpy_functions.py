"""NumPy's functions that create, view, reduce and multiply arrays.

`numpy_loops` and `linalg_loops` have the rest, as Python loops.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, float64, int64
from nbtensor._frontend.messages import check_arguments
from nbtensor._frontend.typed import linalg_loops, numpy_loops
from nbtensor._frontend.typed.arithmetic import Arithmetic, common_type, ufunc_name
from nbtensor._frontend.typed.arrays import (
    ARRAYS,
    ArrayBuilder,
    ArrayView,
    Dims,
    dtype_of,
    number,
    shape_of,
    size_of,
    static,
)
from nbtensor._frontend.typed.indexing import Indexing
from nbtensor._frontend.typed.reducing import REDUCTIONS, emit_product, emit_reduction
from nbtensor._njit.program import ONE, ZERO

_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "asanyarray": "asarray",
    "concat": "concatenate",
}
_TAKE_DTYPE = ("mean", "prod", "sum")  # the third parameter of NumPy's other reductions is `out`
_VARIADIC_METHODS = ("reshape", "transpose")  # these take a tuple, or its items one by one
_LOOPS = {name: getattr(module, name) for module in (numpy_loops, linalg_loops) for name in module.__all__}
_LOOPS["python_extreme"] = numpy_loops.python_extreme


def supported_dtype(given: Any) -> DType:
    dtype = np.dtype(
        given.name.replace("boolean", "bool") if type(given).__module__.startswith("numba.") else given
    )
    if dtype.kind not in "biu" and dtype.name not in ("float32", "float64"):
        what = "complex numbers are" if dtype.kind == "c" else f"{dtype} is"
        raise TypeError(f"{what} not supported; use float32, float64, integers or bool")
    return np.dtype(dtype.name)


def _to_join(arrays: Any) -> tuple[Any, ...]:
    if not isinstance(arrays, tuple) or not arrays:
        raise TypeError("the arrays to join must be in a tuple or a list, as in np.stack((a, b))")
    return arrays


class NumPy:
    """The method `np_name` implements `np.name`, with the same parameters or a subset of them."""

    def __init__(
        self, arrays: ArrayBuilder, arithmetic: Arithmetic, indexing: Indexing, inline: Callable[..., Any]
    ) -> None:
        self.arrays, self.b, self._arithmetic = arrays, arrays.b, arithmetic
        self._indexing, self._inline = indexing, inline

    def call(self, name: str, values: Sequence[Any], options: dict[str, Any]) -> Any:
        name = _SYNONYMS.get(name, name)
        own = getattr(self, f"np_{name}", None)
        if name in REDUCTIONS:
            own = functools.partial(self._reduce_as if name in _TAKE_DTYPE else self._reduce, name)
        if own is not None:
            check_arguments(f"np.{name}", own, values, options)
            return own(*values, **options)
        if name in _LOOPS:
            module = "np.linalg" if name in linalg_loops.__all__ else "np"
            check_arguments(f"{module}.{name}", _LOOPS[name], values, options)
            return self._inline(_LOOPS[name], values, options)
        if (ours := ufunc_name(name)) is None or not isinstance(ufunc := getattr(np, name), np.ufunc):
            return NotImplemented
        if not ufunc.nin <= len(values) <= ufunc.nin + ("out" not in options) or options.keys() - {"out"}:
            parameters = "x" if ufunc.nin == 1 else "x1, x2"
            raise TypeError(f"np.{name} can be compiled only as np.{name}({parameters}, out=None)")
        operands = values[: ufunc.nin]
        if name == "rint" and dtype_of(self._operand(operands[0])).kind != "f":  # `round` would keep integers
            operands = [self.cast(operands[0], float64)]
        return self._ufunc(ours, operands, *values[ufunc.nin :], **options)

    def method(self, name: str, owner: Any, values: list[Any], options: dict[str, Any]) -> Any:
        if name in _VARIADIC_METHODS and len(values) > 1:
            values = [tuple(values)]
        if name in ("fill", "sort"):
            self.arrays.materialize_pending()
        if name == "fill":
            return self.arrays.assign(self.arrays.materialized(owner), number(*values))
        if name == "sort":
            owner = self.arrays.materialized(owner)
            return self.arrays.assign(owner, self.call(name, [owner, *values], options))
        if name == "flatten":
            return self.np_ravel(self.arrays.copy(owner), *values, **options)
        if name == "item" and not values:
            size = size_of(shape_of(owner))
            self.arrays.require(self.b.equal(size, 1), "item needs an array of one element, not {}", size)
            return self.arrays.element(self.arrays.consume(owner), (ZERO,) * len(shape_of(owner)))
        return self.call(name, [owner, *values], options)

    def _ufunc(self, name: str, operands: Sequence[Any], out: Any = None) -> Any:
        found = self._arithmetic.ufunc(name, *map(self._operand, operands))
        return found if out is None else self._into(out, found)

    def _into(self, out: Any, x: Any) -> ArrayView:
        if not isinstance(out, ArrayView) or (dtype_of(x).kind == "f" and out.dtype.kind != "f"):
            raise TypeError(
                f"out must be an existing array whose dtype can hold the result, which is {dtype_of(x)}"
            )
        self.arrays.consume(x)
        self.arrays.materialize_pending()
        self.arrays.assign(out, x)
        return out

    def _operand(self, x: Any) -> Any:
        return self.array(x) if isinstance(x, tuple) else x

    def _view_of(self, x: Any) -> ArrayView:
        if not isinstance(x := self.arrays.materialized(self._operand(x)), ArrayView):
            raise TypeError("an array is needed here, not a number; make one with np.array([x])")
        return x

    def _axis(self, axis: Any, rank: int) -> int:
        if not -rank <= (axis := operator.index(static(axis))) < rank:
            raise ValueError(f"axis {axis} is out of bounds for a {rank}-d array")
        return axis % rank

    # Making arrays

    def _shape(self, given: Any) -> Dims:
        sizes = [*map(self.arrays.integer, given if isinstance(given, tuple) else [given])]
        if not sizes:
            raise TypeError("a 0-d array cannot be made here; use a number, or the shape (1,)")
        for size in sizes:
            self.b.check(size < 0, self.arrays.failure(ValueError, "an axis cannot have the size {}"), size)
        return tuple(self.b.maximum(size, 0) for size in sizes)

    def np_empty(self, shape: Any, dtype: Any = None) -> ArrayView:
        return self.arrays.empty(self._shape(shape), supported_dtype(dtype))

    def np_full(self, shape: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
        out = self.np_empty(shape, dtype_of(fill_value) if dtype is None else dtype)
        self.arrays.assign(out, fill_value)
        return out

    def np_zeros(self, shape: Any, dtype: Any = None) -> ArrayView:
        return self.np_full(shape, 0.0, dtype)

    def np_ones(self, shape: Any, dtype: Any = None) -> ArrayView:
        return self.np_full(shape, 1.0, dtype)

    def np_empty_like(self, prototype: Any, dtype: Any = None) -> ArrayView:
        return self.np_empty(self._view_of(prototype).shape, dtype_of(prototype) if dtype is None else dtype)

    def np_full_like(self, a: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
        return self.np_full(self._view_of(a).shape, fill_value, dtype_of(a) if dtype is None else dtype)

    def np_zeros_like(self, a: Any, dtype: Any = None) -> ArrayView:
        return self.np_full_like(a, 0, dtype)

    def np_ones_like(self, a: Any, dtype: Any = None) -> ArrayView:
        return self.np_full_like(a, 1, dtype)

    def array(self, items: Any, dtype: Any = None) -> Any:
        if not isinstance(items, tuple):
            return self.np_astype(items, dtype_of(items) if dtype is None else dtype)
        parts = [self.array(x) if isinstance(x, tuple) else self.arrays.materialized(x) for x in items]
        if len({len(shape_of(x)) for x in parts}) > 1:
            raise ValueError("np.array needs items of one shape, but these differ in their number of axes")
        inner = shape_of(parts[0]) if parts else ()
        out = self.np_empty(
            (len(parts), *inner), np.result_type(*map(dtype_of, parts)) if dtype is None and parts else dtype
        )
        for k, x in enumerate(parts):
            self._require_same_shape(shape_of(x), inner)
            self._indexing.write(self._indexing.subscript(out, k), x)
        return out

    np_array = array

    def _require_same_shape(self, shape: Dims, other: Dims) -> None:
        for sizes in zip(shape, other, strict=True):
            self.arrays.require(
                self.b.equal(*sizes),
                "cannot join arrays whose shapes do not match: an axis has sizes {} and {}",
                *sizes,
            )

    def np_asarray(self, a: Any, dtype: Any = None) -> Any:
        is_ready = isinstance(a, ARRAYS) and (dtype is None or supported_dtype(dtype) == a.dtype)
        return a if is_ready else self.array(a, dtype)

    def np_ascontiguousarray(self, a: Any) -> ArrayView:
        x = self._view_of(a)
        return x if x.is_contiguous else self._read_only_copy(x)

    def _read_only_copy(self, x: ArrayView) -> ArrayView:
        """Return a copy where NumPy would return a copy or a view, depending on the strides at run time.

        It is read-only, since a write to it might be meant for the original.
        """
        copy = self.arrays.copy(x)
        return copy.with_layout(copy.shape, copy.strides, True, is_writable=False)

    def cast(self, x: Any, dtype: DType) -> Any:
        return self.arrays.mapped(lambda y: self.b.cast(y, dtype), self._operand(x))

    def np_astype(self, x: Any, dtype: Any) -> Any:
        return self.cast(x, supported_dtype(dtype))

    def np_copy(self, a: Any) -> Any:
        return self.np_astype(a, dtype_of(a))

    def np_concatenate(self, arrays: tuple[Any, ...], axis: Any = 0) -> ArrayView:
        parts = [*map(self._view_of, _to_join(arrays))]
        if len(ranks := sorted({len(x.shape) for x in parts})) > 1:
            raise ValueError(f"cannot join a {ranks[0]}-d array and a {ranks[1]}-d one; reshape one of them")
        first, axis = parts[0].shape, self._axis(axis, len(parts[0].shape))
        size = sum((x.shape[axis] for x in parts), ZERO)
        out = self.np_empty((*first[:axis], size, *first[axis + 1 :]), np.result_type(*map(dtype_of, parts)))
        start = ZERO
        for x in parts:
            self._require_same_shape(x.shape[:axis] + x.shape[axis + 1 :], first[:axis] + first[axis + 1 :])
            self.arrays.assign(
                out.with_layout(x.shape, out.strides, not axis, offset=start * out.strides[axis]), x
            )
            start = start + x.shape[axis]
        return out

    def np_stack(self, arrays: tuple[Any, ...], axis: Any = 0) -> ArrayView:
        return self.np_concatenate(tuple(self.np_expand_dims(x, axis) for x in _to_join(arrays)), axis)

    def np_hstack(self, tup: tuple[Any, ...]) -> ArrayView:
        parts = tuple(map(self.np_atleast_1d, _to_join(tup)))
        return self.np_concatenate(parts, int(len(parts[0].shape) > 1))

    def np_vstack(self, tup: tuple[Any, ...]) -> ArrayView:
        return self.np_concatenate(tuple(map(self.np_atleast_2d, _to_join(tup))))

    def np_column_stack(self, tup: tuple[Any, ...]) -> ArrayView:
        return self.np_concatenate(
            tuple(x if len(shape_of(x)) > 1 else self.np_expand_dims(x, 1) for x in _to_join(tup)), 1
        )

    # Views

    def np_shape(self, a: Any) -> Dims:
        return shape_of(self.arrays.materialized(self._operand(a)))

    def np_size(self, a: Any) -> Any:
        return size_of(self.np_shape(a))

    def np_ndim(self, a: Any) -> int:
        return len(self.np_shape(a))

    def np_atleast_1d(self, x: Any) -> ArrayView:
        return self._view_of(x if isinstance(x, (*ARRAYS, tuple)) else (x,))

    def np_atleast_2d(self, x: Any) -> ArrayView:
        x = self.np_atleast_1d(x)
        return x if len(x.shape) > 1 else self.np_expand_dims(x, 0)

    def np_expand_dims(self, a: Any, axis: Any) -> ArrayView:
        x = self._view_of(a)
        return self._indexing.subscript(x, (*[slice(None)] * self._axis(axis, len(x.shape) + 1), None)).view

    def np_transpose(self, a: Any, axes: Any = None) -> ArrayView:
        x = self._view_of(a)
        rank = len(x.shape)
        order = (
            range(rank)[::-1]
            if axes is None
            else [self._axis(k, rank) for k in (axes if isinstance(axes, tuple) else [axes])]
        )
        if sorted(order) != [*range(rank)]:
            raise ValueError(f"transpose needs each axis of a {rank}-d array once, not {tuple(order)}")
        return x.with_layout(
            [x.shape[k] for k in order],
            [x.strides[k] for k in order],
            x.is_contiguous and [*order] == sorted(order),
        )

    def np_swapaxes(self, a: Any, axis1: Any, axis2: Any) -> ArrayView:
        order = [*range(len(shape_of(a)))]
        first, second = (self._axis(k, len(order)) for k in (axis1, axis2))
        order[first], order[second] = second, first
        return self.np_transpose(a, tuple(order))

    def np_flip(self, m: Any, axis: Any = None) -> ArrayView:
        x = self._view_of(m)
        axes = range(len(x.shape)) if axis is None else [self._axis(axis, len(x.shape))]
        offset = sum(((x.shape[k] - 1) * x.strides[k] for k in axes), x.offset)
        return x.with_layout(
            x.shape, [0 - n if k in axes else n for k, n in enumerate(x.strides)], offset=offset
        )

    def np_flipud(self, m: Any) -> ArrayView:
        return self.np_flip(m, 0)

    def np_fliplr(self, m: Any) -> ArrayView:
        return self.np_flip(m, 1)

    def np_ravel(self, a: Any) -> ArrayView:
        x = self.np_ascontiguousarray(a)
        return x.with_layout([size_of(x.shape)], [ONE], True)

    def np_reshape(self, a: Any, shape: Any) -> ArrayView:
        x = self._view_of(a)
        x = x if len(x.shape) == 1 else self.np_ravel(x)
        (size,), (stride,) = x.shape, x.strides
        given = [*map(self.arrays.integer, shape if isinstance(shape, tuple) else [shape])]
        b, is_open = self.b, [self.b.equal(n, -1) for n in given]
        known = self._shape(tuple(b.select(opens, 1, n) for n, opens in zip(given, is_open, strict=True)))
        count = sum((b.cast(opens, int64) for opens in is_open), ZERO)
        self.arrays.require(count <= 1, "reshape can infer only one size, but more than one is -1")
        sizes = tuple(
            b.select(opens, size // size_of(known), n) for n, opens in zip(known, is_open, strict=True)
        )
        total = math.prod((b.cast(n, float64) for n in sizes), start=number(1.0))  # a float cannot overflow
        self.arrays.require(
            self.b.equal(total, size),
            "cannot reshape {} elements into a shape that holds {}",
            size,
            size_of(sizes),
        )
        return x.with_layout(
            sizes, [n * stride for n in ArrayView.contiguous(x.buffer, sizes).strides], x.is_contiguous
        )

    # Arithmetic

    def np_where(self, condition: Any, *values: Any) -> Any:
        if not values:
            return self.call("nonzero", [condition], {})
        if len(values) != 2:
            raise TypeError("np.where takes a condition alone, or with both x and y")
        b, operands = self.b, [*map(self._operand, values)]
        dtype = np.result_type(*map(dtype_of, operands))
        return self.arrays.mapped(
            lambda c, x, y: b.select(b.cast(c, bool_), b.cast(x, dtype), b.cast(y, dtype)),
            condition,
            *operands,
        )

    def np_clip(self, a: Any, a_min: Any, a_max: Any) -> Any:
        if a_min is None and a_max is None:
            return self.np_copy(a)
        for name, bound in (("maximum", a_min), ("minimum", a_max)):
            if bound is not None:
                is_weak = dtype_of(a).kind == "f" and not isinstance(bound, ARRAYS)
                a = self._arithmetic.ufunc(name, a, self.cast(bound, dtype_of(a)) if is_weak else bound)
        return a

    def np_round(self, a: Any, decimals: Any = 0) -> Any:
        ufunc, digits = self._arithmetic.ufunc, static(decimals)
        if not digits or (dtype_of(a).kind != "f" and digits > 0):
            return ufunc("round", a)
        scale = dtype_of(a).type(10.0**digits) if dtype_of(a).kind == "f" else 10.0**digits
        return self.cast(ufunc("divide", ufunc("round", ufunc("multiply", a, scale)), scale), dtype_of(a))

    def _reduce_as(
        self, name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: Any = False
    ) -> Any:
        if dtype is None:
            return self._reduce(name, a, axis, keepdims=keepdims)
        return self.np_astype(self._reduce(name, self.np_astype(a, dtype), axis, keepdims=keepdims), dtype)

    def _reduce(self, name: str, a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x = self._operand(a)
        rank = len(shape_of(x))
        if axis is None:
            axis = tuple(range(rank))
        named = axis if isinstance(axis, tuple) else [axis]
        axes = sorted({self._axis(k, rank) for k in named})
        found = emit_reduction(self.arrays, name, x, axes)
        kept = tuple(ONE if k in axes else size for k, size in enumerate(shape_of(x)))
        return self.np_reshape(self.np_atleast_1d(found), kept) if static(keepdims) else found

    def np_matmul(self, a: Any, b: Any, out: Any = None) -> Any:
        operands = [self._view_of(a), self._view_of(b)]
        dtype = common_type(*operands)
        if (rank := max(len(x.shape) for x in operands)) > 2:
            raise TypeError(
                f"a matrix product takes 1-d and 2-d arrays here, not a {rank}-d one; "
                "loop over its leading axes"
            )
        found = emit_product(
            self.arrays, *(x if x.dtype == dtype else self.arrays.copy(x, dtype) for x in operands)
        )
        return found if out is None else self._into(out, found)

    def np_dot(self, a: Any, b: Any, out: Any = None) -> Any:
        if not all(isinstance(x, (*ARRAYS, tuple)) for x in (a, b)):
            return self._ufunc("multiply", [a, b], out)
        return self.np_matmul(a, b, out)
