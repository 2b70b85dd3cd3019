"""NumPy's functions that write into their first argument, as recorded writes with NumPy's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_target, as_tensor
from nbtensor._exchange import ndarray_methods
from nbtensor._ops import selection
from nbtensor._ops.creation import arange
from nbtensor._ops.index import IndexMode
from nbtensor._ops.masking import as_mask

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def copyto(dst: Tensor, src: TensorLike, casting: Any = "same_kind", where: TensorLike = True) -> None:
    x = as_target(dst, "copyto")
    weak = dtypes.promoted(x.dtype, type(src)) if type(src) in dtypes.WEAK else None
    source = as_tensor(src, "copyto", x.device, weak).astype(x.dtype, casting=casting, copy=False)
    if where is not True:
        source = selection.where(as_mask(where, x.shape, x.device, "copyto"), source, x)
    x[...] = source


def fill_diagonal(a: Tensor, val: TensorLike, wrap: bool = False) -> None:
    x = as_target(a, "fill_diagonal")
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"fill_diagonal: needs a matrix, or more axes of one size, not shape {x.shape}")
    end = x.shape[1] ** 2 if x.ndim == 2 and not wrap else None
    x.flat[: end : sum(shapes.dense_strides(x.shape))] = val


def place(arr: Tensor, mask: TensorLike, vals: TensorLike) -> None:
    x = as_target(arr, "place")
    positions = _flat_mask(mask, x, "place").nonzero()[0]
    if positions.size and not as_tensor(vals, "place").size:
        raise ValueError("place: there are no values to place")
    ndarray_methods.put(x, positions, vals)


def put(a: Tensor, ind: TensorLike, v: TensorLike, mode: IndexMode = "raise") -> None:
    ndarray_methods.put(as_target(a, "put"), ind, v, mode)


def put_along_axis(arr: Tensor, indices: TensorLike, values: TensorLike, axis: int) -> None:
    x = as_target(arr, "put_along_axis")
    index = as_tensor(indices, "put_along_axis", x.device)
    axis = shapes.as_axis(axis, x.ndim, "put_along_axis")
    if index.dtype.kind not in "iu":
        raise IndexError(f"put_along_axis: indices must be integers, not {index.dtype}")
    if index.ndim != x.ndim:
        raise ValueError(
            f"put_along_axis: indices of shape {index.shape} need as many axes as the tensor's {x.shape}"
        )
    lines = [arange(size, device=x.device)[:, *[None] * (x.ndim - k - 1)] for k, size in enumerate(x.shape)]
    x[*lines[:axis], index, *lines[axis + 1 :]] = values


def putmask(a: Tensor, mask: TensorLike, values: TensorLike) -> None:
    x = as_target(a, "putmask")
    picked, filled = _flat_mask(mask, x, "putmask"), x.flatten()
    filled.flat[:] = values
    x[...] = selection.where(picked.reshape(x.shape), filled.reshape(x.shape), x)


def _flat_mask(mask: TensorLike, x: Tensor, op: str) -> Tensor:
    picked = as_tensor(mask, op, x.device).ravel()
    if picked.size != x.size:
        raise ValueError(f"{op}: the mask has {picked.size} elements, but the tensor has {x.size}")
    return picked.astype(dtypes.bool_, copy=False)


_ALL: list[Callable[..., None]] = [copyto, fill_diagonal, place, put, put_along_axis, putmask]
WRITERS = {writer.__name__: writer for writer in _ALL}
