"""Dealing one long row of keys into buckets that threads can sort apart, each within its cache.

The range of a sample is cut into many equal cells, and a table gives neighbouring cells to the same
bucket until it has its share of the sample. Keys keep their order within a bucket.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.radix import above
from nbtensor._runtime.intrinsics import address_of, advance, like, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.thread_count import get_num_threads

MAX_BUCKETS = 512  # more would write to more places at once than the caches can follow
CELL_BITS = 14  # more cells make the buckets more even, but their table leaves the first-level cache
AHEAD = 16  # slots between asking memory for a place in a bucket and filling it
SAMPLES_PER_BUCKET = 16


def partition(keys: Array, dealt: Array | None, order: Array | None) -> Array:
    """Fill `dealt` with `keys`, and `order` with where each came from. Return the buckets' bounds.

    Without `dealt`, each 32-bit key goes into the upper half of its entry in `order`.
    """
    size = len(keys)
    buckets = max(2, min(MAX_BUCKETS, size // tuning.bucket_size))
    spots = shapes.scattered(buckets * SAMPLES_PER_BUCKET, size)
    sample = np.sort(keys[spots]).astype(int64)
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
    targets = keys if dealt is None else dealt, slots if order is None else order
    _deal.run(tasks, keys, table, slots, *targets, dealt is not None, order is not None, *layout)
    return np.append(0, ends[:, -1])


@jitable
def _cell(key: Scalar, low: int, high: int, shift: int) -> Scalar:
    return above(min(max(key, like(key, low)), like(key, high)), low) >> np.uint64(shift)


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
    mine = advance(counts, task * buckets)
    for i in range(size * task // tasks, size * (task + 1) // tasks):
        mine[table[_cell(keys[i], low, high, shift)]] += 1


@Kernel
def _deal(
    task: int,
    keys: Pointer,
    table: Pointer,
    slots: Pointer,
    dealt: Pointer,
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
    mine = advance(slots, task * buckets)
    for i in range(size * task // tasks, size * (task + 1) // tasks):
        key = keys[i]
        bucket = table[_cell(key, low, high, shift)]
        slot = mine[bucket]
        mine[bucket] = slot + 1
        if with_keys:
            dealt[slot] = key
            prefetch(address_of(advance(dealt, slot + AHEAD)))
        if with_order:
            order[slot] = i if with_keys else np.int64(key) << 32 | i
            prefetch(address_of(advance(order, slot + AHEAD)))
