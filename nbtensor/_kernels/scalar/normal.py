"""The normal distribution in its tails, and the inverses of the error function. Nothing here branches.

A tail is `erfcx`, which varies slowly and is one polynomial, times an exponential. Ratios and logarithms
leave that exponential out, and so hold where it underflows.
"""

from __future__ import annotations

import math

from nbtensor._kernels.scalar.coefficients import ERFCX0, ERFCX1, ERFCX2, ERFINV_FAR, ERFINV_NEAR
from nbtensor._kernels.scalar.exponential import NORMAL_DENSITY_AT_ZERO, exp
from nbtensor._kernels.scalar.logarithm import ROOT_HALF, log
from nbtensor._runtime.intrinsics import fma, for_width, like, polynomial, select
from nbtensor._runtime.jit import Scalar, jitable

ERF_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


@jitable
def _exp_of_square(x: Scalar, factor: float) -> Scalar:
    """Return `exp(factor * x**2)`, where `factor` is plus or minus a power of two.

    The rounding error of the square would cost hundreds of ulp, so it is corrected.
    """
    size = select(abs(x) > like(x, 64), like(x, 64), abs(x))
    square = size * size
    return exp(square * like(x, factor)) * fma(fma(size, size, -square), factor, 1)


@jitable
def _decay(size: Scalar, at_zero: float, rest: tuple[tuple[float, ...], ...]) -> Scalar:
    """Return the magnitude of the nth derivative of erfcx, times `(size + 1)**n`.

    `at_zero` is its value at 0, and `rest` is the fitted polynomial `ERFCXn`.
    """
    ratio = select(size < like(size, math.inf), size / (size + like(size, 4)), 1)
    return fma(ratio, polynomial(fma(ratio, 2, -1), for_width(size, rest)), at_zero) / (size + like(size, 1))


@jitable
def erfcx(x: Scalar) -> Scalar:
    mirrored = _decay(abs(x), 1.0, ERFCX0)
    return select(x < like(x, 0), fma(_exp_of_square(x, 1.0), 2, -mirrored), mirrored)


@jitable
def erfcx_slope(x: Scalar) -> Scalar:
    """Return the derivative of erfcx. Only negative `x` use the closed form, which cancels for others."""
    closed = fma(x + x, erfcx(x), -ERF_SLOPE_AT_ZERO)
    return select(x < like(x, 0), closed, -_decay(abs(x), ERF_SLOPE_AT_ZERO, ERFCX1) / (x + like(x, 1)))


@jitable
def erfcx_curvature(x: Scalar) -> Scalar:
    closed, after = like(x, 2) * fma(x, erfcx_slope(x), erfcx(x)), x + like(x, 1)
    return select(x < like(x, 0), closed, _decay(abs(x), 2.0, ERFCX2) / after / after)


@jitable
def normal_density(x: Scalar) -> Scalar:
    return _exp_of_square(x, -0.5) * like(x, NORMAL_DENSITY_AT_ZERO)


@jitable
def _scaled_tail(x: Scalar) -> Scalar:
    """Return the probability beyond `abs(x)`, divided by `exp(-x**2 / 2)`."""
    return like(x, 0.5) * _decay(abs(x) * like(x, ROOT_HALF), 1.0, ERFCX0)


@jitable
def normal_cdf(x: Scalar) -> Scalar:
    tail = _scaled_tail(x) * _exp_of_square(x, -0.5)
    return select(x < like(x, 0), tail, like(x, 1) - tail)


@jitable
def log_normal_cdf(x: Scalar) -> Scalar:
    """Take one logarithm for both signs. For positive `x`, add back what `1 - tail` rounds away."""
    scaled, one, is_left = _scaled_tail(x), like(x, 1), x < like(x, 0)
    tail = scaled * _exp_of_square(x, -0.5)
    mass = one - tail
    return log(select(is_left, scaled, mass)) + select(
        is_left, like(x, -0.5) * x * x, (one - mass - tail) / mass
    )


@jitable
def log_normal_cdf_slope(x: Scalar) -> Scalar:
    """Return the inverse Mills ratio."""
    is_left = x < like(x, 0)
    density = select(is_left, like(x, NORMAL_DENSITY_AT_ZERO), normal_density(x))
    return density / select(is_left, _scaled_tail(x), normal_cdf(x))


@jitable
def normal_mean_gap(x: Scalar) -> Scalar:
    """Return `x - E[X | X < x]`, which is `x` plus the inverse Mills ratio."""
    size = abs(x) * like(x, ROOT_HALF)
    ratio = _decay(size, ERF_SLOPE_AT_ZERO, ERFCX1) / _decay(size, 1.0, ERFCX0)
    left = select(size < like(x, math.inf), ratio * like(x, ROOT_HALF) / (size + like(x, 1)), 0)
    return select(x < like(x, 0), left, x + log_normal_cdf_slope(x))


@jitable
def _inverse(x: Scalar, tail: Scalar) -> Scalar:
    """Return erfinv(x). `tail` is `1 - abs(x)`, with more digits than a subtraction would give."""
    w = -log(tail * (like(x, 2) - tail))
    root = math.sqrt(w)
    near = x * polynomial(w - like(x, 3), for_width(x, ERFINV_NEAR))
    far = root * polynomial(like(x, 1) / (root + like(x, 1)) - like(x, 0.15625), for_width(x, ERFINV_FAR))
    return select(w < like(x, 6), near, math.copysign(far, x))


@jitable
def erfinv(x: Scalar) -> Scalar:
    return _inverse(x, like(x, 1) - abs(x))


@jitable
def erfcinv(x: Scalar) -> Scalar:
    return _inverse(like(x, 1) - x, select(x < like(x, 1), x, like(x, 2) - x))


@jitable
def normal_quantile(p: Scalar) -> Scalar:
    return like(p, 0) - like(p, 2 * ROOT_HALF) * erfcinv(p + p)
