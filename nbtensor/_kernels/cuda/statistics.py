"""Sums, extremes and moments. Reduced axes stay, as size 1. Floats are accumulated in float64."""

from __future__ import annotations

import functools
import math
from typing import Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, bool_, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, rows
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import Fold, extreme_of, position_of, summing, totalling, truth_of
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage


def total(
    x: DeviceArray, axes: Shape, dtype: DType, combine: Literal["add", "multiply"] = "add"
) -> DeviceArray:
    """The sum or product of `x` as `dtype`."""
    if dtype.kind != "c":
        return reduce(totalling(x.dtype, dtype, combine), [x], axes)
    if combine == "multiply":
        unsupported("prod of complex numbers")
    return elementwise.by_parts(lambda part: total(part, axes, part.dtype), x, dtype)


def mean(x: DeviceArray, axes: Shape, dtype: DType) -> DeviceArray:
    if dtype.kind == "c":
        return elementwise.by_parts(lambda part: mean(part, axes, part.dtype), x, dtype)
    return reduce(_averaging(x.dtype, dtype), [x], axes, _count(x, axes))


def variance(x: DeviceArray, axes: Shape, correction: float, root: bool) -> DeviceArray:
    """In two passes, which lose nothing to a large mean. With `root`, the standard deviation."""
    count = _count(x, axes)
    return rows.run(_variance(x.dtype, root), [x], axes, None, (count, max(count - correction, 0.0)))[0]


def extreme(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    return reduce(extreme_of(Program((x.dtype,)), largest), [x], axes)


def position_of_extreme(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    """Over one axis or all of them. The first NaN wins, and else the first extreme."""
    return reduce(position_of(x.dtype, largest), [x], axes)


def truth(x: DeviceArray, axes: Shape, every: bool) -> DeviceArray:
    """Whether any element is true, or every one."""
    if not x.size:
        return elementwise.filled(x.gpu, shapes.collapsed(x.shape, axes), every, bool_)
    return reduce(truth_of(x.dtype, every), [x], axes)


def _count(x: DeviceArray, axes: Shape) -> float:
    return float(math.prod([x.shape[axis] for axis in axes]))


def _averaging(source: DType, dtype: DType) -> Fold:
    return summing(formula("x", (source,), float64, float64), "x / y", dtype)


@functools.cache
def _variance(source: DType, root: bool) -> Recipe:
    squares = formula("(x - y) * (x - y)", (source, float64), float64, float64)
    spread = summing(squares, "math.sqrt(x / y)" if root else "x / y", dtypes.averaged(source))
    return Recipe((Stage(_averaging(source, float64), (0,)), Stage(spread, (0, 1))), kept=(2,))
