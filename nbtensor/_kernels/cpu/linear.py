"""Products of float32 or int8 vectors with quantized rows, computed directly from the codes.

A few vectors use `coded_dots`, and many use `coded_tiles`. Where each side has one scale for a whole row,
`byte_tiles` is faster still, since its sums stay integers.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import byte_tiles, coded_dots, coded_tiles, scores, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, LANES, SIDE, SUMS, lay_out_scratch
from nbtensor._kernels.cpu.coded import ROWS, descriptor_of
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer, prefetch
from nbtensor._runtime.jit import ConstPointer, Pointer
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import load_lanes, store_lanes, transposed_lanes

FEW_FLOATS, FEW_BYTES = 8, 5  # up to this many vectors, dot products are faster than tiles
# By register size, the number of vectors from which a `byte_tiles` panel is full enough to be faster.
MANY_BYTES = {64: 12, 32: 48, 16: 48}
BATCH_BYTES = 1 << 19  # bytes of panels for each chunk of rows, which should stay in L2


def with_floats(x: Array, rows: CodedRows) -> Array | None:
    """Return `x @ rows.T` for a contiguous float32 matrix, or None if decoding the rows first is faster."""
    if len(x) > FEW_FLOATS and coded_tiles.suits(rows):
        return coded_tiles.multiply(x, rows)
    if len(x) <= 2 * FEW_FLOATS and coded_dots.suits(rows):
        return coded_dots.multiply(x, rows)
    return scores.products(x, rows)


def with_bytes(x: Array, steps: Array, rows: CodedRows) -> Array | None:
    """Return `x * steps @ rows.T`, for int8 with no -128.

    `steps` has a scale for each vector, or for each 32 of its values. Return None if the rows' levels are not
    integers, or if a product of floats is faster.
    """
    if rows.scheme.integer_flip is None or not coded_dots.suits(rows):
        return None
    if len(x) <= FEW_BYTES:
        return coded_dots.multiply(x, rows, steps)
    if rows.offset is not None:
        return None
    if coded_tiles.suits(rows) and (steps.shape[1] > 1 or len(x) < MANY_BYTES[tuning.register_bytes()]):
        return coded_tiles.multiply(x, rows, steps)
    return _by_byte_tiles(x, steps, rows) if steps.shape[1] == 1 and byte_tiles.suits(rows) else None


def _by_byte_tiles(x: Array, steps: Array, rows: CodedRows) -> Array:
    count, panels = len(rows.codes), byte_tiles.panels_of(x)
    out = buffer_pool.empty((len(x), count), float32)
    batch_panels = max(4, BATCH_BYTES // panels.strides[0])
    units = -(-count // CHUNK) * -(-len(panels) // batch_panels)
    tasks = tuning.task_count(out.size * rows.length // 16, units)
    arrays = descriptor_of(rows), panels, steps, out, byte_tiles.scratch_for(rows)
    functions = byte_tiles.loader(rows.scheme), byte_tiles.multiplier()
    _BYTE_PRODUCTS.run(tasks, *arrays, *functions, len(x), panels.strides[0], batch_panels, units, tasks)
    return out


def _byte_products(
    task: int, rows: ConstPointer, panels: Pointer, steps: Pointer, out: Pointer, scratch: Pointer,
    load: int, multiply: int, vectors: int, panel_bytes: int, batch_panels: int, units: int, tasks: int,
) -> None:  # fmt: skip
    """Multiply each chunk of rows by a batch of panels, and transpose the scaled sums into `out`."""
    lay_out_scratch(rows, scratch)
    total, chunks, sums = rows[ROWS], (rows[ROWS] + CHUNK - 1) // CHUNK, pointer(scratch[SUMS], np.float32)
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        first, batch = unit % chunks * CHUNK, unit // chunks * batch_panels * LANES
        count = min(CHUNK, total - first)
        call(load, address_of(rows), address_of(scratch), first, count, 0)
        for start in range(batch, min(batch + batch_panels * LANES, vectors), LANES):
            valid, target = min(LANES, vectors - start), advance(out, start * total + first)
            for m in range(valid):
                for line in unrolled_range(0, 4 * CHUNK + LINE, LINE):
                    prefetch(address_of(advance(target, m * total)) + line)
            panel = address_of(panels) + start // LANES * panel_bytes
            call(multiply, address_of(rows), address_of(scratch), count, panel)
            for m in range(0, valid, SIDE):
                factors = load_lanes(steps, start + m, min(SIDE, valid - m), SIDE)
                for r in range(0, count, SIDE):
                    lines = [load_lanes(sums, (r + k) * LANES + m, SIDE, SIDE) * factors for k in range(SIDE)]
                    lines = transposed_lanes(lines)
                    for k in unrolled_range(SIDE):
                        if m + k < valid:
                            store_lanes(target, (m + k) * total + r, min(SIDE, count - r), lines[k])


_BYTE_PRODUCTS = Kernel(_byte_products, compiler=native.DIRECT)
