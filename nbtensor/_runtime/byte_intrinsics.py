"""Intrinsics that pack and unpack quantized codes on the CPU. The format's arguments must be constants."""

from __future__ import annotations

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic

NIBBLES = 32  # codes that are packed or unpacked at a time
LINE_FLOATS = 16  # float32 values in a cache line


@intrinsic
def fill_line(to: Pointer, value: Scalar) -> None:
    """Store `LINE_FLOATS` copies of a float32."""


def top_place(j: int, bits: int) -> tuple[int, int]:
    """Locate the bits above the low four of code `j`, in a run of 5- or 6-bit codes, as (byte, bit)."""
    return (j >> 3, j & 7) if bits == 5 else (j & 7, 2 * (j >> 3))


@intrinsic
def pack_codes(to: Pointer, source: Pointer, bits: int, distance: int, high_first: bool) -> None:
    """Pack `NIBBLES` codes of 4 to 6 `bits`, which `source` holds one to a byte.

    Any bits above the low four are stored first. Then each byte holds the low nibbles of two codes that are
    `distance` apart.
    """


@intrinsic
def unpack_codes(to: Pointer, source: Pointer, bits: int, distance: int, high_first: bool) -> None:
    """The inverse of `pack_codes`. Both read all their input before they write, so they may work in place."""
