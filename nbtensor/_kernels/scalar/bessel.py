"""The modified Bessel functions of orders 0 and 1, without branches. `order` is a compile-time constant.

Near 0 each is a power series. Further out it is one polynomial, divided by `sqrt(x)`, times `exp(x)` for I
and `exp(-x)` for K.
"""

from __future__ import annotations

import math

from nbtensor._kernels.scalar import coefficients
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.exponential import exp
from nbtensor._kernels.scalar.floats import tail_variable
from nbtensor._kernels.scalar.logarithm import log
from nbtensor._runtime.intrinsics import fma, for_width, like, polynomial, select
from nbtensor._runtime.jit import Scalar, jitable

I_NEAR, I_FAR = (coefficients.I0_NEAR, coefficients.I1_NEAR), (coefficients.I0_FAR, coefficients.I1_FAR)
K_NEAR, K_FAR = (coefficients.K0_NEAR, coefficients.K1_NEAR), (coefficients.K0_FAR, coefficients.K1_FAR)
LN2 = math.log(2)
# The limits at infinity of the scaled functions times sqrt(x).
I_LIMIT, K_LIMIT = math.sqrt(0.5 / math.pi), math.sqrt(math.pi / 2)
TERMS_PER_LOOP = 8  # of Hankel's expansion: LLVM would not unroll a longer loop, and so not vectorize it
HANKEL_START = 25.0  # three such loops are accurate for `x > HANKEL_START + v**2 / 2`


@jitable
def _polynomial_of_order(x: Scalar, fits: tuple[tuple[tuple[float, ...], ...], ...], order: int) -> Scalar:
    return polynomial(x, for_width(x, fits[1])) if order else polynomial(x, for_width(x, fits[0]))


@jitable
def _i_near(x: Scalar, order: int) -> Scalar:
    even = fma(x * x, _polynomial_of_order(x * x, I_NEAR, order), 1)
    return even * x * like(x, 0.5) if order else even


@jitable
def _i_far(x: Scalar, order: int) -> Scalar:
    size = _polynomial_of_order(tail_variable(abs(x), 8.0, 0.0), I_FAR, order) / math.sqrt(abs(x))
    return math.copysign(size, x) if order else size


@jitable
def bessel_i(x: Scalar, order: int) -> Scalar:
    root = exp(abs(x) * like(x, 0.5))  # exp(x) itself would overflow before the result does
    far = select(abs(x) == like(x, math.inf), x if order else abs(x), _i_far(x, order) * root * root)
    return select(abs(x) < like(x, 8), _i_near(x, order), far)


@jitable
def scaled_bessel_i(x: Scalar, order: int) -> Scalar:
    return select(abs(x) < like(x, 8), _i_near(x, order) * exp(-abs(x)), _i_far(x, order))


@jitable
def _k_near(x: Scalar, order: int) -> Scalar:
    singular, rest = (log(x) - like(x, LN2)) * _i_near(x, order), _polynomial_of_order(x * x, K_NEAR, order)
    return select(x == like(x, 0), like(x, math.inf), rest / x + singular if order else rest - singular)


@jitable
def _k_far(x: Scalar, order: int) -> Scalar:
    return _polynomial_of_order(tail_variable(x, 1.0, 1.0), K_FAR, order) / math.sqrt(x)


@jitable
def bessel_k(x: Scalar, order: int) -> Scalar:
    return select(x < like(x, 1), _k_near(x, order), _k_far(x, order) * exp(-x))


@jitable
def scaled_bessel_k(x: Scalar, order: int) -> Scalar:
    return select(x < like(x, 1), _k_near(x, order) * exp(x), _k_far(x, order))


@jitable
def _add_terms(
    total: Scalar, term: Scalar, first: int, v: Scalar, u: Scalar, derivative: int
) -> tuple[Scalar, Scalar]:
    for step in range(TERMS_PER_LOOP):
        half, weight = like(u, first + step) + like(u, 0.5), like(u, 1)
        for j in range(derivative):
            weight *= -half - like(u, j)
        total = fma(term, weight, total)
        term *= (v - half) * (v + half) * u * (like(u, 0.5) / (half + like(u, 0.5)))
    return total, term


@costs(Cost.TRANSCENDENTAL)
@jitable
def bessel_expansion(v: Scalar, x: Scalar, sign: int, derivative: int) -> Scalar:
    """Differentiate Hankel's asymptotic expansion term by term, for `kve` (`sign` 1) or `ive` (-1)."""
    u, lead = like(x, sign) / x, like(x, K_LIMIT if sign > 0 else I_LIMIT) / math.sqrt(x)
    total, term = _add_terms(lead - lead, lead, 0, v, u, derivative)
    total, term = _add_terms(total, term, TERMS_PER_LOOP, v, u, derivative)
    total, term = _add_terms(total, term, 2 * TERMS_PER_LOOP, v, u, derivative)
    for _ in range(derivative):
        total /= x
    return total
