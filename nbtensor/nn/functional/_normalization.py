"""Layer, RMS, group and batch normalization, which are one op over different axes."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array, DType, float64
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply, apply_several, common_device
from nbtensor._core.grad_mode import is_recording, no_grad
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._kernels.scalar import standardize as recipes
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.recipe import Recipe
from nbtensor._ops.arithmetic import rsqrt
from nbtensor._ops.creation import full
from nbtensor._ops.data_types import finfo
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import Sizes, as_floats, as_fraction, as_type, require_shape

# A default weight or bias of up to this many elements is cached, which saves an allocation per call.
MAX_CACHED_SIZE = 1 << 14


def _normalize_by_stats(
    kernels: Any, x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *, eps: float
) -> Array:
    operands = [x, mean, _inverse_std(kernels, variance, eps), weight, bias]
    return kernels.elementwise.evaluate(recipes.affine(x.dtype), operands)


def _inverse_std(kernels: Any, variance: Array, eps: float) -> Array:
    return kernels.elementwise.evaluate(recipes.INVERSE_OF, [variance, np.array(eps)])


def _traced_by_stats(trace: Any, x: Tensor, *rest: Tensor, eps: float) -> Tensor:
    weight, bias, mean, variance = rest
    inverse_std = trace.evaluate(recipes.INVERSE_OF, [variance, as_tensor(eps, "norm", x.device)])
    return trace.evaluate(recipes.affine(x.dtype), [x, mean, inverse_std, weight, bias])


def _normalize(
    kernels: Any, x: Array, weight: Array, bias: Array, *, axes: Shape, eps: float, centred: bool
) -> Any:
    """Return the normalized `x`, its mean and its variance. A 1-D weight applies along the last axis."""
    if x.size:
        arrays = [*map(kernels.elementwise.contiguous, (x, weight, bias))]
        if weight.ndim > 1:
            return kernels.standardize.standardize(*arrays, axes, eps, centred)
        out, mean, variance = kernels.standardize.standardize(*_as_rows(arrays), (1,), eps, centred)
        column = *x.shape[:-1], 1
        return out.reshape(x.shape), mean.reshape(column), variance.reshape(column)
    moments = (targets.placed(np.ones(shapes.after_reduction(x.shape, axes)), x.device) for _ in range(2))
    return targets.empty(x.shape, x.dtype, x.device), *moments


def _as_rows(arrays: Sequence[Array]) -> list[Array]:
    return [x.reshape((-1, x.shape[-1])) for x in arrays]


def _broadcast_axes(x: Array, weight: Array) -> Shape:
    """Return the axes of `x` along which the weight is broadcast."""
    return tuple(k for k, size in enumerate((1,) * (x.ndim - weight.ndim) + weight.shape) if size == 1)


def _trace_stages(trace: Any, recipe: Recipe, operands: list[Tensor], axes: Shape) -> list[Tensor]:
    """Trace each stage of `recipe`, and return `operands` with the stages' results appended."""
    stages: Any = (*recipe[0], recipe[1])
    for work, places in stages:
        own, size = [operands[k] for k in places], math.prod(operands[0].shape[axis] for axis in axes)
        operands.append(
            trace.fold(work, own, axes, size) if isinstance(work, Fold) else trace.evaluate(work, own)
        )
    return operands


def _traced_normalize(trace: Any, x: Tensor, *affine: Tensor, axes: Shape, eps: float, centred: bool) -> Any:
    if trace.is_large(x):
        return None
    stages = _trace_stages(
        trace, recipes.forward(x.dtype, centred), [x, *affine, as_tensor(eps, "norm", x.device)], axes
    )
    return stages[-1], stages[recipes.MEAN], stages[recipes.VARIANCE]


def _rule(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor,
    axes: Shape, eps: float, centred: bool, positions: tuple[int, ...],
) -> list[Tensor]:  # fmt: skip
    """Return the gradients by differentiable ops for higher orders, else by traced stages or by a kernel."""
    if is_recording() or not x._array.size:
        deviation = x - x.mean(axes, keepdims=True) if centred else x
        inverse_std = rsqrt((deviation * deviation).mean(axes, keepdims=True) + eps)
        scaled_g = g * weight
        normalized = deviation * inverse_std
        centred_g = scaled_g - scaled_g.mean(axes, keepdims=True) if centred else scaled_g
        for_x = (centred_g - normalized * (scaled_g * normalized).mean(axes, keepdims=True)) * inverse_std
        return [(for_x, g * normalized, g)[position] for position in positions]
    if (trace := tracing_with(x, g, weight, mean, variance)) is not None:
        operands = [x, g, weight, as_tensor(eps, "norm", x.device), mean, variance]
        stages = _trace_stages(trace, recipes.backward(x.dtype, centred, True), operands, axes)
        broadcast_axes = _broadcast_axes(x._array, weight._array)
        for_weight = trace.fold(
            recipes.weight_gradient(x.dtype), [x, mean, stages[recipes.INVERSE], g], broadcast_axes
        )
        return [(stages[-1], for_weight, g)[position] for position in positions]
    kernels = kernels_for(x._device)
    sizes = x._array.shape, weight._array.shape, weight._array.shape
    given = x._array, g._array, weight._array, mean._array, variance._array
    arrays = [*map(kernels.elementwise.contiguous, given)]
    if len(sizes[1]) == 1:
        arrays, axes = _as_rows(arrays), (1,)
    gradients = kernels.standardize.gradients(*arrays[:3], arrays[3:], axes, eps, centred)
    if len(gradients) == 1 and 1 in positions:  # the kernel gave only the gradient of x
        parts = [arrays[0], arrays[3], _inverse_std(kernels, arrays[4], eps), arrays[1]]
        gradients.append(
            kernels.reduce.reduce(
                recipes.weight_gradient(x.dtype), parts, _broadcast_axes(arrays[0], arrays[2])
            )
        )
    return [wrap(gradients[k].reshape(sizes[k]), x._device) if k < len(gradients) else g for k in positions]


# `_NORMALIZE` computes the mean and variance of x. `_NORMALIZE_BY_STATS` takes them as inputs.
_NORMALIZE = Primitive(
    "norm",
    _normalize,
    _rule,
    _rule,
    _rule,
    results=("normed", "mean", "variance"),
    auxiliary=True,
    shape=lambda x, *_, axes, **__: [
        (x.shape, x.dtype),
        *[(shapes.after_reduction(x.shape, axes), float64)] * 2,
    ],
    lowering=_traced_normalize,
)
_NORMALIZE_BY_STATS = Primitive(
    "batch_norm",
    _normalize_by_stats,
    lambda g, weight, variance, eps: g * (weight * rsqrt(variance + eps)).astype(g.dtype),
    lambda g, x, mean, variance, eps: g * (x - mean) * rsqrt(variance + eps),
    lambda g: g,
    shape=like_first,
    lowering=_traced_by_stats,
)


def layer_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Apply layer normalization, ``(input - mean) / sqrt(variance + eps) * weight + bias``.

    The mean and the biased variance are taken over the trailing axes, whose shape is `normalized_shape`.
    `weight` and `bias` are optional, and have that shape.

    Examples
    --------
    >>> nbt.nn.functional.layer_norm([1.0, 3.0], 2, eps=0)
    Tensor([-1.,  1.])
    """
    return _normalize_trailing_axes("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Apply root mean square normalization, ``input / sqrt(mean(input**2) + eps) * weight``.

    The mean is taken over the trailing axes, whose shape is `normalized_shape`. `weight` is optional, and has
    that shape. `eps` defaults to the machine epsilon of float64 for a float64 input, and of float32
    otherwise.

    Examples
    --------
    >>> nbt.nn.functional.rms_norm([1.0, 7.0], 2)
    Tensor([0.2, 1.4])
    """
    return _normalize_trailing_axes("rms_norm", input, normalized_shape, weight, None, eps)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Apply group normalization to an input of shape (batch, channels, ...).

    The channels are split into `num_groups` consecutive groups, and each group of each sample is normalized
    separately, as in `layer_norm`. `weight` and `bias` are optional, and have one element per channel.

    Examples
    --------
    >>> nbt.nn.functional.group_norm([[1.0, 3.0, 50.0, 10.0]], 2, eps=0)
    Tensor([[-1.,  1.,  1., -1.]])
    """
    op = "group_norm"
    (x, weight, bias), dtype = as_floats(op, input, weight, bias)
    groups = shapes.as_int(num_groups, "num_groups", op)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(
            f"{op}: the input must have shape (batch, channels, ...), with channels divisible into {groups} "
            f"groups, not {x.shape}"
        )
    require_shape(weight, x.shape[1:2], "the weight", op)
    require_shape(bias, x.shape[1:2], "the bias", op)
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    affine = _affine(x, weight, bias, (1, *grouped.shape[1:3], 1))
    out = apply_several(_NORMALIZE, grouped, *affine, axes=(2, 3), eps=_eps(eps, op), centred=True)[0]
    return as_type(out.reshape(x.shape), dtype)


def batch_norm(
    input: TensorLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply batch normalization to each channel of an input of shape (batch, channels, ...).

    Parameters
    ----------
    running_mean, running_var
        Tensors of shape (channels,). No gradient flows to them. With `training`, both may be None.
    weight, bias
        An optional scale and shift, of shape (channels,).
    training
        If True, normalize by the batch's own mean and variance, and update the running statistics in place.
        If False, normalize by the running statistics.
    momentum
        A running statistic becomes ``(1 - momentum) * running + momentum * batch``. This uses the unbiased
        variance of the batch.
    eps
        Added to the variance, for numerical stability.

    Examples
    --------
    >>> mean, variance = nbt.zeros(1), nbt.ones(1)
    >>> nbt.nn.functional.batch_norm([[1.0], [3.0]], mean, variance, training=True, eps=0).T
    Tensor([[-1.,  1.]])
    >>> mean, variance
    (Tensor([0.2]), Tensor([1.1]))
    """
    op, running = "batch_norm", {"running_mean": running_mean, "running_var": running_var}
    (x, weight, bias), dtype = as_floats(op, input, weight, bias)
    if x.ndim < 2:
        raise ValueError(f"{op}: the input must have shape (batch, channels, ...), not {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(
            f"{op}: needs both running_mean and running_var; with training=True, both may be None"
        )
    statistics = [statistic.detach() for statistic in running.values() if isinstance(statistic, Tensor)]
    if len(statistics) < 2 and running_mean is not None:
        raise TypeError(f"{op}: running_mean and running_var must be tensors; asarray wraps an array")
    for name, part in (running | {"the weight": weight, "the bias": bias}).items():
        require_shape(part, x.shape[1:2], name, op)
    common_device([x, *statistics], op)
    grouped = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    column = 1, x.shape[1], 1
    affine = _affine(x, weight, bias, column)
    count = len(x) * grouped.shape[2]
    eps = _eps(eps, op)
    if not training:
        moments = [statistic.astype(float64).reshape(column) for statistic in statistics]
        return as_type(
            apply(_NORMALIZE_BY_STATS, grouped, *affine, *moments, eps=eps).reshape(x.shape), dtype
        )
    if count == 1:
        raise ValueError(f"{op}: training needs more than one value for each channel, not shape {x.shape}")
    momentum = as_fraction(momentum, "momentum", op)
    out, mean, variance = apply_several(_NORMALIZE, grouped, *affine, axes=(0, 2), eps=eps, centred=True)
    if count:
        with no_grad():
            unbiased = variance * (count / (count - 1))
            for statistic, of_batch in zip(statistics, (mean, unbiased), strict=False):
                statistic[...] = statistic * (1 - momentum) + of_batch.reshape(-1) * momentum
    return as_type(out.reshape(x.shape), dtype)


def _normalize_trailing_axes(
    op: str, input: Any, normalized_shape: Sizes, weight: Any, bias: Any, eps: float | None
) -> Tensor:
    (x, weight, bias), dtype = as_floats(op, input, weight, bias)
    shape, input_shape = shapes.as_shape(normalized_shape, op), x._array.shape
    if not shape or input_shape[-len(shape) :] != shape:
        raise ValueError(f"{op}: the input's shape {input_shape} does not end with normalized_shape={shape}")
    require_shape(weight, shape, "the weight", op)
    require_shape(bias, shape, "the bias", op)
    length = math.prod(shape)
    eps = finfo(x.dtype).eps if eps is None else _eps(eps, op)
    rows = x if len(shape) == 1 else x.reshape(*input_shape[: -len(shape)], length)
    affine, axes = _affine(x, weight, bias, (length,)), (len(input_shape) - len(shape),)
    out = apply_several(_NORMALIZE, rows, *affine, axes=axes, eps=eps, centred=op == "layer_norm")[0]
    return as_type(out if rows is x else out.reshape(input_shape), dtype)


def _affine(x: Tensor, weight: Any, bias: Any, shape: Shape) -> list[Tensor]:
    """Return the weight and the bias in `shape`, with ones and zeros in place of None."""
    affine = []
    for part, default in ((weight, 1), (bias, 0)):
        if part is None:
            affine.append(_constant(x, shape, default))
        else:
            affine.append(part if part._array.shape == shape else part.reshape(shape))
    return affine


def _constant(x: Tensor, shape: Shape, value: int) -> Tensor:
    if x._device is CPU and tracing() is None and math.prod(shape) <= MAX_CACHED_SIZE:
        return wrap(_cached_constant(shape, value, x._array.dtype), CPU)
    return full(shape, value, x.dtype, device=x.device)


@functools.lru_cache(maxsize=32)
def _cached_constant(shape: Shape, value: int, dtype: DType) -> Array:
    return np.full(shape, value, dtype)


def _eps(eps: Any, op: str) -> float:
    if not (isinstance(eps, (float, numbers.Real)) and float(eps) >= 0):
        raise ValueError(f"{op}: eps must be a non-negative number, not {eps!r}")
    return float(eps)
