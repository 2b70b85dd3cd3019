"""Reshaping, broadcasting, joining and padding. All of these return copies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor.compat.mxnet._state import operator, same_dtype


def resolved_shape(shape: Shape, codes: Any, reverse: bool) -> Shape:
    """Resolve the special values in a target shape.

    0 keeps a size, -1 is inferred, -2 keeps the remaining sizes, -3 merges two axes, and -4 splits one in
    two.
    """
    given = shapes.as_ints(codes, "a size", "reshape")
    sizes, left = (list(part[:: -1 if reverse else 1]) for part in (shape, given))
    out: list[int] = []
    try:
        while left:
            code = left.pop(0)
            if code == -2:
                out, sizes = out + sizes, []
            elif code in (0, -3):
                out.append(sizes.pop(0) * (sizes.pop(0) if code else 1))
            elif code == -4:
                size, first, second = sizes.pop(0), left.pop(0), left.pop(0)
                first, second = (
                    size // second if first == -1 else first,
                    size // first if second == -1 else second,
                )
                if first * second != size or min(first, second) < 0:
                    raise ValueError(f"reshape: the two sizes after -4 in {given} must multiply to {size}")
                out += first, second
            else:
                out.append(code)
                del sizes[:1]
    except (IndexError, ZeroDivisionError):
        raise ValueError(f"reshape: the special values in {given} do not fit shape {shape}") from None
    return tuple(reversed(out) if reverse else out)


@operator
def reshape(data: Tensor, shape: Any, reverse: bool = False) -> Tensor:
    """Return a copy in `shape`, in which 0 and -1 to -4 are special.

    With `reverse`, they apply from the right.
    """
    return data.reshape(resolved_shape(data.shape, shape, reverse))


@operator
def reshape_like(lhs: Tensor, rhs: Tensor) -> Tensor:
    """Return `lhs` in the shape of `rhs`."""
    return lhs.reshape(rhs.shape)


@operator
def flatten(data: Tensor) -> Tensor:
    """Return a matrix with the same first axis."""
    return data.reshape(*data.shape[:1] or [1], math.prod(data.shape[1:]))


@operator
def squeeze(data: Tensor, axis: Any = None) -> Tensor:
    """Return `data` without these axes of size 1, by default all."""
    return data.squeeze(axis)


@operator
def expand_dims(data: Tensor, axis: int) -> Tensor:
    """Return `data` with a new axis of size 1."""
    return nbt.expand_dims(data, axis)


@operator
def transpose(data: Tensor, axes: Any = ()) -> Tensor:
    """Return `data` with its axes in this order, or by default in reverse."""
    return nbt.transpose(data, None if axes is None or not len(axes) else axes)


@operator
def swapaxes(data: Tensor, dim1: int = 0, dim2: int = 0) -> Tensor:
    """Return `data` with two axes swapped."""
    return nbt.swapaxes(data, dim1, dim2)


@operator
def moveaxis(tensor: Tensor, source: Any, destination: Any) -> Tensor:
    """Return `tensor` with these axes moved."""
    return nbt.moveaxis(tensor, source, destination)


@operator
def flip(data: Tensor, axis: Any) -> Tensor:
    """Return `data` reversed along these axes."""
    return nbt.flip(data, axis)


@operator
def tile(data: Tensor, reps: Any) -> Tensor:
    """Return `data` tiled `reps` times along each axis."""
    return nbt.tile(data, reps)


@operator
def repeat(data: Tensor, repeats: int, axis: int | None = None) -> Tensor:
    """Return `data` with each element repeated `repeats` times."""
    return nbt.repeat(data, shapes.as_int(repeats, "repeats", "repeat"), axis)


@operator
def shape_array(data: Tensor) -> Tensor:
    """Return the shape, as int64."""
    return nbt.Tensor(data.shape, nbt.int64, device=data.device)


@operator
def size_array(data: Tensor) -> Tensor:
    """Return the number of elements, as int64."""
    return nbt.Tensor([data.size], device=data.device)


@operator
def broadcast_to(data: Tensor, shape: Any) -> Tensor:
    """Return `data` broadcast to a shape of the same rank, in which 0 keeps a size."""
    sizes = shapes.as_shape(shape, "broadcast_to")
    if len(sizes) != data.ndim:
        raise ValueError(f"broadcast_to: {sizes} must have the rank of {data.shape}")
    return nbt.broadcast_to(data, [size or own for size, own in zip(sizes, data.shape, strict=True)])


@operator
def broadcast_axes(data: Tensor, axis: Any = (), size: Any = ()) -> Tensor:
    """Return `data` with these axes of size 1 broadcast to `size`."""
    return _broadcast(data, axis, shapes.as_shape(size, "broadcast_axes"), "broadcast_axes")


@operator
def broadcast_like(lhs: Tensor, rhs: Tensor, lhs_axes: Any = None, rhs_axes: Any = None) -> Tensor:
    """Return `lhs` broadcast to the shape of `rhs`, or only along `lhs_axes` to the sizes of `rhs_axes`."""
    op = "broadcast_like"
    if lhs_axes is None and rhs_axes is None:
        return nbt.broadcast_to(lhs, rhs.shape)
    if lhs_axes is None or rhs_axes is None or not (axes := shapes.as_ints(rhs_axes, "axis", op)):
        raise ValueError(f"{op}: give both lhs_axes and rhs_axes, each with at least one axis, or neither")
    return _broadcast(lhs, lhs_axes, tuple(rhs.shape[shapes.as_axis(k, rhs.ndim, op)] for k in axes), op)


def _broadcast(x: Tensor, axis: Any, sizes: Shape, op: str) -> Tensor:
    axes = shapes.as_ordered_axes(axis, x.ndim, op)
    if len(axes) != len(sizes) or any(x.shape[k] != 1 for k in axes):
        raise ValueError(
            f"{op}: needs axes of size 1 and a new size for each, not axes {axes} of shape {x.shape} "
            f"with sizes {sizes}"
        )
    return nbt.broadcast_to(
        x, [sizes[axes.index(k)] if k in axes else size for k, size in enumerate(x.shape)]
    )


@operator
def concat(*data: Tensor, dim: int = 1) -> Tensor:
    """Return the arrays joined, by default along axis 1."""
    return nbt.concat(same_dtype("concat", *data), dim)


def concatenate(arrays: Sequence[Any], axis: int = 0, always_copy: bool = True) -> Any:
    """Return a list of arrays joined. With ``always_copy=False``, a single array is returned itself."""
    return arrays[0] if len(arrays) == 1 and not always_copy else concat(*arrays, dim=axis)


@operator
def stack(*data: Tensor, axis: int = 0) -> Tensor:
    """Return the arrays joined along a new axis."""
    return nbt.stack(same_dtype("stack", *data), axis)


@operator
def split(data: Tensor, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> Any:
    """Return a list of equal parts, by default along axis 1. A single part is returned without a list."""
    return _parts(data, shapes.as_int(num_outputs, "num_outputs", "split"), axis, squeeze_axis)


@operator
def split_v2(ary: Tensor, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
    """Split as `split` does, into a number of equal parts or at the given indices."""
    return _parts(ary, indices_or_sections, axis, squeeze_axis)


def _parts(x: Tensor, cuts: Any, axis: int, squeezed: bool) -> Any:
    parts = [part.squeeze(axis) if squeezed else part for part in nbt.split(x, cuts, axis)]
    return parts if len(parts) > 1 else parts[0]


@operator
def pad(data: Tensor, mode: Any, pad_width: Any, constant_value: float = 0) -> Tensor:
    """Return `data` padded. `pad_width` has a size before and after for each axis in turn."""
    widths: Any = shapes.as_shape(pad_width, "pad")
    if mode not in ("constant", "edge", "reflect") or len(widths) != 2 * data.ndim:
        raise ValueError(
            f"pad: needs mode 'constant', 'edge' or 'reflect', and {2 * data.ndim} widths, "
            f"not {mode!r} and {len(widths)}"
        )
    fill = same_dtype("pad", data, constant_value)[1]
    return nbt.pad(data, np.reshape(widths, (-1, 2)).tolist(), mode, constant_values=fill)


Concat = concat
Flatten = flatten
Reshape = reshape
SwapAxis = swapaxes
broadcast_axis = broadcast_axes
reverse = flip
