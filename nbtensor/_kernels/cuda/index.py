"""Gather and scatter at integer indices.

`indices` are arrays that broadcast together and address the axes from `axis` on. A thread moves up to 16
adjacent bytes that share an index. Scatters whose order matters go to `ordered_scatter`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import indexing
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, memory, ordered_scatter, scan, search, statistics, tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.operands import compound, define_direct, loop
from nbtensor._kernels.cuda.reduce import greatest
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family
from nbtensor._runtime.jit import Function

MOVES = 4  # loads in flight for each thread; more hide latency, but take registers


def check(index: DeviceArray, size: int, axis: int, op: str) -> None:
    """Raise IndexError unless all of `index` is in bounds for an axis of `size`.

    This synchronizes, so that the call with the bad index is the one that raises, before anything is written.
    """
    # For a negative index, `~x < size` says that `x >= -size`. So one maximum checks both ends.
    is_signed = index.dtype.kind == "i"
    distance = "select(x < 0, ~x, x)" if is_signed else f"select(x < 0, {np.iinfo(int64).max}, x)"
    if index.size and greatest(formula(distance, (index.dtype,), int64, int64), index) >= size:
        least, most = (
            memory.download(statistics.extreme(index, tuple(range(index.ndim)), largest)).item()
            for largest in (False, True)
        )
        offender = most if most >= ~least else least
        raise IndexError(f"{op}: index {offender} is out of bounds for axis {axis} with size {size}")


def gather(x: DeviceArray, axis: int, indices: Sequence[DeviceArray]) -> DeviceArray:
    """`x[:, ..., *indices]`, for indices that have been checked."""
    out = x.gpu.empty(indexing.gathered_shape(x.shape, axis, [index.shape for index in indices]), x.dtype)
    _move("gather", x, axis, indices, out)
    return out


def added(
    x: DeviceArray, axis: int, indices: Sequence[DeviceArray], values: DeviceArray, shape: Shape
) -> DeviceArray:
    """`x` broadcast to `shape`, with `values` added at checked indices."""
    out = elementwise.assign(values.gpu.empty(shape, x.dtype), x)
    scatter(out, axis, indices, values, True)
    return out


def scatter(
    target: DeviceArray, axis: int, indices: Sequence[DeviceArray], values: DeviceArray, add: bool
) -> None:
    """Store or add `values`, which have the target's dtype, at checked indices, as if in the order given."""
    values = values.broadcast(indexing.gathered_shape(target.shape, axis, [index.shape for index in indices]))
    picked = range(axis, axis + max(index.ndim for index in indices))
    if add and target.dtype.kind in "iu" and target.itemsize >= 4:  # integer atomics are exact in any order
        _move("add", target, axis, indices, values)
    elif not add and not any(values.strides[k] for k in picked):  # every index stores the same value
        _move("store", target, axis, indices, values)
    elif values.size:
        ordered_scatter.scatter(target, axis, indices, values, add)


def repeated(counts: DeviceArray) -> DeviceArray:
    """Each position in the vector `counts`, repeated as often as its count says."""
    ends = scan.scan(counts, 0, int64, False)
    total = memory.download(ends[-1]).item() if ends.size else 0
    return search.searchsorted(ends, memory.arange(total, counts.device), True)


def _move(mode: str, x: DeviceArray, axis: int, indices: Sequence[DeviceArray], other: DeviceArray) -> None:
    """Do a "gather" from, or a "store" or "add" to, `x` at the indices. `other` has the gathered shape."""
    if other.size:
        layouts = tuple([(a.shape, a.strides) for a in (x, other, *indices)])
        low = 1 if mode == "add" else (x.address | other.address) & VECTOR_BYTES - 1
        kinds = tuple([index.dtype for index in indices])
        kernel, blocks, arguments = _plan(x.gpu, mode, x.itemsize, kinds, layouts, axis, low)
        kernel.run(x.gpu, blocks, *arguments, x, other, *indices)


@tuning.planner
def _plan(
    gpu: Gpu, mode: str, size: int, kinds: tuple[DType, ...], layouts: Layouts, axis: int, low: int
) -> tuple[CudaKernel, int, tuple[Any, ...]]:
    """The kernel, its blocks and its leading arguments. `low` has the low bits of both arrays' addresses."""
    (shape, strides), other, *indices = layouts
    stop = axis + len(indices)
    after, picked = len(shape) - stop, len(other[0]) - len(shape) + len(indices)
    unpicked = (
        (*shape[:axis], *[1] * picked, *shape[stop:]),
        (*strides[:axis], *[0] * picked, *strides[stop:]),
    )
    broadcast = [((*own, *[1] * after), (*steps, *[0] * after)) for own, steps in indices]
    axes = coalesce(axes_of(other[0], (unpicked, other, *broadcast)))
    if axes and axes[-1].strides == (size, size, *[0] * len(indices)):  # contiguous, so move wider items
        outer = [stride for outer in axes[:-1] for stride in outer.strides[:2]]
        run = math.gcd(VECTOR_BYTES, low, axes[-1].size * size, *outer, *strides[axis:stop])
        if run > size:
            axes[-1], size = Axis(axes[-1].size * size // run, (run, run, *[0] * len(indices))), run
    count = math.prod(axis.size for axis in axes)
    arguments = count, table_for(gpu, axes, len(layouts)), *shape[axis:stop], *strides[axis:stop]
    return _indexed(mode, size, kinds), tuning.ceil_div(count, THREADS * MOVES), arguments


@kernel_family
def _indexed(mode: str, size: int, kinds: tuple[DType, ...]) -> Function:
    word, words, numbers = SIGNED[min(size, 8)], max(1, size // 8), range(len(kinds))
    operands = len(kinds) + 2
    picked, unindexed = f"x + at[u * {operands}]", f"other + at[u * {operands} + 1]"
    source, target = (picked, unindexed) if mode == "gather" else (unindexed, picked)
    write = f"store({target}, items, u * {words}, {words})"
    if mode == "add":
        write = f"fetch_add(pointer({target}, np.{word}), 0, items[u])"
    body = [
        f"first = block_index() * {THREADS * MOVES} + thread_index()",
        f"items, at = registers(np.{word}, {MOVES * words}), registers(np.int64, {MOVES * operands})",
        f"locate(table, first, {THREADS}, count - 1, at)",
        *loop(
            "u",
            MOVES,
            *(
                line
                for k in numbers
                for line in (
                    f"pick = np.int64(pointer(index{k} + at[u * {operands} + {2 + k}], np.{kinds[k]})[0])",
                    f"at[u * {operands}] += select(pick < 0, pick + size{k}, pick) * stride{k}",
                )
            ),
        ),
        *loop("u", MOVES, f"load(items, u * {words}, {source}, {words})"),
        *loop("u", MOVES, *compound(f"if first + u * {THREADS} < count", write)),
    ]
    sizes, strides, indices = (
        ", ".join(f"{name}{k}" for k in numbers) for name in ("size", "stride", "index")
    )
    signature = f"run(count, table, {sizes}, {strides}, x, other, {indices})"
    return define_direct(signature, body, locate=locator(operands, MOVES))
