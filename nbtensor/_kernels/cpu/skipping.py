"""Reductions of float arrays that skip NaN. Reduced axes stay, as size 1. Sums are taken in float64."""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.scalar.fold import extreme_number, position_of_number, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool


def total(x: Array, axes: Shape, dtype: DType | None = None) -> Array:
    dtype = dtype or x.dtype
    if tuning.left_to_numpy(x.size):
        return quiet().run(lambda: np.asarray(np.nansum(x.astype(float64), axes, keepdims=True), dtype))
    return reduce(summing(formula("select(x == x, x, 0)", (x.dtype,), float64), "x", dtype), [x], axes)


def mean(x: Array, axes: Shape) -> Array:
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), x.dtype)
    for key in slabs(x.shape, axes):
        elementwise.assign(out[key], _ratio(total(x[key], axes, float64), _count(x[key], axes)))
    return out


def variance(x: Array, axes: Shape, correction: float, root: bool) -> Array:
    """In two passes. With `root`, the standard deviation."""
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), x.dtype)
    for key in slabs(x.shape, axes):
        part, count = x[key], _count(x[key], axes)
        squares = _squares(part, _ratio(total(part, axes, float64), count), axes)
        spread = _ratio(squares, np.where(count > correction, count - correction, np.nan))
        elementwise.assign(out[key], np.asarray(np.sqrt(spread)) if root else spread)
    return out


def extreme(x: Array, axes: Shape, largest: bool) -> Array:
    if tuning.left_to_numpy(x.size):
        ufunc = np.fmax if largest else np.fmin
        return np.asarray(ufunc.reduce(elementwise.widened(x), axes, keepdims=True), x.dtype)
    return reduce(extreme_number(x.dtype, largest), [x], axes)


def position_of_extreme(x: Array, axes: Shape, largest: bool) -> Array:
    """Over one axis or all of them."""
    if not x.size:
        return np.empty(shapes.collapsed(x.shape, axes), int64)
    found = reduce(position_of_number(x.dtype, largest), [x], axes)
    chosen = np.take_along_axis(x, found, axes[0]) if len(axes) == 1 else x.flat[found.item()]
    if np.isnan(chosen).any():
        raise ValueError(f"nanarg{'max' if largest else 'min'}: a slice holds nothing but NaN")
    return found


def _count(x: Array, axes: Shape) -> Array:
    if tuning.left_to_numpy(x.size):
        return np.asarray(np.sum(~np.isnan(x), axes, keepdims=True))
    return reduce(summing(formula("x == x", (x.dtype,), int64), "x", int64), [x], axes)


def _squares(x: Array, centre: Array, axes: Shape) -> Array:
    if tuning.left_to_numpy(x.size):
        return quiet().run(
            lambda: np.sum(np.square(x.astype(float64) - centre), axes, keepdims=True, where=~np.isnan(x))
        )
    terms = formula("select(x == x, (x - y) * (x - y), 0)", (x.dtype, float64), float64, float64)
    return reduce(summing(terms, "x", float64), [x, centre], axes)


def _ratio(a: Array, b: Array) -> Array:
    return np.asarray(quiet().run(np.divide, a, b))
