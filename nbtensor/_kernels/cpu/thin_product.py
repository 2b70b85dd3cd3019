"""Matrix products in which one of the three sizes is small, as when points of a few dimensions meet.

They do little arithmetic for each byte, so BLAS's copy of the large matrix, and its clearing of the result,
cost as much as the product. Here the large one passes through memory once, in the order that it lies.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import PRODUCT_ROWS, address_of, advance, multiply_block, prefetch
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.recorders import preparation
from nbtensor._runtime.thread_count import get_num_threads

# Terms of each sum that one sweep takes. If the left operand is the large one, that much of the right must
# stay in cache. If the right is, each term is another stream for the processor to follow.
LEFT_SWEEP, RIGHT_SWEEP = 2048, 24
LEAD = 256  # bytes between asking memory for a line and using it


def suits(a: Array, b: Array) -> bool:
    """Whether this is quicker than BLAS for these float matrices."""
    _prepare(a.dtype)
    (fewest, most, long), (least, middle, _) = tuning.thin_products, sorted((*a.shape[-2:], b.shape[-1]))
    return a.ndim == b.ndim == 2 and fewest <= least and least * a.itemsize <= most and middle >= long


def multiply(a: Array, b: Array) -> Array:
    (rows, depth), columns, size, lanes = a.shape, b.shape[1], a.itemsize, LINE // a.itemsize
    wide = rows < min(depth, columns)
    if depth > min(rows, columns) and (b if wide else a).strides[1] != size == (b if wide else a).strides[0]:
        return elementwise.contiguous(multiply(b.T, a.T).T)
    if columns < lanes:
        b = elementwise.padded(b, (depth, lanes))
    elif b.strides[1] != size:
        b = elementwise.copy(b)
    out = buffer_pool.empty((rows, columns), a.dtype)
    pieces = min(-(-columns // lanes), get_num_threads()) if wide else -(-rows // PRODUCT_ROWS)
    tasks = tuning.task_count(rows * depth * columns // lanes, pieces)
    layout = a.strides[0] // size, a.strides[1] // size, b.strides[0] // size, rows, depth, columns, lanes
    _multiply.run(tasks, out, a, b, Scratch(a.dtype, PRODUCT_ROWS * lanes), *layout, wide, tasks)
    return out


@preparation
def _prepare(dtype: DType) -> None:
    """Compile at the first large product, so that no later shape causes a wait."""
    multiply(np.ones((1, 1), dtype), np.ones((1, 1), dtype))


@Kernel
def _multiply(
    task: int,
    out: Pointer,
    a: Pointer,
    b: Pointer,
    edge: Pointer,
    down: int,
    across: int,
    pitch: int,
    rows: int,
    depth: int,
    columns: int,
    lanes: int,
    wide: int,
    tasks: int,
) -> None:
    """Tasks share out the blocks of rows, or if the result is `wide`, the panels of columns."""
    blocks, panels = (rows + PRODUCT_ROWS - 1) // PRODUCT_ROWS, (columns + lanes - 1) // lanes
    outer, inner, sweep = (panels, blocks, RIGHT_SWEEP) if wide else (blocks, panels, LEFT_SWEEP)
    for part in range((depth + sweep - 1) // sweep):
        k, count = part * sweep, min(sweep, depth - part * sweep)
        share = (count + inner - 1) // inner
        for i in range(outer * task // tasks, outer * (task + 1) // tasks):
            for j in range(inner):
                row, column = (j * PRODUCT_ROWS, i * lanes) if wide else (i * PRODUCT_ROWS, j * lanes)
                height, start = min(PRODUCT_ROWS, rows - row), max(0, min(column, columns - lanes))
                left, right = advance(a, row * down + k * across), advance(b, k * pitch + start)
                target = advance(out, row * columns + start)
                if column + lanes <= columns:
                    if wide:  # each block asks for its share of a later panel
                        for r in range(j * share, min(count, j * share + share)):
                            prefetch(address_of(advance(right, r * pitch)) + LEAD)
                    else:
                        for r in range(PRODUCT_ROWS):
                            prefetch(address_of(advance(target, r * columns)) + LEAD)
                    multiply_block(target, columns, left, down, across, height, right, pitch, count, k > 0)
                    continue
                multiply_block(edge, lanes, left, down, across, height, right, pitch, count, False)
                for r in range(height):
                    line, sums = advance(target, r * columns), advance(edge, r * lanes)
                    for c in range(column - start, min(lanes, columns - start)):
                        line[c] = line[c] + sums[c] if k else sums[c]
