"""The Cholesky factor of a positive definite matrix, and solving with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike
from nbtensor._kernels import cpu
from nbtensor._ops.diagonals import SMALL_MASK, small_triangle, tril
from nbtensor._ops.matrix_operands import System, in_precision_of, lapack_operand
from nbtensor._ops.matrix_rules import adjoint, hermitian, lower_triangle_gradient
from nbtensor._ops.triangular import check_nonsingular, solve_triangle

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _on_arrays(g: Array, _: Any, out: Array) -> list[Array] | None:
    """Apply `_cholesky_rule` with NumPy, to one small real matrix."""
    if g.ndim > 2 or g.dtype.kind == "c" or not 1 < g.size < SMALL_MASK:
        return None
    solve, size = cpu.solvers.solve_triangular, len(g)
    is_lower, is_below = small_triangle(size, size, 0), small_triangle(size, size, -1)
    inner = out.T.dot(np.where(is_lower, g, 0))
    half = solve(out.T, np.where(is_lower, inner, inner.T), False, False)
    whole = solve(out.T, half.T, False, False) / 2
    return [np.where(is_below, whole + whole.T, np.where(is_lower, whole, 0))]


def _cholesky_rule(g: Tensor, out: Tensor) -> Tensor:
    inner = adjoint(hermitian(out.mT @ tril(g)))  # `adjoint` changes only the layout, to suit BLAS
    half = solve_triangle(out.mT, inner, lower=False)
    return lower_triangle_gradient(solve_triangle(out.mT, adjoint(half), lower=False)) / 2


_CHOLESKY = Primitive(
    "cholesky",
    lambda kernels, x: kernels.linalg.call("cholesky", x),
    _cholesky_rule,
    stacks=True,
    shape=like_first,
)
_CHOLESKY.on_arrays = _on_arrays


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular `L` with ``L @ L.mT == x``, or with `upper`, its conjugate transpose.

    Only that triangle of `x` is read, and gets a gradient. A matrix that is not positive definite raises
    LinAlgError.

    Examples
    --------
    >>> nbt.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    Tensor([[2., 0.],
            [1., 3.]])
    """
    a = lapack_operand(x, "cholesky")
    return in_precision_of(x, apply(_CHOLESKY, a.mT).mT if upper else apply(_CHOLESKY, a))


def cho_factor(a: TensorLike, /, lower: bool = False) -> tuple[Tensor, bool]:
    """Return the pair that `cho_solve` takes: a triangle from `cholesky`, and whether it is the lower one.

    Examples
    --------
    >>> nbt.linalg.cho_factor([[4.0]])
    (Tensor([[2.]]), False)
    """
    return in_precision_of(a, cholesky(lapack_operand(a, "cho_factor"), upper=not lower)), bool(lower)


def cho_solve(c_and_lower: tuple[TensorLike, bool], b: TensorLike, /) -> Tensor:
    """Return the `z` for which ``a @ z == b``, from a Cholesky factor of `a` and whether it is the lower one.

    Only that triangle is read. `b` is one vector, or matrices.

    Examples
    --------
    >>> factor = nbt.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    >>> nbt.linalg.cho_solve((factor, True), [6.0, 12.0])
    Tensor([1., 1.])
    """
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2 or np.ndim(c_and_lower[1]):
        raise TypeError("cho_solve: the first argument must be a pair (c, lower), as cho_factor returns")
    system = System.of(c_and_lower[0], b, "cho_solve")
    check_nonsingular(system.a, "cho_solve")
    factor = system.a if c_and_lower[1] else adjoint(system.a)
    return system.as_result(
        solve_triangle(adjoint(factor), solve_triangle(factor, system.b, lower=True), lower=False)
    )
