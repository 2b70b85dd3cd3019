"""`unique_inverse` for integers by hash tables with linear probing, which beats a sort if values repeat.

Each thread collects the keys of its part in a set. Those few keys are sorted, and go with their ranks into
one table, in which every thread looks up its keys. An empty slot holds the array's first key, so no value is
reserved.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import elementwise, mask, sort, tuning
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.thread_count import get_num_threads

REPEATS = 4  # if the average key occurs less often than this, a sort is faster
# The fewest and the most slots for each key. A collision costs a mispredicted branch, so a table is made
# sparser for as long as it fits in cache.
SLOTS_PER_KEY = (3, 32)
CACHED_SLOTS = 1 << 17  # the largest table that counts as fitting in cache
LONGEST_PROBE = 256  # slots; keys that collide more are left to the sort, so that no input is quadratic
PREFETCH_DISTANCE = 32  # in keys
SAMPLE = 4  # the sample size over the square root of the array's, which is enough to show repeats


def unique_inverse(x: Array) -> tuple[Array, Array] | None:
    """Return the sorted distinct integers and each element's index among them, or None to ask for a sort."""
    if tuning.left_to_numpy(x.size):
        return None
    keys = elementwise.contiguous(x, x.dtype if x.itemsize == 8 else int64).reshape(-1)
    for values in _candidates(keys):
        if (inverse := _ranks(values.view(int64), keys.view(int64))) is not None:
            return values.astype(x.dtype, copy=False), inverse.reshape(x.shape)
    return None


def _candidates(keys: Array) -> Iterator[Array]:
    """Yield sorted arrays that may hold every distinct key, the cheapest first.

    If each key of a sample repeats within it, the sample probably has them all. The next try collects the
    keys of the whole array.
    """
    sampled = np.random.default_rng(0).integers(keys.size, size=SAMPLE * math.isqrt(keys.size))
    seen, counts = np.unique(keys[np.append(0, sampled)], return_counts=True)
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    if not once:
        yield seen
    expected = len(seen) + once * (once - 1) // (2 * twice + 2)  # Chao's estimate
    if (distinct := _distinct(keys, expected)) is not None:
        yield distinct


def _distinct(keys: Array, expected: int) -> Array | None:
    """Return the sorted distinct keys, or None if they are too many. A set that overflows is enlarged."""
    while expected * REPEATS <= keys.size:
        bits = _bits_for(expected)
        tasks = tuning.task_count(keys.size, min(get_num_threads(), keys.size // (REPEATS * expected)))
        sets = buffer_pool.empty((tasks, 1 << bits), int64)
        sizes = np.empty(tasks, int64)
        _collect.run(tasks, keys.view(int64), sets, sizes, keys.size, bits, tasks)
        if sizes.min() >= 0:
            parts = [row[:size].view(keys.dtype) for row, size in zip(sets, sizes, strict=True)]
            distinct = sort.sort(np.concatenate([keys[:1], *parts]), False)
            return mask.compress(distinct, np.append(True, distinct[1:] != distinct[:-1]))
        expected = 1 << bits
    return None


def _ranks(values: Array, keys: Array) -> Array | None:
    """Return each key's index in `values`, or None if those collide too much or lack a key.

    `values` must include the first key.
    """
    bits, first = _bits_for(len(values)), int(keys[0])
    table, out = buffer_pool.empty((1 << bits, 2), int64), buffer_pool.empty(keys.shape, int64)
    failed, tasks = np.zeros(1, int64), tuning.task_count(keys.size, keys.size)
    _build_table.run(1, values, table, failed, len(values), bits, first, int((values == first).argmax()))
    _look_up.run(tasks, keys, table, out, failed, keys.size, bits, tasks)
    return None if failed[0] else out


def _bits_for(keys: int) -> int:
    """Return the base-2 logarithm of the size of a table for this many keys."""
    fewest, most = SLOTS_PER_KEY
    return (max(fewest * keys, min(most * keys, CACHED_SLOTS)) - 1).bit_length()


@jitable
def _hash(key: int, bits: int) -> Scalar:
    """Return a key's first slot by Fibonacci hashing, which multiplies by 2**64 / golden ratio."""
    folded = np.uint64(key) ^ np.uint64(key) >> np.uint64(32)
    return np.int64(folded * np.uint64(-0x61C8864680B583EB) >> np.uint64(64 - bits))


@jitable
def _slot(table: Pointer, step: int, bits: int, key: int, free: int) -> Scalar:
    """Probe for the slot that holds `key` or is empty, or return -1. Slots are `step` words apart."""
    slot = _hash(key, bits)
    for _ in range(LONGEST_PROBE):
        if table[step * slot] == key or table[step * slot] == free:
            return slot
        slot = slot + 1 & (1 << bits) - 1
    return -1


@Kernel
def _collect(
    task: int, keys: Pointer, sets: Pointer, sizes: Pointer, count: int, bits: int, tasks: int
) -> None:
    """Fill a set for each task, and compact its keys to its start. A set over half full gets size -1."""
    table, free, remaining = advance(sets, task << bits), keys[0], 1 << bits - 1
    for slot in range(1 << bits):
        table[slot] = free
    sizes[task], is_large = -1, 1 << bits > CACHED_SLOTS
    for i in range(count * task // tasks, count * (task + 1) // tasks):
        if is_large:
            prefetch(address_of(advance(table, _hash(keys[min(i + PREFETCH_DISTANCE, count - 1)], bits))))
        key = keys[i]
        if table[_hash(key, bits)] != key:
            slot = _slot(table, 1, bits, key, free)
            if slot < 0 or not remaining:
                return
            remaining -= table[slot] != key
            table[slot] = key
    size: Scalar = 0
    for slot in range(1 << bits):
        table[size] = key = table[slot]
        size += key != free
    sizes[task] = size


@Kernel
def _build_table(
    task: int,
    values: Pointer,
    table: Pointer,
    failed: Pointer,
    count: int,
    bits: int,
    free: int,
    number: int,
) -> None:
    """Build the table. Empty slots hold the key `free` and its `number`, so a lookup of that key succeeds."""
    for slot in range(1 << bits):
        table[2 * slot], table[2 * slot + 1] = free, number
    for i in range(count):
        prefetch(address_of(advance(table, 2 * _hash(values[min(i + PREFETCH_DISTANCE, count - 1)], bits))))
        slot = _slot(table, 2, bits, values[i], free)
        if slot < 0:
            failed[0] = 1
            return
        table[2 * slot], table[2 * slot + 1] = values[i], i


@Kernel
def _look_up(
    task: int, keys: Pointer, table: Pointer, out: Pointer, failed: Pointer, count: int, bits: int, tasks: int
) -> None:
    """Store each key's rank in `out`, or set `failed` if the table lacks one."""
    if failed[0]:
        return
    is_large = 1 << bits > CACHED_SLOTS
    for i in range(count * task // tasks, count * (task + 1) // tasks):
        if is_large:
            prefetch(address_of(advance(table, 2 * _hash(keys[min(i + PREFETCH_DISTANCE, count - 1)], bits))))
        key = keys[i]
        slot = _hash(key, bits)
        if table[2 * slot] != key:
            slot = _slot(table, 2, bits, key, keys[0])
            if slot < 0 or table[2 * slot] != key:
                failed[0] = 1
                return
        out[i] = table[2 * slot + 1]
