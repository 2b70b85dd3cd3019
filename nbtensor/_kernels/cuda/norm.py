"""Vector norms that neither overflow nor underflow on the way. Reduced axes stay, as size 1."""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, rows
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import Fold, extreme_of, summing
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage

# The power of two that brings a float64 near 1. Scaling by it loses nothing.
TOWARD_ONE = "from_bits(x, 2046 - min(max(to_bits(x) >> 52, 2), 2044) << 52)"


def vector_norm(x: DeviceArray, axes: Shape, order: float) -> DeviceArray:
    dtype = dtypes.averaged(x.dtype)
    if not x.size:
        return elementwise.filled(x.gpu, shapes.collapsed(x.shape, axes), 0 if order >= 0 else np.inf, dtype)
    if math.isinf(order):
        return reduce(_extreme_size(x.dtype, order > 0, dtype), [x], axes)
    if order in (0, 1):
        terms = formula("abs(x)" if order else "x != 0", (x.dtype,), float64, float64)
        return reduce(summing(terms, "x", dtype), [x], axes)
    if order != 2:
        return rows.run(_any_norm(x.dtype, order > 0), [x, np.array(order)], axes, None, (0, 1 / order))[0]
    if x.dtype == float64:
        return rows.run(_wide_norm(), [x], axes)[0]
    return reduce(summing(_squares(x.dtype), "math.sqrt(x)", dtype), [x], axes)


def normalize(x: DeviceArray, axes: Shape, order: float) -> DeviceArray:
    """A float array over its norms. Where those are 0 it is left as it is."""
    out = x.gpu.empty(x.shape, x.dtype)
    if order == 2 and x.dtype != float64:
        rows.run(_unit_vectors(x.dtype), [x], axes, out)
    else:
        rows.run(_any_unit_vectors(x.dtype), [x, np.array(order)], axes, out, (0, 1 / order))
    return out


def _squares(source: DType) -> Program:
    """Those of any type but float64 fit float64."""
    return formula("x * x", (source,), float64, float64)


def _extreme_size(source: DType, largest: bool, dtype: DType) -> Fold:
    return extreme_of(formula("abs(x)", (source,), dtype, dtype), largest)


@functools.cache
def _wide_norm() -> Recipe:
    pair = float64, float64
    stages = (
        Stage(_extreme_size(float64, True, float64), (0,)),
        Stage(formula(TOWARD_ONE, (float64,), float64), (1,)),
        Stage(summing(formula("(x * y) * (x * y)", pair, float64), "math.sqrt(x)", float64), (0, 2)),
        Stage(formula("x / y", pair, float64), (3, 2)),
    )
    return Recipe(stages, kept=(4,))


def _peak_and_root(source: DType, largest: bool) -> tuple[Stage, Stage]:
    """After `x` and the order: the dominant element's size, and the norm of `x` over that."""
    power = "select(abs(x) == y, y / y, ratio_power(abs(x) / y, z))"
    terms = formula(power, (source, float64, float64), float64, float64)
    root = summing(terms, "select(x == x, x**y, x)", float64)
    return Stage(_extreme_size(source, largest, float64), (0,)), Stage(root, (0, 2, 1))


@functools.cache
def _any_norm(source: DType, largest: bool) -> Recipe:
    norm = formula("select((x > 0) & (x < math.inf), x * y, x)", (float64, float64), dtypes.averaged(source))
    return Recipe((*_peak_and_root(source, largest), Stage(norm, (2, 3))), kept=(4,))


@functools.cache
def _unit_vectors(dtype: DType) -> Recipe:
    inverse = "select(x == 0, 1.0, select(x < math.inf, 1 / math.sqrt(x), math.nan))"
    scaled = formula("x * y", (dtype, float64), dtypes.computed(dtype), float64).then("x", dtype)
    return Recipe((Stage(summing(_squares(dtype), inverse, float64), (0,)),), Stage(scaled, (0, 1)))


@functools.cache
def _any_unit_vectors(dtype: DType) -> Recipe:
    scaled = formula("select(y == 0, x, x / y / z)", (dtype, float64, float64), dtype, float64)
    return Recipe(_peak_and_root(dtype, True), Stage(scaled, (0, 2, 3)))
