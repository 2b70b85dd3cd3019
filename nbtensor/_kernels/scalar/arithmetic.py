"""Scalar arithmetic where the machine's answer is not NumPy's, or where the machine would trap."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._runtime.intrinsics import fmod, like, round_integral, select, to_bits
from nbtensor._runtime.jit import Scalar, by_kind, jitable


@jitable
def _signed_divmod(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    if y == 0:
        return 0, 0
    if y == -1:  # dividing the most negative integer by -1 would trap
        return 0 - x, 0
    return x // y, x % y


@jitable
def _unsigned_divmod(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    return (y, y) if y == like(y, 0) else (like(y, x // y), like(y, x % y))


@jitable
def _float_divmod(x: Scalar, y: Scalar) -> tuple[Scalar, Scalar]:
    """Return the floored quotient and the remainder, with NumPy's rounding and signs of zeros."""
    rest, zero = fmod(x, y), like(x, 0)
    if y == zero:
        return x / y, rest
    quotient = (x - rest) / y
    if rest == zero:
        rest = math.copysign(zero, y)
    elif (rest < zero) != (y < zero):
        rest, quotient = rest + y, quotient - like(x, 1)
    if quotient == zero:
        return math.copysign(zero, x / y), rest
    below = round_integral(quotient, "floor")  # the quotient is an integer up to rounding error
    return select(quotient - below > like(x, 0.5), below + like(x, 1), below), rest


floor_divmod = costs(Cost.TRANSCENDENTAL, vectorizes=False)(
    by_kind(i=_signed_divmod, u=_unsigned_divmod, f=_float_divmod)
)


@costs(Cost.TRANSCENDENTAL)
@jitable
def integer_power(x: Scalar, y: Scalar) -> Scalar:
    """Raise to a power by repeated squaring, wrapping on overflow."""
    base, exponent, result = np.uint64(x), np.uint64(y), np.uint64(1)
    while exponent:
        result = select(exponent & np.uint64(1) != 0, result * base, result)
        base, exponent = base * base, exponent >> np.uint64(1)
    return result


@costs(Cost.TRIVIAL)
@jitable
def maximum(x: Scalar, y: Scalar) -> Scalar:
    """Return the larger, or NaN if either is NaN."""
    return select((x > y) | (x != x), x, y)


@costs(Cost.TRIVIAL)
@jitable
def minimum(x: Scalar, y: Scalar) -> Scalar:
    """Return the smaller, or NaN if either is NaN."""
    return select((x < y) | (x != x), x, y)


@jitable
def sign(x: Scalar) -> Scalar:
    zero = like(x, 0)
    return select(x > zero, like(x, 1), select(x < zero, like(x, -1), select(x == zero, zero, x)))


@jitable
def _shift_count(y: Scalar) -> Scalar:
    """Mask a count to 6 bits.

    Without the mask, LLVM's CUDA back end drops the caller's test of the count, and reads only its low 32
    bits.
    """
    return y & like(y, 63)


@jitable
def shift_left(x: Scalar, y: Scalar) -> Scalar:
    """Return `x << y`, which is 0 if the count is negative or too large, as in NumPy."""
    return select(np.uint64(y) < np.uint64(64), like(x, x << _shift_count(y)), 0)


@jitable
def shift_right(x: Scalar, y: Scalar) -> Scalar:
    """Return `x >> y`, which is 0 or -1 if the count is negative or too large, as in NumPy."""
    emptied = select(x < like(x, 0), like(x, -1), 0)
    return select(np.uint64(y) < np.uint64(64), like(x, x >> _shift_count(y)), emptied)


@jitable
def compare_mixed(x: Scalar, y: Scalar) -> Scalar:
    """Return the sign of `x - y` for an int64 and a uint64 in either order. No one type holds both."""
    a, b = np.uint64(to_bits(x)), np.uint64(to_bits(y))
    return select(x < like(x, 0), -1, select(y < like(y, 0), 1, np.int64(a > b) - np.int64(a < b)))


@costs(Cost.TRIVIAL)
@jitable
def chain(gradient: Scalar, slope: Scalar) -> Scalar:
    """Return `gradient * slope`, but zero where the gradient is, even if the slope is infinite or NaN."""
    return select(gradient == like(gradient, 0), like(gradient, 0), gradient * slope)


@costs(Cost.TRIVIAL)
@jitable
def chain_either(x: Scalar, y: Scalar) -> Scalar:
    """Return `x * y`, but zero where either factor is zero."""
    return select(y == like(y, 0), like(x, 0), chain(x, y))
