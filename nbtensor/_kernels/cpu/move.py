"""Copying a strided block of memory. This depends on the item size alone, so all dtypes share it."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import SIGNED
from nbtensor._runtime.intrinsics import advance, pointer, prefetch, stream_line, transpose_block
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.native import native

LINE = 64  # bytes in a cache line
SQUARE = 16  # a transpose finishes one of this side at a time, so that it uses whole cache lines
SHORT_RUN = 16  # a loop over fewer elements than this costs more to start than to run


@jitable
def fetch(start: int, size: int) -> None:
    """Start loading `size` bytes into cache. They need not be valid memory."""
    for line in range(start >> 6, (start + size + LINE - 1) >> 6):
        prefetch(line << 6)


@jitable
def stream(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, writing the whole cache lines among them straight to memory."""
    head = min(size, -target & (LINE - 1))
    lines = (size - head) >> 6
    for i in range(head):
        pointer(target, np.uint8)[i] = pointer(source, np.uint8)[i]
    for line in range(lines):
        stream_line(target + head + line * LINE, source + head + line * LINE)
    for i in range(head + lines * LINE, size):
        pointer(target, np.uint8)[i] = pointer(source, np.uint8)[i]


def _move_pairs(
    to: int, to_row: int, to_column: int, at: int, at_row: int, at_column: int, rows: int, columns: int
) -> None:
    """For items of two words. A band of `SQUARE` columns keeps the cache lines of a transpose."""
    band = SQUARE if abs(at_row) < abs(at_column) or abs(to_row) < abs(to_column) else columns
    for start in range((columns + band - 1) // max(band, 1)):
        for r in range(rows):
            for c in range(start * band, min(columns, start * band + band)):
                source = pointer(at + r * at_row + c * at_column, np.int64)
                target = pointer(to + r * to_row + c * to_column, np.int64)
                target[0], target[1] = source[0], source[1]


@native
def mover(size: int) -> Function:
    """A copy of `rows` x `columns` items of `size` bytes. Strides are in bytes."""
    if size not in SIGNED:
        return _move_pairs
    item = SIGNED[size].type

    def move(
        to: int, to_row: int, to_column: int, at: int, at_row: int, at_column: int, rows: int, columns: int
    ) -> None:
        is_even = (to_row | at_column) % size == 0  # complex numbers need only be aligned as their parts are
        if to_column == size and at_row == size and at_column != 0 and is_even and min(rows, columns) >= 4:
            to_pitch, at_pitch = to_row // size, at_column // size
            # The side with the longer pitch is read or written in order, since its lines evict each other.
            by_rows = abs(to_pitch) > abs(at_pitch)
            outer, inner = (rows, columns) if by_rows else (columns, rows)
            for band in range((outer + SQUARE - 1) // SQUARE):
                for square in range((inner + SQUARE - 1) // SQUARE):
                    for block in range(SQUARE * SQUARE // 16):  # at an edge, they overlap
                        i = min(band * SQUARE + block // (SQUARE // 4) * 4, outer - 4)
                        j = min(square * SQUARE + block % (SQUARE // 4) * 4, inner - 4)
                        r, c = (i, j) if by_rows else (j, i)
                        source = advance(pointer(at, item), c * at_pitch + r)
                        transpose_block(
                            advance(pointer(to, item), r * to_pitch + c), to_pitch, source, at_pitch
                        )
            return
        if columns < min(rows, SHORT_RUN):
            rows, columns = columns, rows
            to_row, to_column, at_row, at_column = to_column, to_row, at_column, at_row
        for r in range(rows):
            target, source = pointer(to + r * to_row, item), pointer(at + r * at_row, item)
            if to_column == size and at_column == size:
                for c in range(columns):
                    target[c] = source[c]
            elif to_column == size and at_column == 2 * size:
                for c in range(columns):
                    target[c] = source[2 * c]
            elif to_column == size and at_column == 0:
                value = source[0]
                for c in range(columns):
                    target[c] = value
            else:
                for c in range(columns):
                    value = pointer(at + r * at_row + c * at_column, item)[0]
                    pointer(to + r * to_row + c * to_column, item)[0] = value

    return move
