"""Elementwise losses, which compare each element of an input with the same element of a target."""

from __future__ import annotations

from typing import Any, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import DType
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp, log, log1p, sigmoid, softplus
from nbtensor._ops.selection import maximum
from nbtensor._ops.signatures import real_floating
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import LossReduction, as_floats, as_type, reduce_losses

_SQUARED_ERROR = Elementwise(
    "mse_loss",
    "(x - y) * (x - y)",
    None,
    lambda g, x, y: chain(g, (x - y) * 2),
    lambda g, x, y: chain(g, (y - x) * 2),
    signature=real_floating,
)


def mse_loss(input: TensorLike, target: TensorLike, *, reduction: LossReduction = "mean") -> Tensor:
    """Return the mean squared error between `input` and `target`.

    The shapes must be equal, since broadcasting here is usually a mistake. `reduction` is "mean", "sum", or
    "none" for the loss of each element.

    Examples
    --------
    >>> nbt.nn.functional.mse_loss([1.0, 2.0], [1.0, 5.0])
    Tensor(4.5)
    """
    x, y, dtype = _input_and_target("mse_loss", input, target)
    return reduce_losses(_SQUARED_ERROR.binary(x, y), reduction, dtype, "mse_loss")


MIN_LOG, MIN_VARIANCE = -100, 1e-12  # PyTorch's clamps, which keep the loss and its gradient finite

_BCE = Elementwise(
    "binary_cross_entropy",
    f"(y - like(x, 1)) * maximum(log1p(-x), like(x, {MIN_LOG})) - y * maximum(log(x), like(x, {MIN_LOG}))",
    None,
    lambda g, x, y: chain_over(chain(g, x - y), maximum(x * (1 - x), MIN_VARIANCE)),
    lambda g, x: chain(g, maximum(log1p(-x), MIN_LOG) - maximum(log(x), MIN_LOG)),
    signature=real_floating,
)


def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: LossReduction = "mean",
) -> Tensor:
    """Return the binary cross-entropy between the probabilities `input` and `target`.

    Each element's loss is ``-target * log(input) - (1 - target) * log(1 - input)``, times `weight`. The
    logarithms are clamped at -100. `input` and `target` have the same shape, to which `weight` broadcasts,
    and values from 0 to 1. `reduction` is "mean", "sum" or "none".

    Examples
    --------
    >>> nbt.nn.functional.binary_cross_entropy([0.5, 0.0], [1, 1], reduction="none")
    Tensor([  0.69314718, 100.        ])
    """
    op = "binary_cross_entropy"
    x, y, dtype = _input_and_target(op, input, target)
    for name, part in (("input", x), ("target", y)):
        if part.size:
            message = f"{op}: the {name} must be from 0 to 1; for logits, use {op}_with_logits"
            check(~((part.detach().min() >= 0) & (part.detach().max() <= 1)), raiser(ValueError, message))
    return reduce_losses(_apply_weight(_BCE.binary(x, y), weight, op), reduction, dtype, op)


_BCE_WITH_LOGITS = Elementwise(
    "binary_cross_entropy_with_logits",
    "chain(select(x < like(x, 0), -y * z, like(x, 1) - y), x)"
    " + fma(y, z - like(x, 1), 1) * log1p(exp_nonpositive(-abs(x)))",
    None,
    lambda g, x, y, z: chain(g, (1 - y) * sigmoid(x) - y * z * sigmoid(-x)),
    lambda g, x, z: chain(g, z * softplus(-x) - softplus(x)),
    lambda g, x, y: chain(g, y * softplus(-x)),
    signature=real_floating,
)


def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    reduction: LossReduction = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """Return the binary cross-entropy between ``sigmoid(input)`` and `target`, computed stably from logits.

    Unlike `binary_cross_entropy`, it does not clamp the logarithms. `pos_weight` scales the loss of positive
    targets, and `weight` the whole loss of each element. Both broadcast to the shape of `input`, which
    `target` must have. `reduction` is "mean", "sum" or "none".

    Examples
    --------
    >>> nbt.nn.functional.binary_cross_entropy_with_logits([0.0, -1000.0], [1, 1], reduction="none")
    Tensor([6.93147181e-01, 1.00000000e+03])
    """
    op = "binary_cross_entropy_with_logits"
    x, y, dtype = _input_and_target(op, input, target)
    losses = _BCE_WITH_LOGITS(x, y, 1 if pos_weight is None else _factor(pos_weight, x, op))
    return reduce_losses(_apply_weight(losses, weight, op), reduction, dtype, op)


_DIVERGENCE = Elementwise(
    "kl_div",
    "chain(y, log(y) - x)",
    None,
    lambda g, y: chain(g, -y),
    lambda g, x, y: chain(g, log(y) - x + 1),
    signature=real_floating,
)
_LOG_DIVERGENCE = Elementwise(
    "kl_div",
    "chain(exp(y), y - x)",
    None,
    lambda g, y: chain(g, -exp(y)),
    lambda g, x, y: chain(g, chain(exp(y), y - x + 1)),
    signature=real_floating,
)


def kl_div(
    input: TensorLike,
    target: TensorLike,
    *,
    reduction: LossReduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """Return the Kullback-Leibler divergence loss, for an `input` of log-probabilities.

    Each element's loss is ``target * (log(target) - input)``, which is 0 where the target is 0.

    Parameters
    ----------
    reduction
        "batchmean" divides the sum by the batch size, which gives the mean KL divergence of the samples.
        "mean" divides it by the number of elements. "sum" and "none" are also accepted.
    log_target
        Whether `target` holds log-probabilities too. Use this if the target requires gradients, since the
        derivative at a probability of 0 is infinite.

    Examples
    --------
    >>> nbt.nn.functional.kl_div(nbt.log([[0.5, 0.5]]), [[1.0, 0.0]], reduction="batchmean")
    Tensor(0.69314718)
    """
    op = "kl_div"
    x, y, dtype = _input_and_target(op, input, target)
    if reduction not in ("batchmean", "mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'batchmean', 'mean', 'sum' or 'none', not {reduction!r}")
    losses = (_LOG_DIVERGENCE if log_target else _DIVERGENCE).binary(x, y)
    if reduction == "batchmean":
        return as_type(losses.sum() / (len(x) if x.ndim else 1), dtype)
    return reduce_losses(losses, reduction, dtype, op)


def _input_and_target(op: str, input: Any, target: Any) -> tuple[Tensor, Tensor, DType]:
    """Return the input and the target in the input's compute dtype, and the result's dtype."""
    (x,), dtype = as_floats(op, as_tensor(input, op, device_of([target])))
    y = as_tensor(target, op, x.device)
    dtypes.require_real(y.dtype, op)
    if y._array.shape != x._array.shape:
        raise ValueError(
            f"{op}: the target must have shape {x.shape}, like the input, not {y.shape}; "
            "reshape or broadcast it first"
        )
    return x, as_type(y, x.dtype), dtype


def _factor(weight: Any, x: Tensor, op: str) -> Tensor:
    factor = as_type(as_tensor(weight, op, x.device), x.dtype)
    if not shapes.broadcasts_to(factor.shape, x.shape):
        raise ValueError(f"{op}: a weight of shape {factor.shape} does not broadcast to {x.shape}")
    return factor


def _apply_weight(losses: Tensor, weight: Any, op: str) -> Tensor:
    return losses if weight is None else chain(_factor(weight, losses, op), losses)
