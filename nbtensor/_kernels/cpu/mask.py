"""Selecting and filling by a boolean mask of the array's own shape."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import SIGNED, Array, bool_, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import any_lane, load_lanes

UNROLL = 4  # elements in each iteration of the loop
BLOCK = 64  # elements that are skipped at once where none is selected


def compress(x: Array, mask: Array) -> Array:
    """Return `x[mask]` by stream compaction: a count for each task, a prefix sum, and a branch-free copy."""
    if tuning.left_to_numpy(x.size, x.dtype):
        return buffer_pool.reclaiming(x.__getitem__, mask)
    x, flags = elementwise.contiguous(x), elementwise.contiguous(mask).view(uint8)
    tasks = tuning.task_count(x.size, x.size)
    starts = np.zeros(tasks + 1, int64)
    _count.run(tasks, flags, starts, x.size, tasks)
    np.cumsum(starts, out=starts)
    out, item = buffer_pool.empty((int(starts[-1]),), x.dtype), SIGNED[x.itemsize]
    _compact.run(tasks, x.view(item), flags, out.view(item), starts, x.size, tasks)
    return out


def fill(target: Array, mask: Array, value: Array) -> None:
    """Do `target[mask] = value`, for a 0-d value of the target's dtype."""
    if tuning.left_to_numpy(target.size, target.dtype):
        target[mask] = value
    else:
        item = SIGNED[target.itemsize]
        elementwise.evaluate(
            formula("select(x, y, z)", (bool_, item, item), item), [mask, value, target], target
        )


def positions(mask: Array) -> tuple[Array, ...]:
    """Return the indices where `mask` is true, one array for each axis. NumPy's own search is branch-free."""
    return tuple(index.astype(int64, copy=False) for index in buffer_pool.reclaiming(np.nonzero, mask))


@Kernel
def _count(task: int, flags: Pointer, starts: Pointer, size: int, tasks: int) -> None:
    count = 0
    for i in range(size * task // tasks, size * (task + 1) // tasks):
        count += flags[i] != 0
    starts[task + 1] = count


@Kernel
def _compact(
    task: int, x: Pointer, flags: Pointer, out: Pointer, starts: Pointer, size: int, tasks: int
) -> None:
    """Copy every element to the next free slot, and advance that only past selected ones, with no branch."""
    i, stop, k, full = size * task // tasks, size * (task + 1) // tasks, starts[task], starts[task + 1]
    while k < full and i < stop:
        while i + BLOCK <= stop and not any_lane(load_lanes(flags, i, BLOCK, BLOCK) != 0):
            i += BLOCK
        steps = min(min(full - k, stop - i), 2 * BLOCK)  # this many cannot overrun into the next task's part
        for j in range(i, i + steps - UNROLL + 1, UNROLL):
            for n in unrolled_range(UNROLL):
                out[k] = x[j + n]
                k += flags[j + n] != 0
        for j in range(i + steps - steps % UNROLL, i + steps):
            out[k] = x[j]
            k += flags[j] != 0
        i += steps
