"""Derivatives of the regularized incomplete gamma and beta functions, in float64.

The derivatives with respect to the shape parameters have no closed form. So the usual series and continued
fractions run on hyper-dual numbers, which carry a value, its derivatives along two directions, and the mixed
second derivative. Near the mean that takes about `sqrt(a)` iterations.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from nbtensor._kernels.scalar.exponential import exp
from nbtensor._kernels.scalar.gamma import LOG_ROOT_TWO_PI, are_shapes, stirling_error
from nbtensor._kernels.scalar.logarithm import log, log1p
from nbtensor._kernels.scalar.polygamma import digamma_of_positive, digamma_rise_of_shapes, trigamma
from nbtensor._runtime.intrinsics import fma, select
from nbtensor._runtime.jit import Scalar, jitable

HyperDual: TypeAlias = tuple[Scalar, Scalar, Scalar, Scalar]

TOLERANCE = 2.0**-56
MAX_ITERATIONS = 1e7  # after these the result is NaN; they are enough for shapes up to about 1e12
LARGEST = 1e308


@jitable
def _plus(p: HyperDual, q: HyperDual) -> HyperDual:
    return p[0] + q[0], p[1] + q[1], p[2] + q[2], p[3] + q[3]


@jitable
def _linear(p: HyperDual, factor: Scalar, offset: Scalar) -> HyperDual:
    """Return `p * factor + offset`."""
    return p[0] * factor + offset, p[1] * factor, p[2] * factor, p[3] * factor


@jitable
def _shifted(p: HyperDual, offset: Scalar) -> HyperDual:
    return p[0] + offset, p[1], p[2], p[3]


@jitable
def _times(p: HyperDual, q: HyperDual) -> HyperDual:
    both = p[0] * q[3] + p[1] * q[2] + p[2] * q[1] + p[3] * q[0]
    return p[0] * q[0], p[0] * q[1] + p[1] * q[0], p[0] * q[2] + p[2] * q[0], both


@jitable
def _inverse(p: HyperDual) -> HyperDual:
    r = 1 / p[0]
    return r, -p[1] * r * r, -p[2] * r * r, (2 * (p[1] * r) * (p[2] * r) - p[3] * r) * r


@jitable
def _exp(value: Scalar, first: Scalar, second: Scalar, both: Scalar) -> HyperDual:
    """Return exp of the hyper-dual number with these four components."""
    return _linear((1.0, first, second, both + first * second), exp(value), 0.0)


@jitable
def _not_converged(term: HyperDual, total: HyperDual, order: int) -> bool:
    """Return whether `term` still changes any component of `total`.

    The value alone would not do, since an integer shape ends its fraction but not those of its derivatives.
    """
    first = (abs(term[0]) > TOLERANCE * abs(total[0])) | (abs(term[1]) > TOLERANCE * abs(total[1]))
    rest = (abs(term[2]) > TOLERANCE * abs(total[2])) | (abs(term[3]) > TOLERANCE * abs(total[3]))
    return first | rest if order > 1 else first


@jitable
def _steed_step(
    term: HyperDual, ratio: HyperDual, numerator: HyperDual, denominator: HyperDual
) -> tuple[HyperDual, HyperDual]:
    """Take a step of Steed's method, which sums a continued fraction by its convergents' differences."""
    carried = _times(numerator, ratio)
    following = _inverse(_plus(denominator, carried))
    return _times(term, _linear(_times(carried, following), -1.0, 0.0)), following


@jitable
def _derivative(p: HyperDual, order: int, steps: Scalar) -> Scalar:
    """Return the derivative of this order, or NaN if the series did not converge in `steps`."""
    return select(steps < MAX_ITERATIONS, p[3] if order > 1 else p[1], math.nan)


@jitable
def _deviance(a: Scalar, excess: Scalar, ratio: Scalar) -> Scalar:
    """Return `m - a - a log(m / a)` from `m - a` and `m / a`. It is small where its terms are large."""
    near = abs(excess) < a / 2
    return excess - a * select(near, log1p(excess / a), log(select(ratio < LARGEST, ratio, LARGEST)))


@jitable
def _log_gamma_powers(a: Scalar, x: Scalar) -> Scalar:
    """Return the logarithm of `x**a exp(-x) / gamma(a + 1)`."""
    return -_deviance(a, x - a, x / a) - stirling_error(a) - 0.5 * log(a) - LOG_ROOT_TWO_PI


@jitable
def _at_edge(shape: Scalar, at_one: Scalar) -> Scalar:
    """Return the limit at 0 of a density that behaves like `x**(shape - 1)`."""
    return select(shape < 1, math.inf, select(shape == 1, at_one, 0.0))


@jitable
def gamma_density(a: Scalar, x: Scalar) -> Scalar:
    inside = select(x < math.inf, exp(_log_gamma_powers(a, x) + (log(a) - log(x))), 0.0)
    return select((a > 0) & (x >= 0), select(x == 0, _at_edge(a, 1.0), inside), math.nan)


@jitable
def gamma_shape_slope(a: Scalar, x: Scalar, order: int) -> Scalar:
    """Return the first or second derivative of gammainc with respect to `a`."""
    if not ((a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)):
        return select((a > 0) & (x >= 0) & (x != a), 0.0, math.nan)
    shape, slope, n = (a, 1.0, 1.0, 0.0), log(x) - digamma_of_positive(a + 1), 1.0
    factor = _exp(_log_gamma_powers(a, x), slope, slope, -trigamma(a + 1))
    if x < a + 1:
        term = total = (1.0, 0.0, 0.0, 0.0)
        while _not_converged(term, total, order) and n < MAX_ITERATIONS:
            term = _times(term, _linear(_inverse(_shifted(shape, n)), x, 0.0))
            total, n = _plus(total, term), n + 1
        return _derivative(_times(factor, total), order, n)
    base = (x - a, -1.0, -1.0, 0.0)
    change = ratio = fraction = _inverse(_shifted(base, 1.0))
    while _not_converged(change, fraction, order) and n < MAX_ITERATIONS:
        change, ratio = _steed_step(
            change, ratio, _linear(_shifted(shape, -n), n, 0.0), _shifted(base, 2 * n + 1)
        )
        fraction, n = _plus(fraction, change), n + 1
    return -_derivative(_times(factor, _times(shape, fraction)), order, n)


@jitable
def _shortfall(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """Return `a - (a + b) x`, without using a rounded `1 - x`."""
    return select(x < 0.5, fma(-b, x, fma(-a, x, a)), fma(a, 1 - x, -b * x))


@jitable
def _log_beta_powers(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    """Return the logarithm of `x**a (1 - x)**b / beta(a, b) * (a + b) / (a b)`."""
    total, shortfall = a + b, _shortfall(a, b, x)
    deviance = _deviance(a, -shortfall, x * (total / a)) + _deviance(b, shortfall, (1 - x) * (total / b))
    errors = stirling_error(total) - stirling_error(a) - stirling_error(b)
    return errors - deviance + 0.5 * log(1 / a + 1 / b) - LOG_ROOT_TWO_PI


@jitable
def beta_density(a: Scalar, b: Scalar, x: Scalar) -> Scalar:
    inside = exp(_log_beta_powers(a, b, x) - log(1 / a + 1 / b) - log(x * (1 - x)))
    density = select(x == 0, _at_edge(a, b), select(x == 1, _at_edge(b, a), inside))
    return select(are_shapes(a, b) & (x >= 0) & (x <= 1), density, math.nan)


@jitable
def _fraction_of_sum(a: HyperDual, b: HyperDual) -> HyperDual:
    """Return `b / (a + b)`, where each direction moves one of them by 1. The quotient rule would cancel."""
    r = 1 / (a[0] + b[0])
    first, second = (a[0] * b[1] - b[0] * a[1]) * r * r, (a[0] * b[2] - b[0] * a[2]) * r * r
    return b[0] * r, first, second, -(first + second) * r


@jitable
def _beta_fraction(
    a: HyperDual, b: HyperDual, x: Scalar, y: Scalar, shortfall: Scalar, order: int
) -> tuple[HyperDual, Scalar]:
    """Sum the even part of the usual continued fraction, in `shortfall`, so `x` near 1 loses nothing."""
    total, n = _plus(a, b), 1.0
    gap = (shortfall + 1, a[1] * y - b[1] * x, a[2] * y - b[2] * x, 0.0)
    rising, below = (1.0, 0.0, 0.0, 0.0), _inverse(_shifted(a, 1.0))
    change = ratio = fraction = _times(_shifted(a, 1.0), _inverse(gap))
    while _not_converged(change, fraction, order) and n < MAX_ITERATIONS:
        falling = _times(_linear(_shifted(b, -n), n * x, 0.0), below)
        numerator = _times(_times(rising, below), _times(falling, _linear(_shifted(total, n - 1), x, 0.0)))
        rising, below = _shifted(a, n), _inverse(_shifted(a, 2 * n + 1))
        denominator = _plus(_shifted(falling, n), _times(_times(rising, below), _shifted(gap, n * (1 + y))))
        change, ratio = _steed_step(change, ratio, numerator, denominator)
        fraction, n = _plus(fraction, change), n + 1
    return _times(fraction, _fraction_of_sum(a, b)), n


@jitable
def beta_shape_slope(a: Scalar, b: Scalar, x: Scalar, by_b: Scalar, order: int) -> Scalar:
    """Return a derivative of betainc of order 1 or 2: `by_b` times by `b`, and the rest by `a`."""
    if not (are_shapes(a, b) & (x > 0) & (x < 1)):
        return select(are_shapes(a, b) & ((x == 0) | (x == 1)), 0.0, math.nan)
    starts_with_a, ends_with_b = by_b < order, by_b > 0
    p = (a, select(starts_with_a, 1.0, 0.0), select(ends_with_b, 0.0, 1.0), 0.0)
    q = (b, 1 - p[1], 1 - p[2], 0.0)
    along_a = log(x) + digamma_rise_of_shapes(a + 1, b)
    along_b = log1p(-x) + digamma_rise_of_shapes(b + 1, a)
    first, second = select(starts_with_a, along_a, along_b), select(ends_with_b, along_b, along_a)
    own = select(starts_with_a & ends_with_b, 0.0, trigamma(select(ends_with_b, b, a) + 1))
    factor = _exp(_log_beta_powers(a, b, x), first, second, trigamma(a + b + 1) - own)
    y, shortfall, sign = 1 - x, _shortfall(a, b, x), 1.0
    if shortfall + 1 < 2 * x:  # beyond (a + 1) / (a + b + 2), where the other tail converges sooner
        p, q, x, y, shortfall, sign = q, p, y, x, -shortfall, -1.0
    fraction, steps = _beta_fraction(p, q, x, y, shortfall, order)
    return sign * _derivative(_times(factor, fraction), order, steps)
