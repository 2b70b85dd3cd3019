"""Sort keys: each number maps to a signed integer of its width that sorts as the number does.

Integer minima and maxima vectorize where float ones do not, and radix sort needs bits. `flip` is 0 for
ascending order and -1 for descending. NaN has the highest key either way, whatever its sign.
"""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.floats import MAGNITUDE_MASK
from nbtensor._runtime.intrinsics import bit_width, for_width, from_bits, like, select, to_bits
from nbtensor._runtime.jit import Scalar, by_kind, jitable


@jitable
def _mirror_negatives(bits: Scalar) -> Scalar:
    """Convert between sign-and-magnitude order and two's complement order, in either direction."""
    return like(bits, bits ^ (bits >> (bit_width(bits) - 1)) & for_width(bits, MAGNITUDE_MASK))


@jitable
def _float_key(x: Scalar, flip: int) -> Scalar:
    bits = to_bits(x)
    return select(x == x, like(bits, _mirror_negatives(bits) ^ flip), for_width(x, MAGNITUDE_MASK))


@jitable
def number_key(x: Scalar, flip: int) -> Scalar:
    """Return `exact_key` of a float, but with NaN lowest. `from_key` turns that back into a NaN."""
    bits = to_bits(x)
    return select(x == x, like(bits, _mirror_negatives(bits) ^ flip), ~for_width(x, MAGNITUDE_MASK))


@jitable
def _float_key_of_value(x: Scalar, flip: int) -> Scalar:
    return _float_key(x + like(x, 0), flip)  # -0.0 + 0.0 is 0.0


@jitable
def _signed_key(x: Scalar, flip: int) -> Scalar:
    return like(x, x ^ flip)


@jitable
def _unsigned_key(x: Scalar, flip: int) -> Scalar:
    bits = to_bits(x)
    return like(bits, bits ^ flip ^ (1 << (bit_width(x) - 1)))


@jitable
def _bool_key(x: Scalar, flip: int) -> Scalar:
    return np.int8(np.int8(x) ^ flip)


@jitable
def _float_from_key(model: Scalar, key: Scalar, flip: int) -> Scalar:
    return from_bits(model, _mirror_negatives(like(key, key ^ flip)))


@jitable
def _signed_from_key(model: Scalar, key: Scalar, flip: int) -> Scalar:
    return like(model, key ^ flip)


@jitable
def _unsigned_from_key(model: Scalar, key: Scalar, flip: int) -> Scalar:
    return from_bits(model, key ^ flip ^ (1 << (bit_width(model) - 1)))


# For sorting: the two zeros tie.
sort_key = by_kind(f=_float_key_of_value, i=_signed_key, u=_unsigned_key, b=_bool_key)

# For minima and maxima: the zeros differ, so that `from_key` gives back exactly the same number.
exact_key = by_kind(f=_float_key, i=_signed_key, u=_unsigned_key, b=_bool_key)
from_key = by_kind(f=_float_from_key, ib=_signed_from_key, u=_unsigned_from_key)


@costs(Cost.TRANSCENDENTAL)
@jitable
def random_bits(key: Scalar, position: Scalar) -> Scalar:
    """Return 32 random bits as an int64: SplitMix64 at this `position` of the stream seeded by `key`."""
    mixed = np.uint64(key) + np.uint64(position) * np.uint64(-0x61C8864680B583EB)
    mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(-0x40A7B892E31B1A47)
    mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(-0x6B2FB644ECCEEE15)
    return np.int64(mixed >> np.uint64(32))
