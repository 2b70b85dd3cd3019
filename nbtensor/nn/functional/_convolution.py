"""Convolution and its two gradients. Each one's derivatives are the other two, so any order works."""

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
from nbtensor._kernels.layout import SlidingWindow, SlidingWindows
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import (
    Sizes,
    as_floats,
    as_sizes,
    as_type,
    require_images,
    require_shape,
)

Padding: TypeAlias = Sizes | Literal["valid", "same"]


def _split_groups(weight: Array, groups: int) -> Array:
    return weight.reshape((groups, len(weight) // groups, *weight.shape[1:]))


def _fill_with_bias(kernels: Any, out: Array, *bias: Array) -> Array:
    """Fill `out` with the bias or with zeros, which is the convolution of an empty input."""
    return kernels.elementwise.assign(out, bias[0][:, None, None] if bias else np.zeros((), out.dtype))


def _forward(
    kernels: Any, x: Array, weight: Array, *bias: Array, windows: SlidingWindows, groups: int, shape: Shape
) -> Array:
    out = targets.empty(shape, x.dtype, x.device)
    if out.size and x.size:
        kernels.convolution.correlate(
            x, _split_groups(weight, groups), bias[0] if bias else None, windows, out
        )
        return out
    return _fill_with_bias(kernels, out, *bias)


def _input_gradient(
    kernels: Any,
    cotangent: Array,
    weight: Array,
    *bias: Array,
    windows: SlidingWindows,
    groups: int,
    shape: Shape,
) -> Array:
    out = targets.empty(shape, cotangent.dtype, cotangent.device)
    if not (out.size and cotangent.size):
        return _fill_with_bias(kernels, out, *bias)
    kernels.convolution.correlate_transposed(
        cotangent, _split_groups(weight, groups), bias[0] if bias else None, windows, out
    )
    return out


def _weight_gradient(
    kernels: Any, x: Array, cotangent: Array, *, windows: SlidingWindows, groups: int, shape: Shape
) -> Array:
    if not (x.size and cotangent.size):
        return _fill_with_bias(kernels, targets.empty(shape, x.dtype, x.device))
    return kernels.convolution.weight_gradient(x, cotangent, windows, groups).reshape(shape)


def _apply(
    primitive: Primitive, a: Tensor, b: Tensor, windows: SlidingWindows, groups: int, shape: Shape
) -> Tensor:
    return apply(primitive, a, b, windows=windows, groups=groups, shape=shape)


def _shape(x: Array, *_: Array, shape: Shape, **__: Any) -> tuple[Shape, np.dtype[Any]]:
    return shape, x.dtype


_CONVOLUTION: Primitive = Primitive(
    "conv",
    _forward,
    lambda g, weight, windows, groups, shapes: _apply(INPUT_GRADIENT, g, weight, windows, groups, shapes[0]),
    lambda g, x, windows, groups, shapes: _apply(_WEIGHT_GRADIENT, x, g, windows, groups, shapes[1]),
    lambda g: g.sum((0, 2, 3)),
    shape=_shape,
)
INPUT_GRADIENT: Primitive = Primitive(
    "conv",
    _input_gradient,
    lambda g, weight, windows, groups, shapes: _apply(_CONVOLUTION, g, weight, windows, groups, shapes[0]),
    lambda g, cotangent, windows, groups, shapes: _apply(
        _WEIGHT_GRADIENT, g, cotangent, windows, groups, shapes[1]
    ),
    lambda g: g.sum((0, 2, 3)),
    shape=_shape,
)
_WEIGHT_GRADIENT: Primitive = Primitive(
    "conv",
    _weight_gradient,
    lambda g, cotangent, windows, groups, shapes: _apply(
        INPUT_GRADIENT, cotangent, g, windows, groups, shapes[0]
    ),
    lambda g, x, windows, groups, shapes: _apply(_CONVOLUTION, x, g, windows, groups, shapes[1]),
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
    """Apply a 1-D convolution to an input of shape (batch, channels, length).

    `weight` has shape (out_channels, in_channels / groups, kernel_size). The other parameters are those of
    `conv2d`.

    Examples
    --------
    >>> nbt.nn.functional.conv1d([[1.0, 4.0, 9.0]], [[[-1.0, 1.0]]])
    Tensor([[3., 5.]])
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Apply a 2-D convolution to an input of shape (batch, channels, height, width).

    As in PyTorch, this is a cross-correlation: the kernel is not flipped. The batch axis is optional.

    Parameters
    ----------
    weight
        The filters, of shape (out_channels, in_channels / groups, kernel_height, kernel_width).
    bias
        An optional bias of shape (out_channels,).
    stride
        The step between windows, as one integer or one per spatial axis.
    padding
        The zero padding on each side. "valid" is none, and "same" keeps the size and needs a stride of 1.
    dilation
        The spacing between the elements of the kernel.
    groups
        The number of groups into which the input and output channels are split. Each output group is
        connected only to its own input group.

    Examples
    --------
    >>> nbt.nn.functional.conv2d(nbt.ones((1, 2, 3)), nbt.ones((1, 1, 3, 3)), padding="same")
    Tensor([[[4., 6., 4.],
             [4., 6., 4.]]])
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def pad_widths(
    padding: Padding, kernel: Shape, stride: Shape, dilation: Shape, op: str
) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(size, size) for size in as_sizes(padding, len(kernel), "padding", op, 0)]
    if padding not in ("valid", "same") or (padding == "same" and max(stride) > 1):
        raise ValueError(
            f"{op}: padding must be integers, 'valid', or 'same' with a stride of 1, not {padding!r}"
        )
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    totals = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _convolve(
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
    (x, weight, bias), dtype = as_floats(op, input, weight, bias)
    require_images(x, axes, op)
    groups = shape_checks.as_int(groups, "groups", op)
    channels, kernel = x.shape[-axes - 1], weight.shape[2:]
    if (
        groups < 1
        or len(kernel) != axes
        or 0 in kernel
        or len(weight) % groups
        or weight.shape[1] * groups != channels
    ):
        raise ValueError(
            f"{op}: a weight of shape {weight.shape} in {groups} groups does not fit an input of shape "
            f"{x.shape}; it must have shape (out_channels, in_channels / groups) followed by {axes} kernel "
            "sizes, and groups must divide out_channels"
        )
    require_shape(bias, weight.shape[:1], "the bias", op)
    strides, dilations = as_sizes(stride, axes, "stride", op), as_sizes(dilation, axes, "dilation", op)
    windows, output_sizes = [], []
    for k, (before, after) in enumerate(pad_widths(padding, kernel, strides, dilations, op)):
        windows.append(SlidingWindow(kernel[k], strides[k], dilations[k], -before))
        output_sizes.append((before + x.shape[k - axes] + after - windows[-1].span) // strides[k] + 1)
    if min(output_sizes) < 1:
        raise ValueError(
            f"{op}: a kernel of size {kernel} with dilation {dilations} is larger than the padded input, "
            f"whose shape before padding is {x.shape}"
        )
    return as_type(
        apply_to_images(_CONVOLUTION, x, weight, bias, windows, groups, (len(weight), *output_sizes)), dtype
    )


def apply_to_images(
    primitive: Primitive,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    windows: list[SlidingWindow],
    groups: int,
    sample_shape: Shape,
) -> Tensor:
    """Apply a 2-D primitive to 1-D or 2-D inputs, batched or not. `sample_shape` is one sample's output."""
    images = x if x.ndim == weight.ndim else x[None]
    shape = len(images), *sample_shape
    if len(windows) == 1:
        images, weight, windows = (
            images[:, :, None],
            weight[:, :, None],
            [SlidingWindow(1, 1, 1, 0), *windows],
        )
        shape = len(images), sample_shape[0], 1, sample_shape[1]
    operands = [images, weight] if bias is None else [images, weight, bias]
    out = apply(primitive, *operands, windows=tuple(windows), groups=groups, shape=shape)
    return out if x.ndim == 4 else out.reshape(*x.shape[: -len(sample_shape)], *sample_shape)
