"""Convolution in many narrow groups, such as a depthwise one, with one group in each lane (`lane_bands`).

Every lane is used however small the image is, and a stride, a dilation or a transpose changes only the
tables. All arrays are contiguous.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import statistics, tuning
from nbtensor._kernels.cpu.lane_bands import (
    ACROSS,
    BAND,
    BANDS,
    DOWN,
    EXTENT,
    GATHER,
    GROUPS,
    INPUTS,
    LENGTH,
    OUTPUT_PITCH,
    OUTPUTS,
    RESULTS,
    SCATTER,
    STRIDE,
    TILE,
    WEIGHTS,
    LaneBands,
    band_at,
    lane_bands,
    lanes_for,
    stager,
)
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import SlidingWindows
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, prefetch
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes

# Up to this product of a group's inputs and outputs, it is best to vectorize across groups. The first limit
# is for a convolution, and the second for the gradient of its weights.
NARROW, NARROW_FOR_WEIGHTS = 16, 64
TAPS = 9  # taps whose gradients are accumulated in one pass, each in a register
UNITS = 16  # the weight gradient is split into this many units, if it has fewer vectors of groups


def bands_for(
    x: Array,
    weight: Shape,
    windows: SlidingWindows,
    out: Array,
    transposed: bool,
    max_pairs: int,
) -> LaneBands | None:
    """Plan the bands, or return None if a group exceeds `max_pairs` or too few lanes would be used."""
    groups, outputs, inputs = weight[:3]
    if inputs * outputs > max_pairs or 2 * groups < lanes_for(x.dtype) or groups == 1:
        return None
    return lane_bands(x.shape[2:], weight, windows, out.shape[2:], transposed, x.dtype)


def correlate(x: Array, weight: Array, bias: Array | None, bands: LaneBands, out: Array) -> None:
    dtype, lanes = x.dtype, lanes_for(x.dtype)
    units, group_weights = -(-len(weight) // lanes) * len(x) * bands.per_image, weight.size // len(weight)
    tasks = tuning.task_count(x.size + out.size, units)
    sizes = bands.staged, bands.results + lanes, group_weights, out.shape[1] // len(weight)
    _correlation(dtype).run(
        tasks, x, weight, out, bands.record, bands.ramp, bands.places, bands.terms, bands.tiles,
        *[Scratch(dtype, size * lanes) for size in sizes], 0 if bias is None else address(bias),
        stager(dtype), len(bands.tiles), len(x), units, tasks,
    )  # fmt: skip


def weight_gradient(x: Array, g: Array, groups: int, bands: LaneBands) -> Array:
    """Return the gradient of the weights, as (groups, outputs, inputs * rows * columns)."""
    dtype = x.dtype
    lanes = lanes_for(x.dtype)
    outputs = g.shape[1] // groups
    blocks = -(-groups // lanes)
    pieces = len(x) * bands.per_image
    depth = len(bands.terms)
    segments = max(1, min(pieces, UNITS // blocks, (x.size + g.size) // (8 * tuning.task_size)))
    sums = buffer_pool.empty((segments, groups, outputs, depth), dtype)
    tasks = tuning.task_count(x.size + g.size, blocks * segments)
    sizes = bands.staged, bands.results, outputs * depth + lanes
    _gradient(dtype).run(
        tasks, x, g, sums, bands.record, bands.ramp, bands.places, bands.terms,
        *[Scratch(dtype, size * lanes) for size in sizes],
        stager(dtype), depth, pieces, segments, blocks * segments, tasks,
    )  # fmt: skip
    return (sums if segments == 1 else statistics.total(sums, (0,), dtype))[0]


@jitable
def _multiply_add(
    sums: Sequence[Scalar], starts: Sequence[Pointer], at: int, factor: Scalar, lanes: int
) -> Scalar:
    return [fma(load_lanes(starts[k], at, lanes, lanes), factor, sums[k]) for k in range(len(sums))]


@jitable
def _results_of(record: Pointer, band: int) -> tuple[int, int, int, int]:
    """Return the offset of a band's results in a channel, their rows and columns, and the rows in one run."""
    down, across, (row, column) = advance(record, DOWN), advance(record, ACROSS), band_at(record, band)
    top, left = row * down[BAND], column * across[BAND]
    rows, columns = min(down[BAND], down[RESULTS] - top), min(across[BAND], across[RESULTS] - left)
    return top * across[RESULTS] + left, rows, columns, max(1, rows * (across[BAND] == across[RESULTS]))


@jitable
def _prefetch_span(start: int, size: int) -> int:
    """Prefetch `size` bytes, and return the address of their end."""
    for line in range(start, start + size, LINE):
        prefetch(line)
    return start + size


@functools.cache
def _correlation(dtype: DType) -> Kernel:
    """Return the kernel that stages a band, sums `TILE` results at a time, and transposes them back."""
    item = dtype.type
    lanes = lanes_for(dtype)
    size = dtype.itemsize

    @jitable
    def sum_tile(
        sums: Pointer, tile: Pointer, staged: Pointer, terms: Pointer, filters: Pointer, bias: Scalar
    ) -> None:
        starts, totals = [advance(staged, tile[k] * lanes) for k in range(TILE)], [bias for _ in range(TILE)]
        for term in range(tile[2 * TILE], tile[2 * TILE + 1]):
            factor = load_lanes(filters, terms[2 * term + 1] * lanes, lanes, lanes)
            totals = _multiply_add(totals, starts, terms[2 * term] * lanes, factor, lanes)
        for k in unrolled_range(TILE):
            store_lanes(sums, tile[TILE + k] * lanes, lanes, totals[k])

    def run(
        task: int, x: Pointer, weight: Pointer, out: Pointer, record: ConstPointer, ramp: ConstPointer,
        places: ConstPointer, terms: ConstPointer, tiles: ConstPointer,
        staged: Pointer, sums: Pointer, filters: Pointer, biases: Pointer,
        bias: int, stage: int, tile_count: int, images: int, units: int, tasks: int,
    ) -> None:  # fmt: skip
        bands = record[BANDS]
        outputs = record[OUTPUTS]
        group_weights = record[WEIGHTS]
        width = record[ACROSS + RESULTS]
        area, first = record[DOWN + RESULTS] * width, units * task // tasks
        group_size = record[INPUTS] * record[DOWN + LENGTH] * record[ACROSS + LENGTH]
        # The hardware does not prefetch a small image, so each tile prefetches a portion of the next one.
        whole = (bands == 1) * lanes * size
        portions = whole * group_size // (outputs * tile_count), whole * area // tile_count
        for unit in range(first, units * (task + 1) // tasks):
            band, image, group = unit % bands, unit // bands % images, unit // (bands * images) * lanes
            used, number = min(lanes, record[GROUPS] - group), image * record[GROUPS] + group
            if unit == first or image + band == 0:
                source = address_of(advance(weight, group * group_weights))
                call(
                    record[GATHER],
                    address_of(filters),
                    address_of(ramp),
                    source,
                    group_weights,
                    used,
                    group_weights,
                )
                if bias:
                    source = bias + group * outputs * size
                    call(record[GATHER], address_of(biases), address_of(ramp), source, outputs, used, outputs)
            call(
                stage, address_of(record), address_of(places), address_of(staged),
                address_of(advance(x, number * group_size)), used, band, unit == first or bands > 1,
            )  # fmt: skip
            corner, rows, columns, run_rows = _results_of(record, band)
            upcoming = address_of(
                advance(x, (number + (lanes if images == 1 else record[GROUPS])) * group_size)
            )
            target = address_of(advance(out, number * outputs * area))
            for output in range(outputs):
                start = load_lanes(biases, output * lanes, lanes, lanes) if bias else splat(item(0), lanes)
                output_filters = advance(filters, output * record[OUTPUT_PITCH] * lanes)
                for k in range(tile_count):
                    upcoming = _prefetch_span(upcoming, portions[0])
                    target = _prefetch_span(target, portions[1])
                    sum_tile(sums, advance(tiles, k * (2 * TILE + 2)), staged, terms, output_filters, start)
                for r in range(0, rows, run_rows):
                    to = address_of(advance(out, (number * outputs + output) * area + corner + r * width))
                    row_sums = address_of(advance(sums, r * record[ACROSS + BAND] * lanes))
                    call(record[SCATTER], to, outputs * area, row_sums, used, run_rows * columns)

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _gradient(dtype: DType) -> Kernel:
    """Return the kernel that stages a band and its cotangent, and sums their products for each tap."""
    item = dtype.type
    lanes = lanes_for(dtype)
    size = dtype.itemsize

    @jitable
    def add_band(
        totals: Pointer, terms: Pointer, count: int, record: Pointer, staged: Pointer, cotangents: Pointer,
        rows: int, columns: int, upcoming: Sequence[int], portions: Sequence[int],
    ) -> Sequence[int]:  # fmt: skip
        """Accumulate the first `TAPS` of `count` terms. Each row prefetches a portion of the next images."""
        starts = [advance(staged, terms[2 * min(k, count - 1)] * lanes) for k in range(TAPS)]
        down = record[DOWN + STRIDE] * record[ACROSS + EXTENT] * lanes
        across = record[ACROSS + STRIDE] * lanes
        sums = [splat(item(0), lanes) for _ in range(TAPS)]
        for r in range(rows):
            upcoming = [_prefetch_span(upcoming[k], portions[k]) for k in range(2)]
            for at in range(r * down, r * down + columns * across, across):
                sums = _multiply_add(sums, starts, at, load_lanes(cotangents, 0, lanes, lanes), lanes)
                cotangents = advance(cotangents, lanes)
        for k in unrolled_range(TAPS):
            if k < count:
                store_lanes(totals, k * lanes, lanes, load_lanes(totals, k * lanes, lanes, lanes) + sums[k])
        return upcoming

    def run(
        task: int, x: Pointer, g: Pointer, sums: Pointer, record: ConstPointer, ramp: ConstPointer,
        places: ConstPointer, terms: ConstPointer, staged: Pointer, cotangents: Pointer, totals: Pointer,
        stage: int, depth: int, pieces: int, segments: int, units: int, tasks: int,
    ) -> None:  # fmt: skip
        bands = record[BANDS]
        outputs = record[OUTPUTS]
        group_weights = record[WEIGHTS]
        width = record[ACROSS + RESULTS]
        area, pads = record[DOWN + RESULTS] * width, True
        group_size = record[INPUTS] * record[DOWN + LENGTH] * record[ACROSS + LENGTH]
        whole, passes = (bands == 1) * lanes * size, (depth + TAPS - 1) // TAPS * record[DOWN + RESULTS]
        portions = whole * group_size // (outputs * passes), whole * area // passes
        for unit in range(units * task // tasks, units * (task + 1) // tasks):
            segment, group = unit % segments, unit // segments * lanes
            used = min(lanes, record[GROUPS] - group)
            for k in range(group_weights):
                store_lanes(totals, k * lanes, lanes, splat(item(0), lanes))
            for piece in range(pieces * segment // segments, pieces * (segment + 1) // segments):
                band, number = piece % bands, piece // bands * record[GROUPS] + group
                call(
                    stage, address_of(record), address_of(places), address_of(staged),
                    address_of(advance(x, number * group_size)), used, band, pads,
                )  # fmt: skip
                (corner, rows, columns, run_rows), pads = _results_of(record, band), bands > 1
                following = number + (lanes if pieces == 1 else record[GROUPS])
                upcoming = (
                    address_of(advance(x, following * group_size)),
                    address_of(advance(g, following * outputs * area)),
                )
                for output in range(outputs):
                    for r in range(0, rows, run_rows):
                        call(
                            record[GATHER], address_of(advance(cotangents, r * columns * lanes)),
                            address_of(ramp),
                            address_of(advance(g, (number * outputs + output) * area + corner + r * width)),
                            outputs * area, used, run_rows * columns,
                        )  # fmt: skip
                    for k in range(0, depth, TAPS):
                        tap_totals = advance(totals, (output * depth + k) * lanes)
                        upcoming = add_band(
                            tap_totals,
                            advance(terms, 2 * k),
                            depth - k,
                            record,
                            staged,
                            cotangents,
                            rows,
                            columns,
                            upcoming,
                            portions,
                        )
            to = address_of(advance(sums, (segment * record[GROUPS] + group) * group_weights))
            call(record[SCATTER], to, group_weights, address_of(totals), used, group_weights)

    return Kernel(run, (dtype,), native.DIRECT)
