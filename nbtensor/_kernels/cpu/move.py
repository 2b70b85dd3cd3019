"""Copying a strided block of memory. The code depends only on the item size, so dtypes share it."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.dtypes import SIGNED
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import bit_width, pointer, prefetch, stream_line
from nbtensor._runtime.jit import Function, jitable
from nbtensor._runtime.lanes import load_lanes, picked_lanes, splat, store_lanes, transposed_lanes
from nbtensor._runtime.native import direct

LINE = 64  # bytes in a cache line
SQUARE = 16  # the longest side of a square that is transposed in registers
CHANNELS = 4  # up to this many channels are interleaved and deinterleaved by shuffles
SHORT_RUN = 16  # a loop over fewer elements than this costs more to start than to run


@jitable
def prefetch_bytes(start: int, size: int) -> None:
    """Prefetch `size` bytes. They need not be valid memory."""
    for line in range(start >> 6, (start + size + LINE - 1) >> 6):
        prefetch(line << 6)


@jitable
def stream_bytes(target: int, source: int, size: int) -> None:
    """Copy `size` bytes, with non-temporal stores for the whole cache lines among them."""
    head = min(size, -target & (LINE - 1))
    end = head + (size - head & -LINE)
    if head:
        copy_run(target, source, head, np.uint8, LINE, 1)
    for i in range(head, end, LINE):
        stream_line(target + i, source + i)
    if end < size:
        copy_run(target + end, source + end, size - end, np.uint8, LINE, 1)


@direct
def streamer() -> Function:
    """Return the function that applies `stream_bytes` to each of `rows` rows of `size` bytes."""

    def stream_rows(to: int, to_row: int, at: int, at_row: int, rows: int, size: int) -> None:
        for r in range(rows):
            stream_bytes(to + r * to_row, at + r * at_row, size)

    return stream_rows


@jitable
def _transpose(
    to: int, to_row: int, at: int, at_column: int, rows: int, columns: int, item: Any, side: int
) -> None:
    """Transpose by squares in registers, which overlap at the edges. The target is written row by row."""
    size = bit_width(item(0)) // 8
    for top in range(0, rows, side):
        r = min(top, rows - side)
        for left in range(0, columns, side):
            c = min(left, columns - side)
            source, target = at + c * at_column + r * size, to + r * to_row + c * size
            square = transposed_lanes(
                [load_lanes(pointer(source + k * at_column, item), 0, side, side) for k in range(side)]
            )
            for k in unrolled_range(side):
                if side * size >= LINE // 2:  # the hardware cannot prefetch this many streams
                    prefetch(target + k * to_row + 2 * LINE)
                    prefetch(source + k * at_column + LINE)
                store_lanes(pointer(target + k * to_row, item), 0, side, square[k])


@jitable
def copy_run(to: int, at: int, count: int, item: Any, width: int, step: int) -> None:
    """Fill `count` adjacent elements from adjacent ones, or from a single one if `step` is 0."""
    target, source = pointer(to, item), pointer(at, item)
    if count < width:
        store_lanes(
            target, 0, count, load_lanes(source, 0, count, width) if step else splat(source[0], width)
        )
        return
    for start in range(0, count, width):
        i = min(start, count - width)
        store_lanes(
            target, i, width, load_lanes(source, i, width, width) if step else splat(source[0], width)
        )


@jitable
def _every_nth(to: int, at: int, count: int, item: Any, width: int, n: int) -> None:
    """Copy every `n`-th element. The last is copied alone, since the memory after it may be unmapped."""
    target, source = pointer(to, item), pointer(at, item)
    for start in range(0, count - 1, width):
        i = min(start, count - 1 - width)
        runs = [load_lanes(source, n * i + k * width, width, width) for k in range(n)]
        store_lanes(target, i, width, picked_lanes(runs, [n * k for k in range(width)]))
    target[count - 1] = source[n * (count - 1)]


@jitable
def _interleave(to: int, at: int, plane_stride: int, count: int, item: Any, width: int, n: int) -> None:
    """Interleave `n` planes into adjacent groups of `n`, like the channels of pixels."""
    for start in range(0, count, width):
        i = min(start, count - width)
        planes = [load_lanes(pointer(at + k * plane_stride, item), i, width, width) for k in range(n)]
        for part in unrolled_range(n):
            numbers = [k % n * width + k // n for k in range(part * width, part * width + width)]
            store_lanes(pointer(to, item), n * i + part * width, width, picked_lanes(planes, numbers))


@direct
def mover(size: int) -> Function:
    """Return the function that copies `rows` x `columns` items of `size` bytes. Strides are in bytes."""
    item, words = SIGNED[min(size, 8)].type, max(1, size // 8)
    width = tuning.register_bytes() * words // size
    side = min(SQUARE, width) if words == 1 else 0
    small_side = 4 if side > 4 else 0
    max_channels = CHANNELS if words == 1 else 0
    short_run = 4 if tuning.masks_are_free() else max(4, width // words)

    def move(
        to: int, to_row: int, to_column: int, at: int, at_row: int, at_column: int, rows: int, columns: int
    ) -> None:
        """Copy in the first way that suits the strides: by shuffles, a transpose, vectors or single items."""
        if abs(to_row) == size and to_column != size and rows > 1:
            rows, columns = columns, rows
            to_row, to_column, at_row, at_column = to_column, to_row, at_column, at_row
        if to_column == size:
            for n in unrolled_range(2, max_channels + 1):
                if (columns == n) & (to_row == n * size) & (at_row == size) & (rows >= width):
                    return _interleave(to, at, at_column, rows, item, width, n)
            if at_row == size and abs(at_column) > max_channels * size:
                if side and min(rows, columns) >= side:
                    return _transpose(to, to_row, at, at_column, rows, columns, item, side)
                if small_side and min(rows, columns) >= small_side:
                    return _transpose(to, to_row, at, at_column, rows, columns, item, small_side)
            if columns >= short_run and at_column == size:
                for r in range(rows):
                    copy_run(to + r * to_row, at + r * at_row, columns * words, item, width, 1)
                return None
            if words == 1 and columns >= short_run and at_column == 0:
                for r in range(rows):
                    copy_run(to + r * to_row, at + r * at_row, columns, item, width, 0)
                return None
            for n in unrolled_range(2, max_channels + 1):
                if (at_column == n * size) & (columns > width):
                    for r in range(rows):
                        _every_nth(to + r * to_row, at + r * at_row, columns, item, width, n)
                    return None
        if columns < min(rows, SHORT_RUN):
            rows, columns = columns, rows
            to_row, to_column, at_row, at_column = to_column, to_row, at_column, at_row
        # A band of a transpose uses whole cache lines on both sides.
        band = SQUARE if words > 1 and abs(at_row) < abs(at_column) else max(columns, 1)
        for left in range(0, columns, band):
            count = min(band, columns - left)
            for r in range(rows):
                here, there = at + r * at_row + left * at_column, to + r * to_row + left * to_column
                for _ in range(count >> 2):
                    for _ in unrolled_range(4):
                        _copy_item(there, here, item, words)
                        here, there = here + at_column, there + to_column
                for _ in range(count & 3):
                    _copy_item(there, here, item, words)
                    here, there = here + at_column, there + to_column
        return None

    return move


@jitable
def _copy_item(to: int, at: int, item: Any, words: int) -> None:
    for k in unrolled_range(words):
        pointer(to, item)[k] = pointer(at, item)[k]
