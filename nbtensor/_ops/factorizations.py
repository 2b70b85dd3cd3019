"""The QR and singular value decompositions, over any leading axes.

A result's derivative does not exist where the factors are not unique: for the vectors of equal singular
values, and for QR of less than full rank. There it comes out infinite or NaN, or raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from nbtensor._base import dtypes, old_names
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, check, raiser
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, is_tracked
from nbtensor._ops.chain import chain_over
from nbtensor._ops.creation import zeros_like
from nbtensor._ops.diagonals import diagonal, triu
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import concat
from nbtensor._ops.matrix_operands import in_precision_of, lapack_operand
from nbtensor._ops.matrix_rules import adjoint, check_phases, factors_of, hermitian, over_gaps, sum_of_rules
from nbtensor._ops.selection import where
from nbtensor._ops.triangular import check_nonsingular, solve_triangle

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _stacked_shape(x: Array, *sizes: int) -> Shape:
    return (*x.shape[:-2], *sizes)


def _leading_columns(g: Tensor, count: int, op: str, option: str) -> Tensor:
    """Return the first `count` columns of the cotangent `g`, and raise if the others are not zero."""
    message = f"{op}: the extra columns that {option} adds are arbitrary, and have no gradient"
    check(g[..., count:] != 0, raiser(RuntimeError, message))
    return g[..., :count]


class QR(NamedTuple):
    """The result of `qr`."""

    Q: Tensor
    R: Tensor


def _through_qr(inner: Tensor, rest: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """Return the gradient of the matrix `q @ r`, where `r` is square."""
    check_nonsingular(r, "the gradient of qr")
    return solve_triangle(conjugated(r), (rest + q @ hermitian(inner)).mT, lower=False).mT


def _q_rule(g: Tensor, x: Tensor, q: Tensor, r: Tensor) -> Tensor:
    rank = min(x.shape[-2:])
    g, q = _leading_columns(g, rank, "qr", "mode='complete'"), q[..., :rank]
    return concat([_through_qr(-adjoint(g) @ q, g, q, r[..., :rank, :rank]), zeros_like(x[..., rank:])], -1)


def _r_rule(g: Tensor, x: Tensor, q: Tensor, r: Tensor) -> Tensor:
    rank = min(x.shape[-2:])
    g, q, r = triu(g)[..., :rank, :], q[..., :rank], r[..., :rank, :]
    g_q = x[..., rank:] @ adjoint(g[..., rank:])  # the columns beyond the square are `adjoint(q) @ x`
    inner = r[..., :rank] @ adjoint(g[..., :rank]) - adjoint(g_q) @ q
    return concat([_through_qr(inner, g_q, q, r[..., :rank]), q @ g[..., rank:]], -1)


def _qr_rule(g: list[Tensor | None], x: Tensor, q: Tensor, r: Tensor) -> Tensor:
    x, q, r = map(conjugated, (x, q, r))
    return sum_of_rules(g, lambda g: _q_rule(g, x, q, r), lambda g: _r_rule(g, x, q, r))


def _qr_shapes(x: Array, *, mode: str) -> list[tuple[Shape, DType]]:
    rows, columns = x.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return [(_stacked_shape(x, rows, inner), x.dtype), (_stacked_shape(x, inner, columns), x.dtype)]


_QR = Primitive(
    "qr",
    lambda kernels, x, *, mode: kernels.linalg.call("qr", x, mode=mode),
    _qr_rule,
    results=("q", "r"),
    stacks=True,
    shape=_qr_shapes,
)


def qr(x: TensorLike, /, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Return `Q` with orthonormal columns and upper triangular `R`, whose product is `x`.

    `Q` is square if `mode` is "complete".

    Examples
    --------
    >>> nbt.linalg.qr([[3.0], [4.0]]).R
    Tensor([[-5.]])
    """
    a = lapack_operand(x, "qr", square=False)
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: mode must be 'reduced' or 'complete', not {mode!r}")
    return QR(*(in_precision_of(x, part) for part in factors_of(_QR, a, mode=mode)))


class SVD(NamedTuple):
    """The result of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _over_squared_gaps(g: Tensor, s: Tensor) -> Tensor:
    return chain_over(over_gaps(g, s), s[..., None, :] + s[..., None])


def _phases(along: Tensor, s: Tensor) -> Tensor:
    """Return the term for a change of phase, which a pair of complex singular vectors shares equally."""
    return chain_over(diagonal(along).imag, 2 * s)[..., None, :] * 1j


def _vectors_rule(g: Tensor, u: Tensor, s: Tensor, vh: Tensor, has_phases: bool) -> Tensor:
    """Return the gradient that comes through `u`. On the adjoints, it gives the one through `vh`."""
    along, row = adjoint(u) @ g, s[..., None, :]
    rotations = _over_squared_gaps(along, s)
    gradient = u @ ((rotations + adjoint(rotations)) * row)
    if has_phases:
        gradient = gradient + u * _phases(along, s)
    if u.shape[-2] > s.shape[-1]:  # the part of `g` outside the span of `u`
        gradient = gradient + chain_over(g - u @ along, row)
    return gradient @ vh


def _svd_rule(g: list[Tensor | None], u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    rank = s.shape[-1]
    u, vh = conjugated(u[..., :rank]), conjugated(vh[..., :rank, :])
    g_u, g_v = (
        None if cotangent is None else _leading_columns(cotangent, rank, "svd", "full_matrices=True")
        for cotangent in (g[0], None if g[2] is None else adjoint(g[2]))
    )
    used = [
        (cotangent, vectors)
        for cotangent, vectors in ((g_u, conjugated(u)), (g_v, vh.mT))
        if cotangent is not None
    ]
    if u.dtype.kind == "c" and used:
        check_phases("svd", *(concat(parts, -2) for parts in zip(*used, strict=True)))
    has_phases = u.dtype.kind == "c" and len(used) == 2  # otherwise the check has shown those terms to be 0
    return sum_of_rules(
        [g_u, g[1], g_v],
        lambda g: _vectors_rule(g, u, s, vh, has_phases),
        lambda g: u * where(s == 0, 0, g)[..., None, :] @ vh,
        lambda g: adjoint(_vectors_rule(g, adjoint(vh), s, adjoint(u), has_phases)),
    )


def _vectors_tangent(moved: Tensor, full: Tensor, s: Tensor) -> Tensor:
    """Return the tangent of one side's vectors. `moved` is the matrix's tangent times the other side's."""
    u, row = full[..., : s.shape[-1]], s[..., None, :]
    along = adjoint(u) @ moved
    tangent = u @ _over_squared_gaps(along * row + adjoint(along * row), s) + u * _phases(along, s)
    if u.shape[-2] > s.shape[-1]:
        tangent = tangent + chain_over(moved - u @ along, row)
    return concat([tangent, full[..., s.shape[-1] :].detach() * math.nan], -1)


def _svd_tangent(given: dict[int, Tensor], named: Callable[[str], Tensor]) -> list[Tensor]:
    """Return the tangents of the factors of a complex matrix.

    They cannot be derived from the reverse rule, which raises for cotangents that depend on the phase.
    """
    u, s, v = named("u"), named("s"), adjoint(named("vh"))
    left, right = given[0] @ v[..., : s.shape[-1]], adjoint(given[0]) @ u[..., : s.shape[-1]]
    values = where(s == 0, 0, (conjugated(u[..., : s.shape[-1]]) * left).real.sum(-2))
    return [_vectors_tangent(left, u, s), values, adjoint(_vectors_tangent(right, v, s))]


def _svd_shapes(x: Array, *, full: bool) -> list[tuple[Shape, DType]]:
    (rows, columns), rank = x.shape[-2:], min(x.shape[-2:])
    u, vh = (
        _stacked_shape(x, rows, rows if full else rank),
        _stacked_shape(x, columns if full else rank, columns),
    )
    return [(u, x.dtype), (_stacked_shape(x, rank), dtypes.real_of(x.dtype)), (vh, x.dtype)]


_SVD, _COMPLEX_SVD = (
    Primitive(
        "svd",
        lambda kernels, x, *, full: kernels.linalg.svd(x, full_matrices=full),
        _svd_rule,
        results=("u", "s", "vh"),
        stacks=True,
        shape=_svd_shapes,
        tangent=tangent,
    )
    for tangent in (None, _svd_tangent)
)
_SVDVALS = Primitive(
    "svdvals",
    lambda kernels, x: kernels.linalg.svd(x, compute_uv=False),
    stacks=True,
    shape=lambda x: _svd_shapes(x, full=False)[1],
)


def svd(x: TensorLike, /, full_matrices: bool = True) -> SVD:
    """Return orthonormal `U` and `Vh`, and the singular values `S` in descending order.

    With `full_matrices` the first two are square. Without it, ``U * S[..., None, :] @ Vh`` is `x`. The phase
    of a pair of complex vectors is arbitrary, so the gradient of a result that depends on it raises.

    Examples
    --------
    >>> nbt.linalg.svd([[3.0, 0.0], [0.0, -4.0]]).S
    Tensor([4., 3.])
    """
    a = lapack_operand(x, "svd", square=False)
    parts = factors_of(_COMPLEX_SVD if a.dtype.kind == "c" else _SVD, a, full=bool(full_matrices))
    return SVD(*(in_precision_of(x, part) for part in parts))


def svdvals(x: TensorLike, /) -> Tensor:
    """Return the singular values of `svd` alone. A singular value of 0 passes on no gradient.

    Examples
    --------
    >>> nbt.linalg.svdvals([[3.0, 0.0], [0.0, -4.0]])
    Tensor([4., 3.])
    """
    a = lapack_operand(x, "svdvals", square=False)
    if is_recording() and is_tracked(a):
        return svd(x, full_matrices=False).S
    return in_precision_of(x, apply(_SVDVALS, a))


old_names.forward(
    globals(), {"_ops.cholesky": ("cholesky",), "_ops.eigen": ("Eigen", "eig", "eigh", "eigvals", "eigvalsh")}
)
