"""The error function, which is within 3 ulp everywhere, and the gamma function's logarithm."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base.disturbances import imported
from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp
from nbtensor._ops.signatures import floating, real_floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _bell(x: Tensor) -> Tensor:
    return exp(-x * x) * (2 / math.sqrt(math.pi))


_ERF = Elementwise("erf", "erf(x)", None, lambda g, x: chain(g, _bell(x)), signature=floating)


def erf(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the error function.

    Examples
    --------
    >>> nbt.erf([0.0, 1.0])
    Tensor([0.        , 0.84270079])
    """
    return _ERF.unary(x, out)


_ERFC = Elementwise("erfc", "math.erfc(x)", None, lambda g, x: -chain(g, _bell(x)), signature=floating)


def erfc(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``1 - erf(x)``, accurately for large `x`.

    Examples
    --------
    >>> nbt.erfc([0.0, 10.0])
    Tensor([1.00000000e+00, 2.08848758e-45])
    """
    return _ERFC.unary(x, out)


_LGAMMA = Elementwise("lgamma", "math.lgamma(x)", None, lambda g, x: chain(g, digamma(x)), signature=floating)


def lgamma(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the logarithm of the size of the gamma function.

    Examples
    --------
    >>> nbt.lgamma([1.0, 4.0])
    Tensor([0.        , 1.79175947])
    """
    return _LGAMMA.unary(x, out)


POLYGAMMA_ORDERS: dict[object, int] = {}  # by primitive, for compiled loops, which cannot call SciPy


@functools.cache
def _polygamma(order: int) -> Elementwise:
    """The derivative of `digamma` of this order, from SciPy."""

    def compute(x: Array) -> Array:
        special, wide = imported("scipy.special"), x.astype(np.float64, copy=False)
        return (special.polygamma(order, wide) if order else special.psi(wide)).astype(x.dtype)

    op = Elementwise(
        "digamma", None, compute, lambda g, x: chain(g, _polygamma(order + 1)(x)), signature=real_floating
    )
    POLYGAMMA_ORDERS[op.primitive] = order
    return op


def digamma(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the derivative of `lgamma`.

    Examples
    --------
    >>> nbt.digamma([1.0, 2.0])
    Tensor([-0.57721566,  0.42278434])
    """
    return _polygamma(0)(x, out=out)
