"""Python's operators and `abs` for complex numbers. They have no branches, so they also work on vectors."""

from __future__ import annotations

import math

from nbtensor._runtime.intrinsics import fma, for_width, like, select
from nbtensor._runtime.jit import Scalar, jitable

# Magnitudes from 1 / SAFE_TO_SQUARE to SAFE_TO_SQUARE can be squared. Each pair is for float32 and float64.
SAFE_TO_SQUARE = (2.0**60, 2.0**500)
RESCALING = (2.0**90, 2.0**600)  # a factor that brings any other magnitude into that range


@jitable
def _add(x: Scalar, y: Scalar) -> Scalar:
    return complex(x.real + y.real, x.imag + y.imag)


@jitable
def _subtract(x: Scalar, y: Scalar) -> Scalar:
    return complex(x.real - y.real, x.imag - y.imag)


@jitable
def _multiply(x: Scalar, y: Scalar) -> Scalar:
    return complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


@jitable
def _divide(x: Scalar, y: Scalar) -> Scalar:
    """Divide by Smith's method, which squares nothing and so avoids overflow."""
    real_is_larger = abs(y.real) >= abs(y.imag)
    large, small = select(real_is_larger, y.real, y.imag), select(real_is_larger, y.imag, y.real)
    first, second = select(real_is_larger, x.real, x.imag), select(real_is_larger, x.imag, x.real)
    is_zero = large == like(large, 0)
    ratio = select(is_zero, large, small / large)
    size = select(is_zero, like(large, 0), large + small * ratio)
    scaled_first = first * ratio
    return complex(
        (first + second * ratio) / size,
        select(real_is_larger, second - scaled_first, scaled_first - second) / size,
    )


@jitable
def _equal(x: Scalar, y: Scalar) -> Scalar:
    return (x.real == y.real) & (x.imag == y.imag)


@jitable
def _not_equal(x: Scalar, y: Scalar) -> Scalar:
    return (x.real != y.real) | (x.imag != y.imag)


@jitable
def negative(x: Scalar) -> Scalar:
    return complex(-x.real, -x.imag)


@jitable
def absolute(x: Scalar) -> Scalar:
    """The magnitude. Parts whose squares would overflow or underflow are scaled. Infinity wins over NaN."""
    a, b, one = abs(x.real), abs(x.imag), like(x.real, 1)
    bound, factor = like(a, for_width(a, SAFE_TO_SQUARE)), like(a, for_width(a, RESCALING))
    is_large, is_small = max(a, b) > bound, max(a, b) < one / bound
    scale = select(is_large, one / factor, select(is_small, factor, one))
    size = math.sqrt(fma(a * scale, a * scale, b * scale * (b * scale)))
    size *= select(is_large, factor, select(is_small, one / factor, one))
    infinity = like(a, math.inf)
    return select((a == infinity) | (b == infinity), infinity, size)


OPERATORS = {"+": _add, "-": _subtract, "*": _multiply, "/": _divide, "==": _equal, "!=": _not_equal}
