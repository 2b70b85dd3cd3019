"""Transposed convolution, which is the gradient of a convolution with respect to its input."""

from __future__ import annotations

import math
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike
from nbtensor._kernels.layout import SlidingWindow
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import (
    Sizes,
    as_floats,
    as_sizes,
    as_type,
    require_images,
    require_shape,
)
from nbtensor.nn.functional._convolution import INPUT_GRADIENT, apply_to_images


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a 1-D transposed convolution to an input of shape (batch, channels, length).

    `weight` has shape (in_channels, out_channels / groups, kernel_size). The other parameters are those of
    `conv_transpose2d`.

    Examples
    --------
    >>> nbt.nn.functional.conv_transpose1d([[1.0, 10.0]], [[[1.0, 2.0, 3.0]]], stride=2)
    Tensor([[ 1.,  2., 13., 20., 30.]])
    """
    return _convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """Apply a 2-D transposed convolution to an input of shape (batch, channels, height, width).

    This is the gradient of `conv2d` with respect to its input, and is sometimes called a deconvolution. Each
    output size is ``(size - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1``.

    Parameters
    ----------
    weight
        The filters, of shape (in_channels, out_channels / groups, kernel_height, kernel_width).
    bias
        An optional bias of shape (out_channels,).
    stride, dilation, groups
        Those of the corresponding `conv2d`. The stride is the upsampling factor.
    padding
        The padding of the corresponding `conv2d`. This much is cropped from each side of the output.
    output_padding
        Extra size at the end of each output axis, which selects among the sizes that `conv2d` maps to the
        size of `input`. It must be less than the stride or the dilation.

    Examples
    --------
    >>> nbt.nn.functional.conv_transpose2d([[[1.0, 2.0]]], nbt.ones((1, 1, 2, 2)), stride=2)
    Tensor([[[1., 1., 2., 2.],
             [1., 1., 2., 2.]]])
    """
    return _convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def min_output_sizes(lengths: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    """Return the output's spatial sizes when `output_padding` is 0."""
    return tuple(
        (length - 1) * step + (size - 1) * spacing + 1 - 2 * crop
        for length, size, step, crop, spacing in zip(lengths, kernel, stride, padding, dilation, strict=True)
    )


def _convolve_transposed(
    axes: int, input: Any, weight: Any, bias: Any,
    stride: Sizes, padding: Sizes, output_padding: Sizes, groups: int, dilation: Sizes,
) -> Tensor:  # fmt: skip
    op = f"conv_transpose{axes}d"
    (x, weight, bias), dtype = as_floats(op, input, weight, bias)
    require_images(x, axes, op)
    groups, channels, kernel = shapes.as_int(groups, "groups", op), x.shape[-axes - 1], weight.shape[2:]
    if groups < 1 or len(kernel) != axes or 0 in kernel or len(weight) != channels or channels % groups:
        raise ValueError(
            f"{op}: a weight of shape {weight.shape} in {groups} groups does not fit an input of shape "
            f"{x.shape}; it must have shape (in_channels, out_channels / groups) followed by {axes} kernel "
            "sizes, and groups must divide in_channels"
        )
    outputs = weight.shape[1] * groups
    require_shape(bias, (outputs,), "the bias", op)
    strides, dilations = as_sizes(stride, axes, "stride", op), as_sizes(dilation, axes, "dilation", op)
    paddings = as_sizes(padding, axes, "padding", op, 0)
    extras = as_sizes(output_padding, axes, "output_padding", op, 0)
    if any(
        extra >= max(step, spacing) for extra, step, spacing in zip(extras, strides, dilations, strict=True)
    ):
        raise ValueError(
            f"{op}: output_padding {extras} must be less than the stride {strides} "
            f"or the dilation {dilations}"
        )
    lengths = x.shape[-axes:]
    smallest = min_output_sizes(lengths, kernel, strides, paddings, dilations)
    output_sizes = [size + extra for size, extra in zip(smallest, extras, strict=True)]
    if min(*output_sizes, *lengths) < 1:
        raise ValueError(f"{op}: an input of shape {x.shape} with padding {paddings} gives an empty output")
    if max(groups, *lengths, *dilations) == 1 and not any(paddings + extras):
        return as_type(_from_one_pixel(x, weight, bias), dtype)
    windows = [*map(SlidingWindow, kernel, strides, dilations, (-crop for crop in paddings))]
    return as_type(
        apply_to_images(INPUT_GRADIENT, x, weight, bias, windows, groups, (outputs, *output_sizes)), dtype
    )


def _from_one_pixel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Use a matrix product for a 1 x 1 input, as in a GAN, where windows would be mostly padding."""
    axes = weight.ndim - 2
    batch, filters = x.shape[: -axes - 1], weight.reshape(len(weight), math.prod(weight.shape[1:]))
    out = (x.reshape(x.shape[:-axes]) @ filters).reshape(*batch, *weight.shape[1:])
    return out if bias is None else out + bias.reshape(len(bias), *[1] * axes)
