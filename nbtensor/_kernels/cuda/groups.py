"""Reductions and top-k over the rows that share an id. A stable sort of the ids makes each group contiguous.

A reduction then builds a segment tree, in which each node combines `FAN` below it. One thread for each column
of each group combines the few nodes that cover its rows. So a large group is no bottleneck, and the order of
the sums is fixed.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import float64, int64
from nbtensor._kernels.cuda import elementwise, index, memory, search, segments, sort, tuning
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import Program, formula, in_memory, scalar_function
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import like, pointer
from nbtensor._runtime.jit import Function

FAN_BITS = 5
FAN = 1 << FAN_BITS  # a larger fan-out gives fewer levels, but a longer scan along each


def fold_groups(
    fold: Fold, ids: DeviceArray, groups: int, x: DeviceArray, centers: DeviceArray | None = None
) -> DeviceArray:
    """Reduce the rows of the contiguous matrix `x` by id.

    A second input of `fold` is the group's `centers`.
    """
    assert fold.finish is not None
    (ids, order), kind = _sort_ids(ids, groups), fold.terms.dtype
    operands = [index.gather(x, 0, [order]), *([] if centers is None else [index.gather(centers, 0, [ids])])]
    levels = [elementwise.evaluate(fold.terms, operands, x.gpu.empty(x.shape, kind))]
    node_fold = Fold(Program((kind,)), fold.combine, formula("x", (kind, float64), kind))
    while (length := levels[-1].shape[0]) >= FAN:
        levels.append(segments.fold_runs(node_fold, levels[-1], np.arange(0, length + 1, FAN)))
    tree, out = elementwise.concatenate(levels, 0, kind), x.gpu.empty((groups, x.shape[1]), fold.finish.dtype)
    _query_tree(node_fold._replace(finish=fold.finish)).run(
        x.gpu, tuning.ceil_div(out.size, THREADS), tree, _bounds(ids, groups), out, out.size, *x.shape
    )
    return out


def top_k(ids: DeviceArray, groups: int, x: DeviceArray, k: int, largest: bool) -> DeviceArray:
    """The row numbers of each group's `k` best in each column, as (groups, k, width), padded with -1."""
    by_value = sort.argsort(x.swapaxes(0, 1), largest)
    ids, by_id = _sort_ids(index.gather(ids, 0, [by_value]), groups)
    out = x.gpu.empty((groups, k, x.shape[1]), int64)
    arrays = by_value, by_id, _bounds(ids[0], groups), out
    _take_first_k().run(x.gpu, tuning.ceil_div(out.size, THREADS), *arrays, out.size, k, *x.shape)
    return out


def _sort_ids(ids: DeviceArray, groups: int) -> tuple[DeviceArray, DeviceArray]:
    return sort.with_order(ids if ids.dtype == int64 else elementwise.copy(ids, int64), groups.bit_length())


def _bounds(ordered: DeviceArray, groups: int) -> DeviceArray:
    return search.searchsorted(ordered, memory.arange(groups + 1, ordered.device), False)


@kernel_family
def _query_tree(fold: Fold) -> Function:
    """Combine the nodes that cover each group: at each level, those outside its whole sets of `FAN`."""
    assert fold.finish is not None
    finish, (merge, first) = scalar_function(fold.finish), segments.merge_and_identity(fold)
    kind, target = fold.terms.dtype.type, in_memory(fold.finish.dtype).type

    def run(tree: int, bounds: int, out: int, count: int, length: int, width: int) -> None:
        k = block_index() * THREADS + thread_index()
        if k < count:
            group, total, nodes = k // width, first, pointer(tree, kind)
            start, stop = pointer(bounds, np.int64)[group], pointer(bounds, np.int64)[group + 1]
            column = k - group * width  # this column's offset in the current level
            while start < stop:
                head = min(stop, start + FAN - 1 & -FAN)
                for i in range(start, head):
                    total, _ = merge(total, k, like(total, nodes[column + i * width]), k)
                for i in range(max(head, stop & -FAN), stop):
                    total, _ = merge(total, k, like(total, nodes[column + i * width]), k)
                start, stop = head >> FAN_BITS, stop >> FAN_BITS
                column, length = column + length * width, length >> FAN_BITS
            pointer(out, target)[k] = finish(kind(total), 0.0)

    return run


@kernel_family
def _take_first_k() -> Function:
    def run(
        by_value: int, by_id: int, bounds: int, out: int, count: int, k: int, rows: int, width: int
    ) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            line, group, ends = i % width * rows, i // width // k, pointer(bounds, np.int64)
            place, row = ends[group] + i // width - group * k, -1
            if place < ends[group + 1]:
                row = pointer(by_value, np.int64)[line + pointer(by_id, np.int64)[line + place]]
            pointer(out, np.int64)[i] = row

    return run
