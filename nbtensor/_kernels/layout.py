"""Arithmetic on the layouts of operands, which every target needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import real_of
from nbtensor._base.shapes import Shape

Layouts: TypeAlias = tuple[tuple[Shape, Shape], ...]  # the shape and strides of each operand
READ_LOWER_TRIANGLE = ("cholesky", "eigh", "eigvalsh")  # functions of `linalg` that ignore the rest


class Axis(NamedTuple):
    size: int
    strides: Shape  # one for each operand
    reduced: bool = False


def axes_of(shape: Shape, layouts: Layouts, reduced: Shape = ()) -> list[Axis]:
    """The axes of `shape`, with the strides of operands that broadcast to it."""
    strides = zip(*(shapes.broadcast_strides(own, steps, len(shape)) for own, steps in layouts), strict=True)
    return [Axis(shape[k], steps, k in reduced) for k, steps in enumerate(strides)]


def coalesce(axes: Sequence[Axis]) -> list[Axis]:
    """Drop axes of size 1, and merge neighbours that every operand crosses in even steps."""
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
    """The shape to allocate and how to transpose it: C order, unless the full inputs agree on another."""
    shape = shapes.broadcast("elementwise", *(own for own, _ in layouts))
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    orders = {
        tuple(sorted(long_axes, key=lambda axis: -abs(strides[axis])))
        for own, strides in layouts
        if own == shape and all(strides[axis] for axis in long_axes)
    }
    if len(orders) != 1 or orders == {tuple(long_axes)}:
        return shape, None
    order = (*(axis for axis in range(len(shape)) if axis not in long_axes), *orders.pop())
    return tuple(shape[axis] for axis in order), shapes.inverse_order(order)


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest and highest offsets of an element."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


class Window(NamedTuple):
    """Along one axis, result `i` reads `size` elements: those at `start + i * stride + k * dilation`."""

    size: int
    stride: int
    dilation: int
    start: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def transform_result(family: str, x: Any, axes: Shape, length: int) -> tuple[Shape, np.dtype[Any]]:
    """The shape and dtype of an "fft", "ifft", "rfft" or "irfft", whose last signal has this length."""
    shape, dtype = list(x.shape), np.result_type(x.dtype, 1j)
    shape[axes[-1]] = length // 2 + 1 if family == "rfft" else length
    return tuple(shape), real_of(dtype) if family == "irfft" else dtype
