"""Activation functions. Each runs in one pass over its input, and so does its gradient."""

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
from nbtensor.nn.functional._arguments import maybe_inplace

INV_SQRT_2PI = 1 / math.sqrt(2 * math.pi)
# GELU's tanh approximation equals x * sigmoid(GELU_LINEAR * (x + GELU_CUBIC * x**3)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Apply the rectified linear unit, ``maximum(input, 0)``.

    With `inplace`, the result is written to `input`, which must be a tensor.

    Examples
    --------
    >>> nbt.nn.functional.relu([-1.0, 2.0])
    Tensor([0., 2.])
    """
    return maybe_inplace(selection.relu(input), input, inplace)


_LEAKY_RELU = Elementwise(
    "leaky_relu",
    "select(x > like(x, 0), x, x * y)",
    None,
    lambda g, x, y: where(x > 0, g, chain(g, y)),
    lambda g, x: chain(g, minimum(x, 0)),
    signature=real_floating,
)


def leaky_relu(input: TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Apply leaky ReLU: `input` where it is positive, and ``negative_slope * input`` elsewhere.

    With `inplace`, the result is written to `input`.

    Examples
    --------
    >>> nbt.nn.functional.leaky_relu([-1.0, 2.0])
    Tensor([-0.01,  2.  ])
    """
    return maybe_inplace(_LEAKY_RELU(input, negative_slope), input, inplace)


_ELU = Elementwise(
    "elu",
    "select(x > like(x, 0), x, expm1(x) * y)",
    None,
    lambda g, x, y: where(x > 0, g, chain(g, y * exp(where(x > 0, 0, x)))),
    lambda g, x: chain(g, exponential.expm1(minimum(x, 0))),
    signature=real_floating,
)


def elu(input: TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Apply ELU: `input` where it is positive, and ``alpha * (exp(input) - 1)`` elsewhere.

    With `inplace`, the result is written to `input`.

    Examples
    --------
    >>> nbt.nn.functional.elu([-100.0, 2.0])
    Tensor([-1.,  2.])
    """
    return maybe_inplace(_ELU(input, alpha), input, inplace)


def _gated_derivative(x: Tensor, inner: Tensor, inner_derivative: Any) -> Tensor:
    """Return the derivative of ``x * sigmoid(inner)`` with respect to `x`."""
    gate = sigmoid(inner)
    return gate + x * inner_derivative * gate * sigmoid(-inner)


def _silu_rule(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -1000, 1000)  # avoids inf * 0
    return chain(g, _gated_derivative(x, x, 1))


_SILU = Elementwise("silu", "chain(sigmoid(x), x)", None, _silu_rule, signature=real_floating)


def silu(input: TensorLike, inplace: bool = False) -> Tensor:
    """Apply the sigmoid linear unit (swish), ``input * sigmoid(input)``.

    With `inplace`, the result is written to `input`.

    Examples
    --------
    >>> nbt.nn.functional.silu([-nbt.inf, 0.0, 100.0])
    Tensor([  0.,   0., 100.])
    """
    return maybe_inplace(_SILU.unary(input), input, inplace)


def _normal_pdf(x: Tensor) -> Tensor:
    return exp(x * x * -0.5) * INV_SQRT_2PI


def _tanh_gelu_rule(g: Tensor, x: Tensor) -> Tensor:
    x = clip(x, -25, 25)  # keeps the cube finite in float16
    square = x * x
    inner = x * (square * (GELU_LINEAR * GELU_CUBIC) + GELU_LINEAR)
    inner_derivative = square * (3 * GELU_LINEAR * GELU_CUBIC) + GELU_LINEAR
    return chain(g, _gated_derivative(x, inner, inner_derivative))


_GELU_DERIVATIVE = Elementwise(
    "gelu",
    "gelu_slope(x)",
    None,
    lambda g, x: chain(g, chain(_normal_pdf(x), 2 - x * x)),
    signature=real_floating,
)
_GELUS = {
    "none": Elementwise(
        "gelu",
        "chain(normal_below(x), x)",
        None,
        lambda g, x: chain(g, _GELU_DERIVATIVE(x)),
        signature=real_floating,
    ),
    "tanh": Elementwise(
        "gelu",
        f"chain(sigmoid(x * fma(x * x, {GELU_LINEAR * GELU_CUBIC}, {GELU_LINEAR})), x)",
        None,
        _tanh_gelu_rule,
        signature=real_floating,
    ),
}


def gelu(input: TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Apply the Gaussian error linear unit: `input` times the standard normal CDF of `input`.

    ``approximate="tanh"`` selects the tanh approximation that GPT uses.

    Examples
    --------
    >>> nbt.nn.functional.gelu([-1.0, 0.0, 1.0])
    Tensor([-0.15865525,  0.        ,  0.84134475])
    """
    if approximate not in _GELUS:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _GELUS[approximate].unary(input)


def softplus(input: TensorLike, beta: float = 1.0) -> Tensor:
    """Apply softplus, ``log(1 + exp(beta * input)) / beta``.

    It does not overflow, so it has no `threshold` argument.

    Examples
    --------
    >>> nbt.nn.functional.softplus([0.0, 1000.0], beta=2)
    Tensor([3.4657359e-01, 1.0000000e+03])
    """
    if beta == 1:
        return exponential.softplus(input)
    return exponential.softplus(as_tensor(input, "softplus") * beta) / beta
