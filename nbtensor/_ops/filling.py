"""What serves NumPy's functions that write to their first argument. None is public in nbtensor itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_target, as_tensor
from nbtensor._ops.creation import arange
from nbtensor._ops.diagonals import diagonal
from nbtensor._ops.rearrangement import resize
from nbtensor._ops.selection import where as chosen

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def copyto(x: Tensor, values: TensorLike, /, *, where: TensorLike = True) -> None:
    x = as_target(x, "copyto")
    source, mask = as_tensor(values, "copyto", x.device), as_tensor(where, "copyto", x.device)
    dtype = dtypes.promoted(x.dtype, type(values)) if type(values) in dtypes.WEAK else source.dtype
    if not dtypes.same_kind(dtype, x.dtype) or mask.dtype.kind != "b":
        raise TypeError(f"copyto: cannot store {dtype} in {x.dtype} by a mask of {mask.dtype}")
    x[...] = values if where is True else chosen(mask, source.astype(x.dtype, copy=False), x)


def putmask(x: Tensor, mask: TensorLike, values: TensorLike, /) -> None:
    x = as_target(x, "putmask")
    if (values := as_tensor(values, "putmask", x.device, x.dtype)).size:
        copyto(x, resize(values, x.shape), where=as_tensor(mask, "putmask", x.device).reshape(x.shape) != 0)


def fill_diagonal(x: Tensor, values: TensorLike, /) -> None:
    x = as_target(x, "fill_diagonal")
    if x.ndim != 2:
        raise ValueError(f"fill_diagonal: needs a matrix, not shape {x.shape}")
    if (values := as_tensor(values, "fill_diagonal", x.device)).size:
        diagonal(x)[...] = resize(values, min(x.shape))


def put_along_axis(x: Tensor, indices: TensorLike, values: TensorLike, /, axis: int) -> None:
    x = as_target(x, "put_along_axis")
    indices, axis = (
        as_tensor(indices, "put_along_axis", x.device),
        shapes.as_axis(axis, x.ndim, "put_along_axis"),
    )
    if indices.ndim != x.ndim or indices.dtype.kind not in "iu":
        raise ValueError(f"put_along_axis: needs integers with {x.ndim} axes, not {indices!r:.60}")
    lines = [
        arange(size, device=x.device).reshape(size, *[1] * (x.ndim - k - 1)) for k, size in enumerate(x.shape)
    ]
    x[*lines[:axis], indices, *lines[axis + 1 :]] = values
