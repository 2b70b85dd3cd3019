"""SIMD intrinsics on vectors of bytes. Arguments that give a format or a lane number must be constants."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any

from nbtensor._runtime.jit import Scalar, intrinsic


@intrinsic
def load_codes(address: int, bits: int, distance: int, high_first: bool) -> Scalar:
    """The `NIBBLES` codes that `pack_codes` has packed at `address`, as a vector of uint8."""


@intrinsic
def some_lanes(x: Scalar, first: int, width: int) -> Scalar:
    """The slice `x[first : first + width]` of a vector."""


@intrinsic
def view_lanes(x: Scalar, scalar_type: Any) -> Scalar:
    """Reinterpret the bytes of `x` as a vector of another type."""


@intrinsic
def dot_quads(a: Scalar, b: Scalar) -> Scalar:
    """Multiply two vectors of 32 bytes, and sum each group of four products into an int32.

    `a` is int8, or uint8 up to 127. `b` is int8, and must not hold -128.
    """


@intrinsic
def add_quads(total: Scalar, unsigned: Scalar, signed: Scalar) -> Scalar:
    """Add to each int32 of `total` the dot product of the four bytes at its position, as `vpdpbusd` does.

    The vectors must fill whole registers. If `saturates()`, each pair of products must sum within 16 bits.
    """


@intrinsic
def multiplies_signed() -> bool:
    """Whether `add_quads` reads `unsigned` as int8 too, as on Arm. That operand must then not hold -128."""


@intrinsic
def saturates() -> bool:
    """Whether `add_quads` saturates its 16-bit intermediate sums, as on x86 without VNNI."""


@intrinsic
def crowded_pairs(signed: Scalar) -> Scalar:
    """A bit mask of the pairs of bytes whose sum exceeds 128 in magnitude, where `add_quads` may saturate."""


@intrinsic
def lane_bits(mask: Scalar) -> Scalar:
    """Pack a boolean vector of up to 64 lanes into the bits of an integer, as `movemask` does."""


@intrinsic
def lowest_bit(n: int) -> Scalar:
    """Count the trailing zero bits of `n`, which must not be 0."""


@intrinsic
def shuffles_bytes() -> bool:
    """Whether the processor has the byte shuffle that `look_up_nibbles` needs."""


@intrinsic
def permutes_floats() -> bool:
    """Whether one register holds the table of `look_up_nibbles`, which then need not be a constant."""


@intrinsic
def look_up_nibbles(table: Scalar, address: int, distance: int, high_first: bool) -> Scalar:
    """`table[codes]`, for a constant vector of 16 float32, and the 4-bit codes of `load_codes`."""


@intrinsic
def shuffle_pair(a: Scalar, b: Scalar, lanes: tuple[int, ...]) -> Scalar:
    """Shuffle: select the given `lanes` from the concatenation of `a` and `b`."""
