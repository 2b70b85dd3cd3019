"""The LU factors of a square matrix, and solving with them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.apply import apply, apply_several, check, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.creation import eye
from nbtensor._ops.diagonals import tril, triu
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.index import gather_along
from nbtensor._ops.matrix_operands import System, in_precision_of, lapack_operand, trans_of
from nbtensor._ops.triangular import check_nonsingular, solve_triangle

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_PERMUTATION = Primitive(
    "lu_solve",
    lambda kernels, pivots, *, inverse: kernels.solvers.permutation(pivots, inverse),
    stacks=True,
    shape=lambda pivots, inverse: (pivots.shape, dtypes.int64),
)


def _exchange_rows(x: Tensor, pivots: Tensor, inverse: bool) -> Tensor:
    """Return `x` after the row exchanges that `pivots` lists, or with `inverse`, with those undone."""
    order = apply(_PERMUTATION, pivots, inverse=inverse)[..., None]
    ndim = max(x.ndim, order.ndim)
    return gather_along(x[(None,) * (ndim - x.ndim)], order[(None,) * (ndim - order.ndim)], ndim - 2)


def _lu_rule(g: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
    lower = tril(lu, -1) + eye(lu.shape[-1], dtype=lu.dtype, device=lu.device)
    inner = tril(lower.mT @ tril(g, -1), -1) + triu(triu(g) @ triu(lu).mT)
    half = solve_triangle(lu.mT, inner, lower=False, unit=True)
    return _exchange_rows(solve_triangle(lu, half.mT, lower=False).mT, pivots, True)


_LU = Primitive(
    "lu_factor",
    lambda kernels, x: kernels.linalg.call("lu_factor", x),
    _lu_rule,
    results=("lu", "pivots"),
    auxiliary=True,
    stacks=True,
    shape=lambda x: [(x.shape, x.dtype), (x.shape[:-1], np.dtype(np.int32))],
)


def lu_factor_operand(a: Tensor, op: str) -> tuple[Tensor, Tensor]:
    """Compute `lu_factor` of a matrix that `lapack_operand` has returned."""
    lu, pivots = apply_several(_LU, a)
    check_nonsingular(lu, op)
    return lu, pivots


def lu_factor(a: TensorLike, /) -> tuple[Tensor, Tensor]:
    """Return the pair that `lu_solve` takes: both triangular factors in one matrix, and the pivots.

    The lower factor has ones on its diagonal, which are left out. Step `k` exchanged the rows `k` and
    ``pivots[k]``. A singular matrix raises LinAlgError.

    Examples
    --------
    >>> lu, pivots = nbt.linalg.lu_factor([[1.0, 2.0], [2.0, 2.0]])
    >>> lu
    Tensor([[2. , 2. ],
            [0.5, 1. ]])
    >>> pivots.tolist()
    [1, 1]
    """
    lu, pivots = lu_factor_operand(lapack_operand(a, "lu_factor"), "lu_factor")
    return in_precision_of(a, lu), pivots


def lu_solve_unchecked(lu: Tensor, pivots: Tensor, b: Tensor, transposed: bool) -> Tensor:
    """Compute `lu_solve` for matrices of one dtype that are known to fit and to be nonsingular."""
    if transposed:
        half = solve_triangle(lu.mT, b, lower=True)
        return _exchange_rows(solve_triangle(lu.mT, half, lower=False, unit=True), pivots, True)
    return solve_triangle(
        lu, solve_triangle(lu, _exchange_rows(b, pivots, False), lower=True, unit=True), lower=False
    )


def lu_solve(lu_and_piv: tuple[TensorLike, TensorLike], b: TensorLike, /, trans: int | str = 0) -> Tensor:
    """Return the `z` for which ``a @ z == b``, from the `lu_factor` of `a`. `b` is one vector, or matrices.

    A `trans` of 1 or "T" solves with the transpose of `a`, and 2 or "C" with its conjugate transpose.

    Examples
    --------
    >>> factors = nbt.linalg.lu_factor([[1.0, 2.0], [2.0, 2.0]])
    >>> nbt.linalg.lu_solve(factors, [5.0, 6.0])
    Tensor([1., 2.])
    """
    if not isinstance(lu_and_piv, tuple | list) or len(lu_and_piv) != 2:
        raise TypeError("lu_solve: the first argument must be a pair (lu, pivots), as lu_factor returns")
    system = System.of(lu_and_piv[0], b, "lu_solve")
    transposes, conjugates = trans_of(trans, "lu_solve")
    lu, pivots = system.a, as_tensor(lu_and_piv[1], "lu_solve", system.a.device)
    if pivots.shape != lu.shape[:-1] or pivots.dtype.kind not in "iu":
        raise ValueError(
            f"lu_solve: needs integer pivots of shape {lu.shape[:-1]}, "
            f"got {pivots.dtype} of shape {pivots.shape}"
        )
    message = f"lu_solve: a pivot is out of range for {lu.shape[-1]} rows, which are counted from 0"
    check((pivots < 0) | (pivots >= lu.shape[-1]), raiser(IndexError, message))
    check_nonsingular(lu, "lu_solve")
    return system.as_result(
        lu_solve_unchecked(conjugated(lu) if conjugates else lu, pivots, system.b, transposes)
    )
