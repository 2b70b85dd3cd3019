"""Products of vectors and tensors, built on `matmul`."""

from __future__ import annotations

import cmath
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, TensorState, as_tensors
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.chain import chain
from nbtensor._ops.contraction import PRODUCTS
from nbtensor._ops.float_parts import conj
from nbtensor._ops.join import stack, unstack
from nbtensor._ops.matmul import BY_RANKS, matmul
from nbtensor._ops.reduction import sum
from nbtensor._ops.views import moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_DOT, _SCALE = PRODUCTS["k", "k"], PRODUCTS["", "j"]

# A complex dot product on the host, where NumPy conjugates `x` without a separate pass.
_CONJUGATE_DOT = Primitive(
    "vecdot",
    lambda _, x, y: np.asarray(quiet().run(np.vecdot, x, y)),
    lambda g, y: conj(apply(_SCALE, g, y)),
    lambda g, x: apply(_SCALE, g, conj(x)),
    shape=_DOT.shape,
    lowering=lambda _, x, y: apply(_DOT, conj(x), y),
    copies_on_write=True,  # the general path saves a conjugated copy, so it too survives a write to `x`
)


def _conjugate_dot(x: Tensor, y: Tensor) -> Tensor:
    """Return `vecdot` for a complex `x`. Long vectors avoid NumPy, where BLAS would wake its threads."""
    a = x._array
    if type(a) is np.ndarray and a.dtype is y._array.dtype and 0 < a.shape[-1] < tuning.small_size:
        return apply(_CONJUGATE_DOT, x, y)
    return apply(_DOT, conj(x), y)


def _pair(x: Any, y: Any, op: str) -> Sequence[Tensor]:
    return (x, y) if isinstance(x, TensorState) and isinstance(y, TensorState) else as_tensors((x, y), op)  # type: ignore[return-value]


def tensordot(x: TensorLike, y: TensorLike, /, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """Return the sum of products over the last `axes` of `x` and the first of `y`, or over two lists of axes.

    Examples
    --------
    >>> nbt.tensordot(nbt.ones((2, 3, 4)), nbt.ones((3, 5)), axes=([1], [0])).shape
    (2, 4, 5)
    """
    x, y = as_tensors((x, y), "tensordot")
    if not isinstance(axes, Sequence):
        count = shapes.as_int(axes, "axes", "tensordot")
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise ValueError(f"tensordot: cannot sum over {count} axes of shapes {x.shape} and {y.shape}")
        axes = range(x.ndim - count, x.ndim), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number, or the axes of x and those of y, not {axes}")
    left, right = (
        shapes.as_ordered_axes(own, t.ndim, "tensordot") for own, t in zip(axes, (x, y), strict=True)
    )
    return _contract(x, y, left, right, "tensordot")


def _contract(x: Tensor, y: Tensor, left: Shape, right: Shape, op: str) -> Tensor:
    summed = [x.shape[axis] for axis in left]
    if summed != [y.shape[axis] for axis in right]:
        raise ValueError(f"{op}: axes {left} of shape {x.shape} do not match axes {right} of {y.shape}")
    rows, columns = (
        shapes.after_reduction(x.shape, left, False),
        shapes.after_reduction(y.shape, right, False),
    )
    a = moveaxis(x, left, range(len(rows), x.ndim)).reshape(math.prod(rows), math.prod(summed))
    b = moveaxis(y, right, range(len(right))).reshape(math.prod(summed), math.prod(columns))
    return matmul(a, b).reshape(rows + columns)


def dot(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return NumPy's ``dot``: the sum over the last axis of `x`, and the only or second last one of `y`.

    Examples
    --------
    >>> nbt.dot([1, 2], [3, 4])
    Tensor(11)
    """
    x, y = _pair(x, y, "dot")
    left, right = x._array.shape, y._array.shape
    if not left or not right:
        return x * y
    if len(left) <= 2 and len(right) <= 2 and left[-1] == right[0]:
        return apply(BY_RANKS[len(left) - 1][len(right) - 1], x, y)
    return _contract(x, y, (x.ndim - 1,), (max(0, y.ndim - 2),), "dot")


def _outer_on_arrays(g: Array, positions: Sequence[int], x: Any = None, y: Any = None) -> list[Array] | None:
    parts = [x @ g if position else g @ y for position in positions]
    return parts if all(cmath.isfinite(part.dot(part)) for part in parts) else None


# The outer product of small vectors on the host. As in the rules of `multiply`, a zero cotangent masks NaN.
_OUTER = Primitive(
    "outer",
    lambda _, x, y: quiet().run(np.multiply, x[:, None], y),
    lambda g, y: sum(chain(g, y), 1),
    lambda g, x: chain(g, x[:, None]),
    shape=lambda x, y: ((x.size, y.size), dtypes.promoted(x.dtype, y.dtype)),
    lowering=lambda _, x, y: x[:, None] * y,
)
_OUTER.on_arrays = _outer_on_arrays


def outer(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the matrix of each element of `x` times each of `y`. Both are flattened.

    Examples
    --------
    >>> nbt.outer([1, 2], [10, 20])
    Tensor([[10, 20],
            [20, 40]])
    """
    x, y = _pair(x, y, "outer")
    a, b = x._array, y._array
    is_small = type(a) is np.ndarray and 0 < a.size * b.size < tuning.small_size
    if is_small and a.ndim == b.ndim == 1 and a.itemsize > 2 and b.itemsize > 2:
        return apply(_OUTER, x, y)
    return x.reshape(x.size, 1) * y.reshape(y.size)


def inner(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the sums of products over the last axis of both, with no conjugate.

    Examples
    --------
    >>> nbt.inner([[1, 2], [3, 4]], [1, 10])
    Tensor([21, 43])
    """
    x, y = _pair(x, y, "inner")
    left, right = x._array.shape, y._array.shape
    if not left or not right:
        return x * y
    if len(left) <= 2 and len(right) <= 2 and left[-1] == right[-1]:
        return apply(PRODUCTS["ik"[-len(left) :], "jk"[-len(right) :]], x, y)
    return _contract(x, y, (x.ndim - 1,), (y.ndim - 1,), "inner")


def vdot(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the dot product of all the elements, with `x` conjugated.

    Examples
    --------
    >>> nbt.vdot([[1, 2], [3, 4]], [[1, 1], [0, 1]])
    Tensor(7)
    """
    x, y = _pair(x, y, "vdot")
    if x._array.ndim != 1 or x._array.shape != y._array.shape:
        x, y = _vectors(x.reshape(-1), y.reshape(-1), 0, "vdot")
    return _conjugate_dot(x, y) if x._array.dtype.kind == "c" else apply(_DOT, x, y)


def kron(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the Kronecker product: blocks of `y`, each times an element of `x`.

    Examples
    --------
    >>> nbt.kron([1, 10], [1, 2, 3])
    Tensor([ 1,  2,  3, 10, 20, 30])
    """
    x, y = as_tensors((x, y), "kron")
    sizes = list(itertools.zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1))[::-1]
    left = x.reshape([n for size, _ in sizes for n in (size, 1)])
    right = y.reshape([n for _, size in sizes for n in (1, size)])
    return (left * right).reshape([a * b for a, b in sizes])


def vecdot(x: TensorLike, y: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the dot products along `axis`, with `x` conjugated. The other axes broadcast.

    Examples
    --------
    >>> nbt.vecdot([[1, 2], [3, 4]], [1, 1])
    Tensor([3, 7])
    """
    x, y = _pair(x, y, "vecdot")
    shape = x._array.shape
    if not (type(axis) is int and axis == -1 and shape and y._array.shape in (shape, shape[-1:])):
        x, y = _vectors(x, y, axis, "vecdot")
    return _conjugate_dot(x, y) if x._array.dtype.kind == "c" else apply(_DOT, x, y)


def cross(x: TensorLike, y: TensorLike, /, *, axis: int = -1) -> Tensor:
    """Return the cross products of the 3-vectors along `axis`. The other axes broadcast.

    Examples
    --------
    >>> nbt.linalg.cross([1, 0, 0], [0, 1, 0])
    Tensor([0, 0, 1])
    """
    x, y = _vectors(x, y, axis, "cross")
    if x.shape[-1] != 3:
        raise ValueError(f"cross: needs vectors of 3 elements, not {x.shape[-1]}")
    a, b = unstack(x, -1), unstack(y, -1)
    return stack([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)], axis)


def _vectors(x: TensorLike, y: TensorLike, axis: int, op: str) -> list[Tensor]:
    """Return both operands with `axis` moved last, after checking that their shapes fit."""
    pair = []
    for t in _pair(x, y, op):
        axes_after = t.ndim - 1 - shapes.as_axis(axis, t.ndim, op)
        if axes_after:
            t = t.mT if axes_after == 1 else moveaxis(t, axis, -1)
        pair.append(t)
    if pair[0].shape[-1] != pair[1].shape[-1]:
        raise ValueError(
            f"{op}: the vectors have {pair[0].shape[-1]} and {pair[1].shape[-1]} elements, "
            "but need the same number"
        )
    if pair[0].shape != pair[1].shape:
        shapes.broadcast(op, pair[0].shape, pair[1].shape)
    return pair
