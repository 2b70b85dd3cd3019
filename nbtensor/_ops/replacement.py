"""Replacing elements: by a list of conditions, or where they are not finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_tensor, as_tensors
from nbtensor._ops.data_types import finfo
from nbtensor._ops.float_parts import from_parts
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def select(
    conditions: Sequence[TensorLike], choices: Sequence[TensorLike], /, default: TensorLike = 0
) -> Tensor:
    """Return, at each place, the choice of the first condition that holds there, or else `default`.

    As with `where`, a NaN or infinity in a choice that is not taken does not reach the gradient.

    Examples
    --------
    >>> x = nbt.arange(4)
    >>> nbt.select([x < 1, x < 3], [-1, x * 10], 99)
    Tensor([-1, 10, 20, 99])
    """
    count, values = len(conditions), [*choices, default]
    if not count or count != len(choices):
        raise ValueError(
            "select: needs at least one condition, and a choice for each, "
            f"but got {count} conditions and {len(choices)} choices"
        )
    tensors = as_tensors([*conditions, *values], "select")
    masks, options = tensors[:count], tensors[count:]
    for k, mask in enumerate(masks):
        if mask.dtype.kind != "b":
            raise TypeError(f"select: condition {k} must be bools, not {mask.dtype}")
    shapes.broadcast("select", *(x.shape for x in tensors))
    dtype = dtypes.promoted(
        *(type(v) if type(v) in dtypes.WEAK else x.dtype for v, x in zip(values, options, strict=True))
    )
    *options, result = (x.astype(dtype, copy=False) for x in options)
    for mask, option in zip(masks[::-1], options[::-1], strict=True):
        result = where(mask, option, result)
    return result


def nan_to_num(
    x: TensorLike,
    /,
    copy: bool = True,
    nan: TensorLike = 0.0,
    posinf: TensorLike | None = None,
    neginf: TensorLike | None = None,
) -> Tensor:
    """Return `x` with `nan` for each NaN, and for infinities `posinf` and `neginf`, or the extreme floats.

    Complex numbers have each part replaced. With ``copy=False``, `x` itself is changed.

    Examples
    --------
    >>> nbt.nan_to_num([1.0, nbt.nan, nbt.inf], posinf=9)
    Tensor([1., 0., 9.])
    """
    x = as_tensor(x, "nan_to_num")
    if not dtypes.is_inexact(x.dtype):
        return x.copy() if copy else x
    most = float(finfo(x.dtype).max)
    fills = nan, most if posinf is None else posinf, -most if neginf is None else neginf
    if x.dtype.kind == "c":
        result = from_parts(_replace_non_finite(x.real, fills), _replace_non_finite(x.imag, fills))
    else:
        result = _replace_non_finite(x, fills)
    if copy:
        return result
    x[...] = result
    return x


def _replace_non_finite(x: Tensor, fills: Sequence[TensorLike]) -> Tensor:
    result = x
    for mask, given in zip((x != x, x == math.inf, x == -math.inf), fills, strict=True):
        fill = as_tensor(given, "nan_to_num", x.device)
        dtypes.require_real(fill.dtype, "nan_to_num")
        if not shapes.broadcasts_to(fill.shape, x.shape):
            raise ValueError(f"nan_to_num: cannot broadcast a value of shape {fill.shape} to {x.shape}")
        result = where(mask, fill.astype(x.dtype, copy=False), result)
    return result
