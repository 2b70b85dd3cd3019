"""Linear algebra by textbook formulas, in extended precision, for small matrices.

On the CPU, `nbt.linalg` calls the LAPACK that NumPy does, so NumPy would be no independent reference.
"""

import functools
import itertools

import numpy as np

JACOBI_SWEEPS = 10


def extended(real_result=False):
    """Compute in extended precision, and round to the arguments' dtype, or to its real part."""

    def decorate(function):
        @functools.wraps(function)
        def run(*arrays, **options):
            dtype = np.result_type(*arrays)
            found = function(*(a.astype(np.clongdouble) for a in arrays), **options)
            if real_result or dtype.kind != "c":
                return found.real.astype(np.finfo(dtype).dtype)
            return found.astype(dtype)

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
    found = det(a.astype(np.clongdouble if a.dtype.kind == "c" else np.longdouble))
    return (found / abs(found)).astype(a.dtype), np.log(abs(found)).astype(a.real.dtype)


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
