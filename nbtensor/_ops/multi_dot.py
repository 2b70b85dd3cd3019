"""A product of several matrices, in the order that takes the least arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.matmul import matmul

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def multi_dot(arrays: Iterable[TensorLike], /) -> Tensor:
    """Return the product of two or more matrices, grouped so as to take the fewest multiplications.

    If the first is a vector it counts as a row, and if the last is a vector it counts as a column.

    Examples
    --------
    >>> nbt.linalg.multi_dot([[[1, 2], [3, 4]], [[0, 1], [1, 0]], [1, 0]])
    Tensor([2, 4])
    """
    given = as_tensors(tuple(arrays), "multi_dot")
    if len(given) < 2:
        raise ValueError(f"multi_dot: needs at least two matrices, got {len(given)}")
    is_row, is_column = given[0].ndim == 1, given[-1].ndim == 1
    parts = [
        given[0][None] if is_row else given[0],
        *given[1:-1],
        given[-1][:, None] if is_column else given[-1],
    ]
    listed = ", ".join(str(x.shape) for x in given)
    if any(x.ndim < 2 for x in parts):
        raise np.linalg.LinAlgError(f"multi_dot: needs matrices, or vectors at the ends, got shapes {listed}")
    if any(x.shape[-1] != y.shape[-2] for x, y in itertools.pairwise(parts)):
        raise ValueError(f"multi_dot: cannot multiply shapes {listed}; their inner sizes must agree")
    shapes.broadcast("multi_dot", *(x.shape[:-2] for x in parts))
    product = _product(parts, _cuts((*(x.shape[-2] for x in parts), parts[-1].shape[-1])), 0, len(parts))
    added_axes = [axis for axis, is_added in ((-2, is_row), (-1, is_column)) if is_added]
    return product.squeeze(added_axes) if added_axes else product


@functools.lru_cache(maxsize=64)
def _cuts(sizes: Shape) -> dict[tuple[int, int], int]:
    """Solve the matrix-chain ordering problem by dynamic programming.

    Matrix `k` has the shape `sizes[k : k + 2]`. The result maps each range of matrices to the place where its
    outermost product splits it.
    """
    costs, cuts = {(k, k + 1): 0 for k in range(len(sizes))}, {}
    for length in range(2, len(sizes)):
        for start, stop in enumerate(range(length, len(sizes))):
            costs[start, stop], cuts[start, stop] = min(
                (costs[start, k] + costs[k, stop] + sizes[start] * sizes[k] * sizes[stop], k)
                for k in range(start + 1, stop)
            )
    return cuts


def _product(parts: list[Tensor], cuts: dict[tuple[int, int], int], start: int, stop: int) -> Tensor:
    if (cut := cuts.get((start, stop))) is None:
        return parts[start]
    return matmul(_product(parts, cuts, start, cut), _product(parts, cuts, cut, stop))
