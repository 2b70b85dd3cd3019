"""The driver that runs any fold over any axes of broadcast arrays.

The input is cut into 2-D tiles, and tiles that feed the same results form a group. When there are too few
groups to occupy the threads, each is cut into segments. The cuts depend on sizes alone, so the order of every
sum is the same at any thread count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tiles, tuning
from nbtensor._kernels.cpu.fold import ACROSS, ALONG, FINISH, MERGE, START, phases
from nbtensor._kernels.cpu.tiles import (
    COLUMN_STRIDE,
    OPERANDS,
    RANK,
    REDUCED,
    ROW_STRIDE,
    SIZE,
    SLOT,
    STRIDES,
    TASK_SIZE,
    axis_of,
    quotient,
    record_of,
)
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._runtime import buffer_pool
from nbtensor._runtime import python_abi as abi
from nbtensor._runtime.intrinsics import address_of, advance, atomic_add, call, pointer, select
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.launcher import (
    CAPACITY,
    SCRATCH,
    launch,
    launcher_arguments,
    request_scratch,
    run_tasks,
)
from nbtensor._runtime.native import direct
from nbtensor._runtime.recorders import recorder, recorders

SHORT_AXIS = 32  # a shorter axis cannot fill a vector loop, so tiles are transposed to run along another
MASKED_AXIS = 16  # the same for a kept axis, on processors where a masked vector costs no extra
# More segments occupy more threads, but one thread merges them. So there are at most `MAX_TASKS` in all,
# whose totals take at most `PARTIAL_BYTES`, and one byte for every `MERGE_SHARE` input elements.
MAX_TASKS, PARTIAL_BYTES, MERGE_SHARE = 128, 1 << 19, 16
INT64_MAX = 2**63 - 1

# The driver's fields in the table. A group is DEPTH tiles. A tile's totals take PLANE bytes, and with their
# positions STATE bytes. At SHARED is a counter for each group, and then the state of each segment.
FOLD, IS_ARGMAX, LONG_AXIS, PARAMETER, GROUPS, SEGMENTS, DEPTH, PLANE, STATE, SHARED = range(
    tiles.OWN, tiles.OWN + 10
)


def reduce(fold: Fold, arrays: Sequence[Array], axes: Shape, parameter: float = 0.0) -> Array:
    """Fold `arrays` over `axes`, which stay with size 1. They broadcast to the first, and are not empty."""
    if recorders and (recording := recorder()):
        return recording.reduce(fold, arrays, axes, parameter)
    launcher, dtype = _launcher(fold)
    out = buffer_pool.empty(shapes.after_reduction(arrays[0].shape, axes), dtype)
    launch(launcher, None, float(parameter), *arrays, out)
    return out


def slabs(shape: Shape, axes: Shape) -> Iterator[tuple[Any, ...]]:
    """Yield keys that cut an array into slabs, each with the whole of `axes` and only some results.

    A reduction of several passes goes slab by slab, so the intermediates between its passes stay small.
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


@tuning.planner
def _launcher(fold: Fold) -> tuple[Callable[..., int], DType]:
    """Return the launcher of `fold`, and the dtype of its result.

    Two operands follow the inputs: the result, and a counter whose address is the flat index that argmax
    reports.
    """
    dtype = int64 if fold.finish is None else fold.finish.dtype
    sizes = [kind.itemsize for kind in fold.terms.inputs]
    own = phases(fold), fold.finish is None, MASKED_AXIS if tuning.masks_are_free() else SHORT_AXIS
    template = tiles.template(_drive(), [*sizes, dtype.itemsize, dtype.itemsize], tuning.task_size, 0, *own)
    template[tiles.TILE_SIZE] = max(1, tuning.tile_bytes // max(sizes))
    return abi.builtin(_launch(), *template), dtype


@direct
def _launch() -> Function:
    """Return the built-in function that reads the arrays' layouts, plans the tiles and runs the tasks."""

    def launch(bound: int, arguments: int, count: int) -> int:
        (api, template), given = abi.tables_of(bound), pointer(arguments, np.int64)
        context, threads = launcher_arguments(api, given)
        table, used = pointer(context[SCRATCH], np.int64), tiles.table_bytes(template, given[3])
        if used > context[CAPACITY]:
            return request_scratch(api, used, 1)
        counter, step = template[OPERANDS] - 1, template[IS_ARGMAX]
        elements = tiles.read_layouts(table, template, advance(given, 3), counter, 0)
        for back in range(table[RANK]):
            axis = axis_of(table, table[RANK] - 1 - back)
            if axis[REDUCED]:
                axis[STRIDES + counter], step = step, step * axis[SIZE]
        tiles.sort_and_coalesce(table, 0)
        tiles.add_axis(table, 1, 1)  # so that there is always a reduced axis and a kept one
        _lay_out(table, elements)
        table[PARAMETER], table[SHARED] = abi.float_bits(given[2]), context[SCRATCH] + used
        pieces = table[GROUPS] * table[SEGMENTS]
        if table[SEGMENTS] > 1:
            used += tiles.whole_lines(8 * table[GROUPS]) + pieces * table[STATE]
            for group in range(select(used <= context[CAPACITY], table[GROUPS], 0)):
                pointer(table[SHARED], np.int64)[group] = 0
        table[tiles.FRAMES] = context[SCRATCH] + used
        tasks = tiles.plan_tasks(table, context, elements, pieces, threads)
        return run_tasks(api, context, table[tiles.DRIVER], tasks, threads, used, table[tiles.FRAME_BYTES])

    return launch


@jitable
def _fastest_axis(table: Pointer, other: int, only_reduced: bool, long_kept: int, long_reduced: int) -> int:
    """Return the first input's axis of least stride among the long ones, or else its longest axis.

    An axis is long from `long_kept` or `long_reduced` elements on. The axis `other` is excluded.
    """
    fastest, best = 0, INT64_MAX
    for position in range(table[RANK]):
        axis = axis_of(table, position)
        stride = select(axis[STRIDES] != 0, abs(axis[STRIDES]), INT64_MAX // 2)
        is_long = axis[SIZE] >= select(axis[REDUCED] != 0, long_reduced, long_kept)
        cost = select(is_long, stride, INT64_MAX - axis[SIZE])
        if (cost < best) & (position != other) & ((axis[REDUCED] != 0) | (not only_reduced)):
            fastest, best = position, cost
    return fastest


@jitable
def _lay_out(table: Pointer, elements: int) -> None:
    """Choose the tiles and the segments.

    Columns run along the first input's fastest long axis, and a tile always spans a reduced axis.
    """
    column_axis = _fastest_axis(table, -1, False, table[LONG_AXIS], SHORT_AXIS)
    along = axis_of(table, column_axis)[REDUCED] != 0
    row, column = tiles.set_tile_axes(table, _fastest_axis(table, column_axis, not along, 2, 2), column_axis)
    share = select(along, quotient(elements, MAX_TASKS), 0)
    most = min(max(share, 2 * table[TASK_SIZE]), 16 * table[TASK_SIZE])
    for k in range(table[OPERANDS] - 2):
        record = record_of(table, k)
        if record[COLUMN_STRIDE] != record[tiles.ITEMSIZE]:
            record[tiles.ACCESS] = select(record[ROW_STRIDE] != 0, tiles.STAGED, tiles.STAGED_ROW)
            most = 4 * table[tiles.TILE_SIZE]
    transposed = (row[STRIDES] != 0) & (abs(row[STRIDES]) < abs(column[STRIDES]))
    least_rows = min(row[SIZE], select(transposed, SHORT_AXIS, select(along, 1, 4)))
    widest = min(
        quotient(most, least_rows), select(along, most, max(table[tiles.TILE_SIZE], table[TASK_SIZE] >> 3))
    )
    columns = tiles.even_span(column[SIZE], widest, 64)
    rows = tiles.even_span(row[SIZE], max(least_rows, quotient(most, columns) & -4), 4)
    tiles.lay_out_grid(table, rows, columns)

    totals, depth = select(along, select(row[REDUCED] != 0, 1, rows), columns), 1
    for position in range(table[RANK]):
        depth *= select(axis_of(table, position)[REDUCED] != 0, axis_of(table, position)[tiles.EXTENT], 1)
    groups, plane = quotient(table[tiles.TILES], depth), tiles.whole_lines(8 * totals)
    state = plane << table[IS_ARGMAX]
    limit = min(MAX_TASKS, min(quotient(elements, table[TASK_SIZE]), quotient(PARTIAL_BYTES, state)))
    limit = min(limit, max(2, quotient(elements, MERGE_SHARE * state) & -2))
    table[SEGMENTS] = max(1, min(depth, quotient(limit, groups)))
    table[GROUPS], table[DEPTH], table[PLANE], table[STATE] = groups, depth, plane, state
    table[tiles.FRAME_BYTES] += plane + state  # each thread's frame ends with a tile's results and totals


@direct
def _drive() -> Function:
    """Return the task, which folds the tiles of its groups or segments, and writes their results."""

    def drive(address: int, task: int, thread: int) -> None:
        table = pointer(address, np.int64)
        frame, inputs, fold = tiles.start_frame(table, thread), table[OPERANDS] - 2, table[FOLD]
        segments, depth, plane, state_bytes = table[SEGMENTS], table[DEPTH], table[PLANE], table[STATE]
        at, record = address_of(frame), record_of(table, inputs)
        results = at + table[tiles.FRAME_BYTES] - plane - state_bytes
        partials = table[SHARED] + tiles.whole_lines(8 * table[GROUPS])
        extra = select(table[IS_ARGMAX] != 0, plane, address + 8 * PARAMETER)
        phase = select(axis_of(table, table[tiles.COLUMN_AXIS])[REDUCED] != 0, ALONG, ACROSS)
        rows_kept = 1 - axis_of(table, table[tiles.ROW_AXIS])[REDUCED]
        frame[SLOT * (inputs + 1) + tiles.COLUMN_STEP] = record_of(table, inputs + 1)[COLUMN_STRIDE]
        first_piece, stop = tiles.task_range(table, table[GROUPS] * segments, task)
        for piece in range(first_piece, stop):
            group = quotient(piece, segments)
            segment = piece - group * segments
            state = partials + piece * state_bytes if segments > 1 else results + plane
            first, count = quotient(depth * segment, segments), 0
            for tile in range(first, quotient(depth * (segment + 1), segments)):
                rows, columns = tiles.locate(table, group * depth + tile, frame)
                if tile == first:
                    count = columns if phase == ACROSS else rows if rows_kept else 1
                    call(fold, START, at, state, 0, 1, count, extra)
                tiles.stage(table, frame, inputs, rows, columns)
                call(fold, phase, at, state, rows_kept, rows, columns, extra)
            if segments > 1:  # the atomic add releases this segment's totals, and acquires the others'
                if atomic_add(pointer(table[SHARED], np.int64), group, 1) < segments - 1:
                    continue  # the last segment to end merges them all, in order
                state -= segment * state_bytes
                for other in range(1, segments):
                    call(fold, MERGE, at, state, state + other * state_bytes, 1, count, extra)
            target, size = frame[SLOT * inputs + tiles.ORIGIN], record[tiles.ITEMSIZE]
            stride = record[COLUMN_STRIDE] if phase == ACROSS else record[ROW_STRIDE]
            call(fold, FINISH, at, state, select(stride == size, target, results), 1, count, extra)
            if stride != size:
                call(record[tiles.MOVER], target, 0, stride, results, 0, size, 1, count)

    return drive
