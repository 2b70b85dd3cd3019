"""Products of many vectors with quantized rows, in register tiles.

A task decodes a few rows into panels in the cache, one row to a lane, and multiplies a batch of vectors by
them. For int8 vectors the panels hold bytes, four to a lane, with the rows' scales after each run.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import coded_dots, register_tile, tuning
from nbtensor._kernels.cpu.coded import (
    BLOCK,
    CODES,
    OFFSETS,
    PITCH,
    QUADS,
    ROWS,
    RUN,
    SCALE_PITCH,
    SCALES,
    descriptor_of,
)
from nbtensor._kernels.cpu.coded_dots import levels_of, padded_to_runs, quads_per_load
from nbtensor._kernels.layout import even_part_size, round_up
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import dot_quads, load_codes, some_lanes, view_lanes
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, pointer, prefetch
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes, transposed_lanes

SIDE = 8  # rows that are decoded together, and transposed in registers
PANELS = 2  # panels that a vector is multiplied by while it is in L1
DEPTH_BLOCK = 24  # the most runs in a panel; more would push the panels out of the cache
BATCH = 384  # vectors for which the rows are decoded once


class _TileShape(NamedTuple):
    """A tile multiplies `height` vectors by `width` rows, with `parts` accumulators for each vector.

    One run of a panel takes `size` 32-bit words.
    """

    height: int
    width: int
    parts: int
    size: int

    @staticmethod
    def of(int8_input: bool) -> _TileShape:
        if int8_input:
            return _TileShape(4, 2 * SIDE, 2, (QUADS + 1) * 2 * SIDE)
        return _TileShape(register_tile.ROWS, width := register_tile.width_for(float32), 1, RUN * width)


def suits(rows: CodedRows) -> bool:
    """Whether the rows are stored in whole runs, each with one scale."""
    return coded_dots.suits(rows) and rows.codes.shape[1] % rows.scheme.bytes_for(RUN) == 0


def multiply(x: Array, rows: CodedRows, steps: Array | None = None) -> Array:
    """Return `x @ rows.T`, for the operands of `coded_dots.multiply`.

    With `steps`, rows must have no offsets.
    """
    x = padded_to_runs(x)
    count = len(rows.codes)
    int8_input = steps is not None
    tile = _TileShape.of(int8_input)
    runs = x.shape[1] // RUN
    out = buffer_pool.empty((len(x), count), float32)
    sweep = even_part_size(runs, DEPTH_BLOCK)
    batch = round_up(even_part_size(len(x), BATCH), tile.height)
    units = -(-count // (PANELS * tile.width)) * -(-len(x) // batch)
    tasks = tuning.task_count(out.size * runs, units)
    steps = x if steps is None else steps
    arrays = descriptor_of(rows), x, steps, out, Scratch(float32, PANELS * sweep * tile.size)
    pack = _packer(rows.scheme, rows.offset is not None, int8_input)
    _kernel(int8_input).run(tasks, *arrays, pack, len(x), batch, runs, sweep, steps.shape[1], units, tasks)
    return out


@native.direct
def _packer(scheme: Scheme, shifted: bool, int8_input: bool) -> Function:
    """Return the function that fills a panel with `runs` runs from `first`, of the rows from `top` on."""
    scale = in_memory(scheme.scale).type
    factor_of = scalar_function(scheme.from_scale)
    levels = levels_of(scheme)
    bits = scheme.bits
    distance = scheme.pair_distance
    high_first = scheme.high_first
    flip = scheme.integer_flip
    (_, width, _, size), run_bytes = _TileShape.of(int8_input), scheme.bytes_for(RUN)

    @jitable
    def quads(codes: int) -> Scalar:
        if bits == 8:
            return load_lanes(pointer(codes, np.float32), 0, QUADS, QUADS)
        biased = load_codes(codes, bits, distance, high_first) ^ flip
        return view_lanes(np.int8(biased - (1 << bits - 1)), np.float32)

    @jitable
    def values(rows: Pointer, codes: int, group: int, factor: Scalar) -> Scalar:
        if shifted:
            return fma(levels(codes), factor, pointer(rows[OFFSETS], np.float32)[group])
        return levels(codes) * factor

    @jitable
    def store_square(out: Pointer, lines: Sequence[Scalar], first: int) -> None:
        terms = transposed_lanes([some_lanes(lines[r], first, SIDE) for r in range(SIDE)])
        for k in unrolled_range(SIDE):
            store_lanes(out, (first + k) * width, SIDE, terms[k])

    def pack(description: int, panel: int, top: int, first: int, runs: int) -> None:
        rows = pointer(description, np.int64)
        runs_per_group, scales = (rows[BLOCK] + RUN - 1) // RUN, pointer(rows[SCALES], scale)
        for lane in range(0, width, SIDE):
            indices = [min(top + lane + r, rows[ROWS] - 1) for r in range(SIDE)]
            starts = [rows[CODES] + indices[r] * rows[PITCH] for r in range(SIDE)]
            for run in range(first, first + runs):
                out = advance(pointer(panel, np.float32), (run - first) * size + lane)
                codes = [starts[r] + run * run_bytes for r in range(SIDE)]
                groups = [indices[r] * rows[SCALE_PITCH] + run // runs_per_group for r in range(SIDE)]
                factors = [factor_of(scales[groups[r]]) for r in range(SIDE)]
                for r in unrolled_range(SIDE):
                    prefetch(codes[r] + SIDE * rows[PITCH])
                if int8_input:
                    store_square(out, [quads(codes[r]) for r in range(SIDE)], 0)
                    for r in unrolled_range(SIDE):
                        out[QUADS * width + r] = factors[r]
                else:
                    lines = [values(rows, codes[r], groups[r], factors[r]) for r in range(SIDE)]
                    for start in unrolled_range(0, RUN, SIDE):
                        store_square(out, lines, start)

    return pack


@jitable
def _integer_tile(
    sums: Sequence[Scalar], starts: Sequence[Pointer], steps: Sequence[Pointer], stride: int, panel: Pointer,
    runs: int, per_load: int,
) -> Sequence[Scalar]:  # fmt: skip
    """Add int8 vectors times a panel to `sums`. Each run is summed in int32, and then scaled to float32."""
    words = [pointer(address_of(starts[m]), np.int32) for m in range(len(starts))]
    for run in range(runs):
        totals = [splat(np.int32(0), SIDE) for _ in range(len(sums))]
        for first in range(run * QUADS, run * QUADS + QUADS, per_load):
            loaded = [load_lanes(words[m], first, per_load, per_load) for m in range(len(starts))]
            for quad in unrolled_range(per_load):
                lines = [view_lanes(load_lanes(panel, part * SIDE, SIDE, SIDE), np.int8) for part in range(2)]
                fours = [splat(some_lanes(loaded[m], quad, 1), SIDE) for m in range(len(starts))]
                dots = [dot_quads(lines[k % 2], view_lanes(fours[k // 2], np.int8)) for k in range(len(sums))]
                totals = [np.int32(totals[k] + dots[k]) for k in range(len(sums))]
                panel = advance(panel, 2 * SIDE)
        scales = [
            load_lanes(panel, k % 2 * SIDE, SIDE, SIDE) * steps[k // 2][run * stride]
            for k in range(len(sums))
        ]
        sums = [fma(np.float32(totals[k]), scales[k], sums[k]) for k in range(len(sums))]
        panel = advance(panel, 2 * SIDE)
    return sums


@functools.cache
def _kernel(int8_input: bool) -> Kernel:
    height, width, parts, size = _TileShape.of(int8_input)
    lanes = width // parts
    multiply_floats = register_tile.multiply_tile
    per_load = quads_per_load()

    @jitable
    def store(out: Pointer, pitch: int, sums: Sequence[Scalar], vectors: int, count: int, adds: bool) -> None:
        for k in unrolled_range(len(sums)):
            at = k // parts * pitch + k % parts * lanes
            valid = min(lanes, count - k % parts * lanes)
            total = sums[k]
            if k // parts < vectors and valid > 0:
                if adds:
                    total += load_lanes(out, at, valid, lanes)
                store_lanes(out, at, valid, total)

    def run(
        task: int, rows: ConstPointer, x: Pointer, steps: Pointer, out: Pointer, panels: Pointer, pack: int,
        n_vectors: int, batch: int, runs: int, sweep: int, step_pitch: int, units: int, tasks: int,
    ) -> None:  # fmt: skip
        count, stride = rows[ROWS], np.int64(step_pitch > 1)
        blocks = (count + PANELS * width - 1) // (PANELS * width)
        zeros = [splat(np.float32(0), lanes) for _ in range(height * parts)]
        for unit in range(units * task // tasks, units * (task + 1) // tasks):
            top, begin = unit % blocks * PANELS * width, unit // blocks * batch
            used = min(PANELS, (count - top + width - 1) // width)
            for first in range(0, runs, sweep):
                depth = min(sweep, runs - first)
                for p in range(used):
                    panel = advance(panels, p * sweep * size)
                    call(pack, address_of(rows), address_of(panel), top + p * width, first, depth)
                for vector in range(begin, min(n_vectors, begin + batch), height):
                    indices = [min(vector + m, n_vectors - 1) for m in range(height)]
                    starts = [advance(x, (indices[m] * runs + first) * RUN) for m in range(height)]
                    factors = [
                        advance(steps, indices[m] * step_pitch + first * stride) for m in range(height)
                    ]
                    for p in range(used):
                        panel, row = advance(panels, p * sweep * size), top + p * width
                        if int8_input:
                            sums = _integer_tile(zeros, starts, factors, stride, panel, depth, per_load)
                        else:
                            sums = multiply_floats(zeros, starts, 1, panel, width, depth * RUN, width)
                        store(
                            advance(out, vector * count + row),
                            count,
                            sums,
                            n_vectors - vector,
                            count - row,
                            first > 0,
                        )

    return Kernel(run, (int8_input,), native.DIRECT)
