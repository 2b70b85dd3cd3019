"""Binary heaps of the `k` best scores of a search so far, with their row indices. The worst is at the root.

Of equal scores, the one with the higher index is worse. NaN and minus infinity never enter a heap.
"""

from __future__ import annotations

import math

from nbtensor._base.dtypes import Array, float32, int64, uint8
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.recording import is_clear
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import advance
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel


def allocate(queries: int, tasks: int, k: int) -> tuple[Array, Array]:
    """Allocate the scores and indices of a heap for each query and task. Each task must `clear` its own."""
    return buffer_pool.empty((queries, tasks, k), float32), buffer_pool.empty((queries, tasks, k), int64)


def merge(scores: Array, indices: Array, flag: Array, negates: bool) -> tuple[Array, Array] | None:
    """Return the best scores of all tasks, best first and negated if `negates`, and their indices.

    If some query has fewer than `k`, set `flag` and return None.
    """
    queries, parts, k = scores.shape
    tasks = tuning.task_count(16 * scores.size, len(scores))
    best = buffer_pool.empty((queries, k), float32), buffer_pool.empty((queries, k), int64)
    _MERGE.run(tasks, scores, indices, *best, flag, queries, parts, k, negates, tasks)
    return best if is_clear(flag) else None


def new_flag() -> Array:
    """Allocate an uninitialized flag for `merge`. The search kernel must clear it."""
    return buffer_pool.empty((1,), uint8)


@jitable
def clear(scores: Pointer, indices: Pointer, k: int) -> None:
    for i in range(k):
        scores[i], indices[i] = -math.inf, -1


@jitable
def _is_worse(score: Scalar, index: int, other: Scalar, other_index: int) -> bool:
    return (score < other) | ((score == other) & (index > other_index))


@jitable
def _replace_worst(scores: Pointer, indices: Pointer, k: int, score: Scalar, index: int) -> None:
    node = 0
    while 2 * node + 1 < k:
        child, other = 2 * node + 1, min(2 * node + 2, k - 1)
        child += _is_worse(scores[other], indices[other], scores[child], indices[child])
        if not _is_worse(scores[child], indices[child], score, index):
            break
        scores[node], indices[node], node = scores[child], indices[child], child
    scores[node], indices[node] = score, index


@jitable
def offer(scores: Pointer, indices: Pointer, k: int, score: Scalar, index: int) -> None:
    """Put a score into the heap, if it beats the worst one there."""
    if _is_worse(scores[0], indices[0], score, index):
        _replace_worst(scores, indices, k, score, index)


def _merge(
    task: int, scores: Pointer, indices: Pointer, best: Pointer, best_indices: Pointer, flag: Pointer,
    queries: int, parts: int, k: int, negates: int, tasks: int,
) -> None:  # fmt: skip
    """Merge each query's heaps into the first, and pop that from the worst to the best."""
    for query in range(queries * task // tasks, queries * (task + 1) // tasks):
        heap, rows = advance(scores, query * parts * k), advance(indices, query * parts * k)
        for i in range(k, parts * k):
            offer(heap, rows, k, heap[i], rows[i])
        if rows[0] < 0:
            flag[0] = 1
        for taken in range(k):
            last = k - 1 - taken
            best[query * k + last], best_indices[query * k + last] = (
                abs(heap[0]) if negates else heap[0],
                rows[0],
            )
            _replace_worst(heap, rows, last, heap[last], rows[last])


_MERGE = Kernel(_merge, compiler=native.DIRECT)
