"""The geometry of a strided view, apart from any memory."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape


class Window(NamedTuple):
    """Which elements of a C-contiguous array a view shows. The offset and the strides count elements."""

    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def whole(shape: Shape) -> Window:
        return Window(0, shape, shapes.dense_strides(shape)).plain()

    def onto(self, dense: Array) -> Array:
        """This view of the array `dense`."""
        strides = [stride * dense.itemsize for stride in self.strides]
        return shapes.restrided(dense.reshape(-1)[self.offset :], self.shape, strides)

    def plain(self) -> Window:
        """The canonical form, with a stride of 0 on each axis of size 1, so equal views compare equal."""
        return self.broadcast(self.shape) if 1 in self.shape else self

    def ends(self) -> tuple[int, int]:
        """The offsets of its lowest and its highest element."""
        low, high = _reach(self.shape, self.strides)
        return self.offset + low, self.offset + high

    def broadcast(self, shape: Shape) -> Window:
        return Window(self.offset, shape, _broadcast_strides(self.shape, self.strides, len(shape)))

    def transposed(self, order: Shape) -> Window:
        return Window(self.offset, *(tuple(part[axis] for axis in order) for part in self[1:]))

    def memory_order(self) -> Shape | None:
        """The permutation of its axes that makes it C-contiguous, if there is one."""
        return _memory_order(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return self.plain().strides == Window.whole(self.shape).strides

    def coordinates(self, base: Shape) -> tuple[Shape, tuple[Shape, ...]] | None:
        """Where it starts in an array of shape `base`, and the step that each of its axes takes there.

        None if the steps are not constant, as when it merges axes.
        """
        return _coordinates(self, base)


# The windows of a long loop differ mostly in their offsets, so these are cached without those.

_broadcast_strides = functools.lru_cache(maxsize=4096)(shapes.broadcast_strides)


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(0, n) for n in spans), sum(max(0, n) for n in spans)


@functools.lru_cache(maxsize=1024)
def _memory_order(shape: Shape, strides: Shape) -> Shape | None:
    order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    return order if Window(0, shape, strides).transposed(order).is_dense else None


@functools.lru_cache(maxsize=4096)
def _coordinates(window: Window, base: Shape) -> tuple[Shape, tuple[Shape, ...]] | None:
    def unravelled(position: int) -> list[int]:
        return [
            position // stride % size for size, stride in zip(base, shapes.dense_strides(base), strict=True)
        ]

    if not math.prod(base):
        return None
    start, steps = unravelled(window.offset), []
    low, high = list(start), list(start)
    for size, stride in zip(window.shape, window.plain().strides, strict=True):
        steps.append(tuple(b - a for a, b in zip(start, unravelled(window.offset + stride), strict=True)))
        for axis, step in enumerate(steps[-1]):
            (low if step < 0 else high)[axis] += step * (size - 1)
    fits = all(a >= 0 and b < size for a, b, size in zip(low, high, base, strict=True))
    return (tuple(start), tuple(steps)) if fits else None
