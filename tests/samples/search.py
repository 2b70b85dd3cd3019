import functools

import numpy as np

import nbtensor as nbt
from nbtensor import digitize, histogram, lexsort, rankdata
from tests.samples.row import EVERY, INEXACT, Call, Row


def searches(make):
    known = make.gappy(37)
    values = np.append(make(3, 70), known[:30].reshape(3, 10), 1)
    sides = [Call(known[np.argsort(known.astype(float))], values, side) for side in ("left", "right")]
    return [
        *sides,
        Call(known, values, "left", np.argsort(known.astype(float))),
        Call(known[:0], values),
        Call(known[:1], make()),
    ]


def members(make):
    x = make.gappy(4, 30)
    return [Call(x, x[:, :3]), Call(x, x[0], invert=True), Call(x, x[:0])]


def curves(make):
    knots = np.linspace(-1.5, 1.5, 7).astype(make.dtype)
    return [
        Call(make(3, 30), knots, make(7)),
        Call(make(20), knots, make(7), make(), make()),
        Call(make(4), make(1), make(1)),
    ]


def interp(x, *arguments):
    return np.interp(x, *arguments).astype(x.dtype)


def repeats(make):
    return [Call(make(*shape).take(make.indices(shape[-1], 30), -1)) for shape in [(5,), (2, 4)]] + [
        Call(make())
    ]


def distinct(x):
    return np.unique(x, return_index=True, return_inverse=True, return_counts=True)


def some_of(*fields):
    return lambda x: tuple(distinct(x)[k] for k in fields)


def neighbours(make):
    return [
        Call(make(*shape), make(40, 5), 3, metric)
        for shape, metric in [((4, 5), "dot"), ((5,), "cosine"), ((2, 3, 5), "l2")]
    ]


def nearest(queries, corpus, k, metric):
    a, b = queries[..., None, :].astype(float), corpus.astype(float)
    if metric == "cosine":
        a, b = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
    scores = np.linalg.norm(a - b, axis=-1) if metric == "l2" else (a * b).sum(-1)
    indices = np.argsort(scores if metric == "l2" else -scores, stable=True)[..., :k]
    return np.take_along_axis(scores, indices, -1).astype(queries.dtype), indices


def ranks_by_counting(x, method="average", axis=0, nan_policy="omit"):
    """Along the first axis. SciPy's own would make `vmap` warn, so test_groups.py compares with that."""
    below, tied = (x < x[:, None]).sum(1), (x == x[:, None]).sum(1)
    return np.where(x == x, below + {"min": 1, "average": (tied + 1) / 2}[method], np.nan)


def weighted(function):
    """The density alone, which depends on the values through the edges."""

    @functools.wraps(function)
    def run(x, weights):
        return function(x, 4, density=True, weights=weights)[0]

    return run


KINDS = (*INEXACT, "int8", "bool")
ROWS = [
    Row(
        nbt.searchsorted,
        np.searchsorted,
        searches,
        EVERY,
        0,
        [(ValueError, Call([[1]], 1)), (ValueError, Call([1], 1, "middle"))],
    ),
    Row(
        nbt.nearest,
        nearest,
        neighbours,
        bad=[(ValueError, Call([1.0], [[1.0]], 2)), (ValueError, Call([1.0], [[1.0, 2.0]], 1))],
    ),
    Row(nbt.isin, np.isin, members, KINDS, 0),
    Row(
        nbt.interp,
        interp,
        curves,
        bad=[(ValueError, Call(1, [2, 1], [1, 2])), (ValueError, Call(1, [1, 2], [1]))],
    ),
    Row(
        nbt.one_hot,
        lambda x, count=6: np.eye(count)[x],
        lambda make: [Call(np.array([[5, 0], [2, 2]], make.dtype)), Call(make(70) % 3, 4)],
        ("int64", "uint8"),
        0,
        [(ValueError, Call([3], 3)), (ValueError, Call([-1])), (TypeError, Call([1.0]))],
    ),
    Row(
        lexsort,
        np.lexsort,
        lambda make: [Call(make(3, 50).round()), Call(make(2, 5, 3).round(), 0)],
        ("float64",),
        0,
        [(TypeError, Call([])), (ValueError, Call([[1], [1, 2]]))],
    ),
    Row(
        rankdata,
        ranks_by_counting,
        lambda make: [
            Call(make(50).round(1)),
            Call(make.gappy(9, 3).round(), "min", axis=0, nan_policy="omit"),
        ],
        ("float64",),
        0,
        [(ValueError, Call([1], "first")), (ValueError, Call(np.array([np.nan]), nan_policy="raise"))],
    ),
    Row(
        histogram,
        np.histogram,
        lambda make: [Call(make(3, 30), 7), Call(make.gappy(40), np.sort(make(5)))],
        ("float64",),
        0,
        [
            (ValueError, Call(np.array([1, np.inf]))),
            (ValueError, Call([1], 0)),
            (ValueError, Call([1], range=(2, 1))),
            (ValueError, Call([1], np.array([2.0, 1.0]))),
            (ValueError, Call([1], weights=[1, 2])),
        ],
    ),
    Row(
        weighted(histogram),
        weighted(np.histogram),
        lambda make: [Call(make(30), make(30))],
        ("float64",),
        domain=(1, 2),
    ),
    Row(
        digitize,
        np.digitize,
        lambda make: [Call(make.gappy(30).round(), np.arange(1.0, -2, -1), True)],
        ("float64",),
        0,
        [(ValueError, Call([1], np.array([1.0, 3.0, 2.0])))],
    ),
    Row(nbt.unique_all, distinct, repeats, KINDS, 0),
    Row(nbt.unique_counts, some_of(0, 3), repeats, KINDS, 0),
    Row(nbt.unique_inverse, some_of(0, 2), repeats, KINDS, 0),
    Row(nbt.unique_values, some_of(0), repeats, KINDS, 0),
    Row(nbt.unique_values, some_of(0), lambda make: [Call(make(3, 4))]),
]
