"""Sparse matrices, against their dense equivalents. Each op is a function of the matrix's stored values."""

import numpy as np

from nbtensor import sparse
from tests.samples.row import Call, Row

# CSR patterns, as indices, indptr and shape. Both are unsorted and have a duplicate, and the first has
# an empty row and an empty column.
WIDE = np.int32([4, 0, 2, 0, 1, 4, 2]), np.int32([0, 4, 4, 5, 7]), (4, 5)
SQUARE = np.int32([2, 0, 1, 1, 0, 2]), np.int32([0, 2, 4, 6]), (3, 3)


def csr(data, pattern):
    indices, indptr, shape = pattern
    return sparse.csr_array((data, indices.copy(), indptr.copy()), shape)


def dense(data, pattern):
    indices, indptr, shape = pattern
    matrix = np.zeros(shape, data.dtype)
    np.add.at(matrix, (np.repeat(np.arange(shape[0]), np.diff(indptr)), indices), data)
    return matrix


def named(name, function):
    function.__name__ = name
    return function


def dominant(make):
    """Return values that make the matrix of `SQUARE` diagonally dominant."""
    return make(6) + np.array([0, 8, 4, 4, 0, 8])


ROWS = [
    Row(
        named("sparse.matmul", lambda data, x: csr(data, WIDE) @ x),
        lambda data, x: dense(data, WIDE) @ x,
        lambda make: [Call(make(7), make(5))],
        ("float64", "complex128"),
        bad=[(ValueError, Call(np.ones(7), np.ones(4)))],
        halves=False,
    ),
    Row(
        named("sparse.matmul", lambda x, data: x @ csr(data, WIDE)),
        lambda x, data: x @ dense(data, WIDE),
        lambda make: [Call(make(3, 4), make(7))],
        ("float64",),
        bad=[(ValueError, Call(np.ones((3, 5)), np.ones(7)))],
        halves=False,
    ),
    Row(
        named("sparse.toarray", lambda data: csr(data, WIDE).T.toarray()),
        lambda data: dense(data, WIDE).T,
        lambda make: [Call(make(7))],
        ("float64",),
        halves=False,
    ),
    Row(
        named("sparse.solve", lambda data, b: sparse.solve(csr(data, SQUARE), b)),
        lambda data, b: np.linalg.solve(dense(data, SQUARE), b),
        lambda make: [Call(dominant(make), make(3)), Call(dominant(make), make(3, 3))],
        ("float64", "complex128"),
        bad=[
            (np.linalg.LinAlgError, Call(np.ones(6), np.ones(3))),
            (ValueError, Call(np.ones(6), np.ones(4))),
        ],
        halves=False,
    ),
]
