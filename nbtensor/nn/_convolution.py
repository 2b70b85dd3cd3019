"""Convolutional layers."""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import DTypeLike

from nbtensor._base import shapes
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.repetition import pad
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import uniform_parameter
from nbtensor.nn.functional._arguments import Sizes, as_sizes, require_images
from nbtensor.nn.functional._convolution import Padding, pad_widths
from nbtensor.nn.functional._transposed_convolution import min_output_sizes

# The mode of `pad` for each `padding_mode`.
PAD_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def _channels(inputs: int, outputs: int, groups: int, op: str) -> shapes.Shape:
    counts = shapes.as_shape((inputs, outputs, groups), op)
    if not groups or inputs % groups or outputs % groups:
        raise ValueError(f"{op}: groups={groups} must divide in_channels={inputs} and out_channels={outputs}")
    return counts


class _Convolution(Module):
    _axes: int
    _repr_fields = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "bias",
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        op, axes = type(self).__name__, self._axes
        self.in_channels, self.out_channels, self.groups = _channels(in_channels, out_channels, groups, op)
        if padding_mode not in PAD_MODES:
            raise ValueError(
                f"{op}: padding_mode must be one of {', '.join(map(repr, PAD_MODES))}, not {padding_mode!r}"
            )
        self.padding_mode = padding_mode
        self.kernel_size = as_sizes(kernel_size, axes, "kernel_size", op)
        self.stride = as_sizes(stride, axes, "stride", op)
        self.dilation = as_sizes(dilation, axes, "dilation", op)
        self.padding = padding if isinstance(padding, str) else as_sizes(padding, axes, "padding", op, 0)
        self._pad_widths()  # validates the padding
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = uniform_parameter(shape, math.prod(shape[1:]), device, dtype)
        self.bias = uniform_parameter(shape[:1], math.prod(shape[1:]), device, dtype) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        padding: Padding = self.padding
        if self.padding_mode != "zeros":
            x = as_tensor(input, type(self).__name__, self.weight.device)
            require_images(x, self._axes, type(self).__name__)
            widths = [(0, 0)] * (x.ndim - self._axes) + self._pad_widths()
            input = pad(x, widths, PAD_MODES[self.padding_mode])
            padding = 0
        convolve = functional.conv1d if self._axes == 1 else functional.conv2d
        return convolve(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def _pad_widths(self) -> list[tuple[int, int]]:
        return pad_widths(self.padding, self.kernel_size, self.stride, self.dilation, type(self).__name__)


class Conv1d(_Convolution):
    """A 1-D convolution over inputs of shape (batch, channels, length).

    The parameters are those of `Conv2d`.

    Examples
    --------
    >>> nbt.nn.Conv1d(3, 8, 5)(nbt.ones((2, 3, 20), nbt.float32)).shape
    (2, 8, 16)
    """

    _axes = 1


class Conv2d(_Convolution):
    """A 2-D convolution over inputs of shape (batch, channels, height, width).

    `weight` and `bias` are initialized uniformly within ``1 / sqrt(fan_in)`` of zero, where `fan_in` is the
    number of elements in one filter.

    Parameters
    ----------
    in_channels, out_channels
        The number of channels in the input and in the output.
    kernel_size
        The size of the kernel, as one integer or as (height, width).
    stride, padding, dilation, groups
        See `functional.conv2d`.
    bias
        Whether to add a learnable bias.
    padding_mode
        "zeros", "reflect", "replicate" or "circular".
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> nbt.nn.Conv2d(3, 8, 3, stride=2, padding=1)(nbt.ones((2, 3, 8, 8), nbt.float32)).shape
    (2, 8, 4, 4)
    """

    _axes = 2


class _TransposedConvolution(Module):
    _axes: int
    _repr_fields = (*_Convolution._repr_fields, "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        op, axes = type(self).__name__, self._axes
        self.in_channels, self.out_channels, self.groups = _channels(in_channels, out_channels, groups, op)
        if padding_mode != "zeros":
            raise ValueError(f"{op}: padding_mode must be 'zeros', not {padding_mode!r}")
        self.padding_mode = padding_mode
        self.kernel_size = as_sizes(kernel_size, axes, "kernel_size", op)
        self.stride = as_sizes(stride, axes, "stride", op)
        self.dilation = as_sizes(dilation, axes, "dilation", op)
        self.padding = as_sizes(padding, axes, "padding", op, 0)
        self.output_padding = as_sizes(output_padding, axes, "output_padding", op, 0)
        shape = in_channels, out_channels // groups, *self.kernel_size
        self.weight = uniform_parameter(shape, math.prod(shape[1:]), device, dtype)
        self.bias = uniform_parameter((out_channels,), math.prod(shape[1:]), device, dtype) if bias else None

    def forward(self, input: TensorLike, output_size: Sizes | None = None) -> Tensor:
        """Apply the transposed convolution.

        `output_size` overrides `output_padding`. It is the output's whole shape, or its spatial sizes.
        """
        x = as_tensor(input, type(self).__name__, self.weight.device)
        extra = self.output_padding if output_size is None else self._padding_for(x, output_size)
        convolve = functional.conv_transpose1d if self._axes == 1 else functional.conv_transpose2d
        return convolve(
            x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _padding_for(self, x: Tensor, output_size: Sizes) -> list[int]:
        op, axes = type(self).__name__, self._axes
        require_images(x, axes, op)
        wanted = shapes.as_ints(output_size, "output_size", op)
        smallest = min_output_sizes(
            x.shape[-axes:], self.kernel_size, self.stride, self.padding, self.dilation
        )
        largest = tuple(size + step - 1 for size, step in zip(smallest, self.stride, strict=True))
        if len(wanted) not in (axes, x.ndim) or not all(
            low <= size <= high for low, size, high in zip(smallest, wanted[-axes:], largest, strict=True)
        ):
            raise ValueError(
                f"{op}: for an input of shape {x.shape}, output_size must be from {smallest} to {largest}, "
                f"not {output_size!r}"
            )
        return [size - low for size, low in zip(wanted[-axes:], smallest, strict=True)]


class ConvTranspose1d(_TransposedConvolution):
    """A 1-D transposed convolution over inputs of shape (batch, channels, length).

    The parameters are those of `ConvTranspose2d`.

    Examples
    --------
    >>> nbt.nn.ConvTranspose1d(8, 3, 5)(nbt.ones((2, 8, 16), nbt.float32)).shape
    (2, 3, 20)
    """

    _axes = 1


class ConvTranspose2d(_TransposedConvolution):
    """A 2-D transposed convolution over inputs of shape (batch, channels, height, width).

    `weight` and `bias` are initialized uniformly within ``1 / sqrt(n)`` of zero, where `n` is ``out_channels
    / groups`` times the kernel's area.

    Parameters
    ----------
    in_channels, out_channels
        The number of channels in the input and in the output.
    kernel_size
        The size of the kernel, as one integer or as (height, width).
    stride, padding, output_padding, groups, dilation
        See `functional.conv_transpose2d`. A call may pass `output_size` to override `output_padding`.
    bias
        Whether to add a learnable bias.
    padding_mode
        Only "zeros" is supported.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> layer, x = nbt.nn.ConvTranspose2d(8, 3, 3, stride=2, padding=1), nbt.ones((2, 8, 4, 4), nbt.float32)
    >>> layer(x).shape, layer(x, output_size=(8, 8)).shape
    ((2, 3, 7, 7), (2, 3, 8, 8))
    """

    _axes = 2
