"""Selecting and filling by a boolean mask of the array's own shape.

Selection is a stream compaction. Each warp counts the true elements in its range of the mask, and a prefix
sum gives its offset in the result. A ballot then ranks each element within the warp, which keeps their order.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, bool_, int32, int64
from nbtensor._kernels.cuda import elementwise, memory, scan, tuning
from nbtensor._kernels.cuda.team import WARP_BITS, sum_and_prefix
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime.cuda.intrinsics import (
    WARP,
    ballot,
    block_index,
    popcount,
    registers,
    shared,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, jitable

BATCH, BATCHES = 8, 4  # elements that a thread has in flight, and its number of such batches
WARP_ELEMENTS = WARP * BATCH * BATCHES


def compress(x: DeviceArray, mask: DeviceArray) -> DeviceArray:
    """`x[mask]`. This synchronizes, to learn the size of the result."""
    return _select(elementwise.contiguous(x), mask)


def fill(target: DeviceArray, mask: DeviceArray, value: DeviceArray) -> None:
    """`target[mask] = value`, for a 0-d value of the target's dtype."""
    item = SIGNED.get(target.itemsize, target.dtype)
    elementwise.evaluate(formula("select(x, y, z)", (bool_, item, item), item), [mask, value, target], target)


def positions(mask: DeviceArray) -> tuple[DeviceArray, ...]:
    """Where `mask` is true, as an index for each axis."""
    flat = _select(None, mask)
    if mask.ndim == 1:
        return (flat,)
    unravel, steps = formula("x // y % z", (int64,) * 3, int64), shapes.dense_strides(mask.shape)
    return tuple(
        elementwise.evaluate(unravel, [flat, np.array(step), np.array(size)])
        for step, size in zip(steps, mask.shape, strict=True)
    )


def _select(x: DeviceArray | None, mask: DeviceArray) -> DeviceArray:
    """The elements of `x` where `mask` is true, or their flat positions if `x` is None."""
    gpu, flags, dtype = mask.gpu, elementwise.contiguous(mask), int64 if x is None else x.dtype
    if not mask.size:
        return gpu.empty((0,), dtype)
    blocks = tuning.ceil_div(mask.size, WARP_ELEMENTS * THREADS // WARP)
    counts = gpu.empty((blocks * THREADS // WARP,), int32)
    _count().run(gpu, blocks, flags, mask.size, counts)
    ends = scan.scan(counts, 0, int64, False)
    out = gpu.empty((memory.download(ends[-1]).item(),), dtype)
    kernel = _compact(SIGNED.get(dtype.itemsize, dtype), x is None)
    kernel.run(gpu, blocks, flags, mask.size, ends, 0 if x is None else x, out)
    return out


@jitable
def _warp_and_lane() -> tuple[int, int]:
    return block_index() * THREADS + thread_index() >> WARP_BITS, thread_index() & WARP - 1


@kernel_family
def _count() -> Function:
    """Each warp counts the true elements in its range."""

    def run(flags: int, size: int, counts: int) -> None:
        (warp, lane), count = _warp_and_lane(), 0
        for u in range(WARP_ELEMENTS // WARP):
            i = warp * WARP_ELEMENTS + u * WARP + lane
            count += (pointer(flags, np.uint8)[min(i, size - 1)] != 0) & (i < size)
        total, _ = sum_and_prefix(count, WARP_BITS, shared(np.int32, 1))
        if lane == 0:
            pointer(counts, np.int32)[warp] = total

    return run


@kernel_family
def _compact(kind: DType, positions: bool) -> Function:
    """Each warp copies its selected elements, or their `positions`, to where the previous warp's end."""
    item = kind.type

    def run(flags: int, size: int, ends: int, x: int, out: int) -> None:
        chosen, items = registers(np.uint8, BATCH), registers(item, BATCH)
        warp, lane = _warp_and_lane()
        place = pointer(ends, np.int64)[warp - 1] if warp else 0
        for batch in range(BATCHES):
            first = warp * WARP_ELEMENTS + batch * BATCH * WARP + lane
            for u in range(BATCH):
                i = min(first + u * WARP, size - 1)
                chosen[u] = pointer(flags, np.uint8)[i]
                items[u] = item(i) if positions else pointer(x, item)[i]
            for u in range(BATCH):
                taken = (chosen[u] != 0) & (first + u * WARP < size)
                votes = ballot(taken)
                if taken:
                    pointer(out, item)[place + popcount(votes & (1 << lane) - 1)] = items[u]
                place += popcount(votes)

    return run
