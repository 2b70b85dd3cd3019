"""Searches, ranks, histograms and unique values."""

import functools

import numpy as np

import nbtensor as nbt
from nbtensor import digitize, histogram, lexsort, rankdata
from tests.samples.row import EVERY, INEXACT, Call, Row


def searchsorted_calls(make):
    known = make.with_nans(37)
    values = np.append(make(3, 70), known[:30].reshape(3, 10), 1)
    sides = [Call(known[np.argsort(known.astype(float))], values, side) for side in ("left", "right")]
    return [
        *sides,
        Call(known, values, "left", np.argsort(known.astype(float))),
        Call(known[:0], values),
        Call(known[:1], make()),
    ]


def isin_calls(make):
    x = make.with_nans(4, 30)
    return [Call(x, x[:, :3]), Call(x, x[0], invert=True), Call(x, x[:0])]


def interp_calls(make):
    knots = np.linspace(-1.5, 1.5, 7).astype(make.dtype)
    return [
        Call(make(3, 30), knots, make(7)),
        Call(make(20), knots, make(7), make(), make()),
        Call(make(4), make(1), make(1)),
    ]


def interp(x, *arguments):
    return np.interp(x, *arguments).astype(x.dtype)


def unique_calls(make):
    repeated = [make(*shape).take(make.indices(shape[-1], 30), -1) for shape in [(5,), (2, 4)]]
    return [Call(x) for x in (*repeated, make())]


def unique_all(x):
    return np.unique(x, return_index=True, return_inverse=True, return_counts=True)


def unique_fields(*fields):
    return lambda x: tuple(unique_all(x)[k] for k in fields)


def nearest_calls(make):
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
    """Rank along the first axis. `tests/test_groups.py` compares with SciPy, which would make `vmap` warn."""
    below, tied = (x < x[:, None]).sum(1), (x == x[:, None]).sum(1)
    return np.where(x == x, below + {"min": 1, "average": (tied + 1) / 2}[method], np.nan)


def weighted_density(function):
    """Wrap a histogram to return only its density, which depends on the values through the edges."""

    @functools.wraps(function)
    def run(x, weights):
        return function(x, 4, density=True, weights=weights)[0]

    return run


DTYPES = (*INEXACT, "int8", "bool")
ROWS = [
    Row(
        nbt.searchsorted,
        np.searchsorted,
        searchsorted_calls,
        EVERY,
        order=0,
        bad=[(ValueError, Call([[1]], 1)), (ValueError, Call([1], 1, "middle"))],
    ),
    Row(
        nbt.nearest,
        nearest,
        nearest_calls,
        bad=[(ValueError, Call([1.0], [[1.0]], 2)), (ValueError, Call([1.0], [[1.0, 2.0]], 1))],
    ),
    Row(nbt.isin, np.isin, isin_calls, DTYPES, order=0),
    Row(
        nbt.interp,
        interp,
        interp_calls,
        bad=[(ValueError, Call(1, [2, 1], [1, 2])), (ValueError, Call(1, [1, 2], [1]))],
    ),
    Row(
        nbt.one_hot,
        lambda x, count=6: np.eye(count)[x],
        lambda make: [Call(np.array([[5, 0], [2, 2]], make.dtype)), Call(make(70) % 3, 4)],
        ("int64", "uint8"),
        order=0,
        bad=[(ValueError, Call([3], 3)), (ValueError, Call([-1])), (TypeError, Call([1.0]))],
    ),
    Row(
        lexsort,
        np.lexsort,
        lambda make: [Call(make(3, 50).round()), Call(make(2, 5, 3).round(), 0)],
        ("float64",),
        order=0,
        bad=[(TypeError, Call([])), (ValueError, Call([[1], [1, 2]]))],
    ),
    Row(
        rankdata,
        ranks_by_counting,
        lambda make: [
            Call(make(50).round(1)),
            Call(make.with_nans(9, 3).round(), "min", axis=0, nan_policy="omit"),
        ],
        ("float64",),
        order=0,
        bad=[(ValueError, Call([1], "first")), (ValueError, Call(np.array([np.nan]), nan_policy="raise"))],
    ),
    Row(
        histogram,
        np.histogram,
        lambda make: [Call(make(3, 30), 7), Call(make.with_nans(40), np.sort(make(5)))],
        ("float64",),
        order=0,
        bad=[
            (ValueError, Call(np.array([1, np.inf]))),
            (ValueError, Call([1], 0)),
            (ValueError, Call([1], range=(2, 1))),
            (ValueError, Call([1], np.array([2.0, 1.0]))),
            (ValueError, Call([1], weights=[1, 2])),
        ],
    ),
    Row(
        weighted_density(histogram),
        weighted_density(np.histogram),
        lambda make: [Call(make(30), make(30))],
        ("float64",),
        domain=(1, 2),
    ),
    Row(
        digitize,
        np.digitize,
        lambda make: [Call(make.with_nans(30).round(), np.arange(1.0, -2, -1), True)],
        ("float64",),
        order=0,
        bad=[(ValueError, Call([1], np.array([1.0, 3.0, 2.0])))],
    ),
    Row(nbt.unique_all, unique_all, unique_calls, DTYPES, order=0),
    Row(nbt.unique_counts, unique_fields(0, 3), unique_calls, DTYPES, order=0),
    Row(nbt.unique_inverse, unique_fields(0, 2), unique_calls, DTYPES, order=0),
    Row(nbt.unique_values, unique_fields(0), unique_calls, DTYPES, order=0),
    Row(nbt.unique_values, unique_fields(0), lambda make: [Call(make(3, 4))]),
]
