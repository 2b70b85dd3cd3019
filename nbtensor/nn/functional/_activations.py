"""Activations that the core lacks. Each is one pass, and so is its gradient."""

from __future__ import annotations

import math
from typing import Any, Literal

from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops import exponential, selection
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp, sigmoid
from nbtensor._ops.selection import clip, minimum, where
from nbtensor._ops.signatures import real_floating
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import delivered

DENSITY = 1 / math.sqrt(2 * math.pi)
LINEAR, CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # of GELU's approximation, as a sigmoid


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return ``maximum(input, 0)``.

    Examples
    --------
    >>> nbt.nn.functional.relu([-1.0, 2.0])
    Tensor([0., 2.])
    """
    return delivered(selection.relu(input), input, inplace)


_LEAKY_RELU = Elementwise(
    "leaky_relu",
    "select(x > like(x, 0), x, x * y)",
    None,
    lambda g, x, y: where(x > 0, g, chain(g, y)),
    lambda g, x: chain(g, minimum(x, 0)),
    signature=real_floating,
)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and else that times `negative_slope`.

    Examples
    --------
    >>> nbt.nn.functional.leaky_relu([-1.0, 2.0])
    Tensor([-0.01,  2.  ])
    """
    return delivered(_LEAKY_RELU(input, negative_slope), input, inplace)


_ELU = Elementwise(
    "elu",
    "select(x > like(x, 0), x, expm1(x) * y)",
    None,
    lambda g, x, y: where(x > 0, g, chain(g, y * exp(where(x > 0, 0, x)))),
    lambda g, x: chain(g, exponential.expm1(minimum(x, 0))),
    signature=real_floating,
)


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and else ``alpha * (exp(input) - 1)``.

    Examples
    --------
    >>> nbt.nn.functional.elu([-100.0, 2.0])
    Tensor([-1.,  2.])
    """
    return delivered(_ELU(input, alpha), input, inplace)


def _gate_slope(x: Tensor, inner: Tensor, inner_slope: Any) -> Tensor:
    """Of `x * sigmoid(inner)`."""
    gate = sigmoid(inner)
    return gate + x * inner_slope * gate * sigmoid(-inner)


def _silu_rule(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -1000, 1000)  # or infinity would meet a shut gate
    return chain(g, _gate_slope(x, x, 1))


_SILU = Elementwise("silu", "chain(sigmoid(x), x)", None, _silu_rule, signature=real_floating)


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Return ``input * sigmoid(input)``.

    Examples
    --------
    >>> nbt.nn.functional.silu([-nbt.inf, 0.0, 100.0])
    Tensor([  0.,   0., 100.])
    """
    return delivered(_SILU.unary(input), input, inplace)


def _density(x: Tensor) -> Tensor:
    return exp(x * x * -0.5) * DENSITY


def _tanh_gelu_rule(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -25, 25)  # whose cube float16 holds
    square = x * x
    return chain(
        g, _gate_slope(x, x * (square * (LINEAR * CUBIC) + LINEAR), square * (3 * LINEAR * CUBIC) + LINEAR)
    )


_GELU_SLOPE = Elementwise(
    "gelu",
    "gelu_slope(x)",
    None,
    lambda g, x: chain(g, chain(_density(x), 2 - x * x)),
    signature=real_floating,
)
_GELUS = {
    "none": Elementwise(
        "gelu",
        "chain(normal_below(x), x)",
        None,
        lambda g, x: chain(g, _GELU_SLOPE(x)),
        signature=real_floating,
    ),
    "tanh": Elementwise(
        "gelu",
        f"chain(sigmoid(x * fma(x * x, {LINEAR * CUBIC}, {LINEAR})), x)",
        None,
        _tanh_gelu_rule,
        signature=real_floating,
    ),
}


def gelu(input: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return `input` times the chance that a normal number is below it, or GPT's formula for that.

    Examples
    --------
    >>> nbt.nn.functional.gelu([-1.0, 0.0, 1.0])
    Tensor([-0.15865525,  0.        ,  0.84134475])
    """
    if approximate not in _GELUS:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _GELUS[approximate].unary(input)


def softplus(input: TensorLike, beta: float = 1.0) -> Tensor:
    """Return ``log(1 + exp(beta * input)) / beta``, which needs no threshold against overflow.

    Examples
    --------
    >>> nbt.nn.functional.softplus([0.0, 1000.0], beta=2)
    Tensor([3.4657359e-01, 1.0000000e+03])
    """
    return (
        exponential.softplus(input)
        if beta == 1
        else exponential.softplus(as_tensor(input, "softplus") * beta) / beta
    )
