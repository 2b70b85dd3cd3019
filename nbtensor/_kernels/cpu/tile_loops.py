"""The compiled half of `elementwise`.

One launcher lays out the tiles and one driver iterates over them, for all programs. A program adds only its
`vector_loop`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tiles, tuning, vector_loop
from nbtensor._kernels.cpu.move import streamer
from nbtensor._kernels.cpu.tiles import (
    ACCESS,
    AT,
    COLUMN_STEP,
    COLUMN_STRIDE,
    DIRECT,
    ITEMSIZE,
    OPERANDS,
    ORIGIN,
    PITCH,
    RANK,
    ROW_STRIDE,
    SIZE,
    SLOT,
    SPLAT,
    STAGED,
    STAGED_ROW,
    STRIDES,
    axis_of,
    even_span,
    quotient,
    record_of,
)
from nbtensor._kernels.scalar.program import Program
from nbtensor._runtime import python_abi as abi
from nbtensor._runtime.intrinsics import address_of, advance, call, fence, on_stack, pointer, select
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.launcher import CAPACITY, SCRATCH, launcher_arguments, request_scratch, run_tasks
from nbtensor._runtime.native import direct
from nbtensor._runtime.numpy_loops import ufunc_loop

SHORT_ROW = 64  # rows shorter than this may be staged end to end, and looped over as one
MASKED_ROW = 8  # but not from this length on, if a masked vector costs less than staging
SMALL_TILE = 256  # below this many elements, locating a tile costs as much as its work
TRANSPOSED_TILE = (128, 256)  # fits the second-level cache, and reads long runs in both directions
TRANSPOSED_ROW = 8  # shorter rows gain nothing from that
MAX_AXES = 64  # NumPy's limit

# The driver's fields in the table. A plain copy has neither a LOOP nor a UFUNC.
LOOP, UFUNC, UFUNC_DATA, STREAMER, CACHE_BYTES, MIN_ROW, FLAT, STREAMED, IN_PLACE = range(
    tiles.OWN, tiles.OWN + 9
)


@tuning.planner
def launcher(program: Program) -> Callable[..., int]:
    """Return the function for `launch` that runs `program`. It takes the inputs and then the result."""
    sizes = [dtype.itemsize for dtype in (*program.inputs, program.dtype)]
    loop, ufunc, width, steps = 0, (0, 0), 0, program.steps
    if len(steps) == 1 and steps[0].ufunc and steps[0].registers == tuple(range(len(program.inputs))):
        ufunc = ufunc_loop(getattr(np, steps[0].ufunc), *[program.dtype] * len(sizes))
    elif steps:
        loop, width = vector_loop.loop(program), vector_loop.width_of(program)
    is_light = vector_loop.is_light(program)
    min_row = 0
    if steps:
        min_row = MASKED_ROW if is_light and tuning.masks_are_free() else SHORT_ROW
    task_size = tuning.task_size * 4 // min(4, max(sizes)) if is_light else max(1, tuning.task_size // 4)
    driver_fields = loop, *ufunc, streamer(), tuning.cache_bytes(), min_row
    return abi.builtin(_launch(), *tiles.template(_drive(), sizes, task_size, width, *driver_fields))


@functools.cache
def c_order_shape() -> Callable[..., Shape | int]:
    """Return a function that gives arrays' broadcast shape, or 0 if none exists or one is not in C order."""
    return abi.builtin(_c_order_shape())


@direct
def _c_order_shape() -> Function:
    def c_order_shape(bound: int, arguments: int, count: int) -> int:
        api, arrays = abi.tables_of(bound)[0], pointer(arguments, np.int64)
        backward, rank = on_stack(np.int64, MAX_AXES), 0
        for k in range(count):
            (own_rank, sizes, strides), faster = abi.layout_of(arrays[k]), 0
            for back in range(own_rank):
                size, stride = sizes[own_rank - 1 - back], abs(strides[own_rank - 1 - back])
                if back == rank or backward[back] == 1:
                    backward[back], rank = size, max(rank, back + 1)
                if size != 1 and (size != backward[back] or (stride > 0) & (stride < faster)):
                    return call(api[abi.NEW_INT], 0)
                faster = select(size != 1, max(faster, stride), faster)
        shape = call(api[abi.NEW_TUPLE], rank)
        for axis in range(select(shape != 0, rank, 0)):
            size = call(api[abi.NEW_INT], backward[rank - 1 - axis])
            if not size:
                call(api[abi.DISCARD], shape)
                return 0
            call(api[abi.SET_ITEM], shape, axis, size)
        return shape

    return c_order_shape


@direct
def _launch() -> Function:
    """Return the built-in function that reads the arrays' layouts, plans the tiles and runs the tasks."""

    def launch(bound: int, arguments: int, count: int) -> int:
        (api, template), given = abi.tables_of(bound), pointer(arguments, np.int64)
        context, threads = launcher_arguments(api, given)
        table, used = pointer(context[SCRATCH], np.int64), tiles.table_bytes(template, given[count - 1])
        if used > context[CAPACITY]:
            return request_scratch(api, used, 1)
        out = template[OPERANDS] - 1
        elements = tiles.read_layouts(table, template, advance(given, 2), out + 1, out)
        tiles.sort_and_coalesce(table, out)
        if table[RANK] == 1:
            tiles.add_axis(table, 1, 0)
        is_serial = _check_memory(table)
        _lay_out(table)
        table[tiles.FRAMES] = context[SCRATCH] + used
        tasks = tiles.plan_tasks(table, context, elements, 1 if is_serial else table[tiles.TILES], threads)
        return run_tasks(api, context, table[tiles.DRIVER], tasks, threads, used, table[tiles.FRAME_BYTES])

    return launch


@jitable
def _check_memory(table: Pointer) -> bool:
    """Set IN_PLACE and STREAMED, and return whether the result overlaps itself, which forbids threads."""
    out, touched, in_place, is_serial = table[OPERANDS] - 1, 0, False, False
    for k in range(out + 1):
        size = record_of(table, k)[ITEMSIZE]
        for position in range(table[RANK]):
            axis = axis_of(table, position)
            size *= select(axis[STRIDES + k] != 0, axis[SIZE], 1)
            is_serial |= (k == out) & (axis[SIZE] > 1) & (axis[STRIDES + k] == 0)
        touched += size
        in_place |= (k < out) & (record_of(table, k)[tiles.DATA] == record_of(table, out)[tiles.DATA])
    table[IN_PLACE], table[STREAMED] = in_place, (touched > table[CACHE_BYTES]) & (not in_place)
    return is_serial


@jitable
def _row_axis(table: Pointer) -> tuple[int, bool]:
    """Return the axis for a tile's rows, and whether the tile transposes an input.

    That axis is an input's fastest if this is not the columns' axis, and otherwise usually the next one out.
    """
    last = table[RANK] - 1
    row_axis, column = last - 1, axis_of(table, last)
    for k in range(select(column[SIZE] >= TRANSPOSED_ROW, table[OPERANDS], 0)):
        least = abs(column[STRIDES + k])
        for position in range(last):
            stride = abs(axis_of(table, position)[STRIDES + k])
            if (stride > 0) & (stride < least):
                row_axis, least = position, stride
        if (
            least < abs(column[STRIDES + k])
            and axis_of(table, row_axis)[SIZE] * column[SIZE] >= SMALL_TILE // 4
        ):
            return row_axis, True
        row_axis = last - 1
    if axis_of(table, row_axis)[SIZE] * column[SIZE] < SMALL_TILE:
        for position in range(last):
            if axis_of(table, position)[SIZE] > axis_of(table, row_axis)[SIZE]:
                row_axis = position
    return row_axis, False


@jitable
def _lay_out(table: Pointer) -> None:
    """Choose the tile, whose columns run along the result's fastest axis, and how to access each operand."""
    row_axis, is_transposed = _row_axis(table)
    row, column = tiles.set_tile_axes(table, row_axis, table[RANK] - 1)
    length, small, out = column[SIZE], table[tiles.TILE_SIZE], record_of(table, table[OPERANDS] - 1)
    is_copy = (table[LOOP] | table[UFUNC]) == 0
    flat = (length < min(SHORT_ROW, small)) & (row[SIZE] > 1)
    for k in range(table[OPERANDS]):  # do not flatten if that would stage rows that can be read in place
        record = record_of(table, k)
        has_gaps = (record[ROW_STRIDE] != 0) & (record[ROW_STRIDE] != length * record[ITEMSIZE])
        flat &= not (has_gaps & (record[COLUMN_STRIDE] == record[ITEMSIZE]) & (length >= table[MIN_ROW]))
    is_dense = flat & (out[ROW_STRIDE] == length * out[ITEMSIZE])
    table[FLAT] = flat
    table[STREAMED] &= (out[COLUMN_STRIDE] == out[ITEMSIZE]) & (is_dense | (length >= min(SHORT_ROW, small)))
    max_elements = max_columns = max_rows = max(small, table[tiles.TASK_SIZE])
    for k in range(table[OPERANDS]):
        record, is_input = record_of(table, k), k < table[OPERANDS] - 1
        size, down, across = record[ITEMSIZE], record[ROW_STRIDE], record[COLUMN_STRIDE]
        record[ACCESS] = DIRECT
        if (across == size) & ((not flat) | (down == length * size)) & (is_input | (not table[STREAMED])):
            continue
        # A copy reads its source in place, unless its tile repeats, or is transposed and then scattered.
        gains = (is_dense & (down == 0)) | (is_transposed & (out[COLUMN_STRIDE] != size))
        if is_copy & (not table[STREAMED]) & (not (is_input & gains)):
            max_elements = select(length < SHORT_ROW, small, max_elements)
        elif is_input & (across == 0) & (table[tiles.WIDTH] > 0) & ((not flat) | (down == 0)):
            record[ACCESS] = SPLAT
            max_rows = max(1, quotient(small, table[tiles.WIDTH])) if down else max_rows
        elif is_input & (down == 0) & (not flat):
            record[ACCESS], max_columns = STAGED_ROW, small
        else:
            record[ACCESS], max_elements = STAGED, small
    rows, columns = 0, 0
    if is_transposed & (not flat):
        rows = even_span(row[SIZE], TRANSPOSED_TILE[0], 16)
        columns = even_span(length, max(TRANSPOSED_TILE[1], quotient(small, rows)), SHORT_ROW)
    else:
        columns = even_span(length, min(max_elements, max_columns), SHORT_ROW)
        rows = even_span(
            row[SIZE], min(max_rows, quotient(max_elements, columns)), 16 if is_transposed else 1
        )
    tiles.lay_out_grid(table, rows, columns)


@direct
def _drive() -> Function:
    """Return the task, which stages each of its tiles, runs the loop on it, and copies the result out."""

    def drive(address: int, task: int, thread: int) -> None:
        table = pointer(address, np.int64)
        frame, inputs = tiles.start_frame(table, thread), table[OPERANDS] - 1
        record, out = record_of(table, inputs), advance(frame, SLOT * inputs)
        size, down, across = record[ITEMSIZE], record[ROW_STRIDE], record[COLUMN_STRIDE]
        for k in range(inputs):
            frame[SLOT * k + COLUMN_STEP] = select(record_of(table, k)[ACCESS] == SPLAT, 0, -1)
        out[COLUMN_STEP] = table[IN_PLACE]
        first, stop = tiles.task_range(table, table[tiles.TILES], task)
        for tile in range(first, stop):
            rows, columns = tiles.locate(table, tile, frame)
            tiles.stage(table, frame, inputs, rows, columns)
            lines, length = (1, rows * columns) if table[FLAT] else (rows, columns)
            step = size
            if table[LOOP]:
                call(table[LOOP], address_of(frame), lines, length)
            elif table[UFUNC]:
                _call_ufunc(table, frame, size, lines, length)
            else:
                out[AT], out[PITCH] = frame[AT], frame[PITCH]
                step = record_of(table, 0)[COLUMN_STRIDE] if record_of(table, 0)[ACCESS] == DIRECT else size
            if table[LOOP] | table[UFUNC] and record[ACCESS] == DIRECT:
                continue
            if (down == columns * size) & (out[PITCH] == down) & (across == size) & (step == size):
                rows, columns = 1, rows * columns
            if table[STREAMED]:
                call(table[STREAMER], out[ORIGIN], down, out[AT], out[PITCH], rows, columns * size)
            else:
                call(record[tiles.MOVER], out[ORIGIN], down, across, out[AT], out[PITCH], step, rows, columns)
        if table[STREAMED]:
            fence()

    return drive


@jitable
def _call_ufunc(table: Pointer, frame: Pointer, size: int, rows: int, columns: int) -> None:
    """Call NumPy's loop on each row of a tile."""
    length, pointers, strides = [on_stack(np.int64, 3) for _ in range(3)]  # for at most three operands
    length[0] = columns
    for row in range(rows):
        for k in range(table[OPERANDS]):
            pointers[k], strides[k] = frame[SLOT * k + AT] + row * frame[SLOT * k + PITCH], size
        call(table[UFUNC], address_of(pointers), address_of(length), address_of(strides), table[UFUNC_DATA])
