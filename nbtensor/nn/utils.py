"""Gradient clipping, as in `torch.nn.utils`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import float64
from nbtensor._core.apply import check, raiser
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.state import wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing, tracing_with
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.join import stack
from nbtensor._ops.norm import vector_norm
from nbtensor._ops.selection import clip, minimum
from nbtensor._tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clip the total norm of the parameters' gradients, in place.

    Parameters
    ----------
    parameters
        A tensor, or several such as ``module.parameters()``. Those with no gradient are skipped.
    max_norm
        The maximum norm of all the gradients, viewed as one vector.
    norm_type
        The order of the norm, which may be ``inf``.
    error_if_nonfinite
        Raise RuntimeError if the norm is NaN or infinite. Otherwise one NaN spreads to all the gradients.

    Returns
    -------
    Tensor
        The total norm before clipping. It is float64, so narrower gradients cannot overflow it.

    Examples
    --------
    >>> w = nbt.zeros(2, nbt.float32)
    >>> w.grad = [3e20, 4e20]
    >>> round(nbt.nn.utils.clip_grad_norm_(w, 1.0).item() / 1e20, 3), w.grad
    (5.0, Tensor([0.6, 0.8], dtype=float32))
    """
    gradients, order = _gradients(parameters, "clip_grad_norm_"), float(norm_type)
    if not (max_norm >= 0 and order > 0):
        raise ValueError(
            f"clip_grad_norm_: needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}"
        )
    if not gradients:
        return Tensor(0.0)
    with no_grad():
        total = vector_norm(stack([_norm(g, order).to(gradients[0].device) for g in gradients]), ord=order)
        if error_if_nonfinite:
            message = "clip_grad_norm_: the gradients' norm is {}, so they cannot be clipped"
            check(~isfinite(total), raiser(RuntimeError, message), total)
        factor = minimum(max_norm / (total + 1e-6), 1.0)
        if max_norm < math.inf and (is_cuda(factor.device) or tracing() or factor != 1):
            for g in gradients:
                g *= factor.to(g.device)
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clip each element of the parameters' gradients to ``[-clip_value, clip_value]``, in place.

    Examples
    --------
    >>> w = nbt.zeros(2)
    >>> w.grad = [0.5, -4.0]
    >>> nbt.nn.utils.clip_grad_value_(w, 1.0)
    >>> w.grad
    Tensor([ 0.5, -1. ])
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must be non-negative, not {clip_value}")
    with no_grad():
        for g in _gradients(parameters, "clip_grad_value_"):
            clip(g, -clip_value, clip_value, out=g)


def _gradients(parameters: Tensor | Iterable[Tensor], op: str) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: needs tensors, such as module.parameters(), not {type(x).__name__}")
    return [x.grad for x in dict.fromkeys(tensors) if x.grad is not None and x.size]


def _norm(g: Tensor, order: float) -> Tensor:
    """Return the norm of `g` as float64."""
    g = abs(g) if g.dtype.kind == "c" else g
    if g.dtype == float64 or order != 2:
        values = g if order == math.inf else g.astype(float64, copy=False)
        return vector_norm(values, ord=order).astype(float64)
    fold = summing(formula("x * x", (g.dtype,), float64, float64), "math.sqrt(x)", float64)
    if (trace := tracing_with(g)) is not None:
        return trace.fold(fold, [g], tuple(range(g.ndim))).reshape(())
    return wrap(
        kernels_for(g.device).reduce.reduce(fold, [g._array], tuple(range(g.ndim))).reshape(()), g.device
    )
