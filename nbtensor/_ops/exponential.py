"""Exponentials, logarithms and the activations built on them.

exp, expm1, log, log1p and sigmoid are within 3 ulp everywhere. Integers give floats.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike
from nbtensor._kernels.scalar.program import Shortcut
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.signatures import floating, real_floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _rounded_log(x: Array) -> Array:
    """Compute float32 in float64, since NumPy's float32 logarithm can be off by more than 3 ulp."""
    return np.log(x, dtype=np.float64).astype(x.dtype) if x.dtype == np.float32 else np.log(x)


_EXP = Elementwise(
    "exp",
    {"c": "complex_exp(x)", "": "exp(x)"},
    np.exp,
    lambda g, out: chain(g, out),
    shortcut=Shortcut("exp_when_normal(x)", "exp_is_normal(x)"),
    unvectorized="math.exp(x) if unlikely(not exp_is_normal(x)) else exp_when_normal(x)",
)


def exp(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return e to the power of each element.

    Examples
    --------
    >>> nbt.exp([0.0, 1.0])
    Tensor([1.        , 2.71828183])
    """
    return _EXP.unary(x, out)


def _expm1(x: Array) -> Array:
    """Correct NumPy's expm1, which gives NaN for some complex numbers whose exponential is defined."""
    if x.dtype.kind != "c":
        return np.expm1(x)
    return np.where(np.isfinite(x) & (x != 0), np.expm1(x), np.exp(x) - 1)


_EXPM1 = Elementwise(
    "expm1",
    {"c": "complex_expm1(x)", "": "expm1(x)"},
    _expm1,
    lambda g, x: chain(g, exp(x)),
    signature=floating,
    unvectorized="math.expm1(x)",
)


def expm1(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(x) - 1``, accurately near 0.

    Examples
    --------
    >>> nbt.expm1([1e-20])
    Tensor([1.e-20])
    """
    return _EXPM1.unary(x, out)


_LOG = Elementwise(
    "log",
    {"c": "complex_log(x)", "": "log(x)"},
    _rounded_log,
    lambda g, x: chain_over(g, x),
    signature=floating,
    shortcut=Shortcut("log_of_normal(x)", "is_positive_normal(x)"),
    unvectorized="math.log(x)",
)


def log(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the natural logarithm.

    Examples
    --------
    >>> nbt.log([1.0, 0.0, -1.0])
    Tensor([  0., -inf,  nan])
    """
    return _LOG.unary(x, out)


def _log1p(x: Array) -> Array:
    """Correct NumPy's log1p, which loses the real part for small complex numbers."""
    result = np.log1p(x)
    if x.dtype.kind != "c":
        return result
    near = np.log1p(x.real * (2 + x.real) + x.imag * x.imag) / 2
    return np.where(abs(x) < 0.5, near + 1j * result.imag, result)


_LOG1P = Elementwise(
    "log1p",
    {"c": "complex_log1p(x)", "": "log1p(x)"},
    _log1p,
    lambda g, x: chain_over(g, 1 + x),
    signature=floating,
)


def log1p(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``log(1 + x)``, accurately near 0.

    Examples
    --------
    >>> nbt.log1p([1e-20])
    Tensor([1.e-20])
    """
    return _LOG1P.unary(x, out)


_LOG2 = Elementwise(
    "log2",
    {"c": "complex_scaled(complex_log(x), 1 / math.log(2.0))", "": "log2(x)"},
    np.log2,
    lambda g, x: chain_over(g, x * math.log(2)),
    unvectorized="math.log2(x)",
)


def log2(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm to base 2.

    Examples
    --------
    >>> nbt.log2([1.0, 8.0])
    Tensor([0., 3.])
    """
    return _LOG2.unary(x, out)


_LOG10 = Elementwise(
    "log10",
    {"c": "complex_scaled(complex_log(x), 1 / math.log(10.0))", "": "math.log10(x)"},
    np.log10,
    lambda g, x: chain_over(g, x * math.log(10)),
    scalar_call=True,
)


def log10(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm to base 10.

    Examples
    --------
    >>> nbt.log10([1.0, 1000.0])
    Tensor([0., 3.])
    """
    return _LOG10.unary(x, out)


_LOGADDEXP = Elementwise(
    "logaddexp",
    "logaddexp(x, y)",
    np.logaddexp,
    lambda g, x, y: chain(g, sigmoid(x - y)),
    lambda g, x, y: chain(g, sigmoid(-(x - y))),  # a fused kernel shares `x - y` with the op itself
)


def logaddexp(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``log(exp(x) + exp(y))``, without overflow.

    Examples
    --------
    >>> nbt.logaddexp([1000.0], [1000.0])
    Tensor([1000.69314718])
    """
    return _LOGADDEXP.binary(x, y, out)


_SIGMOID = Elementwise(
    "sigmoid", "sigmoid(x)", None, lambda g, x, out: chain(g, out * sigmoid(-x)), signature=floating
)


def sigmoid(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logistic function, ``1 / (1 + exp(-x))``.

    Examples
    --------
    >>> nbt.sigmoid([-1000.0, 0.0, 1000.0])
    Tensor([0. , 0.5, 1. ])
    """
    return _SIGMOID.unary(x, out)


_SOFTPLUS = Elementwise(
    "softplus",
    "logaddexp(x, like(x, 0))",
    lambda x: np.logaddexp(x, x.dtype.type(0)),
    lambda g, x: chain(g, sigmoid(x)),
    signature=real_floating,
)


def softplus(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``log(1 + exp(x))``, without overflow.

    Examples
    --------
    >>> nbt.softplus([-1000.0, 0.0, 1000.0])
    Tensor([0.00000000e+00, 6.93147181e-01, 1.00000000e+03])
    """
    return _SOFTPLUS.unary(x, out)
