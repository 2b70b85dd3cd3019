"""A few vectors times a matrix with contiguous columns, as when a layer is applied to one token.

The matrix is read once, in memory order, and half precision is widened in registers.
"""

from __future__ import annotations

import functools

from nbtensor._base.dtypes import Array, DType
from nbtensor._kernels.cpu import panels, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.scalar.program import in_memory
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, pointer, prefetch
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, address
from nbtensor._runtime.lanes import fold_lanes, load_lanes, splat

TILE_COLUMNS = 4  # columns of the matrix that share each load of a vector
BLOCK = 1024  # terms that are summed before they join the total, which keeps rounding errors small


def multiply(a: Array, b: Array) -> Array:
    """Return `a @ b`, where the rows of `a` and the columns of `b` are contiguous."""
    (rows, depth), columns = a.shape, b.shape[1]
    out = buffer_pool.empty((rows, columns), a.dtype)
    tasks = tuning.task_count(b.size // 4, columns)
    layout = a.strides[0] // a.itemsize, b.strides[1] // b.itemsize, rows, depth, columns
    _kernel(a.dtype, b.dtype).run(tasks, out, a, address(b), *layout, tasks)
    return out


@functools.cache
def _kernel(dtype: DType, source: DType) -> Kernel:
    source_type = in_memory(source).type
    width = max(LINE // 2, tuning.register_bytes()) * 2 // dtype.itemsize
    scalar = dtype.type
    read = panels.reader(source, dtype)
    read_vector = panels.reader(dtype, dtype)

    @jitable
    def dots(x: Pointer, lines: Scalar, start: int, stop: int, prefetch_distance: int) -> Scalar:
        sums, whole = [splat(scalar(0), width) for _ in range(TILE_COLUMNS)], stop - (stop - start) % width
        for k in range(start, whole, width):
            for r in unrolled_range(TILE_COLUMNS):
                prefetch(address_of(advance(lines[r], k + prefetch_distance)))
            terms = load_lanes(x, k, width, width)
            sums = [fma(read(lines[r], k, width, width), terms, sums[r]) for r in range(TILE_COLUMNS)]
        if whole < stop:
            terms = read_vector(x, whole, stop - whole, width)
            sums = [
                fma(read(lines[r], whole, stop - whole, width), terms, sums[r]) for r in range(TILE_COLUMNS)
            ]
        return [fold_lanes(sums[r], "add") for r in range(TILE_COLUMNS)]

    def run(
        task: int, out: Pointer, a: Pointer, b: int, down: int, pitch: int, rows: int, depth: int,
        columns: int, tasks: int,
    ) -> None:  # fmt: skip
        stop = columns * (task + 1) // tasks
        for column in range(columns * task // tasks, stop, TILE_COLUMNS):
            lines = [
                advance(pointer(b, source_type), min(column + r, stop - 1) * pitch)
                for r in range(TILE_COLUMNS)
            ]
            for row in range(rows):
                totals = [scalar(0) for _ in range(TILE_COLUMNS)]
                for k in range(0, depth, BLOCK):
                    sums = dots(
                        advance(a, row * down), lines, k, min(depth, k + BLOCK), 2 * TILE_COLUMNS * pitch
                    )
                    totals = [totals[r] + sums[r] for r in range(TILE_COLUMNS)]
                for r in unrolled_range(TILE_COLUMNS):
                    out[row * columns + min(column + r, stop - 1)] = totals[r]

    return Kernel(run, (dtype, source), native.DIRECT)
