"""Solving and inverting square matrices, over any leading axes. A singular one raises LinAlgError."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, is_tracked
from nbtensor._kernels import cpu
from nbtensor._ops.contraction import PRODUCTS, product_shape
from nbtensor._ops.creation import eye
from nbtensor._ops.diagonals import matrices
from nbtensor._ops.lu import lu_factor_operand, lu_solve_unchecked
from nbtensor._ops.matrix_operands import (
    System,
    equations,
    in_precision_of,
    lapack_operand,
    tensor_over,
    vector_shape,
)
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


# Above this many rows, `solve` saves its LU factors for the gradient. Below it, factorizing again costs less
# than the extra ops would.
LU_REUSE_ROWS = 256

_LEFT_TRANSPOSED, _RIGHT_TRANSPOSED = PRODUCTS["ki", "kj"], PRODUCTS["ik", "jk"]  # `x.mT @ y` and `x @ y.mT`


def _solver(outer: Primitive, forward: Callable[..., Array], **fields: Any) -> Primitive:
    """Return a primitive for `solve`. `outer` multiplies one solution by the transpose of another."""

    def rule(g: Tensor, x: Tensor, out: Tensor, positions: Sequence[int]) -> list[Tensor]:
        for_y = apply(primitive, x.mT, g)
        return [for_y if position else apply(outer, -for_y, out) for position in positions]

    def on_arrays(g: Array, positions: Sequence[int], x: Array, out: Array) -> list[Array]:
        for_y = forward(cpu, x.mT, g)
        return [for_y if position else outer.forward(cpu, -for_y, out) for position in positions]

    primitive = Primitive("solve", forward, rule, rule, **fields)
    primitive.on_arrays = on_arrays
    return primitive


_SOLVE = _solver(
    _RIGHT_TRANSPOSED,
    lambda kernels, x, y: kernels.linalg.call("solve", x, y),
    stacks=True,
    shape=product_shape,
)
_SOLVE_VECTOR = _solver(
    PRODUCTS["i", "j"],
    lambda kernels, x, y: kernels.linalg.call("solve", x, y[..., None])[..., 0],
    shape=vector_shape,
    lowering=lambda _, x, y: apply(_SOLVE, x, y[..., None])[..., 0],
)


def _solve_factored(_: Any, x: Array, y: Array, lu: Array, pivots: Array, *, transposed: bool) -> Array:
    right = tensor_over(y).astype(lu.dtype, copy=False)
    solution = lu_solve_unchecked(tensor_over(lu), tensor_over(pivots)[..., 0], right, transposed)
    return solution.astype(y.dtype, copy=False)._array


def _factored_rule(
    g: Tensor, x: Tensor, lu: Tensor, pivots: Tensor, out: Tensor, transposed: bool, positions: Sequence[int]
) -> list[Tensor]:
    for_y = apply(_FACTORED, x.mT, g, lu, pivots, transposed=not transposed)
    return [for_y if position else -for_y @ out.mT for position in positions]


# A solve that is given the LU factors of `x`, or with `transposed`, of its transpose.
_FACTORED: Primitive = Primitive(
    "solve",
    _solve_factored,
    _factored_rule,
    _factored_rule,
    stacks=True,
    shape=lambda x, y, *_, transposed: product_shape(x, y),
)


def solve(x: TensorLike, y: TensorLike, /) -> Tensor:
    """Return the `z` for which ``x @ z == y``, where `y` is one vector, or matrices.

    Examples
    --------
    >>> nbt.linalg.solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    Tensor([1., 2.])
    """
    a, b, dtype = equations(x, y, "solve")
    if (
        a._array.shape[-1] <= LU_REUSE_ROWS
        or is_cuda(a.device)
        or not (is_recording() and (is_tracked(a) or is_tracked(b)))
    ):
        solution = apply(_SOLVE if b._array.ndim > 1 else _SOLVE_VECTOR, a, b)
        return solution if solution._array.dtype is dtype else solution.astype(dtype, copy=False)
    system = System(a, b[:, None] if b.ndim == 1 else b, dtype, b.ndim == 1)
    wide = a.detach().astype(dtypes.promoted(a.dtype, dtypes.float64), copy=False)  # as NumPy does
    lu, pivots = lu_factor_operand(wide, "solve")
    return system.as_result(apply(_FACTORED, a, system.b, lu, pivots[..., None], transposed=False))


_INV = Primitive(
    "inv",
    lambda kernels, x: kernels.linalg.call("inv", x),
    lambda g, out: -apply(_RIGHT_TRANSPOSED, apply(_LEFT_TRANSPOSED, out, g), out),
    stacks=True,
    shape=like_first,
)
_INV.on_arrays = lambda g, _, out: [
    -_RIGHT_TRANSPOSED.forward(cpu, _LEFT_TRANSPOSED.forward(cpu, out, g), out)
]


def inv(x: TensorLike, /) -> Tensor:
    """Return the inverse of each matrix. A singular one raises LinAlgError.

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
