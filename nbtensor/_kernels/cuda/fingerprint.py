"""Samples of an array, which stay on its GPU, and whether the array still matches them."""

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
    """The bits of `x` at those places. This does not wait."""
    offsets = _offsets(x.gpu, x.shape, x.strides, x.itemsize, places)
    samples = x.gpu.empty(offsets.shape, SIGNED[min(x.itemsize, 8)])
    _launch(x, places, samples, 0)
    return samples


def all_match(pairs: Sequence[tuple[DeviceArray, DeviceArray]], places: Places) -> bool:
    """For arrays on one GPU, each with what was `taken` of it. This waits once."""
    flags, start = pairs[0][0].gpu.empty((sum(samples.size for _, samples in pairs),), uint8), 0
    for x, samples in pairs:
        _launch(x, places, samples, flags.address + start)
        start += samples.size
    return not memory.download(flags).any()


def _launch(x: DeviceArray, places: Places, samples: DeviceArray, flags: int) -> None:
    offsets, count = _offsets(x.gpu, x.shape, x.strides, x.itemsize, places), samples.size
    _sample(samples.dtype).run(x.gpu, tuning.parts(count, THREADS), x, offsets, count, samples, flags)


@tuning.planner
def _offsets(gpu: Gpu, shape: Shape, strides: Shape, size: int, places: Places) -> DeviceArray:
    """In bytes. An element of 16 is two words."""
    indices = np.unravel_index(places(math.prod(shape)), shape)
    starts = np.array(strides, int64) @ np.array(indices, int64)
    return gpu.upload(np.add.outer(starts, np.arange(0, size, 8)).reshape(-1))


@kernel_family
def _sample(dtype: DType) -> Function:
    """With no `flags` it takes the samples, and otherwise it flags those that differ."""
    word = dtype.type

    def run(x: int, offsets: int, count: int, samples: int, flags: int) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            found = pointer(x + pointer(offsets, np.int64)[i], word)[0]
            if flags:
                pointer(flags, np.uint8)[i] = np.uint8(found != pointer(samples, word)[i])
            else:
                pointer(samples, word)[i] = found

    return direct(run)
