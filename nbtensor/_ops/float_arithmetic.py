"""NumPy's functions in the style of C's maths library, such as `fmod`, `modf` and `fmax`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.state import TensorLike, as_tensor, as_tensors
from nbtensor._ops.arithmetic import POW, floor_divide, remainder, sign
from nbtensor._ops.chain import chain, flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.rounding import round, trunc
from nbtensor._ops.selection import where
from nbtensor._ops.signatures import real_floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_FABS = Elementwise("fabs", "abs(x)", np.fabs, lambda g, x: chain(g, sign(x)), numpy_first=True)


def fabs(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return `abs` of real numbers, as floats.

    Examples
    --------
    >>> nbt.fabs([-1, 2])
    Tensor([1., 2.])
    """
    return _FABS.unary(x, out)


def _skipping_nan(ufunc: np.ufunc, comparison: str) -> Elementwise:
    return Elementwise(
        ufunc.__name__,
        f"select((x {comparison} y) | (y != y), x, y)",
        ufunc,
        lambda g, x, y, out: where(x == y, g / 2, where(x == out, g, 0)),
        lambda g, x, y, out: where(x == y, g / 2, where(y == out, g, 0)),
        numpy_first=True,
    )


_FMAX, _FMIN = _skipping_nan(np.fmax, ">"), _skipping_nan(np.fmin, "<")


def fmax(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the greater of each pair, or the one that is not NaN. Ties share the gradient evenly.

    Examples
    --------
    >>> nbt.fmax([1.0, nbt.nan, 5.0], 3)
    Tensor([3., 3., 5.])
    """
    return _FMAX.binary(x, y, out)


def fmin(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the lesser of each pair, or the one that is not NaN. Ties share the gradient evenly.

    Examples
    --------
    >>> nbt.fmin([1.0, nbt.nan, 5.0], 3)
    Tensor([1., 3., 3.])
    """
    return _FMIN.binary(x, y, out)


_FLOORED = "floor_divmod(x, y)[1]"
_FMOD = Elementwise(
    "fmod",
    {
        "f": "fmod(x, y)",
        "i": f"{_FLOORED} - select(({_FLOORED} != 0) & ((x < 0) != (y < 0)), y, 0)",
        "": _FLOORED,
    },
    np.fmod,
    lambda g: g,
    lambda g, x, y, out: -chain(g, round((x - out) / y)),
    numpy_first=True,
)


def fmod(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the remainder of ``x / y`` that has the sign of `x`.

    Examples
    --------
    >>> nbt.fmod([7, -7], 3)
    Tensor([ 1, -1])
    """
    return _FMOD.binary(x, y, out)


def divmod(x: TensorLike, y: TensorLike, /) -> tuple[Tensor, Tensor]:
    """Return ``x // y`` and ``x % y``.

    Examples
    --------
    >>> nbt.divmod([7, -7], 3)
    (Tensor([ 2, -3]), Tensor([1, 2]))
    """
    return floor_divide(x, y), remainder(x, y)


_FRACTION = Elementwise(
    "modf",
    "math.copysign(select(abs(x) == math.inf, like(x, 0), x - round_integral(x, 'trunc')), x)",
    lambda x: np.modf(x)[0],
    lambda g: g,
    signature=real_floating,
    on_numbers="never",
    numpy_first=True,
)


def modf(x: TensorLike, /) -> tuple[Tensor, Tensor]:
    """Return the fractional and the whole part, as floats with the sign of `x`.

    Examples
    --------
    >>> nbt.modf([2.25, -1.5])
    (Tensor([ 0.25, -0.5 ]), Tensor([ 2., -1.]))
    """
    x = as_tensor(x, "modf")
    fraction = _FRACTION.unary(x)
    return fraction, trunc(x.astype(fraction.dtype, copy=False))


def float_power(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x ** y`` in float64, or complex128.

    Examples
    --------
    >>> nbt.float_power([2, 4], -1)
    Tensor([0.5 , 0.25])
    """
    pair = as_tensors((x, y), "float_power", out)
    dtype = dtypes.promoted(dtypes.float64, *(t.dtype for t in pair))
    return POW(*(t.astype(dtype, copy=False) for t in pair), out=out)


_HEAVISIDE = Elementwise(
    "heaviside",
    "select(x == like(x, 0), y, maximum(sign(x), like(x, 0)))",
    np.heaviside,
    flat,
    lambda g, x: where(x == 0, g, 0),
    numpy_first=True,
)


def heaviside(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return 0 where `x` is negative, `y` where it is zero, and 1 where it is positive.

    Examples
    --------
    >>> nbt.heaviside([-2.0, 0.0, 3.0], 0.5)
    Tensor([0. , 0.5, 1. ])
    """
    return _HEAVISIDE.binary(x, y, out)
