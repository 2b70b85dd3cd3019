"""Triangular systems, which the other solvers and the derivatives of factorizations come down to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._core.apply import apply, check, refusal
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike
from nbtensor._ops.diagonals import diagonal, tril, triu
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import stack
from nbtensor._ops.matrix_operands import (
    System,
    rows_shape,
    trans_of,
)
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


UNROLLED = 6  # rows up to which a trace writes out the substitution, so that it fuses or becomes scalar code


def _triangular_rule(
    g: Tensor, a: Tensor, out: Tensor, lower: bool, unit: bool, positions: Sequence[int]
) -> list[Tensor]:
    by_right = apply(_TRIANGULAR, a.mT, g, lower=not lower, unit=unit)
    triangle, offset = (tril, -unit) if lower else (triu, +unit)
    return [by_right if position else triangle(-by_right.mT @ out, offset) for position in positions]


def _unrolled(_: Any, a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Tensor | None:
    if (size := a.shape[-1]) > UNROLLED:
        return None
    b = broadcast_to(b, rows_shape(a._array, b._array)[0])
    found: dict[int, Tensor] = {}
    for i in range(size) if lower else reversed(range(size)):
        rest = b[..., i]
        for j, known in found.items():
            rest = rest - a[..., i, j, None] * known
        found[i] = rest if unit else rest / a[..., i, i, None]
    return stack([found[i] for i in range(size)], -1)


_TRIANGULAR: Primitive = Primitive(  # whose right sides and solutions are rows
    "solve_triangular",
    lambda kernels, a, b, *, lower, unit: kernels.solvers.solve_triangular(a, b, lower, unit),
    _triangular_rule,
    _triangular_rule,
    stacks=True,
    shape=rows_shape,
    lowering=_unrolled,
)


def substituted(a: Tensor, b: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """`solve_triangular`, for matrices of one dtype that are known to fit and to be regular."""
    return apply(_TRIANGULAR, a, b.mT, lower=lower, unit=unit).mT


def check_regular(triangle: Tensor, op: str) -> None:
    check(diagonal(triangle.detach()) == 0, refusal(np.linalg.LinAlgError, f"{op}: a matrix is singular"))


def solve_triangular(
    a: TensorLike, b: TensorLike, /, lower: bool = False, *, trans: int | str = 0, unit_diagonal: bool = False
) -> Tensor:
    """Return the `z` for which ``a @ z == b``, where `a` is triangular, and `b` is one vector, or matrices.

    Only that triangle of `a` is read, and gets a gradient. A zero on its diagonal raises LinAlgError.

    Parameters
    ----------
    trans
        1 or "T" solves with the transpose of `a`, and 2 or "C" with its conjugate transpose.
    unit_diagonal
        Whether to take the diagonal as ones, without reading it.

    Examples
    --------
    >>> nbt.linalg.solve_triangular([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0], lower=True)
    Tensor([1., 2.])
    """
    if not isinstance(lower, bool | np.bool_):  # SciPy has `trans` in this place
        raise TypeError(f"solve_triangular: lower must be True or False, not {lower!r}; pass trans by name")
    system, (turns, conjugates) = System.of(a, b, "solve_triangular"), trans_of(trans, "solve_triangular")
    if not unit_diagonal:
        check_regular(system.a, "solve_triangular")
    a = conjugated(system.a) if conjugates else system.a
    return system.delivered(
        substituted(a.mT if turns else a, system.b, lower=bool(lower) != turns, unit=bool(unit_diagonal))
    )
