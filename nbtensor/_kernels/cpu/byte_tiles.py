"""Exact integer products of many int8 vectors with quantized rows, which `linear` and `nearest` share.

The vectors are packed into panels, one vector to a lane. The rows need no packing: a chunk of them is copied
to the cache as signed bytes, and broadcast a quad (four bytes) at a time. On x86 without VNNI, the sum of two
adjacent products saturates at 16 bits. Where that could happen, one weight is removed from the row and added
afterwards as an outlier, which is rare enough to cost little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, int32, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import BLOCK, CODES, LENGTH, PITCH, RUN, SCALE_PITCH, SCALES
from nbtensor._kernels.cpu.coded_dots import quads_per_load, zero_padded_run
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import round_up
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import (
    add_quads,
    crowded_pairs,
    load_codes,
    lowest_bit,
    multiplies_signed,
    saturates,
    some_lanes,
    view_lanes,
)
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, pointer, prefetch, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, splat, store_lanes, transposed_lanes

LANES = 64  # vectors in a panel
CHUNK = 48  # rows that are loaded at a time; a multiple of every tile height
DEPTH_BLOCK = 96  # quads of a panel that stay in L1 while every row of the chunk uses them
LONGEST_GROUP = 1 << 16  # the longest group whose sum fits in 32 bits
SIDE = 8  # the side of the squares of quads that are transposed in registers

# A thread's scratch starts with these int64 fields. The first seven are addresses of buffers within it.
WEIGHTS, TOTALS, SUMS, BIASES, FACTORS, OUTLIERS, OUTLIER_COUNTS, WIDTH, GROUPS, QUADS, HEADER = range(11)


def suits(rows: CodedRows) -> bool:
    """Whether the levels are integers, in groups that are whole runs or a whole row, and not too long."""
    whole = rows.block == rows.length or rows.block % RUN == 0
    return rows.scheme.integer_flip is not None and whole and rows.block <= LONGEST_GROUP


def panels_of(codes: Array) -> Array:
    """Pack the rows of a contiguous int8 matrix, with no -128, as (panel, quad, lane) of four bytes each.

    Unless the processor `multiplies_signed`, 128 is added to each byte to make it unsigned, and `BIASES`
    remove that from the sums.
    """
    (vectors, length), count = codes.shape, -(-len(codes) // LANES)
    panels = buffer_pool.empty((count, -(-length // RUN) * SIDE, LANES), int32)
    tasks = tuning.task_count(codes.size // 8, count)
    _PACK.run(tasks, codes, panels, vectors, length, count, tasks)
    return panels


def _pack(
    task: int, codes: Pointer, panels: Pointer, vectors: int, length: int, count: int, tasks: int
) -> None:
    """Transpose squares of quads into the panels.

    Padding lanes repeat the last vector. Padding quads may hold anything, as they are multiplied by zeros.
    """
    runs, flip = (length + RUN - 1) // RUN, 0 if multiplies_signed() else 128
    for vector in range(count * task // tasks * LANES, count * (task + 1) // tasks * LANES, SIDE):
        starts = [advance(codes, min(vector + r, vectors - 1) * length) for r in range(SIDE)]
        out = advance(panels, vector // LANES * runs * SIDE * LANES + vector % LANES)
        for run in range(runs):
            valid = min(RUN, length - run * RUN)
            biased = [np.uint8(load_lanes(starts[r], run * RUN, valid, RUN) ^ flip) for r in range(SIDE)]
            quads = transposed_lanes([view_lanes(biased[r], np.int32) for r in range(SIDE)])
            for k in unrolled_range(SIDE):
                store_lanes(out, (run * SIDE + k) * LANES, SIDE, quads[k])


_PACK = Kernel(_pack, compiler=native.DIRECT)


def scratch_for(rows: CodedRows) -> Scratch:
    """Return the scratch that `lay_out_scratch` divides into buffers."""
    width, groups = round_up(rows.length + LINE, LINE), -(-rows.length // rows.block)
    return Scratch(int64, (LINE * 16 + CHUNK * (5 * width + 8 * LANES + 8 * groups + 8)) // 8)


@jitable
def lay_out_scratch(rows: Pointer, header: Pointer) -> None:
    """Lay out the buffers in a thread's scratch."""
    width, groups = (rows[LENGTH] + 2 * LINE - 1) & -LINE, (rows[LENGTH] + rows[BLOCK] - 1) // rows[BLOCK]
    header[WIDTH], header[GROUPS], header[QUADS] = width, groups, (rows[LENGTH] + 3) // 4
    header[WEIGHTS] = address_of(header) + 2 * LINE
    header[TOTALS] = header[WEIGHTS] + CHUNK * width
    header[SUMS] = header[TOTALS] + CHUNK * LANES * 4
    header[BIASES] = header[SUMS] + CHUNK * LANES * 4
    header[FACTORS] = header[BIASES] + CHUNK * groups * 4
    header[OUTLIERS] = header[FACTORS] + CHUNK * groups * 4  # for each row, (quad index, quad) pairs
    header[OUTLIER_COUNTS] = header[OUTLIERS] + CHUNK * width * 4


@native.direct
def loader(scheme: Scheme) -> Function:
    """Return the function that loads `count` rows from `first` into the scratch.

    It also stores their norms at the address `norms`, unless that is 0.
    """
    bits = scheme.bits
    distance = scheme.pair_distance
    high_first = scheme.high_first
    flip = scheme.integer_flip
    scale = in_memory(scheme.scale).type
    factor_of = scalar_function(scheme.from_scale)
    size = scheme.bytes_for(RUN)

    @jitable
    def levels(start: int) -> Scalar:
        if bits == 8:
            return load_lanes(pointer(start, np.int8), 0, RUN, RUN)
        return np.int8((load_codes(start, bits, distance, high_first) ^ flip) - (1 << bits - 1))

    @jitable
    def copy(rows: Pointer, codes: int, row: Pointer) -> None:
        """Copy a row as signed bytes, followed by zeros to the end of a cache line."""
        whole, pitch = rows[LENGTH] // RUN, rows[PITCH]
        for run in range(whole):
            prefetch(codes + run * size + CHUNK * pitch)
            store_lanes(row, run * RUN, RUN, levels(codes + run * size))
        store_lanes(row, whole * RUN, LINE, splat(np.int8(0), LINE))
        if whole * RUN < rows[LENGTH]:
            last = levels(zero_padded_run(codes + whole * size, pitch - whole * size))
            store_lanes(row, whole * RUN, RUN, select(first_lanes(rows[LENGTH] - whole * RUN, RUN), last, 0))

    @jitable
    def total_of(row: Pointer, first: int, stop: int) -> Scalar:
        earlier = later = splat(np.int32(0), RUN // 4)  # two alternating accumulators hide the latency
        for i in range(first, stop, RUN):
            earlier, later = later, add_quads(earlier, splat(np.uint8(1), RUN), load_lanes(row, i, RUN, RUN))
        return fold_lanes(np.int32(earlier + later), "add")

    @jitable
    def square_of(row: Pointer, first: int, stop: int) -> Scalar:
        squares = splat(np.float32(0), RUN)
        for i in range(first, stop, RUN):
            x = np.float32(load_lanes(row, i, RUN, RUN))
            squares = fma(x, x, squares)
        return fold_lanes(squares, "add")

    def load(description: int, scratch: int, first: int, count: int, norms: int) -> None:
        rows, header = pointer(description, np.int64), pointer(scratch, np.int64)
        length, block, groups, width = rows[LENGTH], rows[BLOCK], header[GROUPS], header[WIDTH]
        for r in range(count):
            row = pointer(header[WEIGHTS] + r * width, np.int8)
            copy(rows, rows[CODES] + (first + r) * rows[PITCH], row)
            scales, square = advance(pointer(rows[SCALES], scale), (first + r) * rows[SCALE_PITCH]), 0.0
            for g in range(groups):
                start, stop, factor = g * block, min(length, g * block + block), factor_of(scales[g])
                bias = 0 if multiplies_signed() else 128 * total_of(row, start, stop)
                pointer(header[BIASES], np.int32)[r * groups + g] = bias
                pointer(header[FACTORS], np.float32)[r * groups + g] = factor
                if norms:
                    square += np.float64(factor) * factor * square_of(row, start, stop)
            if norms:
                pointer(norms, np.float32)[r] = math.sqrt(square)
            outliers, listed = advance(pointer(header[OUTLIERS], np.int32), r * width), 0
            for line in range(0, length if bits == 8 and saturates() else 0, LINE):
                pairs = crowded_pairs(load_lanes(row, line, LINE, LINE))
                while pairs:
                    i = line + 2 * lowest_bit(pairs) + 1
                    outliers[2 * listed], outliers[2 * listed + 1] = i >> 2, (row[i] & 255) << 8 * (i & 3)
                    row[i], listed, pairs = 0, listed + 1, pairs & pairs - 1
            pointer(header[OUTLIER_COUNTS], np.int32)[r] = listed

    return load


@native.direct
def multiplier() -> Function:
    """Return the function that multiplies `count` loaded rows by a panel, and stores float32 at `SUMS`."""
    per_load = quads_per_load()
    # The accumulators of a tile, which are `lanes` wide and `tallest` rows high, must fit in the registers.
    if tuning.register_bytes() == 64:
        lanes, tallest = LANES, 6
    elif tuning.is_arm():
        lanes, tallest = LANES // 4, 4
    else:
        lanes, tallest = LANES // 2, 3

    @jitable
    def add_product(total: Scalar, panel: int, quad: Scalar, width: int) -> Scalar:
        line = load_lanes(pointer(panel, np.uint8), 0, 4 * width, 4 * width)
        return add_quads(total, line, view_lanes(splat(quad, width), np.int8))

    @jitable
    def tile(sums: Sequence[Scalar], panel: int, weights: int, pitch: int, quads: int) -> Sequence[Scalar]:
        starts = [pointer(weights + r * pitch, np.int32) for r in range(len(sums))]
        for first in range(0, quads, per_load):  # quads past the end of a row are zeros
            quads_of_rows = [load_lanes(starts[r], first, per_load, per_load) for r in range(len(sums))]
            for k in unrolled_range(per_load):
                line = panel + (first + k) * 4 * LANES
                sums = [
                    add_product(sums[r], line, some_lanes(quads_of_rows[r], k, 1), lanes)
                    for r in range(len(sums))
                ]
        return sums

    @jitable
    def sweep(
        totals: Pointer, panel: int, weights: int, pitch: int, quads: int, adds: bool, rows: int
    ) -> None:
        for lane in range(0, LANES, lanes):
            sums = [splat(np.int32(0), lanes) for _ in range(rows)]
            if adds:
                sums = [load_lanes(totals, r * LANES + lane, lanes, lanes) for r in range(rows)]
            sums = tile(sums, panel + 4 * lane, weights, pitch, quads)
            for r in unrolled_range(rows):
                store_lanes(totals, r * LANES + lane, lanes, sums[r])

    def multiply(description: int, scratch: int, count: int, panel: int) -> None:
        header, step = pointer(scratch, np.int64), (pointer(description, np.int64)[BLOCK] + 3) // 4
        groups, width, totals = header[GROUPS], header[WIDTH], pointer(header[TOTALS], np.int32)
        counts, all_sums = pointer(header[OUTLIER_COUNTS], np.int32), pointer(header[SUMS], np.float32)
        biases, factors = pointer(header[BIASES], np.int32), pointer(header[FACTORS], np.float32)
        height = 2 if tallest == 3 and saturates() else tallest  # without VNNI, products need registers too
        for g in range(groups):
            first, stop = g * step, min(header[QUADS], g * step + step)
            for quad in range(first, stop, DEPTH_BLOCK):
                part, quads = panel + quad * 4 * LANES, min(DEPTH_BLOCK, stop - quad)
                for top in range(0, count, height):
                    weights = header[WEIGHTS] + top * width + 4 * quad
                    sweep(advance(totals, top * LANES), part, weights, width, quads, quad > first, height)
            for r in range(count):
                line = load_lanes(totals, r * LANES, LANES, LANES)
                if saturates():
                    outliers = advance(pointer(header[OUTLIERS], np.int32), r * width)
                    # `counts[CHUNK + r]` is how many of the row's outliers the earlier groups have used.
                    k = counts[CHUNK + r] * (g > 0)
                    while k < counts[r] and outliers[2 * k] < stop:
                        line = add_product(
                            line, panel + outliers[2 * k] * 4 * LANES, outliers[2 * k + 1], LANES
                        )
                        k = k + 1
                    counts[CHUNK + r] = k
                sums = np.float32(np.int32(line - biases[r * groups + g])) * factors[r * groups + g]
                if g > 0:
                    sums += load_lanes(all_sums, r * LANES, LANES, LANES)
                store_lanes(all_sums, r * LANES, LANES, sums)

    return multiply
