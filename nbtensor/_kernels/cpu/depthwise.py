"""Convolution in many narrow groups, such as a depthwise one, over `lane_bands`.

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
from nbtensor._kernels.layout import Window
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, prefetch
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, spread, store_lanes

# Pairs of an input and an output in a group, up to which lanes are best spent on groups.
NARROW, NARROW_FOR_WEIGHTS = 16, 64
TAPS = 9  # whose gradients are summed together
UNITS = 16  # that the weights' gradient is cut into, if it has fewer vectors of groups than that


def bands_for(
    x: Array, weight: Shape, windows: tuple[Window, Window], out: Array, transposed: bool, most: int
) -> LaneBands | None:
    """None unless the groups have at `most` so many pairs, and fill half of a vector."""
    groups, outputs, inputs = weight[:3]
    if inputs * outputs > most or 2 * groups < lanes_for(x.dtype) or groups == 1:
        return None
    return lane_bands(x.shape[2:], weight, windows, out.shape[2:], transposed, x.dtype)


def correlate(x: Array, weight: Array, bias: Array | None, bands: LaneBands, out: Array) -> None:
    dtype, lanes = x.dtype, lanes_for(x.dtype)
    units, each = -(-len(weight) // lanes) * len(x) * bands.per_image, weight.size // len(weight)
    tasks = tuning.task_count(x.size + out.size, units)
    sizes = bands.staged, bands.results + lanes, each, out.shape[1] // len(weight)
    _correlation(dtype).run(
        tasks, x, weight, out, bands.record, bands.ramp, bands.places, bands.terms, bands.tiles,
        *[Scratch(dtype, size * lanes) for size in sizes], 0 if bias is None else address(bias),
        stager(dtype), len(bands.tiles), len(x), units, tasks,
    )  # fmt: skip


def weight_gradient(x: Array, g: Array, groups: int, bands: LaneBands) -> Array:
    """As (groups, outputs, inputs * rows * columns)."""
    dtype, lanes, outputs = x.dtype, lanes_for(x.dtype), g.shape[1] // groups
    blocks, pieces, depth = -(-groups // lanes), len(x) * bands.per_image, len(bands.terms)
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
def _added(sums: Sequence[Scalar], starts: Sequence[Pointer], at: int, factor: Scalar, lanes: int) -> Scalar:
    return [fma(load_lanes(starts[k], at, lanes, lanes), factor, sums[k]) for k in range(len(sums))]


@jitable
def _results_of(record: Pointer, band: int) -> tuple[int, int, int, int]:
    """The offset of its first in a channel, its rows and columns, and how many of those rows are one run."""
    down, across, (row, column) = advance(record, DOWN), advance(record, ACROSS), band_at(record, band)
    top, left = row * down[BAND], column * across[BAND]
    rows, columns = min(down[BAND], down[RESULTS] - top), min(across[BAND], across[RESULTS] - left)
    return top * across[RESULTS] + left, rows, columns, max(1, rows * (across[BAND] == across[RESULTS]))


@jitable
def _fetched(start: int, size: int) -> int:
    """Ask memory for so many bytes, and give their end."""
    for line in range(start, start + size, LINE):
        prefetch(line)
    return start + size


@functools.cache
def _correlation(dtype: DType) -> Kernel:
    item, lanes, size = dtype.type, lanes_for(dtype), dtype.itemsize

    @jitable
    def sum_tile(
        sums: Pointer, tile: Pointer, staged: Pointer, terms: Pointer, filters: Pointer, bias: Scalar
    ) -> None:
        starts, totals = [advance(staged, tile[k] * lanes) for k in range(TILE)], [bias for _ in range(TILE)]
        for term in range(tile[2 * TILE], tile[2 * TILE + 1]):
            factor = load_lanes(filters, terms[2 * term + 1] * lanes, lanes, lanes)
            totals = _added(totals, starts, terms[2 * term] * lanes, factor, lanes)
        for k in unrolled_range(TILE):
            store_lanes(sums, tile[TILE + k] * lanes, lanes, totals[k])

    def run(
        task: int, x: Pointer, weight: Pointer, out: Pointer, record: ConstPointer, ramp: ConstPointer,
        places: ConstPointer, terms: ConstPointer, tiles: ConstPointer,
        staged: Pointer, sums: Pointer, filters: Pointer, biases: Pointer,
        bias: int, stage: int, tile_count: int, images: int, units: int, tasks: int,
    ) -> None:  # fmt: skip
        bands, outputs, each, width = (
            record[BANDS],
            record[OUTPUTS],
            record[WEIGHTS],
            record[ACROSS + RESULTS],
        )
        area, first = record[DOWN + RESULTS] * width, units * task // tasks
        group_size = record[INPUTS] * record[DOWN + LENGTH] * record[ACROSS + LENGTH]
        # The processor sees no stream in a small image, so each tile asks memory for a share of the next.
        whole = (bands == 1) * lanes * size
        shares = whole * group_size // (outputs * tile_count), whole * area // tile_count
        for unit in range(first, units * (task + 1) // tasks):
            band, image, group = unit % bands, unit // bands % images, unit // (bands * images) * lanes
            used, number = min(lanes, record[GROUPS] - group), image * record[GROUPS] + group
            if unit == first or image + band == 0:
                own = address_of(advance(weight, group * each))
                call(record[GATHER], address_of(filters), address_of(ramp), own, each, used, each)
                if bias:
                    own = bias + group * outputs * size
                    call(record[GATHER], address_of(biases), address_of(ramp), own, outputs, used, outputs)
            call(
                stage, address_of(record), address_of(places), address_of(staged),
                address_of(advance(x, number * group_size)), used, band, unit == first or bands > 1,
            )  # fmt: skip
            corner, rows, columns, together = _results_of(record, band)
            later = address_of(advance(x, (number + (lanes if images == 1 else record[GROUPS])) * group_size))
            target = address_of(advance(out, number * outputs * area))
            for output in range(outputs):
                start = load_lanes(biases, output * lanes, lanes, lanes) if bias else spread(item(0), lanes)
                own_filters = advance(filters, output * record[OUTPUT_PITCH] * lanes)
                for k in range(tile_count):
                    later, target = _fetched(later, shares[0]), _fetched(target, shares[1])
                    sum_tile(sums, advance(tiles, k * (2 * TILE + 2)), staged, terms, own_filters, start)
                for r in range(0, rows, together):
                    to = address_of(advance(out, (number * outputs + output) * area + corner + r * width))
                    found = address_of(advance(sums, r * record[ACROSS + BAND] * lanes))
                    call(record[SCATTER], to, outputs * area, found, used, together * columns)

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _gradient(dtype: DType) -> Kernel:
    item, lanes, size = dtype.type, lanes_for(dtype), dtype.itemsize

    @jitable
    def add_band(
        totals: Pointer, terms: Pointer, count: int, record: Pointer, staged: Pointer, pulls: Pointer,
        rows: int, columns: int, later: Sequence[int], shares: Sequence[int],
    ) -> Sequence[int]:  # fmt: skip
        """For the first `TAPS` of `count` terms. Each row asks memory for its share of the next images."""
        starts = [advance(staged, terms[2 * min(k, count - 1)] * lanes) for k in range(TAPS)]
        down, across = (
            record[DOWN + STRIDE] * record[ACROSS + EXTENT] * lanes,
            record[ACROSS + STRIDE] * lanes,
        )
        sums = [spread(item(0), lanes) for _ in range(TAPS)]
        for r in range(rows):
            later = [_fetched(later[k], shares[k]) for k in range(2)]
            for at in range(r * down, r * down + columns * across, across):
                sums, pulls = (
                    _added(sums, starts, at, load_lanes(pulls, 0, lanes, lanes), lanes),
                    advance(pulls, lanes),
                )
        for k in unrolled_range(TAPS):
            if k < count:
                store_lanes(totals, k * lanes, lanes, load_lanes(totals, k * lanes, lanes, lanes) + sums[k])
        return later

    def run(
        task: int, x: Pointer, g: Pointer, sums: Pointer, record: ConstPointer, ramp: ConstPointer,
        places: ConstPointer, terms: ConstPointer, staged: Pointer, pulls: Pointer, totals: Pointer,
        stage: int, depth: int, pieces: int, segments: int, units: int, tasks: int,
    ) -> None:  # fmt: skip
        bands, outputs, each, width = (
            record[BANDS],
            record[OUTPUTS],
            record[WEIGHTS],
            record[ACROSS + RESULTS],
        )
        area, pads = record[DOWN + RESULTS] * width, True
        group_size = record[INPUTS] * record[DOWN + LENGTH] * record[ACROSS + LENGTH]
        whole, passes = (bands == 1) * lanes * size, (depth + TAPS - 1) // TAPS * record[DOWN + RESULTS]
        shares = whole * group_size // (outputs * passes), whole * area // passes
        for unit in range(units * task // tasks, units * (task + 1) // tasks):
            segment, group = unit % segments, unit // segments * lanes
            used = min(lanes, record[GROUPS] - group)
            for k in range(each):
                store_lanes(totals, k * lanes, lanes, spread(item(0), lanes))
            for piece in range(pieces * segment // segments, pieces * (segment + 1) // segments):
                band, number = piece % bands, piece // bands * record[GROUPS] + group
                call(
                    stage, address_of(record), address_of(places), address_of(staged),
                    address_of(advance(x, number * group_size)), used, band, pads,
                )  # fmt: skip
                (corner, rows, columns, together), pads = _results_of(record, band), bands > 1
                following = number + (lanes if pieces == 1 else record[GROUPS])
                later = (
                    address_of(advance(x, following * group_size)),
                    address_of(advance(g, following * outputs * area)),
                )
                for output in range(outputs):
                    for r in range(0, rows, together):
                        call(
                            record[GATHER], address_of(advance(pulls, r * columns * lanes)), address_of(ramp),
                            address_of(advance(g, (number * outputs + output) * area + corner + r * width)),
                            outputs * area, used, together * columns,
                        )  # fmt: skip
                    for k in range(0, depth, TAPS):
                        own = advance(totals, (output * depth + k) * lanes)
                        later = add_band(
                            own,
                            advance(terms, 2 * k),
                            depth - k,
                            record,
                            staged,
                            pulls,
                            rows,
                            columns,
                            later,
                            shares,
                        )
            to = address_of(advance(sums, (segment * record[GROUPS] + group) * each))
            call(record[SCATTER], to, each, address_of(totals), used, each)

    return Kernel(run, (dtype,), native.DIRECT)
