"""Packing part of a matrix in the order that `register_tile` reads it, and widening half precision meanwhile.

A panel is a few adjacent rows or columns of the matrix, one to a lane. All its lanes for one index of the
inner dimension come before those for the next.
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
PREFETCH_DISTANCE = 8  # in steps along the inner dimension


@functools.cache
def reader(source: DType, dtype: DType) -> Function:
    convert = scalar_function(cast(source, dtype))

    @jitable
    def read(p: Pointer, offset: int, count: int, width: int) -> Scalar:
        """Load `count` elements as a vector of `dtype`, padded with zeros."""
        return select(first_lanes(count, width), convert(load_lanes(p, offset, count, width)), 0)

    return read


@direct
def copier(source: DType, dtype: DType, lanes: int, width: int) -> Function:
    """Return the packer for a matrix with unit stride across lanes.

    A panel has `lanes` of them, in rows of `width`.
    """
    source_type = in_memory(source).type
    panel_type = dtype.type
    read = reader(source, dtype)
    size = source.itemsize

    def copy(to: int, panel_size: int, matrix: int, pitch: int, count: int, depth: int) -> None:
        whole = max(0, count - width + lanes) // lanes  # panels for which a full vector can be read
        for k in range(0, depth, SQUARE):
            lines = [
                advance(pointer(matrix, source_type), min(k + r, depth - 1) * pitch) for r in range(SQUARE)
            ]
            for panel in range((count + lanes - 1) // lanes):
                out, lane = advance(pointer(to, panel_type), panel * panel_size + k * width), panel * lanes
                if panel < whole:
                    if lane * size % LINE < lanes * size:
                        for r in unrolled_range(SQUARE):
                            prefetch(address_of(advance(lines[r], lane + PREFETCH_DISTANCE * pitch)))
                    for r in unrolled_range(SQUARE):
                        store_lanes(out, r * width, width, read(lines[r], lane, width, width))
                else:
                    for r in unrolled_range(SQUARE):
                        store_lanes(out, r * width, width, read(lines[r], lane, count - lane, width))

    return copy


@direct
def transposer(source: DType, dtype: DType, width: int) -> Function:
    """Return the packer for a matrix with unit stride along the inner dimension.

    The last lane is repeated to fill the last panel.
    """
    source_type = in_memory(source).type
    panel_type = dtype.type
    read = reader(source, dtype)
    side = min(SQUARE, tuning.register_bytes() // dtype.itemsize)

    @jitable
    def move_square(out: Pointer, lines: Scalar, k: int, count: int) -> None:
        terms = transposed_lanes([read(lines[r], k, count, side) for r in range(side)])
        for r in unrolled_range(side):
            store_lanes(out, (k + r) * width, side, terms[r])

    def transpose(to: int, panel_size: int, matrix: int, pitch: int, count: int, depth: int) -> None:
        start, whole = pointer(matrix, source_type), depth - depth % side
        for lane in range(0, (count + width - 1) // width * width, side):
            out = advance(pointer(to, panel_type), lane // width * panel_size + lane % width)
            lines = [advance(start, min(lane + r, count - 1) * pitch) for r in range(side)]
            for k in range(0, whole, side):
                for r in unrolled_range(side):
                    prefetch(address_of(advance(lines[r], side * pitch + k)))
                move_square(out, lines, k, side)
            if whole < depth:
                move_square(out, lines, whole, depth - whole)

    return transpose
