"""Scatter and scatter-add at checked indices, in the order given, bitwise identical at any thread count.

Floats narrower than float64 are accumulated in float64 and rounded once. A small target is widened whole. For
a large one the picks are sorted by destination, and one run of accumulators is held at a time. Both ways give
the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import indexing, shapes
from nbtensor._base.dtypes import SIGNED, Array, DType, float64, int64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE, prefetch_bytes
from nbtensor._kernels.cpu.picks import (
    FETCHED_BYTES,
    PREFETCH_DISTANCE,
    Access,
    access_of,
    offset_of,
    sort_picks,
)
from nbtensor._kernels.layout import reach
from nbtensor._kernels.scalar.fold import accumulator
from nbtensor._kernels.scalar.program import cast, in_memory, scalar_function
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import on_stack, pointer
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Scratch, address, kernel_family
from nbtensor._runtime.thread_count import get_num_threads

BATCH = 1024  # picks that a task filters at a time for those in its own part of the target
COLUMNS = 1024  # columns that are accumulated at a time; more would not fit in L1
MAX_TARGET_RATIO = 2  # up to this many target elements for each value, widening all beats sorting


def store(target: Array, axis: int, indices: Sequence[Array], values: Array, shape: Shape) -> None:
    """Scatter `values`. The last write to an element wins. `shape` is the selection's, and is not empty."""
    _run_in_order(target, axis, indices, values, shape, add=False)


def add(
    target: Array, axis: int, indices: Sequence[Array], values: Array, initial: Array | None = None
) -> None:
    """Scatter-add into a target that does not overlap itself.

    With `initial`, the target is uninitialized, and starts from those values.
    """
    shape = indexing.gathered_shape(target.shape, axis, [index.shape for index in indices])
    size = math.prod(shape)
    wide = target.dtype if target.dtype.kind in "iu" else accumulator(target.dtype)
    small = tuning.left_to_numpy(size, target.dtype)
    if not small and wide != target.dtype:
        if _is_widened_whole(target, axis + len(indices), size):
            totals = buffer_pool.empty(target.shape, wide)
            elementwise.assign(totals, target if initial is None else initial)
            _run_in_order(totals, axis, indices, values, shape, add=True)
            elementwise.assign(target, totals)
        else:
            _run_sorted(target, axis, indices, values, shape, initial)
        return
    if initial is not None:
        elementwise.assign(target, initial)
    if not small:
        _run_in_order(target, axis, indices, values, shape, add=True)
    elif size:
        _add_with_numpy(target, axis, indices, values, wide, size)


def _is_widened_whole(target: Array, stop: int, size: int) -> bool:
    """Whether to accumulate in a float64 copy of the whole target, instead of sorting the picks.

    Sorting pays for a target that is sparsely indexed, or that has long runs and does not fit in cache.
    """
    short_runs = math.prod(target.shape[stop:]) * target.itemsize < LINE
    cached = target.size * float64.itemsize < tuning.serial_scatter_bytes
    low, high = reach(target.shape, target.strides)
    destination_bits = ((high - low) // target.itemsize).bit_length()
    packable = destination_bits + size.bit_length() < 64  # a destination and a position share an int64
    return not packable or (target.size <= MAX_TARGET_RATIO * size and (short_runs or cached))


def _add_with_numpy(
    target: Array, axis: int, indices: Sequence[Array], values: Array, wide: DType, size: int
) -> None:
    """Scatter-add by `np.add.at`, with accumulators of the dtype `wide`."""
    lead: Any = (slice(None),) * axis
    if wide == target.dtype:
        quiet().run(np.add.at, target, (*lead, *indices), values)
        return
    picked: Any = ...
    if target.size > max(MAX_TARGET_RATIO * size, tuning.small_size):  # widen only the indexed elements
        sizes = target.shape[axis : axis + len(indices)]
        flat = np.ravel_multi_index([index.astype(int64) for index in indices], sizes, "wrap")
        places = np.unique(flat)
        picked = *lead, *np.unravel_index(places, sizes)
        indices = [places.searchsorted(flat)]
    totals = buffer_pool.reclaiming(lambda: target[picked].astype(wide))
    quiet().run(np.add.at, totals, (*lead, *indices), buffer_pool.reclaiming(values.astype, wide))
    quiet().run(target.__setitem__, picked, totals)


def _as_grid(values: Array, shape: Shape, access: Access) -> Array:
    """Return `values` broadcast and reshaped to (outer, picks, inner)."""
    grid = access.outer, access.picks.size, access.inner
    expanded = np.broadcast_to(values, shape)
    try:
        return expanded.reshape(grid, copy=False)
    except ValueError:
        return elementwise.copy(expanded).reshape(grid)


def _run_in_order(
    target: Array, axis: int, indices: Sequence[Array], values: Array, shape: Shape, add: bool
) -> None:
    """Store or add the values in the order given. Threads divide the outer axis, and then the target."""
    access = access_of(target, axis, indices)
    values = _as_grid(values, shape, access)
    threads = 1 if shapes.may_overlap_itself(target) else tuning.task_count(values.size, get_num_threads())
    slices = min(threads, access.outer)
    owners = min(threads // slices, max(4, access.inner))  # each owner reads every pick
    low, high = reach(target.shape[axis:], target.strides[axis:])
    if access.inner == 1 and high - low < tuning.serial_scatter_bytes:
        owners = 1
    kinds = (target.dtype, values.dtype) if add else (SIGNED[target.itemsize],) * 2
    owned_bytes = -(-(high + 1 - low) // owners)
    parts = slices, owners, low, owned_bytes, Scratch(int64, 2 * BATCH + 2)
    arguments = address(target), address(values), *values.strides, *access, access.picks.size, *parts
    _in_order_kernel(*kinds, add).run(slices * owners, *arguments)


def _run_sorted(
    target: Array, axis: int, indices: Sequence[Array], values: Array, shape: Shape, initial: Array | None
) -> None:
    """Sort the picks by destination, and add up the values of each destination in float64."""
    access = access_of(target, axis, indices)
    values, count = _as_grid(values, shape, access), access.picks.size
    groups = sort_picks(access, reach(target.shape[axis:], target.strides[axis:]), target.itemsize)
    source, rows = target, 0
    if initial is not None:
        alike = (initial.shape, initial.strides) == (target.shape, target.strides)
        if alike and 0 < access.wrap <= count:  # most rows are picked, so copying them first is a wasted pass
            source, rows = initial, access.wrap
        else:
            elementwise.assign(target, initial)
    tasks = tuning.task_count(values.size, access.outer * count)
    places = address(target) + groups.offset, access.outer_stride, groups.stride, access.inner_stride
    sizes = access.outer, count, access.inner, groups.position_bits, tasks
    start = address(source) - address(target), rows
    _sorted_kernel(target.dtype).run(
        tasks, *places, *start, address(values), *values.strides, groups.entries, *sizes
    )


@kernel_family
def _sorted_kernel(dtype: DType) -> Function:
    """A task sums the groups of sorted entries that start in its range, and prefetches their runs.

    Accumulators start from the values `initial` bytes past their destination. If that is another array, of
    `rows` rows, the rows that no group covers are copied from it.
    """
    item, size = in_memory(dtype).type, dtype.itemsize
    widen, narrow = scalar_function(cast(dtype, float64)), scalar_function(cast(float64, dtype))

    @jitable
    def copy(start: int, stop: int, initial: int) -> None:
        for i in range((stop - start) // size):
            pointer(start, item)[i] = pointer(start + initial, item)[i]

    @jitable
    def read(totals: Pointer, at: int, stride: int, width: int, add: bool) -> None:
        if stride == size:
            for i in range(width):
                totals[i] = totals[i] + widen(pointer(at, item)[i]) if add else widen(pointer(at, item)[i])
        else:
            for i in range(width):
                value = widen(pointer(at + i * stride, item)[0])
                totals[i] = totals[i] + value if add else value

    @jitable
    def write(totals: Pointer, to: int, stride: int, width: int) -> None:
        if stride == size:
            for i in range(width):
                pointer(to, item)[i] = narrow(totals[i])
        else:
            for i in range(width):
                pointer(to + i * stride, item)[0] = narrow(totals[i])

    def run(
        task: int, x: int, outer_stride: int, stride: int, inner_stride: int, initial: int, rows: int,
        values: int, values_outer: int, values_pick: int, values_inner: int,
        entries: Pointer, outer: int, count: int, inner: int, bits: int, tasks: int,
    ) -> None:  # fmt: skip
        first, stop = outer * count * task // tasks, outer * count * (task + 1) // tasks
        totals, mask = on_stack(np.float64, COLUMNS), (1 << bits) - 1
        fetched = min(inner * size, FETCHED_BYTES)
        for o in range(first // count, (stop + count - 1) // count):
            origin = x + o * outer_stride
            start, last = max(0, first - o * count), min(count, stop - o * count)
            while 0 < start < last and entries[start] >> bits == entries[start - 1] >> bits:
                start += 1
            while start < last:
                place, end = entries[start] >> bits, start
                for chunk in range((inner + COLUMNS - 1) // COLUMNS):
                    column, width = chunk * COLUMNS, min(COLUMNS, inner - chunk * COLUMNS)
                    to, end = origin + place * stride + column * inner_stride, start
                    source = values + o * values_outer + column * values_inner
                    upcoming = origin + (entries[min(start + PREFETCH_DISTANCE, count - 1)] >> bits) * stride
                    prefetch_bytes(upcoming + initial, fetched)
                    read(totals, to + initial, inner_stride, width, False)
                    while end < count and entries[end] >> bits == place:
                        prefetch_bytes(
                            source + (entries[min(end + PREFETCH_DISTANCE, count - 1)] & mask) * values_pick,
                            fetched,
                        )
                        read(totals, source + (entries[end] & mask) * values_pick, values_inner, width, True)
                        end += 1
                    write(totals, to, inner_stride, width)
                if rows:
                    following = entries[end] >> bits if end < count else rows
                    copy(origin + (place + 1) * stride, origin + following * stride, initial)
                    if start == 0:
                        copy(origin, origin + place * stride, initial)
                start = end

    return run


@kernel_family
def _in_order_kernel(target_type: DType, source_type: DType, add: bool) -> Function:
    """Each task filters all the picks for those in its own part of the target, so none needs atomics."""
    item, size = target_type.type, target_type.itemsize
    given, given_size = in_memory(source_type).type, source_type.itemsize
    convert = scalar_function(cast(source_type, target_type))

    @jitable
    def store(target: Pointer, source: Pointer, i: int) -> None:
        target[i] = target[i] + convert(source[i]) if add else source[i]

    def run(
        task: int,
        x: int,
        values: int,
        values_outer: int,
        values_pick: int,
        values_inner: int,
        outer: int,
        outer_stride: int,
        picks: Pointer,
        wrap: int,
        stride: int,
        inner: int,
        inner_stride: int,
        count: int,
        slices: int,
        owners: int,
        low: int,
        owned_bytes: int,
        filtered: Pointer,
    ) -> None:
        part, floor = task // owners, low + task % owners * owned_bytes
        for o in range(outer * part // slices, outer * (part + 1) // slices):
            if owners == 1 and inner == 1:
                for k in range(count):
                    to = x + o * outer_stride + offset_of(picks[k], wrap, stride)
                    store(pointer(to, item), pointer(values + o * values_outer + k * values_pick, given), 0)
                continue
            for batch in range((count + BATCH - 1) // BATCH):
                kept: Scalar = 0
                for k in range(batch * BATCH, min(count, batch * BATCH + BATCH)):
                    offset = offset_of(picks[k], wrap, stride)
                    filtered[2 * kept] = x + o * outer_stride + offset
                    filtered[2 * kept + 1] = values + o * values_outer + k * values_pick
                    kept += np.uint64(offset - floor) < np.uint64(owned_bytes)
                if inner == 1:
                    for k in range(kept):
                        store(pointer(filtered[2 * k], item), pointer(filtered[2 * k + 1], given), 0)
                    continue
                for k in range(kept):
                    upcoming = 2 * min(k + PREFETCH_DISTANCE, kept - 1)
                    prefetch_bytes(filtered[upcoming], min(inner * size, FETCHED_BYTES))
                    prefetch_bytes(filtered[upcoming + 1], min(inner * given_size, FETCHED_BYTES))
                    to, at = filtered[2 * k], filtered[2 * k + 1]
                    if inner_stride == size and values_inner == given_size:
                        for i in range(inner):
                            store(pointer(to, item), pointer(at, given), i)
                    elif inner_stride == size and values_inner == 0 and not add:
                        value = pointer(at, given)[0]
                        for i in range(inner):
                            pointer(to, item)[i] = value
                    else:
                        for i in range(inner):
                            store(
                                pointer(to + i * inner_stride, item), pointer(at + i * values_inner, given), 0
                            )

    return run
