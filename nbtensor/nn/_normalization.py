"""Normalization layers."""

from __future__ import annotations

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.creation import full, zeros
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import constant_parameter
from nbtensor.nn.functional._arguments import Sizes


class LayerNorm(Module):
    """Layer normalization over the trailing axes. See `functional.layer_norm`.

    Parameters
    ----------
    normalized_shape
        The shape of the trailing axes. An integer means only the last axis.
    eps
        Added to the variance, for numerical stability.
    elementwise_affine
        Whether to learn a `weight` and a `bias` of that shape, initialized to ones and zeros.
    bias
        If False, only the `weight` is learned.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> nbt.nn.LayerNorm(2, eps=0)([1.0, 3.0])
    Tensor([-1.,  1.], requires_grad=True)
    """

    _repr_fields = ("normalized_shape", "eps", "elementwise_affine", "bias")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = shapes.as_shape(normalized_shape, "LayerNorm")
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = constant_parameter(shape, 1, device, dtype) if elementwise_affine else None
        self.bias = constant_parameter(shape, 0, device, dtype) if elementwise_affine and bias else None

    def forward(self, input: TensorLike) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Root mean square normalization over the trailing axes. See `functional.rms_norm`.

    Parameters
    ----------
    normalized_shape
        The shape of the trailing axes. An integer means only the last axis.
    eps
        Added to the mean square. The default is the machine epsilon of float32, or of float64 for such
        inputs.
    elementwise_affine
        Whether to learn a `weight` of that shape, initialized to ones.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> nbt.nn.RMSNorm(2)([1.0, 7.0])
    Tensor([0.2, 1.4], requires_grad=True)
    """

    _repr_fields = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.normalized_shape = shape = shapes.as_shape(normalized_shape, "RMSNorm")
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = constant_parameter(shape, 1, device, dtype) if elementwise_affine else None

    def forward(self, input: TensorLike) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Group normalization of inputs of shape (batch, channels, ...). See `functional.group_norm`.

    Parameters
    ----------
    num_groups
        The number of groups of consecutive channels, which must divide `num_channels`.
    num_channels
        The size of axis 1 of the input.
    eps
        Added to the variance, for numerical stability.
    affine
        Whether to learn a per-channel `weight` and `bias`, initialized to ones and zeros.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.
    bias
        If False, only the `weight` is learned.

    Examples
    --------
    >>> nbt.nn.GroupNorm(2, 4, eps=0)([[1.0, 3.0, 50.0, 10.0]])
    Tensor([[-1.,  1.,  1., -1.]], requires_grad=True)
    """

    _repr_fields = ("num_groups", "num_channels", "eps", "affine", "bias")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups, self.num_channels = shapes.as_shape((num_groups, num_channels), "GroupNorm")
        if not num_groups or num_channels % num_groups:
            raise ValueError(f"GroupNorm: num_groups={num_groups} must divide num_channels={num_channels}")
        self.eps, self.affine = eps, affine
        self.weight = constant_parameter((num_channels,), 1, device, dtype) if affine else None
        self.bias = constant_parameter((num_channels,), 0, device, dtype) if affine and bias else None

    def forward(self, input: TensorLike) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Module):
    _ranks: tuple[int, ...]
    _repr_fields = ("num_features", "eps", "momentum", "affine", "track_running_stats")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        shape = shapes.as_shape((num_features,), type(self).__name__)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = (
            constant_parameter(shape, value, device, dtype) if affine else None for value in (1, 0)
        )
        for name, start in (
            ("running_mean", full(shape, 0, dtype or dtypes.float32, device=device)),
            ("running_var", full(shape, 1, dtype or dtypes.float32, device=device)),
            ("num_batches_tracked", zeros((), dtypes.int64, device=device)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def forward(self, input: TensorLike) -> Tensor:
        name = type(self).__name__
        has_stats = self.running_mean is not None
        x = as_tensor(input, name, device_of((self.weight, self.running_mean)))
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(
                f"{name}: the input must have {ranks} axes, with {self.num_features} channels on axis 1, "
                f"not shape {x.shape}"
            )
        updates_stats = self.training and self.track_running_stats and has_stats
        momentum = self.momentum
        if momentum is None:
            momentum = 1 / (self.num_batches_tracked.item() + 1) if updates_stats else 0
        mean, variance = (
            (self.running_mean, self.running_var) if updates_stats or not self.training else (None, None)
        )
        out = functional.batch_norm(
            x, mean, variance, self.weight, self.bias, self.training or not has_stats, momentum, self.eps
        )
        if updates_stats:
            self.num_batches_tracked += 1
        return out


class BatchNorm1d(_BatchNorm):
    """Batch normalization of inputs of shape (batch, features) or (batch, channels, length).

    The parameters are those of `BatchNorm2d`.

    Examples
    --------
    >>> nbt.nn.BatchNorm1d(1, eps=0)([[1.0], [3.0]]).T
    Tensor([[-1.,  1.]], requires_grad=True)
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalization of inputs of shape (batch, channels, height, width).

    The layer normalizes by the batch's statistics during training, and by its running statistics after
    `eval`.

    Parameters
    ----------
    num_features
        The number of channels.
    eps
        Added to the variance, for numerical stability.
    momentum
        The weight of each new batch in the running statistics. None gives a cumulative average.
    affine
        Whether to learn a per-channel `weight` and `bias`.
    track_running_stats
        Whether to keep running statistics. If False, the batch's statistics are always used.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> list(nbt.nn.BatchNorm2d(3).state_dict())
    ['weight', 'bias', 'running_mean', 'running_var', 'num_batches_tracked']
    """

    _ranks = (4,)
