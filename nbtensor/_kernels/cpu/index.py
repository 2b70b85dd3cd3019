"""Gather, scatter and scatter-add. `indices` broadcast together, and address the axes from `axis` on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import indexing, shapes
from nbtensor._base.dtypes import SIGNED, Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, ordered_scatter, tuning
from nbtensor._kernels.cpu.move import LINE, copy_run, prefetch_bytes, stream_bytes
from nbtensor._kernels.cpu.picks import FETCHED_BYTES, PREFETCH_DISTANCE, access_of, offset_of
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.scalar.fold import extreme_of
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, fence, pointer
from nbtensor._runtime.jit import ConstPointer, Function
from nbtensor._runtime.kernel import address, kernel_family
from nbtensor._runtime.recorders import preparation

FEW = 48  # up to this many indices, Python checks them faster than NumPy


def check(index: Array, size: int, axis: int, op: str) -> None:
    """Raise IndexError unless all of `index` fits an axis of `size`."""
    if not index.size:
        return
    if index.size <= FEW and tuning.left_to_numpy(index.size):
        values = index.ravel().tolist()
        farthest = max(max(values), ~min(values))
    elif tuning.left_to_numpy(index.size):
        farthest = max(int(index.max()), ~int(index.min()))
    else:
        distance = formula("select(x < like(x, 0), ~x, x)", (index.dtype,), index.dtype)
        farthest = reduce(extreme_of(distance, True), [index], tuple(range(index.ndim))).item()
    if farthest >= size:
        bad_index = farthest if int(index.max()) == farthest else ~farthest
        raise IndexError(f"{op}: index {bad_index} is out of bounds for axis {axis} with size {size}")


def gather(x: Array, axis: int, indices: Sequence[Array]) -> Array:
    """Return `x[:, ..., *indices]`, for indices that have been checked."""
    shape = indexing.gathered_shape(x.shape, axis, [index.shape for index in indices])
    size = math.prod(shape)
    if not tuning.left_to_numpy(_numpy_cost(shape, indices, x.dtype), x.dtype):
        return _run_gather(x, axis, indices, shape)
    if not tuning.left_to_numpy(x.size, x.dtype):
        _prepare_gather(x.dtype)
    key: Any = (slice(None),) * axis + tuple(indices)
    return np.asarray(buffer_pool.reclaiming(x.__getitem__, key)) if size else np.empty(shape, x.dtype)


def _numpy_cost(shape: Shape, indices: Sequence[Array], dtype: DType) -> int:
    """Estimate NumPy's cost in elements. It copies long runs as fast as we do, so those count for less."""
    size, picks = math.prod(shape), math.prod([index.size for index in indices])
    return min(size, size // tuning.numpy_cutoff_factor(dtype) + picks)


@preparation
def _prepare_gather(dtype: DType) -> None:
    """Compile at the first use of a large array, so that a larger gather from it later causes no wait."""
    _run_gather(np.zeros((1, 1), dtype), 0, [np.zeros(1, int64)] * 2, (1,))
    elementwise.evaluate(Program((int64,)), [np.zeros(1, int64)])


def _run_gather(x: Array, axis: int, indices: Sequence[Array], shape: Shape) -> Array:
    out, access = buffer_pool.empty(shape, x.dtype), access_of(x, axis, indices)
    runs, run_bytes = access.outer * access.picks.size, access.inner * x.itemsize
    whole_lines = run_bytes % LINE == 0 or run_bytes > 16 * LINE
    streamed = whole_lines and access.inner_stride == x.itemsize and out.nbytes > tuning.cache_bytes()
    tasks = tuning.task_count(out.size, runs)
    _gather(x.itemsize).run(tasks, address(x), address(out), *access, access.picks.size, tasks, streamed)
    return out


def added(x: Array, axis: int, indices: Sequence[Array], values: Array, shape: Shape) -> Array:
    """Return `x` broadcast to `shape`, with `values` added at checked indices."""
    out = buffer_pool.empty(shape, x.dtype)
    ordered_scatter.add(out, axis, indices, values, initial=x)
    return out


def scatter(target: Array, axis: int, indices: Sequence[Array], values: Array, add: bool) -> None:
    """Store or add `values`, which have the target's dtype, at checked indices, in the order given."""
    if add:
        ordered_scatter.add(target, axis, indices, values)
        return
    shape = indexing.gathered_shape(target.shape, axis, [index.shape for index in indices])
    if 0 in shape:
        return
    if tuning.left_to_numpy(_numpy_cost(shape, indices, target.dtype), target.dtype):
        # NumPy writes in the order given only when every array is in C order.
        index_shape = shapes.broadcast("index", *(index.shape for index in indices))
        ordered = [
            np.array(i if i.shape == index_shape else np.broadcast_to(i, index_shape), order="C")
            for i in indices
        ]
        target[(slice(None),) * axis + tuple(ordered)] = buffer_pool.reclaiming(np.array, values, order="C")
    else:
        ordered_scatter.store(target, axis, indices, values, shape)


def repeated(counts: Array) -> Array:
    """Return each position of the vector `counts`, repeated as often as its count says."""
    return buffer_pool.reclaiming(lambda: np.repeat(np.arange(counts.size), counts.astype(int64)))


@kernel_family
def _gather(size: int) -> Function:
    """Return the kernel that copies a run for each pick, while it prefetches the run of a later one."""
    item, width = SIGNED[size].type, tuning.register_bytes()
    shortest = 0 if tuning.masks_are_free() else width

    def run(
        task: int,
        x: int,
        out: int,
        outer: int,
        outer_stride: int,
        picks: ConstPointer,
        wrap: int,
        stride: int,
        inner: int,
        inner_stride: int,
        count: int,
        tasks: int,
        streamed: int,
    ) -> None:
        first, stop = outer * count * task // tasks, outer * count * (task + 1) // tasks
        for o in range(first // count, (stop + count - 1) // count):
            origin, target = x + o * outer_stride, advance(pointer(out, item), o * count * inner)
            start, end = max(0, first - o * count), min(count, stop - o * count)
            if inner == 1:
                for k in range(start, end):
                    target[k] = pointer(origin + offset_of(picks[k], wrap, stride), item)[0]
                continue
            for k in range(start, end):
                upcoming = origin + offset_of(picks[min(k + PREFETCH_DISTANCE, end - 1)], wrap, stride)
                prefetch_bytes(upcoming, min(inner * size, FETCHED_BYTES))
                source, row = origin + offset_of(picks[k], wrap, stride), advance(target, k * inner)
                if streamed:
                    stream_bytes(address_of(row), source, inner * size)
                elif inner_stride == size and inner * size >= shortest:
                    copy_run(address_of(row), source, inner * size, np.uint8, width, 1)
                else:
                    for i in range(inner):
                        row[i] = pointer(source + i * inner_stride, item)[0]
        fence()

    return run
