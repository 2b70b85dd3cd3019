"""Reductions in terms of the sums and extremes that kernels have, for inputs that should get no memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Shape
from nbtensor._core.state import as_tensor
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.exponential import exp, log
from nbtensor._ops.reduction import count
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _mean(x: Tensor, axes: Shape) -> Tensor:
    return _averaged(x.sum(axes, dtype=float64, keepdims=True) / count(x.shape, axes), x)


def _squares(x: Tensor, axes: Shape, correction: float) -> Tensor:
    wide = x.astype(float64, copy=False)
    return ((wide - _mean(wide, axes)) ** 2).sum(axes, keepdims=True) / max(
        count(x.shape, axes) - correction, 0
    )


def _root(x: Tensor) -> Tensor:
    """With no slope at zero."""
    return where(x == 0, 0, sqrt(x))


def _norm(x: Tensor, axes: Shape, order: float) -> Tensor | None:
    sizes = abs(x.astype(float64, copy=False))
    if order == 2:
        return _averaged(_root((sizes * sizes).sum(axes, keepdims=True)), x)
    if order in (1, math.inf):
        return _averaged((sizes.sum if order == 1 else sizes.max)(axes, keepdims=True), x)
    return None


def _shifted(x: Tensor, axes: Shape, careful: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The peak, `x` less that, and the sum of its exponentials."""
    x = x.astype(dtypes.computed(x.dtype), copy=False)
    peak = x.detach().max(axes, keepdims=True)
    peak = where(isfinite(peak), peak, 0) if careful else peak
    return peak, (rest := x - peak), exp(rest).sum(axes, keepdims=True)


def _logsumexp(x: Tensor, axes: Shape) -> Tensor:
    peak, _, total = _shifted(x, axes, True)
    return _averaged(peak + log(total), x)


def _softmax(x: Tensor, axes: Shape, logarithm: bool) -> Tensor:
    _, rest, total = _shifted(x, axes, False)
    return _averaged(rest - log(total) if logarithm else exp(rest) / total, x)


def _position(x: Tensor, axes: Shape, extreme: str) -> Tensor | None:
    if len(axes) != 1:
        return None
    x, size = x.detach(), x.shape[axes[0]]
    places = as_tensor(range(size), extreme, x.device).reshape(size, *[1] * (x.ndim - axes[0] - 1))
    return where((x == getattr(x, extreme)(axes, keepdims=True)) | (x != x), places, size).min(
        axes, keepdims=True
    )


def _averaged(result: Tensor, x: Tensor) -> Tensor:
    return result.astype(dtypes.averaged(x.dtype), copy=False)


# By the primitive's name. Each keeps the axes, and may give None.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": lambda x, axes, correction: _averaged(_squares(x, axes, correction), x),
    "std": lambda x, axes, correction: _averaged(_root(_squares(x, axes, correction)), x),
    "vector_norm": _norm,
    "logsumexp": _logsumexp,
    "softmax": lambda x, axes: _softmax(x, axes, False),
    "log_softmax": lambda x, axes: _softmax(x, axes, True),
    "any": lambda x, axes: (x != 0).max(axes, keepdims=True),
    "all": lambda x, axes: (x != 0).min(axes, keepdims=True),
    "argmax": lambda x, axes: _position(x, axes, "max"),
    "argmin": lambda x, axes: _position(x, axes, "min"),
}
