"""Group-bys, lexsort, ranks and histograms, beside Polars, NumPy and SciPy on the same data."""

import functools
import math
import time

import numpy as np
import pytest
import scipy.stats

import nbtensor as nbt
from nbtensor import histogram, lexsort, ragged, rankdata

pl = pytest.importorskip("polars")

K, SECONDS = 3, 0.4
SHAPES = {"1M": (1_000_000, 1), "10M": (10_000_000, 1), "2Mx8": (2_000_000, 8)}  # rows and columns of float64
AGGREGATES = {
    "sum": (ragged.segment_sum, lambda column: column.sum()),
    "mean": (ragged.segment_mean, lambda column: column.mean()),
    "min": (ragged.segment_min, lambda column: column.min()),
    "max": (ragged.segment_max, lambda column: column.max()),
    "var": (ragged.segment_var, lambda column: column.var(ddof=0)),
    "top_k": (lambda x, **ids: ragged.segment_top_k(x, K, **ids).values, lambda column: column.top_k(K)),
}


def timed(benchmark, group, function):
    """Time `function`, and return its result. A first call shows how many rounds fit in `SECONDS`."""
    benchmark.group = group
    start = time.perf_counter()
    function()
    return benchmark.pedantic(function, rounds=min(7, math.ceil(SECONDS / (time.perf_counter() - start))))


@functools.lru_cache(maxsize=1)
def table(shape, groups, labels):
    """Return the labels, the values, and a frame of both. "ids" count from 0, and "keys" are any int64."""
    (rows, width), random = SHAPES[shape], np.random.default_rng(0)
    keys = random.permutation(np.append(np.arange(groups), random.integers(groups, size=rows - groups)))
    x = random.normal(size=(rows, width))
    if labels == "keys":
        keys = random.integers(-(2**63), 2**63, groups)[keys]
    return keys, x, pl.DataFrame({"key": keys} | {f"x{c}": x[:, c].copy() for c in range(width)})


def our_group_by(name, keys, x, groups, labels):
    if labels == "keys":
        distinct, keys = nbt.unique_inverse(keys)
        groups = len(distinct)
    return AGGREGATES[name][0](x, ids=keys, num_segments=groups)


def as_array(frame):
    """Convert Polars' result to our form: in the order of the keys, with any lists sorted and padded."""
    columns = frame.sort("key").drop("key").get_columns()
    if columns[0].dtype == pl.List:
        lists = [column.list.sort(descending=True) for column in columns]
        columns = [
            np.stack([x.list.get(j, null_on_oob=True).fill_null(-np.inf) for j in range(K)], 1) for x in lists
        ]
    return np.stack(columns, -1)


@pytest.mark.parametrize("library", ["nbtensor", "polars"])
@pytest.mark.parametrize("name", AGGREGATES)
@pytest.mark.parametrize("labels", ["ids", "keys"], scope="module")
@pytest.mark.parametrize("groups", [100, 10_000, 1_000_000], scope="module")
@pytest.mark.parametrize("shape", SHAPES, scope="module")
def test_group_by(benchmark, shape, groups, labels, name, library):
    keys, x, frame = table(shape, groups, labels)
    ours = functools.partial(our_group_by, name, keys, x, groups, labels)
    query = frame.lazy().group_by("key").agg(AGGREGATES[name][1](pl.exclude("key")))
    title = f"{name} of {shape} by {groups} {labels}"
    if library == "nbtensor":
        assert len(timed(benchmark, title, ours)) == groups
    else:
        engine = "in-memory" if name == "top_k" and groups < 1_000_000 else "streaming"  # the quicker one
        theirs = timed(benchmark, title, functools.partial(query.collect, engine=engine))
        np.testing.assert_allclose(ours(), as_array(theirs), 1e-9, 1e-9)


@functools.cache
def columns():
    random, rows = np.random.default_rng(0), 2_000_000
    floats, weights = random.normal(size=(2, rows))
    given = {
        "x": floats,
        "w": weights,
        "a": random.integers(100, size=rows),
        "b": random.integers(10_000, size=rows),
    }
    return given, pl.DataFrame(given)


def sorting_by(*names):
    """The first name is the primary key."""
    return {
        "nbtensor": lambda c, _: lexsort([c[name] for name in names[::-1]]),
        "numpy": lambda c, _: np.lexsort([c[name] for name in names[::-1]]),
        "polars": lambda _, frame: frame.select(pl.arg_sort_by(names, maintain_order=True)).to_series(),
    }


def ranking(name, method):
    return {
        "nbtensor": lambda c, _: rankdata(c[name], method),
        "scipy": lambda c, _: scipy.stats.rankdata(c[name], method),
        "polars": lambda _, frame: frame[name].rank(method),
    }


def binning(bins, weights=None, polars_options=None):
    """Polars takes part only if it is given options, since it has no weights."""
    functions = {
        "nbtensor": lambda c, _: histogram(c["x"], bins, weights=c.get(weights))[0],
        "numpy": lambda c, _: np.histogram(c["x"], bins, weights=c.get(weights))[0],
    }
    return functions | (
        {"polars": lambda _, frame: frame["x"].hist(**polars_options)["count"]} if polars_options else {}
    )


EDGES = np.sinh(np.linspace(-3, 3, 101))
JOBS = {
    "lexsort_integer_float": sorting_by("b", "x"),
    "lexsort_two_integers": sorting_by("a", "b"),
    "lexsort_three_keys": sorting_by("a", "b", "x"),
    "rank_floats": ranking("x", "average"),
    "rank_ties": ranking("b", "average"),
    "rank_dense": ranking("b", "dense"),
    "rank_ordinal": ranking("x", "ordinal"),
    "histogram_even": binning(100, polars_options={"bin_count": 100}),
    "histogram_edges": binning(EDGES, polars_options={"bins": list(EDGES)}),
    "histogram_weights": binning(100, "w"),
}


@pytest.mark.parametrize(("name", "library"), [(name, library) for name in JOBS for library in JOBS[name]])
def test_order(benchmark, name, library):
    result = timed(benchmark, name, functools.partial(JOBS[name][library], *columns()))
    np.testing.assert_allclose(JOBS[name]["nbtensor"](*columns()), np.asarray(result), 1e-9)
