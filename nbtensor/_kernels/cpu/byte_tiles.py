"""Exact integer products of many int8 vectors with quantized rows, which `linear` and `nearest` share.

The vectors are packed into panels, one to a lane. The rows need no packing: a chunk of them is copied to the
cache as signed bytes, and broadcast four at a time. Where the processor would saturate on a pair of them, one
is taken out of the row and added afterwards, which is rare enough to cost little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, int32, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import BLOCK, CODES, LENGTH, PITCH, SCALE_PITCH, SCALES
from nbtensor._kernels.cpu.coded_dots import RUN, quads_per_load, staged_run
from nbtensor._kernels.cpu.move import LINE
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
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, spread, store_lanes, transposed_lanes

LANES = 64  # vectors in a panel
CHUNK = 48  # rows, a multiple of the height of any tile
SWEEP = 96  # quads of a panel, which stay in the first-level cache while the chunk passes
LONGEST_GROUP = 1 << 16  # whose sums fit 32 bits
SIDE = 8  # of the squares of quads that are transposed in registers

# A thread's scratch starts with these words. The first seven are addresses within it.
WEIGHTS, TOTALS, SUMS, BIASES, FACTORS, MOVED, COUNTS, WIDTH, GROUPS, QUADS, HEADER = range(11)


def suits(rows: CodedRows) -> bool:
    """Whether their levels are integers, in groups that whole vectors cover."""
    whole = rows.block == rows.length or rows.block % RUN == 0
    return rows.scheme.integer_flip is not None and whole and rows.block <= LONGEST_GROUP


def panels_of(codes: Array) -> Array:
    """The rows of a contiguous matrix of int8 from -127 on, as (panel, quad, lane) of four bytes each.

    Unless the processor `multiplies_signed`, 128 is added to them, and `BIASES` take that out of the sums.
    """
    (many, length), count = codes.shape, -(-len(codes) // LANES)
    panels = buffer_pool.empty((count, -(-length // RUN) * SIDE, LANES), int32)
    tasks = tuning.task_count(codes.size // 8, count)
    _PACK.run(tasks, codes, panels, many, length, count, tasks)
    return panels


def _pack(task: int, codes: Pointer, panels: Pointer, many: int, length: int, count: int, tasks: int) -> None:
    """Spare lanes repeat the last vector. Spare quads hold anything, since they meet zeros."""
    runs, flip = (length + RUN - 1) // RUN, 0 if multiplies_signed() else 128
    for vector in range(count * task // tasks * LANES, count * (task + 1) // tasks * LANES, SIDE):
        starts = [advance(codes, min(vector + r, many - 1) * length) for r in range(SIDE)]
        out = advance(panels, vector // LANES * runs * SIDE * LANES + vector % LANES)
        for run in range(runs):
            some = min(RUN, length - run * RUN)
            raised = [np.uint8(load_lanes(starts[r], run * RUN, some, RUN) ^ flip) for r in range(SIDE)]
            quads = transposed_lanes([view_lanes(raised[r], np.int32) for r in range(SIDE)])
            for k in unrolled_range(SIDE):
                store_lanes(out, (run * SIDE + k) * LANES, SIDE, quads[k])


_PACK = Kernel(_pack, compiler=native.DIRECT)


def scratch_for(rows: CodedRows) -> Scratch:
    width, groups = (rows.length + 2 * LINE - 1) & -LINE, -(-rows.length // rows.block)
    return Scratch(int64, (LINE * 16 + CHUNK * (5 * width + 8 * LANES + 8 * groups + 8)) // 8)


@jitable
def begin(rows: Pointer, own: Pointer) -> None:
    """Lay out the scratch."""
    width, groups = (rows[LENGTH] + 2 * LINE - 1) & -LINE, (rows[LENGTH] + rows[BLOCK] - 1) // rows[BLOCK]
    own[WIDTH], own[GROUPS], own[QUADS] = width, groups, (rows[LENGTH] + 3) // 4
    own[WEIGHTS] = address_of(own) + 2 * LINE
    own[TOTALS] = own[WEIGHTS] + CHUNK * width
    own[SUMS] = own[TOTALS] + CHUNK * LANES * 4
    own[BIASES] = own[SUMS] + CHUNK * LANES * 4
    own[FACTORS] = own[BIASES] + CHUNK * groups * 4
    own[MOVED] = own[FACTORS] + CHUNK * groups * 4  # for each row, pairs of a quad's number and its bytes
    own[COUNTS] = own[MOVED] + CHUNK * width * 4


@native.direct
def loader(scheme: Scheme) -> Function:
    """The function that takes in `count` rows from `first` on, and puts their norms at `norms`, if not 0."""
    bits, distance, high_first, flip = (
        scheme.bits,
        scheme.pair_distance,
        scheme.high_first,
        scheme.integer_flip,
    )
    scale, factor_of, size = (
        in_memory(scheme.scale).type,
        scalar_function(scheme.from_scale),
        scheme.bytes_for(RUN),
    )

    @jitable
    def levels(start: int) -> Scalar:
        if bits == 8:
            return load_lanes(pointer(start, np.int8), 0, RUN, RUN)
        return np.int8((load_codes(start, bits, distance, high_first) ^ flip) - (1 << bits - 1))

    @jitable
    def copy(rows: Pointer, codes: int, row: Pointer) -> None:
        """As signed bytes, with zeros to the end of a line."""
        whole, pitch = rows[LENGTH] // RUN, rows[PITCH]
        for run in range(whole):
            prefetch(codes + run * size + CHUNK * pitch)
            store_lanes(row, run * RUN, RUN, levels(codes + run * size))
        store_lanes(row, whole * RUN, LINE, spread(np.int8(0), LINE))
        if whole * RUN < rows[LENGTH]:
            last = levels(staged_run(codes + whole * size, pitch - whole * size))
            store_lanes(row, whole * RUN, RUN, select(first_lanes(rows[LENGTH] - whole * RUN, RUN), last, 0))

    @jitable
    def total_of(row: Pointer, first: int, stop: int) -> Scalar:
        earlier = later = spread(np.int32(0), RUN // 4)  # two sums take turns, so neither waits
        for i in range(first, stop, RUN):
            earlier, later = later, add_quads(earlier, spread(np.uint8(1), RUN), load_lanes(row, i, RUN, RUN))
        return fold_lanes(np.int32(earlier + later), "add")

    @jitable
    def square_of(row: Pointer, first: int, stop: int) -> Scalar:
        squares = spread(np.float32(0), RUN)
        for i in range(first, stop, RUN):
            x = np.float32(load_lanes(row, i, RUN, RUN))
            squares = fma(x, x, squares)
        return fold_lanes(squares, "add")

    def load(description: int, scratch: int, first: int, count: int, norms: int) -> None:
        rows, own = pointer(description, np.int64), pointer(scratch, np.int64)
        length, block, groups, width = rows[LENGTH], rows[BLOCK], own[GROUPS], own[WIDTH]
        for r in range(count):
            row = pointer(own[WEIGHTS] + r * width, np.int8)
            copy(rows, rows[CODES] + (first + r) * rows[PITCH], row)
            scales, square = advance(pointer(rows[SCALES], scale), (first + r) * rows[SCALE_PITCH]), 0.0
            for g in range(groups):
                start, stop, factor = g * block, min(length, g * block + block), factor_of(scales[g])
                bias = 0 if multiplies_signed() else 128 * total_of(row, start, stop)
                pointer(own[BIASES], np.int32)[r * groups + g] = bias
                pointer(own[FACTORS], np.float32)[r * groups + g] = factor
                if norms:
                    square += np.float64(factor) * factor * square_of(row, start, stop)
            if norms:
                pointer(norms, np.float32)[r] = math.sqrt(square)
            moved, many = advance(pointer(own[MOVED], np.int32), r * width), 0
            for line in range(0, length if bits == 8 and saturates() else 0, LINE):
                pairs = crowded_pairs(load_lanes(row, line, LINE, LINE))
                while pairs:
                    i = line + 2 * lowest_bit(pairs) + 1
                    moved[2 * many], moved[2 * many + 1] = i >> 2, (row[i] & 255) << 8 * (i & 3)
                    row[i], many, pairs = 0, many + 1, pairs & pairs - 1
            pointer(own[COUNTS], np.int32)[r] = many

    return load


@native.direct
def multiplier() -> Function:
    """The function that leaves the float32 products of `count` loaded rows with a panel at `SUMS`."""
    is_wide, is_arm = tuning.register_bytes() == 64, tuning.is_arm()
    lanes, together = LANES if is_wide else LANES // 4 if is_arm else LANES // 2, quads_per_load()

    @jitable
    def added(total: Scalar, panel: int, quad: Scalar, width: int) -> Scalar:
        line = load_lanes(pointer(panel, np.uint8), 0, 4 * width, 4 * width)
        return add_quads(total, line, view_lanes(spread(quad, width), np.int8))

    @jitable
    def tile(sums: Sequence[Scalar], panel: int, weights: int, pitch: int, quads: int) -> Sequence[Scalar]:
        starts = [pointer(weights + r * pitch, np.int32) for r in range(len(sums))]
        for first in range(0, quads, together):  # any beyond the end of a row are zeros
            held = [load_lanes(starts[r], first, together, together) for r in range(len(sums))]
            for k in unrolled_range(together):
                line = panel + (first + k) * 4 * LANES
                sums = [added(sums[r], line, some_lanes(held[r], k, 1), lanes) for r in range(len(sums))]
        return sums

    @jitable
    def sweep(
        totals: Pointer, panel: int, weights: int, pitch: int, quads: int, adds: bool, rows: int
    ) -> None:
        for lane in range(0, LANES, lanes):
            sums = [spread(np.int32(0), lanes) for _ in range(rows)]
            if adds:
                sums = [load_lanes(totals, r * LANES + lane, lanes, lanes) for r in range(rows)]
            sums = tile(sums, panel + 4 * lane, weights, pitch, quads)
            for r in unrolled_range(rows):
                store_lanes(totals, r * LANES + lane, lanes, sums[r])

    def multiply(description: int, scratch: int, count: int, panel: int) -> None:
        own, step = pointer(scratch, np.int64), (pointer(description, np.int64)[BLOCK] + 3) // 4
        groups, width, totals = own[GROUPS], own[WIDTH], pointer(own[TOTALS], np.int32)
        counts, all_sums = pointer(own[COUNTS], np.int32), pointer(own[SUMS], np.float32)
        biases, factors = pointer(own[BIASES], np.int32), pointer(own[FACTORS], np.float32)
        height = (
            6 if is_wide else 4 if is_arm else 2 if saturates() else 3
        )  # rows whose sums fit the registers
        for g in range(groups):
            first, stop = g * step, min(own[QUADS], g * step + step)
            for quad in range(first, stop, SWEEP):
                part, quads = panel + quad * 4 * LANES, min(SWEEP, stop - quad)
                for top in range(0, count, height):
                    weights = own[WEIGHTS] + top * width + 4 * quad
                    sweep(advance(totals, top * LANES), part, weights, width, quads, quad > first, height)
            for r in range(count):
                line = load_lanes(totals, r * LANES, LANES, LANES)
                if saturates():
                    moved, k = advance(pointer(own[MOVED], np.int32), r * width), counts[CHUNK + r] * (g > 0)
                    while k < counts[r] and moved[2 * k] < stop:
                        line, k = (
                            added(line, panel + moved[2 * k] * 4 * LANES, moved[2 * k + 1], LANES),
                            k + 1,
                        )
                    counts[CHUNK + r] = k
                sums = np.float32(np.int32(line - biases[r * groups + g])) * factors[r * groups + g]
                if g > 0:
                    sums += load_lanes(all_sums, r * LANES, LANES, LANES)
                store_lanes(all_sums, r * LANES, LANES, sums)

    return multiply
