"""Factorizations against their definitions, with no other library's as the reference."""

import numpy as np
import pytest

import nbtensor as nbt

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"]),
    pytest.mark.parametrize("shape", [(1, 1), (5, 5), (2, 6, 3), (2, 3, 6)], ids=str),
]


@pytest.fixture
def a(shape, dtype):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype.startswith("complex") else real).astype(dtype)


def factors(function, a, *options):
    return [part.numpy() for part in function(a, *options)]


def assert_near(found, expected):
    tolerance = 50 * np.finfo(found.dtype).eps * max(1, abs(expected).max())
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), rtol=0, atol=tolerance)


def assert_orthonormal_columns(q):
    assert_near(q.mT.conj() @ q, np.eye(q.shape[-1]))


@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_qr_is_an_orthonormal_times_a_triangular_matrix(a, mode):
    q, r = factors(nbt.linalg.qr, a, mode)
    assert_near(q @ r, a)
    assert_orthonormal_columns(q)
    assert not np.tril(r, -1).any()


@pytest.mark.parametrize("full", [False, True])
def test_svd_has_orthonormal_factors_and_descending_values(a, full):
    (u, s, vh), rank = factors(nbt.linalg.svd, a, full), min(a.shape[-2:])
    assert_near(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], a)
    assert_orthonormal_columns(u)
    assert_orthonormal_columns(vh.mT)
    assert (np.diff(s, append=0) <= 0).all()


def test_eigh_has_orthonormal_eigenvectors_and_ascending_values(a):
    hermitian = a @ a.mT.conj()
    values, vectors = factors(nbt.linalg.eigh, hermitian)
    assert_near(vectors * values[..., None, :] @ vectors.mT.conj(), hermitian)
    assert_orthonormal_columns(vectors)
    assert (np.diff(values) >= 0).all()


def test_eig_has_unit_eigenvectors_whose_values_sum_to_the_trace(a):
    square = a[..., :3, :3]
    values, vectors = factors(nbt.linalg.eig, square)
    assert_near(square @ vectors, vectors * values[..., None, :])
    assert_near((abs(vectors) ** 2).sum(-2), np.ones(()))
    assert_near(nbt.linalg.eigvals(square).numpy().sum(-1), np.trace(square, axis1=-2, axis2=-1))
