"""The arithmetic that quantization schemes share. Values, steps (scales) and offsets are float32."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.floats import nearest_multiple
from nbtensor._runtime.intrinsics import fma, from_bits, like, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

LARGEST = float(np.finfo(np.float32).max)
SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@jitable
def step_for(span: Scalar, steps: int, top: int) -> Scalar:
    """Return `span / steps`, adjusted so that `top` steps are finite. A span of 0 gives 1. NaN stays."""
    wide = np.float64(span)
    step = np.float32(wide / steps)
    # A subnormal step is coarse: rounded down, it would leave the extremes out of reach.
    up = (step < SMALLEST_NORMAL) & (np.float64(step) * steps < wide)
    down = (np.float64(step) * top > LARGEST) & (step <= LARGEST)
    return select(wide == 0, np.float32(1), from_bits(step, to_bits(step) + up - down))


@jitable
def shifted_step(low: Scalar, high: Scalar, clip: Scalar, lowest: int) -> Scalar:
    """Return the step of codes `lowest` to `-lowest - 1` over the middle `clip` of `low` to `high`."""
    return step_for((np.float64(high) - np.float64(low)) * clip, -2 * lowest - 1, -lowest - 1)


@jitable
def offset_for(low: Scalar, high: Scalar, clip: Scalar, lowest: int) -> Scalar:
    """Return the value of code 0. A constant group is all code 0, so that it comes back exactly."""
    start = np.float64(low) + (np.float64(high) - np.float64(low)) * (1.0 - clip) / 2
    return np.float32(
        start - select(low == high, 0.0, lowest) * np.float64(shifted_step(low, high, clip, lowest))
    )


@jitable
def shifted_value(level: Scalar, scale: Scalar, offset: Scalar) -> Scalar:
    """Return `level * scale + offset`, rounded once, and clamped to the finite range of float32."""
    return np.float32(clamped(np.float64(level) * scale + offset, -LARGEST, LARGEST))


@jitable
def clamped(x: Scalar, low: float, high: float) -> Scalar:
    x = select(x < like(x, low), like(x, low), x)
    return select(x > like(x, high), like(x, high), x)


@jitable
def nearest_code(x: Scalar, low: int, high: int) -> Scalar:
    """Round to the nearest integer from `low` to `high`, with ties to even."""
    return np.int8(nearest_multiple(clamped(x, low, high), 1.0)[1])


@jitable
def times_inverse(x: Scalar, step: Scalar) -> Scalar:
    """Return `x * (1 / step)`, or 0 if that inverse is infinite.

    The product is an `fma` with 0, so that the compiler cannot fuse it with a later sum, and round
    differently.
    """
    inverse = like(x, 1) / step
    return fma(x, select(abs(inverse) < like(x, math.inf), inverse, 0), 0)


@jitable
def small_float(x: Scalar, exponent_bits: int, mantissa_bits: int, largest: int) -> Scalar:
    """Encode `x` as a float with these numbers of bits.

    It rounds to the nearest, with ties to even, and saturates at `largest`.
    """
    size, bias, dropped = clamped(abs(x), 0, largest), (1 << exponent_bits - 1) - 1, 23 - mantissa_bits
    bits = to_bits(size)
    rounder = from_bits(x, 128 - bias + dropped << 23)  # its ulp is the smallest step of the small float
    subnormal = np.int32(to_bits(size + rounder) - to_bits(rounder))
    normal = np.int32(bits - (127 - bias << 23) + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
    code = select(bits < np.int32(128 - bias << 23), subnormal, normal)
    return np.uint8(code | select(to_bits(x) < 0, np.int32(1 << exponent_bits + mantissa_bits), 0))


@costs(Cost.TRANSCENDENTAL)  # above its real cost, so that a fused kernel prefers to store the scales
@jitable
def from_exponent(exponent: Scalar) -> Scalar:
    """Return `2**(exponent - 127)`, and NaN for 255."""
    power = from_bits(np.float32(0), max(np.int32(exponent << 23), np.int32(1 << 22)))
    return select(exponent == 255, np.float32(math.nan), power)
