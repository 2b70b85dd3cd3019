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

    `a` is int8, or uint8 up to 128. `b` is int8 from -127 on.
    """


@intrinsic
def shuffles_bytes() -> bool:
    """Whether the processor has what `look_up_nibbles` needs."""


@intrinsic
def look_up_nibbles(table: Scalar, codes: Scalar) -> Scalar:
    """`table[codes]`, for a constant vector of 16 float32, and one of 32 bytes."""
