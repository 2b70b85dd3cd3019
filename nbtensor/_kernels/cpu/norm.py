"""Vector norms that neither overflow nor underflow on the way. Reduced axes stay, as size 1."""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType, float64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.cpu.statistics import is_within
from nbtensor._kernels.scalar.fold import Fold, extreme_of, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import preparation

# A float64 2-norm above this has lost nothing that matters to squares that underflowed.
SAFE_NORM = 2.0**-450


def vector_norm(x: Array, axes: Shape, order: float) -> Array:
    dtype = dtypes.averaged(x.dtype)
    if not x.size:
        return elementwise.full(shapes.collapsed(x.shape, axes), np.array(0 if order >= 0 else np.inf, dtype))
    if math.isinf(order):
        return _extreme_size(x, axes, order > 0, dtype)
    if order in (0, 1):
        terms = formula("abs(x)" if order else "x != 0", (x.dtype,), float64, float64)
        return reduce(summing(terms, "x", dtype), [x], axes)
    if order == 2:
        out = reduce(_root_of_squares(x.dtype), [x], axes)
        if x.dtype != float64:  # the square of any other type fits float64
            return out
        _prepare_rescue()
        if is_within(out, SAFE_NORM):
            return out
    else:
        out = buffer_pool.empty(shapes.collapsed(x.shape, axes), dtype)
    for key in slabs(x.shape, axes):
        part = out[key]
        if order != 2:
            part[...] = _scaled_norm(x[key], axes, order)
        elif not is_within(part, SAFE_NORM):
            unsafe = ~((part > SAFE_NORM) & (part < math.inf))
            np.copyto(part, _scaled_norm(x[key], axes, order), where=unsafe)
    return out


def normalize(x: Array, axes: Shape, order: float) -> Array:
    """A float array over its norms. Where those are 0 it is left as it is."""
    if dtypes.is_half(x.dtype):
        return elementwise.copy(normalize(elementwise.widened(x), axes, order), x.dtype)
    out = buffer_pool.empty(x.shape, x.dtype)
    divide = formula("x / select(y == 0, like(y, 1), y)", (x.dtype, x.dtype), x.dtype)
    for key in slabs(x.shape, axes) if x.size else ():
        part, target = x[key], out[key]
        norms = vector_norm(part, axes, order)
        if (
            not is_within(norms, tiny := float(np.finfo(x.dtype).smallest_normal))
            and (unusable := np.isinf(norms) | ((norms > 0) & (norms < tiny))).any()
        ):  # the direction is still well defined, so bring those vectors into range
            peaks = np.where(unusable, _extreme_size(part, axes, True, x.dtype), 1)
            part = elementwise.evaluate(divide, [part, peaks], target)
            norms = np.where(unusable, vector_norm(part, axes, order), norms)
        elementwise.evaluate(divide, [part, norms], target)
    return out


@functools.cache
def _root_of_squares(source: DType) -> Fold:
    return summing(formula("x * x", (source,), float64, float64), "math.sqrt(x)", dtypes.averaged(source))


def _extreme_size(x: Array, axes: Shape, largest: bool, dtype: DType) -> Array:
    return reduce(extreme_of(formula("abs(x)", (x.dtype,), dtype, dtype), largest), [x], axes)


def _scaled_norm(x: Array, axes: Shape, order: float) -> Array:
    """The norm of `x` over its dominant element, times that element."""
    dtype = dtypes.averaged(x.dtype)
    peak = _extreme_size(x, axes, order > 0, dtypes.computed(dtype))
    power = "(x / y) * (x / y)" if order == 2 else "ratio_power(abs(x) / y, z)"
    terms = formula(power, (x.dtype, peak.dtype, float64), float64, float64)
    root = reduce(summing(terms, "x**y", float64), [x, peak, np.array(float(order))], axes, 1 / order)
    ordinary = (peak > 0) & (peak < math.inf)
    return quiet().run(lambda: np.where(ordinary, peak * root, peak).astype(dtype))


@preparation
def _prepare_rescue() -> None:
    """Compile the careful 2-norm with the quick one, so that no later value causes a wait."""
    _scaled_norm(np.ones(1), (0,), 2)
