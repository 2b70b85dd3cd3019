"""Walking arrays of any rank and strides as a grid of 2-D tiles.

Inner loops see only rows of adjacent elements. An operand that lies otherwise (strided, transposed,
broadcast along the row) is first staged: copied into a buffer that stays in cache. The layout is
data, a table of integers, so no shape, rank or stride ever needs code of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu.move import mover
from nbtensor._kernels.layout import Axis
from nbtensor._runtime.intrinsics import address_of, advance, call, like
from nbtensor._runtime.jit import Pointer, jitable
from nbtensor._runtime.kernel import Scratch, data_of

# The table starts with these fields. Then come the grid's extents, and a record for each operand.
OPERANDS, RANK, ROW_AXIS, COLUMN_AXIS, ROWS, COLUMNS, TILE_ROWS, TILE_COLUMNS, HEADER = range(9)

# An operand's record. After these fields come its strides from tile to tile, in bytes.
ITEMSIZE, ROW_STRIDE, COLUMN_STRIDE, ACCESS, BUFFER, MOVER, RECORD = range(7)

# How the inner loop reaches an operand: where it lies, as a staged tile, or as one staged row.
DIRECT, STAGED, STAGED_ROW = range(3)

# A thread's scratch starts with a slot for each operand. Inner loops read the first three fields.
AT, PITCH, COLUMN_STEP, ORIGIN, STAGED_FROM, STAGED_SHAPE, SLOT = range(7)


class Tiling(NamedTuple):
    """Which two of the `axes`, outermost first, a tile spans, and how far."""

    axes: list[Axis]
    row_axis: int
    column_axis: int
    rows: int
    columns: int

    def steps(self) -> list[int]:
        """How far a tile reaches along each axis."""
        spans = {self.row_axis: self.rows, self.column_axis: self.columns}
        return [spans.get(k, 1) for k in range(len(self.axes))]

    def grid(self) -> list[int]:
        return [-(-axis.size // step) for axis, step in zip(self.axes, self.steps(), strict=True)]


def padded(axes: list[Axis], operands: int) -> list[Axis]:
    """`axes`, with enough of size 1 in front that a tile has two to span."""
    return [Axis(1, (0,) * operands)] * (2 - len(axes)) + axes


def even_span(size: int, limit: int) -> int:
    """A span of at most `limit` that cuts `size` into nearly equal parts, of whole vectors if it can."""
    if size <= limit:
        return size
    span = math.ceil(size / math.ceil(size / max(1, limit)))
    return max(1, min(limit, (span + 63) & -64))


def build_table(
    tiling: Tiling, itemsizes: Sequence[int], access: Sequence[int], buffer_bytes: int = 0
) -> tuple[Array, Scratch]:
    """The table for `tiling`, and the scratch that a thread needs to walk it.

    With `buffer_bytes`, the last operand gets a buffer of that size, whatever its access.
    """
    axes, steps = tiling.axes, tiling.steps()
    row, column = axes[tiling.row_axis], axes[tiling.column_axis]
    table = [len(itemsizes), len(axes), tiling.row_axis, tiling.column_axis, row.size, column.size]
    table += [tiling.rows, tiling.columns, *tiling.grid()]
    used = _whole_lines(8 * SLOT * len(itemsizes))
    for k, itemsize in enumerate(itemsizes):
        table += [itemsize, row.strides[k], column.strides[k], access[k], used, mover(itemsize)]
        table += [axis.strides[k] * step for axis, step in zip(axes, steps, strict=True)]
        staged_rows = {DIRECT: 0, STAGED: tiling.rows, STAGED_ROW: 1}[access[k]]
        used += _whole_lines(staged_rows * tiling.columns * itemsize)
    return np.array(table, int64), Scratch(int64, (used + buffer_bytes) // 8)


def _whole_lines(size: int) -> int:
    return (size + 63) & -64


@jitable
def record_of(table: Pointer, operand: int) -> Pointer:
    return advance(table, HEADER + table[RANK] + operand * (RECORD + table[RANK]))


@jitable
def begin(table: Pointer, frame: Pointer) -> None:
    """Note that this thread's buffers hold nothing yet."""
    for k in range(table[OPERANDS]):
        frame[SLOT * k + STAGED_SHAPE] = 0


@jitable
def locate(table: Pointer, arrays: Pointer, tile: int, frame: Pointer) -> tuple[int, int]:
    """Set each operand's ORIGIN to the corner of `tile`, and return the tile's rows and columns.

    `arrays` holds the id of each operand, or 0 for one that only counts positions.
    """
    rows, columns = table[TILE_ROWS], table[TILE_COLUMNS]
    for k in range(table[OPERANDS]):
        frame[SLOT * k + ORIGIN] = data_of(arrays[k]) if arrays[k] else 0
    for axis in range(table[RANK] - 1, -1, -1):
        extent, position = table[HEADER + axis], tile
        if tile < extent:
            tile = 0
        else:
            tile = like(tile, np.uint64(tile) // np.uint64(extent))
            position -= tile * extent
        for k in range(table[OPERANDS]):
            frame[SLOT * k + ORIGIN] += position * record_of(table, k)[RECORD + axis]
        if axis == table[ROW_AXIS]:
            rows = min(rows, table[ROWS] - position * rows)
        elif axis == table[COLUMN_AXIS]:
            columns = min(columns, table[COLUMNS] - position * columns)
    return rows, columns


@jitable
def stage(table: Pointer, frame: Pointer, inputs: int, rows: int, columns: int) -> None:
    """Set each operand's AT and PITCH, and fill the buffers of the first `inputs` where needed."""
    for k in range(table[OPERANDS]):
        record, slot = record_of(table, k), advance(frame, SLOT * k)
        if record[ACCESS] == DIRECT:
            slot[AT], slot[PITCH] = slot[ORIGIN], record[ROW_STRIDE]
            continue
        size, origin, shape = record[ITEMSIZE], slot[ORIGIN], rows << 32 | columns
        slot[AT] = address_of(frame) + record[BUFFER]
        slot[PITCH] = columns * size if record[ACCESS] == STAGED else 0
        # A broadcast operand is often the same from one tile to the next.
        if k < inputs and (slot[STAGED_SHAPE] != shape or slot[STAGED_FROM] != origin):
            slot[STAGED_FROM], slot[STAGED_SHAPE] = origin, shape
            count = rows if record[ACCESS] == STAGED else 1
            row_stride, column_stride = record[ROW_STRIDE], record[COLUMN_STRIDE]
            call(
                record[MOVER], slot[AT], slot[PITCH], size, origin, row_stride, column_stride, count, columns
            )
