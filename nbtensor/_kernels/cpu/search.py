"""Finding where values would be inserted into a sorted vector."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, computed, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.scalar.keys import sort_key
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import on_stack, select
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch

BATCH = 64  # searches that advance in lockstep, so that their cache misses overlap


def searchsorted(ordered: Array, values: Array, right: bool) -> Array:
    """Return the insertion index of each value. Both arrays have one dtype, and NaN sorts last."""
    dtype = uint8 if ordered.dtype.kind == "b" else computed(ordered.dtype)
    ordered, values = elementwise.contiguous(ordered, dtype), elementwise.contiguous(values, dtype)
    if tuning.left_to_numpy(values.size, dtype):
        return np.asarray(np.searchsorted(ordered, values, "right" if right else "left"), int64)
    out, batches = buffer_pool.empty(values.shape, int64), -(-values.size // BATCH)
    tasks = tuning.task_count(8 * values.size, batches)
    _search.run(
        tasks, ordered, values, out, Scratch(dtype, BATCH), ordered.size, values.size, batches, right, tasks
    )
    return out


def even_bins(edges: Array, values: Array) -> Array:
    """Count the `edges` at or below each value, but the last edge only if it is strictly below. NaN gives 0.

    Both arrays are float32, or both float64. The edges are about evenly spaced, so an interpolated guess
    seldom needs correcting.
    """
    edges, values = elementwise.contiguous(edges), elementwise.contiguous(values)
    out = buffer_pool.empty(values.shape, int64)
    tasks = tuning.task_count(2 * values.size, values.size)
    _interpolate.run(tasks, edges, values, out, edges.size - 1, values.size, tasks)
    return out


@Kernel
def _interpolate(
    task: int, edges: Pointer, values: Pointer, out: Pointer, bins: int, count: int, tasks: int
) -> None:
    """Guess each value's bin from its position in the range, and step from there to the right one."""
    low, high = np.float64(edges[0]), np.float64(edges[bins])
    scale, last = bins / (high - low), np.float64(bins - 1)
    for i in range(count * task // tasks, count * (task + 1) // tasks):
        value = np.float64(values[i])
        inside = select(value > low, select(value < high, value, high), low)
        guess = (inside - low) * scale
        k = np.int64(select(guess < last, guess, last))
        while k > 0 and inside < edges[k]:
            k -= 1
        while inside >= edges[k + 1] and k < bins - 1:
            k += 1
        out[i] = select(value >= low, k + 1 + (value > high), 0)


@Kernel
def _search(
    task: int,
    ordered: Pointer,
    values: Pointer,
    out: Pointer,
    loaded: Pointer,
    length: int,
    count: int,
    batches: int,
    right: int,
    tasks: int,
) -> None:
    """Branch-free binary search: every search halves the same length, and only its start differs.

    Each step loads for the whole batch, and then compares in vectors.
    """
    starts = on_stack(np.int64, BATCH)
    for batch in range(batches * task // tasks, batches * (task + 1) // tasks):
        first, size, span = batch * BATCH, min(BATCH, count - batch * BATCH), length
        for i in range(size):
            starts[i] = 0
        while span:
            half = max(span >> 1, 1)
            for i in range(size):
                loaded[i] = ordered[starts[i] + half - 1]
            for i in range(size):
                probe, key = sort_key(loaded[i], 0), sort_key(values[first + i], 0)
                starts[i] += half * ((probe < key) | ((probe == key) & (right != 0)))
            span -= half
        for i in range(size):
            out[first + i] = starts[i]
