"""The normal distribution, and the error function's relatives. Their derivatives hold in the far tails."""

from __future__ import annotations

import math

from nbtensor._core.state import TensorLike
from nbtensor._ops.chain import chain, chain_either, chain_over
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp
from nbtensor._ops.special import real_op
from nbtensor._tensor import Tensor

_density: Elementwise = real_op(
    "normal_density", "normal_density(x)", lambda g, x, out: -chain(g, chain_either(out, x))
)
_NDTR = real_op("ndtr", "normal_cdf(x)", lambda g, x: chain(g, _density(x)))


def ndtr(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the standard normal distribution function.

    Examples
    --------
    >>> nbt.special.ndtr([-10.0, 0.0])
    Tensor([7.61985302e-24, 5.00000000e-01])
    """
    return _NDTR.unary(x, out)


# The inverse Mills ratio is the density over `ndtr`, and the mean gap is `x` plus that ratio.
_mean_gap: Elementwise = real_op(
    "normal_mean_gap",
    "normal_mean_gap(x)",
    lambda g, x, out: chain(g, 1 - chain_either(_inverse_mills(x), out)),
)
_inverse_mills: Elementwise = real_op(
    "inverse_mills",
    "log_normal_cdf_slope(x)",
    lambda g, x, out: -chain(g, chain(out, _mean_gap(x))),
)
_LOG_NDTR = real_op("log_ndtr", "log_normal_cdf(x)", lambda g, x: chain(g, _inverse_mills(x)))


def log_ndtr(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm of `ndtr`, which stays finite where that underflows.

    Examples
    --------
    >>> nbt.special.log_ndtr([-40.0, 0.0])
    Tensor([-8.04608442e+02, -6.93147181e-01])
    """
    return _LOG_NDTR.unary(x, out)


_NDTRI = real_op("ndtri", "normal_quantile(x)", lambda g, out: chain_over(g, _density(out)))


def ndtri(p: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the standard normal quantile: the inverse of `ndtr`.

    Examples
    --------
    >>> nbt.special.ndtri([0.0, 0.5, 0.975])
    Tensor([      -inf, 0.        , 1.95996398])
    """
    return _NDTRI.unary(p, out)


def _inverse_slope(out: Tensor) -> Tensor:
    return exp(out * out) * (math.sqrt(math.pi) / 2)


_ERFINV = real_op("erfinv", "erfinv(x)", lambda g, out: chain(g, _inverse_slope(out)))


def erfinv(y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse of `erf`.

    Examples
    --------
    >>> nbt.special.erfinv([0.5, 1.0])
    Tensor([0.47693628,        inf])
    """
    return _ERFINV.unary(y, out)


_ERFCINV = real_op("erfcinv", "erfcinv(x)", lambda g, out: -chain(g, _inverse_slope(out)))


def erfcinv(y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse of `erfc`.

    Examples
    --------
    >>> nbt.special.erfcinv([1e-100, 1.0])
    Tensor([15.0655747,  0.       ])
    """
    return _ERFCINV.unary(y, out)


# The recurrence among the derivatives cancels for large x, so it gives only the third and later ones.
_curvature: Elementwise = real_op(
    "erfcx_curvature",
    "erfcx_curvature(x)",
    lambda g, x, out: chain(g, 2 * x * out + 4 * _slope(x)),
)
_slope: Elementwise = real_op("erfcx_slope", "erfcx_slope(x)", lambda g, x: chain(g, _curvature(x)))
_ERFCX = real_op("erfcx", "erfcx(x)", lambda g, x: chain(g, _slope(x)))


def erfcx(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(x**2) * erfc(x)``, which neither overflows nor underflows for large `x`.

    Examples
    --------
    >>> nbt.special.erfcx([0.0, 100.0])
    Tensor([1.        , 0.00564161])
    """
    return _ERFCX.unary(x, out)
