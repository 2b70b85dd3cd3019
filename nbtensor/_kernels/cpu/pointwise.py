"""Convolution with windows of one pixel: a matrix product in which one axis runs through all the images.

So small images still fill the register tiles. Images are contiguous (batch, channels, pixels), and weights
are (groups, outputs, inputs). Sums are in an order that sizes alone decide.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, panels, statistics, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.cpu.register_tile import ROWS, multiply_tile, width_for
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import load_lanes, spread, store_lanes
from nbtensor._runtime.thread_count import get_num_threads

STRIP, CHUNK = 8, 16 * ROWS  # transposed weights are packed so many rows at a time, in strips of this width
TALLEST, WIDEST = 64, 2048  # strips in a block whose sums wait in the cache, and bytes in a row of any block
SEGMENTS, PARTIAL_BYTES = 16, 1 << 20  # at most, of the weights' gradient in parts

# The words of a plan. The result is cut into `TALL` by `WIDE` blocks, which take `SWEEP` terms at a time. The
# rest are what `_tile` reads: its left operand has these strides, in elements, and a row of its sums `PITCH`.
(
    TASKS, UNITS, GROUPS, OUTPUTS, INPUTS, IMAGES, PIXELS, TALL, WIDE, SWEEP, SEGMENT_COUNT, PACK, MULTIPLY,
    PANEL, DOWN, ACROSS, IMAGE, AHEAD, PITCH,
) = range(19)  # fmt: skip


def correlate(x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    is_turned = not weight.flags.c_contiguous and weight.mT.flags.c_contiguous
    weight = weight if is_turned else elementwise.contiguous(weight)
    tasks, plan, scratch = _forward_plan(x.shape, weight.shape, is_turned, x.dtype, get_num_threads())
    _correlation(x.dtype).run(tasks, plan, x, weight, out, *scratch, 0 if bias is None else address(bias))


def weight_gradient(x: Array, g: Array, groups: int) -> Array:
    shape = groups, g.shape[1] // groups, x.shape[1] // groups
    tasks, plan, scratch, segments = _gradient_plan(x.shape, shape, x.dtype, get_num_threads())
    sums = buffer_pool.empty((segments, *shape), x.dtype)
    _gradient(x.dtype).run(tasks, plan, x, g, sums, scratch)
    return (sums if segments == 1 else statistics.total(sums, (0,), x.dtype))[0]


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return -(-count // -(-count // most))


def _cuts(count: int, sizes: Shape, most: Shape, work: int, threads: int) -> tuple[int, int, int, int]:
    """Tasks and blocks in all, and blocks down and across, for `count` results of so many strips and panels.

    Each block packs its own operands, so there are no more than the threads need to finish together.
    """
    (strips, across), threads = sizes, max(1, min(threads, work // tuning.tiled_task))
    tall, wide = (-(-size // max(1, limit)) for size, limit in zip(sizes, most, strict=True))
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
    shape: Shape, weight: Shape, is_turned: bool, dtype: DType, threads: int
) -> tuple[int, Array, list[Scratch]]:
    (images, _, pixels), (groups, outputs, inputs) = shape, weight
    (most_terms, block_bytes), width, size = tuning.product_blocks, width_for(dtype), dtype.itemsize
    sweep, strips, across = _even(inputs, most_terms), -(-outputs // ROWS), -(-images * pixels // width)
    most = strips if sweep == inputs else TALLEST, min(block_bytes // sweep, WIDEST) // (width * size)
    work = groups * outputs * inputs * across * width
    tasks, units, tall, wide = _cuts(groups, (strips, across), most, work, threads)
    depth, breadth = sweep + panels.SQUARE, -(-across // wide)
    left = (1, STRIP, 0, 0) if is_turned else (inputs, 1, 0, ROWS * inputs)
    pack, pitch = panels.copier(dtype, dtype, ROWS, STRIP) if is_turned else 0, breadth * width + LINE // size
    words = [tasks, units, groups, outputs, inputs, images, pixels, tall, wide, sweep, 1, pack, _tile(dtype)]
    waiting = ROWS * (1 if sweep == inputs else -(-strips // tall))
    sizes = breadth * depth * width, waiting * pitch, depth * STRIP * CHUNK // ROWS * is_turned
    return tasks, np.array([*words, depth * width, *left, pitch], int64), [Scratch(dtype, n) for n in sizes]


@tuning.planner
def _gradient_plan(
    shape: Shape, weight: Shape, dtype: DType, threads: int
) -> tuple[int, Array, Scratch, int]:
    """A sweep is part of one image, or else a few whole ones."""
    (images, _, pixels), (groups, outputs, inputs) = shape, weight
    (most_terms, block_bytes), width, size = tuning.product_blocks, width_for(dtype), dtype.itemsize
    sweep = _even(pixels, most_terms) if pixels > most_terms else _even(images, most_terms // pixels) * pixels
    sweeps = images * -(-pixels // sweep) if pixels > sweep else -(-images * pixels // sweep)
    segments = max(
        1, min(sweeps // 4, SEGMENTS // groups, PARTIAL_BYTES // (groups * outputs * inputs * size))
    )
    strips, across = -(-outputs // ROWS), -(-inputs // width)
    most, work = (
        (strips, block_bytes // (sweep * width * size)),
        groups * outputs * across * width * images * pixels,
    )
    tasks, units, tall, wide = _cuts(segments * groups, (strips, across), most, work, threads)
    panel, pack = (sweep + panels.SQUARE) * width, panels.transposer(dtype, dtype, width)
    words = [tasks, units, groups, outputs, inputs, images, pixels, tall, wide, sweep, segments, pack]
    words += _tile(dtype), panel, pixels, 1, groups * outputs * pixels, ROWS * pixels, inputs
    return tasks, np.array(words, int64), Scratch(dtype, -(-across // wide) * panel), segments


@native.direct
def _tile(dtype: DType) -> Function:
    """The function that stores up to `ROWS` rows of a panel's sums, over `depth` terms of each of `images`.

    It adds the `earlier` sums, and a `bias` for each row, unless those addresses are 0.
    """
    item, size, width = dtype.type, dtype.itemsize, width_for(dtype)
    widths, step = (width * size // tuning.register_bytes()).bit_length(), 2 * LINE // size

    @jitable
    def summed(
        plan: Pointer, rows: int, left: Pointer, panel: Pointer, depth: int, images: int, lanes: int
    ) -> Scalar:
        across, ahead, sums = plan[ACROSS], plan[AHEAD], [spread(item(0), lanes) for _ in range(ROWS)]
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
                sums = summed(plan, rows, pointer(left, item), pointer(right, item), depth, images, lanes)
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
    """The start and the size of one of some even parts, which start at multiples."""
    count = (total + multiple - 1) // multiple
    start = count * number // parts * multiple
    return start, min(total, count * (number + 1) // parts * multiple) - start


@functools.cache
def _correlation(dtype: DType) -> Kernel:
    size, width, read, square = dtype.itemsize, width_for(dtype), panels.reader(dtype, dtype), panels.SQUARE

    @jitable
    def pack(plan: Pointer, right: Pointer, x: Pointer, left: int, columns: int, depth: int) -> None:
        """A run ends with its image or its panel, and zeros fill the rest of that until the next does."""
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
        """Ask memory for the place of a tile that spans images, or if it `copies`, put its sums there."""
        pixels, column = plan[PIXELS], 0
        while column < columns:
            count = min(pixels - pixel, columns - column)
            for r in range(rows):
                if copies:
                    found = load_lanes(sums, r * plan[PITCH] + column, count, width)
                    store_lanes(out, r * pixels + pixel, count, found)
                else:
                    for line in range(0, count * size, LINE):
                        prefetch(address_of(advance(out, r * pixels + pixel)) + line)
            column, pixel, out = column + count, 0, advance(out, plan[GROUPS] * plan[OUTPUTS] * pixels)

    @jitable
    def strip(
        plan: Pointer, out: Pointer, sums: Pointer, rows: int, columns: int, pixel: int,
        left: Pointer, right: Pointer, depth: int, adds: bool, ends: bool, bias: int,
    ) -> None:  # fmt: skip
        """The last sweep stores each tile in its place, unless that spans images."""
        pixels = plan[PIXELS]
        for column in range(0, columns, width):
            count, own = min(width, columns - column), advance(sums, column)
            to, pitch, spans = own, plan[PITCH], ends and pixel + count > pixels
            if spans:
                finish(plan, out, own, rows, count, pixel, False)
            elif ends:
                to, pitch = advance(out, pixel), pixels
            call(
                plan[MULTIPLY], address_of(plan), address_of(to), pitch, rows, count, address_of(left),
                address_of(advance(right, column // width * plan[PANEL])), depth, 1,
                address_of(own) * adds, bias * ends,
            )  # fmt: skip
            if spans:
                finish(plan, out, own, rows, count, pixel, True)
            pixel += width
            while pixel >= pixels:
                pixel, out = pixel - pixels, advance(out, plan[GROUPS] * plan[OUTPUTS] * pixels)

    def run(
        task: int, plan: ConstPointer, x: Pointer, weight: Pointer, out: Pointer,
        right: Pointer, sums: Pointer, strips: Pointer, bias: int,
    ) -> None:  # fmt: skip
        outputs, inputs, pixels, sweep = plan[OUTPUTS], plan[INPUTS], plan[PIXELS], plan[SWEEP]
        tall, wide, strip_size = plan[TALL], plan[WIDE], (sweep + square) * STRIP
        for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
            group, (top, rows) = unit // (tall * wide), _part(unit % tall, tall, outputs, ROWS)
            left, columns = _part(unit // tall % wide, wide, plan[IMAGES] * pixels, width)
            filters, channel = advance(weight, group * outputs * inputs), group * outputs + top
            pixel, target = (
                left % pixels,
                advance(out, (left // pixels * plan[GROUPS] * outputs + channel) * pixels),
            )
            for k in range(0, inputs, sweep):
                depth = min(sweep, inputs - k)
                pack(plan, right, advance(x, (group * inputs + k) * pixels), left, columns, depth)
                for row in range(0, rows, ROWS):
                    own, height = advance(filters, (top + row) * inputs + k), min(ROWS, rows - row)
                    if plan[PACK]:
                        if row % CHUNK == 0:
                            source = address_of(advance(filters, k * outputs + top + row))
                            count = min(CHUNK, rows - row)
                            call(plan[PACK], address_of(strips), strip_size, source, outputs, count, depth)
                        own = advance(strips, row % CHUNK // ROWS * strip_size)
                    totals = advance(sums, row * plan[PITCH] * (sweep < inputs))
                    strip(
                        plan, advance(target, row * pixels), totals,
                        height, columns, pixel, own, right, depth, k > 0, k + depth == inputs,
                        (bias + (channel + row) * size) * (bias != 0),
                    )  # fmt: skip

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _gradient(dtype: DType) -> Kernel:
    width = width_for(dtype)

    def run(task: int, plan: ConstPointer, x: Pointer, g: Pointer, sums: Pointer, right: Pointer) -> None:
        groups, outputs, inputs, pixels = plan[GROUPS], plan[OUTPUTS], plan[INPUTS], plan[PIXELS]
        tall, wide, sweep = plan[TALL], plan[WIDE], plan[SWEEP]
        cuts, together = (pixels + sweep - 1) // sweep, max(1, sweep // pixels)
        sweeps = (plan[IMAGES] + together - 1) // together * cuts
        for unit in range(plan[UNITS] * task // plan[TASKS], plan[UNITS] * (task + 1) // plan[TASKS]):
            matrix, (top, rows) = unit // (tall * wide), _part(unit % tall, tall, outputs, ROWS)
            group, (left, columns) = matrix % groups, _part(unit // tall % wide, wide, inputs, width)
            first, count = _part(matrix // groups, plan[SEGMENT_COUNT], sweeps, 1)
            for number in range(first, first + count):
                image, pixel = number // cuts * together, number % cuts * sweep
                images, depth = min(together, plan[IMAGES] - image), min(sweep, pixels - pixel)
                for k in range(images):
                    source = advance(x, (((image + k) * groups + group) * inputs + left) * pixels + pixel)
                    to = advance(right, k * depth * width)
                    call(plan[PACK], address_of(to), plan[PANEL], address_of(source), pixels, columns, depth)
                for row in range(top, top + rows, ROWS):
                    pulls = advance(g, ((image * groups + group) * outputs + row) * pixels + pixel)
                    for column in range(0, columns, width):
                        out = address_of(advance(sums, (matrix * outputs + row) * inputs + left + column))
                        call(
                            plan[MULTIPLY], address_of(plan), out, inputs, min(ROWS, outputs - row),
                            min(width, columns - column), address_of(pulls),
                            address_of(advance(right, column // width * plan[PANEL])), depth, images,
                            out * (number > first), 0,
                        )  # fmt: skip

    return Kernel(run, (dtype,), native.DIRECT)
