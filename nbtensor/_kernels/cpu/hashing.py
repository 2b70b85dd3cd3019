"""Numbering the distinct integers of an array by hash tables, which beats a sort if they repeat.

Each thread gathers the keys of its part in a set. Those few are sorted, and go with their numbers into one
table, in which all look their keys up. A free slot holds the array's first key, so no value is reserved.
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

REPEATS = 4  # of the average key, below which a sort is quicker
SLOTS_PER_KEY = (3, 32)  # a collision costs a mispredicted branch, so a table that stays in cache is sparse
CACHED_SLOTS = 1 << 17
LONGEST_PROBE = 256  # slots; keys that collide more are left to the sort, so that no input is quadratic
AHEAD = 32  # keys between asking memory for a slot and reading it
SAMPLE = 4  # times the root of the size, which is enough for keys that repeat to show it


def unique_inverse(x: Array) -> tuple[Array, Array] | None:
    """The distinct integers in rising order, and where each of `x` is among them, or None for a sort."""
    if tuning.left_to_numpy(x.size):
        return None
    keys = elementwise.contiguous(x, x.dtype if x.itemsize == 8 else int64).reshape(-1)
    for values in _candidates(keys):
        if (inverse := _numbers(values.view(int64), keys.view(int64))) is not None:
            return values.astype(x.dtype, copy=False), inverse.reshape(x.shape)
    return None


def _candidates(keys: Array) -> Iterator[Array]:
    """The distinct keys of a sample, if each repeats there and so they may be all. Then the true ones."""
    spots = np.random.default_rng(0).integers(keys.size, size=SAMPLE * math.isqrt(keys.size))
    seen, counts = np.unique(keys[np.append(0, spots)], return_counts=True)
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    if not once:
        yield seen
    expected = len(seen) + once * (once - 1) // (2 * twice + 2)  # Chao's estimate
    if (found := _distinct(keys, expected)) is not None:
        yield found


def _distinct(keys: Array, expected: int) -> Array | None:
    """A set that overflows is tried again, larger."""
    while expected * REPEATS <= keys.size:
        bits = _bits_for(expected)
        tasks = tuning.task_count(keys.size, min(get_num_threads(), keys.size // (REPEATS * expected)))
        sets, sizes = buffer_pool.empty((tasks, 1 << bits), int64), np.empty(tasks, int64)
        _collect.run(tasks, keys.view(int64), sets, sizes, keys.size, bits, tasks)
        if sizes.min() >= 0:
            parts = [own[:size].view(keys.dtype) for own, size in zip(sets, sizes, strict=True)]
            found = sort.sort(np.concatenate([keys[:1], *parts]), False)
            return mask.compress(found, np.append(True, found[1:] != found[:-1]))
        expected = 1 << bits
    return None


def _numbers(values: Array, keys: Array) -> Array | None:
    """None if the values collide too much, or lack one of the keys. They must have the first."""
    bits, first = _bits_for(len(values)), int(keys[0])
    table, out = buffer_pool.empty((1 << bits, 2), int64), buffer_pool.empty(keys.shape, int64)
    failed, tasks = np.zeros(1, int64), tuning.task_count(keys.size, keys.size)
    _enter.run(1, values, table, failed, len(values), bits, first, int((values == first).argmax()))
    _look_up.run(tasks, keys, table, out, failed, keys.size, bits, tasks)
    return None if failed[0] else out


def _bits_for(keys: int) -> int:
    fewest, most = SLOTS_PER_KEY
    return (max(fewest * keys, min(most * keys, CACHED_SLOTS)) - 1).bit_length()


@jitable
def _home(key: int, bits: int) -> Scalar:
    """The leading bits of a product with 2**64 over the golden ratio."""
    folded = np.uint64(key) ^ np.uint64(key) >> np.uint64(32)
    return np.int64(folded * np.uint64(-0x61C8864680B583EB) >> np.uint64(64 - bits))


@jitable
def _slot(table: Pointer, step: int, bits: int, key: int, free: int) -> Scalar:
    """The one that holds `key` or is the first free one, or -1. Slots are `step` words apart."""
    slot = _home(key, bits)
    for _ in range(LONGEST_PROBE):
        if table[step * slot] == key or table[step * slot] == free:
            return slot
        slot = slot + 1 & (1 << bits) - 1
    return -1


@Kernel
def _collect(
    task: int, keys: Pointer, sets: Pointer, sizes: Pointer, count: int, bits: int, tasks: int
) -> None:
    """Each set ends with its keys at its start, and a size of -1 if it got more than half full."""
    own, free, room = advance(sets, task << bits), keys[0], 1 << bits - 1
    for slot in range(1 << bits):
        own[slot] = free
    sizes[task], is_large = -1, 1 << bits > CACHED_SLOTS
    for i in range(count * task // tasks, count * (task + 1) // tasks):
        if is_large:
            prefetch(address_of(advance(own, _home(keys[min(i + AHEAD, count - 1)], bits))))
        key = keys[i]
        if own[_home(key, bits)] != key:
            slot = _slot(own, 1, bits, key, free)
            if slot < 0 or not room:
                return
            room -= own[slot] != key
            own[slot] = key
    size: Scalar = 0
    for slot in range(1 << bits):
        own[size] = key = own[slot]
        size += key != free
    sizes[task] = size


@Kernel
def _enter(
    task: int,
    values: Pointer,
    table: Pointer,
    failed: Pointer,
    count: int,
    bits: int,
    free: int,
    number: int,
) -> None:
    """Free slots have the `number` of the key that marks them, so they answer for it."""
    for slot in range(1 << bits):
        table[2 * slot], table[2 * slot + 1] = free, number
    for i in range(count):
        prefetch(address_of(advance(table, 2 * _home(values[min(i + AHEAD, count - 1)], bits))))
        slot = _slot(table, 2, bits, values[i], free)
        if slot < 0:
            failed[0] = 1
            return
        table[2 * slot], table[2 * slot + 1] = values[i], i


@Kernel
def _look_up(
    task: int, keys: Pointer, table: Pointer, out: Pointer, failed: Pointer, count: int, bits: int, tasks: int
) -> None:
    if failed[0]:
        return
    is_large = 1 << bits > CACHED_SLOTS
    for i in range(count * task // tasks, count * (task + 1) // tasks):
        if is_large:
            prefetch(address_of(advance(table, 2 * _home(keys[min(i + AHEAD, count - 1)], bits))))
        key = keys[i]
        slot = _home(key, bits)
        if table[2 * slot] != key:
            slot = _slot(table, 2, bits, key, keys[0])
            if slot < 0 or table[2 * slot] != key:
                failed[0] = 1
                return
        out[i] = table[2 * slot + 1]
