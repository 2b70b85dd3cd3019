"""Sums, extremes and moments. Reduced axes stay, as size 1. Floats are accumulated in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType, float64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.elementwise import widened
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.scalar.fold import (
    accumulator,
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
    if x.dtype.kind == "c" and combine == "add" and not tuning.left_to_numpy(x.size):
        return _by_parts(total, x, axes, dtype)
    if not tuning.left_to_numpy(x.size, x.dtype, dtype):
        out = reduce(totalling(x.dtype, dtype, combine), [x], axes)
        # Vector lanes can leave the range where the product in order would not, and then it is taken so.
        if combine == "add" or not dtypes.is_float(dtype) or is_within(out, 0):
            return out
    return quiet().run(_small_total, np.add if combine == "add" else np.multiply, x, axes, dtype)


def mean(x: Array, axes: Shape, dtype: DType) -> Array:
    count = _count(x, axes)
    if x.dtype.kind == "c" and not tuning.left_to_numpy(x.size):
        return _by_parts(mean, x, axes, dtype)
    if tuning.left_to_numpy(x.size, x.dtype):
        return quiet().run(
            lambda: np.asarray(_small_total(np.add, x, axes, accumulator(dtype)) / count, dtype)
        )
    return reduce(summing(formula("x", (x.dtype,), float64, float64), "x / y", dtype), [x], axes, count)


def variance(x: Array, axes: Shape, correction: float, root: bool) -> Array:
    """In two passes, which lose nothing to a large mean. With `root`, the standard deviation."""
    dtype, freedom = dtypes.averaged(x.dtype), max(_count(x, axes) - correction, 0.0)
    if tuning.left_to_numpy(x.size, x.dtype):
        return quiet().run(_small_variance, x, axes, freedom, root, dtype)
    squares = formula("(x - y) * (x - y)", (x.dtype, float64), float64, float64)
    fold = summing(squares, "math.sqrt(x / y)" if root else "x / y", dtype)
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), dtype)
    for key in slabs(x.shape, axes):
        part = x[key]
        centre = reduce(
            summing(formula("x", (x.dtype,), float64, float64), "x / y", float64),
            [part],
            axes,
            _count(x, axes),
        )
        out[key] = reduce(fold, [part, centre], axes, freedom)
    return out


def extreme(x: Array, axes: Shape, largest: bool) -> Array:
    if tuning.left_to_numpy(x.size, x.dtype):
        return np.asarray(
            (np.maximum if largest else np.minimum).reduce(widened(x), axes, keepdims=True), x.dtype
        )
    return reduce(extreme_of(Program((x.dtype,)), largest), [x], axes)


def position_of_extreme(x: Array, axes: Shape, largest: bool) -> Array:
    """Over one axis or all of them. The first NaN wins, and else the first extreme."""
    if tuning.left_to_numpy(x.size, x.dtype):
        axis = axes[0] if len(axes) == 1 else None
        return np.asarray((np.argmax if largest else np.argmin)(widened(x), axis, keepdims=True), np.int64)
    return reduce(position_of(x.dtype, largest), [x], axes)


def truth(x: Array, axes: Shape, every: bool) -> Array:
    """Whether any element is true, or every one."""
    if tuning.left_to_numpy(x.size, x.dtype):
        return np.asarray(quiet().run(np.all if every else np.any, x, axes, keepdims=True))
    return reduce(truth_of(x.dtype, every), [x], axes)


def _count(x: Array, axes: Shape) -> float:
    return float(math.prod([x.shape[axis] for axis in axes]))


def _by_parts(linear: Callable[..., Array], x: Array, axes: Shape, dtype: DType) -> Array:
    """The two parts become one more axis, which is not reduced."""
    out = buffer_pool.empty(shapes.collapsed(x.shape, axes), dtype)
    real = dtypes.real_of(dtype)
    elementwise.assign(out[..., None].view(real), linear(x[..., None].view(x.real.dtype), axes, real))
    return out


def _small_total(ufunc: np.ufunc, x: Array, axes: Shape, dtype: DType) -> Array:
    terms = x if np.can_cast(x.dtype, dtype) else x.astype(dtype)
    return np.asarray(ufunc.reduce(terms, axes, accumulator(dtype), keepdims=True)).astype(dtype, copy=False)


def _small_variance(x: Array, axes: Shape, freedom: float, root: bool, dtype: DType) -> Array:
    deviations = widened(x) - mean(x, axes, float64)
    result = _small_total(np.add, np.asarray(deviations * deviations), axes, float64) / freedom
    return np.asarray(np.sqrt(result) if root else result, dtype)


def is_within(x: Array, floor: float = -1) -> bool:
    """Whether each element is finite, and larger than `floor` in size. A recording has each replay check."""
    if x.dtype.kind == "c":
        return is_within(x.real, floor) and is_within(x.imag, floor)
    if tuning.left_to_numpy(x.size):
        return bool(np.isfinite(x).all() and (floor < 0 or (np.abs(x) > floor).all()))
    return is_clear(reduce(out_of_range(Program((x.dtype,)), floor), [x], tuple(range(x.ndim))))
