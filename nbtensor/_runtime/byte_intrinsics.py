"""Packing codes, for the CPU's kernels on quantized data. Arguments that choose a form are constants."""

from __future__ import annotations

from nbtensor._runtime.jit import Pointer, Scalar, intrinsic

NIBBLES = 32  # that are packed or unpacked at a time
FILLED = 16


@intrinsic
def fill_line(to: Pointer, value: Scalar) -> None:
    """Store `FILLED` copies of a float32."""


def top_place(j: int, bits: int) -> tuple[int, int]:
    """The byte, and the bit in it, at which a run of 5- or 6-bit codes has what code `j` has above 4 bits."""
    return (j >> 3, j & 7) if bits == 5 else (j & 7, 2 * (j >> 3))


@intrinsic
def pack_codes(to: Pointer, source: Pointer, bits: int, distance: int, high_first: bool) -> None:
    """Pack bytes of 4 to 6 `bits`: any top bits, then the nibbles that are `distance` apart in pairs."""


@intrinsic
def unpack_codes(to: Pointer, source: Pointer, bits: int, distance: int, high_first: bool) -> None:
    """The reverse of `pack_codes`. Both read all that they need before they write."""
