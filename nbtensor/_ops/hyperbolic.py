"""The hyperbolic functions and their inverses. tanh is within 3 ulp everywhere."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._core.state import TensorLike
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.trigonometric import hypot

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_TANH = Elementwise(
    "tanh", {"c": "complex_tanh(x)", "": "tanh(x)"}, np.tanh, lambda g, out: chain(g, 1 - out * out)
)


def tanh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the hyperbolic tangent.

    Examples
    --------
    >>> nbt.tanh([0.0, 100.0])
    Tensor([0., 1.])
    """
    return _TANH.unary(x, out)


_SINH = Elementwise(
    "sinh",
    {"c": "complex_sinh(x)", "": "math.sinh(x)"},
    np.sinh,
    lambda g, x: chain(g, cosh(x)),
    scalar_call=True,
)


def sinh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the hyperbolic sine.

    Examples
    --------
    >>> nbt.sinh([0.0, 1.0])
    Tensor([0.        , 1.17520119])
    """
    return _SINH.unary(x, out)


_COSH = Elementwise(
    "cosh",
    {"c": "complex_cosh(x)", "": "math.cosh(x)"},
    np.cosh,
    lambda g, x: chain(g, sinh(x)),
    scalar_call=True,
)


def cosh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the hyperbolic cosine.

    Examples
    --------
    >>> nbt.cosh([0.0, 1.0])
    Tensor([1.        , 1.54308063])
    """
    return _COSH.unary(x, out)


def _root_of_one_plus_square(x: Tensor) -> Tensor:
    return sqrt(1 + 1j * x) * sqrt(1 - 1j * x) if x.dtype.kind == "c" else hypot(x, 1)


_ASINH = Elementwise(
    "asinh",
    {"c": "complex_asinh(x)", "": "math.asinh(x)"},
    np.arcsinh,
    lambda g, x: chain_over(g, _root_of_one_plus_square(x)),
    scalar_call=True,
)


def asinh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse hyperbolic sine.

    Examples
    --------
    >>> nbt.asinh([0.0, 1.0])
    Tensor([0.        , 0.88137359])
    """
    return _ASINH.unary(x, out)


_ACOSH = Elementwise(
    "acosh",
    {"c": "complex_acosh(x)", "": "math.acosh(x)"},
    np.arccosh,
    lambda g, x: chain_over(g, sqrt(x - 1) * sqrt(x + 1)),
    scalar_call=True,
)


def acosh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse hyperbolic cosine.

    Examples
    --------
    >>> nbt.acosh([1.0, 2.0])
    Tensor([0.       , 1.3169579])
    """
    return _ACOSH.unary(x, out)


_ATANH = Elementwise(
    "atanh",
    {"c": "complex_atanh(x)", "": "math.atanh(x)"},
    np.arctanh,
    lambda g, x: chain_over(g, (1 - x) * (1 + x)),
    scalar_call=True,
)


def atanh(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse hyperbolic tangent.

    Examples
    --------
    >>> nbt.atanh([0.0, 1.0])
    Tensor([ 0., inf])
    """
    return _ATANH.unary(x, out)
