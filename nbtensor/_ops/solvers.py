"""Solving and inverting square matrices, over any leading axes. A singular one raises LinAlgError."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.creation import eye
from nbtensor._ops.diagonals import matrices
from nbtensor._ops.matmul import product_shape
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def lapack_operand(x: TensorLike, op: str, square: bool = True) -> Tensor:
    """`x` as matrices of single or double precision."""
    x = matrices(x, op)
    if square and x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError(f"{op}: needs square matrices, got shape {x.shape}")
    return x.astype(dtypes.computed(dtypes.averaged(x.dtype)), copy=False)


def in_precision_of(given: TensorLike, result: Tensor) -> Tensor:
    """`result`, rounded again if `given` was of half precision."""
    dtype = getattr(given, "dtype", None)
    return result.astype(dtype) if isinstance(dtype, np.dtype) and dtypes.is_half(dtype) else result


def _solve_rule(g: Tensor, x: Tensor, out: Tensor, positions: Sequence[int]) -> list[Tensor]:
    by_right = solve(x.mT, g)
    return [by_right if position else -by_right @ out.mT for position in positions]


_SOLVE = Primitive(
    "solve",
    lambda kernels, x, y: kernels.linalg.call("solve", x, y),
    _solve_rule,
    _solve_rule,
    stacks=True,
    shape=product_shape,
)


def solve(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the `z` for which ``x @ z == y``, where `y` is one vector, or matrices.

    Examples
    --------
    >>> nbt.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    Tensor([1., 2.])
    """
    x, y = as_tensors((x, y), "solve")
    dtype = dtypes.averaged(dtypes.promoted(x.dtype, y.dtype))
    a, b = lapack_operand(x.astype(dtype, copy=False), "solve"), y.astype(dtypes.computed(dtype), copy=False)
    if not y.ndim or y.shape[max(-2, -y.ndim)] != a.shape[-1]:
        raise ValueError(f"solve: a right side of shape {y.shape} does not fit matrices of shape {x.shape}")
    shapes.broadcast("solve", x.shape[:-2], y.shape[:-2])
    solution = apply(_SOLVE, a, b[:, None])[..., 0] if y.ndim == 1 else apply(_SOLVE, a, b)
    return solution.astype(dtype, copy=False)


_INV = Primitive(
    "inv",
    lambda kernels, x: kernels.linalg.call("inv", x),
    lambda g, out: -(out.mT @ g @ out.mT),
    stacks=True,
    shape=like_first,
)


def inv(x: TensorLike, /) -> Tensor:
    """Return the inverse.

    Examples
    --------
    >>> nbt.linalg.inv([[2.0, 0.0], [0.0, 4.0]])
    Tensor([[0.5 , 0.  ],
            [0.  , 0.25]])
    """
    return in_precision_of(x, apply(_INV, lapack_operand(x, "inv")))


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """Return the product of `n` copies of the matrix, or for a negative `n`, of its inverse.

    Examples
    --------
    >>> nbt.linalg.matrix_power([[1, 1], [1, 0]], 10)
    Tensor([[89, 55],
            [55, 34]])
    """
    x, n = matrices(x, "matrix_power"), shapes.as_int(n, "n", "matrix_power")
    if x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError(f"matrix_power: needs square matrices, got shape {x.shape}")
    if not n:
        return broadcast_to(eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape).copy()
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return x.copy() if result is x else result
