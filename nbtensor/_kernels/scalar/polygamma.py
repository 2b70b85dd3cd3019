"""The derivatives of lgamma, by a recurrence up to where their asymptotic series is exact in float64."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.logarithm import log
from nbtensor._runtime.intrinsics import like, polynomial, select, whole
from nbtensor._runtime.jit import Scalar, jitable

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # the even ones
FAR = 20.0  # from where the series serves


def expression(order: int) -> str:
    """Scalar code for the derivative of this order of digamma at x."""
    series = tuple(
        b * math.factorial(2 * k + order - 1) / math.factorial(2 * k) for k, b in enumerate(BERNOULLI, 1)
    )
    cotangent = np.polynomial.Polynomial([0, 1])  # each derivative of cot is a polynomial in cot
    for _ in range(order):
        cotangent = cotangent.deriv() * np.polynomial.Polynomial([-1, 0, -1]) * math.pi
    return f"polygamma(x, {order}, {math.factorial(order)}.0, {series}, {tuple(cotangent.coef.tolist())})"


@jitable
def _power(x: Scalar, exponent: int) -> Scalar:
    found = x
    for _ in range(exponent - 1):
        found *= x
    return found


@jitable
def polygamma(
    given: Scalar, order: int, factorial: float, series: tuple[float, ...], cotangent: tuple[float, ...]
) -> Scalar:
    """A negative argument is reflected. At a pole it is not finite."""
    x = np.float64(given)
    z, total, sign = select(x < 0, 1 - x, x), 0.0, 1.0 if order % 2 else -1.0
    while z < FAR:
        total += factorial * _power(1 / z, order + 1)
        z += 1
    lead = factorial / order * _power(1 / z, order) if order else -log(z)
    rest = (factorial / 2 + polynomial(1 / (z * z), series) / z) * _power(1 / z, order + 1)
    found = sign * (total + lead + rest)
    if x < 0:
        found = -sign * found - math.pi * polynomial(
            1 / math.tan(math.pi * (x - whole(x, "rint"))), cotangent
        )
    return like(given, found)
