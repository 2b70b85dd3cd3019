"""Matrix factorizations, over any leading axes.

A result's derivative does not exist where the factors are not unique: for the vectors of equal eigenvalues
or singular values, and for QR of less than full rank. There it comes out infinite or NaN, or raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, apply_several, check, refusal
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive, like_first
from nbtensor._core.state import TensorLike, is_tracked
from nbtensor._ops.chain import chain_over
from nbtensor._ops.creation import eye, zeros_like
from nbtensor._ops.diagonals import tril, triu
from nbtensor._ops.join import concat
from nbtensor._ops.selection import where
from nbtensor._ops.solvers import in_precision_of, lapack_operand, solve

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _factors(primitive: Primitive, x: Tensor, **options: Any) -> list[Tensor]:
    """Tracked ones are copies, so that a write to one does not spoil the gradients of the others."""
    return [part.copy() if is_tracked(part) else part for part in apply_several(primitive, x, **options)]


def _added(g: list[Tensor | None], *rules: Callable[[Tensor], Tensor]) -> Tensor:
    """The sum of the rules of those results that are in use, since the others may have no derivative."""
    first, *rest = (rule(pull) for rule, pull in zip(rules, g, strict=True) if pull is not None)
    return sum(rest, first)


def _real(x: Array) -> dtypes.DType:
    return np.empty(0, x.dtype).real.dtype


def _with_last(x: Array, *sizes: int) -> Shape:
    return (*x.shape[:-2], *sizes)


def _folded(g: Tensor) -> Tensor:
    """The gradient of a symmetric matrix as that of its lower triangle, which is all that was read."""
    return tril(g) + tril(g.mT, -1)


def _over_gaps(g: Tensor, values: Tensor) -> Tensor:
    """`g[i, j] / (values[j] - values[i])`, and zeros on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    return chain_over(g, where(eye(values.shape[-1], dtype=bool, device=g.device), math.inf, gaps))


def _leading(g: Tensor, count: int, op: str, option: str) -> Tensor:
    message = f"{op}: the extra columns that {option} adds are arbitrary, and have no gradient"
    check(g[..., count:] != 0, refusal(RuntimeError, message))
    return g[..., :count]


def _cholesky_rule(g: Tensor, out: Tensor) -> Tensor:
    inner = out.mT @ tril(g)
    return _folded(solve(out.mT, solve(out.mT, (tril(inner) + tril(inner, -1)) / 2).mT))


_CHOLESKY = Primitive(
    "cholesky",
    lambda kernels, x: kernels.linalg.call("cholesky", x),
    _cholesky_rule,
    stacks=True,
    shape=like_first,
)


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular `L` with ``L @ L.mT == x``, or with `upper`, its conjugate transpose.

    Only that triangle of `x` is read, and gets a gradient. One that is not positive definite raises.

    Examples
    --------
    >>> nbt.linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    Tensor([[2., 0.],
            [1., 3.]])
    """
    a = lapack_operand(x, "cholesky")
    return in_precision_of(x, apply(_CHOLESKY, a.mT).mT if upper else apply(_CHOLESKY, a))


class Eigen(NamedTuple):
    """The result of `eigh` and `eig`. The vectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


def _eigh_rule(g: list[Tensor | None], values: Tensor, vectors: Tensor) -> Tensor:
    inner = _added(
        g, lambda g: vectors * g[..., None, :], lambda g: vectors @ _over_gaps(vectors.mT @ g, values)
    )
    return _folded(inner @ vectors.mT)


_EIGH = Primitive(
    "eigh",
    lambda kernels, x: kernels.linalg.call("eigh", x),
    _eigh_rule,
    results=("values", "vectors"),
    stacks=True,
    shape=lambda x: [(x.shape[:-1], _real(x)), (x.shape, x.dtype)],
)
_EIGVALSH = Primitive(
    "eigvalsh",
    lambda kernels, x: kernels.linalg.call("eigvalsh", x),
    stacks=True,
    shape=lambda x: (x.shape[:-1], _real(x)),
)


def eigh(x: TensorLike, /) -> Eigen:
    """Return the eigenvalues, in rising order, and eigenvectors of a symmetric or Hermitian matrix.

    Only the lower triangle of `x` is read, and gets a gradient.

    Examples
    --------
    >>> nbt.linalg.eigh([[2.0, 1.0], [1.0, 2.0]]).eigenvalues
    Tensor([1., 3.])
    """
    a = lapack_operand(x, "eigh")
    return Eigen(*(in_precision_of(x, part) for part in _factors(_EIGH, a)))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """Return the eigenvalues of `eigh` alone.

    Examples
    --------
    >>> nbt.linalg.eigvalsh([[2.0, 1.0], [1.0, 2.0]])
    Tensor([1., 3.])
    """
    a = lapack_operand(x, "eigvalsh")
    if is_recording() and is_tracked(a):
        return eigh(x).eigenvalues
    return in_precision_of(x, apply(_EIGVALSH, a))


def _through_complex(g: Tensor) -> Tensor:
    raise AssertionError("the walk refuses complex tensors before it starts")


def _complex(x: Array) -> dtypes.DType:
    return dtypes.promoted(x.dtype, complex)


_EIG = Primitive(
    "eig",
    lambda kernels, x: [part.astype(_complex(x), copy=False) for part in kernels.linalg.call("eig", x)],
    _through_complex,
    results=...,
    stacks=True,
    shape=lambda x: [(x.shape[:-1], _complex(x)), (x.shape, _complex(x))],
)
_EIGVALS = Primitive(
    "eigvals",
    lambda kernels, x: kernels.linalg.call("eigvals", x).astype(_complex(x), copy=False),
    _through_complex,
    stacks=True,
    shape=lambda x: (x.shape[:-1], _complex(x)),
)


def eig(x: TensorLike, /) -> Eigen:
    """Return the eigenvalues and eigenvectors of any square matrix. They are complex, so have no gradient.

    Examples
    --------
    >>> nbt.linalg.eig([[2.0, 1.0], [0.0, 3.0]]).eigenvalues
    Tensor([2.+0.j, 3.+0.j])
    """
    return Eigen(*apply_several(_EIG, lapack_operand(x, "eig")))


def eigvals(x: TensorLike, /) -> Tensor:
    """Return the eigenvalues of `eig` alone.

    Examples
    --------
    >>> nbt.linalg.eigvals([[0.0, -1.0], [1.0, 0.0]])
    Tensor([0.+1.j, 0.-1.j])
    """
    return apply(_EIGVALS, lapack_operand(x, "eigvals"))


class QR(NamedTuple):
    """The result of `qr`."""

    Q: Tensor
    R: Tensor


def _through_qr(inner: Tensor, rest: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """The gradient of the matrix `q @ r`, where `r` is square."""
    return solve(r, (rest + q @ (tril(inner) + tril(inner, -1).mT)).mT).mT


def _q_rule(g: Tensor, x: Tensor, q: Tensor, r: Tensor) -> Tensor:
    rank = min(x.shape[-2:])
    g, q = _leading(g, rank, "qr", "mode='complete'"), q[..., :rank]
    return concat([_through_qr(-g.mT @ q, g, q, r[..., :rank, :rank]), zeros_like(x[..., rank:])], -1)


def _r_rule(g: Tensor, x: Tensor, q: Tensor, r: Tensor) -> Tensor:
    rank = min(x.shape[-2:])
    g, q, r = triu(g)[..., :rank, :], q[..., :rank], r[..., :rank, :]
    by_q = x[..., rank:] @ g[..., rank:].mT  # the columns beyond the square are `q.mT @ x`
    inner = r[..., :rank] @ g[..., :rank].mT - by_q.mT @ q
    return concat([_through_qr(inner, by_q, q, r[..., :rank]), q @ g[..., rank:]], -1)


def _qr_shapes(x: Array, *, mode: str) -> list[tuple[Shape, dtypes.DType]]:
    rows, columns = x.shape[-2:]
    inner = rows if mode == "complete" else min(rows, columns)
    return [(_with_last(x, rows, inner), x.dtype), (_with_last(x, inner, columns), x.dtype)]


_QR = Primitive(
    "qr",
    lambda kernels, x, *, mode: kernels.linalg.call("qr", x, mode=mode),
    lambda g, x, q, r: _added(g, lambda g: _q_rule(g, x, q, r), lambda g: _r_rule(g, x, q, r)),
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
    return QR(*(in_precision_of(x, part) for part in _factors(_QR, a, mode=mode)))


class SVD(NamedTuple):
    """The result of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _vectors_rule(g: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    """For the gradient of `u`. That of `vh` is the same, transposed."""
    rank = s.shape[-1]
    g, u, vh, row = (
        _leading(g, rank, "svd", "full_matrices=True"),
        u[..., :rank],
        vh[..., :rank, :],
        s[..., None, :],
    )
    along = u.mT @ g
    turns = chain_over(_over_gaps(along, s), row + s[..., None])
    slope = u @ ((turns + turns.mT) * row)
    return (slope + chain_over(g - u @ along, row) if u.shape[-2] > rank else slope) @ vh


def _svd_rule(g: list[Tensor | None], u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
    return _added(
        g,
        lambda g: _vectors_rule(g, u, s, vh),
        lambda g: u[..., : s.shape[-1]] * where(s == 0, 0, g)[..., None, :] @ vh[..., : s.shape[-1], :],
        lambda g: _vectors_rule(g.mT, vh.mT, s, u.mT).mT,
    )


def _svd_shapes(x: Array, *, full: bool) -> list[tuple[Shape, dtypes.DType]]:
    (rows, columns), rank = x.shape[-2:], min(x.shape[-2:])
    u, vh = _with_last(x, rows, rows if full else rank), _with_last(x, columns if full else rank, columns)
    return [(u, x.dtype), (_with_last(x, rank), _real(x)), (vh, x.dtype)]


_SVD = Primitive(
    "svd",
    lambda kernels, x, *, full: kernels.linalg.svd(x, full_matrices=full),
    _svd_rule,
    results=("u", "s", "vh"),
    stacks=True,
    shape=_svd_shapes,
)
_SVDVALS = Primitive(
    "svdvals",
    lambda kernels, x: kernels.linalg.svd(x, compute_uv=False),
    stacks=True,
    shape=lambda x: _svd_shapes(x, full=False)[1],
)


def svd(x: TensorLike, /, full_matrices: bool = True) -> SVD:
    """Return orthonormal `U` and `Vh`, and the singular values `S` in falling order.

    With `full_matrices` the first two are square. Without it, ``U * S[..., None, :] @ Vh`` is `x`.

    Examples
    --------
    >>> nbt.linalg.svd([[3.0, 0.0], [0.0, -4.0]]).S
    Tensor([4., 3.])
    """
    a = lapack_operand(x, "svd", square=False)
    return SVD(*(in_precision_of(x, part) for part in _factors(_SVD, a, full=bool(full_matrices))))


def svdvals(x: TensorLike, /) -> Tensor:
    """Return the singular values of `svd` alone. One that is 0 passes on no gradient.

    Examples
    --------
    >>> nbt.linalg.svdvals([[3.0, 0.0], [0.0, -4.0]])
    Tensor([4., 3.])
    """
    a = lapack_operand(x, "svdvals", square=False)
    if is_recording() and is_tracked(a):
        return svd(x, full_matrices=False).S
    return in_precision_of(x, apply(_SVDVALS, a))
