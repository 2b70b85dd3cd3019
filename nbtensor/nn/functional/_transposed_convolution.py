"""Transposed convolution, which is the gradient of a convolution by its input."""

from __future__ import annotations

import math
from typing import Any

from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike
from nbtensor._kernels.layout import Window
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, floats, narrowed, require_images, require_shape, sizes
from nbtensor.nn.functional._convolution import TO_INPUT, over_images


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
    """Return `conv_transpose2d` of sequences (batch, channels, length), with a `weight` of three axes.

    Examples
    --------
    >>> nbt.nn.functional.conv_transpose1d([[1.0, 10.0]], [[[1.0, 2.0, 3.0]]], stride=2)
    Tensor([[ 1.,  2., 13., 20., 30.]])
    """
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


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
    """Return the transpose of `conv2d`: each pixel of (batch, channels, height, width) adds in its filters.

    Parameters
    ----------
    weight
        Of shape (channels, outputs / groups, rows, columns).
    stride, dilation
        The steps in the result between the filters of neighbouring pixels, and between the elements of one.
    padding
        Cut from each side of the result.
    output_padding
        Added to the end of each axis, to choose among the sizes that `conv2d` takes to that of `input`. It
        must be less than the stride or the dilation.

    Examples
    --------
    >>> nbt.nn.functional.conv_transpose2d([[[1.0, 2.0]]], nbt.ones((1, 1, 2, 2)), stride=2)
    Tensor([[[1., 1., 2., 2.],
             [1., 1., 2., 2.]]])
    """
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def least_sizes(lengths: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> Shape:
    """Of the result, with no `output_padding`."""
    return tuple(
        (length - 1) * step + (size - 1) * gap + 1 - 2 * cut
        for length, size, step, cut, gap in zip(lengths, kernel, stride, padding, dilation, strict=True)
    )


def _transposed(
    axes: int, input: Any, weight: Any, bias: Any,
    stride: Sizes, padding: Sizes, output_padding: Sizes, groups: int, dilation: Sizes,
) -> Tensor:  # fmt: skip
    op = f"conv_transpose{axes}d"
    (x, weight, bias), dtype = floats(op, input, weight, bias)
    require_images(x, axes, op)
    groups, channels, kernel = shapes.as_int(groups, "groups", op), x.shape[-axes - 1], weight.shape[2:]
    if groups < 1 or len(kernel) != axes or 0 in kernel or len(weight) != channels or channels % groups:
        raise ValueError(
            f"{op}: a weight of shape {weight.shape} in {groups} groups does not fit an input of shape "
            f"{x.shape}; it needs (channels, outputs / groups) and {axes} more sizes"
        )
    outputs = weight.shape[1] * groups
    require_shape(bias, (outputs,), "the bias", op)
    steps, gaps = sizes(stride, axes, "stride", op), sizes(dilation, axes, "dilation", op)
    cuts, extras = (
        sizes(padding, axes, "padding", op, 0),
        sizes(output_padding, axes, "output_padding", op, 0),
    )
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps, strict=True)):
        raise ValueError(
            f"{op}: output_padding {extras} must be less than the stride {steps} or the dilation {gaps}"
        )
    lengths = x.shape[-axes:]
    least = least_sizes(lengths, kernel, steps, cuts, gaps)
    results = [size + extra for size, extra in zip(least, extras, strict=True)]
    if min(*results, *lengths) < 1:
        raise ValueError(f"{op}: an input of shape {x.shape} with padding {cuts} leaves no result")
    if max(groups, *lengths, *gaps) == 1 and not any(cuts + extras):
        return narrowed(_from_one_pixel(x, weight, bias), dtype)
    windows = [*map(Window, kernel, steps, gaps, (-cut for cut in cuts))]
    return narrowed(over_images(TO_INPUT, x, weight, bias, windows, groups, (outputs, *results)), dtype)


def _from_one_pixel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A matrix product, as in the first layer of a generator. Windows would lie mostly over padding."""
    axes = weight.ndim - 2
    batch, filters = x.shape[: -axes - 1], weight.reshape(len(weight), math.prod(weight.shape[1:]))
    out = (x.reshape(x.shape[:-axes]) @ filters).reshape(*batch, *weight.shape[1:])
    return out if bias is None else out + bias.reshape(len(bias), *[1] * axes)
