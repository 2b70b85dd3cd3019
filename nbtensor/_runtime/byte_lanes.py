"""Vectors of bytes, for the code that `direct` compiles. Arguments that choose a form are constants."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Any

from nbtensor._runtime.jit import Scalar, intrinsic


@intrinsic
def load_codes(address: int, bits: int, distance: int, high_first: bool) -> Scalar:
    """The `NIBBLES` codes that `pack_codes` has packed at `address`, as a vector of uint8."""


@intrinsic
def some_lanes(x: Scalar, first: int, width: int) -> Scalar:
    """`width` lanes of `x`, from the `first` on."""


@intrinsic
def view_lanes(x: Scalar, scalar_type: Any) -> Scalar:
    """The bytes of `x` as a vector of another type."""


@intrinsic
def dot_quads(a: Scalar, b: Scalar) -> Scalar:
    """For two vectors of 32 bytes, the int32 sum of each four products.

    `a` is int8, or uint8 up to 127. `b` is int8 from -127 on.
    """


@intrinsic
def add_quads(total: Scalar, unsigned: Scalar, signed: Scalar) -> Scalar:
    """Each int32 of `total`, plus the four products of the bytes in its place. They fill whole registers.

    Where that `saturates`, each two products must add up within 16 bits.
    """


@intrinsic
def multiplies_signed() -> bool:
    """Whether `add_quads` reads `unsigned` as int8 too, as on Arm. It must then be from -127 on."""


@intrinsic
def saturates() -> bool:
    """Whether `add_quads` does, as on x86 without VNNI."""


@intrinsic
def crowded_pairs(signed: Scalar) -> Scalar:
    """A bit for each pair of these bytes whose sum is beyond 128, so that `add_quads` may saturate."""


@intrinsic
def lane_bits(mask: Scalar) -> Scalar:
    """An integer with a bit for each of up to 64 lanes."""


@intrinsic
def lowest_bit(n: int) -> Scalar:
    """The place of the lowest bit that is set. There must be one."""


@intrinsic
def shuffles_bytes() -> bool:
    """Whether the processor has what `look_up_nibbles` needs."""


@intrinsic
def permutes_floats() -> bool:
    """Whether one register holds the table of `look_up_nibbles`, which then need not be a constant."""


@intrinsic
def look_up_nibbles(table: Scalar, address: int, distance: int, high_first: bool) -> Scalar:
    """`table[codes]`, for a constant vector of 16 float32, and the 4-bit codes of `load_codes`."""


@intrinsic
def picked_lanes(a: Scalar, b: Scalar, lanes: tuple[int, ...]) -> Scalar:
    """These lanes of `a`, which `b` continues."""
