"""Reductions that other kernels call, or that need more than a definition. Reduced axes keep size 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import extreme_of, totalling
from nbtensor._kernels.scalar.program import Program


def total(
    x: DeviceArray, axes: Shape, dtype: DType, combine: Literal["add", "multiply"] = "add"
) -> DeviceArray:
    """Return the sum or product of `x` as `dtype`. Floats are accumulated in float64."""
    if dtype.kind != "c":
        return reduce(totalling(x.dtype, dtype, combine), [x], axes)
    if combine == "multiply":
        unsupported("prod of complex numbers")
    return by_parts(lambda part: total(part, axes, part.dtype), x, axes, dtype)


def by_parts(
    linear: Callable[[DeviceArray], DeviceArray], x: DeviceArray, axes: Shape, dtype: DType
) -> DeviceArray:
    """Apply a linear reduction of floats to the real and imaginary parts of `x`, as the complex `dtype`."""
    return elementwise.by_parts(linear, x, dtype)


def extreme(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    """Return the maximum of `x`, or the minimum unless `largest`."""
    return reduce(extreme_of(Program((x.dtype,)), largest), [x], axes)
