"""Any fold over any axes of broadcast arrays.

Tiles that feed the same results form a group. When groups are too few to share among threads, each is
cut into segments, by size alone, so the order of every sum is the same at any thread count.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tiles, tuning
from nbtensor._kernels.cpu.fold import ACROSS, ALONG, FINISH, MERGE, START, phases
from nbtensor._kernels.cpu.tiles import (
    BUFFER,
    COLUMN_STEP,
    COLUMN_STRIDE,
    DIRECT,
    ITEMSIZE,
    MOVER,
    OPERANDS,
    ORIGIN,
    ROW_STRIDE,
    SLOT,
    STAGED,
    STAGED_ROW,
    Tiling,
    begin,
    locate,
    record_of,
    stage,
)
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, atomic_add, call, pointer
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import LATE, Kernel, Launch, data_of
from nbtensor._runtime.recorders import recorder, recorders

SHORT_AXIS = 32  # an axis shorter than this fills no vector loop, so tiles are turned to run along another
MAX_TASKS = 128  # segments are cut until groups and segments number this many
PARTIAL_BYTES = 1 << 20  # or until their totals take this much memory


def reduce(fold: Fold, arrays: Sequence[Array], axes: Shape, parameter: float = 0.0) -> Array:
    """Fold `arrays`, which broadcast to the first and are not empty, over `axes`. Those stay, as size 1."""
    if recorders and (recording := recorder()):
        return recording.reduce(fold, arrays, axes, parameter)
    plan = _plan(fold, tuple([(a.shape, a.strides) for a in arrays]), axes)
    out = buffer_pool.empty(plan.shape, plan.dtype)
    shared = np.empty(plan.shared_words, np.float64)  # the parameter, a counter for each group, the partials
    shared[: plan.counters + 1] = 0
    shared[0] = parameter
    tasks = tuning.task_count(arrays[0].size, plan.pieces)
    plan.launch.run(tasks, tasks, id(shared), *map(id, arrays), 0, id(out))
    return out


def slabs(shape: Shape, axes: Shape) -> Iterator[tuple[Any, ...]]:
    """Keys that cut an array into parts with all of `axes` and few results each.

    Work that takes several passes goes slab by slab, so what it keeps between them stays small.
    """
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size > 1]
    results = math.prod(shape[axis] for axis in kept)
    if results <= tuning.slab_results:
        yield (*[slice(None)] * len(shape), ...)
        return
    axis = kept[0]
    step = max(1, tuning.slab_results * shape[axis] // results)
    for start in range(0, shape[axis], step):
        for key in slabs((*shape[:axis], 1, *shape[axis + 1 :]), axes):
            yield (*key[:axis], slice(start, start + step), *key[axis + 1 :])


class _Plan(NamedTuple):
    launch: Launch
    shape: Shape
    dtype: DType
    pieces: int
    counters: int
    shared_words: int


@tuning.planner
def _plan(fold: Fold, layouts: Layouts, reduced: Shape) -> _Plan:
    """Two operands follow the inputs: a counter, whose address is the position in C order, and the result."""
    locating, dtype = fold.finish is None, int64 if fold.finish is None else fold.finish.dtype
    shape, itemsizes, itemsize = layouts[0][0], [kind.itemsize for kind in fold.terms.inputs], dtype.itemsize
    kept_shape = shapes.collapsed(shape, reduced)
    folded = tuple(size if axis in reduced and locating else 1 for axis, size in enumerate(shape))
    operands = list(layouts)
    operands += [
        (folded, shapes.dense_strides(folded)),
        (kept_shape, shapes.dense_strides(kept_shape, itemsize)),
    ]
    axes = axes_of(shape, tuple(operands), reduced)
    axes = coalesce(sorted(axes, key=lambda axis: (axis.reduced, -abs(axis.strides[0]))))
    unit = Axis(1, (0,) * len(operands))
    axes = [unit, *axes, unit._replace(reduced=True)]  # so that there is always one of each kind

    tiling, access = _tiling(axes, itemsizes)
    rows_kept = not axes[tiling.row_axis].reduced
    along = axes[tiling.column_axis].reduced
    totals = (tiling.rows if rows_kept else 1) if along else tiling.columns
    plane = (8 * totals + 63) & -64  # bytes of a tile's totals
    state = 2 * plane if locating else plane  # and of their positions too
    depth = math.prod(n for n, axis in zip(tiling.grid(), axes, strict=True) if axis.reduced)  # tiles a group
    groups = math.prod(tiling.grid()) // depth
    worthwhile = math.prod(shape) // (groups * tuning.task_size)
    segments = max(1, min(depth, MAX_TASKS // groups, worthwhile, PARTIAL_BYTES // (groups * state)))
    table, scratch = tiles.build_table(
        tiling, [*itemsizes, 1, itemsize], [*access, DIRECT, DIRECT], plane + state
    )
    sizes, phase = (groups, segments, depth, plane, state), ALONG if along else ACROSS
    launch = _drive.bind(table, scratch, *sizes, phases(fold), phase, rows_kept, LATE)
    counters = groups if segments > 1 else 0
    return _Plan(
        launch, kept_shape, dtype, groups * segments, counters, 9 + counters * (1 + segments * state // 8)
    )


def _tiling(axes: list[Axis], itemsizes: list[int]) -> tuple[Tiling, list[int]]:
    """Columns run along the first input's fastest long axis. A tile always spans a reduced axis."""

    def fastest(candidates: list[int], long: int) -> int:
        worthwhile = [k for k in candidates if axes[k].size >= long]
        if not worthwhile:
            return max(candidates, key=lambda k: axes[k].size)
        return min(worthwhile, key=lambda k: abs(axes[k].strides[0]) or math.inf)

    everything = list(range(len(axes)))
    column_axis = fastest(everything, SHORT_AXIS)
    column = axes[column_axis]
    row_axis = fastest([k for k in everything if k != column_axis and (column.reduced or axes[k].reduced)], 2)
    row = axes[row_axis]
    access = [
        DIRECT if across == size else STAGED if down else STAGED_ROW
        for down, across, size in zip(row.strides, column.strides, itemsizes, strict=False)
    ]
    staged = 4 * tuning.tile_bytes // max(itemsizes)
    share = math.prod(axis.size for axis in axes) // MAX_TASKS if column.reduced else 0
    direct = min(max(share, 2 * tuning.task_size), 16 * tuning.task_size)
    elements = max(1, direct if set(access) == {DIRECT} else staged)
    turned = 0 < abs(row.strides[0]) < abs(column.strides[0])
    least_rows = min(row.size, SHORT_AXIS if turned else 1 if column.reduced else 4)
    widest = elements // least_rows if column.reduced else min(elements // least_rows, tuning.tile_bytes // 4)
    columns = tiles.even_span(column.size, widest)
    rows = min(row.size, max(least_rows, (elements // columns) & -4))
    return Tiling(axes, row_axis, column_axis, rows, columns), access


@Kernel
def _drive(
    task: int,
    table: Pointer,
    frame: Pointer,
    groups: int,
    segments: int,
    depth: int,
    plane: int,
    state_bytes: int,
    fold: int,
    phase: int,
    rows_kept: int,
    late: Pointer,
) -> None:
    tasks, shared, arrays = late[0], pointer(data_of(late[1]), np.int64), advance(late, 2)
    partials = address_of(shared) + 8 * (1 + groups) + 63 & -64
    extra = plane if state_bytes > plane else address_of(shared)
    inputs, at = table[OPERANDS] - 2, address_of(frame)
    record = record_of(table, inputs + 1)
    results, size = at + record[BUFFER], record[ITEMSIZE]
    begin(table, frame)
    frame[SLOT * inputs + COLUMN_STEP] = record_of(table, inputs)[COLUMN_STRIDE]
    for piece in range(groups * segments * task // tasks, groups * segments * (task + 1) // tasks):
        group, segment = piece // segments, piece % segments
        state = partials + piece * state_bytes if segments > 1 else results + plane
        first, count = depth * segment // segments, 0
        for tile in range(first, depth * (segment + 1) // segments):
            rows, columns = locate(table, arrays, group * depth + tile, frame)
            if tile == first:
                count = columns if phase == ACROSS else rows if rows_kept else 1
                call(fold, START, at, state, 0, 1, count, extra)
            stage(table, frame, inputs, rows, columns)
            call(fold, phase, at, state, rows_kept, rows, columns, extra)
        if segments > 1:
            if atomic_add(shared, 1 + group, 1) < segments - 1:
                continue  # the last segment to end merges them all, in order
            state -= segment * state_bytes
            for other in range(1, segments):
                call(fold, MERGE, at, state, state + other * state_bytes, 1, count, extra)
        call(fold, FINISH, at, state, results, 1, count, extra)
        stride = record[COLUMN_STRIDE] if phase == ACROSS else record[ROW_STRIDE]
        call(record[MOVER], frame[SLOT * (inputs + 1) + ORIGIN], 0, stride, results, 0, size, 1, count)
