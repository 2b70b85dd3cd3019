"""Reading quantized rows in a kernel.

Groups may be too short for a vector loop, so their scales are first spread out, one for each value. Then one
flat loop serves every size of group.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import Array, float32, int64
from nbtensor._kernels.cpu.move import fetch
from nbtensor._kernels.scalar.program import Program, formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import FILLED, NIBBLES, fill_line, pack_codes, unpack_codes
from nbtensor._runtime.intrinsics import address_of, advance, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import Scratch, address
from nbtensor._runtime.native import native

PIECE = 512  # values that pass through the first-level cache at a time

# The words that describe `CodedRows` to a kernel. The first three are addresses.
CODES, SCALES, OFFSETS, ROWS, LENGTH, BLOCK, PITCH, SCALE_PITCH, FIELDS = range(9)


def described(rows: CodedRows) -> Array:
    """It holds no reference to the arrays."""
    addresses = [0 if part is None else address(part) for part in (rows.codes, rows.scale, rows.offset)]
    return np.array(
        [*addresses, len(rows.codes), rows.length, rows.block, rows.codes.shape[1], rows.scale_pitch], int64
    )


def workspace() -> Scratch:
    """For `decoder`: spread scales, spread offsets, and unpacked codes."""
    return Scratch(float32, 3 * (PIECE + FILLED))


@functools.cache
def spreader(program: Program) -> Function:
    convert = scalar_function(program)

    @jitable
    def spread(groups: Pointer, block: int, start: int, count: int, out: Pointer) -> None:
        """`program` of the group's entry, for `count` values from `start` on. It may write past them."""
        group = start // block
        done, stop = 0, (group + 1) * block - start
        while done < count:
            value, end = convert(groups[group]), min(stop, count)
            while done < end:
                fill_line(advance(out, done), value)
                done += FILLED
            group, done, stop = group + 1, stop, stop + block

    return spread


@functools.cache
def packer(scheme: Scheme) -> Function:
    bits, distance, high_first = scheme.bits, scheme.pair_distance, int(scheme.high_first)
    size, run, padding = scheme.bytes_for(NIBBLES), scheme.run, scheme.padding

    @jitable
    def pack(loose: Pointer, count: int, out: Pointer) -> None:
        """`count` codes, from a byte each. It overwrites those, and may write past them."""
        whole, rest = count // NIBBLES, count % NIBBLES
        for k in range(whole):
            pack_codes(advance(out, k * size), advance(loose, k * NIBBLES), bits, distance, high_first)
        if rest:
            last = advance(loose, whole * NIBBLES)
            for i in range(rest, NIBBLES):
                last[i] = padding
            pack_codes(last, last, bits, distance, high_first)
            for i in range((rest + run - 1) // run * run * bits // 8):
                out[whole * size + i] = last[i]

    return pack


@functools.cache
def unpacker(scheme: Scheme) -> Function:
    bits, distance, high_first = scheme.bits, scheme.pair_distance, int(scheme.high_first)
    size, run = scheme.bytes_for(NIBBLES), scheme.run

    @jitable
    def unpack(codes: Pointer, count: int, out: Pointer) -> None:
        """`count` packed codes, one to a byte. It may write past them, but reads only their runs."""
        whole, rest = count // NIBBLES, count % NIBBLES
        for k in range(whole):
            unpack_codes(advance(out, k * NIBBLES), advance(codes, k * size), bits, distance, high_first)
        if rest:
            last = advance(out, whole * NIBBLES)
            for i in range((rest + run - 1) // run * run * bits // 8):
                last[i] = codes[whole * size + i]
            unpack_codes(last, last, bits, distance, high_first)

    return unpack


@native
def decoder(scheme: Scheme, shifted: bool) -> Function:
    """The function that decodes `count` values of a row, from a multiple of `NIBBLES` on, to `out`."""
    code, scale, packed, bits = scheme.code.type, in_memory(scheme.scale).type, scheme.packed, scheme.bits
    spread_scales, spread_offsets, unpack = (
        spreader(scheme.from_scale),
        spreader(Program((float32,))),
        unpacker(scheme),
    )
    value = scalar_function(formula(scheme.decoded(shifted), (scheme.code, float32, float32), float32))

    def decode(description: int, row: int, first: int, count: int, out: int, spare: int) -> None:
        rows, scales = pointer(description, np.int64), pointer(spare, np.float32)
        offsets, group = advance(scales, PIECE + FILLED), row * rows[SCALE_PITCH]
        unpacked = pointer(address_of(advance(offsets, PIECE + FILLED)), code)
        for piece in range((count + PIECE - 1) // PIECE):
            start, size = first + piece * PIECE, min(PIECE, count - piece * PIECE)
            codes = pointer(rows[CODES] + row * rows[PITCH] + start * bits // 8, code)
            fetch(address_of(codes) + 4 * PIECE, size * bits // 8)
            spread_scales(advance(pointer(rows[SCALES], scale), group), rows[BLOCK], start, size, scales)
            if shifted:
                spread_offsets(
                    advance(pointer(rows[OFFSETS], np.float32), group), rows[BLOCK], start, size, offsets
                )
            if packed:
                unpack(codes, size, unpacked)
                codes = unpacked
            target = advance(pointer(out, np.float32), piece * PIECE)
            for i in range(size):
                target[i] = value(codes[i], scales[i], offsets[i])

    return decode
