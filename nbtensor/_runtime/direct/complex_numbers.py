"""What Python's operators and `abs` do to complex numbers. None branches, so each works on vectors."""

from __future__ import annotations

import math

from nbtensor._runtime.intrinsics import fma, for_width, like, select
from nbtensor._runtime.jit import Scalar, jitable

SAFE_TO_SQUARE = (2.0**60, 2.0**500)  # as is the reciprocal of this, and all between
RESCALING = (2.0**90, 2.0**600)  # which brings any other number into that range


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
    """By Smith's method, in which no square overflows."""
    is_flat = abs(y.real) >= abs(y.imag)
    large, small = select(is_flat, y.real, y.imag), select(is_flat, y.imag, y.real)
    first, second = select(is_flat, x.real, x.imag), select(is_flat, x.imag, x.real)
    is_zero = large == like(large, 0)
    ratio = select(is_zero, large, small / large)
    size = select(is_zero, like(large, 0), large + small * ratio)
    turned = first * ratio
    return complex((first + second * ratio) / size, select(is_flat, second - turned, turned - second) / size)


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
    """Parts whose squares would leave the range are scaled by a power of two. Infinity wins over NaN."""
    a, b, one = abs(x.real), abs(x.imag), like(x.real, 1)
    bound, factor = like(a, for_width(a, SAFE_TO_SQUARE)), like(a, for_width(a, RESCALING))
    is_large, is_small = max(a, b) > bound, max(a, b) < one / bound
    scale = select(is_large, one / factor, select(is_small, factor, one))
    size = math.sqrt(fma(a * scale, a * scale, b * scale * (b * scale)))
    size *= select(is_large, factor, select(is_small, one / factor, one))
    infinity = like(a, math.inf)
    return select((a == infinity) | (b == infinity), infinity, size)


OPERATORS = {"+": _add, "-": _subtract, "*": _multiply, "/": _divide, "==": _equal, "!=": _not_equal}
