"""Packing, unpacking and decoding quantized rows within a kernel.

Groups may be too short for a vector loop, so their scales are first expanded to one for each value. One flat
loop then serves every group size.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import Array, float32, int64
from nbtensor._kernels.cpu.move import prefetch_bytes
from nbtensor._kernels.scalar.program import Program, formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import LINE_FLOATS, NIBBLES, fill_line, pack_codes, unpack_codes
from nbtensor._runtime.intrinsics import address_of, advance, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import Scratch, address
from nbtensor._runtime.native import native

RUN = NIBBLES  # codes that the vector kernels unpack at once
QUADS = RUN // 4  # a quad is four adjacent bytes, whose products are summed into one int32 lane
PIECE = 512  # values that are decoded at a time, so that their buffers stay in L1

# The fields of the int64 array that describes `CodedRows` to a kernel. The first three are addresses.
CODES, SCALES, OFFSETS, ROWS, LENGTH, BLOCK, PITCH, SCALE_PITCH, FIELDS = range(9)


def descriptor_of(rows: CodedRows) -> Array:
    """Describe `rows` to a kernel. The descriptor holds addresses, and does not keep the arrays alive."""
    addresses = [0 if part is None else address(part) for part in (rows.codes, rows.scale, rows.offset)]
    return np.array(
        [*addresses, len(rows.codes), rows.length, rows.block, rows.codes.shape[1], rows.scale_pitch], int64
    )


def workspace() -> Scratch:
    """Return the scratch that `decoder` needs, for expanded scales, expanded offsets and unpacked codes."""
    return Scratch(float32, 3 * (PIECE + LINE_FLOATS))


@functools.cache
def scale_expander(program: Program) -> Function:
    convert = scalar_function(program)

    @jitable
    def expand(groups: Pointer, block: int, start: int, count: int, out: Pointer) -> None:
        """Store `program` of each value's group entry, for `count` values from `start`.

        It may write past the last value.
        """
        group = start // block
        done, stop = 0, (group + 1) * block - start
        while done < count:
            value, end = convert(groups[group]), min(stop, count)
            while done < end:
                fill_line(advance(out, done), value)
                done += LINE_FLOATS
            group, done, stop = group + 1, stop, stop + block

    return expand


@functools.cache
def packer(scheme: Scheme) -> Function:
    bits = scheme.bits
    distance = scheme.pair_distance
    high_first = int(scheme.high_first)
    size = scheme.bytes_for(NIBBLES)
    run = scheme.run
    padding = scheme.padding

    @jitable
    def pack(unpacked: Pointer, count: int, out: Pointer) -> None:
        """Pack `count` codes that have a byte each in `unpacked`, which it overwrites and may write past."""
        whole, rest = count // NIBBLES, count % NIBBLES
        for k in range(whole):
            pack_codes(advance(out, k * size), advance(unpacked, k * NIBBLES), bits, distance, high_first)
        if rest:
            last = advance(unpacked, whole * NIBBLES)
            for i in range(rest, NIBBLES):
                last[i] = padding
            pack_codes(last, last, bits, distance, high_first)
            for i in range((rest + run - 1) // run * run * bits // 8):
                out[whole * size + i] = last[i]

    return pack


@functools.cache
def unpacker(scheme: Scheme) -> Function:
    bits = scheme.bits
    distance = scheme.pair_distance
    high_first = int(scheme.high_first)
    size, run = scheme.bytes_for(NIBBLES), scheme.run

    @jitable
    def unpack(codes: Pointer, count: int, out: Pointer) -> None:
        """Unpack `count` codes to a byte each. It may write past them, but reads only their own runs."""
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
    """Return the function that decodes `count` values of a row. `first` is a multiple of `NIBBLES`."""
    code, scale, packed, bits = scheme.code.type, in_memory(scheme.scale).type, scheme.packed, scheme.bits
    expand_scales = scale_expander(scheme.from_scale)
    expand_offsets = scale_expander(Program((float32,)))
    unpack = unpacker(scheme)
    value = scalar_function(formula(scheme.decoded(shifted), (scheme.code, float32, float32), float32))

    def decode(description: int, row: int, first: int, count: int, out: int, scratch: int) -> None:
        rows, scales = pointer(description, np.int64), pointer(scratch, np.float32)
        offsets, group = advance(scales, PIECE + LINE_FLOATS), row * rows[SCALE_PITCH]
        unpacked = pointer(address_of(advance(offsets, PIECE + LINE_FLOATS)), code)
        for piece in range((count + PIECE - 1) // PIECE):
            start, size = first + piece * PIECE, min(PIECE, count - piece * PIECE)
            codes = pointer(rows[CODES] + row * rows[PITCH] + start * bits // 8, code)
            prefetch_bytes(address_of(codes) + 4 * PIECE, size * bits // 8)
            expand_scales(advance(pointer(rows[SCALES], scale), group), rows[BLOCK], start, size, scales)
            if shifted:
                expand_offsets(
                    advance(pointer(rows[OFFSETS], np.float32), group), rows[BLOCK], start, size, offsets
                )
            if packed:
                unpack(codes, size, unpacked)
                codes = unpacked
            target = advance(pointer(out, np.float32), piece * PIECE)
            for i in range(size):
                target[i] = value(codes[i], scales[i], offsets[i])

    return decode
