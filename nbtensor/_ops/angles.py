"""Conversion between degrees and radians, and the sinc function."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.selection import where
from nbtensor._ops.trigonometric import cos

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_DEG2RAD = Elementwise(
    "deg2rad", f"x * like(x, {math.pi / 180})", np.deg2rad, lambda g: deg2rad(g), numpy_first=True
)


def deg2rad(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return angles in degrees as radians.

    Examples
    --------
    >>> nbt.deg2rad([180.0])
    Tensor([3.14159265])
    """
    return _DEG2RAD.unary(x, out)


_RAD2DEG = Elementwise(
    "rad2deg", f"x * like(x, {180 / math.pi})", np.rad2deg, lambda g: rad2deg(g), numpy_first=True
)


def rad2deg(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return angles in radians as degrees.

    Examples
    --------
    >>> nbt.rad2deg([nbt.pi])
    Tensor([180.])
    """
    return _RAD2DEG.unary(x, out)


# sinc'(x) / x as a series in x**2, highest term first. It is exact to rounding within the radius.
_SERIES = [2 * k * (-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(8, 0, -1)]
_SERIES_RADIUS = 0.2


def _sinc_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """Use a Taylor series near 0, where the closed form loses its digits to cancellation."""
    x = x.astype(g.dtype, copy=False)
    square = x * x
    series = functools.reduce(
        lambda total, c: total * square + c, _SERIES[2:], square * _SERIES[0] + _SERIES[1]
    )
    return chain(g, where(abs(x) < _SERIES_RADIUS, x * series, (cos(math.pi * x) - out) / x))


def _sinc(x: Array) -> Array:
    return np.where(x == 0, 1, np.sin(math.pi * x) / (math.pi * x))


_SINC = Elementwise(
    "sinc",
    f"select(x == like(x, 0), like(x, 1), sin(x * like(x, {math.pi})) / (x * like(x, {math.pi})))",
    _sinc,
    _sinc_rule,
    signature=lambda kind: [dtypes.averaged(np.dtype(kind))] * 2,
    numpy_first=True,
)


def sinc(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``sin(pi * x) / (pi * x)``, which is 1 at 0.

    Examples
    --------
    >>> nbt.sinc([0.0, 0.5])
    Tensor([1.        , 0.63661977])
    """
    return _SINC.unary(x, out)
