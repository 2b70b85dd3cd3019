"""Direct convolution with any window, as register-tiled products over `bands`.

Weights are (groups, outputs, inputs, rows, columns). No array is empty. The order of summation depends on
sizes alone.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._kernels.cpu import elementwise, statistics, tuning
from nbtensor._kernels.cpu.bands import ACROSS, EXTENT, MOVER, Bands, band_at, bands_of, stager
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.register_tile import ROWS
from nbtensor._kernels.layout import SlidingWindows, round_up
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call, multiply_by_tables, pointer
from nbtensor._runtime.jit import ConstPointer, Function, Pointer
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.native import native
from nbtensor._runtime.thread_count import get_num_threads

PIXEL_BLOCK = 96  # pixels of the cotangent that stay in L1 while every tap uses them
SEGMENTS, PARTIAL_BYTES = 16, 1 << 23  # limits on the number and the total size of partial weight gradients


def correlate(x: Array, weight: Array, bias: Array | None, windows: SlidingWindows, out: Array) -> None:
    """Store the convolution in `out`, which may have any layout."""
    (groups, outputs, inputs), size = weight.shape[:3], x.itemsize
    bands, depth = _bands(x, inputs, windows, out), math.prod(weight.shape[2:])
    units, work = len(x) * groups * bands.per_image, out.size * depth // 16
    parts = min(-(-outputs // ROWS), -(-2 * tuning.task_count(work, get_num_threads()) // units))
    filters = np.minimum(np.arange(outputs + 1), outputs - 1) * depth * size
    bias = np.zeros(groups * outputs, x.dtype) if bias is None else elementwise.contiguous(bias)
    tables = bands.record, _layouts(x, inputs, out, outputs), filters, np.arange(depth) * size, bands.taps
    scratch = Scratch(x.dtype, bands.staged), Scratch(x.dtype, ROWS * bands.run)
    sizes = groups, outputs, depth, bands.per_image, bands.run, size
    tasks = tuning.task_count(work, units * parts)
    functions = stager(size), _product(x.dtype)
    weight = elementwise.contiguous(weight)
    _correlate.run(tasks, weight, bias, *tables, *scratch, *functions, *sizes, parts, units * parts, tasks)


def weight_gradient(x: Array, g: Array, windows: SlidingWindows, groups: int) -> Array:
    """Return the gradient of the weights, as (groups, outputs, inputs * rows * columns)."""
    inputs, outputs, size = x.shape[1] // groups, g.shape[1] // groups, x.itemsize
    bands = _bands(x, inputs, windows, g)
    width = round_up(outputs, LINE // size)
    depth, pieces = len(bands.taps) - 1, len(x) * bands.per_image
    shape, work = (groups, round_up(depth, 2), width), g.size * depth // 16
    segments = max(1, min(pieces, SEGMENTS, PARTIAL_BYTES // (math.prod(shape) * size)))
    parts = min(-(-depth // ROWS), -(-tuning.task_count(work, get_num_threads()) // (segments * groups)))
    sums = buffer_pool.empty((segments, *shape), x.dtype)
    pitch = width | LINE // size  # an odd number of cache lines spreads the rows over the cache sets
    tables = bands.record, _layouts(x, inputs, g, outputs), bands.taps, np.arange(PIXEL_BLOCK) * pitch * size
    scratch = (
        Scratch(x.dtype, bands.staged),
        Scratch(x.dtype, bands.results * pitch),
        Scratch(int64, bands.results),
    )
    sizes = groups, outputs, depth, bands.per_image, width, pitch, size, pieces
    units = segments * groups * parts
    functions, tasks = (stager(size), _product(x.dtype)), tuning.task_count(work, units)
    _weight_gradient.run(tasks, sums, *tables, *scratch, *functions, *sizes, segments, parts, tasks)
    return elementwise.copy(statistics.total(sums, (0,), x.dtype)[0, :, :depth, :outputs].mT)


def _bands(x: Array, inputs: int, windows: SlidingWindows, out: Array) -> Bands:
    return bands_of((inputs, *x.shape[2:]), x.strides[1:], x.itemsize, windows, out.shape[2:])


# Fields for the input, and then for the result or its cotangent: an address, and strides in bytes.
INPUT, INPUT_IMAGE, INPUT_GROUP, OUTPUT, OUTPUT_IMAGE, OUTPUT_GROUP, CHANNEL, ROW, COLUMN = range(9)


def _layouts(x: Array, inputs: int, out: Array, outputs: int) -> Array:
    ends = [(address(a), a.strides[0], a.strides[1] * count) for a, count in ((x, inputs), (out, outputs))]
    return np.array([*ends[0], *ends[1], *out.strides[1:]], int64)


@native
def _product(dtype: DType) -> Function:
    """Return `multiply_by_tables` for any number of cache lines, and of rows, which it rounds up to even."""
    item, lanes = dtype.type, LINE // dtype.itemsize

    def product(
        out: int, pitch: int, a: int, a_rows: int, a_steps: int, b: int, b_steps: int,
        depth: int, rows: int, lines: int,
    ) -> None:  # fmt: skip
        across, down, line = pointer(a_steps, np.int64), pointer(b_steps, np.int64), 0
        while line < lines:
            width, row, right = 4 if lines - line >= 4 else min(2, lines - line), 0, b + line * LINE
            while row < rows:
                tall, starts = rows - row >= ROWS - 1, advance(pointer(a_rows, np.int64), row)
                to = advance(pointer(out, item), row * pitch + line * lanes)
                if tall and width == 4:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, ROWS, 4)
                elif tall and width == 2:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, ROWS, 2)
                elif tall:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, ROWS, 1)
                elif width == 4:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, 2, 4)
                elif width == 2:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, 2, 2)
                else:
                    multiply_by_tables(to, pitch, a, starts, across, right, down, depth, 2, 1)
                row += ROWS if tall else 2
            line += width

    return product


@Kernel
def _correlate(
    task: int, weight: Pointer, bias: ConstPointer, record: ConstPointer, at: ConstPointer,
    filters: ConstPointer, steps: ConstPointer, taps: ConstPointer,
    staged: Pointer, sums: Pointer, stage: int, product: int,
    groups: int, outputs: int, depth: int, bands: int, run: int, size: int,
    parts: int, units: int, tasks: int,
) -> None:  # fmt: skip
    """Stage each band, and multiply it by `ROWS` filters at a time.

    A vector holds adjacent pixels. It runs on through the padding, whose sums are discarded.
    """
    blocks, pitch = (outputs + ROWS - 1) // ROWS, record[ACROSS + EXTENT]
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        part, group, image = unit % parts, unit // parts // bands % groups, unit // parts // bands // groups
        top, left, rows, columns = band_at(record, unit // parts % bands)
        source = at[INPUT] + image * at[INPUT_IMAGE] + group * at[INPUT_GROUP]
        call(stage, address_of(record), source, top, left, address_of(staged), 0)
        target = (
            at[OUTPUT]
            + image * at[OUTPUT_IMAGE]
            + group * at[OUTPUT_GROUP]
            + top * at[ROW]
            + left * at[COLUMN]
        )
        lines = (((rows - 1) * pitch + columns) * size + LINE - 1) // LINE
        for block in range(blocks * part // parts, blocks * (part + 1) // parts):
            first, count = block * ROWS, min(ROWS, outputs - block * ROWS)
            for r in range(count + 1 & -2):
                start = bias[group * outputs + min(first + r, outputs - 1)]
                for i in range(r * run, r * run + run):
                    sums[i] = start
            call(
                product, address_of(sums), run, address_of(advance(weight, group * outputs * depth)),
                address_of(advance(filters, first)), address_of(steps), address_of(staged), address_of(taps),
                depth, count, lines,
            )  # fmt: skip
            for r in range(count):
                to, row_sums = target + (first + r) * at[CHANNEL], address_of(advance(sums, r * run))
                call(record[MOVER], to, at[ROW], at[COLUMN], row_sums, pitch * size, size, rows, columns)


@Kernel
def _weight_gradient(
    task: int, sums: Pointer, record: ConstPointer, at: ConstPointer, taps: ConstPointer, steps: ConstPointer,
    staged: Pointer, transposed: Pointer, pixels: Pointer, stage: int, product: int,
    groups: int, outputs: int, depth: int, bands: int, width: int, pitch: int, size: int, pieces: int,
    segments: int, parts: int, tasks: int,
) -> None:  # fmt: skip
    """Add each band's products with its cotangent to the partial gradient of its segment.

    A vector holds adjacent output channels, so each band of the cotangent is transposed first.
    """
    blocks, units = (depth + ROWS - 1) // ROWS, segments * groups * parts
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        part, group, segment = unit % parts, unit // parts % groups, unit // parts // groups
        first = blocks * part // parts * ROWS
        count = min(depth, blocks * (part + 1) // parts * ROWS) - first
        partial, cleared = advance(sums, (unit // parts * (depth + 1 & -2) + first) * width), 0
        for i in range((count + 1 & -2) * width):
            partial[i] = 0
        for piece in range(pieces * segment // segments, pieces * (segment + 1) // segments):
            image, (top, left, rows, columns) = piece // bands, band_at(record, piece % bands)
            source = at[INPUT] + image * at[INPUT_IMAGE] + group * at[INPUT_GROUP]
            call(stage, address_of(record), source, top, left, address_of(staged), 0)
            g = (
                at[OUTPUT]
                + image * at[OUTPUT_IMAGE]
                + group * at[OUTPUT_GROUP]
                + top * at[ROW]
                + left * at[COLUMN]
            )
            # Uninitialized values in the unused lanes might be subnormals, which are slow.
            while cleared < rows * columns * pitch:
                transposed[cleared], cleared = 0, cleared + 1
            for r in range(rows):
                to = address_of(advance(transposed, r * columns * pitch))
                call(
                    record[MOVER],
                    to,
                    pitch * size,
                    size,
                    g + r * at[ROW],
                    at[COLUMN],
                    at[CHANNEL],
                    columns,
                    outputs,
                )
                for c in range(columns):
                    pixels[r * columns + c] = (r * record[ACROSS + EXTENT] + c) * size
            for pixel_block in range((rows * columns + PIXEL_BLOCK - 1) // PIXEL_BLOCK):
                start = pixel_block * PIXEL_BLOCK
                call(
                    product, address_of(partial), width, address_of(staged), address_of(advance(taps, first)),
                    address_of(advance(pixels, start)), address_of(advance(transposed, start * pitch)),
                    address_of(steps), min(PIXEL_BLOCK, rows * columns - start), count, width * size // LINE,
                )  # fmt: skip
