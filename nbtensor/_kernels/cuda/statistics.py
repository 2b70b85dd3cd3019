"""Reductions that other kernels call, or that need more than a definition. Reduced axes keep size 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, memory
from nbtensor._kernels.cuda.operands import unsupported
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.scalar.fold import (
    extreme_number,
    extreme_of,
    position_of,
    position_of_number,
    totalling,
)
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
    return reduce(extreme_of(Program((x.dtype,)), largest), [x], axes)


def argmax(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    """Return argmax, or argmin unless `largest`, over one axis or all of them. The first NaN wins."""
    return reduce(position_of(x.dtype, largest), [x], axes)


def nanargmax(x: DeviceArray, axes: Shape, largest: bool) -> DeviceArray:
    """Return nanargmax, or nanargmin unless `largest`, over one axis or all of them."""
    if x.size:
        extremes = reduce(extreme_number(x.dtype, largest), [x], axes)
        if np.isnan(memory.download(extreme(extremes, tuple(range(x.ndim)), True))).any():
            raise ValueError(f"nanarg{'max' if largest else 'min'}: a slice holds nothing but NaN")
    return reduce(position_of_number(x.dtype, largest), [x], axes)
