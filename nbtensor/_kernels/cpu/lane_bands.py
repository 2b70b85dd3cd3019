"""Bands of an image with a group of channels in each lane, so that a pixel is one vector.

The tables here count in vectors. A band is padded, and has a plane for each channel of a group.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.layout import Window
from nbtensor._kernels.phases import Phase, phases_of
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.lanes import load_lanes, spread, store_lanes, transposed_lanes
from nbtensor._runtime.native import direct

TILE = 7  # results that are summed together. With their weight, that is eight loads for each tap.
LEAD = 256  # bytes between asking memory for a line of a channel and transposing it

# A record has these words, and then these for each of the two axes. A band of results is `BAND` long. It
# reads `EXTENT` pixels, from `ORIGIN` for the first band, and `STEP` further on for each later one.
GROUPS, INPUTS, OUTPUTS, WEIGHTS, OUTPUT_PITCH, BANDS, GATHER, SCATTER, DOWN = range(9)
LENGTH, RESULTS, BAND, EXTENT, ORIGIN, STEP, STRIDE, FIELDS = range(8)
ACROSS = DOWN + FIELDS


class LaneBands(NamedTuple):
    record: Array
    ramp: Array  # 0, 1, 2 and so on
    places: Array  # in a plane, of each pixel in a run of the image
    terms: Array  # an offset in the band, and one among a group's weights
    tiles: Array  # `TILE` offsets in the band and as many among its results, and a range of the terms
    per_image: int
    staged: int  # vectors in a band
    results: int  # in a band, for each channel


def lanes_for(dtype: DType) -> int:
    return tuning.register_bytes() // dtype.itemsize


class _Axis(NamedTuple):
    """A band is a multiple of `period` results, for each of which the input moves on by `stride`."""

    phases: list[Phase]
    period: int
    stride: int
    origin: int
    reach: int  # of the windows in one period

    @staticmethod
    def of(window: Window, results: int, transposed: bool) -> _Axis:
        phases = phases_of(window, results) if transposed else [Phase(slice(0, None), slice(None), window)]
        met = [phase.window for phase in phases if phase.window.size] or [Window(1, 1, 1, 0)]
        origin, end = min(own.start for own in met), max(own.start + own.span for own in met)
        return _Axis(phases, len(phases), 1 if transposed else window.stride, origin, end - origin)

    def extent(self, periods: int) -> int:
        return (periods - 1) * self.stride + self.reach

    def periods(self, results: int, most: int, room: int) -> int:
        """In each of the fewest equal bands that have at most `most` results, and read at most `room`."""
        total = -(-results // self.period)
        fitting = max(1, min(most // self.period, (room - self.reach) // self.stride + 1))
        return -(-total // -(-total // fitting))


@tuning.planner
def lane_bands(
    image: Shape,
    weight: Shape,
    windows: tuple[Window, Window],
    results: Shape,
    transposed: bool,
    dtype: DType,
) -> LaneBands | None:
    """For these heights and widths, or None if even one window is too large for the cache."""
    groups, outputs, inputs, *kernel = weight
    taps, (most, room) = kernel[0] * kernel[1], tuning.band
    output_pitch, input_pitch = (taps, inputs * taps) if transposed else (inputs * taps, taps)
    inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
    down, across = (_Axis.of(*pair, transposed) for pair in zip(windows, results, strict=True))
    window, room = down.reach * across.reach, room // (inputs * tuning.register_bytes())
    if window > max(room, 4 * taps):
        return None
    room = max(room // 4, 2 * window)
    columns = across.periods(results[1], most, room // down.reach)
    pitch, width = across.extent(columns), columns * across.period
    rows = down.periods(results[0], most // width, max(room // pitch, 2 * down.reach))
    plane, height = down.extent(rows) * pitch, rows * down.period

    terms: list[tuple[int, int]] = []
    tiles = []
    for (top, y), (left, x) in itertools.product(enumerate(down.phases), enumerate(across.phases)):
        first = len(terms)
        terms += [
            (channel * plane + i * pitch + j, channel * input_pitch + row * kernel[1] + column)
            for channel in range(inputs)
            for i, row in _taps(y, kernel[0], down.origin)
            for j, column in _taps(x, kernel[1], across.origin)
        ]
        pixels = np.arange(-(-rows * columns // TILE) * TILE).clip(0, rows * columns - 1).reshape(-1, TILE)
        r, c = divmod(pixels, columns)
        sources = r * down.stride * pitch + c * across.stride
        targets = (r * down.period + top) * width + c * across.period + left
        tiles.append(np.hstack([sources, targets, np.tile([first, len(terms)], (len(pixels), 1))]))

    per_image = -(-results[0] // height) * -(-results[1] // width)
    record = [groups, inputs, outputs, inputs * outputs * taps, output_pitch, per_image]
    record += gatherer(dtype), scatterer(dtype)
    for axis, length, count, periods in zip((down, across), image, results, (rows, columns), strict=True):
        record += length, count, periods * axis.period, axis.extent(periods), axis.origin
        record += periods * axis.stride, axis.stride
    ramp, run = np.arange(max(plane, height * width, record[WEIGHTS])), max(1, min(image[1], pitch))
    tables = record, ramp, ramp // run * pitch + ramp % run, terms, np.vstack(tiles)
    return LaneBands(*(np.array(x, int64) for x in tables), per_image, inputs * plane, height * width)  # type: ignore[call-arg]


def _taps(phase: Phase, size: int, origin: int) -> list[tuple[int, int]]:
    """Where in the band each starts, and its number."""
    window = phase.window
    starts = (window.start - origin + k * window.dilation for k in range(window.size))
    return list(zip(starts, range(size)[phase.taps], strict=False))


@jitable
def band_at(record: Pointer, number: int) -> tuple[int, int]:
    """Its row and column among the bands."""
    side_by_side = (record[ACROSS + RESULTS] + record[ACROSS + BAND] - 1) // record[ACROSS + BAND]
    return number // side_by_side, number % side_by_side


@direct
def gatherer(dtype: DType) -> Function:
    """Element `i` of `count`, from each of `used` runs that are `pitch` apart, goes to vector `places[i]`.

    The other lanes repeat the last run.
    """
    item, lanes = dtype.type, lanes_for(dtype)

    @jitable
    def square(to: Pointer, places: Pointer, starts: Sequence[Pointer], i: int, count: int) -> None:
        for k in unrolled_range(lanes):
            prefetch(address_of(advance(starts[k], i)) + LEAD)
        pixels = transposed_lanes([load_lanes(starts[k], i, count, lanes) for k in range(lanes)])
        for k in unrolled_range(lanes):
            if k < count:
                store_lanes(to, places[i + k] * lanes, lanes, pixels[k])

    def gather(to: int, places: int, source: int, pitch: int, used: int, count: int) -> None:
        starts = [advance(pointer(source, item), min(k, used - 1) * pitch) for k in range(lanes)]
        for i in range(0, count, lanes):
            if count >= lanes:  # the last square overlaps the one before, since masks are slow
                square(pointer(to, item), pointer(places, np.int64), starts, min(i, count - lanes), lanes)
            else:
                square(pointer(to, item), pointer(places, np.int64), starts, 0, count)

    return gather


@direct
def scatterer(dtype: DType) -> Function:
    """The reverse of `gatherer`, from adjacent vectors. It reads at least one square."""
    item, lanes = dtype.type, lanes_for(dtype)

    @jitable
    def square(to: Pointer, pitch: int, source: Pointer, used: int, i: int, count: int) -> None:
        runs = transposed_lanes([load_lanes(source, (i + k) * lanes, lanes, lanes) for k in range(lanes)])
        for k in unrolled_range(lanes):
            if k < used:
                prefetch(address_of(advance(to, k * pitch + i)) + LEAD)
                store_lanes(to, k * pitch + i, count, runs[k])

    def scatter(to: int, pitch: int, source: int, used: int, count: int) -> None:
        for i in range(0, count, lanes):
            if count >= lanes:
                square(pointer(to, item), pitch, pointer(source, item), used, min(i, count - lanes), lanes)
            else:
                square(pointer(to, item), pitch, pointer(source, item), used, 0, count)

    return scatter


@direct
def stager(dtype: DType) -> Function:
    """The function that copies a band of `used` groups. Unless it `pads`, the last padding must fit."""
    item, lanes, size = dtype.type, lanes_for(dtype), dtype.itemsize

    @jitable
    def within(axis: Pointer, number: int) -> tuple[int, int, int]:
        """Where a band starts in the image, and the range of its lines that are there."""
        start = axis[ORIGIN] + number * axis[STEP]
        first = min(axis[EXTENT], max(0, -start))
        return start, first, max(first, min(axis[EXTENT], axis[LENGTH] - start))

    @jitable
    def clear(plane: Pointer, first: int, stop: int) -> None:
        for i in range(first, stop):
            store_lanes(plane, i * lanes, lanes, spread(item(0), lanes))

    def stage(words: int, places: int, staged: int, image: int, used: int, number: int, pads: int) -> None:
        record = pointer(words, np.int64)
        down, across, (row, column) = advance(record, DOWN), advance(record, ACROSS), band_at(record, number)
        (y, top, bottom), (x, left, right) = within(down, row), within(across, column)
        pitch, width, area = across[EXTENT], across[LENGTH], down[LENGTH] * across[LENGTH]
        together = max(1, (bottom - top) * (right - left == width))  # rows that are one run of the image
        for channel in range(record[INPUTS]):
            plane = advance(pointer(staged, item), channel * down[EXTENT] * pitch * lanes)
            if pads:
                clear(plane, 0, top * pitch)
                for r in range(top, bottom):
                    clear(plane, r * pitch, r * pitch + left)
                    clear(plane, r * pitch + right, r * pitch + pitch)
                clear(plane, bottom * pitch, down[EXTENT] * pitch)
            for r in range(top, bottom, together):
                call(
                    record[GATHER], address_of(advance(plane, (r * pitch + left) * lanes)), places,
                    image + (channel * area + (y + r) * width + x + left) * size, record[INPUTS] * area,
                    used, together * (right - left),
                )  # fmt: skip

    return stage
