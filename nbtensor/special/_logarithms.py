"""Logarithms as likelihoods and entropies need them, and softmax with SciPy's defaults."""

from __future__ import annotations

import math
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.shapes import Axes
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops import softmax as ops
from nbtensor._ops.arithmetic import sign
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.comparison import isfinite, not_equal
from nbtensor._ops.creation import zeros
from nbtensor._ops.data_types import result_type
from nbtensor._ops.exponential import exp, log, log1p, sigmoid
from nbtensor._ops.selection import where
from nbtensor._ops.special import real_op
from nbtensor._tensor import Tensor

_LOGIT = real_op(
    "logit",
    # Near 0.5 the quotient is close to 1, and its logarithm would lose digits.
    "select(x < like(x, 0.25), log(x / (like(x, 1) - x)), log1p(fma(x, 2, -1) / (like(x, 1) - x)))",
    lambda g, x: chain_over(g, x * (1 - x)),
)


def logit(p: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``log(p / (1 - p))``: the inverse of `expit`.

    Examples
    --------
    >>> nbt.special.logit([0.0, 0.5, 0.75])
    Tensor([      -inf, 0.        , 1.09861229])
    """
    return _LOGIT.unary(p, out)


_LOG_EXPIT = real_op("log_expit", "-logaddexp(-x, like(x, 0))", lambda g, x: chain(g, sigmoid(-x)))


def log_expit(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm of `expit`, which stays finite where that underflows.

    Examples
    --------
    >>> nbt.special.log_expit([-1000.0, 0.0])
    Tensor([-1.00000000e+03, -6.93147181e-01])
    """
    return _LOG_EXPIT.unary(x, out)


_XLOGY = real_op(
    "xlogy",
    "select(y == y, chain(x, log(y)), y)",
    lambda g, y: chain(g, log(y)),
    lambda g, x, y: chain(g, chain_over(x, y)),
)


def xlogy(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x * log(y)``, but 0 where `x` is 0, unless `y` is NaN. The gradient for `y` is 0 there too.

    Examples
    --------
    >>> nbt.special.xlogy([0.0, 2.0], [0.0, 0.5])
    Tensor([ 0.        , -1.38629436])
    """
    return _XLOGY.binary(x, y, out)


_XLOG1PY = real_op(
    "xlog1py",
    "select(y == y, chain(x, log1p(y)), y)",
    lambda g, y: chain(g, log1p(y)),
    lambda g, x, y: chain(g, chain_over(x, 1 + y)),
)


def xlog1py(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x * log1p(y)``, but 0 where `x` is 0, as `xlogy` does.

    Examples
    --------
    >>> nbt.special.xlog1py([0.0, 2.0], [-1.0, -0.5])
    Tensor([ 0.        , -1.38629436])
    """
    return _XLOG1PY.binary(x, y, out)


_ENTR = real_op(
    "entr",
    "select(x < like(x, 0), like(x, -math.inf), chain(-x, log(x)))",
    lambda g, x: chain(g, -1 - log(x)),
)


def entr(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``-x * log(x)``, which is 0 at 0, and minus infinity below.

    Examples
    --------
    >>> nbt.special.entr([0.0, 0.5])
    Tensor([0.        , 0.34657359])
    """
    return _ENTR.unary(x, out)


def softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """Return `nbtensor.softmax`, by default over all elements.

    Examples
    --------
    >>> nbt.special.softmax([[0.0], [0.0]])
    Tensor([[0.5],
            [0.5]])
    """
    return ops.softmax(x, axis)


def log_softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """Return `nbtensor.log_softmax`, by default over all elements.

    Examples
    --------
    >>> nbt.special.log_softmax([[0.0], [-1000.0]])
    Tensor([[    0.],
            [-1000.]])
    """
    return ops.log_softmax(x, axis)


def logsumexp(
    a: TensorLike,
    axis: Axes = None,
    b: TensorLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """Return ``log(sum(b * exp(a)))`` over `axis`, or over all elements.

    A weight of 0 leaves its element out. A negative sum gives NaN, or with `return_sign`, the logarithm of
    its absolute value and then its sign.

    Examples
    --------
    >>> nbt.special.logsumexp([1000.0, 1000.0], b=[0.25, 0.75])
    Tensor(1000.)
    """
    if b is None and not return_sign:
        return ops.logsumexp(a, axis, keepdims=keepdims)
    a = as_tensor(a, "logsumexp", device_of((a, b)))
    b = 1 if b is None else b
    weights = b if isinstance(b, int | float) else as_tensor(b, "logsumexp", a.device)
    dtype = dtypes.floating(result_type(a, weights))
    dtypes.require_real(dtype, "logsumexp")
    a = a.astype(dtypes.computed(dtype), copy=False)
    counted = where(not_equal(weights, zeros((), a.dtype, device=a.device)), a.detach(), -math.inf)
    shift = ops.logsumexp(counted, axis, keepdims=True)  # unlike a maximum, defined on an empty axis
    shift = where(isfinite(shift), shift, 0)
    total = chain(weights, exp(a - shift)).sum(axis, keepdims=keepdims)
    result = (log(abs(total) if return_sign else total) + shift.reshape(total.shape)).astype(
        dtype, copy=False
    )
    return (result, sign(total.detach()).astype(dtype, copy=False)) if return_sign else result
