"""Reading quantized rows in a kernel, four neighbouring values at a time."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbtensor._base.dtypes import float32
from nbtensor._kernels.cuda.walk import divisor, quotient
from nbtensor._kernels.scalar.program import formula, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.cuda.intrinsics import load, registers
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, Pointer, jitable


def fits(rows: CodedRows) -> bool:
    """Whether each four values share a scale, and their codes can be read at once."""
    return rows.length % 4 == rows.block % 4 == rows.codes.address % 4 == 0


def words_of(rows: CodedRows) -> tuple[Any, ...]:
    """The last arguments of a kernel, which passes them on as one tuple."""
    offset = 0 if rows.offset is None else rows.offset
    return rows.codes, rows.scale, offset, rows.codes.shape[1], rows.scale_pitch, *divisor(rows.block)


@functools.cache
def four_values(scheme: Scheme, shifted: bool) -> Function:
    code, scale, factor_of = (
        scheme.code.type,
        in_memory(scheme.scale).type,
        scalar_function(scheme.from_scale),
    )
    value = scalar_function(formula(scheme.decoded(shifted), (scheme.code, float32, float32), float32))
    packed, distance, high_first = scheme.bits == 4, scheme.pair_distance, int(scheme.high_first)
    size = 2 if packed and distance == 1 else 4

    @jitable
    def decode(rows: tuple[int, ...], row: int, column: int, out: Pointer) -> None:
        codes, scales, offsets, pitch, scale_pitch, reciprocal, shift = rows
        own, group = registers(code, size), row * scale_pitch + quotient(column, reciprocal, shift)
        place = column >> 1 & -distance | column & distance - 1 if packed else column
        load(own, 0, codes + row * pitch + place, size)
        factor = factor_of(pointer(scales, scale)[group])
        offset = pointer(offsets, np.float32)[group] if shifted else factor
        for k in range(4):
            upper = (column + k & distance != 0) != high_first
            bits = own[k * size // 4]
            out[k] = value(code(bits >> 4 * upper & 15) if packed else bits, factor, offset)

    return decode
