"""Reductions that other kernels call, or that need more than a definition. Reduced axes keep size 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu import small_statistics as small
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.scalar.fold import out_of_range, totalling
from nbtensor._kernels.scalar.program import Program
from nbtensor._runtime import buffer_pool


def total(x: Array, axes: Shape, dtype: DType, combine: Literal["add", "multiply"] = "add") -> Array:
    """Return the sum or product of `x` as `dtype`. Floats are accumulated in float64."""
    if not tuning.left_to_numpy(x.size, x.dtype, dtype):
        out = reduce(totalling(x.dtype, dtype, combine), [x], axes)
        # The partial product in a vector lane can overflow or underflow where the product in order does not.
        # NumPy then takes it again, in order.
        if combine == "add" or not dtypes.is_float(dtype) or is_within(out, 0):
            return out
    elif x.dtype.kind == "c" and combine == "add" and not tuning.left_to_numpy(x.size):
        return by_parts(lambda parts: total(parts, axes, dtypes.real_of(dtype)), x, axes, dtype)
    return quiet().run(small.total(x.dtype, axes, True, dtype, combine), x)


def by_parts(linear: Callable[[Array], Array], x: Array, axes: Shape, dtype: DType) -> Array:
    """Apply a linear reduction of floats to the real and imaginary parts of `x`, giving the complex `dtype`.

    The two parts become a last axis that is not reduced, so one pass takes both.
    """
    out = buffer_pool.empty(shapes.after_reduction(x.shape, axes), dtype)
    elementwise.assign(out[..., None].view(dtypes.real_of(dtype)), linear(x[..., None].view(x.real.dtype)))
    return out


def is_within(x: Array, floor: float = -1) -> bool:
    """Return whether every element is finite, with a magnitude above `floor`.

    While kernels are being recorded this returns True, and adds a check that each replay makes.
    """
    if x.dtype.kind == "c":
        return is_within(x.real, floor) and is_within(x.imag, floor)
    if tuning.left_to_numpy(x.size):
        if x.size == 1:
            return bool(floor < abs(x.item()) < math.inf)
        finite = np.count_nonzero(np.isfinite(x)) == x.size
        return bool(finite and (floor < 0 or np.count_nonzero(np.abs(x) > floor) == x.size))
    return is_clear(reduce(out_of_range(Program((x.dtype,)), floor), [x], tuple(range(x.ndim))))
