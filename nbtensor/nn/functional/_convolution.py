"""Convolution, and its two gradients. The three are each other's derivatives, so any order works."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np

from nbtensor._base import shapes as shape_checks
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike
from nbtensor._kernels.layout import Window
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, floats, narrowed, require_images, require_shape, sizes

Padding: TypeAlias = Sizes | Literal["valid", "same"]
Windows: TypeAlias = tuple[Window, Window]


def _grouped(weight: Array, groups: int) -> Array:
    return weight.reshape((groups, len(weight) // groups, *weight.shape[1:]))


def _cleared(kernels: Any, out: Array, *bias: Array) -> Array:
    return kernels.elementwise.assign(out, bias[0][:, None, None] if bias else np.zeros((), out.dtype))


def _forward(
    kernels: Any, x: Array, weight: Array, *bias: Array, windows: Windows, groups: int, shape: Shape
) -> Array:
    out = targets.empty(shape, x.dtype, x.device)
    if out.size and x.size:
        kernels.convolution.correlate(x, _grouped(weight, groups), bias[0] if bias else None, windows, out)
        return out
    return _cleared(kernels, out, *bias)


def _to_input(
    kernels: Any, pull: Array, weight: Array, *bias: Array, windows: Windows, groups: int, shape: Shape
) -> Array:
    out = targets.empty(shape, pull.dtype, pull.device)
    if not (out.size and pull.size):
        return _cleared(kernels, out, *bias)
    kernels.convolution.correlate_transposed(
        pull, _grouped(weight, groups), bias[0] if bias else None, windows, out
    )
    return out


def _to_weight(kernels: Any, x: Array, pull: Array, *, windows: Windows, groups: int, shape: Shape) -> Array:
    if not (x.size and pull.size):
        return _cleared(kernels, targets.empty(shape, x.dtype, x.device))
    return kernels.convolution.weight_gradient(x, pull, windows, groups).reshape(shape)


def _apply(primitive: Primitive, a: Tensor, b: Tensor, windows: Windows, groups: int, shape: Shape) -> Tensor:
    return apply(primitive, a, b, windows=windows, groups=groups, shape=shape)


def _shape(x: Array, *_: Array, shape: Shape, **__: Any) -> tuple[Shape, np.dtype[Any]]:
    return shape, x.dtype


_FORWARD: Primitive = Primitive(
    "conv",
    _forward,
    lambda g, weight, windows, groups, shapes: _apply(TO_INPUT, g, weight, windows, groups, shapes[0]),
    lambda g, x, windows, groups, shapes: _apply(_TO_WEIGHT, x, g, windows, groups, shapes[1]),
    lambda g: g.sum((0, 2, 3)),
    shape=_shape,
)
TO_INPUT: Primitive = Primitive(
    "conv",
    _to_input,
    lambda g, weight, windows, groups, shapes: _apply(_FORWARD, g, weight, windows, groups, shapes[0]),
    lambda g, pull, windows, groups, shapes: _apply(_TO_WEIGHT, g, pull, windows, groups, shapes[1]),
    lambda g: g.sum((0, 2, 3)),
    shape=_shape,
)
_TO_WEIGHT: Primitive = Primitive(
    "conv",
    _to_weight,
    lambda g, pull, windows, groups, shapes: _apply(TO_INPUT, pull, g, windows, groups, shapes[0]),
    lambda g, x, windows, groups, shapes: _apply(_FORWARD, x, g, windows, groups, shapes[1]),
    shape=_shape,
)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Return `conv2d` of sequences (batch, channels, length), with a `weight` of three axes.

    Examples
    --------
    >>> nbt.nn.functional.conv1d([[1.0, 4.0, 9.0]], [[[-1.0, 1.0]]])
    Tensor([[3., 5.]])
    """
    return _convolved(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Return the products of each filter with each window of the images (batch, channels, height, width).

    Parameters
    ----------
    weight
        Of shape (filters, channels / groups, rows, columns). It is not flipped.
    stride, dilation
        The steps between windows, and between the elements of one.
    padding
        Zeros on each side. "same" keeps the size, and needs a stride of 1.
    groups
        Channels and filters are cut into so many groups, each of which meets only its own.

    Examples
    --------
    >>> nbt.nn.functional.conv2d(nbt.ones((1, 2, 3)), nbt.ones((1, 1, 3, 3)), padding="same")
    Tensor([[[4., 6., 4.],
             [4., 6., 4.]]])
    """
    return _convolved(2, input, weight, bias, stride, padding, dilation, groups)


def margins(
    padding: Padding, kernel: Shape, stride: Shape, dilation: Shape, op: str
) -> list[tuple[int, int]]:
    """Before and after each axis."""
    if not isinstance(padding, str):
        return [(size, size) for size in sizes(padding, len(kernel), "padding", op, 0)]
    if padding not in ("valid", "same") or (padding == "same" and max(stride) > 1):
        raise ValueError(
            f"{op}: padding may be sizes, 'valid', or with a stride of 1 'same', not {padding!r}"
        )
    totals = [(size - 1) * step * (padding == "same") for size, step in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _convolved(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    op = f"conv{axes}d"
    (x, weight, bias), dtype = floats(op, input, weight, bias)
    require_images(x, axes, op)
    groups, channels, kernel = shape_checks.as_int(groups, "groups", op), x.shape[-axes - 1], weight.shape[2:]
    if (
        groups < 1
        or len(kernel) != axes
        or 0 in kernel
        or len(weight) % groups
        or weight.shape[1] * groups != channels
    ):
        raise ValueError(
            f"{op}: a weight of shape {weight.shape} in {groups} groups does not fit an input of shape "
            f"{x.shape}; "
            f"it needs (filters, channels / groups) and {axes} more sizes"
        )
    require_shape(bias, weight.shape[:1], "the bias", op)
    strides, dilations = sizes(stride, axes, "stride", op), sizes(dilation, axes, "dilation", op)
    windows, results = [], []
    for k, (before, after) in enumerate(margins(padding, kernel, strides, dilations, op)):
        windows.append(Window(kernel[k], strides[k], dilations[k], -before))
        results.append((before + x.shape[k - axes] + after - windows[-1].span) // strides[k] + 1)
    if min(results) < 1:
        raise ValueError(
            f"{op}: a window of {kernel} with dilation {dilations} is larger than the padded {x.shape}"
        )
    return narrowed(over_images(_FORWARD, x, weight, bias, windows, groups, (len(weight), *results)), dtype)


def over_images(
    primitive: Primitive,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    windows: list[Window],
    groups: int,
    each: Shape,
) -> Tensor:
    """Apply it to sequences or images, in a batch or alone. `each` is the shape of the result for one."""
    images = x if x.ndim == weight.ndim else x[None]
    shape = len(images), *each
    if len(windows) == 1:
        images, weight, windows = images[:, :, None], weight[:, :, None], [Window(1, 1, 1, 0), *windows]
        shape = len(images), each[0], 1, each[1]
    operands = [images, weight, *[bias] * (bias is not None)]
    out = apply(primitive, *operands, windows=tuple(windows), groups=groups, shape=shape)
    return out if x.ndim == 4 else out.reshape(*x.shape[: -len(each)], *each)
