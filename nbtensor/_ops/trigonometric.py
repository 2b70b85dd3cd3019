"""Trigonometry, in radians. sin and cos are within 3 ulp everywhere. Integers give floats."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._core.state import TensorLike
from nbtensor._kernels.scalar.program import Shortcut
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.elementwise import Elementwise

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_SIN = Elementwise(
    "sin",
    {"c": "complex_sin(x)", "": "sin(x)"},
    np.sin,
    lambda g, x: chain(g, cos(x)),
    shortcut=Shortcut("sin_within_reach(x)", "within_reach(x)", required=True),
)


def sin(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the sine.

    Examples
    --------
    >>> nbt.sin([0.0, 1.0])
    Tensor([0.        , 0.84147098])
    """
    return _SIN.unary(x, out)


_COS = Elementwise(
    "cos",
    {"c": "complex_cos(x)", "": "cos(x)"},
    np.cos,
    lambda g, x: -chain(g, sin(x)),
    shortcut=Shortcut("cos_within_reach(x)", "within_reach(x)", required=True),
)


def cos(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the cosine.

    Examples
    --------
    >>> nbt.cos([0.0, 1.0])
    Tensor([1.        , 0.54030231])
    """
    return _COS.unary(x, out)


_TAN = Elementwise(
    "tan",
    {"c": "complex_tan(x)", "": "tan(x)"},
    np.tan,
    lambda g, out: chain(g, 1 + out * out),
    scalar_call=True,
)


def tan(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the tangent.

    Examples
    --------
    >>> nbt.tan([0.0, 1.0])
    Tensor([0.        , 1.55740772])
    """
    return _TAN.unary(x, out)


_ASIN = Elementwise(
    "asin",
    {"c": "complex_asin(x)", "": "math.asin(x)"},
    np.arcsin,
    lambda g, x: chain_over(g, sqrt((1 - x) * (1 + x))),
    scalar_call=True,
)


def asin(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse sine.

    Examples
    --------
    >>> nbt.asin([0.0, 1.0])
    Tensor([0.        , 1.57079633])
    """
    return _ASIN.unary(x, out)


_ACOS = Elementwise(
    "acos",
    {"c": "complex_acos(x)", "": "math.acos(x)"},
    np.arccos,
    lambda g, x: -chain_over(g, sqrt((1 - x) * (1 + x))),
    scalar_call=True,
)


def acos(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse cosine.

    Examples
    --------
    >>> nbt.acos([0.0, 1.0])
    Tensor([1.57079633, 0.        ])
    """
    return _ACOS.unary(x, out)


_ATAN = Elementwise(
    "atan",
    {"c": "complex_atan(x)", "": "math.atan(x)"},
    np.arctan,
    lambda g, x: chain_over(g, 1 + x * x),
    scalar_call=True,
)


def atan(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the inverse tangent.

    Examples
    --------
    >>> nbt.atan([0.0, 1.0])
    Tensor([0.        , 0.78539816])
    """
    return _ATAN.unary(x, out)


_ATAN2 = Elementwise(
    "atan2",
    "math.atan2(x, y)",
    np.arctan2,
    lambda g, x, y: chain(g, _over_square(y, hypot(x, y))),
    lambda g, x, y: -chain(g, _over_square(x, hypot(x, y))),
    scalar_call=True,
)


def atan2(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the angle whose tangent is ``x / y``, in the quadrant that their signs give.

    Examples
    --------
    >>> nbt.atan2([1.0, -1.0], -1.0)
    Tensor([ 2.35619449, -2.35619449])
    """
    return _ATAN2.binary(x, y, out)


_HYPOT = Elementwise(
    "hypot",
    "math.hypot(x, y)",
    np.hypot,
    lambda g, x, out: chain(g, chain_over(x, out)),
    lambda g, y, out: chain(g, chain_over(y, out)),
    scalar_call=True,
)


def hypot(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``sqrt(x**2 + y**2)``, without overflow. The gradient at the origin is 0.

    Examples
    --------
    >>> nbt.hypot([3e200], [4e200])
    Tensor([5.e+200])
    """
    return _HYPOT.binary(x, y, out)


def _over_square(x: Tensor, radius: Tensor) -> Tensor:
    return x / radius / radius
