"""Rounding to whole numbers. Integers come back as they are, and gradients are zero."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.arithmetic import positive
from nbtensor._ops.chain import flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.signatures import common

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _rounding(name: str, ufunc: np.ufunc) -> Elementwise:
    def rounded(x: Array) -> Array:
        return ufunc(x) if x.dtype.kind in "fc" else x.copy()

    return Elementwise(
        name,
        {"f": f"round_integral(x, {ufunc.__name__!r})", "": "x"},
        rounded,
        flat,
        signature=common,
        cheap=True,
        on_numbers="any",
    )


_FLOOR = _rounding("floor", np.floor)


def floor(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Round down.

    Examples
    --------
    >>> nbt.floor([-1.5, 0.5, 2.7])
    Tensor([-2.,  0.,  2.])
    """
    return _FLOOR.unary(x, out)


_CEIL = _rounding("ceil", np.ceil)


def ceil(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Round up.

    Examples
    --------
    >>> nbt.ceil([-1.5, 0.5, 2.7])
    Tensor([-1.,  1.,  3.])
    """
    return _CEIL.unary(x, out)


_TRUNC = _rounding("trunc", np.trunc)


def trunc(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Round toward zero.

    Examples
    --------
    >>> nbt.trunc([-1.5, 0.5, 2.7])
    Tensor([-1.,  0.,  2.])
    """
    return _TRUNC.unary(x, out)


_ROUND = _rounding("round", np.rint)


def round(x: TensorLike, /, decimals: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Round to the nearest whole number, with ties to the even one.

    With `decimals`, real numbers keep that many places after the point. -1 rounds to tens.

    Examples
    --------
    >>> nbt.round([-1.5, 0.5, 2.7])
    Tensor([-2.,  0.,  3.])
    """
    if not (places := shapes.as_int(decimals, "decimals", "round")):
        return _ROUND.unary(x, out)
    (x,) = as_tensors([x], "round", out)
    scale = 10.0 ** min(abs(places), 308)
    dtypes.require_real(x.dtype, "round to decimals")
    if x.dtype.kind == "b":
        raise TypeError("round: bools have no decimals; convert with astype")
    if places < 0:
        x = (round(x / scale) * scale).astype(x.dtype, copy=False)
    elif dtypes.is_float(x.dtype):
        x = round(x * scale) / scale
    return positive(x, out=out)
