"""The matrix product."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtensor._base import shapes
from nbtensor._core.apply import apply
from nbtensor._core.state import TensorLike, TensorState, as_tensors
from nbtensor._ops.contraction import MATMUL, PRODUCTS, product_shape
from nbtensor._ops.reducing import store_if_out

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

__all__ = ["BY_RANKS", "MATMUL", "matmul", "product_shape"]

BY_RANKS = tuple(tuple(PRODUCTS[left, right] for right in ("k", "kj")) for left in ("k", "ik"))
"""The primitive of `x @ y`, indexed by whether `x` has more than one axis, and then whether `y` has."""


def matmul(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x @ y``. Leading axes broadcast, and a vector counts as a row or a column.

    Examples
    --------
    >>> nbt.matmul([[1, 2], [3, 4]], [1, 1])
    Tensor([3, 7])
    """
    a: Any = x
    b: Any = y
    if not (isinstance(x, TensorState) and isinstance(y, TensorState)):
        a, b = as_tensors((x, y), "matmul", out)
    left, right = a._array.shape, b._array.shape
    is_matrix = len(right) > 1
    if not left or not right or left[-1] != right[-2 if is_matrix else -1]:
        raise ValueError(f"matmul: cannot multiply shapes {left} and {right}; their inner sizes must agree")
    if len(right) > 2 and left[:-2] != right[:-2]:
        try:
            shapes.broadcast("matmul", left[:-2], right[:-2])
        except ValueError:
            raise ValueError(f"matmul: the leading axes of {left} and {right} do not broadcast") from None
    product = apply(BY_RANKS[len(left) > 1][is_matrix], a, b)
    return product if out is None else store_if_out(product, out, "matmul")
