"""Max and average pooling.

Kernels see each axis as a table: for each result, the first element of its window, and how many there are.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply, apply_several
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike
from nbtensor._kernels.layout import Window
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, floats, narrowed, require_images, sizes


class _Cover(NamedTuple):
    """The windows along one axis."""

    table: Array
    adjoint: Array  # for each element, the windows that may have it
    padded: Array  # the size of each, with its padding
    window: Window | None = None  # if they are regular


@functools.lru_cache(maxsize=256)
def _sliding(length: int, size: int, stride: int, padding: int, dilation: int, ceil: bool, op: str) -> _Cover:
    span = (size - 1) * dilation + 1
    if 2 * padding > span:
        raise ValueError(f"{op}: padding of {padding} is more than half of a window of {span}")
    count = (length + 2 * padding - span + (stride - 1) * ceil) // stride + 1
    starts = np.arange(count) * stride - padding
    starts = starts[starts < length]
    firsts = np.where(starts < 0, starts % dilation, starts)
    counts = -((firsts - np.minimum(starts + span, length)) // dilation)
    if count < 1 or not length or counts.min() < 1:
        raise ValueError(f"{op}: an axis of {length} is too short for windows of {span}")
    padded = np.minimum(starts + span, length + padding) - starts
    return _Cover(
        np.stack([firsts, counts], 1),
        _adjoint(starts, starts + span, length),
        padded,
        Window(size, stride, dilation, -padding),
    )


@functools.lru_cache(maxsize=256)
def _adaptive(length: int, count: int, op: str) -> _Cover:
    if not length:
        raise ValueError(f"{op}: cannot average an axis with no elements")
    starts, stops = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    return _Cover(np.stack([starts, stops - starts], 1), _adjoint(starts, stops, length), stops - starts)


def _adjoint(starts: Array, stops: Array, length: int) -> Array:
    first, stop = (np.searchsorted(ends, np.arange(length), "right") for ends in (stops, starts))
    return np.stack([first, stop - first], 1)


def _picked(kernels: Any, x: Array, places: Array, *, adjoint: list[Array]) -> Array:
    flat = kernels.elementwise.contiguous(x).reshape((len(x), x.shape[1] * x.shape[2]))
    return kernels.index.gather(flat, 0, [targets.arange(len(x), x.device)[:, None, None], places])


def _returned(kernels: Any, pull: Array, places: Array, *, adjoint: list[Array]) -> Array:
    return kernels.pooling.returned(kernels.elementwise.contiguous(pull), places, adjoint)


def _summed(kernels: Any, x: Array, *, tables: list[Array], adjoint: list[Array]) -> Array:
    return kernels.pooling.sums(kernels.elementwise.contiguous(x), tables)


def _peaks(kernels: Any, x: Array, *, tables: list[Array], windows: Any, adjoint: list[Array]) -> Any:
    return kernels.pooling.peaks(kernels.elementwise.contiguous(x), tables, windows)


def _planes(x: Array, tables: list[Array]) -> Shape:
    return len(x), *map(len, tables)


def _pick_rule(g: Tensor, places: Tensor, adjoint: list[Array]) -> Tensor:
    return apply(_RETURN, g, places, adjoint=adjoint)


_PEAKS = Primitive(
    "max_pool",
    _peaks,
    _pick_rule,
    results=("peaks", "places"),
    auxiliary=True,
    shape=lambda x, *, tables, **_: [(_planes(x, tables), x.dtype), (_planes(x, tables), np.dtype(np.int64))],
)
_PICK = Primitive(
    "max_pool", _picked, _pick_rule, shape=lambda x, places, *, adjoint: (places.shape, x.dtype)
)
_RETURN: Primitive = Primitive(
    "max_pool",
    _returned,
    lambda g, places, adjoint: apply(_PICK, g, places, adjoint=adjoint),
    shape=lambda x, places, *, adjoint: (_planes(x, adjoint), x.dtype),
)
_SUM: Primitive = Primitive(
    "avg_pool",
    _summed,
    lambda g, tables, adjoint: apply(_SUM, g, tables=adjoint, adjoint=tables),
    shape=lambda x, *, tables, adjoint: (_planes(x, tables), x.dtype),
)


def max_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return `max_pool2d` of sequences (batch, channels, length).

    Examples
    --------
    >>> nbt.nn.functional.max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2)
    Tensor([[3., 2.]])
    """
    return _greatest(_Planes.of(input, 1, "max_pool1d"), kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the greatest element of each window of the images (batch, channels, height, width), or NaN.

    By default windows lie side by side. With `ceil_mode`, the last may run past the end. Among ties, the
    first element gets the gradient.

    Examples
    --------
    >>> nbt.nn.functional.max_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 2)
    Tensor([[[5., 7.]]])
    """
    return _greatest(_Planes.of(input, 2, "max_pool2d"), kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return `avg_pool2d` of sequences (batch, channels, length).

    Examples
    --------
    >>> nbt.nn.functional.avg_pool1d([[1.0, 3.0, 2.0, 0.0]], 2)
    Tensor([[2., 1.]])
    """
    planes = _Planes.of(input, 1, "avg_pool1d")
    return _averages(planes, planes.covers(kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


def avg_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each of the windows of `max_pool2d`. Padding counts as zeros, or not at all.

    Examples
    --------
    >>> nbt.nn.functional.avg_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 2)
    Tensor([[[2.5, 4.5]]])
    """
    planes = _Planes.of(input, 2, "avg_pool2d")
    return _averages(planes, planes.covers(kernel_size, stride, padding, 1, ceil_mode), count_include_pad)


def adaptive_avg_pool1d(input: TensorLike, output_size: Sizes) -> Tensor:
    """Return `adaptive_avg_pool2d` of sequences (batch, channels, length).

    Examples
    --------
    >>> nbt.nn.functional.adaptive_avg_pool1d([[1.0, 3.0, 8.0]], 2)
    Tensor([[2. , 5.5]])
    """
    return _adapted(_Planes.of(input, 1, "adaptive_avg_pool1d"), output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: Sizes) -> Tensor:
    """Return the means of so many windows, spread evenly over each image.

    Examples
    --------
    >>> nbt.nn.functional.adaptive_avg_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 1)
    Tensor([[[3.5]]])
    """
    return _adapted(_Planes.of(input, 2, "adaptive_avg_pool2d"), output_size)


class _Planes(NamedTuple):
    """An input as (planes, height, width), and what its result should be like."""

    x: Tensor
    leading: Shape
    axes: int
    dtype: DType
    op: str

    @staticmethod
    def of(input: TensorLike, axes: int, op: str) -> _Planes:
        (x,), dtype = floats(op, input)
        require_images(x, axes, op)
        leading = x.shape[:-axes]
        return _Planes(x.reshape(math.prod(leading), *(1, *x.shape[-axes:])[-2:]), leading, axes, dtype, op)

    def pair(self, value: Sizes, what: str, least: int = 1) -> Shape:
        return (least, *sizes(value, self.axes, what, self.op, least))[-2:]

    def covers(
        self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
    ) -> list[_Cover]:
        steps = self.pair(size, "kernel_size"), self.pair(size if stride is None else stride, "stride")
        columns = self.x.shape[1:], *steps, self.pair(padding, "padding", 0), self.pair(dilation, "dilation")
        return [_sliding(*numbers, bool(ceil), self.op) for numbers in zip(*columns, strict=True)]

    def restored(self, out: Tensor) -> Tensor:
        return narrowed(out.reshape(*self.leading, *out.shape[-self.axes :]), self.dtype)


def _greatest(
    planes: _Planes, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Tensor:
    tables, adjoint, _, windows = zip(*planes.covers(size, stride, padding, dilation, ceil), strict=True)
    return planes.restored(
        apply_several(_PEAKS, planes.x, tables=tables, windows=windows, adjoint=adjoint)[0]
    )


def _averages(planes: _Planes, covers: list[_Cover], with_padding: bool) -> Tensor:
    tables, adjoint, *_ = zip(*covers, strict=True)
    counts = np.outer(*(cover.padded if with_padding else cover.table[:, 1] for cover in covers))
    return planes.restored(
        apply(_SUM, planes.x, tables=tables, adjoint=adjoint) / counts.astype(planes.x.dtype)
    )


def _adapted(planes: _Planes, output_size: Sizes) -> Tensor:
    counts = planes.pair(output_size, "output_size")
    covers = [_adaptive(*pair, planes.op) for pair in zip(planes.x.shape[1:], counts, strict=True)]
    if counts == (1, 1):
        return planes.restored(planes.x.mean((1, 2), keepdims=True))
    return _averages(planes, covers, False)
