import numpy as np

import nbtensor as nbt
from tests.samples.reductions import BAD_AXES, any_axes, kept
from tests.samples.row import FLOATS, Call, Row, in_float64

ORDERS = (0, 1, 3, 0.5, -1, np.inf, -np.inf)
MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)


def vector_norm(x, axis=None, keepdims=False, ord=2):
    sizes = abs(x)
    if np.isinf(ord):
        return (sizes.max if ord > 0 else sizes.min)(axis, keepdims=keepdims)
    return (
        (sizes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
        if ord
        else (x != 0).sum(axis, keepdims=keepdims)
    )


def normalize(x, axis=-1, ord=2):
    return x / vector_norm(x, axis, True, ord)


def vectors(make):
    return [*kept(make), *(Call(make(5, 9), axis=axis, ord=ord) for ord in ORDERS for axis in (0, 1))]


def directions(make):
    return [*any_axes(make), *(Call(make(5, 9), ord=ord) for ord in (1, 3, np.inf))]


def matrices(make):
    return [Call(make(3, 4), keepdims=True, ord=1), *(Call(make(2, 3, 4), ord=ord) for ord in MATRIX_ORDERS)]


def either(make):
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
        vectors,
        (*FLOATS, "int8"),
        bad=[*BAD_AXES, (ValueError, Call(np.ones(2), ord="fro"))],
    ),
    Row(
        nbt.normalize,
        in_float64(normalize),
        directions,
        bad=[*BAD_AXES, (ValueError, Call(np.ones(2), ord=0))],
    ),
    Row(
        nbt.linalg.matrix_norm,
        in_float64(np.linalg.matrix_norm),
        matrices,
        bad=[(ValueError, Call(np.ones(2))), (ValueError, Call(np.ones((2, 2)), ord=3))],
    ),
    Row(
        nbt.linalg.norm,
        in_float64(np.linalg.norm),
        either,
        bad=[(ValueError, Call(np.ones((2, 2, 2)), 1))],
    ),
]
