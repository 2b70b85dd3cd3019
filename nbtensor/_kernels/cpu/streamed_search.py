"""Top-k search of a corpus for a few queries, in one pass at memory bandwidth.

Four rows at a time are decoded in registers and scored in float32. Only a score that beats a query's k-th
best so far leaves the registers. A score that may have overflowed or underflowed is computed again in
float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, float32, int64
from nbtensor._kernels.cpu import coded_dots, elementwise, heaps, tuning
from nbtensor._kernels.cpu.coded import (
    BLOCK,
    CODES,
    LENGTH,
    OFFSETS,
    PITCH,
    ROWS,
    RUN,
    SCALE_PITCH,
    SCALES,
    decoder,
    descriptor_of,
    workspace,
)
from nbtensor._kernels.cpu.coded_dots import levels_of, padded_to_runs, values_of, zero_padded_run
from nbtensor._kernels.cpu.heaps import clear, offer
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.scores import COSINE, DOT, L2, METRICS, SAFE_RANGE, precise_score
from nbtensor._kernels.layout import even_part_size
from nbtensor._kernels.scalar.program import Program, in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime import native
from nbtensor._runtime.byte_lanes import some_lanes
from nbtensor._runtime.hints import unlikely, unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, on_stack, pointer, prefetch, select
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import (
    any_lane,
    first_lanes,
    gather_lanes,
    lane_numbers,
    load_lanes,
    splat,
    store_lanes,
    sums_of_four,
)
from nbtensor._runtime.thread_count import get_num_threads

HEIGHT = 4  # rows in a tile, which share each load of a query
PREFETCH_DISTANCE = 2048  # bytes beyond the next tile of rows
TASKS_PER_THREAD = 4  # few, since each task fills heaps of its own


def search(queries: Array, rows: CodedRows | Array, k: int, metric: str) -> tuple[Array, Array] | None:
    """Return what `nearest.search` does, for rows of any scheme or a contiguous float32 matrix."""
    (n_queries, length), scheme, decode = queries.shape, None, 0
    if isinstance(rows, CodedRows):
        count = len(rows.codes)
        source = descriptor_of(rows)
        shifted = rows.offset is not None
        decode = decoder(rows.scheme, shifted)
        scheme = rows.scheme if coded_dots.suits(rows) else None
        form = (scheme, shifted, rows.block == length) if scheme else (None, False, True)
    else:
        count, form = len(rows), (None, False, True)
        if count < HEIGHT:  # so that a row gets the same score in a small shard as in a large one
            rows = elementwise.padded(rows, (HEIGHT, length))
        source = np.array([address(rows), 0, 0, count, length, length, 4 * length, 0], int64)
    if count < HEIGHT and isinstance(rows, CodedRows):
        return None
    max_vectors = 2  # queries whose accumulators fit in the registers
    if tuning.register_bytes() == 64:
        max_vectors = 5 if metric == "dot" else 4
    vectors = even_part_size(n_queries, max_vectors)
    wanted = TASKS_PER_THREAD * get_num_threads()
    tasks = tuning.task_count(count * length // 4, min(wanted, count // (16 * k)))
    best, flag = heaps.allocate(n_queries, tasks, k), heaps.new_flag()
    arrays = (
        source,
        padded_to_runs(queries),
        *best,
        flag,
        Scratch(float32, (HEIGHT + 1) * length + RUN),
        workspace(),
    )
    _kernel(*form, METRICS.index(metric), vectors).run(tasks, *arrays, decode, n_queries, k, tasks)
    return heaps.merge(*best, flag, metric == "l2")


def _reader(scheme: Scheme | None, shifted: bool, scales_last: bool) -> Function:
    """Return the function that loads the run at an address, of which only `size` bytes may be read."""
    if scheme is None:

        @jitable
        def floats(
            start: int, size: int, scales: Pointer, offsets: Pointer, group: int, is_whole: bool
        ) -> Scalar:
            return load_lanes(pointer(start, np.float32), 0, RUN if is_whole else size >> 2, RUN)

        return floats
    levels, values = levels_of(scheme), values_of(scheme, shifted)

    @jitable
    def read(start: int, size: int, scales: Pointer, offsets: Pointer, group: int, is_whole: bool) -> Scalar:
        codes = start if is_whole else zero_padded_run(start, size)
        return (
            levels(codes) if scales_last else values(codes, scales[group], offsets[group] if shifted else 0)
        )

    return read


def _tile(scheme: Scheme | None, shifted: bool, one_group: bool, metric: int, vectors: int) -> Function:
    """Return the function that scores four rows against each vector, and for cosines sums their squares."""
    columns = vectors + (metric == COSINE)
    width = coded_dots.float_lanes(HEIGHT * columns)
    is_coded, is_fixed = scheme is not None, scheme is not None and scheme.fixed_blocks
    scales_last = is_coded and one_group and not shifted and metric != L2
    read = _reader(scheme, shifted, scales_last)
    size = scheme.bytes_for(RUN) if scheme else 4 * RUN
    scale = in_memory(scheme.scale).type if scheme else np.float32
    factor_of = scalar_function(scheme.from_scale if scheme else Program((float32,)))

    @jitable
    def term(total: Scalar, values: Scalar, line: Scalar) -> Scalar:
        a, b = (values - line, values - line) if metric == L2 else (values, line)
        for first in unrolled_range(0, RUN, width):
            total = fma(some_lanes(a, first, width), some_lanes(b, first, width), total)
        return total

    @jitable
    def add_run(sums: Sequence[Scalar], values: Sequence[Scalar], x: Pointer, pitch: int) -> Sequence[Scalar]:
        lines = [load_lanes(x, m * pitch, RUN, RUN) for m in range(vectors)]
        return [
            term(
                sums[k],
                values[k // columns],
                lines[k % columns] if k % columns < vectors else values[k // columns],
            )
            for k in range(len(sums))
        ]

    @jitable
    def widen_scales(stored: Pointer, count: int, buffer: Pointer) -> Pointer:
        """Return the scales as float32, converted into `buffer` if they are stored in another type."""
        if not is_fixed:
            return stored
        whole = count & -width
        for k in range(0, whole, width):
            prefetch(address_of(advance(stored, 8 * count + k)))
            store_lanes(buffer, k, width, factor_of(load_lanes(stored, k, width, width)))
        if whole < count:
            store_lanes(buffer, whole, width, factor_of(load_lanes(stored, whole, count - whole, width)))
        return buffer

    @jitable
    def tile(
        rows: Pointer, top: int, start: int, pitch: int, x: Pointer, x_pitch: int, buffer: Pointer
    ) -> Sequence[Scalar]:
        length, step = rows[LENGTH], rows[SCALE_PITCH]
        starts = [start + r * pitch for r in range(HEIGHT)]
        stored = advance(pointer(rows[SCALES], scale), top * step)
        first = widen_scales(stored, (HEIGHT - 1) * step + (length + RUN - 1) // RUN, buffer)
        scales = [advance(first, r * step) for r in range(HEIGHT)]
        offsets = [advance(pointer(rows[OFFSETS], np.float32), (top + r) * step) for r in range(HEIGHT)]
        sums = [splat(np.float32(0), width) for _ in range(HEIGHT * columns)]
        prefetched = start + HEIGHT * pitch + PREFETCH_DISTANCE
        whole, runs_per_group, group, left = length // RUN, (rows[BLOCK] + RUN - 1) // RUN, 0, rows[BLOCK]
        for run in range(whole):
            for line in unrolled_range(0, HEIGHT * size, LINE):
                prefetch(prefetched + run * HEIGHT * size + line)
            scale_index = run if is_fixed else 0 if one_group else group
            values = [
                read(starts[r] + run * size, size, scales[r], offsets[r], scale_index, True)
                for r in range(HEIGHT)
            ]
            sums = add_run(sums, values, advance(x, run * RUN), x_pitch)
            if not (is_fixed or one_group):
                group, left = group + (left == RUN), select(left == RUN, runs_per_group * RUN, left - RUN)
        if whole * RUN < length:
            rest, kept = pitch - whole * size, first_lanes(length - whole * RUN, RUN)
            scale_index = 0 if one_group else whole // runs_per_group
            values = [
                read(starts[r] + whole * size, rest, scales[r], offsets[r], scale_index, False)
                for r in range(HEIGHT)
            ]
            values = [select(kept, values[r], 0) for r in range(HEIGHT)]
            sums = add_run(sums, values, advance(x, whole * RUN), x_pitch)
        totals = [sums_of_four([sums[r * columns + m] for r in range(HEIGHT)]) for m in range(columns)]
        if scales_last:
            factors = factor_of(gather_lanes(stored, lane_numbers(HEIGHT) * step))
            totals = [
                totals[m] * factors * factors if m == vectors else totals[m] * factors for m in range(columns)
            ]
        return totals

    return tile


@functools.cache
def _kernel(scheme: Scheme | None, shifted: bool, one_group: bool, metric: int, vectors: int) -> Kernel:
    """Return the kernel that scores each tile of rows, and offers the promising scores to its heaps.

    With no `scheme` it reads floats. The function at `decode` produces those first, unless that is 0.
    """
    tile = _tile(scheme, shifted, one_group, metric, vectors)
    reads_floats = scheme is None

    @jitable
    def rescore(
        rows: Pointer, row: int, query: Pointer, decode: int, buffer: Pointer, spare: Pointer
    ) -> Scalar:
        """Recompute a score in float64. `buffer` has space for one row after those of a tile."""
        values = pointer(rows[CODES] + row * rows[PITCH], np.float32)
        if decode:
            values = advance(buffer, HEIGHT * rows[LENGTH])
            call(decode, address_of(rows), row, 0, rows[LENGTH], address_of(values), address_of(spare))
        return precise_score(query, values, rows[LENGTH], metric)

    @jitable
    def scores_of(totals: Sequence[Scalar], m: int) -> tuple[Scalar, Scalar]:
        """Return the four scores of vector `m`, and a mask of those that must be recomputed."""
        if metric == DOT:
            return totals[m], ~(abs(totals[m]) < np.float32(math.inf))
        squares = totals[vectors if metric == COSINE else m]
        is_safe = (squares > np.float32(1 / SAFE_RANGE)) & (squares < np.float32(SAFE_RANGE))
        return totals[m] / math.sqrt(squares) if metric == COSINE else -math.sqrt(squares), ~is_safe

    def run(
        task: int, rows: ConstPointer, x: Pointer, scores: Pointer, indices: Pointer, flag: Pointer,
        decoded: Pointer, spare: Pointer, decode: int, n_queries: int, k: int, tasks: int,
    ) -> None:  # fmt: skip
        count, length, tiles = rows[ROWS], rows[LENGTH], (rows[ROWS] + HEIGHT - 1) // HEIGHT
        x_pitch, tile_scores = (length + RUN - 1) // RUN * RUN, on_stack(np.float32, HEIGHT * vectors)
        flag[0] = 0
        for query in range(n_queries):
            clear(
                advance(scores, (query * tasks + task) * k), advance(indices, (query * tasks + task) * k), k
            )
        for new in range(tiles * task // tasks * HEIGHT, tiles * (task + 1) // tasks * HEIGHT, HEIGHT):
            top = max(0, min(new, count - HEIGHT))  # the last tile overlaps the one before
            start, pitch = rows[CODES] + top * rows[PITCH], rows[PITCH]
            if reads_floats and decode:
                start, pitch = address_of(decoded), 4 * length
                for r in range(HEIGHT):
                    call(decode, address_of(rows), top + r, 0, length, start + r * pitch, address_of(spare))
            for wanted in range(0, n_queries, vectors):
                first, has_candidate = min(wanted, n_queries - vectors), False
                totals = tile(rows, top, start, pitch, advance(x, first * x_pitch), x_pitch, decoded)
                for m in unrolled_range(vectors):
                    four, needs_rescore = scores_of(totals, m)
                    store_lanes(tile_scores, m * HEIGHT, HEIGHT, select(~needs_rescore, four, math.nan))
                    has_candidate |= any_lane(
                        needs_rescore | (four > scores[((first + m) * tasks + task) * k])
                    )
                if unlikely(has_candidate):
                    for query in range(wanted, first + vectors):
                        for r in range(new - top, min(HEIGHT, count)):
                            score = tile_scores[(query - first) * HEIGHT + r]
                            heap = (query * tasks + task) * k
                            if score != score:
                                score = rescore(
                                    rows, top + r, advance(x, query * x_pitch), decode, decoded, spare
                                )
                            offer(advance(scores, heap), advance(indices, heap), k, score, top + r)

    return Kernel(run, (scheme, shifted, one_group, metric, vectors), native.DIRECT)
