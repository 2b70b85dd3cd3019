"""Reading, writing and adding at integer indices.

`indices` are arrays that broadcast together and address the axes from `axis` on. Any such access
comes down to (outer, picks, inner): for each outer position and each pick, one run of elements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import indexing, shapes
from nbtensor._base.dtypes import SIGNED, Array, DType, computed, int64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE, fetch, stream
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.layout import Axis, coalesce, reach
from nbtensor._kernels.scalar.fold import extreme_of
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, fence, pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Scratch, address, kernel_family
from nbtensor._runtime.thread_count import get_num_threads

FEW = 48  # indices that Python looks through sooner than NumPy
AHEAD = 12  # picks between asking memory for a run and using it
FETCHED_BYTES = 512  # of each run; the processor follows longer ones by itself
BATCH = 1024  # picks that a scatter sifts at a time for those in its own part of the target
OFFSET = formula("x + select(y < 0, y + z, y) * w", (int64,) * 4, int64)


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
        culprit = farthest if int(index.max()) == farthest else ~farthest
        raise IndexError(f"{op}: index {culprit} is out of bounds for axis {axis} with size {size}")


def gather(x: Array, axis: int, indices: Sequence[Array]) -> Array:
    """`x[:, ..., *indices]`, for indices that have been checked."""
    shape = indexing.gathered_shape(x.shape, axis, [index.shape for index in indices])
    size = math.prod(shape)
    if not tuning.left_to_numpy(_effort(shape, indices, x.dtype), x.dtype):
        return _gathered(x, axis, indices, shape)
    if not tuning.left_to_numpy(x.size, x.dtype):
        _prepare_gather(x.dtype)
    return np.asarray(x[(slice(None),) * axis + tuple(indices)]) if size else np.empty(shape, x.dtype)


def _effort(shape: Shape, indices: Sequence[Array], dtype: DType) -> int:
    """In elements, for NumPy, which copies long runs as quickly as we do."""
    size, picks = math.prod(shape), math.prod([index.size for index in indices])
    return min(size, size // tuning.patience(dtype) + picks)


@functools.cache
def _prepare_gather(dtype: DType) -> None:
    """Compile at the first use of a large array, so that picking more from it later causes no wait."""
    _gathered(np.zeros((1, 1), dtype), 0, [np.zeros(1, int64)] * 2, (1,))
    elementwise.evaluate(Program((int64,)), [np.zeros(1, int64)])


def _gathered(x: Array, axis: int, indices: Sequence[Array], shape: Shape) -> Array:
    out, access = buffer_pool.empty(shape, x.dtype), _access(x, axis, indices)
    runs, run_bytes = access.outer * access.picks.size, access.inner * x.itemsize
    whole_lines = run_bytes % LINE == 0 or run_bytes > 16 * LINE
    streamed = whole_lines and access.inner_stride == x.itemsize and out.nbytes > tuning.cache_bytes()
    tasks = tuning.task_count(out.size, runs)
    _gather(x.itemsize).run(tasks, address(x), address(out), *access, access.picks.size, tasks, streamed)
    return out


def added(x: Array, axis: int, indices: Sequence[Array], values: Array, shape: Shape) -> Array:
    """`x` broadcast to `shape`, with `values` added at checked indices."""
    out = elementwise.assign(buffer_pool.empty(shape, computed(x.dtype)), x)
    scatter(out, axis, indices, elementwise.widened(values), add=True)
    return elementwise.contiguous(out, x.dtype)


def scatter(target: Array, axis: int, indices: Sequence[Array], values: Array, add: bool) -> None:
    """Store or add `values`, which have the target's dtype, at checked indices, in the order given.

    Threads own separate parts of the target, so the last write wins and sums are repeatable.
    """
    shape = indexing.gathered_shape(target.shape, axis, [index.shape for index in indices])
    size = math.prod(shape)
    if not size:
        return
    if add and tuning.left_to_numpy(size, target.dtype):
        key: Any = (slice(None),) * axis + tuple(indices)
        quiet().run(np.add.at, target, key, values)
        return
    if not add and tuning.left_to_numpy(_effort(shape, indices, target.dtype), target.dtype):
        # NumPy keeps to the order given only when all is laid out in that order.
        index_shape = shapes.broadcast("index", *(index.shape for index in indices))
        ordered = [
            np.array(i if i.shape == index_shape else np.broadcast_to(i, index_shape), order="C")
            for i in indices
        ]
        target[(slice(None),) * axis + tuple(ordered)] = np.array(values, order="C")
        return
    access = _access(target, axis, indices)
    grid = access.outer, access.picks.size, access.inner
    spread = np.broadcast_to(values, shape)
    try:
        values = spread.reshape(grid, copy=False)
    except ValueError:
        values = elementwise.copy(spread).reshape(grid)
    threads = 1 if shapes.may_overlap_itself(target) else tuning.task_count(size, get_num_threads())
    slices = min(threads, access.outer)
    owners = min(threads // slices, max(4, access.inner))  # each owner reads every pick
    low, high = reach(target.shape[axis:], target.strides[axis:])
    if access.inner == 1 and high - low < tuning.lone_scatter_bytes:
        owners = 1
    kernel = _scatter(target.dtype if add else SIGNED[target.itemsize], add)
    parts = slices, owners, low, -((low - high - 1) // owners), Scratch(int64, 2 * BATCH + 2)
    kernel.run(slices * owners, address(target), address(values), *values.strides, *access, grid[1], *parts)


def repeated(counts: Array) -> Array:
    """Each position of the vector `counts`, so many times."""
    return np.repeat(np.arange(counts.size), counts.astype(int64))


class _Access(NamedTuple):
    """A pick `i` is `(i + wrap if i < 0 else i) * stride` bytes on. All strides are in bytes."""

    outer: int
    outer_stride: int
    picks: Array
    wrap: int
    stride: int
    inner: int
    inner_stride: int


def _access(x: Array, axis: int, indices: Sequence[Array]) -> _Access:
    """Axes before and after the indexed ones that do not merge into one join the picks."""
    every = [Axis(size, (stride,)) for size, stride in zip(x.shape, x.strides, strict=True)]
    unit, stop = Axis(1, (x.itemsize,)), axis + len(indices)
    outer, *before = coalesce(every[:axis]) or [unit]
    *after, inner = coalesce(every[stop:]) or [unit]
    ndim = max(index.ndim for index in indices)
    terms = [
        (elementwise.contiguous(index, int64).reshape(index.shape + (1,) * len(after)), along)
        for index, along in zip(indices, every[axis:stop], strict=False)
    ]
    for k, along in enumerate(before + after):
        trailing = len(before) + len(after) - k - 1 + (ndim if k < len(before) else 0)
        terms.append((np.arange(along.size).reshape(-1, *[1] * trailing), along))
    if len(terms) == 1:
        picks, wrap, stride = terms[0][0], terms[0][1].size, terms[0][1].strides[0]
        elementwise.prepare(OFFSET)
    else:
        picks, wrap, stride = np.array(0), 0, 1
        for index, along in sorted(terms, key=lambda term: term[0].size):
            picks = elementwise.evaluate(
                OFFSET, [picks, index, np.array(along.size), np.array(along.strides[0])]
            )
    picks = elementwise.contiguous(picks)
    return _Access(outer.size, outer.strides[0], picks, wrap, stride, inner.size, inner.strides[0])


@jitable
def _offset(pick: int, wrap: int, stride: int) -> int:
    return select(pick < 0, pick + wrap, pick) * stride


@kernel_family
def _gather(size: int) -> Function:
    item = SIGNED[size].type

    def run(
        task: int,
        x: int,
        out: int,
        outer: int,
        outer_stride: int,
        picks: Pointer,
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
                    target[k] = pointer(origin + _offset(picks[k], wrap, stride), item)[0]
                continue
            for k in range(start, end):
                later = origin + _offset(picks[min(k + AHEAD, end - 1)], wrap, stride)
                fetch(later, min(inner * size, FETCHED_BYTES))
                source, row = origin + _offset(picks[k], wrap, stride), advance(target, k * inner)
                if streamed:
                    stream(address_of(row), source, inner * size)
                elif inner_stride == size:
                    for i in range(inner):
                        row[i] = pointer(source, item)[i]
                else:
                    for i in range(inner):
                        row[i] = pointer(source + i * inner_stride, item)[0]
        fence()

    return run


@kernel_family
def _scatter(dtype: DType, add: bool) -> Function:
    item, size = dtype.type, dtype.itemsize

    @jitable
    def store(target: Pointer, source: Pointer, i: int) -> None:
        target[i] = target[i] + source[i] if add else source[i]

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
        share: int,
        mine: Pointer,
    ) -> None:
        part, floor = task // owners, low + task % owners * share
        for o in range(outer * part // slices, outer * (part + 1) // slices):
            if owners == 1 and inner == 1:
                for k in range(count):
                    to = x + o * outer_stride + _offset(picks[k], wrap, stride)
                    store(pointer(to, item), pointer(values + o * values_outer + k * values_pick, item), 0)
                continue
            for batch in range((count + BATCH - 1) // BATCH):
                found: Scalar = 0
                for k in range(batch * BATCH, min(count, batch * BATCH + BATCH)):
                    offset = _offset(picks[k], wrap, stride)
                    mine[2 * found] = x + o * outer_stride + offset
                    mine[2 * found + 1] = values + o * values_outer + k * values_pick
                    found += np.uint64(offset - floor) < np.uint64(share)
                if inner == 1:
                    for k in range(found):
                        store(pointer(mine[2 * k], item), pointer(mine[2 * k + 1], item), 0)
                    continue
                for k in range(found):
                    later = 2 * min(k + AHEAD, found - 1)
                    fetch(mine[later], min(inner * size, FETCHED_BYTES))
                    fetch(mine[later + 1], min(inner * size, FETCHED_BYTES))
                    to, at = mine[2 * k], mine[2 * k + 1]
                    if inner_stride == size and values_inner == size:
                        for i in range(inner):
                            store(pointer(to, item), pointer(at, item), i)
                    elif inner_stride == size and values_inner == 0 and not add:
                        value = pointer(at, item)[0]
                        for i in range(inner):
                            pointer(to, item)[i] = value
                    else:
                        for i in range(inner):
                            store(
                                pointer(to + i * inner_stride, item), pointer(at + i * values_inner, item), 0
                            )

    return run
