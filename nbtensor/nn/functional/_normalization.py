"""Layer, RMS, group and batch norm, which are one op over different axes."""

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
from nbtensor.nn.functional._arguments import Sizes, floats, fraction, narrowed, require_shape

KEPT_CONSTANT = 1 << 14  # elements, up to which a default weight or bias is made only once


def _applied(
    kernels: Any, x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *, eps: float
) -> Array:
    operands = [x, mean, _inverse(kernels, variance, eps), weight, bias]
    return kernels.elementwise.evaluate(recipes.affine(x.dtype), operands)


def _inverse(kernels: Any, variance: Array, eps: float) -> Array:
    return kernels.elementwise.evaluate(recipes.INVERSE_OF, [variance, np.array(eps)])


def _traced_applied(trace: Any, x: Tensor, *rest: Tensor, eps: float) -> Tensor:
    weight, bias, mean, variance = rest
    inverse = trace.evaluate(recipes.INVERSE_OF, [variance, as_tensor(eps, "norm", x.device)])
    return trace.evaluate(recipes.affine(x.dtype), [x, mean, inverse, weight, bias])


def _measured(
    kernels: Any, x: Array, weight: Array, bias: Array, *, axes: Shape, eps: float, centred: bool
) -> Any:
    """A weight of one axis lies along the last of `x`, and the others are then so many rows."""
    if x.size:
        arrays = [*map(kernels.elementwise.contiguous, (x, weight, bias))]
        if weight.ndim > 1:
            return kernels.standardize.standardize(*arrays, axes, eps, centred)
        out, mean, variance = kernels.standardize.standardize(*_as_rows(arrays), (1,), eps, centred)
        column = *x.shape[:-1], 1
        return out.reshape(x.shape), mean.reshape(column), variance.reshape(column)
    moments = (targets.placed(np.ones(shapes.collapsed(x.shape, axes)), x.device) for _ in range(2))
    return targets.empty(x.shape, x.dtype, x.device), *moments


def _as_rows(arrays: Sequence[Array]) -> list[Array]:
    return [x.reshape((-1, x.shape[-1])) for x in arrays]


def _spread(x: Array, weight: Array) -> Shape:
    """The axes of `x` along which the weight is the same."""
    return tuple(k for k, size in enumerate((1,) * (x.ndim - weight.ndim) + weight.shape) if size == 1)


def _followed(trace: Any, recipe: Recipe, operands: list[Tensor], axes: Shape) -> list[Tensor]:
    """The operands, and then what each stage gives."""
    stages: Any = (*recipe[0], recipe[1])
    for work, places in stages:
        own, size = [operands[k] for k in places], math.prod(operands[0].shape[axis] for axis in axes)
        operands.append(
            trace.fold(work, own, axes, size) if isinstance(work, Fold) else trace.evaluate(work, own)
        )
    return operands


def _traced_measured(trace: Any, x: Tensor, *affine: Tensor, axes: Shape, eps: float, centred: bool) -> Any:
    if trace.is_large(x):
        return None
    found = _followed(
        trace, recipes.forward(x.dtype, centred), [x, *affine, as_tensor(eps, "norm", x.device)], axes
    )
    return found[-1], found[recipes.MEAN], found[recipes.VARIANCE]


def _rule(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, variance: Tensor,
    axes: Shape, eps: float, centred: bool, positions: tuple[int, ...],
) -> list[Tensor]:  # fmt: skip
    if is_recording() or not x._array.size:
        moved = x - x.mean(axes, keepdims=True) if centred else x
        inverse, pull = rsqrt((moved * moved).mean(axes, keepdims=True) + eps), g * weight
        standard, even = moved * inverse, pull - pull.mean(axes, keepdims=True) if centred else pull
        for_x = (even - standard * (pull * standard).mean(axes, keepdims=True)) * inverse
        return [(for_x, g * standard, g)[position] for position in positions]
    if (trace := tracing_with(x, g, weight, mean, variance)) is not None:
        operands = [x, g, weight, as_tensor(eps, "norm", x.device), mean, variance]
        found = _followed(trace, recipes.backward(x.dtype, centred, True), operands, axes)
        spread = _spread(x._array, weight._array)
        for_weight = trace.fold(
            recipes.weight_gradient(x.dtype), [x, mean, found[recipes.INVERSE], g], spread
        )
        return [(found[-1], for_weight, g)[position] for position in positions]
    kernels, sizes = kernels_for(x._device), (x._array.shape, *[weight._array.shape] * 2)
    arrays = [
        *map(
            kernels.elementwise.contiguous, (x._array, g._array, weight._array, mean._array, variance._array)
        )
    ]
    if len(sizes[1]) == 1:
        arrays, axes = _as_rows(arrays), (1,)
    found = kernels.standardize.gradients(*arrays[:3], arrays[3:], axes, eps, centred)
    if len(found) == 1 and 1 in positions:
        parts = [arrays[0], arrays[3], _inverse(kernels, arrays[4], eps), arrays[1]]
        found.append(
            kernels.reduce.reduce(recipes.weight_gradient(x.dtype), parts, _spread(arrays[0], arrays[2]))
        )
    return [wrap(found[k].reshape(sizes[k]), x._device) if k < len(found) else g for k in positions]


# The first measures the mean and the variance of x, and the second is given them.
_MEASURED = Primitive(
    "norm",
    _measured,
    _rule,
    _rule,
    _rule,
    results=("normed", "mean", "variance"),
    auxiliary=True,
    shape=lambda x, *_, axes, **__: [(x.shape, x.dtype), *[(shapes.collapsed(x.shape, axes), float64)] * 2],
    lowering=_traced_measured,
)
_GIVEN = Primitive(
    "batch_norm",
    _applied,
    lambda g, weight, variance, eps: g * (weight * rsqrt(variance + eps)).astype(g.dtype),
    lambda g, x, mean, variance, eps: g * (x - mean) * rsqrt(variance + eps),
    lambda g: g,
    shape=like_first,
    lowering=_traced_applied,
)


def layer_norm(
    input: TensorLike,
    normalized_shape: Sizes,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return ``(input - mean) / sqrt(variance + eps) * weight + bias``, over the last axes of this shape.

    Examples
    --------
    >>> nbt.nn.functional.layer_norm([1.0, 3.0], 2, eps=0)
    Tensor([-1.,  1.])
    """
    return _over_rows("layer_norm", input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: TensorLike, normalized_shape: Sizes, weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Return ``input / sqrt(mean(input**2) + eps) * weight``, over the last axes of this shape.

    `eps` is by default that of float64 for such an input, and else that of float32.

    Examples
    --------
    >>> nbt.nn.functional.rms_norm([1.0, 7.0], 2)
    Tensor([0.2, 1.4])
    """
    return _over_rows("rms_norm", input, normalized_shape, weight, None, eps)


def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `layer_norm` over each group of neighbouring channels, in each of (batch, channels, ...).

    `weight` and `bias` have an element for each channel.

    Examples
    --------
    >>> nbt.nn.functional.group_norm([[1.0, 3.0, 50.0, 10.0]], 2, eps=0)
    Tensor([[-1.,  1.,  1., -1.]])
    """
    op = "group_norm"
    (x, weight, bias), dtype = floats(op, input, weight, bias)
    groups = shapes.as_int(num_groups, "num_groups", op)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(
            f"{op}: needs (batch, channels, ...) whose channels make {groups} groups, not {x.shape}"
        )
    require_shape(weight, x.shape[1:2], "the weight", op)
    require_shape(bias, x.shape[1:2], "the bias", op)
    runs = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    affine = _affine(x, weight, bias, (1, *runs.shape[1:3], 1))
    out = apply_several(_MEASURED, runs, *affine, axes=(2, 3), eps=_eps(eps, op), centred=True)[0]
    return narrowed(out.reshape(x.shape), dtype)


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
    """Return `layer_norm` for each channel of (batch, channels, ...), over all the other axes.

    In `training`, the batch's own mean and variance serve, and the running ones move toward them by
    `momentum`, in place. Otherwise the running ones serve. No gradient flows to those.

    Examples
    --------
    >>> mean, variance = nbt.zeros(1), nbt.ones(1)
    >>> nbt.nn.functional.batch_norm([[1.0], [3.0]], mean, variance, training=True, eps=0).T
    Tensor([[-1.,  1.]])
    >>> mean, variance
    (Tensor([0.2]), Tensor([1.1]))
    """
    op, running = "batch_norm", {"running_mean": running_mean, "running_var": running_var}
    (x, weight, bias), dtype = floats(op, input, weight, bias)
    if x.ndim < 2:
        raise ValueError(f"{op}: the input must be (batch, channels, ...), not of shape {x.shape}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(f"{op}: needs both running_mean and running_var, or in training neither")
    tracks = [track.detach() for track in running.values() if isinstance(track, Tensor)]
    if len(tracks) < 2 and running_mean is not None:
        raise TypeError(f"{op}: running_mean and running_var must be tensors; asarray wraps an array")
    for name, part in (running | {"the weight": weight, "the bias": bias}).items():
        require_shape(part, x.shape[1:2], name, op)
    common_device([x, *tracks], op)
    runs, column = x.reshape(*x.shape[:2], math.prod(x.shape[2:])), (1, x.shape[1], 1)
    affine, count, eps = _affine(x, weight, bias, column), len(x) * runs.shape[2], _eps(eps, op)
    if not training:
        moments = [track.astype(float64).reshape(column) for track in tracks]
        return narrowed(apply(_GIVEN, runs, *affine, *moments, eps=eps).reshape(x.shape), dtype)
    if count == 1:
        raise ValueError(f"{op}: training needs more than one value for each channel, not shape {x.shape}")
    share, (out, mean, variance) = (
        fraction(momentum, "momentum", op),
        apply_several(_MEASURED, runs, *affine, axes=(0, 2), eps=eps, centred=True),
    )
    with no_grad():
        for track, found in zip(
            tracks if count else (), (mean, variance * (count / (count - 1))), strict=False
        ):
            track[...] = track * (1 - share) + found.reshape(-1) * share
    return narrowed(out.reshape(x.shape), dtype)


def _over_rows(
    op: str, input: Any, normalized_shape: Sizes, weight: Any, bias: Any, eps: float | None
) -> Tensor:
    (x, weight, bias), dtype = floats(op, input, weight, bias)
    shape, own = shapes.as_shape(normalized_shape, op), x._array.shape
    if not shape or own[-len(shape) :] != shape:
        raise ValueError(f"{op}: the input's shape {own} does not end with {shape}")
    require_shape(weight, shape, "the weight", op)
    require_shape(bias, shape, "the bias", op)
    length, floor = math.prod(shape), finfo(x.dtype).eps if eps is None else _eps(eps, op)
    rows = x if len(shape) == 1 else x.reshape(*own[: -len(shape)], length)
    affine, axes = _affine(x, weight, bias, (length,)), (len(own) - len(shape),)
    out = apply_several(_MEASURED, rows, *affine, axes=axes, eps=floor, centred=op == "layer_norm")[0]
    return narrowed(out if rows is x else out.reshape(own), dtype)


def _affine(x: Tensor, weight: Any, bias: Any, shape: Shape) -> list[Tensor]:
    return [
        _constant(x, shape, default)
        if part is None
        else part
        if part._array.shape == shape
        else part.reshape(shape)
        for part, default in ((weight, 1), (bias, 0))
    ]


def _constant(x: Tensor, shape: Shape, value: int) -> Tensor:
    if x._device is CPU and tracing() is None and math.prod(shape) <= KEPT_CONSTANT:
        return wrap(_kept_constant(shape, value, x._array.dtype), CPU)
    return full(shape, value, x.dtype, device=x.device)


@functools.lru_cache(maxsize=32)
def _kept_constant(shape: Shape, value: int, dtype: DType) -> Array:
    return np.full(shape, value, dtype)


def _eps(eps: Any, op: str) -> float:
    if not (isinstance(eps, (float, numbers.Real)) and float(eps) >= 0):
        raise ValueError(f"{op}: eps must be a number from 0 on, not {eps!r}")
    return float(eps)
