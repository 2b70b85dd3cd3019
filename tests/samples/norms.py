"""Vector and matrix norms.

For the orders that need singular values, the op and NumPy both call LAPACK. The row of `svdvals` in
`linalg.py` checks those values independently.
"""

import numpy as np

import nbtensor as nbt
from tests.samples.reductions import BAD_AXES, axes_calls, reduction_calls
from tests.samples.row import FLOATS, Call, Row, in_float64

ORDERS = (0, 1, 3, 0.5, -1, np.inf, -np.inf)
MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


def vector_norm(x, axis=None, keepdims=False, ord=2):
    magnitudes = abs(x)
    if np.isinf(ord):
        return (magnitudes.max if ord > 0 else magnitudes.min)(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axis, keepdims=keepdims)
    return (magnitudes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def normalize(x, axis=-1, ord=2):
    return x / vector_norm(x, axis, True, ord)


def vector_norm_calls(make):
    return [
        *reduction_calls(make),
        *(Call(make(5, 9), axis=axis, ord=ord) for ord in ORDERS for axis in (0, 1)),
    ]


def normalize_calls(make):
    return [*axes_calls(make), *(Call(make(5, 9), ord=ord) for ord in (1, 3, np.inf))]


def matrix_norm_calls(make):
    return [Call(make(3, 4), keepdims=True, ord=1), *(Call(make(2, 3, 4), ord=ord) for ord in MATRIX_ORDERS)]


def norm_calls(make):
    over_two = [Call(make(2, 3, 4), ord, (2, 0), True) for ord in (None, 1, "nuc")]
    return [
        Call(make(2, 3, 4)),
        Call(make(5), 1),
        Call(make(3, 4), 2),
        Call(make(3, 4), np.inf, 1),
        *over_two,
    ]


ROWS = [
    Row(
        nbt.linalg.vector_norm,
        in_float64(vector_norm),
        vector_norm_calls,
        (*FLOATS, "int8"),
        bad=[*BAD_AXES, (ValueError, Call(np.ones(2), ord="fro"))],
    ),
    Row(
        nbt.normalize,
        in_float64(normalize),
        normalize_calls,
        bad=[*BAD_AXES, (ValueError, Call(np.ones(2), ord=0))],
    ),
    Row(
        nbt.linalg.matrix_norm,
        in_float64(np.linalg.matrix_norm),
        matrix_norm_calls,
        bad=[(ValueError, Call(np.ones(2))), (ValueError, Call(np.ones((2, 2)), ord=3))],
    ),
    Row(
        nbt.linalg.norm,
        in_float64(np.linalg.norm),
        norm_calls,
        bad=[(ValueError, Call(np.ones((2, 2, 2)), 1))],
    ),
]
