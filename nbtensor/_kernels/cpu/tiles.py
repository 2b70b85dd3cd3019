"""Iterating over arrays of any rank and strides as a grid of 2-D tiles.

Inner loops see only rows of adjacent elements. Any other operand (strided, transposed, or broadcast along the
row) is first staged: copied into a buffer that stays in cache. The layout is data, a table of integers, so no
shape, rank or stride needs code of its own.

Compiled code fills that table at each launch. That is faster than a cache lookup by layout in Python, and a
loop whose shapes keep changing pays no more than any other.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.move import LINE, mover
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.launcher import DIRECTION
from nbtensor._runtime.python_abi import data_of, layout_of

# The table starts with these fields. Those from OWN to HEADER belong to the driver, the function that loops
# over a task's tiles. Then come a record for each operand, and one for each axis, outermost first. A thread's
# scratch, its frame, is at `FRAMES + thread * FRAME_BYTES`. Tasks run backward within each group of REVERSED.
OPERANDS, DRIVER, TILE_SIZE, TASK_SIZE, WIDTH, RANK, ROW_AXIS, COLUMN_AXIS = range(8)
TILE_ROWS, TILE_COLUMNS, TILES, TASKS, REVERSED, FRAMES, FRAME_BYTES, OWN = range(8, 16)
HEADER = OWN + 11

# An operand's record.
ITEMSIZE, MOVER, DATA, ROW_STRIDE, COLUMN_STRIDE, ACCESS, BUFFER, RECORD = range(8)

# An axis's record. Each operand has a stride in bytes: to the next element, or after `lay_out_grid` to the
# next tile. EXTENT counts the tiles along the axis.
SIZE, REDUCED, EXTENT, STRIDES = range(4)

# How the inner loop accesses an operand: in place, as a staged tile, as one staged row, or as one staged
# vector for each row, when the operand is broadcast along the rows.
DIRECT, STAGED, STAGED_ROW, SPLAT = range(4)

# A thread's frame starts with a slot for each operand. Inner loops read the first three fields.
AT, PITCH, COLUMN_STEP, ORIGIN, STAGED_FROM, STAGED_SHAPE, SLOT = range(7)


def template(
    driver: int, itemsizes: Sequence[int], task_size: int, width: int, *driver_fields: int
) -> list[int]:
    """Return the part of the table that is the same for every layout. `width` is that of a SPLAT vector."""
    words = [0] * HEADER
    words[:RANK] = len(itemsizes), driver, max(1, tuning.tile_bytes // max(itemsizes)), task_size, width
    words[OWN : OWN + len(driver_fields)] = driver_fields
    for itemsize in itemsizes:
        words += [itemsize, mover(itemsize), *[0] * (RECORD - 2)]
    return words


@jitable
def record_of(table: Pointer, operand: int) -> Pointer:
    return advance(table, HEADER + RECORD * operand)


@jitable
def axis_of(table: Pointer, axis: int) -> Pointer:
    return advance(table, HEADER + RECORD * table[OPERANDS] + axis * (STRIDES + table[OPERANDS]))


@jitable
def whole_lines(size: int) -> int:
    return size + LINE - 1 & -LINE


@jitable
def quotient(a: int, b: int) -> Scalar:
    """Return `a // b` by an unsigned division, which is faster. Neither may be negative."""
    return np.int64(np.uint64(a) // np.uint64(b))


@jitable
def even_span(size: int, limit: int, unit: int) -> int:
    """Return a span of at most `limit` that splits `size` nearly equally, in whole `unit`s if possible.

    The number of parts is even, which balances better among threads.
    """
    if size <= limit:
        return size
    parts = quotient(size + max(1, limit) - 1, max(1, limit)) + 1 & -2
    return max(1, min(limit, quotient(size + parts - 1, parts) + unit - 1 & -unit))


# Filling the table


@jitable
def table_bytes(template: Pointer, array: int) -> int:
    """Return the size of a table with room for the axes of `array`, and for two more of size 1."""
    return whole_lines(address_of(axis_of(template, layout_of(array)[0] + 2)) - address_of(template))


@jitable
def add_axis(table: Pointer, size: int, reduced: int) -> Pointer:
    """Append an innermost axis whose strides are all 0, and return its record."""
    axis = axis_of(table, table[RANK])
    axis[SIZE], axis[REDUCED], table[RANK] = size, reduced, table[RANK] + 1
    for k in range(table[OPERANDS]):
        axis[STRIDES + k] = 0
    return axis


@jitable
def read_layouts(table: Pointer, template: Pointer, arrays: Pointer, count: int, lead: int) -> int:
    """Start the table for `count` arrays that broadcast to `arrays[lead]`, and return that array's size.

    The table's first axis has size 1, and no other does. An axis is reduced if the last array lacks it.
    """
    for k in range(HEADER + RECORD * template[OPERANDS]):
        table[k] = template[k]
    (rank, shape, _), elements = layout_of(arrays[lead]), 1
    for position in range(-1, rank):
        size = shape[position] if position >= 0 else 1
        elements *= size
        if (size == 1) & (position >= 0):
            continue
        axis = add_axis(table, size, 0)
        for k in range(count):
            own_rank, sizes, strides = layout_of(arrays[k])
            own_axis = position + own_rank - rank
            present = position >= 0 and own_axis >= 0 and sizes[own_axis] == size
            axis[STRIDES + k], axis[REDUCED] = strides[own_axis] if present else 0, (size > 1) & (not present)
            record_of(table, k)[DATA] = data_of(arrays[k])
    return elements


@jitable
def sort_and_coalesce(table: Pointer, lead: int) -> None:
    """Sort the axes into the memory order of operand `lead`, with the reduced ones last.

    Then merge adjacent axes that every operand can traverse with one stride.
    """
    words = STRIDES + table[OPERANDS]
    for last in range(2, table[RANK]):
        for back in range(last - 1):
            outer, inner = axis_of(table, last - back - 1), axis_of(table, last - back)
            is_slower = abs(inner[STRIDES + lead]) > abs(outer[STRIDES + lead])
            if not select(outer[REDUCED] == inner[REDUCED], is_slower, outer[REDUCED] != 0):
                break
            for k in range(words):
                outer[k], inner[k] = inner[k], outer[k]
    kept = 1
    for position in range(1, table[RANK]):
        outer, inner = axis_of(table, kept - 1), axis_of(table, position)
        merges = (kept > 1) & (outer[REDUCED] == inner[REDUCED])
        for k in range(STRIDES, words):
            merges &= outer[k] == inner[k] * inner[SIZE]
        size, target = inner[SIZE] * select(merges, outer[SIZE], 1), select(merges, kept - 1, kept)
        for k in range(words):
            axis_of(table, target)[k] = inner[k]
        axis_of(table, target)[SIZE], kept = size, target + 1
    table[RANK] = kept


@jitable
def set_tile_axes(table: Pointer, row_axis: int, column_axis: int) -> tuple[Pointer, Pointer]:
    """Make these the two axes of a tile, and return their records."""
    table[ROW_AXIS], table[COLUMN_AXIS] = row_axis, column_axis
    row, column = axis_of(table, row_axis), axis_of(table, column_axis)
    for k in range(table[OPERANDS]):
        record = record_of(table, k)
        record[ROW_STRIDE], record[COLUMN_STRIDE] = row[STRIDES + k], column[STRIDES + k]
    return row, column


@jitable
def lay_out_grid(table: Pointer, rows: int, columns: int) -> None:
    """Lay out the grid of tiles of this size, and a thread's frame. Each operand's ACCESS must be set."""
    table[TILE_ROWS], table[TILE_COLUMNS], table[TILES] = rows, columns, 1
    for position in range(table[RANK]):
        axis = axis_of(table, position)
        step = select(position == table[ROW_AXIS], rows, select(position == table[COLUMN_AXIS], columns, 1))
        axis[EXTENT] = quotient(axis[SIZE] + step - 1, step)
        table[TILES] *= axis[EXTENT]
        for k in range(table[OPERANDS]):
            axis[STRIDES + k] *= step
    table[FRAME_BYTES] = whole_lines(8 * SLOT * table[OPERANDS])
    for k in range(table[OPERANDS]):
        record = record_of(table, k)
        count, length = _buffer_shape(table, record, rows, columns)
        record[BUFFER] = table[FRAME_BYTES]
        table[FRAME_BYTES] += select(
            record[ACCESS] == DIRECT, 0, whole_lines(count * length * record[ITEMSIZE])
        )


@jitable
def _buffer_shape(table: Pointer, record: Pointer, rows: int, columns: int) -> tuple[int, int]:
    """Return the rows and columns in an operand's buffer."""
    is_splat = record[ACCESS] == SPLAT
    has_rows = (record[ACCESS] == STAGED) | (is_splat & (record[ROW_STRIDE] != 0))
    return select(has_rows, rows, 1), select(is_splat, table[WIDTH], columns)


@jitable
def plan_tasks(table: Pointer, context: Pointer, elements: int, limit: int, threads: int) -> int:
    """Set and return the number of tasks: that of `tuning.task_count`, rounded to the same for each thread.

    In every other launch, each thread runs its tasks in reverse. It then starts on the memory that it touched
    last, which is still in its cache. Going the same way would evict each part just before it is needed.
    """
    tasks = max(1, min(min(limit, quotient(elements, table[TASK_SIZE])), tuning.TASKS_PER_THREAD * threads))
    per_thread = max(1, quotient(tasks, threads))
    table[TASKS], table[REVERSED] = min(tasks, per_thread * threads), 1
    if per_thread > 1:
        context[DIRECTION] ^= 1
        table[REVERSED] = select(context[DIRECTION] == 1, per_thread, 1)
    return table[TASKS]


# Iterating over the tiles


@jitable
def start_frame(table: Pointer, thread: int) -> Pointer:
    """Return this thread's frame, with its buffers marked as empty."""
    frame = pointer(table[FRAMES] + thread * table[FRAME_BYTES], np.int64)
    for k in range(table[OPERANDS]):
        frame[SLOT * k + STAGED_SHAPE] = 0
    return frame


@jitable
def task_range(table: Pointer, count: int, task: int) -> tuple[int, int]:
    """Return the start and the stop of this task's range, out of `count` items."""
    run = table[REVERSED]
    task = (2 * quotient(task, run) + 1) * run - 1 - task
    return quotient(count * task, table[TASKS]), quotient(count * (task + 1), table[TASKS])


@jitable
def locate(table: Pointer, tile: int, frame: Pointer) -> tuple[int, int]:
    """Set each operand's ORIGIN to the corner of `tile`, and return the tile's rows and columns."""
    rows, columns, position = table[TILE_ROWS], table[TILE_COLUMNS], table[RANK]
    for k in range(table[OPERANDS]):
        frame[SLOT * k + ORIGIN] = record_of(table, k)[DATA]
    while tile:
        position -= 1
        axis = axis_of(table, position)
        outer = 0 if tile < axis[EXTENT] else quotient(tile, axis[EXTENT])
        index, tile = tile - outer * axis[EXTENT], outer
        for k in range(table[OPERANDS]):
            frame[SLOT * k + ORIGIN] += index * axis[STRIDES + k]
        if position == table[ROW_AXIS]:
            rows = min(rows, axis[SIZE] - index * rows)
        elif position == table[COLUMN_AXIS]:
            columns = min(columns, axis[SIZE] - index * columns)
    return rows, columns


@jitable
def stage(table: Pointer, frame: Pointer, inputs: int, rows: int, columns: int) -> None:
    """Set each operand's AT and PITCH, and fill the buffers of the first `inputs` where needed."""
    for k in range(table[OPERANDS]):
        record, slot = record_of(table, k), advance(frame, SLOT * k)
        if record[ACCESS] == DIRECT:
            slot[AT], slot[PITCH] = slot[ORIGIN], record[ROW_STRIDE]
            continue
        count, length = _buffer_shape(table, record, rows, columns)
        size, origin, shape = record[ITEMSIZE], slot[ORIGIN], count << 32 | length
        slot[AT], slot[PITCH] = address_of(frame) + record[BUFFER], select(count > 1, length * size, 0)
        # A broadcast operand is often the same from one tile to the next.
        if k < inputs and (slot[STAGED_SHAPE] != shape or slot[STAGED_FROM] != origin):
            slot[STAGED_FROM], slot[STAGED_SHAPE] = origin, shape
            down, across = record[ROW_STRIDE], record[COLUMN_STRIDE]
            call(record[MOVER], slot[AT], slot[PITCH], size, origin, down, across, count, length)
