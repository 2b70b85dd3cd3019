"""sin, cos and tan of float32 with no float64 arithmetic, which most GPUs run 64 times slower.

Range reduction solves `x = n pi/2 + r` with three fused multiply-adds (Cody-Waite), or beyond `REACH`, in
integer arithmetic (Payne-Hanek).
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.coefficients import COS, SIN
from nbtensor._kernels.scalar.floats import nearest_multiple
from nbtensor._kernels.scalar.scope import public_functions
from nbtensor._runtime.intrinsics import fma, is_single, like, multiply_high, polynomial, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

REACH = 2.0**15  # the largest magnitude that takes the Cody-Waite reduction
HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # the sum of three float32
TWO_OVER_PI = (0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041)  # its first 192 bits
QUARTER_PI = 0x6487ED5110B4611A  # times 2**63
FIRST, SECOND, THIRD = (word - (word >> 63 << 64) for word in TWO_OVER_PI)


@jitable
def _window(high: int, low: int, skipped: int) -> Scalar:
    """Return the 64 bits of two words that follow the first `skipped`."""
    return high << skipped | np.int64(np.uint64(low) >> np.uint64(1)) >> 63 - skipped


@jitable
def _payne_hanek(size: Scalar) -> tuple[Scalar, Scalar]:
    """Skip the bits of 2/pi that would add only full periods, and multiply the mantissa by the next 128."""
    bits = to_bits(size)
    mantissa, skipped = bits & 0x7FFFFF | 0x800000, (bits >> 23) - 150 - 2 + 64
    first = select(skipped < 64, 0, select(skipped < 128, FIRST, SECOND))
    second = select(skipped < 64, FIRST, select(skipped < 128, SECOND, THIRD))
    third = select(skipped < 64, SECOND, select(skipped < 128, THIRD, 0))
    phase = mantissa * _window(first, second, skipped & 63)
    phase += multiply_high(mantissa, _window(second, third, skipped & 63))
    rest = phase << 2  # in units of pi/2, from -1/2 to 1/2
    r = np.float32(multiply_high(abs(rest), QUARTER_PI)) * np.float32(2.0**-62)
    return np.int32((phase >> 62) + (rest < 0)), select(rest < 0, -r, r) + (size - size)


@jitable
def _sine_and_cosine(x: Scalar) -> tuple[Scalar, Scalar]:
    size = abs(x)
    steps, n = nearest_multiple(size, 2 / math.pi)
    r = fma(steps, -HALF_PI[2], fma(steps, -HALF_PI[1], fma(steps, -HALF_PI[0], size)))
    if size > np.float32(REACH):
        n, r = _payne_hanek(size)
    square = r * r
    odd = fma(r * square, polynomial(square, SIN[0]), r)
    even = fma(square, polynomial(square, COS[0]), 1)
    sine, cosine = select(n & 1 == 0, odd, even), select(n & 1 == 0, even, -odd)
    return select((n & 2 == 0) == (to_bits(x) < 0), -sine, sine), select(n & 2 == 0, cosine, -cosine)


@jitable
def sin(x: Scalar) -> Scalar:
    return like(x, _sine_and_cosine(np.float32(x))[0]) if is_single(x) else math.sin(x)


@jitable
def cos(x: Scalar) -> Scalar:
    return like(x, _sine_and_cosine(np.float32(x))[1]) if is_single(x) else math.cos(x)


@jitable
def tan(x: Scalar) -> Scalar:
    sine, cosine = _sine_and_cosine(np.float32(x))
    return like(x, sine / cosine) if is_single(x) else math.tan(x)


FUNCTIONS = public_functions(globals())
"""In a CUDA kernel, each public function above takes the place of its namesake in `_kernels/scalar`."""
