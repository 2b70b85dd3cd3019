"""Copying part of a matrix into the order in which `register_tile` reads it, and widening halves on the way.

A panel is a few neighbouring lanes of the matrix, with all of them for one term before those for the next.
"""

from __future__ import annotations

import functools

from nbtensor._base.dtypes import DType
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.scalar.program import cast, in_memory, scalar_function
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, pointer, prefetch, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.lanes import first_lanes, load_lanes, store_lanes, transposed_lanes
from nbtensor._runtime.native import direct

SQUARE = 8  # the side of the largest square that is transposed in registers. A panel's depth is a multiple.
LEAD = 8  # terms between asking memory for a line and copying it


@functools.cache
def reader(source: DType, dtype: DType) -> Function:
    convert = scalar_function(cast(source, dtype))

    @jitable
    def read(p: Pointer, offset: int, count: int, width: int) -> Scalar:
        """A vector of `count` elements as `dtype`, and then zeros."""
        return select(first_lanes(count, width), convert(load_lanes(p, offset, count, width)), 0)

    return read


@direct
def copier(source: DType, dtype: DType, lanes: int, width: int) -> Function:
    """For a matrix whose lanes are adjacent. Each panel holds `lanes` of them in rows of `width`."""
    given, wanted, read, size = in_memory(source).type, dtype.type, reader(source, dtype), source.itemsize

    def copy(to: int, panel_size: int, matrix: int, pitch: int, count: int, depth: int) -> None:
        whole = max(0, count - width + lanes) // lanes  # panels for which a full vector can be read
        for k in range(0, depth, SQUARE):
            lines = [advance(pointer(matrix, given), min(k + r, depth - 1) * pitch) for r in range(SQUARE)]
            for panel in range((count + lanes - 1) // lanes):
                out, lane = advance(pointer(to, wanted), panel * panel_size + k * width), panel * lanes
                if panel < whole:
                    if lane * size % LINE < lanes * size:
                        for r in unrolled_range(SQUARE):
                            prefetch(address_of(advance(lines[r], lane + LEAD * pitch)))
                    for r in unrolled_range(SQUARE):
                        store_lanes(out, r * width, width, read(lines[r], lane, width, width))
                else:
                    for r in unrolled_range(SQUARE):
                        store_lanes(out, r * width, width, read(lines[r], lane, count - lane, width))

    return copy


@direct
def transposer(source: DType, dtype: DType, width: int) -> Function:
    """For a matrix whose terms are adjacent. The last lane is repeated to fill the last panel."""
    given, wanted, read = in_memory(source).type, dtype.type, reader(source, dtype)
    side = min(SQUARE, tuning.register_bytes() // dtype.itemsize)

    @jitable
    def move_square(out: Pointer, lines: Scalar, k: int, count: int) -> None:
        terms = transposed_lanes([read(lines[r], k, count, side) for r in range(side)])
        for r in unrolled_range(side):
            store_lanes(out, (k + r) * width, side, terms[r])

    def transpose(to: int, panel_size: int, matrix: int, pitch: int, count: int, depth: int) -> None:
        start, whole = pointer(matrix, given), depth - depth % side
        for lane in range(0, (count + width - 1) // width * width, side):
            out = advance(pointer(to, wanted), lane // width * panel_size + lane % width)
            lines = [advance(start, min(lane + r, count - 1) * pitch) for r in range(side)]
            for k in range(0, whole, side):
                for r in unrolled_range(side):
                    prefetch(address_of(advance(lines[r], side * pitch + k)))
                move_square(out, lines, k, side)
            if whole < depth:
                move_square(out, lines, whole, depth - whole)

    return transpose
