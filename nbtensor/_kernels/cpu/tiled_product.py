"""Float matrix products in register tiles, with cache blocking.

A task packs a block of the right operand into L2, and multiplies it by strips of six rows of the left. Unlike
BLAS, it reads those rows in place if it can, and never zeroes the result. Each sum adds its terms in the same
order however the work is split, so results are bitwise identical at any thread count.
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
from nbtensor._kernels.layout import Axis, Layouts, axes_of, coalesce, even_part_size, round_up
from nbtensor._kernels.scalar.program import Program, scalar_function
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch, select
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes
from nbtensor._runtime.native import direct

STRIP = 8  # the width of a packed strip of the left operand, of which `ROWS` elements are used
CHUNK = 16 * ROWS  # rows of the left operand that are packed together, so that whole cache lines are used
PACKING_COST = 14  # multiply-adds that take as long as packing one element

# A product with at most `FEW_ROWS` rows is memory-bound, and reads the right operand in place. Each row of
# that operand is then another stream for the hardware prefetcher. So blocks are only `SHORT_DEPTH_BLOCK`
# deep, and are prefetched `PREFETCH_DISTANCE` bytes ahead.
FEW_ROWS, SHORT_DEPTH_BLOCK, PREFETCH_DISTANCE = 3 * ROWS, 24, 256

# The int64 fields of a plan. A unit of work is a block of `HEIGHT` by `BREADTH` results, which advances along
# the inner dimension by `DEPTH_BLOCK`. Strides are in elements unless they are named as bytes. From `STACK`
# on, each batch axis has its size and a stride in bytes for each operand.
(
    TASKS, UNITS, SIZE, TOTAL_ROWS, DEPTH, COLUMNS, HEIGHT, BREADTH, DEPTH_BLOCK, PANEL, DOWN, ACROSS,
    PITCH, TERM_BYTES, COLUMN_BYTES, PACK_LEFT, PACK_RIGHT, MULTIPLY, MULTIPLY_IN_PLACE, WIDTH, RANK, STACK,
) = range(22)  # fmt: skip


def plan_product(layouts: Layouts, dtype: DType, right: DType, threads: int) -> Callable[..., Array]:
    """Return the function `activation(a @ b + bias)`, for stacks with a unit stride along rows or columns.

    `b` has the dtype `right`, which may be of half precision. The vector `bias` and `activation` may be None.
    """
    ((*_, rows, depth), left_strides), ((*_, columns), right_strides) = layouts
    stacks = tuple((own[:-2], strides[:-2]) for own, strides in layouts)
    stack = shapes.broadcast("matmul", *(own for own, _ in stacks))
    shape = *stack, rows, columns
    size = dtype.itemsize
    width = width_for(dtype)
    axes = coalesce([*axes_of(stack, stacks), Axis(rows, (left_strides[-2], 0))])
    # Batch axes along which the right operand is shared have now merged into the rows, where they could.
    rows, (down, _), _ = axes.pop() if axes and not axes[-1].strides[1] else Axis(1, (0, 0))
    across, (term_bytes, column_bytes) = left_strides[-1], right_strides[-2:]
    is_by_rows = columns == 1 or column_bytes == right.itemsize
    count = math.prod(x.size for x in axes)

    (max_depth, block_bytes), is_short = tuning.product_blocks, is_by_rows and rows <= FEW_ROWS
    if tuning.register_bytes() == 64:  # processors with AVX-512 have an L2 twice as large
        block_bytes *= 2
    if is_short and columns > 4 * width:
        max_depth = min(max_depth, SHORT_DEPTH_BLOCK)
    depth_block = round_up(even_part_size(depth, max_depth), panels.SQUARE)
    panel = depth_block * width + LINE // size  # a line of padding keeps the panels in different cache sets
    packs_left = across != size and depth > 1
    assert down == size or not packs_left
    work = count * (rows + ROWS) * depth * (columns + width)
    wanted = max(1, min(threads, work // tuning.tiled_task_work))
    height, breadth = _blocks(
        count, rows, columns, width, block_bytes // (depth_block * width * size), packs_left, wanted
    )
    units = count * -(-rows // height) * -(-columns // breadth)
    tasks = min(units, wanted * tuning.TASKS_PER_THREAD) if wanted > 1 else 1

    # All three are compiled now, so that no later layout has to wait for one.
    copy_right = panels.copier(right, dtype, width, width)
    transpose_right = panels.transposer(right, dtype, width)
    pack_left = panels.copier(dtype, dtype, ROWS, STRIP)
    words = [
        *(tasks, units, size, rows, depth, columns, height, breadth, depth_block, panel),
        *(down // size, across // size),
        *((term_bytes if is_by_rows else column_bytes) // right.itemsize, term_bytes, column_bytes),
        *(pack_left if packs_left else 0, copy_right if is_by_rows else transpose_right),
        _strip(dtype, packs_left, False),
        _strip(dtype, packs_left, True) if is_short and right == dtype else 0,
        *(width, len(axes)),
        *(word for axis in reversed(axes) for word in (axis.size, *axis.strides)),
    ]
    strips = (depth_block * STRIP + LINE // size) * CHUNK // ROWS if packs_left else 0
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
    count: int, rows: int, columns: int, width: int, max_panels: int, packs_left: bool, threads: int
) -> tuple[int, int]:
    """Return the block height and breadth with which the last thread should finish soonest.

    Each block packs its own operands, so large blocks cost least. Small ones let a fast thread take over from
    a slow one. The model assumes that a thread lags by a tenth of a block.
    """

    def time(block: tuple[int, int]) -> float:
        height, breadth = block
        rounds = -(-count * -(-rows // height) * -(-columns // breadth) // threads) + (threads > 1) / 10
        return rounds * (height * breadth + PACKING_COST * (breadth + height / (1 if packs_left else 4)))

    fewest, cuts = -(-columns // (max(1, max_panels) * width)), range(4 * threads)
    heights = {round_up(-(-rows // (1 + k)), ROWS) for k in cuts}
    breadths = {round_up(-(-columns // (fewest + k)), width) for k in cuts}
    return min(((height, breadth) for height in heights for breadth in breadths), key=time)


@direct
def _strip(dtype: DType, is_packed: bool, in_place: bool) -> Function:
    """Return the function that multiplies one strip of the left operand by a block of the right.

    The strip `is_packed` or read in place. With `in_place`, the right operand is whole panels that are not
    packed.
    """
    scalar = dtype.type
    size = dtype.itemsize
    width = width_for(dtype)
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
                        prefetch(address_of(advance(panel, k * right_pitch)) + line + PREFETCH_DISTANCE)
        zeros = [splat(scalar(0), lanes) for _ in range(ROWS)]
        sums = multiply_tile(zeros, starts, STRIP if is_packed else 1, panel, right_pitch, depth, lanes)
        if lanes == width and columns == width:  # a masked store is slower, even with every lane set
            store(out, pitch, rows, width, sums, adds, bias, lanes)
        else:
            store(out, pitch, rows, columns, sums, adds, bias, lanes)

    def strip(
        words: int, out: int, rows: int, columns: int, left: int, right: int, depth: int, adds: int, bias: int
    ) -> None:
        """Compute up to `ROWS` rows of a block. The last panel uses the narrowest tile that covers it."""
        plan, first = pointer(words, np.int64), pointer(left, scalar)
        starts = [advance(first, r if is_packed else min(r, rows - 1) * plan[DOWN]) for r in range(ROWS)]
        prefetched, portion = 0, depth * size // ((columns + width - 1) // width)
        for column in range(0, columns, width):
            # Prefetch this panel's portion of the next strip.
            while not is_packed and prefetched < (column // width + 1) * portion:
                for r in unrolled_range(ROWS):
                    prefetch(address_of(advance(starts[r], ROWS * plan[DOWN])) + prefetched)
                prefetched += LINE
            count, target = min(width, columns - column), advance(pointer(out, scalar), column)
            panel = advance(pointer(right, scalar), column if in_place else column // width * plan[PANEL])
            bias_at = select(bias != 0, bias + column * size, 0)
            for k in unrolled_range(widths):
                if count <= width >> k and (k == widths - 1 or 2 * count > width >> k):
                    tile(plan, target, rows, count, starts, panel, depth, adds, bias_at, width >> k)

    return strip


@direct
def _activator(program: Program) -> Function:
    """Return the function that applies `program` in place to a finished strip, while that is in cache."""
    scalar = program.dtype.type
    width = width_for(program.dtype)
    function = scalar_function(program)

    def activate(out: int, pitch: int, rows: int, columns: int) -> None:
        for row in range(rows):
            line = advance(pointer(out, scalar), row * pitch)
            for k in range(0, columns, width):
                count = min(width, columns - k)
                store_lanes(line, k, count, splat(function(load_lanes(line, k, count, width)), width))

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
    """Compute one block of the result. For each depth block, pack the right operand and run the strips."""
    size, strip_size = plan[SIZE], plan[DEPTH_BLOCK] * STRIP + LINE // plan[SIZE]
    rest = select(plan[MULTIPLY_IN_PLACE] != 0, columns % plan[WIDTH], columns)
    unpacked, words = columns - rest, address_of(plan)
    for k in range(0, plan[DEPTH], plan[DEPTH_BLOCK]):
        depth, source = min(plan[DEPTH_BLOCK], plan[DEPTH] - k), b + k * plan[TERM_BYTES]
        bias_at = select(k + depth == plan[DEPTH], bias, 0)
        if rest:
            call(plan[PACK_RIGHT], right, plan[PANEL], source + unpacked * size, plan[PITCH], rest, depth)
        for row in range(0, rows, ROWS):
            left = a + (row * plan[DOWN] + k * plan[ACROSS]) * size
            if plan[PACK_LEFT]:
                if row % CHUNK == 0:
                    call(
                        plan[PACK_LEFT], strips, strip_size, left, plan[ACROSS], min(CHUNK, rows - row), depth
                    )
                left = strips + row % CHUNK // ROWS * strip_size * size
            target, height = out + row * plan[COLUMNS] * size, min(ROWS, rows - row)
            if unpacked:
                call(
                    plan[MULTIPLY_IN_PLACE], words, target, height, unpacked, left, source, depth, k, bias_at
                )
            if rest:
                end, end_bias = target + unpacked * size, select(bias_at != 0, bias_at + unpacked * size, 0)
                call(plan[MULTIPLY], words, end, height, rest, left, right, depth, k, end_bias)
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
    """Find the operands of each of a task's blocks, and compute it."""
    rows, columns, height, breadth = plan[TOTAL_ROWS], plan[COLUMNS], plan[HEIGHT], plan[BREADTH]
    tall, wide, size = (rows + height - 1) // height, (columns + breadth - 1) // breadth, plan[SIZE]
    for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
        matrix, row, column = unit // (tall * wide), unit // wide % tall * height, unit % wide * breadth
        target = out + ((matrix * rows + row) * columns + column) * size
        block_a, block_b = a + row * plan[DOWN] * size, b + column * plan[COLUMN_BYTES]
        for k in range(plan[RANK]):
            axis = advance(plan, STACK + 3 * k)
            block_a, block_b = block_a + matrix % axis[0] * axis[1], block_b + matrix % axis[0] * axis[2]
            matrix //= axis[0]
        _block(
            plan, target, min(height, rows - row), min(breadth, columns - column), block_a, block_b,
            select(bias != 0, bias + column * size, 0), activate, address_of(left), address_of(right),
        )  # fmt: skip


_KERNEL = Kernel(_run, compiler=native.DIRECT)
