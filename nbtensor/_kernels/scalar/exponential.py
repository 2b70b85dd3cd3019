"""exp and the functions built on it, each within 3 ulp.

With `x = n ln 2 + r` and `|r| <= ln(2) / 2`, exp(x) is a polynomial in `r` times `2**n`. Every clamp
is written so that NaN passes through it.
"""

from __future__ import annotations

import math

from nbtensor._kernels.scalar.coefficients import ERF, ERFC, EXP, NORMAL_TAIL, TANH
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.floats import (
    LN2_HIGH,
    LN2_LOW,
    LOG2_E,
    MANTISSA_BITS,
    constant,
    nearest_multiple,
    power_of_two,
)
from nbtensor._runtime.intrinsics import fma, for_width, from_bits, like, polynomial, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

UNDERFLOW = (-104.0, -746.0)  # exp is 0 below this
OVERFLOW = (89.0, 710.0)  # exp is infinite above this
NORMAL_REACH = (87.0, 708.0)  # exp is a normal number within this distance of 0
SATURATION = 40.0  # beyond this, expm1 of a negative number is -1
NORMAL_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)
HEADROOM = 64  # the bits by which `exp_nonpositive` keeps `2**n` clear of the subnormals

FULL_EXP = tuple((1.0, 1.0, *tail) for tail in EXP)
SCALED_EXP = tuple(tuple(c * 2.0**-HEADROOM for c in terms) for terms in FULL_EXP)


@jitable
def _reduce_range(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return the integer `n` and the remainder `r` for which `x = n ln 2 + r`."""
    steps, n = nearest_multiple(x, LOG2_E)
    return n, fma(steps, -constant(x, LN2_LOW), fma(steps, -constant(x, LN2_HIGH), x))


@jitable
def _at_least(x: Scalar, bound: Scalar) -> Scalar:
    return select(x < like(x, bound), like(x, bound), x)


@jitable
def _at_most(x: Scalar, bound: Scalar) -> Scalar:
    return select(x > like(x, bound), like(x, bound), x)


@jitable
def exp(x: Scalar) -> Scalar:
    n, r = _reduce_range(_at_most(_at_least(x, for_width(x, UNDERFLOW)), for_width(x, OVERFLOW)))
    half = like(n, n >> 1)  # scaling in two steps reaches the subnormals and infinity
    return polynomial(r, for_width(x, FULL_EXP)) * power_of_two(x, half) * power_of_two(x, n - half)


@jitable
def exp_is_normal(x: Scalar) -> bool:
    return abs(x) < constant(x, NORMAL_REACH)


@jitable
def exp_when_normal(x: Scalar) -> Scalar:
    """Return exp where `exp_is_normal`. It needs no clamp, and scales by adding to the exponent bits."""
    n, r = _reduce_range(x)
    return from_bits(x, to_bits(polynomial(r, for_width(x, FULL_EXP))) + (n << for_width(x, MANTISSA_BITS)))


@jitable
def exp_nonpositive(x: Scalar) -> Scalar:
    """Return exp for `x <= 0`, which needs one clamp and one scaling fewer."""
    n, r = _reduce_range(_at_least(x, for_width(x, UNDERFLOW)))
    return polynomial(r, for_width(x, SCALED_EXP)) * power_of_two(x, n + HEADROOM)


@jitable
def exp_flushed(x: Scalar) -> Scalar:
    """Return exp for `x <= 0`, with subnormals flushed to 0, since they slow some processors' products."""
    n, r = _reduce_range(x)
    power = polynomial(r, for_width(x, FULL_EXP)) * power_of_two(x, n)
    return select(x < -constant(x, NORMAL_REACH), like(x, 0), power)


@jitable
def expm1(x: Scalar) -> Scalar:
    n, r = _reduce_range(_at_most(_at_least(x, -SATURATION), for_width(x, OVERFLOW)))
    small = fma(r * r, polynomial(r, for_width(x, EXP)), r)
    half_scale = power_of_two(x, n - 1)  # 2**n itself may overflow where the result does not
    half = fma(half_scale, small, half_scale - like(x, 0.5))
    return select(abs(x) < like(x, 2.0**-60), x, half + half)


@jitable
def sigmoid(x: Scalar) -> Scalar:
    decay, one = exp_nonpositive(-abs(x)), like(x, 1)
    return select(x < like(x, 0), decay, one) / (one + decay)


@jitable
def tanh(x: Scalar) -> Scalar:
    size, square = abs(x), x * x
    near = fma(size * square, polynomial(square, for_width(x, TANH)), size)
    decay = exp_nonpositive(like(x, -2) * _at_most(size, SATURATION / 2))
    far = fma(decay / (like(x, 1) + decay), -2, 1)
    return math.copysign(select(size < like(x, 0.625), near, far), x)


@jitable
def erf(x: Scalar) -> Scalar:
    size, two = _at_most(abs(x), 6), like(x, 2)
    square = size * size
    near = fma(size, polynomial(square, for_width(x, ERF)), size)
    far = fma(-exp_nonpositive(-square), polynomial((size - two) / (size + two), for_width(x, ERFC)), 1)
    return math.copysign(select(size < like(x, 1), near, far), x)


@jitable
def _gaussian(x: Scalar) -> Scalar:
    return exp_nonpositive(x * x * like(x, -0.5))


@jitable
def normal_below(x: Scalar) -> Scalar:
    """Return the standard normal distribution function, with an absolute error of a few ulp of 1."""
    size, three = _at_most(abs(x), 9), like(x, 3)
    tail = _gaussian(x) * polynomial((size - three) / (size + three), for_width(x, NORMAL_TAIL))
    return select(x < like(x, 0), tail, like(x, 1) - tail)


@costs(Cost.MODERATE)  # below its real cost, so that a fused gradient recomputes it rather than stores it
@jitable
def gelu_slope(x: Scalar) -> Scalar:
    """Return the derivative of `x * normal_below(x)`. Its two terms share one exponential."""
    x = _at_most(_at_least(x, -SATURATION), SATURATION)
    return fma(x * like(x, NORMAL_DENSITY_AT_ZERO), _gaussian(x), normal_below(x))
