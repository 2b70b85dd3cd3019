"""The regularized incomplete gamma and beta functions: SciPy's values, and derivatives of our own."""

from __future__ import annotations

from nbtensor._core.primitive import Rule
from nbtensor._core.state import TensorLike
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.exponential import log, log1p
from nbtensor._ops.selection import where
from nbtensor._ops.special import digamma, real_op, scipy_op, unimplemented_rule
from nbtensor._tensor import Tensor
from nbtensor.special._gamma import digamma_rise


def _third_order(name: str) -> list[Rule]:
    return [
        unimplemented_rule(f"{name}: derivatives with respect to a shape parameter go only to second order")
    ] * 3


def _gamma_score(a: Tensor, x: Tensor, density: Tensor) -> Tensor:
    """Return the derivative of the gamma density with respect to its shape `a`."""
    return chain(density, log(x) - digamma(a))


_gamma_density = real_op(
    "gamma_density",
    "gamma_density(x, y)",
    lambda g, x, y, out: chain(g, _gamma_score(x, y, out)),
    lambda g, x, y, out: chain(g, out * (chain_over(x - 1, y) - 1)),
    wide=True,
)
_gamma_curvature = real_op(
    "gammainc_curvature",
    "gamma_shape_slope(x, y, 2)",
    *_third_order("gammainc"),
    wide=True,
)
_gamma_slope = real_op(
    "gammainc_slope",
    "gamma_shape_slope(x, y, 1)",
    lambda g, x, y: chain(g, _gamma_curvature(x, y)),
    lambda g, x, y: chain(g, _gamma_score(x, y, _gamma_density(x, y))),
    wide=True,
)
_GAMMAINC = scipy_op(
    "gammainc", lambda g, x, y: chain(g, _gamma_slope(x, y)), lambda g, x, y: chain(g, _gamma_density(x, y))
)


def gammainc(a: TensorLike, x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the regularized lower incomplete gamma function: the gamma distribution's mass below `x`.

    Examples
    --------
    >>> nbt.special.gammainc(2.0, [0.0, 1.0])
    Tensor([0.        , 0.26424112])
    """
    return _GAMMAINC.binary(a, x, out)


_GAMMAINCC = scipy_op(
    "gammaincc",
    lambda g, x, y: -chain(g, _gamma_slope(x, y)),
    lambda g, x, y: -chain(g, _gamma_density(x, y)),
)


def gammaincc(a: TensorLike, x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``1 - gammainc(a, x)``, accurately for large `x`.

    Examples
    --------
    >>> nbt.special.gammaincc(2.0, [0.0, 100.0])
    Tensor([1.00000000e+00, 3.75727674e-42])
    """
    return _GAMMAINCC.binary(a, x, out)


def _beta_score(a: Tensor, b: Tensor, logarithm: Tensor, density: Tensor) -> Tensor:
    """Return the derivative of the beta density with respect to `a`, the exponent of `exp(logarithm)`."""
    return chain(density, logarithm + digamma_rise(a, b))


_beta_density = real_op(
    "beta_density",
    "beta_density(x, y, z)",
    lambda g, x, y, z, out: chain(g, _beta_score(x, y, log(z), out)),
    lambda g, x, y, z, out: chain(g, _beta_score(y, x, log1p(0.0 - z), out)),
    lambda g, x, y, z, out: chain(g, out * (chain_over(x - 1, z) - chain_over(y - 1, 1 - z))),
    wide=True,
)


def _beta_slope_by_x(g: Tensor, x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> Tensor:
    density = _beta_density(x, y, z)
    return chain(g, where(w == 0, _beta_score(x, y, log(z), density), _beta_score(y, x, log1p(-z), density)))


# The last operand counts the derivatives with respect to b, so that one kernel serves both shapes.
_beta_curvature = real_op(
    "betainc_curvature",
    "beta_shape_slope(x, y, z, w, 2)",
    *_third_order("betainc"),
    wide=True,
)
_beta_slope = real_op(
    "betainc_slope",
    "beta_shape_slope(x, y, z, w, 1)",
    lambda g, x, y, z, w: chain(g, _beta_curvature(x, y, z, w)),
    lambda g, x, y, z, w: chain(g, _beta_curvature(x, y, z, w + 1)),
    _beta_slope_by_x,
    wide=True,
)
_BETAINC = scipy_op(
    "betainc",
    lambda g, x, y, z: chain(g, _beta_slope(x, y, z, 0.0)),
    lambda g, x, y, z: chain(g, _beta_slope(x, y, z, 1.0)),
    lambda g, x, y, z: chain(g, _beta_density(x, y, z)),
)


def betainc(a: TensorLike, b: TensorLike, x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the regularized incomplete beta function: the beta distribution's mass below `x`.

    Examples
    --------
    >>> nbt.special.betainc(2.0, 1.0, [0.5, 1.0])
    Tensor([0.25, 1.  ])
    """
    return _BETAINC(a, b, x, out=out)
