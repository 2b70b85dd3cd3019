"""Running sums and products. Floats are accumulated in float64."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, computed
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.statistics import accumulator
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.jit import Function, Pointer
from nbtensor._runtime.kernel import Scratch, kernel_family

LANES = 512  # neighbouring lines that run side by side, in vectors, when the axis is not the last


def scan(x: Array, axis: int, dtype: DType, multiply: bool) -> Array:
    """Of `x` as `dtype`. Lines are shared among threads, and each is taken in order."""
    x = elementwise.contiguous(x, dtype)
    if tuning.left_to_numpy(x.size, dtype):
        ufunc = np.multiply if multiply else np.add
        return quiet().run(lambda: ufunc.accumulate(x, axis, accumulator(dtype)).astype(dtype, copy=False))
    x, out = elementwise.widened(x), buffer_pool.empty(x.shape, computed(dtype))
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    pieces = outer * -(-inner // LANES)
    tasks = tuning.task_count(x.size, pieces)
    _scan(multiply).run(
        tasks, x, out, Scratch(accumulator(dtype), LANES), x.shape[axis], inner, pieces, tasks
    )
    return elementwise.contiguous(out, dtype)


@kernel_family
def _scan(multiply: bool) -> Function:
    def run(
        task: int, x: Pointer, out: Pointer, totals: Pointer, length: int, inner: int, pieces: int, tasks: int
    ) -> None:
        strips = (inner + LANES - 1) // LANES
        for piece in range(pieces * task // tasks, pieces * (task + 1) // tasks):
            start, width = (
                piece // strips * length * inner + piece % strips * LANES,
                min(LANES, inner - piece % strips * LANES),
            )
            for lane in range(width):
                totals[lane] = out[start + lane] = x[start + lane]
            if inner == 1:
                total = totals[0]
                for i in range(start + 1, start + length):
                    total = total * x[i] if multiply else total + x[i]
                    out[i] = total
                continue
            for step in range(1, length):
                for lane in range(width):
                    i = start + step * inner + lane
                    totals[lane] = totals[lane] * x[i] if multiply else totals[lane] + x[i]
                    out[i] = totals[lane]

    return run
