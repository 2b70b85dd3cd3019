"""Triangular systems, which the other solvers and the derivatives of factorizations come down to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply, check, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._ops.contraction import PRODUCTS, product_shape
from nbtensor._ops.diagonals import SMALL_MASK, diagonal, small_triangle, tril, triu
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import stack
from nbtensor._ops.matrix_operands import equations, rows_shape, trans_of, vector_shape
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


UNROLLED = 6  # rows up to which a trace writes out the substitution, so that it fuses or becomes scalar code


def _unrolled_substitution(_: Any, a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Tensor | None:
    if (size := a.shape[-1]) > UNROLLED:
        return None
    b = broadcast_to(b, rows_shape(a._array, b._array)[0])
    solved: dict[int, Tensor] = {}
    for i in range(size) if lower else reversed(range(size)):
        rest = b[..., i]
        for j, known in solved.items():
            rest = rest - a[..., i, j, None] * known
        solved[i] = rest if unit else rest / a[..., i, i, None]
    return stack([solved[i] for i in range(size)], -1)


# The right-hand sides are rows, as the kernels take them. Only a lowering uses this, so it has no rules.
_BY_ROWS = Primitive(
    "solve_triangular",
    lambda kernels, a, b, *, lower, unit: kernels.solvers.solve_triangular(a, b, lower, unit),
    stacks=True,
    shape=rows_shape,
    lowering=_unrolled_substitution,
)


def _solver(is_vector: bool) -> Primitive:
    """Return the primitive for right-hand sides that are vectors, or else the columns of matrices."""
    outer = PRODUCTS["i", "j"] if is_vector else PRODUCTS["ik", "jk"]

    def forward(kernels: Any, a: Array, b: Array, *, lower: bool, unit: bool) -> Array:
        if is_vector:
            return kernels.solvers.solve_triangular(a, b[..., None, :], lower, unit)[..., 0, :]
        return kernels.solvers.solve_triangular(a, b.swapaxes(-2, -1), lower, unit).swapaxes(-2, -1)

    def lowering(_: Any, a: Tensor, b: Tensor, **options: bool) -> Tensor:
        rows = apply(_BY_ROWS, a, b[..., None, :] if is_vector else b.mT, **options)
        return rows[..., 0, :] if is_vector else rows.mT

    def rule(
        g: Tensor, a: Tensor, out: Tensor, lower: bool, unit: bool, positions: Sequence[int]
    ) -> list[Tensor]:
        for_b = apply(primitive, a.mT, g, lower=not lower, unit=unit)
        skipped = 1 if unit else 0  # a unit diagonal is not read
        triangle, offset = (tril, -skipped) if lower else (triu, skipped)
        return [for_b if k else triangle(apply(outer, -for_b, out), offset) for k in positions]

    def on_arrays(
        g: Array, positions: Sequence[int], a: Array, out: Array, lower: bool, unit: bool
    ) -> list[Array] | None:
        if (size := a.shape[-1]) ** 2 >= SMALL_MASK:
            return None
        for_b = forward(cpu, a.mT, g, lower=not lower, unit=unit)
        is_read = small_triangle(size, size, -1 if unit else 0)
        return [
            for_b if k else np.where(is_read if lower else is_read.T, outer.forward(cpu, -for_b, out), 0)
            for k in positions
        ]

    shape = vector_shape if is_vector else product_shape
    primitive = Primitive("solve_triangular", forward, rule, rule, shape=shape, lowering=lowering)
    primitive.on_arrays = on_arrays
    return primitive


_BY_COLUMNS, _BY_VECTORS = _solver(False), _solver(True)


def solve_triangle(a: Tensor, b: Tensor, *, lower: bool, unit: bool = False) -> Tensor:
    """Compute `solve_triangular` for operands of one dtype that are known to fit and to be nonsingular."""
    return apply(_BY_COLUMNS if b._array.ndim > 1 else _BY_VECTORS, a, b, lower=lower, unit=unit)


def check_nonsingular(triangle: Tensor, op: str) -> None:
    """Raise LinAlgError if a triangular matrix has a zero on its diagonal."""
    data = triangle._array
    if type(data) is np.ndarray and data.ndim == 2 and tracing() is None and all(data.diagonal().tolist()):
        return
    check(diagonal(triangle.detach()) == 0, raiser(np.linalg.LinAlgError, f"{op}: a matrix is singular"))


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
    if not isinstance(lower, (bool, np.bool_)):  # SciPy has `trans` in this place
        raise TypeError(f"solve_triangular: lower must be True or False, not {lower!r}; pass trans by name")
    matrix, right, dtype = equations(a, b, "solve_triangular")
    transposes, conjugates = trans_of(trans, "solve_triangular")
    if not unit_diagonal:
        check_nonsingular(matrix, "solve_triangular")
    if transposes:
        matrix = (conjugated(matrix) if conjugates else matrix).mT
    solution = solve_triangle(matrix, right, lower=bool(lower) != transposes, unit=bool(unit_diagonal))
    return solution if solution._array.dtype is dtype else solution.astype(dtype, copy=False)
