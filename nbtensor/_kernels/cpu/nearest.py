"""Exact top-k search of an integer corpus for many queries, at the speed of integer products.

The queries are rounded to int8, and each score gets an upper and a lower bound from that rounding's error.
The k-th best lower bound so far is a query's threshold. A row whose upper bound reaches the threshold joins a
list of candidates. It is rescored in floats only if it still does so at the end, or when the list stays full.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32, int8, int64, uint8
from nbtensor._kernels.cpu import byte_tiles, elementwise, heaps, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, LANES, SUMS, lay_out_scratch
from nbtensor._kernels.cpu.coded import CODES, LENGTH, PITCH, ROWS, decoder, descriptor_of, workspace
from nbtensor._kernels.cpu.heaps import clear, offer
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.scores import COSINE, L2, METRICS, SAFE_RANGE, WIDTH, load_float64, precise_score
from nbtensor._kernels.layout import round_up
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import lane_bits, lowest_bit
from nbtensor._runtime.hints import unlikely
from nbtensor._runtime.intrinsics import (
    address_of,
    advance,
    call,
    fma,
    pointer,
    prefetch,
    round_integral,
    select,
)
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, splat, store_lanes
from nbtensor._runtime.thread_count import get_num_threads

LONG_SEARCH = 1 << 15  # with fewer rows than this for each thread, a thread gets only one task
TASKS_PER_THREAD = 2  # few, since each task rescores its final candidates in floats
EXTRA_CANDIDATES = 64 + CHUNK  # a query's list has room for this many candidates plus `4 * k`

# The rows of `stats`, which has a column for each query: its int8 scale, a bound on its rounding error, its
# squared norm, and the threshold that a task starts with.
STEP, ERROR, SQUARE, THRESHOLD, STATS = range(5)


def search(queries: Array, rows: CodedRows, k: int, metric: str) -> tuple[Array, Array] | None:
    """Return the `k` best scores and their indices for each float32 query, or None to ask for a fallback.

    Cosines need queries of norm 1.
    """
    count = len(rows.codes)
    n_queries, length = queries.shape
    kind = METRICS.index(metric)
    if rows.offset is not None or not byte_tiles.suits(rows) or 16 * k > count:
        return None
    slack = (length + 16) * 2.0**-23  # a bound on the relative rounding error of a float32 sum
    lanes = round_up(n_queries, LANES)
    codes, stats = buffer_pool.empty(queries.shape, int8), buffer_pool.empty((STATS, lanes), float32)
    flag = elementwise.full((1,), np.zeros((), uint8))
    tasks = tuning.task_count(queries.size, n_queries)
    _ROUND.run(tasks, queries, codes, stats, flag, n_queries, lanes, length, kind, slack, tasks)
    if not is_clear(flag):
        return None
    wanted = get_num_threads() * (TASKS_PER_THREAD if count > LONG_SEARCH * get_num_threads() else 1)
    tasks = min(tuning.task_count(count * length, -(-count // CHUNK)), wanted, count // (16 * k))
    task_heaps = heaps.allocate(n_queries, tasks, k)
    panels = byte_tiles.panels_of(codes)
    capacity = 4 * k + EXTRA_CANDIDATES
    scratch_sizes = lanes, CHUNK, length, n_queries * (k + WIDTH), n_queries * capacity
    _SEARCH.run(
        tasks, descriptor_of(rows), queries, panels, stats, *task_heaps,
        byte_tiles.scratch_for(rows), workspace(), *[Scratch(float32, size) for size in scratch_sizes],
        Scratch(int64, n_queries * (capacity + 1)),
        byte_tiles.loader(rows.scheme), byte_tiles.multiplier(), decoder(rows.scheme, False),
        n_queries, k, capacity, kind, slack, panels.strides[0], tasks,
    )  # fmt: skip
    return heaps.merge(*task_heaps, flag, metric == "l2")


def _round(
    task: int, queries: Pointer, codes: Pointer, stats: Pointer, flag: Pointer,
    n_queries: int, lanes: int, length: int, metric: int, slack: float, tasks: int,
) -> None:  # fmt: skip
    """Round the queries to int8, and fill `stats`.

    Set `flag` if a query is not finite, or if "l2" needs its squared norm and that is beyond `SAFE_RANGE`.
    """
    for q in range(lanes * task // tasks, lanes * (task + 1) // tasks):
        query, count = advance(queries, q * length), length * (q < n_queries)
        maxima, squares, errors = splat(0.0, WIDTH), splat(0.0, WIDTH), splat(0.0, WIDTH)
        for i in range(0, count, WIDTH):
            x = load_float64(query, i, length)
            maxima, squares = max(maxima, abs(x)), fma(x, x, squares)
        step, square = np.float32(max(fold_lanes(maxima, "max") / 127, 2.0**-126)), fold_lanes(squares, "add")
        if count > 0 and not (
            square > 1 / SAFE_RANGE and square < SAFE_RANGE if metric == L2 else square < math.inf
        ):
            flag[0] = 1
        for i in range(0, count, WIDTH):
            x = load_float64(query, i, length)
            levels = round_integral(x * (1 / np.float64(step)), "rint")
            errors = fma(x - levels * step, x - levels * step, errors)
            store_lanes(codes, q * length + i, min(WIDTH, length - i), np.int8(np.int32(levels)))
        stats[STEP * lanes + q], stats[SQUARE * lanes + q] = step, square * (metric == L2)
        stats[THRESHOLD * lanes + q] = -math.inf
        stats[ERROR * lanes + q] = math.sqrt(fold_lanes(errors, "add")) + slack * math.sqrt(square)


@jitable
def _metric_terms(norm: Scalar, metric: int) -> tuple[Scalar, Scalar]:
    """For a row of this norm, return the factor that scales its products and the square to subtract."""
    inverse = select(norm > 1 / SAFE_RANGE / 2**40, np.float32(1) / norm, select(norm == 0, 1.0, math.nan))
    return select(metric == COSINE, inverse, 1 + (metric == L2)), select(metric == L2, norm * norm, 0)


@jitable
def _insert(lows: Pointer, k: int, low: Scalar) -> None:
    """Insert into `k` bounds that descend from `lows[1]`, after an infinite one. It may write past them."""
    i = (k - 1) // WIDTH * WIDTH
    while True:
        above, current = load_lanes(lows, i, WIDTH, WIDTH), load_lanes(lows, i + 1, WIDTH, WIDTH)
        is_last = (i == 0) | (lows[i] >= low)
        store_lanes(lows, i + 1, WIDTH, max(current, min(above, low)))
        if is_last:
            break
        i -= WIDTH


@jitable
def _prune(highs: Pointer, listed: Pointer, count: int, threshold: Scalar) -> int:
    """Keep the candidates whose upper bounds still reach the threshold, and return their number."""
    kept = 0
    for i in range(count):
        highs[kept], listed[kept], kept = highs[i], listed[i], kept + (not highs[i] < threshold)
    return kept


def _search(
    task: int, rows: ConstPointer, queries: Pointer, panels: Pointer, stats: Pointer, scores: Pointer,
    indices: Pointer, scratch: Pointer, spare: Pointer, thresholds: Pointer, norms: Pointer, values: Pointer,
    lows: Pointer, highs: Pointer, listed: Pointer, load: int, multiply: int, decode: int,
    n_queries: int, k: int, capacity: int, metric: int, slack: float, panel_bytes: int, tasks: int,
) -> None:  # fmt: skip
    """Filter a task's chunks of rows by their bounds, and rescore the candidates into its heaps.

    Each query has its `k` best lower bounds in `lows`, and its candidates in `listed`, with their upper
    bounds in `highs`. For "l2", the bounds are on minus the squared distance.
    """
    lay_out_scratch(rows, scratch)
    total, length, lanes = rows[ROWS], rows[LENGTH], (n_queries + LANES - 1) // LANES * LANES
    chunks, counts, pitch = (total + CHUNK - 1) // CHUNK, advance(listed, n_queries * capacity), k + WIDTH
    less, more, stop = np.float32(1 - slack), np.float32(1 + slack), chunks * (task + 1) // tasks
    for q in range(lanes):
        thresholds[q] = stats[THRESHOLD * lanes + q]
    for q in range(n_queries):
        for i in range(pitch):
            lows[q * pitch + i] = -math.inf if i else math.inf
        clear(advance(scores, (q * tasks + task) * k), advance(indices, (q * tasks + task) * k), k)
        counts[q] = 0
    for chunk in range(chunks * task // tasks, stop):
        first, count = chunk * CHUNK, min(CHUNK, total - chunk * CHUNK)
        call(load, address_of(rows), address_of(scratch), first, count, address_of(norms))
        for start in range(0, lanes, LANES):
            call(
                multiply,
                address_of(rows),
                address_of(scratch),
                count,
                address_of(panels) + start // LANES * panel_bytes,
            )
            steps, errors, squares = [
                load_lanes(stats, n * lanes + start, LANES, LANES) for n in range(THRESHOLD)
            ]
            used = lane_bits(first_lanes(n_queries - start, LANES))
            limits = load_lanes(thresholds, start, LANES, LANES)
            for r in range(count):
                norm, sums = norms[r], advance(pointer(scratch[SUMS], np.float32), r * LANES)
                factor, square = _metric_terms(norm, metric)
                best = fma(load_lanes(sums, 0, LANES, LANES), steps, errors * norm)
                passing = lane_bits(~(fma(best, factor, (squares + square) * -less) < limits)) & used
                while unlikely(passing != 0):
                    q, passing = start + lowest_bit(passing), passing & passing - 1
                    product = sums[q - start] * stats[STEP * lanes + q]
                    error = stats[ERROR * lanes + q] * norm
                    both, place = stats[SQUARE * lanes + q] + square, q * capacity + counts[q]
                    highs[place], listed[place] = (product + error) * factor - both * less, first + r
                    low = (product - error) * factor - both * more
                    is_safe = (error > 1 / SAFE_RANGE) & (error < SAFE_RANGE)
                    _insert(advance(lows, q * pitch), k, select(is_safe & (low == low), low, -math.inf))
                    thresholds[q], counts[q] = max(thresholds[q], lows[q * pitch + k]), counts[q] + 1
        for q in range(n_queries):
            if counts[q] > capacity - CHUNK or chunk == stop - 1:
                candidates, heap = advance(listed, q * capacity), (q * tasks + task) * k
                counts[q] = _prune(advance(highs, q * capacity), candidates, counts[q], thresholds[q])
                if 3 * counts[q] > 2 * (capacity - CHUNK) or chunk == stop - 1:
                    for i in range(counts[q]):
                        for line in range(0, rows[PITCH], LINE):
                            prefetch(rows[CODES] + candidates[min(i + 2, counts[q] - 1)] * rows[PITCH] + line)
                        call(
                            decode,
                            address_of(rows),
                            candidates[i],
                            0,
                            length,
                            address_of(values),
                            address_of(spare),
                        )
                        score = precise_score(advance(queries, q * length), values, length, metric)
                        offer(advance(scores, heap), advance(indices, heap), k, score, candidates[i])
                    worst = -scores[heap] * scores[heap] * more if metric == L2 else scores[heap]
                    thresholds[q], counts[q] = max(thresholds[q], worst), 0
    # Tasks may race here, but each writes a threshold that is valid for the whole corpus.
    for q in range(n_queries):
        stats[THRESHOLD * lanes + q] = max(stats[THRESHOLD * lanes + q], thresholds[q])


_ROUND, _SEARCH = Kernel(_round, compiler=native.DIRECT), Kernel(_search, compiler=native.DIRECT)
