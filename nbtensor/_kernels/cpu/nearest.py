"""The best rows of an integer corpus for each of many queries, exactly, at the speed of integer products.

The queries are rounded to int8, and each product gets a bound on what that rounding lost. Only a row whose
bound reaches a query's k-th best so far is scored in floats.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32, int8, int64
from nbtensor._kernels.cpu import byte_tiles, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, SUMS, begin
from nbtensor._kernels.cpu.coded import LENGTH, ROWS, decoder, described, workspace
from nbtensor._kernels.cpu.scores import COSINE, FEW, L2, METRICS, SAFE, dot, squared_distance
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime.byte_intrinsics import LANES
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.thread_count import get_num_threads

LONG_SEARCH = 1 << 15  # rows for each thread, below which it gets just one task
TASKS_PER_THREAD = 2  # each starts with no bar, and scores many rows before it has one


def search(queries: Array, rows: CodedRows, k: int, metric: str) -> tuple[Array, Array] | None:
    """Scores and indices, which include the `k` best for each finite float32 query. None if it would not pay.

    Cosines need queries of norm 1. The score for "l2" is minus the square. Unused places have index -1.
    """
    count, (many, length) = len(rows.codes), queries.shape
    if many <= FEW or rows.offset is not None or not byte_tiles.suits(rows) or 16 * k > count:
        return None
    wide, slack = queries.astype(np.float64), (length + 16) * 2.0**-23  # for rounding in float32
    steps = np.maximum(np.abs(wide).max(1, keepdims=True) / 127, 2.0**-126).astype(float32)
    codes, norms = np.rint(wide / steps), np.linalg.norm(wide, axis=1)
    if metric == "l2" and not ((norms**2 > 1 / SAFE) & (norms**2 < SAFE)).all():
        return None
    panels = byte_tiles.panels_of(codes.astype(int8))
    facts = np.zeros((3, len(panels) * LANES), float32)  # each query's step, error, and the floor of its bar
    facts[0, :many], facts[1, :many] = (
        steps[:, 0],
        np.linalg.norm(wide - codes * steps, axis=1) + slack * norms,
    )
    if metric == "l2":
        facts[2, :many] = norms**2 * (1 - slack)
    chunks = -(-count // CHUNK)
    wanted = get_num_threads() * (TASKS_PER_THREAD if count > LONG_SEARCH * get_num_threads() else 1)
    tasks = min(tuning.task_count(count * length, chunks), wanted, count // (16 * k))
    scores, indices = np.full((many, tasks * k), -np.inf, float32), np.full((many, tasks * k), -1, int64)
    scratch = [Scratch(float32, size) for size in (facts.shape[1], CHUNK, length)]
    functions = byte_tiles.loader(rows.scheme), byte_tiles.multiplier(), decoder(rows.scheme, False)
    arrays = (
        described(rows),
        queries,
        panels,
        facts,
        scores,
        indices,
        byte_tiles.scratch_for(rows),
        workspace(),
    )
    kind = METRICS.index(metric)
    _search.run(tasks, *arrays, *scratch, *functions, many, k, kind, slack, panels[0].nbytes, LANES, tasks)
    return scores, indices


@jitable
def _replace_worst(scores: Pointer, indices: Pointer, k: int, score: Scalar, index: int) -> None:
    """In a heap with the worst on top: the lowest score, and of those the highest index."""
    place = 0
    while 2 * place + 1 < k:
        child = 2 * place + 1
        if child + 1 < k:
            a, b = scores[child], scores[child + 1]
            child += (b < a) | ((b == a) & (indices[child + 1] > indices[child]))
        if scores[child] >= score:
            break
        scores[place], indices[place], place = scores[child], indices[child], child
    scores[place], indices[place] = score, index


@jitable
def _score(query: Pointer, row: Pointer, length: int, metric: int) -> Scalar:
    zero = np.float32(0)
    return -squared_distance(query, row, length, zero) if metric == L2 else dot(query, row, length, zero)


@Kernel
def _search(
    task: int, rows: Pointer, queries: Pointer, panels: Pointer, facts: Pointer, scores: Pointer,
    indices: Pointer, own: Pointer, spare: Pointer, bars: Pointer, norms: Pointer, values: Pointer,
    load: int, multiply: int, decode: int,
    many: int, k: int, metric: int, slack: float, panel_bytes: int, lanes: int, tasks: int,
) -> None:  # fmt: skip
    begin(rows, own)
    total, length, count_of_panels = rows[ROWS], rows[LENGTH], (many + LANES - 1) // LANES
    chunks, errors = (total + CHUNK - 1) // CHUNK, advance(facts, count_of_panels * LANES)
    floors = advance(errors, count_of_panels * LANES)
    for q in range(count_of_panels * LANES):
        bars[q] = -math.inf if q < many else math.inf
    for chunk in range(chunks * task // tasks, chunks * (task + 1) // tasks):
        first, count = chunk * CHUNK, min(CHUNK, total - chunk * CHUNK)
        call(load, address_of(rows), address_of(own), first, count, address_of(norms))
        for panel in range(count_of_panels):
            call(
                multiply,
                address_of(rows),
                address_of(own),
                count,
                address_of(panels) + panel * panel_bytes,
                lanes,
            )
            for r in range(count):
                norm, sums = norms[r], advance(pointer(own[SUMS], np.float32), r * LANES)
                times = np.float32(2 if metric == L2 else 1 / norm if metric == COSINE and norm > 0 else 1)
                less, start, hopeful = (
                    np.float32(norm * norm * (1 - slack) if metric == L2 else 0),
                    panel * LANES,
                    False,
                )
                for m in range(lanes):
                    sums[m] = (sums[m] * facts[start + m] + errors[start + m] * norm) * times - less
                    hopeful |= not sums[m] < bars[start + m]
                if not hopeful:
                    continue
                call(decode, address_of(rows), first + r, 0, length, address_of(values), address_of(spare))
                for q in range(start, min(many, start + LANES)):
                    if not sums[q - start] < bars[q]:
                        score = _score(advance(queries, q * length), values, length, metric)
                        score, heap = score * times if metric == COSINE else score, (q * tasks + task) * k
                        if score > scores[heap]:
                            _replace_worst(advance(scores, heap), advance(indices, heap), k, score, first + r)
                            bars[q] = scores[heap] * np.float32(1 + slack * (metric == L2)) + floors[q]
