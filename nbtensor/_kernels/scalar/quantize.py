"""The arithmetic of int8 quantization. Codes decode as `code * scale + offset`, in float32.

Symmetric codes span -127 to 127 around zero. Asymmetric ones span -128 to 127 from a group's least
value to its greatest.
"""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.scalar.floats import nearest_multiple
from nbtensor._runtime.intrinsics import from_bits, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

LARGEST = float(np.finfo(np.float32).max)
SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@jitable
def _scale(span: Scalar, steps: int) -> Scalar:
    """The float32 size of a step. It is 1 for a flat group, and not finite for a group that is not."""
    scale = np.float32(span / steps)
    # A subnormal scale is coarse: rounded down, it would leave the extremes out of reach.
    up = (scale < SMALLEST_NORMAL) & (np.float64(scale) * steps < span)
    down = (np.float64(scale) * 127 > LARGEST) & (scale <= LARGEST)
    return select(span == 0, np.float32(1), from_bits(scale, to_bits(scale) + up - down))


@jitable
def symmetric_scale(peak: Scalar) -> Scalar:
    return _scale(np.float64(np.float32(peak)), 127)


@jitable
def asymmetric_scale(low: Scalar, high: Scalar) -> Scalar:
    return _scale(np.float64(np.float32(high)) - np.float64(np.float32(low)), 255)


@jitable
def asymmetric_offset(low: Scalar, high: Scalar) -> Scalar:
    """The value of code 0. A flat group is all code 0, so that it comes back exactly."""
    steps = select(np.float32(low) == np.float32(high), 0.0, 128.0)
    return np.float32(np.float64(np.float32(low)) + steps * np.float64(asymmetric_scale(low, high)))


@jitable
def encode(x: Scalar, scale: Scalar, offset: Scalar) -> Scalar:
    """The nearest code, ties to even."""
    _, code = nearest_multiple((np.float32(x) - offset) / scale, 1.0)
    return np.int8(min(max(code, np.int32(-128)), np.int32(127)))


@jitable
def decode(code: Scalar, scale: Scalar, offset: Scalar) -> Scalar:
    """Rounded once, and kept finite where the last step of a group passes the largest float32."""
    return np.float32(min(max(np.float64(code) * scale + offset, -LARGEST), LARGEST))
