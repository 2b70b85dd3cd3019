"""Deterministic scatter and scatter-add, for indices that may repeat.

A stable sort groups the values for each destination, in their original order. The thread of the last one
stores it, or the thread of the first adds them all. Whole chunks of a long run are summed beforehand, so a
popular destination is no bottleneck. Floats are added in float64, and rounded once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, int32, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, sort, tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.operands import MOST_LANES, in_vectors
from nbtensor._kernels.layout import Axis, axes_of, coalesce, reach
from nbtensor._kernels.scalar.fold import accumulator
from nbtensor._kernels.scalar.program import cast, formula, in_memory, scalar_function
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES, block_index, load, registers, store, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family, min_blocks
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, Pointer, jitable

CHUNK = 256  # a run of up to this many values is added one by one, as on the CPU


def scatter(
    target: DeviceArray, axis: int, indices: Sequence[DeviceArray], values: DeviceArray, add: bool
) -> None:
    """Store or add `values` at the indices. They must have the gathered shape, and not be empty."""
    gpu, stop = target.gpu, axis + len(indices)
    picked = shapes.broadcast("index", *(i.shape for i in indices))
    count, before, after = math.prod(picked), target.shape[:axis], target.shape[stop:]
    keys, order, lowest, unit = _sorted_places(target.shape[axis:stop], target.strides[axis:stop], indices)
    try:
        values = values.reshape((*before, count, *after))
    except ValueError:
        values = elementwise.copy(values).reshape((*before, count, *after))
    rest = values.size // count

    def axes_for(index_count: int) -> list[Axis]:
        """The axes of the target, the values, a counter over the indices, and one over the other axes."""
        others, line = (*before, 1, *after), (*[1] * len(before), index_count, *[1] * len(after))
        layouts = (
            (others, (*target.strides[:axis], 0, *target.strides[stop:])),
            (others, values.strides),
            (line, (1,) * len(line)),
            (others, shapes.dense_strides(others)),
        )
        return coalesce(axes_of((*before, index_count, *after), layouts))

    start, stride = target.address + lowest, values.strides[axis]
    width = _width(axes_for(count), target.itemsize, start, unit, values.address, stride)

    def launch(kernel: CudaKernel, index_count: int, *arguments: Any) -> None:
        axes, size = axes_for(index_count), index_count * rest // width
        table = table_for(gpu, [*axes[:-1], *(in_vectors(inner, width) for inner in axes[-1:])], 4)
        kernel.run(gpu, tuning.ceil_div(size, THREADS), size, table, keys, order, values, stride, *arguments)

    chunks = count // CHUNK if add else 0
    kind = target.dtype if add else SIGNED.get(target.itemsize, target.dtype)
    sums = gpu.empty((chunks, rest), _total_type(kind))
    if chunks:
        launch(_chunk_sums(kind, keys.dtype, width), chunks, sums, rest)
    launch(_write(kind, keys.dtype, add, width), count, sums, rest, start, unit, count)


def _width(axes: Sequence[Axis], size: int, *offsets: int) -> int:
    """The elements that a thread takes as one vector.

    Each has its own accumulator, so this changes no result.
    """
    if math.prod(axis.size for axis in axes) < max(2, tuning.small_size):
        return 1
    width, outer = min(MOST_LANES, VECTOR_BYTES // size), [n for axis in axes[:-1] for n in axis.strides[:2]]
    is_aligned = math.gcd(axes[-1].size * size, *offsets, *outer) % (width * size) == 0
    return width if is_aligned and axes[-1].strides == (size, size, 0, 1) else 1


def _sorted_places(
    sizes: Shape, strides: Shape, indices: Sequence[DeviceArray]
) -> tuple[DeviceArray, DeviceArray, int, int]:
    """Sort the destinations. Return the sorted keys, their original positions, `lowest` and `unit`.

    The byte offset of a key's destination is `lowest + key * unit`.
    """
    (lowest, highest), unit = reach(sizes, strides), math.gcd(*strides) or 1
    bits = ((highest - lowest) // unit).bit_length()
    key = int32 if bits < 32 else int64
    keys: Any = np.array(-lowest // unit, key)
    for index, size, stride in sorted(
        zip(indices, sizes, strides, strict=True), key=lambda term: term[0].size
    ):
        program = formula("x + select(y < 0, y + z, y) * w", (key, index.dtype, int64, int64), key, int64)
        keys = elementwise.evaluate(program, [keys, index, np.array(size), np.array(stride // unit)])
    return *sort.with_order(elementwise.contiguous(keys).reshape(-1), bits), lowest, unit


_locate = locator(4, 1)


def _total_type(kind: DType) -> DType:
    return kind if kind.kind in "iu" else accumulator(kind)


@functools.cache
def _adder(kind: DType, width: int) -> Function:
    item, wide = in_memory(kind).type, _total_type(kind).type
    widen = scalar_function(cast(kind, _total_type(kind)))

    @jitable
    def add_values(totals: Pointer, order: int, source: int, stride: int, start: int, stop: int) -> None:
        items = registers(item, width)
        for j in range(start, stop):
            load(items, 0, source + pointer(order, np.int64)[j] * stride, width)
            for e in range(width):
                totals[e] = wide(totals[e] + widen(items[e]))

    return add_values


@kernel_family
def _chunk_sums(kind: DType, key: DType, width: int) -> Function:
    """Sum each chunk of sorted values that has a single destination."""
    wide, key_type, add_values = _total_type(kind).type, key.type, _adder(kind, width)

    def run(
        size: int, table: int, keys: int, order: int, values: int, stride: int, sums: int, rest: int
    ) -> None:
        i = block_index() * THREADS + thread_index()
        at, totals = registers(np.int64, 4), registers(wide, width)
        _locate(table, i, 0, size - 1, at)
        first, places = at[2] * CHUNK, pointer(keys, key_type)
        if i < size and places[first] == places[first + CHUNK - 1]:
            for e in range(width):
                totals[e] = wide(0)
            add_values(totals, order, values + at[1], stride, first, first + CHUNK)
            for e in range(width):
                pointer(sums, wide)[at[2] * rest + at[3] + e] = totals[e]

    return run


@jitable
def _end_of_run(places: Pointer, start: int, count: int) -> int:
    """The end of the run of equal keys from `start` on, by exponential search."""
    last, step = start, 1
    while last + step < count and places[last + step] == places[start]:
        last, step = last + step, 2 * step
    while step > 1:
        step >>= 1
        if last + step < count and places[last + step] == places[start]:
            last += step
    return last + 1


@kernel_family
def _write(kind: DType, key: DType, add: bool, width: int) -> Function:
    """Store the last value of each run of equal keys, or with `add`, add the whole run to the target."""
    item, key_type, total_type = in_memory(kind).type, key.type, _total_type(kind)
    wide, widen = total_type.type, scalar_function(cast(kind, total_type))
    narrow, add_values = scalar_function(cast(total_type, kind)), _adder(kind, width)

    def run(
        size: int, table: int, keys: int, order: int, values: int, stride: int, sums: int, rest: int,
        target: int, unit: int, count: int,
    ) -> None:  # fmt: skip
        i, at = block_index() * THREADS + thread_index(), registers(np.int64, 4)
        _locate(table, i, 0, size - 1, at)
        j, places, source = at[2], pointer(keys, key_type), values + at[1]
        neighbour = j - 1 if add else j + 1
        if i >= size or (0 <= neighbour < count and places[neighbour] == places[j]):
            return
        place = target + at[0] + places[j] * unit
        items, totals = registers(item, width), registers(wide, width)
        if add:
            load(items, 0, place, width)
            end = _end_of_run(places, j, count)
            for e in range(width):
                totals[e] = widen(items[e])
            if end - j > CHUNK:
                add_values(totals, order, source, stride, j, j + CHUNK - 1 & -CHUNK)
                for chunk in range((j + CHUNK - 1) // CHUNK, end // CHUNK):
                    for e in range(width):
                        totals[e] = wide(totals[e] + pointer(sums, wide)[chunk * rest + at[3] + e])
                j = end & -CHUNK
            add_values(totals, order, source, stride, j, end)
            for e in range(width):
                items[e] = narrow(totals[e])
        else:
            load(items, 0, source + pointer(order, np.int64)[j] * stride, width)
        store(place, items, 0, width)

    return min_blocks(4, run)
