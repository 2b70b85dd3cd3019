"""Detecting outside writes to an array by sampling its elements. The samples stay on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, Array, DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import memory, tuning
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, direct, kernel_family
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function

Places = Callable[[int], Array]  # the flat positions to sample in an array of this size


def taken(x: DeviceArray, places: Places) -> DeviceArray:
    """Sample the bits of `x` at the positions that `places` gives. This does not synchronize."""
    offsets = _offsets(x.gpu, x.shape, x.strides, x.itemsize, places)
    samples = x.gpu.empty(offsets.shape, SIGNED[min(x.itemsize, 8)])
    _launch(x, places, samples, 0)
    return samples


def all_match(pairs: Sequence[tuple[DeviceArray, DeviceArray]], places: Places) -> bool:
    """Whether each array still matches the samples that were `taken` of it. This synchronizes once.

    All the arrays must be on one GPU.
    """
    flags, start = pairs[0][0].gpu.empty((sum(samples.size for _, samples in pairs),), uint8), 0
    for x, samples in pairs:
        _launch(x, places, samples, flags.address + start)
        start += samples.size
    return not memory.download(flags).any()


def _launch(x: DeviceArray, places: Places, samples: DeviceArray, flags: int) -> None:
    offsets, count = _offsets(x.gpu, x.shape, x.strides, x.itemsize, places), samples.size
    _sample(samples.dtype).run(x.gpu, tuning.ceil_div(count, THREADS), x, offsets, count, samples, flags)


@tuning.planner
def _offsets(gpu: Gpu, shape: Shape, strides: Shape, size: int, places: Places) -> DeviceArray:
    """The byte offsets of the samples. A 16-byte element is sampled as two words."""
    indices = np.unravel_index(places(math.prod(shape)), shape)
    starts = np.array(strides, int64) @ np.array(indices, int64)
    return gpu.upload(np.add.outer(starts, np.arange(0, size, 8)).reshape(-1))


@kernel_family
def _sample(dtype: DType) -> Function:
    """If `flags` is null, the kernel takes the samples. Otherwise it flags those that differ."""
    word = dtype.type

    def run(x: int, offsets: int, count: int, samples: int, flags: int) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            bits = pointer(x + pointer(offsets, np.int64)[i], word)[0]
            if flags:
                pointer(flags, np.uint8)[i] = np.uint8(bits != pointer(samples, word)[i])
            else:
                pointer(samples, word)[i] = bits

    return direct(run)
