"""The diagonals and triangles of matrices."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.primitive import slicing_primitive
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._core.tracing import tracing
from nbtensor._ops.creation import arange, zeros
from nbtensor._ops.reduction import sum
from nbtensor._ops.selection import where
from nbtensor._ops.views import require_ndim

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


SMALL_MASK = 1 << 10  # triangular masks with fewer elements are cached, since making one takes four ops


def _diagonal(_: Any, x: Array, *, key: int) -> Array:
    corner = x[..., max(-key, 0) :, max(key, 0) :]
    shape, strides = (*x.shape[:-2], min(corner.shape[-2:])), (*x.strides[:-2], x.strides[-2] + x.strides[-1])
    return shapes.restrided(corner, shape, strides)


_DIAGONAL = slicing_primitive("diagonal", _diagonal)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Return a view of diagonal `offset` of each matrix, counted upward from the main one.

    Examples
    --------
    >>> nbt.linalg.diagonal([[1, 2], [3, 4]])
    Tensor([1, 4])
    """
    return apply(_DIAGONAL, matrices(x, "diagonal"), key=shapes.as_int(offset, "offset", "diagonal"))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Return the sum of the `diagonal` of each matrix.

    Examples
    --------
    >>> nbt.linalg.trace([[1, 2], [3, 4]])
    Tensor(5)
    """
    return sum(diagonal(matrices(x, "trace"), offset=offset), -1, dtype=dtype)


def diag(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return the matrix that has a vector on diagonal `k`, or a copy of that diagonal of a matrix.

    Examples
    --------
    >>> nbt.diag([1, 2])
    Tensor([[1, 0],
            [0, 2]])
    """
    x, k = as_tensor(x, "diag"), shapes.as_int(k, "k", "diag")
    if x.ndim == 2:
        return diagonal(x, offset=k).copy()
    if x.ndim != 1:
        raise ValueError(f"diag: needs a vector or a matrix, not shape {x.shape}")
    out = zeros((x.size + abs(k),) * 2, x.dtype, device=x.device)
    diagonal(out, offset=k)[...] = x
    return out


def tril(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros above diagonal `k`.

    Examples
    --------
    >>> nbt.tril([[1, 2], [3, 4]])
    Tensor([[1, 0],
            [3, 4]])
    """
    x = matrices(x, "tril")
    return where(_lower_mask(x, shapes.as_int(k, "k", "tril")), x, x.dtype.type(0))


def triu(x: TensorLike, /, k: int = 0) -> Tensor:
    """Return each matrix with zeros below diagonal `k`.

    Examples
    --------
    >>> nbt.triu([[1, 2], [3, 4]])
    Tensor([[1, 2],
            [0, 4]])
    """
    x = matrices(x, "triu")
    return where(_lower_mask(x, shapes.as_int(k, "k", "triu") - 1), x.dtype.type(0), x)


def matrices(x: TensorLike, op: str) -> Tensor:
    """Return `x` as a tensor, which must have at least two axes."""
    return require_ndim(x, 2, op)


@functools.lru_cache(maxsize=64)
def small_triangle(rows: int, columns: int, k: int) -> Array:
    """Return a mask that is true on and below diagonal `k`. It is cached, and so must not be written."""
    return np.tri(rows, columns, k, bool)


def _lower_mask(x: Tensor, k: int) -> Tensor:
    rows, columns = x.shape[-2:]
    k = min(max(k, -rows), columns)
    if rows * columns < SMALL_MASK and type(x._array) is np.ndarray and tracing() is None:
        return wrap(small_triangle(rows, columns, k), x._device)
    return arange(columns, device=x.device) <= arange(k, rows + k, device=x.device)[:, None]
