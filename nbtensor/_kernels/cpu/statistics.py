"""Sums, extremes and moments. Reduced axes stay, as size 1. Floats are accumulated in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType, float64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu import small_statistics as small
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.scalar.fold import (
    Fold,
    extreme_of,
    out_of_range,
    position_of,
    summing,
    totalling,
    truth_of,
)
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import buffer_pool


def total(x: Array, axes: Shape, dtype: DType, combine: Literal["add", "multiply"] = "add") -> Array:
    """The sum or product of `x` as `dtype`."""
    if not tuning.left_to_numpy(x.size, x.dtype, dtype):
        out = reduce(totalling(x.dtype, dtype, combine), [x], axes)
        # Vector lanes can leave the range where the product in order would not, and then it is taken so.
        if combine == "add" or not dtypes.is_float(dtype) or is_within(out, 0):
            return out
    elif x.dtype.kind == "c" and combine == "add" and not tuning.left_to_numpy(x.size):
        return _by_parts(total, x, axes, dtype)
    return quiet().run(small.total(x.dtype, axes, True, dtype, combine), x)


def mean(x: Array, axes: Shape, dtype: DType) -> Array:
    if tuning.left_to_numpy(x.size):
        return quiet().run(small.mean(x.dtype, axes, True, dtype), x)
    if x.dtype.kind == "c":
        return _by_parts(mean, x, axes, dtype)
    return reduce(_averaging(x.dtype, dtype), [x], axes, _count(x, axes))


def variance(x: Array, axes: Shape, correction: float, root: bool) -> Array:
    """In two passes, which lose nothing to a large mean. With `root`, the standard deviation."""
    if tuning.left_to_numpy(x.size, x.dtype):
        return quiet().run(small.variance(x.dtype, axes, True, correction, root), x)
    count, fold = _count(x, axes), _deviating(x.dtype, root)

    def of_slab(part: Array) -> Array:
        centre = reduce(_averaging(x.dtype, float64), [part], axes, count)
        return reduce(fold, [part, centre], axes, max(count - correction, 0.0))

    if x.size <= tuning.slab_results * count:
        return of_slab(x)
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), dtypes.averaged(x.dtype))
    for key in slabs(x.shape, axes):
        out[key] = of_slab(x[key])
    return out


def extreme(x: Array, axes: Shape, largest: bool) -> Array:
    if tuning.left_to_numpy(x.size, x.dtype):
        return quiet().run(small.extreme(x.dtype, axes, True, largest), x)
    return reduce(extreme_of(Program((x.dtype,)), largest), [x], axes)


def position_of_extreme(x: Array, axes: Shape, largest: bool) -> Array:
    """Over one axis or all of them. The first NaN wins, and else the first extreme."""
    if tuning.left_to_numpy(x.size, x.dtype):
        return small.position_of_extreme(x.dtype, axes, True, largest)(x)
    return reduce(position_of(x.dtype, largest), [x], axes)


def truth(x: Array, axes: Shape, every: bool) -> Array:
    """Whether any element is true, or every one."""
    if tuning.left_to_numpy(x.size, x.dtype):
        return quiet().run(small.truth(x.dtype, axes, True, every), x)
    return reduce(truth_of(x.dtype, every), [x], axes)


@functools.cache
def _averaging(source: DType, dtype: DType) -> Fold:
    return summing(formula("x", (source,), float64, float64), "x / y", dtype)


@functools.cache
def _deviating(source: DType, root: bool) -> Fold:
    squares = formula("(x - y) * (x - y)", (source, float64), float64, float64)
    return summing(squares, "math.sqrt(x / y)" if root else "x / y", dtypes.averaged(source))


def _count(x: Array, axes: Shape) -> float:
    return float(math.prod([x.shape[axis] for axis in axes]))


def _by_parts(linear: Callable[..., Array], x: Array, axes: Shape, dtype: DType) -> Array:
    """The two parts become one more axis, which is not reduced."""
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), dtype)
    real = dtypes.real_of(dtype)
    elementwise.assign(out[..., None].view(real), linear(x[..., None].view(x.real.dtype), axes, real))
    return out


def is_within(x: Array, floor: float = -1) -> bool:
    """Whether each element is finite, and larger than `floor` in size. A recording has each replay check."""
    if x.dtype.kind == "c":
        return is_within(x.real, floor) and is_within(x.imag, floor)
    if tuning.left_to_numpy(x.size):
        if x.size == 1:
            return bool(floor < abs(x.item()) < math.inf)
        finite = np.count_nonzero(np.isfinite(x)) == x.size
        return bool(finite and (floor < 0 or np.count_nonzero(np.abs(x) > floor) == x.size))
    return is_clear(reduce(out_of_range(Program((x.dtype,)), floor), [x], tuple(range(x.ndim))))
