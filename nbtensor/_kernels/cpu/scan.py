"""Prefix sums and products. Floats are accumulated in float64.

Adjacent lines along the scanned axis are processed together in vectors. A sum along the last axis is split
into segments by size alone. If there are few lines, the segments' totals are computed first, so that threads
can share one line (reduce-then-scan).
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, computed
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.scalar.fold import accumulator
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import advance, like
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, kernel_family

LANES = 512  # lines that are scanned together, whose running totals stay in L1
FEW_LINES = 16  # with fewer lines, each is split among the threads, at the cost of reading it twice


def scan(x: Array, axis: int, dtype: DType, multiply: bool) -> Array:
    """Return the inclusive prefix sums or products of `x` along `axis`, converted to `dtype` first."""
    x, wide = elementwise.contiguous(x, dtype), accumulator(dtype)
    if tuning.left_to_numpy(x.size, dtype) or dtype.kind == "b":
        ufunc = np.multiply if multiply else np.add
        return quiet().run(lambda: ufunc.accumulate(x, axis, wide).astype(dtype, copy=False))
    x, out = elementwise.widened(x), buffer_pool.empty(x.shape, computed(dtype))
    outer = math.prod(x.shape[:axis])
    length = x.shape[axis]
    inner = math.prod(x.shape[axis + 1 :])
    along = inner == 1 and not multiply
    if not multiply:  # with no lines, this only compiles, so that no later shape causes a wait
        _sum_lines(x, out, outer if along else 0, length, wide)
    pieces = 0 if along else outer * -(-inner // LANES)
    tasks = tuning.task_count(x.size, pieces)
    _across_lines(multiply).run(tasks, x, out, Scratch(wide, LANES), length, inner, pieces, tasks)
    return elementwise.contiguous(out, dtype)


def _sum_lines(x: Array, out: Array, lines: int, length: int, wide: DType) -> None:
    """Store the prefix sums of contiguous lines, by reduce-then-scan if they are split into segments."""
    segments = max(1, length // (2 * tuning.task_size)) if lines < FEW_LINES else 1
    totals = elementwise.full((lines, segments), np.zeros((), wide))
    tasks = tuning.task_count(x.size, totals.size)
    layout = length, segments, totals.size, tasks
    if segments > 1:
        _segments.run(tasks, x, out, totals, *layout, False)
    _offsets.run(segments > 1, totals, lines, segments)
    _segments.run(tasks, x, out, totals, *layout, True)


@Kernel
def _offsets(task: int, totals: Pointer, lines: int, segments: int) -> None:
    """Replace the segments' totals by their exclusive prefix sums."""
    for line in range(lines):
        before = like(totals[0], 0)
        for k in range(line * segments, (line + 1) * segments):
            totals[k], before = before, before + totals[k]


@jitable
def _scan_segment(x: Pointer, out: Pointer, count: int, offset: Scalar, store: bool) -> Scalar:
    """Scan four elements at a time, so that only one addition in four depends on the last iteration."""
    total = like(offset, 0)
    for group in range(count >> 2):
        i = 4 * group
        first = like(total, x[i])
        second = first + like(total, x[i + 1])
        third = second + like(total, x[i + 2])
        end = total + (third + like(total, x[i + 3]))
        if store:
            out[i], out[i + 1] = offset + (total + first), offset + (total + second)
            out[i + 2], out[i + 3] = offset + (total + third), offset + end
        total = end
    for i in range(count & -4, count):
        total += like(total, x[i])
        if store:
            out[i] = offset + total
    return total


@Kernel
def _segments(
    task: int,
    x: Pointer,
    out: Pointer,
    totals: Pointer,
    length: int,
    segments: int,
    pieces: int,
    tasks: int,
    store: int,
) -> None:
    """Compute each segment's total, or with `store`, its prefix sums starting from its entry in `totals`."""
    for piece in range(pieces * task // tasks, pieces * (task + 1) // tasks):
        first, last = length * (piece % segments) // segments, length * (piece % segments + 1) // segments
        start = piece // segments * length + first
        if store:
            _scan_segment(advance(x, start), advance(out, start), last - first, totals[piece], True)
        else:
            totals[piece] = _scan_segment(advance(x, start), out, last - first, totals[piece], False)


@kernel_family
def _across_lines(multiply: bool) -> Function:
    """Return the kernel that scans `LANES` adjacent lines at once, or takes products along the last axis."""

    def run(
        task: int, x: Pointer, out: Pointer, totals: Pointer, length: int, inner: int, pieces: int, tasks: int
    ) -> None:
        strips = (inner + LANES - 1) // LANES
        for piece in range(pieces * task // tasks, pieces * (task + 1) // tasks):
            first = piece % strips * LANES
            start, width = piece // strips * length * inner + first, min(LANES, inner - first)
            if inner == 1:
                total = like(totals[0], 1)  # a sum along the last axis uses `_segments` instead
                for i in range(start, start + length):
                    total *= like(total, x[i])
                    out[i] = total
                continue
            for lane in range(width):
                totals[lane] = out[start + lane] = x[start + lane]
            for step in range(1, length):
                for lane in range(width):
                    i, total = start + step * inner + lane, totals[lane]
                    totals[lane] = total * like(total, x[i]) if multiply else total + like(total, x[i])
                    out[i] = totals[lane]

    return run
