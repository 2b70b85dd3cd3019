"""Weighted sums of neighbours along the middle axis of contiguous (blocks, length, width), in float64.

`spans` has two rows: each result's first neighbour, and its number of neighbours. `weights` is (neighbours,
results).
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import advance, fma, like, select
from nbtensor._runtime.jit import ConstPointer, Pointer
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import first_lanes, gather_lanes, load_lanes, splat, store_lanes

LANES = 8  # float64 sums in a vector


def resample(x: Array, spans: Array, weights: Array) -> Array:
    (blocks, length, width), (taps, results) = x.shape, weights.shape
    out = buffer_pool.empty((blocks, results, width), x.dtype)
    tasks = tuning.task_count(x.size + out.size, blocks * results)
    _RESAMPLE.run(tasks, x, out, spans, weights, blocks, length, width, taps, results, tasks)
    return out


def _resample(
    task: int, x: Pointer, out: Pointer, spans: ConstPointer, weights: ConstPointer,
    blocks: int, length: int, width: int, taps: int, results: int, tasks: int,
) -> None:  # fmt: skip
    """Sum the taps in vectors that run along the width.

    If the width is 1, a vector holds adjacent results instead, and gathers their inputs.
    """
    if width == 1:
        for block in range(blocks * task // tasks, blocks * (task + 1) // tasks):
            line = advance(x, block * length)
            for j in range(0, results, LANES):
                count, total = min(LANES, results - j), splat(0.0, LANES)
                first = load_lanes(spans, j, count, LANES)
                size = select(first_lanes(count, LANES), load_lanes(spans, results + j, count, LANES), 0)
                for tap in range(taps):
                    values = np.float64(gather_lanes(line, select(tap < size, first + tap, 0)))
                    weight = load_lanes(weights, tap * results + j, count, LANES)
                    total = select(tap < size, fma(values, weight, total), total)
                store_lanes(out, block * results + j, count, like(x[0], total))
    else:
        for row in range(blocks * results * task // tasks, blocks * results * (task + 1) // tasks):
            j = row % results
            rows = advance(x, (row // results * length + spans[j]) * width)
            for i in range(0, width, LANES):
                count, total = min(LANES, width - i), splat(0.0, LANES)
                for tap in range(spans[results + j]):
                    values = np.float64(load_lanes(rows, tap * width + i, count, LANES))
                    total = fma(values, weights[tap * results + j], total)
                store_lanes(out, row * width + i, count, like(x[0], total))


_RESAMPLE = Kernel(_resample, compiler=native.DIRECT)
