"""The gamma and beta functions, and the derivatives of digamma."""

from __future__ import annotations

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._kernels.scalar.program import Shortcut
from nbtensor._ops.chain import chain
from nbtensor._ops.data_types import result_type
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.selection import where
from nbtensor._ops.special import digamma, digamma_derivative, real_op, scipy_op, unimplemented_rule
from nbtensor._tensor import Tensor

HIGHEST_COMPILED_ORDER = 20  # of polygamma: each order has its own kernel, whose work is quadratic in it

_GAMMA = real_op(
    "gamma",
    "gamma(x)",
    lambda g, x, out: chain(g, out * digamma(x)),
    wide=True,
    shortcut=Shortcut("gamma_when_near(x)", "gamma_is_near(x)", required=True),
)


def gamma(z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the gamma function. It is infinite at 0, and NaN at the negative integers.

    Examples
    --------
    >>> nbt.special.gamma([0.5, 5.0])
    Tensor([ 1.77245385, 24.        ])
    """
    return _GAMMA.unary(z, out)


# digamma(x + y) - digamma(x), without the cancellation where x is far larger than y.
digamma_rise: Elementwise = real_op(
    "digamma_rise",
    "digamma_rise(x, y)",
    lambda g, x, y: chain(g, digamma_derivative(1)(x + y) - digamma_derivative(1)(x)),
    lambda g, x, y: chain(g, digamma_derivative(1)(x + y)),
    wide=True,
    shortcut=Shortcut(
        "digamma_rise_of_shapes(x, y)",
        "are_shapes(x, y)",
        required=True,
    ),
)
_BETALN = real_op(
    "betaln",
    "log_beta(x, y)",
    lambda g, x, y: -chain(g, digamma_rise(x, y)),
    lambda g, x, y: -chain(g, digamma_rise(y, x)),
    wide=True,
    shortcut=Shortcut("log_beta_of_shapes(x, y)", "are_shapes(x, y)", required=True),
)


def betaln(a: TensorLike, b: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm of ``abs(beta(a, b))``, accurately even if one argument dwarfs the other.

    Examples
    --------
    >>> nbt.special.betaln([2.0, 1e15], 0.5)
    Tensor([  0.28768207, -16.69702325])
    """
    return _BETALN.binary(a, b, out)


_BETA = real_op(
    "beta",
    "beta(x, y)",
    lambda g, x, y, out: -chain(g, out * digamma_rise(x, y)),
    lambda g, x, y, out: -chain(g, out * digamma_rise(y, x)),
    wide=True,
    shortcut=Shortcut("exp(log_beta_of_shapes(x, y))", "are_shapes(x, y)", required=True),
)


def beta(a: TensorLike, b: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``gamma(a) * gamma(b) / gamma(a + b)``.

    Examples
    --------
    >>> nbt.special.beta([1.0, 2.0], 4)
    Tensor([0.25, 0.05])
    """
    return _BETA.binary(a, b, out)


_order_rule = unimplemented_rule("polygamma: there is no derivative with respect to the order n; detach() it")
_zeta: Elementwise = scipy_op(
    "polygamma", _order_rule, lambda g, x, y: -chain(g, x * _zeta(x + 1, y)), ufunc="_zeta"
)


def polygamma(n: TensorLike, x: TensorLike) -> Tensor:
    """Return the derivative of order `n` of `digamma`.

    A Python integer up to 20 has a kernel. Other orders, and tensors of them, run on the CPU alone.

    Examples
    --------
    >>> nbt.special.polygamma(1, [1.0, 2.0])
    Tensor([1.64493407, 0.64493407])
    """
    if isinstance(n, int | np.integer) and 0 <= n <= HIGHEST_COMPILED_ORDER:
        return digamma_derivative(int(n)).unary(x) if n else digamma(x)
    device = device_of((n, x))
    x, n = as_tensor(x, "polygamma", device), as_tensor(n, "polygamma", device)
    dtypes.require_real(result_type(n, x), "polygamma")
    zeta_order = n.astype(dtypes.float64) + 1
    wide = x.astype(dtypes.float64, copy=False)
    result = where(
        zeta_order == 1, digamma(wide), (-1.0) ** zeta_order * gamma(zeta_order) * _zeta(zeta_order, wide)
    )
    return result.astype(dtypes.floating(x.dtype), copy=False)
