"""The gamma and beta functions, in float64. Each has a branch-free version for its usual arguments."""

from __future__ import annotations

import math

from nbtensor._kernels.scalar.coefficients import GAMMA, STIRLING
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.exponential import exp
from nbtensor._kernels.scalar.floats import tail_variable
from nbtensor._kernels.scalar.logarithm import log, log1p
from nbtensor._kernels.scalar.trigonometric import sin_within_reach
from nbtensor._runtime.intrinsics import fma, like, polynomial, round_integral, select
from nbtensor._runtime.jit import Scalar, jitable

RECURRENCE_STEPS = 32  # every element takes all of them, so a wider range would slow every call
OUT_OF_RANGE = 200.0  # beyond this, gamma is infinite or 0
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


@jitable
def is_pole(x: Scalar) -> bool:
    return (x <= like(x, 0)) & (x == round_integral(x, "rint"))


@jitable
def _gamma_sign(x: Scalar) -> Scalar:
    return select((x < 0) & (round_integral(x / 2, "floor") * 2 != round_integral(x, "floor")), -1.0, 1.0)


@jitable
def _abs_sin_pi(x: Scalar) -> Scalar:
    return abs(sin_within_reach(math.pi * (x - round_integral(x, "rint"))))


@jitable
def stirling_error(x: Scalar) -> Scalar:
    """Return lgamma minus Stirling's approximation of it, for positive `x`."""
    z = select(x < 1, x + 1, x)
    step = fma(x + 0.5, log(z) - log(x), -1)
    return polynomial(tail_variable(z, 1.0, 0.5), STIRLING[1]) / z + select(x < 1, step, 0)


@jitable
def gamma_is_near(x: Scalar) -> bool:
    return (abs(x) < RECURRENCE_STEPS) & (not is_pole(x))


@jitable
def gamma_when_near(x: Scalar) -> Scalar:
    """Evaluate a polynomial around 1, and recur from there, so that factorials are exact while they fit."""
    n = round_integral(x, "rint")
    r, rises = x - n, n > 0
    offset, count, product = select(rises, r, -r), select(rises, n - 1, -n), select(rises, 1.0, abs(r))
    for k in range(1, RECURRENCE_STEPS + 1):
        product *= select(k <= count, k + offset, 1.0)
    reciprocal = fma(r, polynomial(r, GAMMA[1]), 1)
    return select(rises, product, _gamma_sign(x)) / select(rises, reciprocal, reciprocal * product)


@costs(Cost.TRANSCENDENTAL, vectorizes=False)
@jitable
def gamma(x: Scalar) -> Scalar:
    """Return gamma. Far from 0 it is Stirling's formula, whose power is split so as not to overflow early."""
    if gamma_is_near(x):
        return gamma_when_near(x)
    if is_pole(x):
        return select(x == 0, 1 / x, math.nan)
    size = select(abs(x) > OUT_OF_RANGE, OUT_OF_RANGE, abs(x))
    half = size ** (size / 2 - 0.25)
    rest = half * exp(-size) * exp(stirling_error(size) + LOG_ROOT_TWO_PI)
    return select(x > 0, half * rest, _gamma_sign(x) * math.pi / (size * _abs_sin_pi(x)) / rest / half)


@jitable
def are_shapes(a: Scalar, b: Scalar) -> bool:
    """Return whether both are valid shape parameters: positive, with a finite sum."""
    return (a > 0) & (b > 0) & (a + b < math.inf)


@jitable
def log_beta_of_shapes(a: Scalar, b: Scalar) -> Scalar:
    """Apply Stirling's formula to all three terms at once, so their large parts cancel before rounding."""
    small, large = select(a < b, a, b), select(a < b, b, a)
    ratio, errors = small / large, stirling_error(small) + (stirling_error(large) - stirling_error(a + b))
    log_ratio = select(ratio > 1e-300, log(ratio), log(small) - log(large))
    powers = small * log_ratio - (a + b - 0.5) * log1p(ratio) - 0.5 * log(small)
    return select(small == 1, 0 - log(large), powers + (errors + LOG_ROOT_TWO_PI))


@jitable
def _poles_cancel(low: Scalar, high: Scalar) -> bool:
    """Return whether gamma's pole at `low` meets one at the sum, which leaves beta finite."""
    return (
        is_pole(low)
        & (high > 0)
        & (high == round_integral(high, "rint"))
        & (low + high <= 0)
        & (low > -math.inf)
    )


@jitable
def log_beta(a: Scalar, b: Scalar) -> Scalar:
    """Return `log(abs(beta(a, b)))`. Negative arguments are reflected to positive ones."""
    low, high, total = select(a < b, a, b), select(a < b, b, a), a + b
    first, second, sign, rest = low, high, 1.0, 0.0
    if a != a or b != b:
        return total
    if _poles_cancel(low, high):
        first = 1 - total
    elif is_pole(low) or is_pole(high):
        return math.inf
    elif total == math.inf:
        return select(low > 0, -math.inf, math.inf)
    elif high < 0:
        first, second, sign = -low, -high, -1.0
        rest = log(
            math.pi * _abs_sin_pi(total) * (-1 / low - 1 / high) / _abs_sin_pi(low) / _abs_sin_pi(high)
        )
    elif total < 0:
        first, rest = 1 - total, log(_abs_sin_pi(total) / _abs_sin_pi(low))
    elif low < 0:
        if total == 0:
            return -math.inf
        first, second, sign, rest = -low, total, -1.0, log(math.pi / _abs_sin_pi(low)) - log(-low)
    return sign * log_beta_of_shapes(first, second) + rest


@jitable
def beta(a: Scalar, b: Scalar) -> Scalar:
    low, high = select(a < b, a, b), select(a < b, b, a)
    sign = select(is_pole(low) | is_pole(high), 1.0, _gamma_sign(a) * _gamma_sign(b) * _gamma_sign(a + b))
    return select(_poles_cancel(low, high), _gamma_sign(-high), sign) * exp(log_beta(a, b))
