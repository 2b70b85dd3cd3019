"""Allocating on a GPU, and copying between it and the host."""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, tuning
from nbtensor._kernels.cuda.operands import Constant
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.cuda.discovery import gpu_for
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function


def empty(shape: Shape, dtype: DType, device: str) -> DeviceArray:
    return gpu_for(device).empty(shape, dtype)


def upload(array: Array, device: str) -> DeviceArray:
    gpu = gpu_for(device)
    return gpu.upload(array) if array.ndim else Constant(gpu, array.copy())


def download(x: DeviceArray) -> Array:
    """Copy `x` to the host. This waits for the work that computes it."""
    if type(x) is Constant and (value := x.value) is not None:
        return value.copy()
    out = buffer_pool.reclaiming(np.empty, x.shape, x.dtype)
    if x.size:
        dense = elementwise.contiguous(x)
        x.gpu.read(dense.address, out)
    return out


def arange(count: int, device: str) -> DeviceArray:
    out = empty((count,), int64, device)
    if count:
        _count_up().run(out.gpu, tuning.ceil_div(count, THREADS), out, count)
    return out


@kernel_family
def _count_up() -> Function:
    def run(out: int, count: int) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            pointer(out, np.int64)[i] = i

    return run
