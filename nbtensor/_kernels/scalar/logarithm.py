"""Logarithms, each within 3 ulp.

With `x = 2**n (1 + f)`, `1 + f` within a factor of sqrt(2) of 1, and `s = f / (2 + f)`, the logarithm
is `n ln 2 + 2 atanh(s)`, and the series of atanh converges fast.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.coefficients import LOG
from nbtensor._kernels.scalar.exponential import exp_nonpositive, exp_when_normal
from nbtensor._kernels.scalar.floats import (
    LN2_HIGH,
    LN2_LOW,
    LOG2_E,
    MANTISSA_BITS,
    SMALLEST_NORMAL,
    constant,
)
from nbtensor._runtime.intrinsics import fma, for_width, from_bits, like, polynomial, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable

ROOT_HALF = math.sqrt(0.5)
SUBNORMAL_SHIFT = 54  # scaling by 2 to this power makes any subnormal normal
CUBE_ROOT_SCALE = 2.0 ** (SUBNORMAL_SHIFT // 3)


@jitable
def _split_normal(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `n` and `log(1 + f)`, for a positive normal `x`."""
    bits, shift = to_bits(x), for_width(x, MANTISSA_BITS)
    n = like(bits, bits - to_bits(like(x, ROOT_HALF))) >> shift
    f = from_bits(x, bits - (n << shift)) - like(x, 1)
    s = f / (like(x, 2) + f)
    square = s * s
    shortfall = fma(-square, polynomial(square, for_width(x, LOG)), f)
    return like(x, np.int32(n)), fma(-s, shortfall, f)


@jitable
def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `n` and `log(1 + f)`, for a positive `x` that may be subnormal."""
    subnormal = x < constant(x, SMALLEST_NORMAL)
    n, fraction = _split_normal(select(subnormal, x * like(x, 2.0**SUBNORMAL_SHIFT), x))
    return n - select(subnormal, like(x, SUBNORMAL_SHIFT), 0), fraction


@jitable
def _with_special_cases(x: Scalar, result: Scalar) -> Scalar:
    """Return `result` for a positive finite `x`, and otherwise the logarithm of 0, infinity or NaN."""
    zero, infinity = like(x, 0), like(x, math.inf)
    outside = select(x == zero, -infinity, math.nan)
    return select(x > zero, select(x < infinity, result, x), outside)


@jitable
def _join(n: Scalar, fraction: Scalar) -> Scalar:
    """Return `n ln 2 + fraction`."""
    return fma(n, constant(n, LN2_HIGH), fma(n, constant(n, LN2_LOW), fraction))


@jitable
def log(x: Scalar) -> Scalar:
    n, fraction = _split(x)
    return _with_special_cases(x, _join(n, fraction))


@jitable
def is_positive_normal(x: Scalar) -> bool:
    return (x >= constant(x, SMALLEST_NORMAL)) & (x < like(x, math.inf))


@jitable
def log_of_normal(x: Scalar) -> Scalar:
    n, fraction = _split_normal(x)
    return _join(n, fraction)


@jitable
def log2(x: Scalar) -> Scalar:
    n, fraction = _split(x)
    return _with_special_cases(x, fma(fraction, LOG2_E, n))


@jitable
def log1p(x: Scalar) -> Scalar:
    one = like(x, 1)
    total = one + x
    n, fraction = _split(total)
    rounded_away = (x - (total - one)) / total
    return select(total == one, x, _with_special_cases(total, _join(n, fraction + rounded_away)))


@jitable
def logaddexp(x: Scalar, y: Scalar) -> Scalar:
    decay = exp_nonpositive(-abs(x - y))  # a fused kernel shares this with the derivative, `sigmoid`
    return select(x > y, x, y) + log1p(select(x == y, like(x, 1), decay))  # inf - inf would be NaN


@jitable
def ratio_power(ratio: Scalar, exponent: Scalar) -> Scalar:
    """Return `ratio**exponent` where that is at most 1, to a few ulp of 1, which suits a sum with 1."""
    return exp_nonpositive(exponent * log(ratio))


@jitable
def cbrt(x: Scalar) -> Scalar:
    """Take one Newton step from `exp(log(x) / 3)`, after scaling `x` away from the ends of the range."""
    size = abs(x)
    scale = select(size < like(x, 1), like(x, CUBE_ROOT_SCALE), 1 / CUBE_ROOT_SCALE)
    cube = size * (scale * scale * scale)
    root = exp_when_normal(log_of_normal(cube) * like(x, 1 / 3))
    square = root * root
    residual = fma(-fma(root, root, -square), root, fma(-square, root, cube))
    root = (root + residual / (like(x, 3) * square)) / scale
    return select((size > like(x, 0)) & (size < like(x, math.inf)), math.copysign(root, x), x)
