"""Bands of an image, copied to the cache so that windows slide over them in vectors, with no im2col.

A band is the part of an image that one rectangle of results reads. Each channel is padded and split into
planes, one for each phase of the stride. Adjacent results then read adjacent elements, and a tap of the
window is only an offset.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import SIGNED, Array, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.move import LINE, mover
from nbtensor._kernels.layout import SlidingWindow, SlidingWindows, even_part_size, round_up
from nbtensor._runtime.intrinsics import advance, call, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.native import native

# A record has the first line's fields, then the second line's for each of the two axes, and then the origin
# of each phase. On an axis the image has `LENGTH` elements that are `BYTES` apart, and the window moves by
# `STRIDE`. A band has `BAND` of the `RESULTS`, and each of its planes is `EXTENT` long.
CHANNELS, CHANNEL_STRIDE, MOVER, DOWN = range(4)
LENGTH, BYTES, STRIDE, RESULTS, BAND, EXTENT, PHASES, FIELDS = range(8)
ACROSS, ORIGINS = DOWN + FIELDS, DOWN + 2 * FIELDS


class Bands(NamedTuple):
    record: Array
    taps: Array  # the offset in bytes of each (channel, row, column) of the window, and one more
    per_image: int  # bands in an image
    results: int  # results in a band
    run: int  # elements from a band's first result to its last within a plane, in whole cache lines
    staged: int  # elements of scratch


@tuning.planner
def bands_of(shape: Shape, strides: Shape, size: int, windows: SlidingWindows, results: Shape) -> Bands:
    """Plan the bands for images of this (channels, height, width), with elements of `size` bytes."""
    (max_results, budget), channels, lanes = tuning.convolution_band, shape[0], LINE // size
    budget //= (
        channels * size * min(windows[0].size, windows[0].stride) * min(windows[1].size, windows[1].stride)
    )
    width = even_part_size(results[1], min(max_results, max(4 * lanes, budget // windows[0].size)))
    columns = _taps(windows[1], width)
    pitch = width + columns[-1][1]
    height = even_part_size(results[0], min(max_results // pitch, budget // pitch - windows[0].size + 1))
    rows = _taps(windows[0], height)
    plane = (height + rows[-1][1]) * pitch
    record = [channels, strides[0], mover(size)]
    origins = []
    for k, (taps, band) in enumerate(((rows, height), (columns, width))):
        origins.append(sorted({origin for origin, _ in taps}))
        record += shape[1 + k], strides[1 + k], windows[k].stride, results[k], band, band + taps[-1][1]
        record.append(len(origins[k]))
    planes = len(origins[0]) * len(origins[1])
    first = [
        (origins[0].index(top) * len(origins[1]) + origins[1].index(left)) * plane + down * pitch + across
        for top, down in rows
        for left, across in columns
    ]
    offsets = np.append(np.arange(channels)[:, None] * planes * plane + first, 0) * size
    return Bands(
        np.array([*record, *origins[0], *origins[1]], int64),
        offsets,
        -(-results[0] // height) * -(-results[1] // width),
        height * width,
        round_up((height - 1) * pitch + width, lanes),
        channels * planes * plane + lanes,
    )


def _taps(window: SlidingWindow, band: int) -> list[tuple[int, int]]:
    """Return the origin of each tap's plane, and the tap's shift in it. Distant taps get a plane each."""
    apart = window.dilation > band * window.stride
    places = [
        (0, k * window.dilation) if apart else divmod(k * window.dilation, window.stride)
        for k in range(window.size)
    ]
    return [(window.start + phase, shift) for shift, phase in places]


@jitable
def band_at(record: Pointer, number: int) -> tuple[int, int, int, int]:
    """Return a band's first row and column of results, and its numbers of rows and columns."""
    down, across = advance(record, DOWN), advance(record, ACROSS)
    side_by_side = (across[RESULTS] + across[BAND] - 1) // across[BAND]
    top, left = number // side_by_side * down[BAND], number % side_by_side * across[BAND]
    return top, left, min(down[BAND], down[RESULTS] - top), min(across[BAND], across[RESULTS] - left)


@jitable
def _within(axis: Pointer, origin: int) -> tuple[int, int]:
    """Return the first of a plane's rows or columns that lies in the image, and how many do."""
    first = max(0, (axis[STRIDE] - 1 - origin) // axis[STRIDE])
    return first, min(axis[EXTENT], (axis[LENGTH] + axis[STRIDE] - 1 - origin) // axis[STRIDE]) - first


@native
def stager(size: int) -> Function:
    """Return the function that fills `staged` for the band at `top`, `left`. `padding` is a float's bits."""
    item = SIGNED[size].type

    def stage(address: int, image: int, top: int, left: int, staged: int, padding: int) -> None:
        record = pointer(address, np.int64)
        down, across = advance(record, DOWN), advance(record, ACROSS)
        pitch, planes = across[EXTENT] * size, down[PHASES] * across[PHASES]
        plane = down[EXTENT] * pitch
        for i in range((record[CHANNELS] * planes * plane + LINE) // size):
            pointer(staged, item)[i] = padding
        for phase in range(planes):
            y = top * down[STRIDE] + record[ORIGINS + phase // across[PHASES]]
            x = left * across[STRIDE] + record[ORIGINS + down[PHASES] + phase % across[PHASES]]
            (row, rows), (column, columns) = _within(down, y), _within(across, x)
            source = (
                image + (y + row * down[STRIDE]) * down[BYTES] + (x + column * across[STRIDE]) * across[BYTES]
            )
            target = staged + phase * plane + row * pitch + column * size
            for c in range(record[CHANNELS] if rows > 0 and columns > 0 else 0):
                call(
                    record[MOVER], target + c * planes * plane, pitch, size,
                    source + c * record[CHANNEL_STRIDE],
                    down[STRIDE] * down[BYTES], across[STRIDE] * across[BYTES], rows, columns,
                )  # fmt: skip

    return stage
