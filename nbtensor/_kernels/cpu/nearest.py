"""The best rows of an integer corpus for each of many queries, exactly, at the speed of integer products.

The queries are rounded to int8, and each product gets bounds on what that rounding lost. The k-th best lower
bound so far is a query's bar. A row whose upper bound reaches that waits in a list, and is scored in floats
only if it still does at the end, or when the list stays full.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32, int8, int64, uint8
from nbtensor._kernels.cpu import byte_tiles, elementwise, heaps, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, LANES, SUMS, begin
from nbtensor._kernels.cpu.coded import CODES, LENGTH, PITCH, ROWS, decoder, described, workspace
from nbtensor._kernels.cpu.heaps import empty, offer
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.scores import COSINE, L2, METRICS, SAFE, WIDTH, precise_score, widened
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import lane_bits, lowest_bit
from nbtensor._runtime.hints import rarely
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, pointer, prefetch, select, whole
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, spread, store_lanes
from nbtensor._runtime.thread_count import get_num_threads

LONG_SEARCH = 1 << 15  # rows for each thread, below which it gets just one task
TASKS_PER_THREAD = 2  # each scores the last of its lists in floats
LIST = 64 + CHUNK  # rows that may wait for a query, beyond four times `k`

# The rows of `facts`, which has a column for each query: its step, a bound on its error, its square, and
# the bar that a task starts with.
STEP, ERROR, SQUARE, BAR, FACTS = range(5)


def search(queries: Array, rows: CodedRows, k: int, metric: str) -> tuple[Array, Array] | None:
    """The `k` best values and their indices for each float32 query, or None to leave it to another way.

    Cosines need queries of norm 1.
    """
    count, (many, length), kind = len(rows.codes), queries.shape, METRICS.index(metric)
    if rows.offset is not None or not byte_tiles.suits(rows) or 16 * k > count:
        return None
    slack, lanes = (length + 16) * 2.0**-23, -(-many // LANES) * LANES  # for rounding in float32
    codes, facts = buffer_pool.empty(queries.shape, int8), buffer_pool.empty((FACTS, lanes), float32)
    flag, tasks = elementwise.full((1,), np.zeros((), uint8)), tuning.task_count(queries.size, many)
    _ROUND.run(tasks, queries, codes, facts, flag, many, lanes, length, kind, slack, tasks)
    if not is_clear(flag):
        return None
    wanted = get_num_threads() * (TASKS_PER_THREAD if count > LONG_SEARCH * get_num_threads() else 1)
    tasks = min(tuning.task_count(count * length, -(-count // CHUNK)), wanted, count // (16 * k))
    found, panels, room = heaps.for_tasks(many, tasks, k), byte_tiles.panels_of(codes), 4 * k + LIST
    _SEARCH.run(
        tasks, described(rows), queries, panels, facts, *found, byte_tiles.scratch_for(rows), workspace(),
        *[Scratch(float32, size) for size in (lanes, CHUNK, length, many * (k + WIDTH), many * room)],
        Scratch(int64, many * (room + 1)),
        byte_tiles.loader(rows.scheme), byte_tiles.multiplier(), decoder(rows.scheme, False),
        many, k, room, kind, slack, panels.strides[0], tasks,
    )  # fmt: skip
    return heaps.merged(*found, flag, metric == "l2")


def _round(
    task: int, queries: Pointer, codes: Pointer, facts: Pointer, flag: Pointer,
    many: int, lanes: int, length: int, metric: int, slack: float, tasks: int,
) -> None:  # fmt: skip
    """It sets `flag` if a query is not finite, or its square is needed and does not suit float32."""
    for q in range(lanes * task // tasks, lanes * (task + 1) // tasks):
        query, count = advance(queries, q * length), length * (q < many)
        peaks, squares, errors = spread(0.0, WIDTH), spread(0.0, WIDTH), spread(0.0, WIDTH)
        for i in range(0, count, WIDTH):
            x = widened(query, i, length)
            peaks, squares = max(peaks, abs(x)), fma(x, x, squares)
        step, square = np.float32(max(fold_lanes(peaks, "max") / 127, 2.0**-126)), fold_lanes(squares, "add")
        if count > 0 and not (square > 1 / SAFE and square < SAFE if metric == L2 else square < math.inf):
            flag[0] = 1
        for i in range(0, count, WIDTH):
            x = widened(query, i, length)
            levels = whole(x * (1 / np.float64(step)), "rint")
            errors = fma(x - levels * step, x - levels * step, errors)
            store_lanes(codes, q * length + i, min(WIDTH, length - i), np.int8(np.int32(levels)))
        facts[STEP * lanes + q], facts[SQUARE * lanes + q] = step, square * (metric == L2)
        facts[BAR * lanes + q] = -math.inf
        facts[ERROR * lanes + q] = math.sqrt(fold_lanes(errors, "add")) + slack * math.sqrt(square)


@jitable
def _weights_of(norm: Scalar, metric: int) -> tuple[Scalar, Scalar]:
    """What a product with a row of this norm is multiplied by, and the square that is then taken from it."""
    inverse = select(norm > 1 / SAFE / 2**40, np.float32(1) / norm, select(norm == 0, 1.0, math.nan))
    return select(metric == COSINE, inverse, 1 + (metric == L2)), select(metric == L2, norm * norm, 0)


@jitable
def _insert(lows: Pointer, k: int, low: Scalar) -> None:
    """Into `k` bounds that descend from `lows[1]`, after an infinite one. It may write past them."""
    i = (k - 1) // WIDTH * WIDTH
    while True:
        above, own = load_lanes(lows, i, WIDTH, WIDTH), load_lanes(lows, i + 1, WIDTH, WIDTH)
        is_last = (i == 0) | (lows[i] >= low)
        store_lanes(lows, i + 1, WIDTH, max(own, min(above, low)))
        if is_last:
            break
        i -= WIDTH


@jitable
def _sifted(highs: Pointer, listed: Pointer, count: int, bar: Scalar) -> int:
    """Keep the rows of a list that still reach the bar, and give their number."""
    kept = 0
    for i in range(count):
        highs[kept], listed[kept], kept = highs[i], listed[i], kept + (not highs[i] < bar)
    return kept


def _search(
    task: int, rows: ConstPointer, queries: Pointer, panels: Pointer, facts: Pointer, scores: Pointer,
    indices: Pointer, own: Pointer, spare: Pointer, bars: Pointer, norms: Pointer, values: Pointer,
    lows: Pointer, highs: Pointer, listed: Pointer, load: int, multiply: int, decode: int,
    many: int, k: int, room: int, metric: int, slack: float, panel_bytes: int, tasks: int,
) -> None:  # fmt: skip
    """For "l2", the bounds are on minus the square of the distance."""
    begin(rows, own)
    total, length, lanes = rows[ROWS], rows[LENGTH], (many + LANES - 1) // LANES * LANES
    chunks, counts, pitch = (total + CHUNK - 1) // CHUNK, advance(listed, many * room), k + WIDTH
    less, more, stop = np.float32(1 - slack), np.float32(1 + slack), chunks * (task + 1) // tasks
    for q in range(lanes):
        bars[q] = facts[BAR * lanes + q]
    for q in range(many):
        for i in range(pitch):
            lows[q * pitch + i] = -math.inf if i else math.inf
        empty(advance(scores, (q * tasks + task) * k), advance(indices, (q * tasks + task) * k), k)
        counts[q] = 0
    for chunk in range(chunks * task // tasks, stop):
        first, count = chunk * CHUNK, min(CHUNK, total - chunk * CHUNK)
        call(load, address_of(rows), address_of(own), first, count, address_of(norms))
        for start in range(0, lanes, LANES):
            call(
                multiply,
                address_of(rows),
                address_of(own),
                count,
                address_of(panels) + start // LANES * panel_bytes,
            )
            steps, errors, squares = [load_lanes(facts, n * lanes + start, LANES, LANES) for n in range(BAR)]
            used, raised = lane_bits(first_lanes(many - start, LANES)), load_lanes(bars, start, LANES, LANES)
            for r in range(count):
                norm, sums = norms[r], advance(pointer(own[SUMS], np.float32), r * LANES)
                times, square = _weights_of(norm, metric)
                best = fma(load_lanes(sums, 0, LANES, LANES), steps, errors * norm)
                hopeful = lane_bits(~(fma(best, times, (squares + square) * -less) < raised)) & used
                while rarely(hopeful != 0):
                    q, hopeful = start + lowest_bit(hopeful), hopeful & hopeful - 1
                    product, error = (
                        sums[q - start] * facts[STEP * lanes + q],
                        facts[ERROR * lanes + q] * norm,
                    )
                    both, place = facts[SQUARE * lanes + q] + square, q * room + counts[q]
                    highs[place], listed[place] = (product + error) * times - both * less, first + r
                    low, is_sure = (
                        (product - error) * times - both * more,
                        (error > 1 / SAFE) & (error < SAFE),
                    )
                    _insert(advance(lows, q * pitch), k, select(is_sure & (low == low), low, -math.inf))
                    bars[q], counts[q] = max(bars[q], lows[q * pitch + k]), counts[q] + 1
        for q in range(many):
            if counts[q] > room - CHUNK or chunk == stop - 1:
                waiting, heap = advance(listed, q * room), (q * tasks + task) * k
                counts[q] = _sifted(advance(highs, q * room), waiting, counts[q], bars[q])
                if 3 * counts[q] > 2 * (room - CHUNK) or chunk == stop - 1:
                    for i in range(counts[q]):
                        for line in range(0, rows[PITCH], LINE):
                            prefetch(rows[CODES] + waiting[min(i + 2, counts[q] - 1)] * rows[PITCH] + line)
                        call(
                            decode,
                            address_of(rows),
                            waiting[i],
                            0,
                            length,
                            address_of(values),
                            address_of(spare),
                        )
                        score = precise_score(advance(queries, q * length), values, length, metric)
                        offer(advance(scores, heap), advance(indices, heap), k, score, waiting[i])
                    worst = -scores[heap] * scores[heap] * more if metric == L2 else scores[heap]
                    bars[q], counts[q] = max(bars[q], worst), 0
    for q in range(many):  # tasks may race, but each writes a bar that holds for the whole corpus
        facts[BAR * lanes + q] = max(facts[BAR * lanes + q], bars[q])


_ROUND, _SEARCH = Kernel(_round, compiler=native.DIRECT), Kernel(_search, compiler=native.DIRECT)
