"""The elementary functions of complex numbers, with NumPy's branch cuts, for the direct compiler only.

Each is accurate to a few ulp of the magnitude of its result. Signed zeros pick the side of a cut.
"""

from __future__ import annotations

import math

from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.exponential import NORMAL_REACH, exp, expm1
from nbtensor._kernels.scalar.floats import constant
from nbtensor._kernels.scalar.logarithm import log, log1p
from nbtensor._kernels.scalar.trigonometric import (
    cos,
    cos_within_reach,
    sin,
    sin_within_reach,
    within_reach,
)
from nbtensor._runtime.intrinsics import like, round_integral, select
from nbtensor._runtime.jit import Scalar, jitable
from nbtensor._runtime.lanes import any_lane

EXTREME = 2.0**100  # a number above this, or below its reciprocal, is rescaled before `abs` is taken
RESCALE = 2.0**30  # the square root of the rescaling factor
ONE_SIDED = 22.0  # from here on, exp(-x) is lost in a sum with exp(x)
MAX_EXACT_EXPONENT = 100  # smaller integer exponents use repeated multiplication, as in NumPy


@jitable
def _sine_and_cosine(x: Scalar) -> tuple[Scalar, Scalar]:
    sine, cosine = sin_within_reach(x), cos_within_reach(x)
    if any_lane(not within_reach(x)):
        sine, cosine = sin(x), cos(x)
    return sine, cosine


@jitable
def _product(x: Scalar, y: Scalar, factor: Scalar) -> Scalar:
    """Multiply, with a zero masking an infinity or NaN, so that a real argument gives a real result."""
    product, zero = x * y * factor, like(x, 0)
    return select((product != product) & ((x == zero) | (y == zero)), zero, product)


@jitable
def _with_nan_of_angle(x: Scalar, z: Scalar) -> Scalar:
    """Return `x`, or NaN if only the imaginary part of `z` is not finite, even if `x` underflowed to 0."""
    return select(abs(z.real) < like(x, math.inf), x + (z.imag - z.imag), x)


@jitable
def _times_cos_and_sin(real: Scalar, imaginary: Scalar, factor: Scalar, angle: Scalar) -> Scalar:
    """Return `factor * (real * cos(angle) + i * imaginary * sin(angle))`, keeping infinities infinite."""
    sine, cosine = _sine_and_cosine(angle)
    stays_infinite = (cosine != cosine) & (abs(real) == like(real, math.inf))
    return complex(
        select(stays_infinite, abs(real), _product(real, cosine, factor)), _product(imaginary, sine, factor)
    )


@jitable
def times_i(z: Scalar) -> Scalar:
    return complex(-z.imag, z.real)


@jitable
def over_i(z: Scalar) -> Scalar:
    return complex(z.imag, -z.real)


@jitable
def complex_scaled(z: Scalar, factor: Scalar) -> Scalar:
    return complex(z.real * like(z.real, factor), z.imag * like(z.real, factor))


@jitable
def _rescaling(z: Scalar) -> Scalar:
    """Return the square root of a factor that keeps `abs(z)` from overflowing or being subnormal."""
    size, one = max(abs(z.real), abs(z.imag)), like(z.real, 1)
    small = select(size < like(size, 1 / EXTREME), like(size, RESCALE), one)
    return select(size > like(size, EXTREME), like(size, 1 / RESCALE), small)


@jitable
def _direction(z: Scalar) -> Scalar:
    """Return `z` divided by its larger part, even if that is infinite."""
    a, b, one, infinity = z.real, z.imag, like(z.real, 1), like(z.real, math.inf)
    size = max(abs(a), abs(b))
    return complex(
        select(
            abs(a) == infinity,
            math.copysign(one, a),
            select(abs(b) == infinity, math.copysign(like(a, 0), a), a / size),
        ),
        select(
            abs(b) == infinity,
            math.copysign(one, b),
            select(abs(a) == infinity, math.copysign(like(a, 0), b), b / size),
        ),
    )


@costs(Cost.TRANSCENDENTAL)
@jitable
def complex_sign(z: Scalar) -> Scalar:
    """Return `z / abs(z)`, or 0 for 0. Two infinite parts give NaN, as in NumPy."""
    size, infinity = abs(z), like(z.real, math.inf)
    is_in_range = (size > like(size, 1 / EXTREME)) & (size < infinity)
    unit = complex(z.real / size, z.imag / size)
    if any_lane(not is_in_range):
        near = _direction(z)
        near = select(
            (abs(z.real) == infinity) & (abs(z.imag) == infinity), unit, complex_scaled(near, 1 / abs(near))
        )
        unit = select(is_in_range, unit, select(size == like(size, 0), like(z, 0), near))
    return unit


@costs(Cost.TRANSCENDENTAL)
@jitable
def complex_sqrt(z: Scalar) -> Scalar:
    a, b, scale = z.real, z.imag, _rescaling(z)
    scaled, zero, infinity = complex_scaled(z, scale * scale), like(a, 0), like(a, math.inf)
    large = math.sqrt((abs(scaled.real) + abs(scaled)) * like(a, 0.5)) / scale
    large = select(abs(b) == infinity, infinity, large)
    small = select(large == zero, zero, select(abs(b) == infinity, infinity, abs(b) / (large + large)))
    return complex(select(a < zero, small, large), math.copysign(select(a < zero, large, small), b))


# Exponentials and logarithms


@jitable
def complex_exp(z: Scalar) -> Scalar:
    """Return exp. A large `exp(z.real)` is taken as two factors, since it may overflow before a part does."""
    is_large = z.real > constant(z.real, NORMAL_REACH)
    size = exp(select(is_large, z.real * like(z.real, 0.5), z.real))
    size = _with_nan_of_angle(size, z)
    return _times_cos_and_sin(size, size, select(is_large, size, 1), z.imag)


@jitable
def complex_expm1(z: Scalar) -> Scalar:
    grown, one = complex_exp(z), like(z.real, 1)
    sine, _ = _sine_and_cosine(z.imag * like(one, 0.5))
    fall = (sine + sine) * sine  # 1 - cos(z.imag)
    near = expm1(z.real) * (one - fall) + (like(one, 0) - fall)  # `0 - fall` is never -0
    return complex(select(abs(z.real) < one, near, grown.real - one), grown.imag)


@jitable
def complex_log(z: Scalar) -> Scalar:
    large, small = max(abs(z.real), abs(z.imag)), min(abs(z.real), abs(z.imag))
    scale, one = _rescaling(z), like(large, 1)
    size = abs(complex_scaled(z, scale * scale))
    near = like(one, 0.5) * log1p((large - one) * (large + one) + small * small)
    is_near = abs(size - one) < like(one, 0.25)
    return complex(select(is_near, near, log(size) - log(scale * scale)), math.atan2(z.imag, z.real))


@jitable
def complex_log1p(z: Scalar) -> Scalar:
    a, b = z.real, z.imag
    far = complex_log(complex(like(a, 1) + a, b))
    near = like(a, 0.5) * log1p(a * (like(a, 2) + a) + b * b)
    return complex(select(abs(z) < like(a, 0.5), near, far.real), far.imag)


@jitable
def complex_pow(z: Scalar, w: Scalar) -> Scalar:
    zero, result = like(z.real, 0), like(z, 1)
    if (
        (w.imag == zero)
        & (abs(w.real) < like(zero, MAX_EXACT_EXPONENT))
        & (round_integral(w.real, "floor") == w.real)
    ):
        count = like(0, abs(w.real))
        while count:
            result = select(count & 1 == 1, result * z, result)
            z, count = z * z, count >> 1
        result = select(w.real < zero, like(z, 1) / result, result)
    elif z == like(z, 0):
        result = select(w.real > zero, like(z, 0), complex(math.nan, math.nan))
    else:
        result = complex_exp(w * complex_log(z))
    return result


# Hyperbolic and circular functions


@jitable
def _sinh_and_cosh(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Return sinh, cosh and a factor to multiply both by, so that neither overflows early."""
    size, one, half = abs(x), like(x, 1), like(x, 0.5)
    is_large = size > like(x, ONE_SIDED)
    rise = expm1(select(is_large, size * half, size))
    grown = rise + one
    odd = select(is_large, grown, rise + rise / grown)
    even = select(is_large, grown, grown + one / grown)
    return math.copysign(half * odd, x), half * even, select(is_large, grown, one)


@jitable
def complex_sinh(z: Scalar) -> Scalar:
    odd, even, factor = _sinh_and_cosh(z.real)
    return _times_cos_and_sin(odd, even, factor, z.imag)


@jitable
def complex_cosh(z: Scalar) -> Scalar:
    odd, even, factor = _sinh_and_cosh(z.real)
    return _times_cos_and_sin(even, odd, factor, z.imag)


@jitable
def complex_tanh(z: Scalar) -> Scalar:
    (odd, even, factor), (sine, cosine) = _sinh_and_cosh(z.real), _sine_and_cosine(z.imag)
    is_large, one = abs(z.real) > like(odd, ONE_SIDED), like(odd, 1)
    scale = select(is_large, (one / (odd * factor)) / (odd * factor), one / (odd * odd + cosine * cosine))
    real = _with_nan_of_angle(select(is_large, math.copysign(one, z.real), odd * even * scale), z)
    imaginary = _product(sine * cosine, _with_nan_of_angle(scale, z), one)
    return complex(select(z.real == like(odd, 0), z.real, real), imaginary)


@jitable
def complex_sin(z: Scalar) -> Scalar:
    return over_i(complex_sinh(times_i(z)))


@jitable
def complex_cos(z: Scalar) -> Scalar:
    return complex_cosh(times_i(z))


@jitable
def complex_tan(z: Scalar) -> Scalar:
    return over_i(complex_tanh(times_i(z)))


# Their inverses, by Kahan's formulas in the roots of 1 - z and 1 + z


@jitable
def _reduce_range(z: Scalar) -> tuple[Scalar, Scalar]:
    """Return a smaller `z` and the logarithm of the ratio, since the inverses grow like log far out."""
    near, is_far = complex_scaled(_direction(z), RESCALE), (abs(z) > like(z.real, RESCALE)) & (z == z)
    loss = log(abs(complex_scaled(z, 1 / RESCALE))) - log(abs(near) / like(z.real, RESCALE))
    return select(is_far, near, z), select(is_far, loss, 0)


@jitable
def _roots(z: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Return the square roots of `1 - z` and `1 + z`, and the imaginary part of `asin(z)`."""
    (z, loss), one = _reduce_range(z), like(z.real, 1)
    p, q = complex_sqrt(complex(one - z.real, -z.imag)), complex_sqrt(complex(one + z.real, z.imag))
    return p, q, math.asinh(p.real * q.imag - p.imag * q.real) + math.copysign(loss, z.imag)


@jitable
def complex_asin(z: Scalar) -> Scalar:
    p, q, height = _roots(z)
    return complex(math.atan2(_reduce_range(z)[0].real, (p * q).real), height)


@jitable
def complex_acos(z: Scalar) -> Scalar:
    p, q, height = _roots(z)
    half = math.atan2(p.real, q.real)
    return complex(half + half, -height)


@jitable
def complex_asinh(z: Scalar) -> Scalar:
    return over_i(complex_asin(times_i(z)))


@jitable
def complex_acosh(z: Scalar) -> Scalar:
    angle = complex_acos(z)
    return complex(abs(angle.imag), math.copysign(angle.real, z.imag))


@jitable
def complex_atanh(z: Scalar) -> Scalar:
    a, b, one = abs(z.real), z.imag, like(z.real, 1)
    gap = abs(complex(one - a, b))
    ratio = like(a, 4) * (a / gap) / gap
    size = select(gap < like(a, 1 / RESCALE), log(like(a, 4)) - like(a, 2) * log(gap), log1p(ratio))
    real = select(gap == like(a, math.inf), like(a, 0), like(a, 0.25) * size)
    angle = like(a, 0.5) * math.atan2(b + b, (one - a) * (one + a) - b * b)
    angle = select(
        (gap > like(a, RESCALE * RESCALE)) & (b == b), math.copysign(like(a, math.pi / 2), b), angle
    )
    return complex(math.copysign(real, z.real), angle)


@jitable
def complex_atan(z: Scalar) -> Scalar:
    return over_i(complex_atanh(times_i(z)))
