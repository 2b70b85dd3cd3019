"""Where values would go in a sorted vector."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, computed, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.scalar.keys import sort_key
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel

BATCH = 64  # searches that take each step together, so that their trips to memory overlap


def searchsorted(ordered: Array, values: Array, right: bool) -> Array:
    """Both have one dtype. NaN is last."""
    dtype = uint8 if ordered.dtype.kind == "b" else computed(ordered.dtype)
    ordered, values = elementwise.contiguous(ordered, dtype), elementwise.contiguous(values, dtype)
    if tuning.left_to_numpy(values.size, dtype):
        return np.asarray(np.searchsorted(ordered, values, "right" if right else "left"), int64)
    out, batches = buffer_pool.empty(values.shape, int64), -(-values.size // BATCH)
    tasks = tuning.task_count(8 * values.size, batches)
    _search.run(tasks, ordered, values, out, ordered.size, values.size, batches, right, tasks)
    return out


@Kernel
def _search(
    task: int,
    ordered: Pointer,
    values: Pointer,
    out: Pointer,
    length: int,
    count: int,
    batches: int,
    right: int,
    tasks: int,
) -> None:
    """Bisection without branches: every search halves the same length, and only its start differs."""
    for batch in range(batches * task // tasks, batches * (task + 1) // tasks):
        start, stop, span = batch * BATCH, min(count, batch * BATCH + BATCH), length
        for i in range(start, stop):
            out[i] = 0
        while span:
            half = max(span >> 1, 1)
            for i in range(start, stop):
                met, key = sort_key(ordered[out[i] + half - 1], 0), sort_key(values[i], 0)
                out[i] += half * ((met < key) | ((met == key) & (right != 0)))
            span -= half
