"""Products of float32 vectors, or int8 ones, with quantized rows, straight from their codes.

A few vectors take `coded_dots`, and many take `coded_tiles`. Where each side has one scale for a whole row,
`byte_tiles` is quicker still, since its sums stay integers.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import byte_tiles, coded_dots, coded_tiles, elementwise, scores, tuning
from nbtensor._kernels.cpu.byte_tiles import CHUNK, SUMS, begin
from nbtensor._kernels.cpu.coded import ROWS, described
from nbtensor._kernels.cpu.move import mover
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.byte_intrinsics import LANES
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import ConstPointer, Pointer
from nbtensor._runtime.kernel import Kernel

FEW_FLOATS, FEW_BYTES = 8, 5  # vectors up to which dot products are the quicker way
MANY_BYTES = 96  # vectors from which they fill enough of the lanes of `byte_tiles`
PANELS = 8  # that meet a chunk of rows once it is loaded


def with_floats(x: Array, rows: CodedRows) -> Array | None:
    """`x @ rows.T` for a contiguous float32 matrix, or None if decoding the rows for BLAS is quicker."""
    if len(x) > FEW_FLOATS and coded_tiles.suits(rows):
        return coded_tiles.multiply(x, rows)
    if len(x) <= 2 * FEW_FLOATS and coded_dots.suits(rows):
        return coded_dots.multiply(x, rows)
    return scores.scores_of(x, rows)


def with_bytes(x: Array, steps: Array, rows: CodedRows) -> Array | None:
    """`x * steps @ rows.T` for int8 from -127 on. None if the rows are not integers, or floats are quicker.

    There is a step for each vector, or for each 32 of its values.
    """
    if rows.scheme.integer_flip is None or not coded_dots.suits(rows):
        return None
    if len(x) <= FEW_BYTES:
        return coded_dots.multiply(x, rows, steps)
    if rows.offset is not None:
        return None
    if coded_tiles.suits(rows) and (steps.shape[1] > 1 or len(x) < MANY_BYTES):
        return coded_tiles.multiply(x, rows, steps)
    return _by_byte_tiles(x, steps, rows) if steps.shape[1] == 1 and byte_tiles.suits(rows) else None


def _by_byte_tiles(x: Array, steps: Array, rows: CodedRows) -> Array:
    count, scheme = len(rows.codes), rows.scheme
    out = buffer_pool.empty((len(x), count), float32)
    panels, padded = byte_tiles.panels_of(x), elementwise.padded(steps[:, 0], (len(x) + LANES,))
    units = -(-count // CHUNK) * -(-len(panels) // PANELS)
    tasks = tuning.task_count(out.size * rows.length // 16, units)
    functions = byte_tiles.loader(scheme), byte_tiles.multiplier(), mover(4)
    arrays = described(rows), panels, padded, out, byte_tiles.scratch_for(rows)
    _byte_products.run(tasks, *arrays, *functions, len(x), panels[0].nbytes, LANES, units, tasks)
    return out


@Kernel
def _byte_products(
    task: int, rows: ConstPointer, panels: Pointer, steps: Pointer, out: Pointer, own: Pointer,
    load: int, multiply: int, move: int, vectors: int, panel_bytes: int, lanes: int, units: int, tasks: int,
) -> None:  # fmt: skip
    begin(rows, own)
    total, chunks, sums = rows[ROWS], (rows[ROWS] + CHUNK - 1) // CHUNK, pointer(own[SUMS], np.float32)
    for unit in range(units * task // tasks, units * (task + 1) // tasks):
        first, batch = unit % chunks * CHUNK, unit // chunks * PANELS
        count = min(CHUNK, total - first)
        call(load, address_of(rows), address_of(own), first, count, 0)
        for panel in range(batch, min(batch + PANELS, (vectors + LANES - 1) // LANES)):
            call(
                multiply,
                address_of(rows),
                address_of(own),
                count,
                address_of(panels) + panel * panel_bytes,
                lanes,
            )
            for r in range(count):
                for m in range(lanes):
                    sums[r * LANES + m] *= steps[panel * LANES + m]
            target = address_of(advance(out, panel * LANES * total + first))
            call(
                move,
                target,
                4 * total,
                4,
                own[SUMS],
                4,
                4 * LANES,
                min(LANES, vectors - panel * LANES),
                count,
            )
