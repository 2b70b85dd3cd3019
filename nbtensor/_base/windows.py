"""A view, as a window onto the elements of a dense array."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape


class Window(NamedTuple):
    """Counted in elements."""

    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def whole(shape: Shape) -> Window:
        return _whole(shape)

    def onto(self, dense: Array) -> Array:
        strides = [stride * dense.itemsize for stride in self.strides]
        return shapes.restrided(dense.reshape(-1)[self.offset :], self.shape, strides)

    def plain(self) -> Window:
        """With strides of 0 where they do not matter, so that equal windows compare equal."""
        return Window(
            self.offset, self.shape, shapes.broadcast_strides(self.shape, self.strides, len(self.shape))
        )

    def ends(self) -> tuple[int, int]:
        """The lowest and the highest element."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(0, n) for n in spans), self.offset + sum(max(0, n) for n in spans)

    def broadcast(self, shape: Shape) -> Window:
        return Window(self.offset, shape, shapes.broadcast_strides(self.shape, self.strides, len(shape)))

    def transposed(self, order: Shape) -> Window:
        return Window(self.offset, *(tuple(part[axis] for axis in order) for part in self[1:]))

    def memory_order(self) -> Shape | None:
        """The order of axes in which it runs through memory with no gap, if there is one."""
        order = tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))
        return order if self.transposed(order).is_dense else None

    @property
    def is_dense(self) -> bool:
        return self.plain().strides == _whole(self.shape).strides

    def coordinates(self, base: Shape) -> tuple[Shape, tuple[Shape, ...]] | None:
        """Where it starts in an array of shape `base`, and the step that each of its axes takes there.

        None if the steps are not even, as when it merges axes.
        """
        return _coordinates(self, base)


@functools.lru_cache(maxsize=1024)
def _whole(shape: Shape) -> Window:
    return Window(0, shape, shapes.dense_strides(shape)).plain()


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
