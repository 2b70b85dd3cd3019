"""Linear algebra by textbook formulas, in extended precision, for small matrices.

On the CPU, `nbt.linalg` calls the LAPACK that NumPy does, so NumPy would be no independent reference.
"""

import functools
import itertools

import numpy as np

JACOBI_SWEEPS = 10


def extended(real_result=False):
    """Decorate a function to compute in extended precision, and round to its arguments' dtype.

    With `real_result`, complex arguments give the real dtype of the same precision.
    """

    def decorate(function):
        @functools.wraps(function)
        def run(*arrays, **options):
            dtype = np.result_type(*arrays)
            result = function(*(a.astype(np.clongdouble) for a in arrays), **options)
            if real_result or dtype.kind != "c":
                return result.real.astype(np.finfo(dtype).dtype)
            return result.astype(dtype)

        return run

    return decorate


@extended()
def det(a):
    """Laplace's expansion along the first row."""
    if not a.shape[-1]:
        return np.ones(a.shape[:-2], a.dtype)
    return sum(a[..., 0, j] * _cofactor(a, 0, j) for j in range(a.shape[-1]))


def _cofactor(a, i, j):
    return (-1) ** (i + j) * det(np.delete(np.delete(a, i, -2), j, -1))


def slogdet(a):
    result = det(a.astype(np.clongdouble if a.dtype.kind == "c" else np.longdouble))
    return (result / abs(result)).astype(a.dtype), np.log(abs(result)).astype(a.real.dtype)


@extended()
def inv(a):
    """Cramer's rule."""
    adjugate = np.empty_like(a)
    for i, j in np.ndindex(a.shape[-2:]):
        adjugate[..., j, i] = _cofactor(a, i, j)
    return adjugate / det(a)[..., None, None]


@extended()
def solve(a, b):
    return inv(a) @ b


@extended()
def pinv(a):
    """The normal equations, for a matrix of full rank."""
    adjoint = a.mT.conj()
    return inv(adjoint @ a) @ adjoint if a.shape[-2] >= a.shape[-1] else adjoint @ inv(a @ adjoint)


@extended()
def cholesky(a, upper=False):
    if upper:
        return cholesky(a.mT.conj()).mT.conj()
    factor = np.zeros_like(a)
    for j in range(a.shape[-1]):
        column = a[..., j:, j] - (factor[..., j:, :] * factor[..., j, None, :].conj()).sum(-1)
        column[..., 0] = column[..., 0].real
        factor[..., j:, j] = column / np.sqrt(column[..., :1])
    return factor


@extended(real_result=True)
def svdvals(a):
    """Jacobi's one-sided method: rotate pairs of columns until all are orthogonal, and take their lengths."""
    a = a if a.shape[-2] >= a.shape[-1] else a.mT
    for _, (i, j) in itertools.product(range(JACOBI_SWEEPS), itertools.combinations(range(a.shape[-1]), 2)):
        x, y = a[..., i].copy(), a[..., j].copy()
        overlap = (x.conj() * y).sum(-1, keepdims=True)
        y *= np.exp(-1j * np.angle(overlap))
        angle = np.arctan2(2 * abs(overlap), (abs(x) ** 2 - abs(y) ** 2).sum(-1, keepdims=True)) / 2
        a[..., i], a[..., j] = np.cos(angle) * x + np.sin(angle) * y, np.cos(angle) * y - np.sin(angle) * x
    return np.sort(np.sqrt((abs(a) ** 2).sum(-2)))[..., ::-1]


@extended(real_result=True)
def eigvalsh(a):
    """For a positive definite matrix, by its lower triangle."""
    return svdvals(cholesky(a))[..., ::-1] ** 2


def matrix_rank(a):
    values = svdvals(a)
    return (values > values[..., :1] * max(a.shape[-2:]) * np.finfo(a.dtype).eps).sum(-1)


def cond(a, p=None):
    """In the spectral norm, or in the Frobenius norm if `p` is "fro"."""
    values = svdvals(a)
    if p == "fro":
        return np.sqrt((values**2).sum(-1) * (values**-2).sum(-1))
    return values[..., 0] / values[..., -1]


# The functions below take one matrix, and no batch of them.


def lstsq(a, b):
    """The normal equations, for a vector `b` and a tall matrix of full rank."""
    x = pinv(a) @ b
    return x, (abs(a @ x - b) ** 2).sum(keepdims=True), matrix_rank(a), svdvals(a)


@extended()
def solve_triangular(a, b, trans="N", lower=False, unit_diagonal=False):
    """Forward or back substitution."""
    a = np.tril(a) if lower else np.triu(a)
    if unit_diagonal:
        np.fill_diagonal(a, 1)
    a, x = {"N": a, "T": a.T, "C": a.T.conj()}[trans], np.zeros_like(b)
    is_forward = lower == (trans == "N")
    for i in range(len(a)) if is_forward else reversed(range(len(a))):
        x[i] = (b[i] - a[i] @ x) / a[i, i]
    return x


@extended()
def cho_solve(c, b, lower):
    factor = np.tril(c) if lower else np.triu(c).T.conj()
    return solve(factor @ factor.T.conj(), b)


def lu_factor(a):
    """Gaussian elimination with partial pivoting. As in LAPACK, a pivot's size is |real| + |imag|."""
    lu, pivots = a.astype(np.promote_types(a.dtype, np.longdouble)), np.zeros(len(a), np.int32)
    for k in range(len(a)):
        pivots[k] = k + np.argmax(abs(lu[k:, k].real) + abs(lu[k:, k].imag))
        lu[[k, pivots[k]]] = lu[[pivots[k], k]]
        lu[k + 1 :, k] /= lu[k, k]
        lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
    return lu.astype(a.dtype), pivots


@extended()
def lu_solve(lu, b, pivots, trans):
    """Multiply the factors, undo the row swaps, and solve with the matrix that results."""
    a = (np.tril(lu, -1) + np.eye(len(lu))) @ np.triu(lu)
    for k in reversed(range(len(a))):
        a[[k, pivots[k]]] = a[[pivots[k], k]]
    return solve((a, a.T, a.T.conj())[trans], b)


@extended()
def solve_banded(ab, b, counts):
    """`counts` has the numbers of lower and upper diagonals, and `a[i, j]` is `ab[upper + i - j, j]`."""
    (lower, upper), a = counts, np.zeros((len(b), len(b)), ab.dtype)
    for i, j in np.ndindex(a.shape):
        if -upper <= i - j <= lower:
            a[i, j] = ab[upper + i - j, j]
    return solve(a, b)


def solve_tridiagonal(dl, d, du, b):
    return solve(np.diag(dl, -1) + np.diag(d) + np.diag(du, 1), b)
