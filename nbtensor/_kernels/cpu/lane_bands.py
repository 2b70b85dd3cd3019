"""Bands of an image with one group of channels in each lane, so that a pixel is one vector.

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
from nbtensor._kernels.layout import SlidingWindow, SlidingWindows, even_part_size
from nbtensor._kernels.phases import Phase, phases_of
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes, transposed_lanes
from nbtensor._runtime.native import direct

TILE = 7  # results that are accumulated together; with their weight, that is eight loads a tap
PREFETCH_DISTANCE = 256  # bytes ahead in each channel that is being transposed

# A record has the first line's fields, and then the second line's for each of the two axes. A band is `BAND`
# results long. It reads `EXTENT` pixels, from `ORIGIN` for the first band, and `STEP` further on for each
# later one.
GROUPS, INPUTS, OUTPUTS, WEIGHTS, OUTPUT_PITCH, BANDS, GATHER, SCATTER, DOWN = range(9)
LENGTH, RESULTS, BAND, EXTENT, ORIGIN, STEP, STRIDE, FIELDS = range(8)
ACROSS = DOWN + FIELDS


class LaneBands(NamedTuple):
    record: Array
    ramp: Array  # 0, 1, 2 and so on
    places: Array  # for each pixel in a contiguous run of the image, its offset in a plane
    terms: Array  # for each term of a sum, an offset in the band and one in a group's weights
    tiles: Array  # `TILE` offsets in the band and as many among its results, and a range of the terms
    per_image: int  # bands in an image
    staged: int  # vectors in a band
    results: int  # results in a band, for each channel


def lanes_for(dtype: DType) -> int:
    return tuning.register_bytes() // dtype.itemsize


class _BandAxis(NamedTuple):
    """One axis of the bands. A band is whole periods of `period` results, which are `stride` pixels apart."""

    phases: list[Phase]
    period: int
    stride: int
    origin: int
    reach: int  # the input pixels that the windows of one period cover

    @staticmethod
    def of(window: SlidingWindow, results: int, transposed: bool) -> _BandAxis:
        phases = phases_of(window, results) if transposed else [Phase(slice(0, None), slice(None), window)]
        nonempty = [phase.window for phase in phases if phase.window.size] or [SlidingWindow(1, 1, 1, 0)]
        origin = min(w.start for w in nonempty)
        end = max(w.start + w.span for w in nonempty)
        return _BandAxis(phases, len(phases), 1 if transposed else window.stride, origin, end - origin)

    def extent(self, periods: int) -> int:
        return (periods - 1) * self.stride + self.reach

    def periods(self, results: int, max_results: int, max_pixels: int) -> int:
        """Return the periods in each of the fewest equal bands that keep within both limits."""
        total = -(-results // self.period)
        fitting = max(1, min(max_results // self.period, (max_pixels - self.reach) // self.stride + 1))
        return even_part_size(total, fitting)


@tuning.planner
def lane_bands(
    image: Shape,
    weight: Shape,
    windows: SlidingWindows,
    results: Shape,
    transposed: bool,
    dtype: DType,
) -> LaneBands | None:
    """Plan the bands for these heights and widths, or return None if one window exceeds the cache."""
    groups, outputs, inputs, *kernel = weight
    taps, (max_results, max_pixels) = kernel[0] * kernel[1], tuning.convolution_band
    output_pitch, input_pitch = (taps, inputs * taps) if transposed else (inputs * taps, taps)
    inputs, outputs = (outputs, inputs) if transposed else (inputs, outputs)
    down, across = (_BandAxis.of(*pair, transposed) for pair in zip(windows, results, strict=True))
    window, max_pixels = down.reach * across.reach, max_pixels // (inputs * tuning.register_bytes())
    if window > max(max_pixels, 4 * taps):
        return None
    max_pixels = max(max_pixels // 4, 2 * window)
    columns = across.periods(results[1], max_results, max_pixels // down.reach)
    pitch, width = across.extent(columns), columns * across.period
    rows = down.periods(results[0], max_results // width, max(max_pixels // pitch, 2 * down.reach))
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
    ramp = np.arange(max(plane, height * width, record[WEIGHTS]))
    run = max(1, min(image[1], pitch))
    return LaneBands(
        np.array(record, int64), ramp, ramp // run * pitch + ramp % run, np.array(terms, int64),
        np.vstack(tiles), per_image, inputs * plane, height * width,
    )  # fmt: skip


def _taps(phase: Phase, size: int, origin: int) -> list[tuple[int, int]]:
    """Return each tap's offset in the band, and its index in the filter."""
    window = phase.window
    starts = (window.start - origin + k * window.dilation for k in range(window.size))
    return list(zip(starts, range(size)[phase.taps], strict=False))


@jitable
def band_at(record: Pointer, number: int) -> tuple[int, int]:
    """Return a band's row and column in the grid of bands."""
    side_by_side = (record[ACROSS + RESULTS] + record[ACROSS + BAND] - 1) // record[ACROSS + BAND]
    return number // side_by_side, number % side_by_side


@direct
def gatherer(dtype: DType) -> Function:
    """Return the function that transposes `used` runs, `pitch` apart, into lanes.

    Element `i` of each run goes to the vector at `places[i]`. Unused lanes repeat the last run.
    """
    item, lanes = dtype.type, lanes_for(dtype)

    @jitable
    def square(to: Pointer, places: Pointer, starts: Sequence[Pointer], i: int, count: int) -> None:
        for k in unrolled_range(lanes):
            prefetch(address_of(advance(starts[k], i)) + PREFETCH_DISTANCE)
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
    """Return the inverse of `gatherer`, from adjacent vectors. It always reads at least one square."""
    item, lanes = dtype.type, lanes_for(dtype)

    @jitable
    def square(to: Pointer, pitch: int, source: Pointer, used: int, i: int, count: int) -> None:
        runs = transposed_lanes([load_lanes(source, (i + k) * lanes, lanes, lanes) for k in range(lanes)])
        for k in unrolled_range(lanes):
            if k < used:
                prefetch(address_of(advance(to, k * pitch + i)) + PREFETCH_DISTANCE)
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
    """Return the function that copies a band of `used` groups into scratch.

    It zeroes the padding only if `pads` is true. Otherwise the padding of the previous band must still fit.
    """
    item = dtype.type
    lanes = lanes_for(dtype)
    size = dtype.itemsize

    @jitable
    def within(axis: Pointer, number: int) -> tuple[int, int, int]:
        """Return where a band starts in the image, and the range of its rows or columns inside it."""
        start = axis[ORIGIN] + number * axis[STEP]
        first = min(axis[EXTENT], max(0, -start))
        return start, first, max(first, min(axis[EXTENT], axis[LENGTH] - start))

    @jitable
    def clear(plane: Pointer, first: int, stop: int) -> None:
        for i in range(first, stop):
            store_lanes(plane, i * lanes, lanes, splat(item(0), lanes))

    def stage(words: int, places: int, staged: int, image: int, used: int, number: int, pads: int) -> None:
        record = pointer(words, np.int64)
        down, across, (row, column) = advance(record, DOWN), advance(record, ACROSS), band_at(record, number)
        (y, top, bottom), (x, left, right) = within(down, row), within(across, column)
        pitch, width, area = across[EXTENT], across[LENGTH], down[LENGTH] * across[LENGTH]
        run_rows = max(1, (bottom - top) * (right - left == width))  # rows that are contiguous in the image
        for channel in range(record[INPUTS]):
            plane = advance(pointer(staged, item), channel * down[EXTENT] * pitch * lanes)
            if pads:
                clear(plane, 0, top * pitch)
                for r in range(top, bottom):
                    clear(plane, r * pitch, r * pitch + left)
                    clear(plane, r * pitch + right, r * pitch + pitch)
                clear(plane, bottom * pitch, down[EXTENT] * pitch)
            for r in range(top, bottom, run_rows):
                call(
                    record[GATHER], address_of(advance(plane, (r * pitch + left) * lanes)), places,
                    image + (channel * area + (y + r) * width + x + left) * size, record[INPUTS] * area,
                    used, run_rows * (right - left),
                )  # fmt: skip

    return stage
