"""Neural network layers, with channels on axis 1. The options that tune cuDNN are accepted and ignored."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Shape
from nbtensor.compat.mxnet._state import modes, operator, same_dtype
from nbtensor.compat.mxnet.ndarray.random import generator
from nbtensor.nn import functional

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nbt.relu,
    "sigmoid": nbt.sigmoid,
    "tanh": nbt.tanh,
    "softrelu": nbt.softplus,
    "softsign": lambda x: x / (1 + abs(x)),
}


@operator
def FullyConnected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    num_hidden: int | None = None,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    """Return ``data @ weight.T + bias``, over all axes but the first, or without `flatten` over the last."""
    bias = _validated_bias("FullyConnected", data, weight, bias, no_bias, num_hidden)
    return functional.linear(
        data.reshape(len(data), math.prod(data.shape[1:])) if flatten else data, weight, bias
    )


@operator
def Convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel: Any = None,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    num_filter: int | None = None,
    num_group: int = 1,
    workspace: int = 0,
    no_bias: bool = False,
    cudnn_tune: Any = None,
    cudnn_off: bool = False,
    layout: str | None = None,
) -> Tensor:
    """Return the convolution of sequences or images."""
    op = "Convolution"
    bias, axes = _validated_bias(op, data, weight, bias, no_bias, num_filter), _spatial_rank(data, layout, op)
    if kernel is not None and shapes.as_shape(kernel, op) != weight.shape[2:]:
        raise ValueError(f"{op}: a weight of shape {weight.shape} does not have the kernel {kernel}")
    strides, paddings, dilations = (
        _per_axis(value, default, axes, op) for value, default in ((stride, 1), (pad, 0), (dilate, 1))
    )
    return (functional.conv1d, functional.conv2d)[axes - 1](
        data, weight, bias, strides, paddings, dilations, num_group
    )


@operator
def Pooling(
    data: Tensor,
    kernel: Any = (),
    pool_type: str = "max",
    global_pool: bool = False,
    cudnn_off: bool = False,
    pooling_convention: str = "valid",
    stride: Any = (),
    pad: Any = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Tensor:
    """Return the "max", "avg" or "sum" of each window. The "full" convention keeps a last, partial window."""
    op = "Pooling"
    axes = _spatial_rank(data, layout, op)
    if pool_type not in ("max", "avg", "sum") or pooling_convention not in ("valid", "full"):
        raise NotImplementedError(
            f"{op}: needs pool_type 'max', 'avg' or 'sum', and pooling_convention 'valid' or 'full', "
            f"not {pool_type!r} and {pooling_convention!r}"
        )
    if global_pool:
        kernel, stride, pad = data.shape[2:], (), ()
    sizes, strides, paddings = (
        _per_axis(value, default, axes, op) for value, default in ((kernel, 0), (stride, 1), (pad, 0))
    )
    ends = zip(data.shape[2:], sizes, strides, paddings, strict=True)
    beyond = [  # the extra padding that completes the last window
        (0, (size - length - 2 * padding) % max(1, step) if pooling_convention == "full" else 0)
        for length, size, step, padding in ends
    ]
    around = [(padding, padding) for padding in paddings]

    def pooled(x: Tensor, kind: str, fill: float, widths: Any) -> Tensor:
        x = nbt.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill) if np.any(widths) else x
        return getattr(functional, f"{kind}_pool{axes}d")(x, sizes, strides)

    if pool_type == "max":
        return pooled(data, "max", dtypes.limits(data.dtype)[0], np.add(around, beyond)).astype(
            data.dtype, copy=False
        )
    found = pooled(data, "avg", 0, np.add(around, beyond))
    if pool_type == "sum":
        return (found * math.prod(sizes)).astype(data.dtype, copy=False)
    counted = nbt.ones((1, 1, *data.shape[2:]), found.dtype, device=data.device)
    counted = nbt.pad(counted, [(0, 0), (0, 0), *around], constant_values=count_include_pad in (None, True))
    return (found / pooled(counted, "avg", 0, beyond)).astype(data.dtype, copy=False)


@operator
def Activation(data: Tensor, act_type: str) -> Tensor:
    """Return "relu", "sigmoid", "tanh", "softrelu" or "softsign" of each element."""
    if act_type not in ACTIVATIONS:
        raise ValueError(f"Activation: act_type must be one of {', '.join(ACTIVATIONS)}, not {act_type!r}")
    return ACTIVATIONS[act_type](data).astype(data.dtype, copy=False)


@operator
def LeakyReLU(
    data: Tensor,
    gamma: Tensor | None = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Tensor:
    """Return "leaky", "elu", "selu", "gelu", "prelu" with a `gamma` for each channel, or "rrelu"."""
    if act_type == "prelu" and gamma is not None:
        slopes = same_dtype("LeakyReLU", data, gamma)[1]
        return nbt.where(
            data > 0,
            data,
            data * (slopes.reshape(-1, *[1] * (data.ndim - 2)) if slopes.ndim == 1 else slopes),
        )
    if act_type == "rrelu" and modes.get()[1]:
        slopes = generator.uniform(lower_bound, upper_bound, data.shape, dtype=data.dtype, device=data.device)
        return nbt.where(data > 0, data, data * slopes)
    if act_type in ("leaky", "rrelu"):
        return functional.leaky_relu(data, slope if act_type == "leaky" else (lower_bound + upper_bound) / 2)
    if act_type in ("elu", "selu"):
        return (
            functional.elu(data, slope)
            if act_type == "elu"
            else functional.elu(data, SELU_ALPHA) * SELU_SCALE
        )
    if act_type != "gelu":
        raise ValueError(
            "LeakyReLU: act_type must be 'leaky', 'elu', 'selu', 'gelu', 'rrelu', or 'prelu' with a gamma, "
            f"not {act_type!r}"
        )
    return functional.gelu(data)


@operator
def Dropout(
    data: Tensor, p: float = 0.5, mode: str = "training", axes: Any = (), cudnn_off: bool = False
) -> Tensor:
    """Zero each element with probability `p` and scale up the rest, in `mode` "training" or "always".

    The mask is shared along `axes`.
    """
    if not 0 <= p <= 1 or mode not in ("training", "always"):
        raise ValueError(f"Dropout: needs p from 0 to 1 and 'training' or 'always', not {p!r} and {mode!r}")
    if not dtypes.is_float(data.dtype):
        raise TypeError(f"Dropout: needs floats, not {data.dtype}")
    shape = shapes.after_reduction(
        data.shape, shapes.as_axes(() if axes is None else axes, data.ndim, "Dropout")
    )
    if not p or not (modes.get()[1] or mode == "always"):
        return data
    kept = generator.uniform(0, 1, shape, dtype=dtypes.float32, device=data.device) >= p
    return data * (kept.astype(data.dtype) * (1 / (1 - p) if p < 1 else 0))


def _validated_bias(
    op: str, data: Tensor, weight: Tensor, bias: Tensor | None, no_bias: bool, count: int | None
) -> Any:
    """Validate a layer's arguments, and return the bias to use, or None."""
    if bias is None and not no_bias:
        raise ValueError(f"{op}: needs a bias, or no_bias=True")
    if count not in (None, len(weight)):
        raise ValueError(f"{op}: a weight of shape {weight.shape} does not give {count} outputs")
    same_dtype(op, data, weight, *([] if no_bias else [bias]))
    return None if no_bias else bias


def _spatial_rank(data: Tensor, layout: str | None, op: str) -> int:
    if data.ndim not in (3, 4) or layout not in (None, "NCW", "NCHW"):
        raise NotImplementedError(
            f"{op}: only NCW and NCHW are supported, not shape {data.shape} as {layout}"
        )
    return data.ndim - 2


def _per_axis(value: Any, default: int, axes: int, op: str) -> Shape:
    sizes = shapes.as_shape(() if value is None else value, op) or (default,) * axes
    if len(sizes) != axes:
        raise ValueError(f"{op}: {value!r} must have a size for each of {axes} axes")
    return sizes
