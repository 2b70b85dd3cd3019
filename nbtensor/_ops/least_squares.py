"""Least squares, through one singular value decomposition that its derivatives share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply, check, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike
from nbtensor._ops.contraction import product_shape
from nbtensor._ops.factorizations import svd
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.matrix_operands import System, tensor_over
from nbtensor._ops.matrix_rules import adjoint
from nbtensor._ops.selection import where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class LeastSquares(NamedTuple):
    """The result of `lstsq`."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _solution(_: Any, a: Array, b: Array, left: Array, right: Array) -> Array:
    return (tensor_over(left) @ (tensor_over(right) @ tensor_over(b)))._array


def _solution_rule(
    g: Tensor, a: Tensor, b: Tensor, left: Tensor, right: Tensor, out: Tensor, positions: Sequence[int]
) -> list[Tensor]:
    """Assume a constant rank. Two of the three terms for `a` come from rotating its column and row spaces."""

    def transposed(y: Tensor) -> Tensor:
        return apply(_SOLUTION, a.mT, y, right.mT, left.mT)

    def for_a() -> Tensor:
        columns = conjugated(b - a @ out) @ apply(_SOLUTION, a, conjugated(for_b), left, right).mT
        return columns + transposed(conjugated(out)) @ adjoint(g - a.mT @ for_b) - for_b @ out.mT

    for_b = transposed(g)
    return [for_b if position else for_a() for position in positions]


# `left @ right` is the pseudo-inverse of `a`.
_SOLUTION: Primitive = Primitive(
    "lstsq",
    _solution,
    _solution_rule,
    _solution_rule,
    stacks=True,
    shape=lambda a, b, left, right: product_shape(left, b),
)


def lstsq(a: TensorLike, b: TensorLike, /, rcond: float | None = None) -> LeastSquares:
    """Return the `z` of least norm that minimizes ``norm(a @ z - b)``. `b` is one vector, or matrices.

    The result also holds the residuals, which are the summed squares of each column of ``b - a @ z``, and the
    rank and singular values of `a`. The residuals are empty unless `a` has more rows than columns. A matrix
    that is not finite raises LinAlgError.

    Parameters
    ----------
    rcond
        Singular values of at most this times the greatest count as zero. By default it is the longer side
        times machine epsilon. A negative value means machine epsilon.

    Examples
    --------
    >>> fit = nbt.linalg.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 4.0, 4.0])
    >>> fit.solution, fit.residuals
    (Tensor([1.5, 1.5]), Tensor([1.5]))
    """
    system = System.of(a, b, "lstsq", square=False)
    a, b = system.a, system.b
    (rows, columns), eps = a.shape[-2:], float(np.finfo(a.dtype).eps)
    if rcond is None:
        rcond = max(rows, columns) * eps
    elif rcond < 0:
        rcond = eps
    parts = svd(a, full_matrices=False)
    u, s, vh = (part.detach() for part in parts)
    check(
        ~(s < math.inf),
        raiser(np.linalg.LinAlgError, "lstsq: a matrix is not finite, or its norm overflows"),
    )
    is_significant = s > rcond * s[..., :1]
    solution = apply(_SOLUTION, a, b, adjoint(vh) * where(is_significant, 1 / s, 0)[..., None, :], adjoint(u))
    errors = (b - a @ solution)[..., : None if rows > columns else 0]
    real = dtypes.real_of(system.dtype)
    residuals = (errors * conjugated(errors)).real.sum(-2).astype(real, copy=False)
    return LeastSquares(
        system.as_result(solution), residuals, is_significant.sum(-1), parts.S.astype(real, copy=False)
    )
