"""Any scalar program over broadcast arrays.

One driver, compiled once, walks the tiles. Each program adds only a flat loop in vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, computed, float32, int64, is_half
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tiles, tuning
from nbtensor._kernels.cpu.move import stream
from nbtensor._kernels.cpu.tiles import (
    ACCESS,
    AT,
    COLUMN_STRIDE,
    DIRECT,
    ITEMSIZE,
    MOVER,
    OPERANDS,
    ORIGIN,
    PITCH,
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
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce, result_layout
from nbtensor._kernels.scalar.program import Program, cast, define, in_memory, loaded, stored
from nbtensor._runtime import buffer_pool, lanes
from nbtensor._runtime.intrinsics import address_of, advance, call, fence
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.kernel import LATE, Kernel, Launch, Scratch, address
from nbtensor._runtime.native import direct
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.recorders import preparation, recorder, recorders

SHORT_ROW = 64  # rows shorter than this are staged end to end, and looped over as one
UFUNC_WORDS = 7  # a length, and the pointers and strides of three operands
REGISTERS = 4  # that a vector fills, so that the processor has independent work
SMALL_TILE = 256  # elements below which walking to a tile costs as much as its work
TRANSPOSED_TILE = (128, 256)  # fits the second-level cache, and reads long runs in both directions


def evaluate(program: Program, arrays: Sequence[Array], out: Array | None = None) -> Array:
    """Run `program` over `arrays`, into `out` or a new array that is laid out as they are.

    `out` may be one of `arrays`, but must not overlap any of them otherwise.
    """
    if recorders and (recording := recorder()):
        return recording.evaluate(program, arrays, out)
    layouts = tuple([(a.shape, a.strides) for a in arrays])
    if out is None:
        shape, order, (launch, most_tasks, dtype) = _fresh_plan(program, layouts)
        out = buffer_pool.empty(shape, dtype)
        out = out if order is None else out.transpose(order)
    else:
        in_place = address(out) in map(address, arrays)
        launch, most_tasks, _ = _plan(program, (*layouts, (out.shape, out.strides)), in_place)
    if launch is not None:
        tasks = tuning.task_count(out.size, most_tasks)
        launch.run(tasks, tasks, *map(id, arrays), id(out))
    return out


@preparation
def prepare(program: Program) -> None:
    """Compile `program` now, so that a layout which needs it later causes no wait."""
    _loop(program)


def compute(
    program: Program, ufunc: Function | None, arrays: Sequence[Array], size: int, out: Array | None = None
) -> Array:
    """`evaluate`, unless there is a `ufunc` that gives the same and `size` is small, or -1."""
    if recorders and (recording := recorder()):
        if ufunc is None or size >= 0:
            return evaluate(program, arrays, out)
        return ufunc(*arrays) if out is None else recording.assign(out, ufunc(*arrays))
    if ufunc is None or size >= tuning.small_size:
        return evaluate(program, arrays, out)
    if size < 0:  # so of any size
        result = np.asarray(buffer_pool.reclaiming(quiet().run, ufunc, *arrays))
    else:
        result = np.asarray(quiet().run(ufunc, *arrays))
    return result if out is None else assign(out, result)


def assign(target: Array, source: Array) -> Array:
    """`target[...] = source`, casting and broadcasting, where the two do not overlap."""
    if recorders and (recording := recorder()):
        return recording.assign(target, source)
    size = target.size
    if target.flags.c_contiguous and source.flags.c_contiguous and source.size in (1, size):
        slow = source.dtype != target.dtype and (is_half(target.dtype) or is_half(source.dtype))
        size = size if slow else -(-size // min(tuning.patience(target.dtype), tuning.patience(source.dtype)))
    if tuning.left_to_numpy(size):
        quiet().run(np.copyto, target, source, "unsafe")
    elif source.dtype == target.dtype:
        evaluate(Program((source.dtype,)), [source], target)
    else:
        evaluate(cast(source.dtype, target.dtype), [source], target)
    return target


def copy(x: Array, dtype: DType | None = None) -> Array:
    """A copy of `x` in C order."""
    return assign(buffer_pool.empty(x.shape, dtype or x.dtype), x)


def contiguous(x: Array, dtype: DType | None = None) -> Array:
    """`x` in C order, copied only if it must be."""
    if not tuning.left_to_numpy(x.size):
        _prepare_copy(x.dtype)
    return x if x.flags.c_contiguous and (dtype is None or dtype == x.dtype) else copy(x, dtype)


def widened(x: Array) -> Array:
    """`x`, as float32 if it is of half precision."""
    return copy(x, float32) if is_half(x.dtype) else x


def full(shape: Shape, value: Array) -> Array:
    return assign(buffer_pool.empty(shape, value.dtype), value)


def padded(x: Array, shape: Shape) -> Array:
    """`x` at the start of a new array of zeros."""
    out = full(shape, np.zeros((), x.dtype))
    assign(out[tuple(map(slice, x.shape))], x)
    return out


def concatenate(arrays: Sequence[Array], axis: int, dtype: DType) -> Array:
    shape = list(arrays[0].shape)
    shape[axis] = sum(a.shape[axis] for a in arrays)
    out, start = buffer_pool.empty(tuple(shape), dtype), 0
    if out.size < tuning.small_size * len(arrays) and not recorder():
        return np.concatenate([a.astype(dtype, copy=False) for a in arrays], axis, out=out)
    for part in arrays:
        assign(out[(slice(None),) * axis + (slice(start, start := start + part.shape[axis]),)], part)
    return out


@preparation
def _prepare_copy(dtype: DType) -> None:
    evaluate(Program((dtype,)), [np.zeros(1, dtype)])


class _Plan(NamedTuple):
    launch: Launch | None  # None if there is nothing to do
    most_tasks: int
    dtype: DType


@tuning.planner
def _fresh_plan(program: Program, layouts: Layouts) -> tuple[Shape, Shape | None, _Plan]:
    shape, order = result_layout(layouts)
    strides, axes = shapes.dense_strides(shape, program.dtype.itemsize), order or range(len(shape))
    result = tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)
    return shape, order, _plan(program, (*layouts, result), False)


@tuning.planner
def _plan(program: Program, layouts: Layouts, in_place: bool) -> _Plan:
    """The last of `layouts` is the result's."""
    shape, itemsizes = layouts[-1][0], [dtype.itemsize for dtype in (*program.inputs, program.dtype)]
    if 0 in shape:
        return _Plan(None, 0, program.dtype)
    axes = axes_of(shape, layouts)
    axes = tiles.padded(coalesce(sorted(axes, key=lambda axis: -abs(axis.strides[-1]))), len(layouts))
    tiling = _tiling(axes, max(1, tuning.tile_bytes // max(itemsizes)))
    row, column = axes[tiling.row_axis], axes[-1]
    flat = column.size < SHORT_ROW and tiling.rows > 1
    access = []
    for down, across, itemsize in zip(row.strides, column.strides, itemsizes, strict=True):
        if across == itemsize and (not flat or down == tiling.columns * itemsize):
            access.append(DIRECT)
        else:
            access.append(STAGED if down or flat else STAGED_ROW)
    touched = sum(math.prod(own) * itemsize for (own, _), itemsize in zip(layouts, itemsizes, strict=True))
    streamed = access[-1] == DIRECT and not in_place and touched > tuning.cache_bytes()
    if streamed or in_place or access[-1] != DIRECT:  # LLVM's vector loop steps aside if pointers alias
        access[-1] = STAGED
    serial = any(axis.size > 1 and not axis.strides[-1] for axis in axes)  # then order matters
    if set(access) == {DIRECT} and tiling.rows == 1:  # nothing is staged, so tiles need not fit the cache
        tiling = tiling._replace(columns=tiles.even_span(column.size, max(tiling.columns, tuning.task_size)))
    table, scratch = tiles.build_table(tiling, itemsizes, access)
    loop, count = _loop_for(program), math.prod(tiling.grid())
    launch = _drive.bind(table, scratch, *loop, Scratch(int64, UFUNC_WORDS), count, flat, streamed, LATE)
    return _Plan(launch, 1 if serial else count, program.dtype)


def _loop_for(program: Program) -> tuple[int, int, int]:
    """Our loop over a tile, or else NumPy's and its data. A plain copy has neither."""
    if (
        len(program.steps) == 1
        and program.steps[0].ufunc
        and program.steps[0].registers == tuple(range(len(program.inputs)))
    ):
        return 0, *ufunc_loop(
            getattr(np, program.steps[0].ufunc), *[program.dtype] * (len(program.inputs) + 1)
        )
    return _loop(program) if program.steps else 0, 0, 0


def _tiling(axes: list[Axis], elements: int) -> Tiling:
    """Columns run along the result's fastest axis, and rows along the next, unless an input's differs."""
    last, row_axis = len(axes) - 1, len(axes) - 2
    column = axes[last]
    for k, across in enumerate(column.strides):
        moving = [i for i in range(last) if 0 < abs(axes[i].strides[k]) < abs(across)]
        if moving and column.size >= SHORT_ROW:
            row_axis = min(moving, key=lambda i: abs(axes[i].strides[k]))
            rows = tiles.even_span(axes[row_axis].size, TRANSPOSED_TILE[0])
            limit = max(TRANSPOSED_TILE[1], elements // rows)
            return Tiling(axes, row_axis, last, rows, tiles.even_span(column.size, limit))
    if axes[row_axis].size * column.size < SMALL_TILE:
        row_axis = max(range(last), key=lambda i: axes[i].size)
    columns = tiles.even_span(column.size, elements)
    return Tiling(axes, row_axis, last, tiles.even_span(axes[row_axis].size, elements // columns), columns)


@jitable
def _call_ufunc(
    loop: int, data: int, words: Pointer, frame: Pointer, operands: int, size: int, rows: int, columns: int
) -> None:
    pointers, strides = advance(words, 1), advance(words, 1 + operands)
    words[0] = columns
    for row in range(rows):
        for k in range(operands):
            pointers[k], strides[k] = frame[SLOT * k + AT] + row * frame[SLOT * k + PITCH], size
        call(loop, address_of(pointers), address_of(words), address_of(strides), data)


@Kernel
def _drive(
    task: int,
    table: Pointer,
    frame: Pointer,
    loop: int,
    ufunc: int,
    ufunc_data: int,
    words: Pointer,
    tile_count: int,
    flat: int,
    streamed: int,
    late: Pointer,
) -> None:
    tasks, arrays = late[0], advance(late, 1)
    inputs = table[OPERANDS] - 1
    record, out = record_of(table, inputs), advance(frame, SLOT * inputs)
    size, down, across = record[ITEMSIZE], record[ROW_STRIDE], record[COLUMN_STRIDE]
    begin(table, frame)
    for tile in range(tile_count * task // tasks, tile_count * (task + 1) // tasks):
        rows, columns = locate(table, arrays, tile, frame)
        stage(table, frame, inputs, rows, columns)
        if loop or ufunc:
            lines, length = (1, rows * columns) if flat else (rows, columns)
            if loop:
                call(loop, address_of(frame), lines, length)
            else:
                _call_ufunc(ufunc, ufunc_data, words, frame, inputs + 1, size, lines, length)
            if record[ACCESS] == DIRECT:
                continue
        else:  # a plain copy
            out[AT], out[PITCH] = frame[AT], frame[PITCH]
        if down == out[PITCH] == columns * size and across == size:
            rows, columns = 1, rows * columns
        if streamed:
            for row in range(rows):
                stream(out[ORIGIN] + row * down, out[AT] + row * out[PITCH], columns * size)
        else:
            call(record[MOVER], out[ORIGIN], down, across, out[AT], out[PITCH], size, rows, columns)
    fence()


@direct
def _loop(program: Program) -> Function:
    """The loop over one tile. The last vector of a row steps back so as to be whole, if the row allows.

    It tries any shortcuts first, and does a vector again where one did not hold.
    """
    kinds, names = (*program.inputs, program.dtype), [f"v{k}" for k in range(len(program.inputs))]
    widest = max(computed(dtype).itemsize for dtype in (*kinds, *(step.dtype for step in program.steps)))
    width = min(SHORT_ROW, REGISTERS * tuning.register_bytes() // widest)
    exact = define(f"exact({', '.join(names)})", [*program.statements(), f"return {program.result}"])
    lines = ["i = min(start, columns - count)"]
    for k, dtype in enumerate(program.inputs):
        lines.append(f"v{k} = {loaded(dtype, f'load_lanes(p{k}, i, count, {width})')}")
    if any(step.shortcut for step in program.steps):
        lines += ["valid = True", *program.statements(shortcuts=True), "if any_lane(not valid):"]
        lines.append(f"    {program.result} = exact({', '.join(names)})")
    else:
        lines += program.statements()
    lines.append(
        f"store_lanes(p{len(names)}, i, count, spread({stored(program.dtype, program.result)}, {width}))"
    )
    pointers = [
        f"p{k} = pointer(frame[{SLOT * k + AT}] + row * frame[{SLOT * k + PITCH}], np.{in_memory(dtype)})"
        for k, dtype in enumerate(kinds)
    ]
    body = [
        f"frame, count = pointer(at, np.int64), min(columns, {width})",
        "for row in range(rows):",
        *(f"    {line}" for line in pointers),
        f"    for start in range(0, columns, {width}):",
        *(f"        {line}" for line in lines),
    ]
    return define("loop(at, rows, columns)", body, exact=jitable(exact), **vars(lanes))
