"""The derivatives of lgamma. Negative arguments are reflected, and nothing branches."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.coefficients import COS, DIGAMMA_FAR, DIGAMMA_NEAR, SIN
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.floats import constant, tail_variable
from nbtensor._kernels.scalar.gamma import is_pole
from nbtensor._kernels.scalar.logarithm import log, log1p
from nbtensor._runtime.intrinsics import fma, for_width, like, polynomial, round_integral, select
from nbtensor._runtime.jit import Scalar, jitable

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2 to B16
LATER_TERMS = tuple(b / (2 * k) for k, b in enumerate(BERNOULLI[1:], 2))  # of digamma's series, from x**-4
LATER_SLOPES = BERNOULLI[1:]
# That series is exact in float64 from this argument on. Each order beyond the first needs 2 more.
SERIES_START = 10

# Digamma's positive root, in two parts.
ROOT_HIGH = (1.4616321325302124, 1.4616321449683622)
ROOT_LOW = (1.2438149945e-08, 9.549995429965697e-17)


def constants(order: int) -> str:
    """Return source for the arguments of `polygamma` that follow the first."""
    series = tuple(
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)
    )
    cotangent = np.polynomial.Polynomial([0, 1])  # each derivative of cot is a polynomial in cot
    for _ in range(order):
        cotangent = cotangent.deriv() * np.polynomial.Polynomial([-1, 0, -1]) * math.pi
    return f"{order}, {math.factorial(order)}.0, {series}, {tuple(cotangent.coef.tolist())}"


@jitable
def _cotangent(x: Scalar) -> Scalar:
    """Return `cot(pi * x)`. The argument is reduced exactly, before it is multiplied by pi."""
    r = x - round_integral(x, "rint")
    is_steep = abs(r) < like(x, 0.25)
    angle = like(x, math.pi) * select(is_steep, r, math.copysign(like(x, 0.5), r) - r)
    square = angle * angle
    sine = fma(angle * square, polynomial(square, for_width(x, SIN)), angle)
    cosine = fma(square, polynomial(square, for_width(x, COS)), 1)
    return select(is_steep, cosine, sine) / select(is_steep, sine, cosine)


@jitable
def digamma_of_positive(x: Scalar) -> Scalar:
    """Below 2, factor out digamma's root, so that there is no cancellation near it."""
    one, inverse = like(x, 1), like(x, 1) / x
    z = select(x < one, x + one, x)
    factor = polynomial(z - like(x, 1.5), for_width(x, DIGAMMA_NEAR))
    near = fma(z - constant(x, ROOT_HIGH) - constant(x, ROOT_LOW), factor, select(x < one, -inverse, 0))
    far = fma(-inverse, polynomial(tail_variable(x, 2.0, 1.0), for_width(x, DIGAMMA_FAR)), log(x))
    return select(x < like(x, 2), near, far)


@jitable
def digamma(x: Scalar) -> Scalar:
    is_negative = x < like(x, 0)
    value = digamma_of_positive(select(is_negative, like(x, 1) - x, x))
    reflected = select(is_pole(x), like(x, math.nan), fma(_cotangent(x), -math.pi, value))
    return select(is_negative, reflected, value)


@jitable
def _power(x: Scalar, exponent: int) -> Scalar:
    power = x
    for _ in range(exponent - 1):
        power *= x
    return power


@costs(Cost.TRANSCENDENTAL, vectorizes=False)
@jitable
def polygamma(
    x: Scalar, order: int, factorial: float, series: tuple[float, ...], cotangent: tuple[float, ...]
) -> Scalar:
    """Evaluate the asymptotic series at a larger argument, and recur back. For float64 and `order >= 1`."""
    z, steps, sign = select(x < 0, 1 - x, x), SERIES_START + 2 * (order - 1), 1.0 if order % 2 else -1.0
    u = 1 / (z + steps)
    total = (1 / order + u * (0.5 + u * polynomial(u * u, series) / factorial)) * _power(u, order)
    for k in range(steps):
        total += _power(1 / (z + (steps - 1 - k)), order + 1)
    reflected = -factorial * total - math.pi * polynomial(_cotangent(x), cotangent)
    return select(is_pole(x), sign * math.inf, select(x < 0, reflected, sign * factorial * total))


@jitable
def trigamma(x: Scalar) -> Scalar:
    return polygamma(x, 1, 1.0, BERNOULLI, (-math.pi, 0.0, -math.pi))


@jitable
def _later_terms(u: Scalar) -> Scalar:
    """Return the terms of digamma's asymptotic series from `u**4` on, where `u` is `1 / x`."""
    return polynomial(u * u, LATER_TERMS) * (u * u) * (u * u)


@jitable
def digamma_rise_of_shapes(a: Scalar, b: Scalar) -> Scalar:
    """Return `digamma(a + b) - digamma(a)`, for positive `a` and `a + b`.

    Each term of the sum is a multiple of `b`, so a far larger `a` causes no cancellation.
    """
    u, v = 1 / (a + SERIES_START), 1 / (a + b + SERIES_START)
    middle = (u + v) / 2
    by_slope = b * polynomial(middle * middle, LATER_SLOPES) * _power(middle, 5)
    later = select(abs(b * u) < 1e-5, by_slope, _later_terms(u) - _later_terms(v))
    total = log1p(b * u) + b * u * v * (0.5 + middle / 6) + later
    for k in range(SERIES_START):
        total += b / (a + b + k) / (a + k)
    return total


@jitable
def digamma_rise(a: Scalar, b: Scalar) -> Scalar:
    """Return `digamma(a + b) - digamma(a)`, for float64."""
    if (a > 0) & (b > -a / 2) & (a + b < math.inf):
        return digamma_rise_of_shapes(a, b)
    return digamma(a + b) - digamma(a)
