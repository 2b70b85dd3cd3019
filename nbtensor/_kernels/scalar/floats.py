"""Constants of the IEEE formats, as (float32, float64) pairs for `for_width`, and bit manipulation."""

from __future__ import annotations

from nbtensor._runtime.intrinsics import fma, for_width, from_bits, like, to_bits
from nbtensor._runtime.jit import Scalar, jitable

MANTISSA_BITS = (23, 52)
EXPONENT_BIAS = (127, 1023)
MAGNITUDE_MASK = (2**31 - 1, 2**63 - 1)
SMALLEST_NORMAL = (2.0**-126, 2.0**-1022)

# Adding this to a small number rounds it to an integer, which lands in the sum's lowest bits.
ROUNDER = (1.5 * 2.0**23, 1.5 * 2.0**52)

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
LN2_HIGH = (0.693145751953125, 0.6931471803691238)
LN2_LOW = (1.4286068203094173e-06, 1.9082149292705877e-10)
LOG2_E = 1.4426950408889634


@jitable
def constant(x: Scalar, pair: tuple[float, float]) -> Scalar:
    """Return the member of `pair` for the precision of `x`, in the type of `x`."""
    return like(x, for_width(x, pair))


@jitable
def nearest_multiple(x: Scalar, inverse_step: float) -> tuple[Scalar, Scalar]:
    """Return `round(x * inverse_step)`, both as a float and as an integer."""
    rounder = constant(x, ROUNDER)
    shifted = fma(x, inverse_step, rounder)
    return shifted - rounder, like(to_bits(x), to_bits(shifted) - to_bits(rounder))


@jitable
def power_of_two(x: Scalar, exponent: Scalar) -> Scalar:
    """Return `2**exponent` in the type of `x`, for an exponent in its normal range."""
    return from_bits(x, (exponent + for_width(x, EXPONENT_BIAS)) << for_width(x, MANTISSA_BITS))


@jitable
def tail_variable(x: Scalar, start: float, shift: float) -> Scalar:
    """Map `x` from [start, inf] to [-1, 1], so that one polynomial can cover a whole tail."""
    return like(x, 1) - like(x, 2 * (start + shift)) / (x + like(x, shift))
