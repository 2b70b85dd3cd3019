"""Which kernels serve a device, and getting arrays onto one.

The data of a tensor on a GPU is a `DeviceArray`. It makes views as an ndarray does, and is typed as one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.mode import TRACE, current_mode
from nbtensor._core.tracing import leave_trace, tracing
from nbtensor._kernels import cpu, cuda
from nbtensor._runtime import buffer_pool


def kernel_package(device: str) -> Any:
    """The package of kernels that runs on `device`."""
    return cuda if device[1] == "u" else cpu


def kernels_for(device: str) -> Any:
    """The kernels for `device`, for real data. This ends any trace, so call it before using `_array`."""
    if tracing() is not None:
        leave_trace("it calls an op that needs its tensors' values; call that outside")
    return cuda if device[1] == "u" else cpu


def empty(shape: Shape, dtype: DType, device: str) -> Array:
    if (trace := tracing()) is not None:
        return trace.empty(shape, dtype, device)
    if is_cuda(device):
        return kernels_for(device).memory.empty(shape, dtype, device)
    return buffer_pool.empty(shape, dtype)


def arange(count: int, device: str) -> Array:
    if (trace := tracing()) is not None:
        return trace.iota((count,), device)
    if is_cuda(device):
        return kernels_for(device).memory.arange(count, device)
    return buffer_pool.reclaiming(np.arange, count)


def placed(array: Array, device: str) -> Array:
    """A host array as the data of a tensor on `device`. For a GPU, that is a copy."""
    if not is_cuda(device) or tracing() is not None:  # a trace makes it a constant
        return array
    return kernel_package(device).memory.upload(array, device)


def on_host(array: Array) -> Array:
    """`array`, or a copy of it if it is on a GPU."""
    if (trace := current_mode()[TRACE]) is not None:
        array = trace.values_of(array)
    return array if type(array) is np.ndarray else kernel_package(array.device).memory.download(array)


def duplicate(array: Array) -> Array:
    """A copy on the same device. On the host NumPy makes it, so nothing is compiled."""
    if (trace := tracing()) is not None and (copy := trace.duplicate(array)) is not None:
        return copy
    if type(array) is np.ndarray:
        return buffer_pool.reclaiming(array.copy)
    return kernel_package(array.device).elementwise.copy(array)


def moved(array: Array, dtype: DType | None, device: str) -> Array:
    """A copy as `dtype` on `device`. A copy between two GPUs passes through the host."""
    kernels = kernels_for(array.device)
    if array.device == (device if is_cuda(device) else CPU):
        return kernels.elementwise.copy(array, dtype)
    if dtype is not None and dtype != array.dtype:
        array = kernels.elementwise.copy(array, dtype)
    return placed(on_host(array), device)


def empty_cache() -> None:
    """Give the memory that nbtensor keeps for reuse back to the system, on the host and on each GPU in use.

    Up to 1 GiB of freed results is kept on the host, which makes later large results much cheaper. On a
    GPU, this also frees the workspace of cuBLAS.

    Examples
    --------
    >>> nbt.empty_cache()
    """
    from nbtensor._runtime.cuda.discovery import opened

    buffer_pool.release()
    for gpu in list(opened.values()):
        gpu.empty_cache()
