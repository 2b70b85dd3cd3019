"""Alias analysis for a kernel's loops: whether two accesses overlap, and what a write leaves untouched."""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

from nbtensor._base.dtypes import DType
from nbtensor._base.windows import Window
from nbtensor._kernels.scalar.nest import Memory

# For each loop: its axis, its size, and its stride in bytes.
AccessLoops: TypeAlias = tuple[tuple[int, int, int], ...]


class MemoryAccess(NamedTuple):
    """A strided load or store. With `is_indexed`, its address also depends on indices that are data."""

    memory: Memory
    offset: int
    loops: AccessLoops
    dtype: DType
    is_indexed: bool

    def is_same_element_as(self, other: MemoryAccess) -> bool:
        """Whether both are at the same position in their memories in every iteration."""
        return not self.is_indexed and self[1:] == other[1:]

    def may_overlap(self, other: MemoryAccess) -> bool:
        """Whether the two could touch the same byte in any two iterations, if they are in the same memory."""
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
    """Return bounds on the distance from a byte of `b` to a byte of `a`, modulo each of several periods.

    Period 0 compares their whole extents. A row's stride as the period tells two columns apart.
    """
    moves = [*((size, stride) for _, size, stride in a), *((size, -stride) for _, size, stride in b)]
    bounds = []
    for period in sorted({0, *(abs(stride) for _, stride in moves)}):
        spans = [(size - 1) * stride for size, stride in moves if not period or stride % period]
        low, high = sum(min(0, n) for n in spans), sum(max(0, n) for n in spans)
        bounds.append((period, low - b_dtype.itemsize + 1, high + a_dtype.itemsize - 1))
    return bounds


@functools.lru_cache(maxsize=256)
def border_of(window: Window, size: int) -> list[Window] | None:
    """Return windows that cover what `window` leaves of `size` elements, or None if its axes interleave."""
    axes = sorted((abs(stride), n) for n, stride in zip(window.shape, window.strides, strict=True) if n > 1)
    (first, last), extent = window.ends(), 1
    parts = [Window(0, (first,), (1,)), Window(last + 1, (size - last - 1,), (1,))]
    for k, (stride, n) in enumerate(axes):
        if stride < extent:
            return None
        strides, shape = zip(*axes[:k:-1], (stride, n - 1), (1, stride - extent), strict=True)
        parts.append(Window(first + extent, shape, strides))
        extent += (n - 1) * stride
    return [part.plain() for part in parts if 0 not in part.shape]
