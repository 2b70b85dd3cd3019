"""Decoding quantized rows inside a kernel, four adjacent values at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbtensor._base.dtypes import float32
from nbtensor._kernels.cuda.offsets import divisor, quotient
from nbtensor._kernels.scalar.program import formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.byte_intrinsics import top_place
from nbtensor._runtime.cuda.intrinsics import load, registers
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, Pointer, jitable

place_of_top = jitable(top_place)


def fits(rows: CodedRows) -> bool:
    """Whether `four_values` can decode `rows`: each four values must share a scale, and be aligned."""
    return rows.length % 4 == rows.block % 4 == rows.codes.address % 4 == 0


def words_of(rows: CodedRows) -> tuple[Any, ...]:
    """The arguments that describe `rows` to a kernel. They come last, and it passes them on as one tuple."""
    offset = 0 if rows.offset is None else rows.offset
    return rows.codes, rows.scale, offset, rows.codes.shape[1], rows.scale_pitch, *divisor(rows.block)


@functools.cache
def four_values(scheme: Scheme, shifted: bool) -> Function:
    """The function `decode(rows, row, column, out)`, which writes four float32 values from `column` on."""
    code, scale = scheme.code.type, in_memory(scheme.scale).type
    factor_of = scalar_function(scheme.from_scale)
    value = scalar_function(formula(scheme.decoded(shifted), (scheme.code, float32, float32), float32))
    packed, distance, high_first = scheme.packed, scheme.pair_distance, int(scheme.high_first)
    bits, run, run_bytes, top_bytes = scheme.bits, scheme.run, scheme.bytes_for(1), scheme.top_bytes
    size, run_shift, top_mask = 2 if run == 2 else 4, run.bit_length() - 1, (1 << bits % 4) - 1

    @jitable
    def decode(rows: tuple[int, ...], row: int, column: int, out: Pointer) -> None:
        codes, scales, offsets, pitch, scale_pitch, reciprocal, shift = rows
        own, group = registers(code, size), row * scale_pitch + quotient(column, reciprocal, shift)
        start = codes + row * pitch + (column >> run_shift) * run_bytes
        load(own, 0, start + top_bytes + (column & distance - 1), size)
        byte, bit = place_of_top(column & run - 1, bits)
        tops = np.int64(pointer(start, np.uint32)[byte >> 2]) >> 8 * (byte & 3) + bit if top_bytes else 0
        factor = factor_of(pointer(scales, scale)[group])
        offset = pointer(offsets, np.float32)[group] if shifted else factor
        for k in range(4):
            upper = (column + k & distance != 0) != high_first
            held, (byte, bit) = own[k * size // 4], place_of_top(k, bits)  # relative to the first code's
            top = tops >> 8 * byte + bit & top_mask
            out[k] = value(code(held >> 4 * upper & 15 | top << 4) if packed else held, factor, offset)

    return decode
