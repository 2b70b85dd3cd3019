"""The bytes that a kernel's loops touch: whether two accesses meet, and what a write leaves untouched."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

from nbtensor._base.dtypes import DType
from nbtensor._base.windows import Window
from nbtensor._kernels.scalar.nest import Memory

AccessLoops: TypeAlias = tuple[tuple[int, int, int], ...]  # each an axis, its size, and the stride in bytes


class MemoryAccess(NamedTuple):
    """A load or a store. With `is_indexed`, indices from data move it too."""

    memory: Memory
    offset: int
    loops: AccessLoops
    dtype: DType
    is_indexed: bool

    def is_same_element_as(self, other: MemoryAccess) -> bool:
        """Whether both are at the same position in their memories in every iteration."""
        return not self.is_indexed and self[1:] == other[1:]

    def may_overlap(self, other: MemoryAccess) -> bool:
        """In one memory, in any two iterations."""
        if self.is_indexed or other.is_indexed:
            return True
        distance = self.offset - other.offset
        for period, low, high in _distances(self.loops, self.dtype, other.loops, other.dtype):
            nearest = (distance + high) // period * period if period else 0
            if not distance + low <= nearest <= distance + high:
                return False
        return True


@functools.lru_cache(maxsize=1024)
def _distances(a: AccessLoops, a_dtype: DType, b: AccessLoops, b_dtype: DType) -> list[tuple[int, int, int]]:
    """Bounds on how far a byte of one is from a byte of the other, but for multiples of a period.

    The period 0 compares their whole extents. That of a row's stride tells two columns apart.
    """
    moves = [*((size, stride) for _, size, stride in a), *((size, -stride) for _, size, stride in b)]
    found = []
    for period in sorted({0, *(abs(stride) for _, stride in moves)}):
        spans = [(size - 1) * stride for size, stride in moves if not period or stride % period]
        low, high = sum(min(0, n) for n in spans), sum(max(0, n) for n in spans)
        found.append((period, low - b_dtype.itemsize + 1, high + a_dtype.itemsize - 1))
    return found


@functools.lru_cache(maxsize=256)
def border_of(window: Window, size: int) -> list[Window] | None:
    """Windows that cover the rest of a vector of `size` elements. None if the axes of `window` interleave."""
    axes = sorted((abs(stride), n) for n, stride in zip(window.shape, window.strides, strict=True) if n > 1)
    (first, last), extent = window.ends(), 1
    found = [Window(0, (first,), (1,)), Window(last + 1, (size - last - 1,), (1,))]
    for k, (stride, n) in enumerate(axes):
        if stride < extent:
            return None
        strides, shape = zip(*axes[:k:-1], (stride, n - 1), (1, stride - extent), strict=True)
        found.append(Window(first + extent, shape, strides))
        extent += (n - 1) * stride
    return [part.plain() for part in found if 0 not in part.shape]
