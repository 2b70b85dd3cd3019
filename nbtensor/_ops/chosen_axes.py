"""NumPy's top-level `diagonal`, `trace` and `cross`, which take any axes, unlike those of `linalg`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from nbtensor._base import shapes
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops import diagonals, products
from nbtensor._ops.reduction import sum
from nbtensor._ops.views import moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return a view of diagonal `offset` of the matrices in two axes, along a new last axis.

    Examples
    --------
    >>> nbt.diagonal([[1, 2], [3, 4]])
    Tensor([1, 4])
    """
    return diagonals.diagonal(_matrices_last(x, axis1, axis2, "diagonal"), offset=offset)


def trace(
    x: TensorLike,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Return the sum of each `diagonal`.

    Examples
    --------
    >>> nbt.trace([[1, 2], [3, 4]])
    Tensor(5)
    """
    return sum(diagonal(_matrices_last(x, axis1, axis2, "trace"), offset, -2, -1), -1, dtype=dtype, out=out)


def _matrices_last(x: TensorLike, axis1: int, axis2: int, op: str) -> Tensor:
    x = diagonals.matrices(x, op)
    return moveaxis(x, shapes.as_ordered_axes((axis1, axis2), x.ndim, op), (-2, -1))


def cross(
    x: TensorLike,
    y: TensorLike,
    /,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Tensor:
    """Return the cross products of 3-vectors, which lie along `axisa` of `x` and `axisb` of `y`.

    The results lie along `axisc`. `axis` sets all three.

    Examples
    --------
    >>> nbt.cross([1, 0, 0], [0, 1, 0])
    Tensor([0, 0, 1])
    """
    x, y = as_tensors((x, y), "cross")
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    result = products.cross(_axis_last(x, axisa), _axis_last(y, axisb))
    return moveaxis(result, -1, shapes.as_axis(axisc, result.ndim, "cross"))


def _axis_last(x: Tensor, axis: int) -> Tensor:
    return moveaxis(x, shapes.as_axis(axis, x.ndim, "cross"), -1)
