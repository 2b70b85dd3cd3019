"""NumPy's option `order`, as a permutation of axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor._ops.views import permute_dims, reshape, transpose

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

Order: TypeAlias = Literal["C", "F", "A", "K"]


def axes_in(x: Tensor, order: Order, op: str) -> Shape:
    """Return the axes of `x`, from the one that varies slowest in `order` to the fastest."""
    if order not in ("C", "F", "A", "K"):
        raise ValueError(f"{op}: order must be 'C', 'F', 'A' or 'K', not {order!r}")
    axes = tuple(range(x.ndim))
    if order == "K":  # an axis that does not move through memory keeps its place
        strides = shapes.broadcast_strides(x.shape, x._array.strides, x.ndim)
        moving = iter(sorted((axis for axis in axes if strides[axis]), key=lambda axis: -abs(strides[axis])))
        return tuple(next(moving) if strides[axis] else axis for axis in axes)
    by_columns = order == "F" or (order == "A" and is_dense(x, axes[::-1]) and not is_dense(x, axes))
    return axes[::-1] if by_columns else axes


def is_dense(x: Tensor, axes: Shape) -> bool:
    """Return whether the memory of `x` has no gaps, and has the `axes` in this order."""
    return x._array.transpose(axes).flags.c_contiguous


def permute_to_order(x: Tensor, order: Order, op: str) -> Tensor:
    """Return a view whose elements in C order are those of `x` in `order`."""
    return x if order == "C" else permute_dims(x, axes_in(x, order, op))


def reshape_in_order(x: Tensor, shape: int | Sequence[int], order: Order, copy: bool | None) -> Tensor:
    """Reshape `x`, reading and placing the elements in `order`."""
    if order == "K":
        raise ValueError("reshape: order must be 'C', 'F' or 'A', not 'K'")
    if order != "F" and axes_in(x, order, "reshape") == tuple(range(x.ndim)):
        return reshape(x, shape, copy=copy)
    return transpose(reshape(transpose(x), shapes.as_ints(shape, "a size", "reshape")[::-1], copy=copy))
