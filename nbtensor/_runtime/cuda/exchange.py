"""Importing other libraries' GPU arrays without a copy. Our stream waits for the work queued on theirs."""

from __future__ import annotations

from typing import Any

from nbtensor._base import capsules, devices, dtypes
from nbtensor._base.device_array import DeviceArray
from nbtensor._runtime.cuda.discovery import gpu_for, provider
from nbtensor._runtime.cuda.gpu import OUR_STREAM


def is_on_gpu(x: Any) -> bool:
    """Whether `x` has DLPack, and reports CUDA memory through it."""
    kinds = capsules.CUDA, capsules.CUDA_MANAGED
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in kinds


def imported(x: Any, op: str) -> DeviceArray:
    """View `x` as a `DeviceArray`, through DLPack or else `__cuda_array_interface__`.

    DLPack is preferred, since PyTorch synchronizes its stream only there.
    """
    array = _by_dlpack(x, op) if is_on_gpu(x) else _by_interface(x, op)
    steps = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if array.size and any(offset % array.itemsize for offset in (array.address, *steps)):
        raise ValueError(
            f"{op}: the array's elements are not aligned, so a GPU cannot read them; pass a copy"
        )
    return array


def _by_dlpack(x: Any, op: str) -> DeviceArray:
    gpu = gpu_for(devices.as_device(f"cuda:{x.__dlpack_device__()[1]}", op))
    array = capsules.imported_on(gpu, x, OUR_STREAM)
    array.dtype = dtypes.as_dtype(array.dtype, op)
    return array


def _by_interface(x: Any, op: str) -> DeviceArray:
    fields = x.__cuda_array_interface__
    (address, read_only), shape, strides = fields["data"], tuple(fields["shape"]), fields.get("strides")
    if fields.get("mask") is not None or fields["typestr"].startswith(">"):
        raise TypeError(f"{op}: cannot take a masked or byte-swapped array on a GPU; pass a plain copy")
    gpu = gpu_for(devices.as_device(f"cuda:{provider()[0].number_at(address) if address else 0}", op))
    if fields.get("stream") not in (None, OUR_STREAM):
        gpu.order(fields["stream"], OUR_STREAM)
    dtype = dtypes.as_dtype(fields["typestr"], op)
    array = DeviceArray(gpu, x, address, shape, dtype, None if strides is None else tuple(strides))
    array.writeable = not read_only
    return array
