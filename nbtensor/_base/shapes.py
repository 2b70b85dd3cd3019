"""Checks and arithmetic on shapes and axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None

_ONLY_INT = frozenset({int})


def as_int(value: Any, what: str, op: str) -> int:
    """`value` as an int. A bool is refused, since it is usually an option in the wrong place."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{op}: {what} must be an integer, not {value!r}")


def as_ints(values: Any, what: str, op: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(values) is int:
        return (values,)
    if type(values) in (tuple, list) and _ONLY_INT.issuperset(map(type, values)):
        return tuple(values)
    several = isinstance(values, tuple | list | range) or getattr(values, "ndim", 0) > 0
    return tuple(as_int(value, what, op) for value in (values if several else [values]))


def as_shape(shape: int | Sequence[int], op: str) -> Shape:
    sizes = as_ints(shape, "a size", op)
    if sizes and min(sizes) < 0:
        raise ValueError(f"{op}: sizes cannot be negative, got shape {sizes}")
    return sizes


def as_axis(axis: int, ndim: int, op: str) -> int:
    """`axis` counted from the front."""
    axis = axis if type(axis) is int else as_int(axis, "axis", op)
    if not -ndim <= axis < ndim:
        raise AxisError(axis, ndim, op)
    return axis % ndim


def as_ordered_axes(axes: Axes, ndim: int, op: str) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    return _distinct_axes(as_ints(axes, "axis", op), ndim, op)


@functools.lru_cache(maxsize=1024)
def _distinct_axes(axes: tuple[int, ...], ndim: int, op: str) -> tuple[int, ...]:
    result = tuple(as_axis(axis, ndim, op) for axis in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"{op}: an axis is repeated in {axes}")
    return result


def as_axes(axes: Axes, ndim: int, op: str) -> tuple[int, ...]:
    """Distinct axes counted from the front, in ascending order. None is all of them."""
    if axes is None:
        return tuple(range(ndim))
    if type(axes) is int and -ndim <= axes < ndim:
        return (axes % ndim,)
    return tuple(sorted(as_ordered_axes(axes, ndim, op)))


@functools.lru_cache(maxsize=1024)
def after_reduction(shape: Shape, axes: tuple[int, ...], keepdims: bool = True) -> Shape:
    """The shape left by a reduction over `axes`."""
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


@functools.lru_cache(maxsize=1024)
def broadcast(op: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    ndim = max(map(len, shapes), default=0)
    result = [1] * ndim
    for shape in shapes:
        for axis, size in enumerate(shape, ndim - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"{op}: cannot broadcast shapes {' and '.join(map(str, shapes))} together")
    return tuple(result)


@functools.lru_cache(maxsize=1024)
def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


@functools.lru_cache(maxsize=1024)
def broadcast_strides(shape: Shape, strides: Shape, ndim: int) -> Shape:
    """The strides of an array once it is broadcast to `ndim` axes."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (*[0] * (ndim - len(shape)), *own)


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """The strides of C order."""
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation of axes that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def may_overlap_itself(array: np.ndarray[Any, Any]) -> bool:
    """Whether two elements might share memory. The answer may be a false positive, but no false negative."""
    if array.flags.forc:
        return False
    return _may_overlap(array.shape, array.strides, array.itemsize)


@functools.lru_cache(maxsize=1024)
def _may_overlap(shape: Shape, strides: Shape, itemsize: int) -> bool:
    reach = itemsize  # the bytes that the axes with smaller strides span
    for stride, size in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def restrided(array: np.ndarray[Any, Any], shape: Shape, strides: Sequence[int]) -> np.ndarray[Any, Any]:
    """A view from the first element of `array`. Nothing checks that it stays within bounds."""
    if not isinstance(array, np.ndarray):
        return array.restrided(shape, strides)
    if array.dtype.kind == "V":  # the array interface cannot name bfloat16
        return restrided(array.view(np.uint16), shape, strides).view(array.dtype)
    return np.lib.stride_tricks.as_strided(array, shape, tuple(strides))


def sample_positions(count: int, size: int) -> np.ndarray[Any, Any]:
    """`count` positions below `size`. Steps of the golden ratio do not alias with periodic data."""
    return (np.arange(count) * 0.6180339887498949 % 1 * size).astype(np.int64)
