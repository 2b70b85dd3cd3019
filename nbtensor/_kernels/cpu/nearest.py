"""The best rows of an integer corpus for each of many queries, exactly, at the speed of integer products.

The queries are rounded to int8, and each product gets bounds on what that rounding lost. The k-th best lower
bound so far is a query's bar. A row whose upper bound reaches that waits in a list, and is scored in floats
only if it still does when the list is full.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32, int8, int64, uint8
from nbtensor._kernels.cpu import byte_tiles, elementwise, heaps, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, LANES, SUMS, begin
from nbtensor._kernels.cpu.coded import LENGTH, ROWS, decoder, described, workspace
from nbtensor._kernels.cpu.heaps import empty, offer
from nbtensor._kernels.cpu.scores import COSINE, L2, METRICS, SAFE, WIDTH, precise_score, widened
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.byte_lanes import lane_bits, lowest_bit
from nbtensor._runtime.hints import rarely
from nbtensor._runtime.intrinsics import address_of, advance, call, fma, pointer, select, whole
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import fold_lanes, load_lanes, spread, store_lanes
from nbtensor._runtime.thread_count import get_num_threads

LONG_SEARCH = 1 << 15  # rows for each thread, below which it gets just one task
TASKS_PER_THREAD = 2  # each starts with no bar, and lists many rows before it has one
LIST = 128 + CHUNK  # rows that may wait for a query, beyond twice `k`

# The rows of `facts`, which has a column for each query: its step, a bound on its error, and its square.
STEP, ERROR, SQUARE, FACTS = range(4)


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
    found, panels, room = heaps.for_tasks(many, tasks, k), byte_tiles.panels_of(codes), 2 * k + LIST
    _SEARCH.run(
        tasks, described(rows), queries, panels, facts, *found, byte_tiles.scratch_for(rows), workspace(),
        *[Scratch(float32, size) for size in (lanes, CHUNK, length, many * (k + room))],
        Scratch(int64, many * (k + room + 1)),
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
        facts[ERROR * lanes + q] = math.sqrt(fold_lanes(errors, "add")) + slack * math.sqrt(square)


@jitable
def _weights_of(norm: Scalar, metric: int) -> tuple[Scalar, Scalar]:
    """What a product with a row of this norm is multiplied by, and the square that is then taken from it."""
    inverse = select(norm > 1 / SAFE / 2**40, np.float32(1) / norm, select(norm == 0, 1.0, math.nan))
    return select(metric == COSINE, inverse, 1 + (metric == L2)), select(metric == L2, norm * norm, 0)


def _search(
    task: int, rows: ConstPointer, queries: Pointer, panels: Pointer, facts: Pointer, scores: Pointer,
    indices: Pointer, own: Pointer, spare: Pointer, bars: Pointer, norms: Pointer, values: Pointer,
    bounds: Pointer, listed: Pointer, load: int, multiply: int, decode: int,
    many: int, k: int, room: int, metric: int, slack: float, panel_bytes: int, tasks: int,
) -> None:  # fmt: skip
    """A query's `bounds` are a heap of lower ones, and then the upper ones of the rows that are `listed`.

    For "l2" they bound minus the square of the distance.
    """
    begin(rows, own)
    total, lanes, pitch = rows[ROWS], (many + LANES - 1) // LANES * LANES, k + room
    chunks, counts = (total + CHUNK - 1) // CHUNK, advance(listed, many * pitch)
    less, more = np.float32(1 - slack), np.float32(1 + slack)
    for q in range(many):
        bars[q], counts[q] = -math.inf, 0
        empty(advance(bounds, q * pitch), advance(listed, q * pitch), k)
        empty(advance(scores, (q * tasks + task) * k), advance(indices, (q * tasks + task) * k), k)
    for q in range(many, lanes):
        bars[q] = math.inf
    stop = chunks * (task + 1) // tasks
    for chunk in range(chunks * task // tasks, stop):
        first, count = chunk * CHUNK, min(CHUNK, total - chunk * CHUNK)
        call(load, address_of(rows), address_of(own), first, count, address_of(norms))
        for start in range(0, lanes, LANES):
            panel = address_of(panels) + start // LANES * panel_bytes
            call(multiply, address_of(rows), address_of(own), count, panel)
            steps, errors, squares = [
                load_lanes(facts, n * lanes + start, LANES, LANES) for n in range(FACTS)
            ]
            for r in range(count):
                norm, sums = norms[r], advance(pointer(own[SUMS], np.float32), r * LANES)
                times, square = _weights_of(norm, metric)
                highs = fma(load_lanes(sums, 0, LANES, LANES), steps, errors * norm)
                highs = fma(highs, times, (squares + square) * -less)
                hopeful = lane_bits(~(highs < load_lanes(bars, start, LANES, LANES)))
                while rarely(hopeful != 0):
                    q, hopeful = start + lowest_bit(hopeful), hopeful & hopeful - 1
                    if q >= many:
                        break
                    product, error = (
                        sums[q - start] * facts[STEP * lanes + q],
                        facts[ERROR * lanes + q] * norm,
                    )
                    both, place = facts[SQUARE * lanes + q] + square, q * pitch + k + counts[q]
                    bounds[place], listed[place] = (product + error) * times - both * less, first + r
                    counts[q] += 1
                    if error > 1 / SAFE and error < SAFE:
                        low = (product - error) * times - both * more
                        offer(advance(bounds, q * pitch), advance(listed, q * pitch), k, low, first + r)
                        bars[q] = max(bars[q], bounds[q * pitch])
        for q in range(many):
            if counts[q] > room - CHUNK or chunk == stop - 1:
                query, heap = advance(queries, q * rows[LENGTH]), (q * tasks + task) * k
                for place in range(q * pitch + k, q * pitch + k + counts[q]):
                    if not bounds[place] < bars[q]:
                        row = listed[place]
                        call(
                            decode,
                            address_of(rows),
                            row,
                            0,
                            rows[LENGTH],
                            address_of(values),
                            address_of(spare),
                        )
                        score = precise_score(query, values, rows[LENGTH], metric)
                        offer(advance(scores, heap), advance(indices, heap), k, score, row)
                worst = scores[heap]
                bars[q], counts[q] = max(bars[q], -worst * worst * more if metric == L2 else worst), 0


_ROUND, _SEARCH = Kernel(_round, compiler=native.DIRECT), Kernel(_search, compiler=native.DIRECT)
