"""Ops that rearrange axes and share their input's memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, as_tensors

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_RESHAPE = Primitive(
    "reshape",
    lambda _, x, *, shape: x.reshape(shape),
    lambda g, shapes: reshape(g, shapes[0]),
    view=True,
)


def reshape(x: TensorLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Return the elements of `x`, read in C order, in `shape`. One size may be -1, for what is left.

    The result is a view if the layout allows. ``copy=True`` always copies, and False never does.

    Examples
    --------
    >>> nbt.reshape(nbt.arange(4), (2, -1))
    Tensor([[0, 1],
            [2, 3]])
    """
    x, sizes = as_tensor(x, "reshape"), shapes.as_ints(shape, "a size", "reshape")
    if not _holds(sizes, x._array.size):
        raise ValueError(f"reshape: cannot reshape {x.shape} into {sizes}")
    if not copy and not x._array.flags.c_contiguous:
        try:
            x._array.reshape(sizes, copy=False)
        except ValueError:
            if copy is False:
                raise ValueError(
                    f"reshape: this layout cannot become {sizes} without a copy; pass copy=None"
                ) from None
            copy = True
    return apply(_RESHAPE, x.copy() if copy else x, shape=sizes)


@functools.lru_cache(maxsize=1024)
def _holds(sizes: Shape, count: int) -> bool:
    """Return whether a shape, in which one size may be -1, can hold `count` elements."""
    known, unknown = math.prod([size for size in sizes if size != -1]), sizes.count(-1)
    fits = known > 0 and count % known == 0 if unknown else known == count
    return fits and unknown <= 1 and min(sizes, default=0) >= -1


def ravel(x: TensorLike, /) -> Tensor:
    """Return the elements as a contiguous vector, in C order. It is a view if `x` is C-contiguous.

    Examples
    --------
    >>> nbt.ravel([[1, 2], [3, 4]])
    Tensor([1, 2, 3, 4])
    """
    x = as_tensor(x, "ravel")
    return reshape(x, -1, copy=not x._array.flags.c_contiguous)


_PERMUTE = Primitive(
    "permute_dims",
    lambda _, x, *, axes: x.transpose(axes),
    lambda g, axes: permute_dims(g, shapes.inverse_order(axes)),
    one_to_one=True,
)
_PERMUTE.on_arrays = lambda g, _, axes: [g.T if axes == (1, 0) else g.transpose(shapes.inverse_order(axes))]


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """Return a view with its axes in the order `axes`.

    Examples
    --------
    >>> nbt.permute_dims(nbt.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = as_tensor(x, "permute_dims")
    order = shapes.as_ordered_axes(axes, x.ndim, "permute_dims")
    if len(order) != x.ndim:
        remedy = (
            "; to exchange two axes, as PyTorch's transpose does, use swapaxes" if len(order) == 2 else ""
        )
        raise ValueError(f"permute_dims: {axes} does not list every axis of shape {x.shape}{remedy}")
    return apply(_PERMUTE, x, axes=order)


def transpose(x: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    """Return a view with its axes in the order `axes`, which by default reverses them.

    Examples
    --------
    >>> nbt.transpose(nbt.zeros((2, 3, 4))).shape
    (4, 3, 2)
    """
    x = as_tensor(x, "transpose")
    return apply(_PERMUTE, x, axes=_reversed_axes(x._array.ndim)) if axes is None else permute_dims(x, axes)


@functools.cache
def _reversed_axes(ndim: int) -> Shape:
    return tuple(range(ndim)[::-1])


def matrix_transpose(x: TensorLike, /) -> Tensor:
    """Return a view with the last two axes swapped.

    Examples
    --------
    >>> nbt.matrix_transpose(nbt.zeros((2, 3, 4))).shape
    (2, 4, 3)
    """
    x = require_ndim(x, 2, "matrix_transpose")
    return apply(_PERMUTE, x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def moveaxis(x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Return a view with the axes `source` moved to `destination`, and the rest in their order.

    Examples
    --------
    >>> nbt.moveaxis(nbt.zeros((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x = as_tensor(x, "moveaxis")
    sources, places = (shapes.as_ordered_axes(axes, x.ndim, "moveaxis") for axes in (source, destination))
    if len(sources) != len(places):
        raise ValueError(
            f"moveaxis: source {source} and destination {destination} must name equally many axes"
        )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return apply(_PERMUTE, x, axes=tuple(order))


def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Return a view with new axes of size 1 at `axis`, counted in the result.

    Examples
    --------
    >>> nbt.expand_dims([1, 2], axis=-1).shape
    (2, 1)
    """
    x = as_tensor(x, "expand_dims")
    added, sizes = shapes.as_ints(axis, "axis", "expand_dims"), list(x.shape)
    for place in shapes.as_axes(axis, len(sizes) + len(added), "expand_dims"):
        sizes.insert(place, 1)
    return apply(_RESHAPE, x, shape=tuple(sizes))


def squeeze(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """Return a view without the axes `axis`, which must have size 1. By default, all such axes go.

    Examples
    --------
    >>> nbt.squeeze(nbt.zeros((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    x = as_tensor(x, "squeeze")
    single = tuple(k for k, size in enumerate(x.shape) if size == 1)
    axes = single if axis is None else shapes.as_axes(axis, x.ndim, "squeeze")
    if not set(axes) <= set(single):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have size 1")
    return apply(_RESHAPE, x, shape=shapes.after_reduction(x.shape, axes, keepdims=False))


def _broadcast(_: Any, x: Array, *, shape: Shape) -> Array:
    """Build the view on the buffer of a contiguous array, in a third of the time of `np.broadcast_to`."""
    if type(x) is not np.ndarray or not x.flags.c_contiguous or x.dtype.kind == "V" or not x.size:
        return np.broadcast_to(x, shape)
    view: Array = np.ndarray(shape, x.dtype, x, 0, shapes.broadcast_strides(x.shape, x.strides, len(shape)))
    view.flags.writeable = False
    return view


_BROADCAST = Primitive("broadcast_to", _broadcast, lambda g: g, view=True)


def broadcast_to(x: TensorLike, /, shape: int | Sequence[int]) -> Tensor:
    """Return a read-only view of `x` repeated to fill `shape`.

    Examples
    --------
    >>> nbt.broadcast_to([1, 2], (2, 2))
    Tensor([[1, 2],
            [1, 2]])
    """
    x, sizes = as_tensor(x, "broadcast_to"), shapes.as_shape(shape, "broadcast_to")
    if not shapes.broadcasts_to(x.shape, sizes):
        raise ValueError(f"broadcast_to: cannot broadcast shape {x.shape} to {sizes}")
    return apply(_BROADCAST, x, shape=sizes)


@functools.lru_cache(maxsize=1024)
def _flip_key(ndim: int, axes: Shape) -> tuple[Any, ...]:
    return (*(slice(None, None, -1 if k in axes else 1) for k in range(ndim)), ...)


_FLIP = Primitive(
    "flip",
    lambda _, x, *, axes: x[_flip_key(x.ndim, axes)],
    lambda g, axes: flip(g, axes),
    one_to_one=True,
)


def flip(x: TensorLike, /, axis: Axes = None) -> Tensor:
    """Return a view that runs backward along `axis`, or along all axes.

    Examples
    --------
    >>> nbt.flip([1, 2, 3])
    Tensor([3, 2, 1])
    """
    x = as_tensor(x, "flip")
    return apply(_FLIP, x, axes=shapes.as_axes(axis, x._array.ndim, "flip"))


def flipud(x: TensorLike, /) -> Tensor:
    """Return a view that is reversed along the first axis.

    Examples
    --------
    >>> nbt.flipud([[1], [2]])
    Tensor([[2],
            [1]])
    """
    return flip(require_ndim(x, 1, "flipud"), 0)


def fliplr(x: TensorLike, /) -> Tensor:
    """Return a view that is reversed along the second axis.

    Examples
    --------
    >>> nbt.fliplr([[1, 2]])
    Tensor([[2, 1]])
    """
    return flip(require_ndim(x, 2, "fliplr"), 1)


def rot90(x: TensorLike, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Return a view after `k` quarter turns, from the first of `axes` toward the second.

    Examples
    --------
    >>> nbt.rot90([[1, 2], [3, 4]])
    Tensor([[2, 4],
            [1, 3]])
    """
    x, turns = as_tensor(x, "rot90"), shapes.as_int(k, "k", "rot90") % 4
    plane = shapes.as_ordered_axes(axes, x.ndim, "rot90")
    if len(plane) != 2:
        raise ValueError(f"rot90: needs two axes, not {axes}")
    flipped = flip(x, [(), plane[1:], plane, plane[:1]][turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


def swapaxes(x: TensorLike, /, axis1: int, axis2: int) -> Tensor:
    """Return a view with two axes exchanged.

    Examples
    --------
    >>> nbt.swapaxes(nbt.zeros((2, 3, 4)), 0, 2).shape
    (4, 3, 2)
    """
    x = as_tensor(x, "swapaxes")
    order = list(range(ndim := x.ndim))
    first, second = shapes.as_axis(axis1, ndim, "swapaxes"), shapes.as_axis(axis2, ndim, "swapaxes")
    order[first], order[second] = second, first
    return apply(_PERMUTE, x, axes=tuple(order))


def broadcast_shapes(*given: int | Sequence[int]) -> tuple[int, ...]:
    """Return the shape that all of these shapes broadcast to.

    Examples
    --------
    >>> nbt.broadcast_shapes((2, 1), (3,))
    (2, 3)
    """
    return shapes.broadcast(
        "broadcast_shapes", *(shapes.as_shape(shape, "broadcast_shapes") for shape in given)
    )


def broadcast_arrays(*tensors: TensorLike) -> tuple[Tensor, ...]:
    """Return read-only views of `tensors` in their common shape.

    Examples
    --------
    >>> [x.shape for x in nbt.broadcast_arrays(nbt.ones((2, 1)), nbt.ones(3))]
    [(2, 3), (2, 3)]
    """
    parts = as_tensors(tensors, "broadcast_arrays")
    shape = shapes.broadcast("broadcast_arrays", *(x.shape for x in parts))
    return tuple(apply(_BROADCAST, x, shape=shape) for x in parts)


def require_ndim(x: TensorLike, least: int, op: str) -> Tensor:
    """Return `x` as a tensor, which must have at least `least` axes."""
    x = as_tensor(x, op)
    if x.ndim < least:
        raise ValueError(
            f"{op}: needs at least {least} {'axis' if least == 1 else 'axes'}, got shape {x.shape}"
        )
    return x


def flatten_if_no_axis(x: TensorLike, axis: int | None, op: str) -> tuple[Tensor, int]:
    """Return `x` and the checked `axis`, or if that is None, the flattened `x` and 0."""
    x = as_tensor(x, op)
    return (x.reshape(-1), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim, op))


def sliced(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    """Return `x[start:stop]` along `axis`, which is counted from the front."""
    return x[*[slice(None)] * axis, start:stop]
