"""Banded and tridiagonal systems. Time and memory are linear in the size, for derivatives too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, apply_several, check, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.creation import arange, zeros_like
from nbtensor._ops.index import take
from nbtensor._ops.join import concat
from nbtensor._ops.matrix_operands import System, rows_shape
from nbtensor._ops.selection import where
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _factor_shapes(bands: Array, *, below: int, above: int) -> list[tuple[Shape, DType]]:
    leading, size, integer = bands.shape[:-2], bands.shape[-1], np.dtype(np.int32)
    return [
        ((*leading, 2 * below + above + 1, size), bands.dtype),
        ((*leading, 1, size), integer),
        (leading, integer),
    ]


_FACTORS = Primitive(
    "solve_banded",
    lambda kernels, bands, *, below, above: kernels.solvers.factor_banded(bands, below, above),
    results=...,
    stacks=True,
    shape=_factor_shapes,
)


def _band_products(left: Tensor, right: Tensor, below: int, above: int) -> Tensor:
    """Return the bands of `left.mT @ right`, with zeros in the corners that lie outside the matrix."""
    size, device = left.shape[-1], left.device
    rows = arange(-above, below + 1, device=device)[:, None] + arange(size, device=device)
    is_inside = (rows >= 0) & (rows < size)
    return where(is_inside, (take(left, rows * is_inside, -1) * right[..., None, :]).sum(-3), 0)


def _banded_rule(
    g: Tensor, bands: Tensor, factors: Tensor, pivots: Tensor, out: Tensor,
    below: int, above: int, transposed: bool, positions: Sequence[int],
) -> list[Tensor]:  # fmt: skip
    for_b = apply(_BANDED, bands, g, factors, pivots, below=below, above=above, transposed=not transposed)
    pair = (out, for_b) if transposed else (for_b, out)
    return [for_b if position else -_band_products(*pair, below, above) for position in positions]


# A solve from the factors. Its right-hand sides and solutions are rows, and `bands` only takes the gradient.
_BANDED: Primitive = Primitive(
    "solve_banded",
    lambda kernels, bands, b, factors, pivots, **options: kernels.solvers.solve_banded(
        factors, pivots, b, **options
    ),
    _banded_rule,
    _banded_rule,
    stacks=True,
    shape=rows_shape,
)


def _solution(system: System, below: int, above: int, op: str) -> Tensor:
    factors, pivots, failures = apply_several(_FACTORS, system.a.detach(), below=below, above=above)
    check(failures != 0, raiser(np.linalg.LinAlgError, f"{op}: a matrix is singular"))
    rows = apply(_BANDED, system.a, system.b.mT, factors, pivots, below=below, above=above, transposed=False)
    return system.as_result(rows.mT)


def solve_banded(l_and_u: tuple[int, int], ab: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the `z` for which ``a @ z == b``, where `a` is banded, and `b` is one vector, or matrices.

    `a` has `l` diagonals below the main one and `u` above, and ``ab[u + i - j, j]`` holds ``a[i, j]``.
    The corners of `ab` that lie outside the matrix are not read. A singular matrix raises LinAlgError.

    Examples
    --------
    >>> nbt.linalg.solve_banded((1, 0), [[2.0, 1.0, 1.0], [1.0, 1.0, 0.0]], [2.0, 3.0, 5.0])
    Tensor([1., 2., 3.])
    """
    counts = shapes.as_ints(l_and_u, "l_and_u", "solve_banded")
    if len(counts) != 2 or min(counts) < 0:
        raise ValueError(
            f"solve_banded: l_and_u must be two counts of diagonals, neither negative, not {l_and_u!r}"
        )
    system = System.of(ab, b, "solve_banded", square=False, axis=-1)
    if system.a.shape[-2] != sum(counts) + 1:
        raise ValueError(
            f"solve_banded: l_and_u={counts} needs {sum(counts) + 1} rows of bands, "
            f"but ab has shape {system.a.shape}"
        )
    return _solution(system, counts[0], counts[1], "solve_banded")


def solve_tridiagonal(dl: TensorLike, d: TensorLike, du: TensorLike, b: TensorLike, /) -> Tensor:
    """Return the `z` for which ``a @ z == b``, where `a` has the diagonal `d`, `dl` below it and `du` above.

    `dl` and `du` are shorter than `d` by one. If they are as long, the first of `dl` and the last of `du` are
    not read, so that equation `i` has its coefficients at index `i`. `b` is one vector, or matrices.

    Examples
    --------
    >>> nbt.linalg.solve_tridiagonal([-1.0, -1.0], [2.0, 2.0, 2.0], [-1.0, -1.0], [0.0, 0.0, 4.0])
    Tensor([1., 2., 3.])
    """
    op = "solve_tridiagonal"
    dl, d, du, b = as_tensors((dl, d, du, b), op)
    size = d.shape[-1] if d.ndim else 0
    if not size or dl.shape[-1:] != du.shape[-1:] or dl.shape[-1:] not in ((size - 1,), (size,)):
        raise ValueError(
            f"{op}: diagonals of shapes {dl.shape}, {d.shape} and {du.shape} do not make a matrix; "
            "the outer two must be as long as the main one, or both shorter by one"
        )
    leading = shapes.broadcast(op, dl.shape[:-1], d.shape[:-1], du.shape[:-1])
    dl, d, du = (broadcast_to(x, (*leading, x.shape[-1])) for x in (dl, d, du))
    corner = zeros_like(d[..., :1])
    bands = concat([corner, du[..., : size - 1], d, dl[..., dl.shape[-1] - size + 1 :], corner], -1)
    return _solution(System.of(bands.reshape(*leading, 3, size), b, op, square=False, axis=-1), 1, 1, op)
