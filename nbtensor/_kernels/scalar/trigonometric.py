"""sin and cos, each within 3 ulp.

Cody-Waite range reduction solves `x = n pi/2 + r` in float64, with pi/2 in short parts whose products with
`n` are exact. Beyond `REACH` they are not, and the C library takes over.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.coefficients import COS, SIN
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.floats import nearest_multiple
from nbtensor._runtime.intrinsics import bit_width, fma, for_width, like, polynomial, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

REACH = 2.0**20
HALF_PI_HEAD = 1.5707963267341256
HALF_PI_NEXT = (6.077100506506192e-11, 6.077100506303966e-11)
HALF_PI_TAIL = (2.0222662487111665e-21, 8.4784276603689e-32)  # two more parts, for float64 alone


@jitable
def _shifted_sin(size: Scalar, quadrants: int) -> Scalar:
    """Return `sin(size + quadrants * pi/2)`, for `0 <= size <= REACH`."""
    wide = np.float64(size)
    steps, n = nearest_multiple(wide, 2 / math.pi)
    wide = fma(steps, -for_width(size, HALF_PI_NEXT), fma(steps, -HALF_PI_HEAD, wide))
    if bit_width(size) == 64:
        wide = fma(steps, -HALF_PI_TAIL[1], fma(steps, -HALF_PI_TAIL[0], wide))
    r, quadrant = like(size, wide), like(to_bits(size), n + quadrants)
    square = r * r
    sine = fma(r * square, polynomial(square, for_width(r, SIN)), r)
    cosine = fma(square, polynomial(square, for_width(r, COS)), 1)
    value = select(quadrant & 1 == 0, sine, cosine)
    return select(quadrant & 2 == 0, value, -value)


@jitable
def within_reach(x: Scalar) -> bool:
    """Return whether `x` needs no call to the C library, which is also true of NaN."""
    return not abs(x) > like(x, REACH)


@jitable
def sin_within_reach(x: Scalar) -> Scalar:
    value = _shifted_sin(abs(x), 0)
    return select(to_bits(x) < 0, -value, value)


@jitable
def cos_within_reach(x: Scalar) -> Scalar:
    return _shifted_sin(abs(x), 1)


@costs(Cost.TRANSCENDENTAL, vectorizes=False)
@jitable
def sin(x: Scalar) -> Scalar:
    return sin_within_reach(x) if within_reach(x) else math.sin(x)


@costs(Cost.TRANSCENDENTAL, vectorizes=False)
@jitable
def cos(x: Scalar) -> Scalar:
    return cos_within_reach(x) if within_reach(x) else math.cos(x)


@costs(Cost.TRANSCENDENTAL, vectorizes=False)
@jitable
def tan(x: Scalar) -> Scalar:
    return math.tan(x)
