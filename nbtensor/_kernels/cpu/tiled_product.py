"""Float matrix products in register tiles.

A task packs a block of the right operand into the second-level cache, and passes six rows of the left at a
time across it. Unlike BLAS, it reads those where they lie if it can, and never clears the result.
Each sum takes its terms in the same order however the work is cut, so threads change no bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._kernels.cpu import elementwise, panels, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.register_tile import ROWS, multiply_tile, width_for
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce
from nbtensor._kernels.scalar.program import Program, scalar_function
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch, select
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, spread, store_lanes
from nbtensor._runtime.native import direct

STRIP = 8  # elements for each term in a packed strip of the left operand, of which `ROWS` are used
CHUNK = 16 * ROWS  # rows of it that are packed together, so that whole cache lines are used
PACKING = 14  # multiply-adds that take as long as packing one element

# So few rows do little arithmetic for each byte, and read the right operand where it lies. Each term is then
# another stream for the processor to follow, so they take fewer at a time, and ask for bytes this far ahead.
FEW_ROWS, SHORT_SWEEP, LEAD = 3 * ROWS, 24, 256

# The words of a plan. Strides are in elements, but for those of the stack, which follow as a size and the
# bytes of a step in each operand. `SWEEP` terms are taken at a time, for a block of `HEIGHT` by `BREADTH`.
(
    TASKS, UNITS, SIZE, TOTAL_ROWS, DEPTH, COLUMNS, HEIGHT, BREADTH, SWEEP, PANEL, DOWN, ACROSS,
    PITCH, TERM_BYTES, COLUMN_BYTES, PACK_LEFT, PACK_RIGHT, MULTIPLY, MULTIPLY_IN_PLACE, WIDTH, RANK, STACK,
) = range(22)  # fmt: skip


def planned(layouts: Layouts, dtype: DType, right: DType, threads: int) -> Callable[..., Array]:
    """The function `activation(a @ b + bias)`, for stacks with adjacent elements in their rows or columns.

    `b` is of the dtype `right`, which may be of halves. The vector `bias` and `activation` may be None.
    """
    ((*_, rows, depth), left_strides), ((*_, columns), right_strides) = layouts
    stacks = tuple((own[:-2], strides[:-2]) for own, strides in layouts)
    stack = shapes.broadcast("matmul", *(own for own, _ in stacks))
    shape, size, width = (*stack, rows, columns), dtype.itemsize, width_for(dtype)
    axes = coalesce([*axes_of(stack, stacks), Axis(rows, (left_strides[-2], 0))])
    rows, (down, _), _ = axes.pop() if axes and not axes[-1].strides[1] else Axis(1, (0, 0))
    across, (term_bytes, column_bytes) = left_strides[-1], right_strides[-2:]
    is_by_rows, count = columns == 1 or column_bytes == right.itemsize, math.prod(x.size for x in axes)

    (most_terms, block_bytes), is_short = tuning.product_blocks, is_by_rows and rows <= FEW_ROWS
    block_bytes *= 2 if tuning.register_bytes() == 64 else 1  # as the second-level cache is twice as large
    sweeps = -(-depth // (min(most_terms, SHORT_SWEEP) if is_short and columns > 4 * width else most_terms))
    sweep = _rounded_up(-(-depth // sweeps), panels.SQUARE)
    panel = sweep * width + LINE // size  # the spare line keeps the panels in different sets of the cache
    packs_left = across != size and depth > 1
    assert down == size or not packs_left
    work = count * (rows + ROWS) * depth * (columns + width)
    wanted = max(1, min(threads, work // tuning.tiled_task))
    height, breadth = _blocks(
        count, rows, columns, width, block_bytes // (sweep * width * size), packs_left, wanted
    )
    units = count * -(-rows // height) * -(-columns // breadth)
    tasks = min(units, wanted * tuning.TASKS_PER_THREAD) if wanted > 1 else 1

    packers = panels.copier(right, dtype, width, width), panels.transposer(right, dtype, width)
    words = [
        *(
            tasks,
            units,
            size,
            rows,
            depth,
            columns,
            height,
            breadth,
            sweep,
            panel,
            down // size,
            across // size,
        ),
        *((term_bytes if is_by_rows else column_bytes) // right.itemsize, term_bytes, column_bytes),
        *(panels.copier(dtype, dtype, ROWS, STRIP) * packs_left, packers[not is_by_rows]),
        _strip(dtype, packs_left, False),
        _strip(dtype, packs_left, True) if is_short and right == dtype else 0,
        *(width, len(axes)),
        *(word for axis in reversed(axes) for word in (axis.size, *axis.strides)),
    ]
    strips = (sweep * STRIP + LINE // size) * CHUNK // ROWS * packs_left
    scratch = Scratch(uint8, strips * size), Scratch(uint8, breadth // width * panel * size)
    plan = np.array(words, int64)

    def multiply(a: Array, b: Array, bias: Array | None, activation: Program | None) -> Array:
        if bias is not None and (bias.dtype != dtype or bias.strides != (size,)):
            bias = elementwise.copy(bias, dtype)
        out = buffer_pool.empty(shape, dtype)
        addresses = address(a), address(b), address(out), 0 if bias is None else address(bias)
        _KERNEL.run(tasks, plan, *addresses, 0 if activation is None else _activator(activation), *scratch)
        return out

    return multiply


def _blocks(
    count: int, rows: int, columns: int, width: int, most_panels: int, packs_left: bool, threads: int
) -> tuple[int, int]:
    """The height and breadth with which the last thread should finish soonest.

    Each block packs its own operands, so large ones cost least. Small ones let a quick thread take over from
    a slow one. A thread is taken to lag by a tenth of a block.
    """

    def time(block: tuple[int, int]) -> float:
        height, breadth = block
        turns = -(-count * -(-rows // height) * -(-columns // breadth) // threads) + (threads > 1) / 10
        return turns * (height * breadth + PACKING * (breadth + height / (1 if packs_left else 4)))

    fewest, cuts = -(-columns // (max(1, most_panels) * width)), range(4 * threads)
    heights = {_rounded_up(-(-rows // (1 + k)), ROWS) for k in cuts}
    breadths = {_rounded_up(-(-columns // (fewest + k)), width) for k in cuts}
    return min(((height, breadth) for height in heights for breadth in breadths), key=time)


def _rounded_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


@direct
def _strip(dtype: DType, is_packed: bool, in_place: bool) -> Function:
    """The left operand may be packed, and the right may be whole panels that are read in place."""
    scalar, size, width = dtype.type, dtype.itemsize, width_for(dtype)
    widths = 1 if in_place else (width * size // tuning.register_bytes()).bit_length()

    @jitable
    def store(
        out: Pointer, pitch: int, rows: int, columns: int, sums: Scalar, adds: int, bias: int, lanes: int
    ) -> None:
        for r in unrolled_range(ROWS):
            if r < rows:
                total = sums[r]
                if adds:
                    total += load_lanes(out, r * pitch, columns, lanes)
                if bias:
                    total += load_lanes(pointer(bias, scalar), 0, columns, lanes)
                store_lanes(out, r * pitch, columns, total)

    @jitable
    def tile(
        plan: Pointer, out: Pointer, rows: int, columns: int, starts: Scalar, panel: Pointer, depth: int,
        adds: int, bias: int, lanes: int,
    ) -> None:  # fmt: skip
        pitch, right_pitch = plan[COLUMNS], plan[PITCH] if in_place else width
        for r in unrolled_range(ROWS):
            for line in unrolled_range(0, lanes * size, LINE):
                prefetch(address_of(advance(out, r * pitch)) + line)
                if in_place:
                    for k in range(r, depth, ROWS):
                        prefetch(address_of(advance(panel, k * right_pitch)) + line + LEAD)
        zeros = [spread(scalar(0), lanes) for _ in range(ROWS)]
        sums = multiply_tile(zeros, starts, STRIP if is_packed else 1, panel, right_pitch, depth, lanes)
        if lanes == width and columns == width:  # a mask slows a store, even if it has every lane
            store(out, pitch, rows, width, sums, adds, bias, lanes)
        else:
            store(out, pitch, rows, columns, sums, adds, bias, lanes)

    def strip(
        words: int, out: int, rows: int, columns: int, left: int, right: int, depth: int, adds: int, bias: int
    ) -> None:
        """Up to `ROWS` rows of a block. The last panel takes the narrowest tile that covers it."""
        plan, first = pointer(words, np.int64), pointer(left, scalar)
        starts = [advance(first, r if is_packed else min(r, rows - 1) * plan[DOWN]) for r in range(ROWS)]
        asked, share = 0, depth * size // ((columns + width - 1) // width)
        for column in range(0, columns, width):
            while not is_packed and asked < (column // width + 1) * share:  # a share of the next strip
                for r in unrolled_range(ROWS):
                    prefetch(address_of(advance(starts[r], ROWS * plan[DOWN])) + asked)
                asked += LINE
            count, target = min(width, columns - column), advance(pointer(out, scalar), column)
            panel = advance(pointer(right, scalar), column if in_place else column // width * plan[PANEL])
            shift = select(bias != 0, bias + column * size, 0)
            for k in unrolled_range(widths):
                if count <= width >> k and (k == widths - 1 or 2 * count > width >> k):
                    tile(plan, target, rows, count, starts, panel, depth, adds, shift, width >> k)

    return strip


@direct
def _activator(program: Program) -> Function:
    scalar, width, function = program.dtype.type, width_for(program.dtype), scalar_function(program)

    def activate(out: int, pitch: int, rows: int, columns: int) -> None:
        for row in range(rows):
            line = advance(pointer(out, scalar), row * pitch)
            for k in range(0, columns, width):
                count = min(width, columns - k)
                store_lanes(line, k, count, spread(function(load_lanes(line, k, count, width)), width))

    return activate


@jitable
def _block(
    plan: Pointer,
    out: int,
    rows: int,
    columns: int,
    a: int,
    b: int,
    bias: int,
    activate: int,
    strips: int,
    right: int,
) -> None:
    size, strip_size = plan[SIZE], plan[SWEEP] * STRIP + LINE // plan[SIZE]
    rest = select(plan[MULTIPLY_IN_PLACE] != 0, columns % plan[WIDTH], columns)
    lying, words = columns - rest, address_of(plan)
    for k in range(0, plan[DEPTH], plan[SWEEP]):
        depth, source = min(plan[SWEEP], plan[DEPTH] - k), b + k * plan[TERM_BYTES]
        shift = select(k + depth == plan[DEPTH], bias, 0)
        if rest:
            call(plan[PACK_RIGHT], right, plan[PANEL], source + lying * size, plan[PITCH], rest, depth)
        for row in range(0, rows, ROWS):
            left = a + (row * plan[DOWN] + k * plan[ACROSS]) * size
            if plan[PACK_LEFT]:
                if row % CHUNK == 0:
                    call(
                        plan[PACK_LEFT], strips, strip_size, left, plan[ACROSS], min(CHUNK, rows - row), depth
                    )
                left = strips + row % CHUNK // ROWS * strip_size * size
            target, height = out + row * plan[COLUMNS] * size, min(ROWS, rows - row)
            if lying:
                call(plan[MULTIPLY_IN_PLACE], words, target, height, lying, left, source, depth, k, shift)
            if rest:
                end, end_shift = target + lying * size, select(shift != 0, shift + lying * size, 0)
                call(plan[MULTIPLY], words, end, height, rest, left, right, depth, k, end_shift)
            if activate and k + depth == plan[DEPTH]:
                call(activate, target, plan[COLUMNS], height, columns)


def _run(
    task: int,
    plan: ConstPointer,
    a: int,
    b: int,
    out: int,
    bias: int,
    activate: int,
    left: Pointer,
    right: Pointer,
) -> None:
    rows, columns, height, breadth = plan[TOTAL_ROWS], plan[COLUMNS], plan[HEIGHT], plan[BREADTH]
    tall, wide, size = (rows + height - 1) // height, (columns + breadth - 1) // breadth, plan[SIZE]
    for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
        matrix, row, column = unit // (tall * wide), unit // wide % tall * height, unit % wide * breadth
        target = out + ((matrix * rows + row) * columns + column) * size
        own_a, own_b = a + row * plan[DOWN] * size, b + column * plan[COLUMN_BYTES]
        for k in range(plan[RANK]):
            axis = advance(plan, STACK + 3 * k)
            own_a, own_b = own_a + matrix % axis[0] * axis[1], own_b + matrix % axis[0] * axis[2]
            matrix //= axis[0]
        _block(
            plan, target, min(height, rows - row), min(breadth, columns - column), own_a, own_b,
            select(bias != 0, bias + column * size, 0), activate, address_of(left), address_of(right),
        )  # fmt: skip


_KERNEL = Kernel(_run, compiler=native.DIRECT)
