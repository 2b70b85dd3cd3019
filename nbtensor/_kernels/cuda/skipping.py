"""Reductions of float arrays that skip NaN. Reduced axes stay, as size 1. Sums are taken in float64."""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, float64, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import memory, rows, statistics
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import Fold, extreme_number, position_of_number, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage


def total(x: DeviceArray, axes: Shape) -> DeviceArray:
    return reduce(_total(x.dtype, x.dtype), [x], axes)


def mean(x: DeviceArray, axes: Shape) -> DeviceArray:
    return rows.run(Recipe(_mean(x.dtype, x.dtype), kept=(3,)), [x], axes)[0]


def variance(x: DeviceArray, axes: Shape, correction: float, root: bool) -> DeviceArray:
    """In two passes. With `root`, the standard deviation."""
    return rows.run(_variance(x.dtype, root), [x, np.array(correction, float64)], axes)[0]


def extreme(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    return reduce(extreme_number(x.dtype, largest), [x], axes)


def position_of_extreme(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    """Over one axis or all of them."""
    if x.size:
        extremes = extreme(x, axes, largest)
        if np.isnan(memory.download(statistics.extreme(extremes, tuple(range(x.ndim)), True))).any():
            raise ValueError(f"nanarg{'max' if largest else 'min'}: a slice holds nothing but NaN")
    return reduce(position_of_number(x.dtype, largest), [x], axes)


def _total(source: DType, dtype: DType) -> Fold:
    return summing(formula("select(x == x, x, 0)", (source,), float64), "x", dtype)


@functools.cache
def _mean(source: DType, dtype: DType, first: int = 1) -> tuple[Stage, ...]:
    """The sum, the count and their ratio, as the operands from `first` on."""
    return (
        Stage(_total(source, float64), (0,)),
        Stage(summing(formula("x == x", (source,), int64), "x", float64), (0,)),
        Stage(formula("x / y", (float64, float64), dtype), (first, first + 1)),
    )


@functools.cache
def _variance(source: DType, root: bool) -> Recipe:
    squares = formula("select(x == x, (x - y) * (x - y), 0)", (source, float64), float64, float64)
    spread = "x / select(y > z, y - z, math.nan)"
    result = formula(f"math.sqrt({spread})" if root else spread, (float64,) * 3, source)
    later = Stage(summing(squares, "x", float64), (0, 4)), Stage(result, (5, 3, 1))
    return Recipe((*_mean(source, float64, 2), *later), kept=(6,))
