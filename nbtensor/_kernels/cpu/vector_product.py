"""Float dot products and matrix-vector products, alone or in stacks.

Each element is used once, so these are memory-bound, and the operands are read in memory order. That is along
the sums (dot form) if the inner dimension has unit stride, and otherwise across them (axpy form). Long sums
are split into segments by size alone, which are added in float64, so results are bitwise identical at any
thread count.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import panels, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce, round_up
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import fold_lanes, load_lanes, splat, store_lanes, sums_of_four

ACCUMULATORS = 4  # independent accumulators, which hide the latency of a multiply-add
PIECES = 32  # sums are split into segments until there are this many pieces for the threads
SEGMENT = 8  # the least work that repays a segment and its merge, in units of `tuning.task_size`
MAX_ADDITIONS = 1 << 13  # the most consecutive additions to one accumulator, which bounds rounding error
MAX_PIECE_BYTES = 1 << 17  # the most bytes of adjacent sums in a piece, which should stay in L2
BAND_BYTES = 1 << 14  # bytes of the matrix rows that are added in registers before they join those sums
MIN_LINES, MAX_LINES = 8, 256  # matrix rows in such a band
PREFETCH_DISTANCE = 1024  # bytes, or half as many in each row of a band


def plan_product(
    layouts: Layouts, shape: Shape, dtype: DType, threads: int
) -> Callable[[Array, Array], Array] | None:
    """Return the function that multiplies two stacks into `shape`, or None if their layouts do not suit."""
    (left, left_strides), (right, right_strides) = layouts
    depth, size = left[-1], dtype.itemsize
    kept = ((*left[:-1], 1), left_strides), ((*right[:-2], 1, right[-1]), right_strides)
    unit = Axis(1, (0, 0))
    *others, outer, inner = unit, unit, *coalesce(axes_of(shape, kept))
    if len(others) > 2:
        return None
    strides = [
        (outer.strides[k], inner.strides[k], term)
        for k, term in enumerate((left_strides[-1], right_strides[-2]))
    ]
    first, second = inner.strides
    is_swapped = first == 0 or (first != size and second == size)
    if is_swapped:  # the kernels take the matrix on the left
        strides.reverse()
    (_, step, term), (_, other_step, other_term) = strides
    if any(stride % size for own in strides for stride in own):
        return None
    results, width = outer.size * inner.size, ACCUMULATORS * _lanes(dtype)
    affordable = results * depth // (SEGMENT * tuning.task_size)
    if term == other_term == size:
        kernel, breadth = _along(dtype), ACCUMULATORS
        segments = min(PIECES // (outer.size * -(-inner.size // ACCUMULATORS)), affordable)
        segments = max(segments, -(-depth // (MAX_ADDITIONS * _lanes(dtype))))
        span = round_up(-(-depth // segments), width)
    elif step == size and other_step in (0, size):
        kernel = _across(dtype, other_step == 0)
        segments = min(PIECES // outer.size, affordable // 4, depth // (16 * MIN_LINES))
        segments = max(segments, -(-depth // (MAX_ADDITIONS * MIN_LINES)))
        span = round_up(-(-depth // segments), MIN_LINES)
        cuts = max(-(-threads // (outer.size * segments)), -(-inner.size * size // MAX_PIECE_BYTES))
        breadth = round_up(-(-inner.size // cuts), width)
    else:
        return None
    segments = -(-depth // span)
    pieces = segments * outer.size * -(-inner.size // breadth)
    tasks = tuning.task_count(results * depth * size // 16, min(pieces, 4 * threads))
    sizes = outer.size, inner.size, depth, span, breadth, pieces, tasks
    words, partial = (*sizes, *(stride // size for own in strides for stride in own)), (segments, results)
    merges = tuning.task_count(segments * results // 4, -(-results // width))

    def multiply(a: Array, b: Array) -> Array:
        out = buffer_pool.empty(shape, dtype)
        sums = out if segments == 1 else buffer_pool.empty(partial, dtype)
        kernel.run(tasks, sums, b if is_swapped else a, a if is_swapped else b, *words)
        if segments > 1:
            _merge(dtype).run(merges, out, sums, segments, results, merges)
        return out

    return multiply


def _lanes(dtype: DType) -> int:
    return max(4, tuning.register_bytes() // dtype.itemsize)


@functools.cache
def _along(dtype: DType) -> Kernel:
    """Return the dot-form kernel. A piece is a segment of up to `ACCUMULATORS` dot products."""
    scalar = dtype.type
    lanes = _lanes(dtype)
    read = panels.reader(dtype, dtype)

    @jitable
    def dots(x: Pointer, x_step: int, y: Pointer, y_step: int, count: int) -> Scalar:
        sums, whole = [splat(scalar(0), lanes) for _ in range(ACCUMULATORS)], count - count % lanes
        xs = [advance(x, r * x_step) for r in range(ACCUMULATORS)]
        ys = [advance(y, r * y_step) for r in range(ACCUMULATORS)]
        for k in range(0, whole, lanes):
            for r in unrolled_range(ACCUMULATORS):
                prefetch(address_of(advance(xs[r], k + ACCUMULATORS * x_step)))
            sums = [
                fma(load_lanes(xs[r], k, lanes, lanes), load_lanes(ys[r], k, lanes, lanes), sums[r])
                for r in range(ACCUMULATORS)
            ]
        if whole < count:
            prefetch(address_of(x) + PREFETCH_DISTANCE)
            prefetch(address_of(y) + PREFETCH_DISTANCE)
            rest = count - whole
            sums = [
                fma(read(xs[r], whole, rest, lanes), read(ys[r], whole, rest, lanes), sums[r])
                for r in range(ACCUMULATORS)
            ]
        return sums_of_four(sums)

    @jitable
    def dot(x: Pointer, y: Pointer, count: int) -> Scalar:
        width = ACCUMULATORS * lanes
        sums, whole = splat(scalar(0), width), count - count % width
        for k in range(0, whole, width):
            sums = fma(load_lanes(x, k, width, width), load_lanes(y, k, width, width), sums)
        if whole < count:
            sums = fma(read(x, whole, count - whole, width), read(y, whole, count - whole, width), sums)
        return fold_lanes(sums, "add")

    def run(
        task: int, out: Pointer, a: Pointer, b: Pointer, outer: int, inner: int, depth: int, span: int,
        breadth: int, pieces: int, tasks: int, a_pitch: int, a_step: int, a_term: int,
        b_pitch: int, b_step: int, b_term: int,
    ) -> None:  # fmt: skip
        groups, first = (inner + ACCUMULATORS - 1) // ACCUMULATORS, pieces * task // tasks
        start = first // groups // outer * span
        row = first // groups % outer
        column = first % groups * ACCUMULATORS
        target = advance(out, first // groups * inner)
        for _ in range(first, pieces * (task + 1) // tasks):
            x = advance(a, row * a_pitch + column * a_step + start)
            y, count = advance(b, row * b_pitch + column * b_step + start), min(span, depth - start)
            if column + ACCUMULATORS <= inner:
                store_lanes(target, column, ACCUMULATORS, dots(x, a_step, y, b_step, count))
            else:
                for r in range(inner - column):
                    target[column + r] = dot(advance(x, r * a_step), advance(y, r * b_step), count)
            column += ACCUMULATORS
            if column >= inner:
                column, row, target = 0, row + 1, advance(target, inner)
                if row == outer:
                    row, start = 0, start + span

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _across(dtype: DType, is_weighted: bool) -> Kernel:
    """Return the axpy-form kernel. A piece is a segment of `breadth` adjacent sums.

    If `is_weighted`, those sums share one vector `b`.
    """
    scalar = dtype.type
    size = dtype.itemsize
    lanes = _lanes(dtype)
    width, read = ACCUMULATORS * lanes, panels.reader(dtype, dtype)

    @jitable
    def add_line(sums: Scalar, x: Pointer, y: Pointer, count: int, wide: int) -> Scalar:
        factor = splat(y[0], wide) if is_weighted else read(y, 0, count, wide)
        return fma(read(x, 0, count, wide), factor, sums)

    @jitable
    def band(
        out: Pointer, x: Pointer, x_term: int, y: Pointer, y_term: int, lines: int, columns: int, adds: int
    ) -> None:
        whole = columns - columns % width
        for j in range(0, whole, width):
            sums, p, q = splat(scalar(0), width), advance(x, j), advance(y, 0 if is_weighted else j)
            for _ in range(lines):
                for line in unrolled_range(0, width * size, LINE):
                    prefetch(address_of(p) + line + PREFETCH_DISTANCE // 2)
                sums = add_line(sums, p, q, width, width)
                p, q = advance(p, x_term), advance(q, y_term)
            if adds:
                sums += load_lanes(out, j, width, width)
            store_lanes(out, j, width, sums)
        for j in range(whole, columns, lanes):
            count, p, q = min(lanes, columns - j), advance(x, j), advance(y, 0 if is_weighted else j)
            parts = [splat(scalar(0), lanes) for _ in range(ACCUMULATORS)]
            for _ in range(lines // ACCUMULATORS):
                for r in unrolled_range(ACCUMULATORS):
                    prefetch(address_of(advance(p, r * x_term)) + PREFETCH_DISTANCE)
                parts = [
                    add_line(parts[r], advance(p, r * x_term), advance(q, r * y_term), count, lanes)
                    for r in range(ACCUMULATORS)
                ]
                p, q = advance(p, ACCUMULATORS * x_term), advance(q, ACCUMULATORS * y_term)
            total = (parts[0] + parts[1]) + (parts[2] + parts[3])
            for k in range(lines % ACCUMULATORS):
                total = add_line(total, advance(p, k * x_term), advance(q, k * y_term), count, lanes)
            if adds:
                total += read(out, j, count, lanes)
            store_lanes(out, j, count, total)

    def run(
        task: int, out: Pointer, a: Pointer, b: Pointer, outer: int, inner: int, depth: int, span: int,
        breadth: int, pieces: int, tasks: int, a_pitch: int, a_step: int, a_term: int,
        b_pitch: int, b_step: int, b_term: int,
    ) -> None:  # fmt: skip
        cuts, first = (inner + breadth - 1) // breadth, pieces * task // tasks
        start, row, column = first // cuts // outer * span, first // cuts % outer, first % cuts * breadth
        target = advance(out, first // cuts * inner)
        lines = min(max(BAND_BYTES // (inner * size), MIN_LINES), MAX_LINES)
        for _ in range(first, pieces * (task + 1) // tasks):
            stop, columns = min(depth, start + span), min(breadth, inner - column)
            for k in range(start, stop, lines):
                x = advance(a, row * a_pitch + column + k * a_term)
                y = advance(b, row * b_pitch + column * b_step + k * b_term)
                band(advance(target, column), x, a_term, y, b_term, min(lines, stop - k), columns, k - start)
            column += breadth
            if column >= inner:
                column, row, target = 0, row + 1, advance(target, inner)
                if row == outer:
                    row, start = 0, start + span

    return Kernel(run, (dtype, is_weighted), native.DIRECT)


@functools.cache
def _merge(dtype: DType) -> Kernel:
    """Return the kernel that adds the segments' sums in order, in float64."""
    scalar = dtype.type
    lanes = _lanes(dtype)
    read = panels.reader(dtype, dtype)

    def run(task: int, out: Pointer, sums: Pointer, segments: int, results: int, tasks: int) -> None:
        vectors = (results + lanes - 1) // lanes
        for j in range(vectors * task // tasks * lanes, vectors * (task + 1) // tasks * lanes, lanes):
            total, count = splat(np.float64(0), lanes), min(lanes, results - j)
            for k in range(segments):
                total += np.float64(read(sums, k * results + j, count, lanes))
            store_lanes(out, j, count, scalar(total))

    return Kernel(run, (dtype,), native.DIRECT)
