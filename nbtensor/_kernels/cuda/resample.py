"""Weighted sums of neighbours along an axis, with a thread for each result."""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType
from nbtensor._kernels.cuda import tuning
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import advance, pointer
from nbtensor._runtime.jit import Function


def resample(x: DeviceArray, spans: Array, weights: Array) -> DeviceArray:
    """Resample the middle axis of the contiguous 3-D array `x`.

    As on the CPU, `spans` has each result's first input and number of taps, and `weights` is (taps, results).
    """
    out = x.gpu.empty((len(x), weights.shape[1], x.shape[2]), x.dtype)
    arrays = x, out, x.gpu.upload(spans), x.gpu.upload(weights)
    _resample(x.dtype).run(
        x.gpu, tuning.ceil_div(out.size, THREADS), *arrays, out.size, *x.shape[1:], out.shape[1]
    )
    return out


@kernel_family
def _resample(dtype: DType) -> Function:
    item = dtype.type

    def run(
        x: int, out: int, spans: int, weights: int, count: int, length: int, width: int, results: int
    ) -> None:
        k = block_index() * THREADS + thread_index()
        if k >= count:
            return
        row = k // width
        block, j, table = row // results, row % results, pointer(spans, np.int64)
        column = advance(pointer(x, item), (block * length + table[j] - row) * width + k)
        total = 0.0
        for tap in range(table[results + j]):
            total += column[tap * width] * pointer(weights, np.float64)[tap * results + j]
        pointer(out, item)[k] = total

    return run
