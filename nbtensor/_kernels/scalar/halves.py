"""float16 and bfloat16, which are 16 bits in memory and float32 in registers.

Where the processor has no instruction, a conversion is plain arithmetic on bits, which vectorizes too.
Conversions round to the nearest value, with ties to even.
"""

from __future__ import annotations

import numpy as np

from nbtensor._runtime.intrinsics import (
    converts_bfloat16,
    converts_halves,
    from_bits,
    is_single,
    narrow_bfloat16,
    narrow_half,
    select,
    to_bits,
    widen_half,
)
from nbtensor._runtime.jit import Scalar, jitable

INFINITY = 0x7F800000
REBIAS = (127 - 15) << 23
HALF_NORMAL = (127 - 14) << 23  # the bits of float16's smallest normal number, as a float32
HALF_OVERFLOW = (127 + 16) << 23


@jitable
def _float32_from_bits(bits: Scalar) -> Scalar:
    return from_bits(np.float32(0), bits)


@jitable
def _float32_bits(x: Scalar) -> Scalar:
    """Return the bits of `x` as a float32, rounded to odd, so that a second rounding adds no error."""
    rounded, exact = np.float32(x), np.float64(x)
    if is_single(x):
        return to_bits(rounded)
    inexact, above = abs(np.float64(rounded) - exact) > 0, abs(np.float64(rounded)) > abs(exact)
    return np.int32((to_bits(rounded) - above) | inexact)


@jitable
def from_float16(bits: Scalar) -> Scalar:
    if converts_halves():
        return widen_half(bits)
    size = np.int32((bits & 0x7FFF) << 13)
    subnormal = to_bits(_float32_from_bits(size + HALF_NORMAL) - _float32_from_bits(HALF_NORMAL))
    normal = np.int32(size + select(size >= np.int32(0x7C00 << 13), np.int32(2 * REBIAS), REBIAS))
    return _float32_from_bits(select(size < np.int32(1 << 23), subnormal, normal) | (bits & 0x8000) << 16)


@jitable
def to_float16(x: Scalar) -> Scalar:
    bits = _float32_bits(x)
    if converts_halves():
        return narrow_half(_float32_from_bits(bits))
    size, half = np.int32(bits & 0x7FFFFFFF), np.float32(0.5)
    subnormal = np.int32(to_bits(_float32_from_bits(size) + half) - to_bits(half))  # the add rounds
    normal = np.int32(size - REBIAS + 0xFFF + (size >> 13 & 1)) >> 13
    special = select(size > np.int32(INFINITY), np.int32(0x7E00), 0x7C00)
    finite = select(size < np.int32(HALF_NORMAL), subnormal, normal)
    return np.uint16(select(size < np.int32(HALF_OVERFLOW), finite, special) | bits >> 16 & 0x8000)


@jitable
def from_bfloat16(bits: Scalar) -> Scalar:
    return _float32_from_bits(bits << 16)


@jitable
def to_bfloat16(x: Scalar) -> Scalar:
    bits = _float32_bits(x)
    if converts_bfloat16():
        return narrow_bfloat16(_float32_from_bits(bits))
    rounded = np.int32(bits + 0x7FFF + (bits >> 16 & 1))
    return np.uint16(
        select(np.int32(bits & 0x7FFFFFFF) > np.int32(INFINITY), np.int32(bits | 1 << 22), rounded) >> 16
    )
