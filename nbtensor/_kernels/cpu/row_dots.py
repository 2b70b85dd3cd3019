"""A few vectors times a matrix whose terms are adjacent, as when a layer is applied to one token.

The matrix is read once, in the order that it lies, and halves are widened in the registers.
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
from nbtensor._runtime.lanes import fold_lanes, load_lanes, spread

TOGETHER = 4  # lines of the matrix that share each load of a vector
BLOCK = 1024  # terms that are summed before they join the total, which keeps rounding errors small


def multiply(a: Array, b: Array) -> Array:
    """`a @ b` for matrices with adjacent elements in the rows of `a` and the columns of `b`."""
    (rows, depth), columns = a.shape, b.shape[1]
    out, tasks = buffer_pool.empty((rows, columns), a.dtype), tuning.task_count(b.size // 4, columns)
    layout = a.strides[0] // a.itemsize, b.strides[1] // b.itemsize, rows, depth, columns
    _kernel(a.dtype, b.dtype).run(tasks, out, a, address(b), *layout, tasks)
    return out


@functools.cache
def _kernel(dtype: DType, source: DType) -> Kernel:
    given, width = in_memory(source).type, max(LINE // 2, tuning.register_bytes()) * 2 // dtype.itemsize
    scalar, read, read_vector = dtype.type, panels.reader(source, dtype), panels.reader(dtype, dtype)

    @jitable
    def dots(x: Pointer, lines: Scalar, start: int, stop: int, lead: int) -> Scalar:
        sums, whole = [spread(scalar(0), width) for _ in range(TOGETHER)], stop - (stop - start) % width
        for k in range(start, whole, width):
            for r in unrolled_range(TOGETHER):
                prefetch(address_of(advance(lines[r], k + lead)))
            terms = load_lanes(x, k, width, width)
            sums = [fma(read(lines[r], k, width, width), terms, sums[r]) for r in range(TOGETHER)]
        if whole < stop:
            terms = read_vector(x, whole, stop - whole, width)
            sums = [fma(read(lines[r], whole, stop - whole, width), terms, sums[r]) for r in range(TOGETHER)]
        return [fold_lanes(sums[r], "add") for r in range(TOGETHER)]

    def run(
        task: int, out: Pointer, a: Pointer, b: int, down: int, pitch: int, rows: int, depth: int,
        columns: int, tasks: int,
    ) -> None:  # fmt: skip
        stop = columns * (task + 1) // tasks
        for column in range(columns * task // tasks, stop, TOGETHER):
            lines = [advance(pointer(b, given), min(column + r, stop - 1) * pitch) for r in range(TOGETHER)]
            for row in range(rows):
                totals = [scalar(0) for _ in range(TOGETHER)]
                for k in range(0, depth, BLOCK):
                    sums = dots(advance(a, row * down), lines, k, min(depth, k + BLOCK), 2 * TOGETHER * pitch)
                    totals = [totals[r] + sums[r] for r in range(TOGETHER)]
                for r in unrolled_range(TOGETHER):
                    out[row * columns + min(column + r, stop - 1)] = totals[r]

    return Kernel(run, (dtype, source), native.DIRECT)
