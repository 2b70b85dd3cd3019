"""Arithmetic on the layouts of operands, which every target needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import real_of
from nbtensor._base.shapes import Shape

Layouts: TypeAlias = tuple[tuple[Shape, Shape], ...]  # the shape and strides of each operand
# The functions of `numpy.linalg` that ignore what is above the diagonal.
READ_LOWER_TRIANGLE = ("cholesky", "eigh", "eigvalsh")


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def even_part_size(total: int, limit: int) -> int:
    """Return the part size that splits `total` into the fewest nearly equal parts of at most `limit`."""
    parts = -(-total // max(1, limit))
    return -(-total // parts)


class Axis(NamedTuple):
    """One axis of a loop over several operands."""

    size: int
    strides: Shape  # one for each operand
    reduced: bool = False


def axes_of(shape: Shape, layouts: Layouts, reduced: Shape = ()) -> list[Axis]:
    """Return the axes of `shape`, each with the strides of the operands that broadcast to it."""
    strides = zip(
        *(
            shapes.broadcast_strides(operand_shape, operand_strides, len(shape))
            for operand_shape, operand_strides in layouts
        ),
        strict=True,
    )
    return [Axis(shape[k], along, k in reduced) for k, along in enumerate(strides)]


def coalesce(axes: Sequence[Axis]) -> list[Axis]:
    """Drop axes of size 1, and merge adjacent axes that every operand can traverse with one stride."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        crossing = tuple(stride * axis.size for stride in axis.strides)
        if merged and merged[-1].reduced == axis.reduced and merged[-1].strides == crossing:
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


def result_layout(layouts: Layouts) -> tuple[Shape, Shape | None]:
    """Return the shape to allocate for an elementwise result, and the transpose to apply to it, if any.

    The result is in C order, unless all the inputs that are not broadcast agree on another order.
    """
    shape = shapes.broadcast("elementwise", *(operand_shape for operand_shape, _ in layouts))
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    orders = {
        tuple(sorted(long_axes, key=lambda axis: -abs(strides[axis])))
        for operand_shape, strides in layouts
        if operand_shape == shape and all(strides[axis] for axis in long_axes)
    }
    if len(orders) != 1 or orders == {tuple(long_axes)}:
        return shape, None
    order = (*(axis for axis in range(len(shape)) if axis not in long_axes), *orders.pop())
    return tuple(shape[axis] for axis in order), shapes.inverse_order(order)


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Return the lowest and the highest offset of any element from the first."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


class SlidingWindow(NamedTuple):
    """A sliding window along one axis.

    Result `i` reads the elements at `start + i * stride + k * dilation`, for `k` below `size`.
    """

    size: int
    stride: int
    dilation: int
    start: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


SlidingWindows: TypeAlias = tuple[SlidingWindow, SlidingWindow]  # along an image's height and its width


def transform_result(family: str, x: Any, axes: Shape, length: int) -> tuple[Shape, np.dtype[Any]]:
    """Return the result's shape and dtype for an "fft", "ifft", "rfft" or "irfft".

    `length` is that of the signal along the last of `axes`.
    """
    shape, dtype = list(x.shape), np.result_type(x.dtype, 1j)
    shape[axes[-1]] = length // 2 + 1 if family == "rfft" else length
    return tuple(shape), real_of(dtype) if family == "irfft" else dtype
