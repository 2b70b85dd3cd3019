"""Layers without parameters: activations, dropout, pooling and reshaping."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from nbtensor._base import shapes
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn.functional._arguments import Sizes, as_fraction
from nbtensor.nn.functional._interpolation import Factors


class _Parameterless(Module):
    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in getattr(self, "__dataclass_fields__", ())
        )


class Identity(_Parameterless):
    """A placeholder layer that returns its input. Its constructor ignores any arguments."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


@dataclass(eq=False, repr=False)
class Flatten(_Parameterless):
    """Flatten the axes from `start_axis` to `end_axis` into one. The default keeps only the batch axis.

    Examples
    --------
    >>> nbt.nn.Flatten()(nbt.ones((2, 3, 8, 8))).shape
    (2, 192)
    """

    start_axis: int = 1
    end_axis: int = -1

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input, "Flatten")
        first, last = (shapes.as_axis(axis, x.ndim, "Flatten") for axis in (self.start_axis, self.end_axis))
        if first > last:
            raise ValueError(
                f"Flatten: start_axis={self.start_axis} comes after end_axis={self.end_axis} "
                f"in shape {x.shape}"
            )
        return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


@dataclass(eq=False, repr=False)
class Dropout(_Parameterless):
    """Zero each element with probability `p` during training. See `functional.dropout`.

    Examples
    --------
    >>> nbt.nn.Dropout(0.5).eval()([1.0, 2.0])
    Tensor([1., 2.])
    """

    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        as_fraction(self.p, "p", "Dropout")

    def forward(self, input: TensorLike) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)


@dataclass(eq=False, repr=False)
class ReLU(_Parameterless):
    """The rectified linear unit. See `functional.relu`."""

    inplace: bool = False

    def forward(self, input: TensorLike) -> Tensor:
        return functional.relu(input, self.inplace)


@dataclass(eq=False, repr=False)
class LeakyReLU(_Parameterless):
    """The leaky rectified linear unit. See `functional.leaky_relu`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: TensorLike) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope, self.inplace)


@dataclass(eq=False, repr=False)
class ELU(_Parameterless):
    """The exponential linear unit. See `functional.elu`."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: TensorLike) -> Tensor:
        return functional.elu(input, self.alpha, self.inplace)


@dataclass(eq=False, repr=False)
class SiLU(_Parameterless):
    """The sigmoid linear unit, also called swish. See `functional.silu`."""

    inplace: bool = False

    def forward(self, input: TensorLike) -> Tensor:
        return functional.silu(input, self.inplace)


@dataclass(eq=False, repr=False)
class GELU(_Parameterless):
    """The Gaussian error linear unit. See `functional.gelu`."""

    approximate: Literal["none", "tanh"] = "none"

    def forward(self, input: TensorLike) -> Tensor:
        return functional.gelu(input, self.approximate)


class Sigmoid(_Parameterless):
    """The logistic sigmoid, ``1 / (1 + exp(-input))``."""

    def forward(self, input: TensorLike) -> Tensor:
        return functional.sigmoid(input)


class Tanh(_Parameterless):
    """The hyperbolic tangent."""

    def forward(self, input: TensorLike) -> Tensor:
        return functional.tanh(input)


@dataclass(eq=False, repr=False)
class Softplus(_Parameterless):
    """Softplus, a smooth approximation of ReLU. See `functional.softplus`."""

    beta: float = 1.0

    def forward(self, input: TensorLike) -> Tensor:
        return functional.softplus(input, self.beta)


@dataclass(eq=False, repr=False)
class Softmax(_Parameterless):
    """Softmax along `axis`. See `functional.softmax`."""

    axis: int = -1

    def forward(self, input: TensorLike) -> Tensor:
        return functional.softmax(input, self.axis)


@dataclass(eq=False, repr=False)
class LogSoftmax(_Parameterless):
    """The logarithm of softmax along `axis`. See `functional.log_softmax`."""

    axis: int = -1

    def forward(self, input: TensorLike) -> Tensor:
        return functional.log_softmax(input, self.axis)


@dataclass(eq=False, repr=False)
class MaxPool1d(_Parameterless):
    """1-D max pooling. See `functional.max_pool1d`.

    Examples
    --------
    >>> nbt.nn.MaxPool1d(2)(nbt.ones((2, 3, 8))).shape
    (2, 3, 4)
    """

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    ceil_mode: bool = dataclasses.field(default=False, kw_only=True)

    def forward(self, input: TensorLike) -> Tensor:
        return functional.max_pool1d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


@dataclass(eq=False, repr=False)
class MaxPool2d(_Parameterless):
    """2-D max pooling. See `functional.max_pool2d`.

    Examples
    --------
    >>> nbt.nn.MaxPool2d(2)(nbt.ones((2, 3, 8, 8))).shape
    (2, 3, 4, 4)
    """

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    dilation: Sizes = 1
    ceil_mode: bool = dataclasses.field(default=False, kw_only=True)

    def forward(self, input: TensorLike) -> Tensor:
        return functional.max_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


@dataclass(eq=False, repr=False)
class AvgPool1d(_Parameterless):
    """1-D average pooling. See `functional.avg_pool1d`.

    Examples
    --------
    >>> nbt.nn.AvgPool1d(2)(nbt.ones((2, 3, 8))).shape
    (2, 3, 4)
    """

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, input: TensorLike) -> Tensor:
        return functional.avg_pool1d(
            input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


@dataclass(eq=False, repr=False)
class AvgPool2d(_Parameterless):
    """2-D average pooling. See `functional.avg_pool2d`.

    Examples
    --------
    >>> nbt.nn.AvgPool2d(2)(nbt.ones((2, 3, 8, 8))).shape
    (2, 3, 4, 4)
    """

    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, input: TensorLike) -> Tensor:
        return functional.avg_pool2d(
            input, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


@dataclass(eq=False, repr=False)
class AdaptiveAvgPool1d(_Parameterless):
    """1-D average pooling to a given output size. See `functional.adaptive_avg_pool1d`.

    Examples
    --------
    >>> nbt.nn.AdaptiveAvgPool1d(1)(nbt.ones((2, 3, 8))).shape
    (2, 3, 1)
    """

    output_size: Sizes

    def forward(self, input: TensorLike) -> Tensor:
        return functional.adaptive_avg_pool1d(input, self.output_size)


@dataclass(eq=False, repr=False)
class AdaptiveAvgPool2d(_Parameterless):
    """2-D average pooling to a given output size. See `functional.adaptive_avg_pool2d`.

    Examples
    --------
    >>> nbt.nn.AdaptiveAvgPool2d(1)(nbt.ones((2, 3, 8, 8))).shape
    (2, 3, 1, 1)
    """

    output_size: Sizes

    def forward(self, input: TensorLike) -> Tensor:
        return functional.adaptive_avg_pool2d(input, self.output_size)


@dataclass(eq=False, repr=False)
class Upsample(_Parameterless):
    """Resize the spatial axes by interpolation. See `functional.interpolate`.

    Examples
    --------
    >>> nbt.nn.Upsample(scale_factor=2)(nbt.ones((2, 3, 8, 8))).shape
    (2, 3, 16, 16)
    """

    size: Sizes | None = None
    scale_factor: Factors | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: TensorLike) -> Tensor:
        return functional.interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
