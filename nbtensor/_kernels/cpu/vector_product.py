"""Float products in which one side is a vector: dot products, and matrices times vectors, alone or in stacks.

Each element is used once, so only memory limits them, and the operands are read in the order that they lie.
That is along the sums if their terms are adjacent, and else across them. Long sums are cut into segments by
size alone, which are added in float64, so threads change no bit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import panels, tuning
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import fold_lanes, load_lanes, spread, store_lanes, sums_of_four

TOGETHER = 4  # registers of sums, so that none waits for its last result
PIECES = 32  # sums are cut into segments until there are so many pieces to share among threads
SEGMENT = 8  # times `tuning.task_size` is the least work that is worth a segment, and the merge that follows
LONGEST = 1 << 13  # additions in a row to one total, which keeps rounding errors small
BAND = 1 << 14  # bytes of the lines that are added in registers, and the most of one line that a piece has
FEWEST_LINES, MOST_LINES = 8, 256  # in such a band
LEAD = 1024  # bytes between asking memory for a line and reading it


def planned(
    layouts: Layouts, shape: Shape, dtype: DType, threads: int
) -> Callable[[Array, Array], Array] | None:
    """The product of two stacks of matrices, whose result has `shape`. None if their layouts do not suit."""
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
    if is_swapped := first == 0 or first != size == second:  # so that the matrix is on the left
        strides.reverse()
    (_, step, term), (_, other_step, other_term) = strides
    if any(stride % size for own in strides for stride in own):
        return None
    results, width = outer.size * inner.size, TOGETHER * _lanes(dtype)
    affordable = results * depth // (SEGMENT * tuning.task_size)
    if term == other_term == size:
        kernel, breadth = _along(dtype), TOGETHER
        segments = min(PIECES // (outer.size * -(-inner.size // TOGETHER)), affordable)
        segments = max(segments, -(-depth // (LONGEST * _lanes(dtype))))
        span = _rounded_up(-(-depth // segments), width)
    elif step == size and other_step in (0, size):
        kernel = _across(dtype, other_step == 0)
        segments = min(PIECES // outer.size, affordable // 4, depth // (16 * FEWEST_LINES))
        segments = max(segments, -(-depth // (LONGEST * FEWEST_LINES)))
        span = _rounded_up(-(-depth // segments), FEWEST_LINES)
        cuts = max(-(-threads // (outer.size * segments)), -(-inner.size * size // BAND))
        breadth = _rounded_up(-(-inner.size // cuts), width)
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


def _rounded_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def _lanes(dtype: DType) -> int:
    return max(4, tuning.register_bytes() // dtype.itemsize)


@functools.cache
def _along(dtype: DType) -> Kernel:
    """A piece is a segment of `TOGETHER` dot products, or of those that are left over."""
    scalar, lanes, read = dtype.type, _lanes(dtype), panels.reader(dtype, dtype)

    @jitable
    def dots(x: Pointer, x_step: int, y: Pointer, y_step: int, count: int) -> Scalar:
        sums, whole = [spread(scalar(0), lanes) for _ in range(TOGETHER)], count - count % lanes
        xs, ys = (
            [advance(x, r * x_step) for r in range(TOGETHER)],
            [advance(y, r * y_step) for r in range(TOGETHER)],
        )
        for k in range(0, whole, lanes):
            for r in unrolled_range(TOGETHER):
                prefetch(address_of(advance(xs[r], k + TOGETHER * x_step)))
            sums = [
                fma(load_lanes(xs[r], k, lanes, lanes), load_lanes(ys[r], k, lanes, lanes), sums[r])
                for r in range(TOGETHER)
            ]
        if whole < count:
            prefetch(address_of(x) + LEAD)
            prefetch(address_of(y) + LEAD)
            rest = count - whole
            sums = [
                fma(read(xs[r], whole, rest, lanes), read(ys[r], whole, rest, lanes), sums[r])
                for r in range(TOGETHER)
            ]
        return sums_of_four(sums)

    @jitable
    def dot(x: Pointer, y: Pointer, count: int) -> Scalar:
        width = TOGETHER * lanes
        sums, whole = spread(scalar(0), width), count - count % width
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
        groups, first = (inner + TOGETHER - 1) // TOGETHER, pieces * task // tasks
        start, row, column = (
            first // groups // outer * span,
            first // groups % outer,
            first % groups * TOGETHER,
        )
        target = advance(out, first // groups * inner)
        for _ in range(first, pieces * (task + 1) // tasks):
            x = advance(a, row * a_pitch + column * a_step + start)
            y, count = advance(b, row * b_pitch + column * b_step + start), min(span, depth - start)
            if column + TOGETHER <= inner:
                store_lanes(target, column, TOGETHER, dots(x, a_step, y, b_step, count))
            else:
                for r in range(inner - column):
                    target[column + r] = dot(advance(x, r * a_step), advance(y, r * b_step), count)
            column += TOGETHER
            if column >= inner:
                column, row, target = 0, row + 1, advance(target, inner)
                if row == outer:
                    row, start = 0, start + span

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _across(dtype: DType, is_weighted: bool) -> Kernel:
    """A piece is a segment of `breadth` neighbouring sums. If `is_weighted`, they share their `b`."""
    scalar, size, lanes = dtype.type, dtype.itemsize, _lanes(dtype)
    width, read = TOGETHER * lanes, panels.reader(dtype, dtype)

    @jitable
    def added(sums: Scalar, x: Pointer, y: Pointer, count: int, wide: int) -> Scalar:
        factor = spread(y[0], wide) if is_weighted else read(y, 0, count, wide)
        return fma(read(x, 0, count, wide), factor, sums)

    @jitable
    def band(
        out: Pointer, x: Pointer, x_term: int, y: Pointer, y_term: int, lines: int, columns: int, adds: int
    ) -> None:
        whole = columns - columns % width
        for j in range(0, whole, width):
            sums, p, q = spread(scalar(0), width), advance(x, j), advance(y, 0 if is_weighted else j)
            for _ in range(lines):
                sums = added(sums, p, q, width, width)
                p, q = advance(p, x_term), advance(q, y_term)
            if adds:
                sums += load_lanes(out, j, width, width)
            store_lanes(out, j, width, sums)
        for j in range(whole, columns, lanes):
            count, p, q = min(lanes, columns - j), advance(x, j), advance(y, 0 if is_weighted else j)
            parts = [spread(scalar(0), lanes) for _ in range(TOGETHER)]
            for _ in range(lines // TOGETHER):
                for r in unrolled_range(TOGETHER):
                    prefetch(address_of(advance(p, r * x_term)) + LEAD)
                parts = [
                    added(parts[r], advance(p, r * x_term), advance(q, r * y_term), count, lanes)
                    for r in range(TOGETHER)
                ]
                p, q = advance(p, TOGETHER * x_term), advance(q, TOGETHER * y_term)
            total = (parts[0] + parts[1]) + (parts[2] + parts[3])
            for k in range(lines % TOGETHER):
                total = added(total, advance(p, k * x_term), advance(q, k * y_term), count, lanes)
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
        target, lines = (
            advance(out, first // cuts * inner),
            min(max(BAND // (inner * size), FEWEST_LINES), MOST_LINES),
        )
        for _ in range(first, pieces * (task + 1) // tasks):
            stop, columns = min(depth, start + span), min(breadth, inner - column)
            for k in range(start, stop, lines):
                x, y = (
                    advance(a, row * a_pitch + column + k * a_term),
                    advance(b, row * b_pitch + column * b_step + k * b_term),
                )
                band(advance(target, column), x, a_term, y, b_term, min(lines, stop - k), columns, k - start)
            column += breadth
            if column >= inner:
                column, row, target = 0, row + 1, advance(target, inner)
                if row == outer:
                    row, start = 0, start + span

    return Kernel(run, (dtype, is_weighted), native.DIRECT)


@functools.cache
def _merge(dtype: DType) -> Kernel:
    scalar, lanes, read = dtype.type, _lanes(dtype), panels.reader(dtype, dtype)

    def run(task: int, out: Pointer, sums: Pointer, segments: int, results: int, tasks: int) -> None:
        vectors = (results + lanes - 1) // lanes
        for j in range(vectors * task // tasks * lanes, vectors * (task + 1) // tasks * lanes, lanes):
            total, count = spread(np.float64(0), lanes), min(lanes, results - j)
            for k in range(segments):
                total += np.float64(read(sums, k * results + j, count, lanes))
            store_lanes(out, j, count, scalar(total))

    return Kernel(run, (dtype,), native.DIRECT)
