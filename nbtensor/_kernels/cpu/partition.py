"""Partitioning one long row of keys into buckets that threads sort separately in cache, as in a sample sort.

The range of a sample is divided into many equal cells. A table assigns adjacent cells to one bucket until
that has its share of the sample. The partition is stable.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.radix import distance_above
from nbtensor._runtime.intrinsics import address_of, advance, like, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.thread_count import get_num_threads

MAX_BUCKETS = 512  # more would write to more places at once than the caches can follow
CELL_BITS = 14  # more cells make the buckets more even, but their table leaves the first-level cache
PREFETCH_DISTANCE = 16  # in slots of a bucket
SAMPLES_PER_BUCKET = 16


def partition(keys: Array, bucketed: Array | None, order: Array | None) -> Array:
    """Fill `bucketed` with the keys, and `order` with their original indices. Return the buckets' bounds.

    Without `bucketed`, each 32-bit key goes into the upper half of its entry in `order`.
    """
    size = len(keys)
    buckets = max(2, min(MAX_BUCKETS, size // tuning.bucket_size))
    sampled = shapes.sample_positions(buckets * SAMPLES_PER_BUCKET, size)
    sample = np.sort(keys[sampled]).astype(int64)
    low, high = int(sample[0]), int(sample[-1])
    shift = max(0, (high - low).bit_length() - CELL_BITS)
    cells = ((sample - sample[0]).view(np.uint64) >> np.uint64(shift)).astype(int64)
    firsts = np.append(cells[::SAMPLES_PER_BUCKET], cells[-1] + 1)
    table = np.repeat(np.arange(buckets, dtype=np.uint16), np.diff(firsts))

    tasks = tuning.task_count(size, 2 * get_num_threads())
    counts = np.zeros((tasks, buckets), int64)
    layout = size, tasks, buckets, low, high, shift
    _count.run(tasks, keys, table, counts, *layout)
    ends = np.cumsum(counts.T).reshape(buckets, tasks)
    slots = np.ascontiguousarray(ends.T - counts)
    targets = keys if bucketed is None else bucketed, slots if order is None else order
    _scatter.run(tasks, keys, table, slots, *targets, bucketed is not None, order is not None, *layout)
    return np.append(0, ends[:, -1])


@jitable
def _cell(key: Scalar, low: int, high: int, shift: int) -> Scalar:
    """Return the cell of a key. Keys beyond the range of the sample go to its first or last cell."""
    return distance_above(min(max(key, like(key, low)), like(key, high)), low) >> np.uint64(shift)


@Kernel
def _count(
    task: int,
    keys: Pointer,
    table: Pointer,
    counts: Pointer,
    size: int,
    tasks: int,
    buckets: int,
    low: int,
    high: int,
    shift: int,
) -> None:
    """Count a task's keys in each bucket."""
    task_bins = advance(counts, task * buckets)
    for i in range(size * task // tasks, size * (task + 1) // tasks):
        task_bins[table[_cell(keys[i], low, high, shift)]] += 1


@Kernel
def _scatter(
    task: int,
    keys: Pointer,
    table: Pointer,
    slots: Pointer,
    bucketed: Pointer,
    order: Pointer,
    with_keys: int,
    with_order: int,
    size: int,
    tasks: int,
    buckets: int,
    low: int,
    high: int,
    shift: int,
) -> None:
    """Move a task's keys, their indices or both to the next `slots` of their buckets."""
    task_bins = advance(slots, task * buckets)
    for i in range(size * task // tasks, size * (task + 1) // tasks):
        key = keys[i]
        bucket = table[_cell(key, low, high, shift)]
        slot = task_bins[bucket]
        task_bins[bucket] = slot + 1
        if with_keys:
            bucketed[slot] = key
            prefetch(address_of(advance(bucketed, slot + PREFETCH_DISTANCE)))
        if with_order:
            order[slot] = i if with_keys else np.int64(key) << 32 | i
            prefetch(address_of(advance(order, slot + PREFETCH_DISTANCE)))
