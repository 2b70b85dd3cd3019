"""1 x 1 convolution, as a matrix product whose pixel axis runs through all the images of the batch.

Small images therefore still fill the register tiles. Images are contiguous (batch, channels, pixels), and
weights are (groups, outputs, inputs). The order of summation depends on sizes alone.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, panels, statistics, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.register_tile import ROWS, multiply_tile, width_for
from nbtensor._kernels.layout import even_part_size
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, splat, store_lanes
from nbtensor._runtime.thread_count import get_num_threads

# Transposed weights are packed in strips of width `STRIP`, `CHUNK` rows at a time.
STRIP, CHUNK = 8, 16 * ROWS
# The most strips in a block whose partial sums must stay in cache, and the most bytes in a block's row.
TALLEST, WIDEST = 64, 2048
SEGMENTS, PARTIAL_BYTES = 16, 1 << 20  # limits on the number and the total size of partial weight gradients

# The int64 fields of a plan. The result is a grid of `TALL` by `WIDE` blocks, which advance along the inner
# dimension by `DEPTH_BLOCK`. `_tile` reads the fields from `DOWN` on: the strides of its left operand, in
# elements, and the row `PITCH` of its partial sums. `AHEAD` is the distance at which it prefetches.
(
    TASKS, UNITS, GROUPS, OUTPUTS, INPUTS, IMAGES, PIXELS, TALL, WIDE, DEPTH_BLOCK, SEGMENT_COUNT, PACK,
    MULTIPLY, PANEL, DOWN, ACROSS, IMAGE, AHEAD, PITCH,
) = range(19)  # fmt: skip


def correlate(x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    is_transposed = not weight.flags.c_contiguous and weight.mT.flags.c_contiguous
    weight = weight if is_transposed else elementwise.contiguous(weight)
    tasks, plan, scratch = _forward_plan(x.shape, weight.shape, is_transposed, x.dtype, get_num_threads())
    _correlation(x.dtype).run(tasks, plan, x, weight, out, *scratch, 0 if bias is None else address(bias))


def weight_gradient(x: Array, g: Array, groups: int) -> Array:
    shape = groups, g.shape[1] // groups, x.shape[1] // groups
    tasks, plan, scratch, segments = _gradient_plan(x.shape, shape, x.dtype, get_num_threads())
    sums = buffer_pool.empty((segments, *shape), x.dtype)
    _gradient(x.dtype).run(tasks, plan, x, g, sums, scratch)
    return (sums if segments == 1 else statistics.total(sums, (0,), x.dtype))[0]


def _split_blocks(
    count: int, sizes: Shape, limits: Shape, work: int, threads: int
) -> tuple[int, int, int, int]:
    """Split `count` results of `sizes` strips and panels. Return the tasks, the blocks, and the grid's shape.

    Each block packs its own operands, so there are no more blocks than the threads need to finish together.
    """
    (strips, across), threads = sizes, max(1, min(threads, work // tuning.tiled_task_work))
    tall, wide = (-(-size // max(1, limit)) for size, limit in zip(sizes, limits, strict=True))
    while (units := count * tall * wide) < 8 * threads and units % threads and tall * wide < strips * across:
        if wide < across and (tall == strips or 16 * across // wide > strips // tall) and across > 4 * wide:
            wide += 1
        elif tall < strips:
            tall += 1
        else:
            wide += 1
    return min(units, threads * tuning.TASKS_PER_THREAD) if threads > 1 else 1, units, tall, wide


@tuning.planner
def _forward_plan(
    shape: Shape, weight: Shape, is_transposed: bool, dtype: DType, threads: int
) -> tuple[int, Array, list[Scratch]]:
    (images, _, pixels), (groups, outputs, inputs) = shape, weight
    max_depth, block_bytes = tuning.product_blocks
    width = width_for(dtype)
    size = dtype.itemsize
    depth_block = even_part_size(inputs, max_depth)
    strips = -(-outputs // ROWS)
    across = -(-images * pixels // width)
    limits = (
        strips if depth_block == inputs else TALLEST,
        min(block_bytes // depth_block, WIDEST) // (width * size),
    )
    work = groups * outputs * inputs * across * width
    tasks, units, tall, wide = _split_blocks(groups, (strips, across), limits, work, threads)
    depth, breadth = depth_block + panels.SQUARE, -(-across // wide)
    left = (1, STRIP, 0, 0) if is_transposed else (inputs, 1, 0, ROWS * inputs)
    pack = panels.copier(dtype, dtype, ROWS, STRIP) if is_transposed else 0
    pitch = breadth * width + LINE // size
    words = [tasks, units, groups, outputs, inputs, images, pixels, tall, wide, depth_block, 1, pack]
    words += _tile(dtype), depth * width, *left, pitch
    pending_rows = ROWS * (1 if depth_block == inputs else -(-strips // tall))
    sizes = breadth * depth * width, pending_rows * pitch, depth * STRIP * CHUNK // ROWS * is_transposed
    return tasks, np.array(words, int64), [Scratch(dtype, n) for n in sizes]


@tuning.planner
def _gradient_plan(
    shape: Shape, weight: Shape, dtype: DType, threads: int
) -> tuple[int, Array, Scratch, int]:
    """Plan the weight gradient. A block of the inner dimension is part of an image, or a few whole ones."""
    (images, _, pixels), (groups, outputs, inputs) = shape, weight
    max_depth, block_bytes = tuning.product_blocks
    width = width_for(dtype)
    size = dtype.itemsize
    if pixels > max_depth:
        depth_block = even_part_size(pixels, max_depth)
    else:
        depth_block = even_part_size(images, max_depth // pixels) * pixels
    depth_blocks = (
        images * -(-pixels // depth_block) if pixels > depth_block else -(-images * pixels // depth_block)
    )
    segments = max(
        1, min(depth_blocks // 4, SEGMENTS // groups, PARTIAL_BYTES // (groups * outputs * inputs * size))
    )
    strips, across = -(-outputs // ROWS), -(-inputs // width)
    limits = strips, block_bytes // (depth_block * width * size)
    work = groups * outputs * across * width * images * pixels
    tasks, units, tall, wide = _split_blocks(segments * groups, (strips, across), limits, work, threads)
    panel = (depth_block + panels.SQUARE) * width
    pack = panels.transposer(dtype, dtype, width)
    words = [tasks, units, groups, outputs, inputs, images, pixels, tall, wide, depth_block, segments, pack]
    words += _tile(dtype), panel, pixels, 1, groups * outputs * pixels, ROWS * pixels, inputs
    return tasks, np.array(words, int64), Scratch(dtype, -(-across // wide) * panel), segments


@native.direct
def _tile(dtype: DType) -> Function:
    """Return the function that computes up to `ROWS` rows of a panel, over `depth` terms of each of `images`.

    It adds the `earlier` sums, and a `bias` for each row, unless those addresses are 0.
    """
    item = dtype.type
    size = dtype.itemsize
    width = width_for(dtype)
    widths = (width * size // tuning.register_bytes()).bit_length()
    step = 2 * LINE // size

    @jitable
    def tile_sums(
        plan: Pointer, rows: int, left: Pointer, panel: Pointer, depth: int, images: int, lanes: int
    ) -> Scalar:
        across, ahead, sums = plan[ACROSS], plan[AHEAD], [splat(item(0), lanes) for _ in range(ROWS)]
        for image in range(images):
            first = advance(left, image * plan[IMAGE])
            starts = [advance(first, min(r, rows - 1) * plan[DOWN]) for r in range(ROWS)]
            for k in range(0, depth, step):
                for r in unrolled_range(ROWS):
                    for line in unrolled_range(0, step * size, LINE):
                        prefetch(address_of(advance(starts[r], ahead)) + line)
                count = min(step, depth - k)
                sums = multiply_tile(sums, starts, across, panel, width, count, lanes)
                starts = [advance(starts[r], step * across) for r in range(ROWS)]
                panel = advance(panel, count * width)
        return sums

    def tile(
        words: int, out: int, pitch: int, rows: int, columns: int, left: int, right: int,
        depth: int, images: int, earlier: int, bias: int,
    ) -> None:  # fmt: skip
        plan = pointer(words, np.int64)
        for k in unrolled_range(widths):
            lanes = width >> k
            if columns <= lanes and (k == widths - 1 or 2 * columns > lanes):
                for r in unrolled_range(ROWS):
                    for line in unrolled_range(0, lanes * size, LINE):
                        prefetch(out + r * pitch * size + line)
                sums = tile_sums(plan, rows, pointer(left, item), pointer(right, item), depth, images, lanes)
                for r in unrolled_range(ROWS):
                    if r < rows:
                        total = sums[r]
                        if earlier:
                            total += load_lanes(pointer(earlier, item), r * plan[PITCH], columns, lanes)
                        if bias:
                            total += pointer(bias, item)[r]
                        if columns == lanes:  # masks are slow outside the cache
                            store_lanes(pointer(out, item), r * pitch, lanes, total)
                        else:
                            store_lanes(pointer(out, item), r * pitch, columns, total)

    return tile


@jitable
def _part(number: int, parts: int, total: int, multiple: int) -> tuple[int, int]:
    """Return the start and the size of part `number` of `parts` even ones, which start at multiples."""
    count = (total + multiple - 1) // multiple
    start = count * number // parts * multiple
    return start, min(total, count * (number + 1) // parts * multiple) - start


@functools.cache
def _correlation(dtype: DType) -> Kernel:
    """Return the kernel that packs a block of pixels into panels, and multiplies strips of weights by it."""
    size = dtype.itemsize
    width = width_for(dtype)
    read = panels.reader(dtype, dtype)
    square = panels.SQUARE

    @jitable
    def pack(plan: Pointer, right: Pointer, x: Pointer, left: int, columns: int, depth: int) -> None:
        """Pack runs of pixels.

        A run ends with its image or its panel, and is zero-padded to the panel's end.
        """
        pixels, image_size = plan[PIXELS], plan[GROUPS] * plan[INPUTS] * plan[PIXELS]
        for k in range(0, depth, square):
            lines = [advance(x, min(k + r, depth - 1) * pixels) for r in range(square)]
            column, pixel, image = 0, left % pixels, left // pixels * image_size
            while column < columns:
                room, to = width - (column & width - 1), advance(right, column // width * plan[PANEL])
                count = min(room, min(pixels - pixel, columns - column))
                for r in unrolled_range(square):
                    for line in unrolled_range(0, width * size, LINE):
                        prefetch(address_of(advance(lines[r], image + pixel + square * pixels)) + line)
                    if count == width:
                        store_lanes(to, (k + r) * width, width, read(lines[r], image + pixel, width, width))
                    else:
                        store_lanes(
                            to, (k + r + 1) * width - room, room, read(lines[r], image + pixel, count, width)
                        )
                column, pixel = column + count, pixel + count
                if pixel == pixels:
                    pixel, image = 0, image + image_size

    @jitable
    def finish(
        plan: Pointer, out: Pointer, sums: Pointer, rows: int, columns: int, pixel: int, copies: bool
    ) -> None:
        """For a tile that spans images, prefetch its destination, or if it `copies`, store its sums there."""
        pixels, column = plan[PIXELS], 0
        while column < columns:
            count = min(pixels - pixel, columns - column)
            for r in range(rows):
                if copies:
                    row_sums = load_lanes(sums, r * plan[PITCH] + column, count, width)
                    store_lanes(out, r * pixels + pixel, count, row_sums)
                else:
                    for line in range(0, count * size, LINE):
                        prefetch(address_of(advance(out, r * pixels + pixel)) + line)
            column, pixel, out = column + count, 0, advance(out, plan[GROUPS] * plan[OUTPUTS] * pixels)

    @jitable
    def strip(
        plan: Pointer, out: Pointer, sums: Pointer, rows: int, columns: int, pixel: int,
        left: Pointer, right: Pointer, depth: int, adds: bool, ends: bool, bias: int,
    ) -> None:  # fmt: skip
        """Compute one strip. The last depth block stores each tile directly, unless the tile spans images."""
        pixels = plan[PIXELS]
        for column in range(0, columns, width):
            count, partial = min(width, columns - column), advance(sums, column)
            to, pitch, spans = partial, plan[PITCH], ends and pixel + count > pixels
            if spans:
                finish(plan, out, partial, rows, count, pixel, False)
            elif ends:
                to, pitch = advance(out, pixel), pixels
            call(
                plan[MULTIPLY], address_of(plan), address_of(to), pitch, rows, count, address_of(left),
                address_of(advance(right, column // width * plan[PANEL])), depth, 1,
                address_of(partial) * adds, bias * ends,
            )  # fmt: skip
            if spans:
                finish(plan, out, partial, rows, count, pixel, True)
            pixel += width
            while pixel >= pixels:
                pixel, out = pixel - pixels, advance(out, plan[GROUPS] * plan[OUTPUTS] * pixels)

    def run(
        task: int, plan: ConstPointer, x: Pointer, weight: Pointer, out: Pointer,
        right: Pointer, sums: Pointer, strips: Pointer, bias: int,
    ) -> None:  # fmt: skip
        outputs, inputs, pixels, depth_block = plan[OUTPUTS], plan[INPUTS], plan[PIXELS], plan[DEPTH_BLOCK]
        tall, wide, strip_size = plan[TALL], plan[WIDE], (depth_block + square) * STRIP
        for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
            group, (top, rows) = unit // (tall * wide), _part(unit % tall, tall, outputs, ROWS)
            left, columns = _part(unit // tall % wide, wide, plan[IMAGES] * pixels, width)
            filters, channel = advance(weight, group * outputs * inputs), group * outputs + top
            pixel = left % pixels
            target = advance(out, (left // pixels * plan[GROUPS] * outputs + channel) * pixels)
            for k in range(0, inputs, depth_block):
                depth = min(depth_block, inputs - k)
                pack(plan, right, advance(x, (group * inputs + k) * pixels), left, columns, depth)
                for row in range(0, rows, ROWS):
                    left_strip, height = advance(filters, (top + row) * inputs + k), min(ROWS, rows - row)
                    if plan[PACK]:
                        if row % CHUNK == 0:
                            source = address_of(advance(filters, k * outputs + top + row))
                            count = min(CHUNK, rows - row)
                            call(plan[PACK], address_of(strips), strip_size, source, outputs, count, depth)
                        left_strip = advance(strips, row % CHUNK // ROWS * strip_size)
                    totals = advance(sums, row * plan[PITCH] * (depth_block < inputs))
                    strip(
                        plan, advance(target, row * pixels), totals,
                        height, columns, pixel, left_strip, right, depth, k > 0, k + depth == inputs,
                        (bias + (channel + row) * size) * (bias != 0),
                    )  # fmt: skip

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _gradient(dtype: DType) -> Kernel:
    """Return the kernel that multiplies cotangents by transposed pixels, into each segment's `sums`."""
    width = width_for(dtype)

    def run(task: int, plan: ConstPointer, x: Pointer, g: Pointer, sums: Pointer, right: Pointer) -> None:
        groups, outputs, inputs, pixels = plan[GROUPS], plan[OUTPUTS], plan[INPUTS], plan[PIXELS]
        tall, wide, depth_block = plan[TALL], plan[WIDE], plan[DEPTH_BLOCK]
        cuts, together = (pixels + depth_block - 1) // depth_block, max(1, depth_block // pixels)
        depth_blocks = (plan[IMAGES] + together - 1) // together * cuts
        for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
            matrix, (top, rows) = unit // (tall * wide), _part(unit % tall, tall, outputs, ROWS)
            group, (left, columns) = matrix % groups, _part(unit // tall % wide, wide, inputs, width)
            first, count = _part(matrix // groups, plan[SEGMENT_COUNT], depth_blocks, 1)
            for number in range(first, first + count):
                image, pixel = number // cuts * together, number % cuts * depth_block
                images, depth = min(together, plan[IMAGES] - image), min(depth_block, pixels - pixel)
                for k in range(images):
                    source = advance(x, (((image + k) * groups + group) * inputs + left) * pixels + pixel)
                    to = advance(right, k * depth * width)
                    call(plan[PACK], address_of(to), plan[PANEL], address_of(source), pixels, columns, depth)
                for row in range(top, top + rows, ROWS):
                    cotangents = advance(g, ((image * groups + group) * outputs + row) * pixels + pixel)
                    for column in range(0, columns, width):
                        out = address_of(advance(sums, (matrix * outputs + row) * inputs + left + column))
                        call(
                            plan[MULTIPLY], address_of(plan), out, inputs, min(ROWS, outputs - row),
                            min(width, columns - column), address_of(cotangents),
                            address_of(advance(right, column // width * plan[PANEL])), depth, images,
                            out * (number > first), 0,
                        )  # fmt: skip

    return Kernel(run, (dtype,), native.DIRECT)
