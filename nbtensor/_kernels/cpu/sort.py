"""sort and argsort along the last axis. Both work on integer keys that encode NaN's order and the direction.

sort passes the keys to NumPy's SIMD sort, by rows or through `merge_sort`. argsort does the same with each
key and its index packed into 64 bits. Where they do not fit, or that sort is slow, we use our radix sort.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import SIGNED, Array, DType, float32, int32, int64, is_half
from nbtensor._kernels.cpu import elementwise, merge_sort, partition, radix, tuning
from nbtensor._kernels.scalar.keys import from_key, sort_key
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call, like, select, to_bits
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.numpy_loops import sort_loop
from nbtensor._runtime.recorders import preparation
from nbtensor._runtime.thread_count import get_num_threads

BATCH = 2048  # elements of short rows that are converted to keys at once, so that those loops fill vectors
_NO_BOUNDS = np.empty(0, int64)


def sort(x: Array, descending: bool) -> Array:
    if not x.size:
        return np.empty(x.shape, x.dtype)
    if x.itemsize < 4:  # NumPy's SIMD sort starts at 32 bits
        return elementwise.copy(
            sort(elementwise.copy(x, float32 if is_half(x.dtype) else int32), descending), x.dtype
        )
    x, out = elementwise.contiguous(x), buffer_pool.empty(x.shape, x.dtype)
    length = x.shape[-1]
    key = radix_key(x.dtype)
    flip = -int(descending)
    rows, keys = x.size // length, out.view(key).reshape(-1, length)
    tasks = tuning.task_count(8 * x.size, rows)
    simd = length * x.itemsize <= tuning.simd_sort_bytes()
    pieces = min(get_num_threads(), length // tuning.bucket_size)
    _prepare_sort(x.dtype)

    def method(longest: int) -> tuple[int, int, Scratch, Scratch]:
        """Return the last arguments of `_sort_values`, which choose NumPy's sort or the radix sort."""
        capacity = 0 if simd else longest
        return (
            sort_loop(key) if simd else 0,
            radix.sorter(key),
            Scratch(int64, capacity),
            radix.workspace(capacity),
        )

    if simd and pieces > 1 and rows < 2 * pieces and rows % get_num_threads():
        for row, target in zip(x.reshape(keys.shape), keys, strict=True):
            merge_sort.sort(row, target, flip, pieces)
    elif not simd and length > tuning.long_sort_row:
        for row, target in zip(_keys(x, descending, key), keys, strict=True):
            bounds = partition.partition(row, target, None)
            buckets, longest = len(bounds) - 1, int(np.diff(bounds).max())
            arguments = x, target, bounds, buckets, 0, flip, buckets, *method(longest)
            _sort_values.run(buckets, *arguments, threads=2 * length // longest)
    else:
        _sort_values.run(tasks, x, keys, _NO_BOUNDS, rows, length, flip, tasks, *method(length))
    if x.dtype.kind == "f":
        _restore_ties.run(tasks, x, out, rows, length, flip, tasks)
    return out


def argsort(x: Array, descending: bool) -> Array:
    """Return the indices that sort `x` stably."""
    out = buffer_pool.empty(x.shape, int64)
    if not x.size:
        return out
    keys = _keys(x, descending, radix_key(x.dtype))
    (rows, length), order = keys.shape, out.reshape(keys.shape)
    sorter = radix.sorter(keys.dtype)
    _prepare_buckets(x.dtype)
    _prepare_argsort(keys.dtype)
    packable = keys.itemsize == 4 and length <= 1 << 32
    # Here NumPy's sort falls behind on shorter rows than it does in `sort`.
    if packable and tuning.packed_argsort and 32 * length <= tuning.simd_sort_bytes():
        _argsort_packed(keys, order)
        return out
    if length <= tuning.long_sort_row:
        tasks = tuning.task_count(8 * x.size, rows)
        _sort_positions.run(tasks, keys, order, order, radix.workspace(length), rows, length, tasks, sorter)
        return out
    bucketed = buffer_pool.empty((length,), keys.dtype)
    for row, positions in zip(keys, order, strict=True):
        bounds = partition.partition(row, bucketed, positions)
        buckets, longest = len(bounds) - 1, int(np.diff(bounds).max())
        arguments = bucketed, positions, bounds, radix.workspace(longest), buckets, 0, buckets, sorter
        _sort_positions.run(buckets, *arguments, threads=2 * length // longest)
    return out


def _argsort_packed(keys: Array, order: Array) -> None:
    (rows, length), loop = keys.shape, sort_loop(int64)
    if length <= tuning.long_sort_row:
        tasks = tuning.task_count(8 * keys.size, rows)
        _sort_packed.run(tasks, keys, order, order, rows, length, tasks, loop)
        return
    for row, packed in zip(keys, order, strict=True):
        bounds = partition.partition(row, None, packed)
        _sort_packed.run(len(bounds) - 1, row, packed, bounds, len(bounds) - 1, 0, len(bounds) - 1, loop)


def radix_key(dtype: DType) -> DType:
    """Return the dtype of the keys on which `dtype` is radix-sorted."""
    return SIGNED[max(4, dtype.itemsize)]


@preparation
def _prepare_sort(dtype: DType) -> None:
    """Compile what long rows need at the first sort, so that no later length causes a wait."""
    merge_sort.sort(np.zeros(2, dtype), np.empty(2, radix_key(dtype)), 0, 2)
    if tuning.simd_sort_bytes() < tuning.cache_bytes():
        _prepare_buckets(dtype)


@preparation
def _prepare_buckets(dtype: DType) -> None:
    keys = _keys(np.zeros(1, dtype), False, radix_key(dtype))[0]
    partition.partition(keys, keys.copy(), None)


@preparation
def _prepare_argsort(key: DType) -> None:
    """Compile both argsort kernels at the first call, since the length can decide between them."""
    keys, order = np.empty(0, key), np.empty(0, int64)
    _sort_positions.run(0, keys, order, order, radix.workspace(0), 0, 0, 0, 0)
    if tuning.packed_argsort and key.itemsize == 4:
        _sort_packed.run(0, keys, order, order, 0, 0, 0, 0)


def _keys(x: Array, descending: bool, dtype: DType) -> Array:
    """Return the sort keys of `x`, as a matrix of its rows."""
    keys = buffer_pool.empty(x.shape, dtype)
    program = formula("sort_key(x, y)", (x.dtype, dtype), dtype)
    flip = np.array(-int(descending), dtype)
    return elementwise.evaluate(program, [x, flip], keys).reshape(-1, x.shape[-1])


@Kernel
def _sort_values(
    task: int,
    x: Pointer,
    keys: Pointer,
    bounds: Pointer,
    parts: int,
    length: int,
    flip: int,
    tasks: int,
    loop: int,
    sorter: int,
    unused_order: Pointer,
    workspace: Pointer,
) -> None:
    """Sort the keys of each part, and convert them to values. Parts are rows, or buckets if `length` is 0."""
    batch, stop = BATCH // length + 1 if length else 1, parts * (task + 1) // tasks
    for first in range(parts * task // tasks, stop, batch):
        last = min(stop, first + batch)
        for i in range(first * length, last * length):
            keys[i] = sort_key(x[i], flip)
        for part in range(first, last):
            start, count = _span(part, length, bounds)
            at = address_of(advance(keys, start))
            if not loop:
                call(sorter, at, address_of(unused_order), count, address_of(workspace))
            elif count > 1:
                call(loop, at, count, 0)
        start, count = _span(first, length, bounds)
        for i in range(start, start + count * (last - first)):
            keys[i] = to_bits(from_key(x[0], keys[i], flip))


@jitable
def _span(part: int, length: int, bounds: Pointer) -> tuple[int, int]:
    """Return the start and the size of a row, or of a bucket if `length` is 0."""
    return (part * length, length) if length else (bounds[part], bounds[part + 1] - bounds[part])


@Kernel
def _sort_positions(
    task: int,
    keys: Pointer,
    order: Pointer,
    bounds: Pointer,
    workspace: Pointer,
    parts: int,
    length: int,
    tasks: int,
    sorter: int,
) -> None:
    """Radix-sort keys with their indices. Parts are rows, or the buckets within `bounds` if `length` is 0."""
    for part in range(parts * task // tasks, parts * (task + 1) // tasks):
        start, count = _span(part, length, bounds)
        for i in range(length):
            order[start + i] = i
        call(
            sorter,
            address_of(advance(keys, start)),
            address_of(advance(order, start)),
            count,
            address_of(workspace),
        )


@Kernel
def _sort_packed(
    task: int, keys: Pointer, order: Pointer, bounds: Pointer, parts: int, length: int, tasks: int, loop: int
) -> None:
    """Sort keys packed with their indices. Parts are rows of `keys`, or packed buckets if `length` is 0."""
    for part in range(parts * task // tasks, parts * (task + 1) // tasks):
        start, count = _span(part, length, bounds)
        for i in range(length):
            order[start + i] = np.int64(keys[start + i]) << 32 | i
        if count > 1:
            call(loop, address_of(advance(order, start)), count, 0)
        for i in range(start, start + count):
            order[i] &= 0xFFFFFFFF


@jitable
def _lower_bound(row: Pointer, length: int, value: Scalar, flip: int) -> int:
    """Return the first index at which `value` is, or would be inserted, in a sorted row."""
    start, key = 0, sort_key(value, flip)
    while length > 0:
        half = length >> 1
        is_less = sort_key(row[start + half], flip) < key
        start, length = select(is_less, start + half + 1, start), select(is_less, length - half - 1, half)
    return start


@Kernel
def _restore_ties(task: int, x: Pointer, out: Pointer, rows: int, length: int, flip: int, tasks: int) -> None:
    """Restore the signs of zeros and the payloads of NaNs, which share keys, in their original order."""
    first, stop, has_ties = rows * task // tasks, rows * (task + 1) // tasks, length > BATCH
    for i in range(first * length, select(has_ties, 0, stop * length)):  # quicker than searching short rows
        has_ties |= not abs(x[i]) > 0
    for r in range(first, select(has_ties, stop, 0)):
        source, row = advance(x, r * length), advance(out, r * length)
        zeros = _lower_bound(row, length, like(row[0], 0), flip)
        if row[length - 1] == row[length - 1] and (zeros == length or row[zeros] != 0):
            continue
        nans = _lower_bound(row, length, like(row[0], np.nan), flip)
        for i in range(length):
            if source[i] == 0 and zeros < length:
                row[zeros] = source[i]
                zeros += 1
            elif source[i] != source[i] and nans < length:
                row[nans] = source[i]
                nans += 1
