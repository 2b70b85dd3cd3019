"""Rounding to whole numbers. Integers come back as they are, and gradients are zero."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike
from nbtensor._ops.chain import flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.signatures import common

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _rounding(name: str, ufunc: np.ufunc) -> Elementwise:
    def rounded(x: Array) -> Array:
        return ufunc(x) if x.dtype.kind in "fc" else x.copy()

    return Elementwise(name, {"f": f"whole(x, {ufunc.__name__!r})", "": "x"}, rounded, flat, signature=common)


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


def round(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Round to the nearest whole number, and halves to the even one.

    Examples
    --------
    >>> nbt.round([-1.5, 0.5, 2.7])
    Tensor([-2.,  0.,  3.])
    """
    return _ROUND.unary(x, out)
