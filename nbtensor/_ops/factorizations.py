"""Matrix factorizations, over any leading axes.

A result's derivative does not exist where the factors are not unique: for the vectors of equal eigenvalues
or singular values, and for QR of less than full rank. There it comes out infinite or NaN, or raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, is_tracked, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._ops.chain import chain_over
from nbtensor._ops.creation import eye, zeros_like
from nbtensor._ops.diagonals import tril, triu
from nbtensor._ops.join import concat
from nbtensor._ops.selection import where
from nbtensor._ops.solvers import in_precision_of, lapack_operand, solve

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class _Factorization:
    """An op with several results, each with its own node and rule, so that only those in use cost anything.

    A rule takes the gradient, the input, and all the results, made afresh from the arrays that were kept.
    """

    def __init__(self, name: str, *rules: Callable[..., Tensor]) -> None:
        self.name, self._primitives = name, [self._primitive(name, k, rule) for k, rule in enumerate(rules)]

    def __call__(self, x: Tensor, factors: Sequence[Array]) -> list[Tensor]:
        if not (is_recording() and is_tracked(x)):
            return [wrap(factor, x.device) for factor in factors]
        return [apply(primitive, x, factors=factors) for primitive in self._primitives]

    def _primitive(self, name: str, k: int, rule: Callable[..., Tensor]) -> Primitive:
        return Primitive(
            name,
            lambda kernels, x, *, factors: kernels.elementwise.copy(factors[k]),
            lambda g, x, factors: rule(g, x, *self(x, factors)),
        )


def _folded(g: Tensor) -> Tensor:
    """The gradient of a symmetric matrix as that of its lower triangle, which is all that was read."""
    return tril(g) + tril(g.mT, -1)


def _over_gaps(g: Tensor, values: Tensor) -> Tensor:
    """`g[i, j] / (values[j] - values[i])`, and zeros on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    return chain_over(g, where(eye(values.shape[-1], dtype=bool, device=g.device), math.inf, gaps))


def _leading(g: Tensor, count: int, op: str, option: str) -> Tensor:
    if g[..., count:].any():
        raise RuntimeError(f"{op}: the extra columns that {option} adds are arbitrary, and have no gradient")
    return g[..., :count]


def _cholesky_rule(g: Tensor, out: Tensor) -> Tensor:
    inner = out.mT @ tril(g)
    return _folded(solve(out.mT, solve(out.mT, (tril(inner) + tril(inner, -1)) / 2).mT))


_CHOLESKY = Primitive("cholesky", lambda kernels, x: kernels.linalg.call("cholesky", x), _cholesky_rule)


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


_EIGH = _Factorization(
    "eigh",
    lambda g, x, values, vectors: _folded(vectors * g[..., None, :] @ vectors.mT),
    lambda g, x, values, vectors: _folded(vectors @ _over_gaps(vectors.mT @ g, values) @ vectors.mT),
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
    return Eigen(*(in_precision_of(x, part) for part in _EIGH(a, _lapack(a).call("eigh", a._data))))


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
    return in_precision_of(x, wrap(_lapack(a).call("eigvalsh", a._data), a.device))


def _through_complex(g: Tensor, *_: Tensor) -> Tensor:
    raise AssertionError("the walk refuses complex tensors before it starts")


_EIG, _EIGVALS = (
    _Factorization("eig", _through_complex, _through_complex),
    _Factorization("eigvals", _through_complex),
)


def eig(x: TensorLike, /) -> Eigen:
    """Return the eigenvalues and eigenvectors of any square matrix. They are complex, so have no gradient.

    Examples
    --------
    >>> nbt.linalg.eig([[2.0, 1.0], [0.0, 3.0]]).eigenvalues
    Tensor([2.+0.j, 3.+0.j])
    """
    a = lapack_operand(x, "eig")
    dtype = dtypes.promoted(a.dtype, complex)
    return Eigen(*_EIG(a, [part.astype(dtype, copy=False) for part in _lapack(a).call("eig", a._data)]))


def eigvals(x: TensorLike, /) -> Tensor:
    """Return the eigenvalues of `eig` alone.

    Examples
    --------
    >>> nbt.linalg.eigvals([[0.0, -1.0], [1.0, 0.0]])
    Tensor([0.+1.j, 0.-1.j])
    """
    a = lapack_operand(x, "eigvals")
    values = _lapack(a).call("eigvals", a._data)
    return _EIGVALS(a, [values.astype(dtypes.promoted(a.dtype, complex), copy=False)])[0]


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


_QR = _Factorization("qr", _q_rule, _r_rule)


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
    return QR(*(in_precision_of(x, part) for part in _QR(a, _lapack(a).call("qr", a._data, mode=mode))))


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


_SVD = _Factorization(
    "svd",
    lambda g, x, u, s, vh: _vectors_rule(g, u, s, vh),
    lambda g, x, u, s, vh: (
        u[..., : s.shape[-1]] * where(s == 0, 0, g)[..., None, :] @ vh[..., : s.shape[-1], :]
    ),
    lambda g, x, u, s, vh: _vectors_rule(g.mT, vh.mT, s, u.mT).mT,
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
    factors = _lapack(a).svd(a._data, full_matrices=bool(full_matrices))
    return SVD(*(in_precision_of(x, part) for part in _SVD(a, factors)))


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
    return in_precision_of(x, wrap(_lapack(a).svd(a._data, compute_uv=False), a.device))


def _lapack(x: Tensor) -> Any:
    return kernels_for(x.device).linalg
