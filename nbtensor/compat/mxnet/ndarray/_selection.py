"""Slicing, gathering and sorting. Indices may have any dtype, and floats are truncated toward zero."""

from __future__ import annotations

import builtins
import itertools
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import shapes
from nbtensor.compat.mxnet._state import as_dtype, number, operator


def slices_for(begin: Any, end: Any, step: Any = ()) -> tuple[Any, ...]:
    """Return the tuple of slices for these bounds of the leading axes."""
    starts, stops, steps = (list(part) if np.ndim(part) else [part] for part in (begin, end, step))
    if len(starts) != len(stops) or len(steps) > len(starts):
        raise ValueError(f"slice: begin {begin}, end {end} and step {step} differ in length")
    return tuple(itertools.starmap(builtins.slice, itertools.zip_longest(starts, stops, steps)))


@operator
def slice(data: Tensor, begin: Any, end: Any, step: Any = ()) -> Tensor:
    """Return a copy of a slice.

    `begin`, `end` and `step` have an entry for each leading axis, as in Python.
    """
    return data[slices_for(begin, end, step)]


crop = slice


@operator
def slice_axis(data: Tensor, axis: int, begin: int, end: int | None) -> Tensor:
    """Return a copy from `begin` to `end` along one axis. Both must lie within the axis."""
    axis = shapes.as_axis(axis, data.ndim, "slice_axis")
    if abs(begin) > data.shape[axis] or abs(end or 0) > data.shape[axis]:
        raise IndexError(f"slice_axis: {begin} to {end} is outside axis {axis} of shape {data.shape}")
    return data[slices_for([None] * axis + [begin], [None] * axis + [end])]


@operator
def slice_like(data: Tensor, shape_like: Tensor, axes: Any = ()) -> Tensor:
    """Return the start of `data`, in the sizes that `shape_like` has along these axes, by default all."""
    named = shapes.as_axes(axes, data.ndim, "slice_like")
    chosen = named or range(max(data.ndim, shape_like.ndim))
    if any(k >= min(data.ndim, shape_like.ndim) or shape_like.shape[k] > data.shape[k] for k in chosen):
        raise ValueError(
            f"slice_like: cannot cut shape {data.shape} like {shape_like.shape} along {tuple(chosen)}"
        )
    return data[
        slices_for([0] * data.ndim, [shape_like.shape[k] if k in chosen else None for k in range(data.ndim)])
    ]


def _positions(indices: Tensor, size: int, mode: str, op: str) -> Tensor:
    if not isinstance(indices, Tensor):
        raise TypeError(f"{op}: indices must be an NDArray, not {type(indices).__name__}")
    wide = indices.dtype in (nbt.float32, nbt.float64)
    index = (indices.clip(-(2.0**62), 2.0**62) if wide else indices).astype(nbt.int64)
    if mode not in ("clip", "wrap", "raise"):
        raise ValueError(f"{op}: mode must be 'clip', 'wrap' or 'raise', not {mode!r}")
    if mode == "raise" and ((index < 0) | (index >= size)).any():
        raise IndexError(f"{op}: an index is outside 0 to {size - 1}")
    return index % size if mode == "wrap" else index.clip(0, size - 1)


@operator
def take(a: Tensor, indices: Tensor, axis: int = 0, mode: str = "clip") -> Tensor:
    """Return the slices at `indices`.

    By default indices are clipped to the axis, so -1 gives the first slice.
    """
    return nbt.take(a, _positions(indices, a.shape[shapes.as_axis(axis, a.ndim, "take")], mode, "take"), axis)


@operator
def pick(data: Tensor, index: Tensor, axis: int = -1, keepdims: bool = False, mode: str = "clip") -> Tensor:
    """Return one element along `axis` for each position of the others."""
    axis = shapes.as_axis(axis, data.ndim, "pick")
    shape = shapes.after_reduction(data.shape, (axis,))
    if [size for size in index.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"pick: indices of shape {index.shape} do not fit {data.shape} along axis {axis}")
    found = nbt.take_along_axis(data, _positions(index, data.shape[axis], mode, "pick").reshape(shape), axis)
    return found if keepdims else found.squeeze(axis)


def choose_element_0index(lhs: Any, rhs: Any, out: Any = None) -> Any:
    """Return `pick` along the rows of a matrix."""
    return pick(lhs, rhs, 1, out=out)


@operator
def fill_element_0index(lhs: Tensor, mhs: Tensor, rhs: Tensor) -> Tensor:
    """Return a copy of the matrix `lhs`, with the values `mhs` at the columns `rhs` of its rows."""
    out = lhs.copy()
    out[
        nbt.arange(len(lhs), device=lhs.device), _positions(rhs, lhs.shape[1], "raise", "fill_element_0index")
    ] = mhs
    return out


@operator
def one_hot(
    indices: Tensor, depth: int, on_value: float = 1, off_value: float = 0, dtype: Any = None
) -> Tensor:
    """Return a one-hot encoding along a new last axis. An index out of range gives a row of `off_value`."""
    hot = indices.astype(nbt.int64)[..., None] == nbt.arange(
        shapes.as_shape(depth, "one_hot")[0], device=indices.device
    )
    return nbt.where(
        hot, *(number(x, as_dtype(dtype, "one_hot"), indices.device) for x in (on_value, off_value))
    )


def onehot_encode(indices: Any, out: Any) -> Any:
    """Fill the matrix `out` with `one_hot`, and return it."""
    return one_hot(indices, out.shape[-1], dtype=out.dtype, out=out)


@operator
def topk(
    data: Tensor,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: Any = None,
) -> Any:
    """Return "indices", "value", "both" or "mask" for the `k` largest elements.

    With `is_ascend`, the smallest are taken instead. With ``k=0``, all are taken.
    """
    if ret_typ not in ("indices", "value", "both", "mask"):
        raise ValueError(f"topk: ret_typ must be 'indices', 'value', 'both' or 'mask', not {ret_typ!r}")
    lines, axis = (data.reshape(-1), 0) if axis is None else (data, shapes.as_axis(axis, data.ndim, "topk"))
    mode: Any = "smallest" if is_ascend else "largest"
    values, indices = nbt.top_k(lines, k if k > 0 else lines.shape[axis], axis=axis, mode=mode)
    if ret_typ == "mask":
        mask, key = nbt.zeros_like(lines), list[Any](np.indices(indices.shape, sparse=True))
        mask[*key[:axis], indices, *key[axis + 1 :]] = 1
        return mask.reshape(data.shape)
    indices = indices.astype(as_dtype(dtype, "topk"))
    return {"indices": indices, "value": values, "both": [values, indices]}[ret_typ]


@operator
def sort(data: Tensor, axis: int | None = -1, is_ascend: bool = True) -> Tensor:
    """Return `data` sorted along `axis`. With None, it is flattened first."""
    return nbt.sort(data, axis, descending=not is_ascend)


@operator
def argsort(data: Tensor, axis: int | None = -1, is_ascend: bool = True, dtype: Any = None) -> Tensor:
    """Return the indices of `sort`, as float32 by default."""
    return nbt.argsort(data, axis, descending=not is_ascend).astype(as_dtype(dtype, "argsort"))
