"""Max and average pooling.

Kernels take each axis as a table, with a row for each output: the first input in its window, and the count.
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
from nbtensor._kernels.layout import SlidingWindow
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, as_floats, as_sizes, as_type, require_images


class _AxisWindows(NamedTuple):
    """The windows along one axis."""

    table: Array
    adjoint: Array  # the same table for each input, of the windows that may contain it
    padded: Array  # the size of each window, including padding
    window: SlidingWindow | None = None  # None for adaptive pooling, whose windows are irregular


@functools.lru_cache(maxsize=256)
def _sliding_windows(
    length: int, size: int, stride: int, padding: int, dilation: int, ceil: bool, op: str
) -> _AxisWindows:
    span = (size - 1) * dilation + 1
    if 2 * padding > span:
        raise ValueError(f"{op}: padding of {padding} is more than half of a window of {span}")
    round_up = stride - 1 if ceil else 0
    count = (length + 2 * padding - span + round_up) // stride + 1
    starts = np.arange(count) * stride - padding
    starts = starts[starts < length]
    firsts = np.where(starts < 0, starts % dilation, starts)
    counts = -((firsts - np.minimum(starts + span, length)) // dilation)
    if count < 1 or not length or counts.min() < 1:
        raise ValueError(f"{op}: an axis of size {length} is too short for windows that span {span}")
    padded = np.minimum(starts + span, length + padding) - starts
    return _AxisWindows(
        np.stack([firsts, counts], 1),
        _adjoint(starts, starts + span, length),
        padded,
        SlidingWindow(size, stride, dilation, -padding),
    )


@functools.lru_cache(maxsize=256)
def _adaptive_windows(length: int, count: int, op: str) -> _AxisWindows:
    if not length:
        raise ValueError(f"{op}: cannot average an axis with no elements")
    starts, stops = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    return _AxisWindows(
        np.stack([starts, stops - starts], 1), _adjoint(starts, stops, length), stops - starts
    )


def _adjoint(starts: Array, stops: Array, length: int) -> Array:
    first, stop = (np.searchsorted(ends, np.arange(length), "right") for ends in (stops, starts))
    return np.stack([first, stop - first], 1)


def _gather_maxima(kernels: Any, x: Array, indices: Array, *, adjoint: list[Array]) -> Array:
    flat = kernels.elementwise.contiguous(x).reshape((len(x), x.shape[1] * x.shape[2]))
    return kernels.index.gather(flat, 0, [targets.arange(len(x), x.device)[:, None, None], indices])


def _unpool(kernels: Any, cotangent: Array, indices: Array, *, adjoint: list[Array]) -> Array:
    return kernels.pooling.scatter_to_maxima(kernels.elementwise.contiguous(cotangent), indices, adjoint)


def _sum_pool(kernels: Any, x: Array, *, tables: list[Array], adjoint: list[Array]) -> Array:
    return kernels.pooling.sums(kernels.elementwise.contiguous(x), tables)


def _max_pool(kernels: Any, x: Array, *, tables: list[Array], windows: Any, adjoint: list[Array]) -> Any:
    return kernels.pooling.maxima(kernels.elementwise.contiguous(x), tables, windows)


def _output_shape(x: Array, tables: list[Array]) -> Shape:
    return len(x), *map(len, tables)


def _max_pool_rule(g: Tensor, indices: Tensor, adjoint: list[Array]) -> Tensor:
    return apply(_UNPOOL, g, indices, adjoint=adjoint)


_MAX_POOL = Primitive(
    "max_pool",
    _max_pool,
    _max_pool_rule,
    results=("maxima", "indices"),
    auxiliary=True,
    shape=lambda x, *, tables, **_: [
        (_output_shape(x, tables), x.dtype),
        (_output_shape(x, tables), np.dtype(np.int64)),
    ],
)
_GATHER_MAXIMA = Primitive(
    "max_pool", _gather_maxima, _max_pool_rule, shape=lambda x, indices, *, adjoint: (indices.shape, x.dtype)
)
_UNPOOL: Primitive = Primitive(
    "max_pool",
    _unpool,
    lambda g, indices, adjoint: apply(_GATHER_MAXIMA, g, indices, adjoint=adjoint),
    shape=lambda x, indices, *, adjoint: (_output_shape(x, adjoint), x.dtype),
)
_SUM_POOL: Primitive = Primitive(
    "avg_pool",
    _sum_pool,
    lambda g, tables, adjoint: apply(_SUM_POOL, g, tables=adjoint, adjoint=tables),
    shape=lambda x, *, tables, adjoint: (_output_shape(x, tables), x.dtype),
)


def max_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Apply 1-D max pooling to an input of shape (batch, channels, length).

    The parameters are those of `max_pool2d`.

    Examples
    --------
    >>> nbt.nn.functional.max_pool1d([[1.0, 3.0, 2.0, 0.0]], 2)
    Tensor([[3., 2.]])
    """
    return _maxima(_Planes.of(input, 1, "max_pool1d"), kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Apply 2-D max pooling to an input of shape (batch, channels, height, width).

    A window that contains NaN gives NaN. Among tied maxima, the first gets the gradient.

    Parameters
    ----------
    kernel_size
        The size of the window, as one integer or as (height, width). The next three take the same forms.
    stride
        The step between windows. The default is `kernel_size`.
    padding
        Implicit padding on both sides, which is never the maximum. It is at most half of the window.
    dilation
        The spacing between the elements of a window.
    ceil_mode
        Round the output size up instead of down, so that the last window may run past the end.

    Examples
    --------
    >>> nbt.nn.functional.max_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 2)
    Tensor([[[5., 7.]]])
    """
    return _maxima(_Planes.of(input, 2, "max_pool2d"), kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Apply 1-D average pooling to an input of shape (batch, channels, length).

    The parameters are those of `avg_pool2d`.

    Examples
    --------
    >>> nbt.nn.functional.avg_pool1d([[1.0, 3.0, 2.0, 0.0]], 2)
    Tensor([[2., 1.]])
    """
    planes = _Planes.of(input, 1, "avg_pool1d")
    return _averages(
        planes, planes.axis_windows(kernel_size, stride, padding, 1, ceil_mode), count_include_pad
    )


def avg_pool2d(
    input: TensorLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Apply 2-D average pooling to an input of shape (batch, channels, height, width).

    The windows are those of `max_pool2d`. With `count_include_pad`, padding counts as zeros in the average.
    Otherwise it is left out.

    Examples
    --------
    >>> nbt.nn.functional.avg_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 2)
    Tensor([[[2.5, 4.5]]])
    """
    planes = _Planes.of(input, 2, "avg_pool2d")
    return _averages(
        planes, planes.axis_windows(kernel_size, stride, padding, 1, ceil_mode), count_include_pad
    )


def adaptive_avg_pool1d(input: TensorLike, output_size: Sizes) -> Tensor:
    """Average-pool an input of shape (batch, channels, length) to a length of `output_size`.

    Examples
    --------
    >>> nbt.nn.functional.adaptive_avg_pool1d([[1.0, 3.0, 8.0]], 2)
    Tensor([[2. , 5.5]])
    """
    return _adaptive_averages(_Planes.of(input, 1, "adaptive_avg_pool1d"), output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: Sizes) -> Tensor:
    """Average-pool an input of shape (batch, channels, height, width) to `output_size`.

    `output_size` is one integer or (height, width). The windows are spread evenly over each image.

    Examples
    --------
    >>> nbt.nn.functional.adaptive_avg_pool2d(nbt.arange(8.0).reshape(1, 2, 4), 1)
    Tensor([[[3.5]]])
    """
    return _adaptive_averages(_Planes.of(input, 2, "adaptive_avg_pool2d"), output_size)


class _Planes(NamedTuple):
    """An input reshaped to (planes, height, width), with what is needed to restore the result's shape."""

    x: Tensor
    leading: Shape
    axes: int
    dtype: DType
    op: str

    @staticmethod
    def of(input: TensorLike, axes: int, op: str) -> _Planes:
        (x,), dtype = as_floats(op, input)
        require_images(x, axes, op)
        leading = x.shape[:-axes]
        height = x.shape[-2] if axes == 2 else 1
        return _Planes(x.reshape(math.prod(leading), height, x.shape[-1]), leading, axes, dtype, op)

    def pair(self, value: Sizes, what: str, least: int = 1) -> Shape:
        """Return `value` for the height and the width. For a 1-D op, the height gets the minimum, `least`."""
        return (least, *as_sizes(value, self.axes, what, self.op, least))[-2:]

    def axis_windows(
        self, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
    ) -> list[_AxisWindows]:
        steps = self.pair(size, "kernel_size"), self.pair(size if stride is None else stride, "stride")
        columns = self.x.shape[1:], *steps, self.pair(padding, "padding", 0), self.pair(dilation, "dilation")
        return [_sliding_windows(*numbers, bool(ceil), self.op) for numbers in zip(*columns, strict=True)]

    def restore(self, out: Tensor) -> Tensor:
        return as_type(out.reshape(*self.leading, *out.shape[-self.axes :]), self.dtype)


def _maxima(
    planes: _Planes, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Tensor:
    tables, adjoint, _, windows = zip(
        *planes.axis_windows(size, stride, padding, dilation, ceil), strict=True
    )
    return planes.restore(
        apply_several(_MAX_POOL, planes.x, tables=tables, windows=windows, adjoint=adjoint)[0]
    )


def _averages(planes: _Planes, axis_windows: list[_AxisWindows], with_padding: bool) -> Tensor:
    tables, adjoint, *_ = zip(*axis_windows, strict=True)
    counts = np.outer(*(windows.padded if with_padding else windows.table[:, 1] for windows in axis_windows))
    return planes.restore(
        apply(_SUM_POOL, planes.x, tables=tables, adjoint=adjoint) / counts.astype(planes.x.dtype)
    )


def _adaptive_averages(planes: _Planes, output_size: Sizes) -> Tensor:
    counts = planes.pair(output_size, "output_size")
    axis_windows = [
        _adaptive_windows(*pair, planes.op) for pair in zip(planes.x.shape[1:], counts, strict=True)
    ]
    if counts == (1, 1):
        return planes.restore(planes.x.mean((1, 2), keepdims=True))
    return _averages(planes, axis_windows, False)
