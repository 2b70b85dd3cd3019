"""Binary search in a sorted vector, with a thread for each value. The first steps are cache hits."""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, int64
from nbtensor._kernels.cuda import elementwise, tuning
from nbtensor._kernels.cuda.radix import key_function
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import pointer, select
from nbtensor._runtime.jit import Function


def searchsorted(ordered: DeviceArray, values: DeviceArray, right: bool) -> DeviceArray:
    """Like `np.searchsorted`, for two arrays of one dtype. NaN sorts last."""
    gpu, out = values.gpu, values.gpu.empty(values.shape, int64)
    if out.size:
        arrays = elementwise.contiguous(ordered), elementwise.contiguous(values), out
        _search(values.dtype).run(
            gpu, tuning.ceil_div(out.size, THREADS), *arrays, ordered.size, out.size, int(right)
        )
    return out


@kernel_family
def _search(dtype: DType) -> Function:
    item, key = SIGNED[dtype.itemsize].type, key_function(dtype)

    def run(ordered: int, values: int, out: int, span: int, count: int, right: int) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            wanted, start = key(pointer(values, item)[i], 0), 0
            while span:
                half = max(span >> 1, 1)
                probe = key(pointer(ordered, item)[start + half - 1], 0)
                start += select((probe < wanted) | ((probe == wanted) & (right != 0)), half, 0)
                span -= half
            pointer(out, np.int64)[i] = start

    return run
