"""Fast paths for vector norms, which skip the scaling that guards against overflow and check the result.

`fallback` runs the definition of `vector_norm`, which does scale. Reduced axes stay, with size 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.cpu.statistics import is_within
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.recorders import preparation

# A float64 2-norm above this has lost nothing that matters to squares that underflowed.
SAFE_NORM = 2.0**-450

_UNSCALED_NORM = summing(formula("x * x", (float64,), float64, float64), "math.sqrt(x)", float64)


def vector_norm(x: Array, axes: Shape, order: float, fallback: Callable[..., Array]) -> Array:
    """Return the norms of `x`, which is not empty. A float64 2-norm that stays in range takes one pass."""
    if order != 2 or x.dtype != float64:
        return fallback([x], axes, order=order)
    out = reduce(_UNSCALED_NORM, [x], axes)
    _prepare(fallback)
    if is_within(out, SAFE_NORM):
        return out
    for key in slabs(x.shape, axes):
        norms = out[key]
        if not is_within(norms, SAFE_NORM):
            unsafe = ~((norms > SAFE_NORM) & (norms < math.inf))
            np.copyto(norms, fallback([x[key]], axes, order=order), where=unsafe)
    return out


def normalize(x: Array, axes: Shape, order: float, fallback: Callable[..., Array]) -> Array:
    """Return a float array divided by its norms, in its own precision. A zero vector is left as it is."""
    if dtypes.is_half(x.dtype):
        return elementwise.copy(normalize(elementwise.widened(x), axes, order, fallback), x.dtype)
    out = buffer_pool.empty(x.shape, x.dtype)
    divide = formula("x / select(y == 0, like(y, 1), y)", (x.dtype, x.dtype), x.dtype)
    tiny = float(np.finfo(x.dtype).smallest_normal)
    for key in slabs(x.shape, axes) if x.size else ():
        part, target = x[key], out[key]
        norms = vector_norm(part, axes, order, fallback)
        if not is_within(norms, tiny):
            unusable = np.isinf(norms) | ((norms > 0) & (norms < tiny))
            if unusable.any():  # the direction is still well defined, so scale those vectors into range
                maxima = np.where(unusable, fallback([part], axes, order=math.inf), 1)
                part = elementwise.evaluate(divide, [part, maxima], target)
                norms = np.where(unusable, vector_norm(part, axes, order, fallback), norms)
        elementwise.evaluate(divide, [part, norms], target)
    return out


@preparation
def _prepare(fallback: Callable[..., Array]) -> None:
    """Compile the scaled 2-norm with the unscaled one, so that no later value causes a wait."""
    fallback([np.ones(1)], (0,), order=2.0)
