"""Dot products of a few vectors with quantized rows, which read the codes once at memory bandwidth.

A few rows are processed together, a run of 32 codes at a time, so that they share the loads of the vectors
and their accumulators hide each other's latency. The codes are converted to floats, or multiplied by int8
vectors, in registers. `int8_input` selects the latter, and `steps` are then the scales of the vectors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import elementwise, nibble_dots, tuning
from nbtensor._kernels.cpu.coded import (
    BLOCK,
    CODES,
    LENGTH,
    OFFSETS,
    PITCH,
    QUADS,
    ROWS,
    RUN,
    SCALE_PITCH,
    SCALES,
    descriptor_of,
)
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import even_part_size
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import (
    dot_quads,
    load_codes,
    look_up_nibbles,
    permutes_floats,
    shuffles_bytes,
    some_lanes,
)
from nbtensor._runtime.hints import unlikely, unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, on_stack, pointer, prefetch
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, scheduling_barrier, splat

MAX_VECTORS = 4  # vectors that are multiplied in one pass over the rows
PREFETCH_DISTANCE = 512  # bytes beyond the next tile of rows


def suits(rows: CodedRows) -> bool:
    """Whether every run of codes lies within one group, and so has one scale."""
    return rows.block == rows.length or rows.block % RUN == 0


def multiply(x: Array, rows: CodedRows, steps: Array | None = None) -> Array:
    """Return `x @ rows.T`, for a contiguous matrix of float32, or of int8 with no -128.

    An int8 matrix needs rows with integer levels, and `steps`: a scale for each run of each vector, or if the
    scheme has no fixed blocks, one for each vector.
    """
    x, count, vectors = padded_to_runs(x), len(rows.codes), even_part_size(len(x), MAX_VECTORS)
    out = buffer_pool.empty((len(x), count), float32)
    kernel = _kernel(rows.scheme, rows.offset is not None, steps is not None, vectors)
    tasks = tuning.task_count(count * rows.length, -(-count // _height(vectors)))
    steps = x if steps is None else steps
    kernel.run(tasks, descriptor_of(rows), x, steps, out, *x.shape, steps.shape[1], tasks)
    return out


def padded_to_runs(x: Array) -> Array:
    """Pad each vector with zeros to a whole number of runs."""
    return elementwise.padded(x, (len(x), x.shape[1] + padding)) if (padding := -x.shape[1] % RUN) else x


def quads_per_load() -> int:
    """Return how many quads of a tile's broadcast operand to load at once.

    x86 broadcasts as it loads, whereas Arm broadcasts from a lane of a register.
    """
    return 4 if tuning.is_arm() else 1


def float_lanes(sums: int) -> int:
    """Return the width of each of `sums` float accumulators.

    On Arm a few accumulators get two registers each, which hides latency. Many would spill, so they get one.
    """
    return max(4 if tuning.is_arm() and sums > 4 else 8, tuning.register_bytes() // 4)


def _height(vectors: int) -> int:
    """Return the number of rows in a tile, whose accumulators and scales must fit in the registers."""
    return 4 if vectors < 3 else 2


@functools.cache
def levels_of(scheme: Scheme) -> Function:
    """Return the function that loads the run at an address as a vector of float levels."""
    bits, distance, high_first = scheme.bits, scheme.pair_distance, scheme.high_first
    code, level = scheme.code.type, scheme.level

    @jitable
    def levels(address: int) -> Scalar:
        if bits == 8:
            return level(load_lanes(pointer(address, code), 0, RUN, RUN))
        if bits == 4 and shuffles_bytes():
            return look_up_nibbles(level(np.uint8(lane_numbers(16))), address, distance, high_first)
        return level(load_codes(address, bits, distance, high_first))

    return levels


@functools.cache
def values_of(scheme: Scheme, shifted: bool) -> Function:
    """Return the function that loads a run's levels, times a scale and plus any offset.

    Where one register holds the table of 16 levels, it scales that table instead of each value.
    """
    bits, distance, high_first = scheme.bits, scheme.pair_distance, scheme.high_first
    level, levels = scheme.level, levels_of(scheme)

    @jitable
    def values(address: int, scale: Scalar, offset: Scalar) -> Scalar:
        if bits == 4 and permutes_floats():
            table, factor = level(np.uint8(lane_numbers(16))), some_lanes(splat(scale, RUN), 0, 16)
            table = fma(table, factor, offset) if shifted else table * factor
            return look_up_nibbles(table, address, distance, high_first)
        return fma(levels(address), scale, offset) if shifted else levels(address) * scale

    return values


@jitable
def _add_products(total: Scalar, a: Scalar, b: Scalar, start: int, width: int) -> Scalar:
    """Add the products of two runs to `total`, `width` lanes at a time, from lane `start` on."""
    for first in unrolled_range(start, RUN, width):
        total = fma(some_lanes(a, first, width), some_lanes(b, first, width), total)
    return total


# A `term` function adds the product of a run of codes and a run of a vector, `line`, to the lanes of `total`.


def _float_term(scheme: Scheme, shifted: bool, width: int, scales_last: bool) -> Function:
    levels, values = levels_of(scheme), values_of(scheme, shifted)

    @jitable
    def term(total: Scalar, codes: int, scale: Scalar, offset: Scalar, line: Scalar, step: Scalar) -> Scalar:
        if scales_last:
            run_levels = levels(codes)
            first = some_lanes(run_levels, 0, width) * some_lanes(line, 0, width)
            return scheduling_barrier(
                fma(_add_products(first, run_levels, line, width, width), some_lanes(scale, 0, width), total)
            )
        return _add_products(total, values(codes, scale, offset), line, 0, width)

    return term


@jitable
def _narrow_sums(sums: Scalar, width: int) -> Scalar:
    """Reduce the `QUADS` int32 sums of a run to `width` lanes."""
    return sums if width == QUADS else np.int32(some_lanes(sums, 0, width) + some_lanes(sums, width, width))


def _integer_term(scheme: Scheme, shifted: bool, width: int) -> Function:
    bits, distance, high_first = scheme.bits, scheme.pair_distance, scheme.high_first
    flip, zero = scheme.integer_flip, 1 << scheme.bits - 1

    @jitable
    def term(total: Scalar, codes: int, scale: Scalar, offset: Scalar, line: Scalar, step: Scalar) -> Scalar:
        if bits == 8:
            sums = dot_quads(load_lanes(pointer(codes, np.int8), 0, RUN, RUN), line)
        else:
            biased = np.uint8(load_codes(codes, bits, distance, high_first) ^ flip)
            sums = np.int32(dot_quads(biased, line) - dot_quads(splat(np.uint8(zero), RUN), line))
        if shifted:
            vector_sums = _narrow_sums(dot_quads(splat(np.uint8(1), RUN), line), width)
            total = fma(np.float32(vector_sums), offset * step, total)
        return fma(np.float32(_narrow_sums(sums, width)), some_lanes(scale, 0, width) * step, total)

    return term


@jitable
def zero_padded_run(start: int, count: int) -> int:
    """Copy `count` bytes to a zero-padded run on the stack, and return its address."""
    run = on_stack(np.uint8, RUN)
    for i in range(RUN):
        run[i] = pointer(start, np.uint8)[i] if i < count else 0
    return address_of(run)


def _tile(
    scheme: Scheme, shifted: bool, vectors: int, width: int, term: Function, spans: Any = None
) -> Function:
    """Return the function that computes the dot product of each of a tile's rows with each vector, row-major.

    `spans`, if given, is a faster function for all but the last few runs.
    """
    scale, factor_of = in_memory(scheme.scale).type, scalar_function(scheme.from_scale)
    height = _height(vectors)
    size = scheme.bytes_for(RUN)
    is_fixed = scheme.fixed_blocks
    scale_size = scheme.scale.itemsize
    span = nibble_dots.span_of_runs()
    has_spans = spans is not None

    @jitable
    def add_run(
        sums: Sequence[Scalar], codes: Sequence[int], scales: Sequence[Scalar], offsets: Sequence[Scalar],
        x: Pointer, runs: int, steps: Pointer, step_pitch: int, run: int,
    ) -> Sequence[Scalar]:  # fmt: skip
        lines = [load_lanes(x, (m * runs + run) * RUN, RUN, RUN) for m in range(vectors)]
        run_steps = [steps[m * step_pitch + run * (step_pitch > 1)] for m in range(vectors)]
        return [
            term(
                sums[k], codes[k // vectors], scales[k // vectors], offsets[k // vectors],
                lines[k % vectors], run_steps[k % vectors],
            )
            for k in range(len(sums))
        ]  # fmt: skip

    @jitable
    def tile(
        rows: Pointer, indices: Sequence[int], x: Pointer, steps: Pointer, step_pitch: int
    ) -> Sequence[Scalar]:
        pitch, runs = rows[PITCH], (rows[LENGTH] + RUN - 1) // RUN
        starts = [rows[CODES] + indices[r] * pitch for r in range(height)]
        groups = [indices[r] * rows[SCALE_PITCH] for r in range(height)]
        sums = [splat(np.float32(0), width) for _ in range(height * vectors)]
        # With fixed blocks a group is one run, and the loop over its runs compiles to nothing.
        runs_per_group = 1 if is_fixed else (rows[BLOCK] + RUN - 1) // RUN
        prefetched = starts[0] + height * pitch + PREFETCH_DISTANCE
        all_scales, all_offsets = pointer(rows[SCALES], scale), pointer(rows[OFFSETS], np.float32)
        done = runs // span * span if has_spans else 0
        if has_spans:
            sums, all_scales = spans(rows, indices, x, steps, step_pitch), advance(all_scales, done)
        else:
            for line in range(0, height * rows[SCALE_PITCH] * scale_size, LINE):
                prefetch(address_of(advance(all_scales, groups[0] + 2 * height * rows[SCALE_PITCH])) + line)
        for first in range(done, runs, runs_per_group):
            scales = [factor_of(splat(all_scales[groups[r]], RUN)) for r in range(height)]
            offsets = [all_offsets[groups[r]] if shifted else 0 for r in range(height)]
            all_scales, all_offsets = advance(all_scales, 1), advance(all_offsets, 1)
            run, stop = first, min(first + runs_per_group, pitch // size)
            while is_fixed or run < stop:
                for line in unrolled_range(0, height * size, LINE):
                    prefetch(prefetched + run * height * size + line)
                codes = [starts[r] + run * size for r in range(height)]
                sums, run = add_run(sums, codes, scales, offsets, x, runs, steps, step_pitch, run), run + 1
                if is_fixed:
                    break
            if not is_fixed and run < min(first + runs_per_group, runs):
                codes = [zero_padded_run(starts[r] + run * size, pitch - run * size) for r in range(height)]
                sums = add_run(sums, codes, scales, offsets, x, runs, steps, step_pitch, run)
        return [fold_lanes(sums[k], "add") for k in range(len(sums))]

    return tile


@functools.cache
def _kernel(scheme: Scheme, shifted: bool, int8_input: bool, vectors: int) -> Kernel:
    """Return the kernel that takes each tile of rows through all the vectors, `vectors` at a time.

    With one float vector, the scale is applied after each run is summed, which saves multiplications. If such
    a sum overflows, the tile is computed again with the scale applied to the levels.
    """
    height = _height(vectors)
    width = nibble_dots.sum_lanes() if int8_input else float_lanes(height * vectors)
    term = _integer_term(scheme, shifted, width) if int8_input else _float_term(scheme, shifted, width, False)
    scales_last = vectors == 1 and not (int8_input or shifted)
    has_spans = int8_input and scheme.bits == 4 and scheme.fixed_blocks
    spans = nibble_dots.tile_for(scheme, height, vectors, PREFETCH_DISTANCE) if has_spans else None
    safe_tile = _tile(scheme, shifted, vectors, width, term, spans)
    fast_tile = (
        _tile(scheme, False, 1, width, _float_term(scheme, False, width, True)) if scales_last else safe_tile
    )

    def run(
        task: int, rows: ConstPointer, x: Pointer, steps: Pointer, out: Pointer,
        vector_count: int, pitch: int, step_pitch: int, tasks: int,
    ) -> None:  # fmt: skip
        count, tiles = rows[ROWS], (rows[ROWS] + height - 1) // height
        for tile in range(tiles * task // tasks, tiles * (task + 1) // tasks):
            indices = [min(tile * height + r, count - 1) for r in range(height)]
            for wanted in range(0, vector_count, vectors):
                first = min(wanted, vector_count - vectors)
                sums = fast_tile(
                    rows, indices, advance(x, first * pitch), advance(steps, first * step_pitch), step_pitch
                )
                if scales_last and unlikely(not abs(sums[0] + sums[1] + sums[2] + sums[3]) < math.inf):
                    sums = safe_tile(rows, indices, x, steps, step_pitch)
                for k in unrolled_range(len(sums)):
                    out[(first + k % vectors) * count + indices[k // vectors]] = sums[k]

    return Kernel(run, (scheme, shifted, int8_input, vectors), native.DIRECT)
