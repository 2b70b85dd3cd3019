"""Single ops on arrays: arithmetic, reductions, indexing, sorting and statistics."""

import ml_dtypes
import numpy as np
import scipy.special

from benchmarks.workloads.registry import for_each_library, workload


@workload
def add(normal, random):
    return [normal(4000, 4000), normal(4000, 4000)], for_each_library(lambda xp, x, y: x + y)


@workload
def add_million(normal, random):
    return [normal(1000, 1000), normal(1000, 1000)], for_each_library(lambda xp, x, y: x + y)


@workload
def add_eight(normal, random):
    return [normal(8), normal(8)], for_each_library(lambda xp, x, y: x + y)


@workload
def add_transposed(normal, random):
    return [normal(4000, 4000), normal(4000, 4000)], for_each_library(lambda xp, x, y: x + y.T)


@workload
def shift_points(normal, random):
    return [normal(4_000_000, 3), normal(3)], for_each_library(lambda xp, x, y: x + y)


@workload
def exp(normal, random):
    return [normal(1000, 1000)], for_each_library(lambda xp, x: xp.exp(x))


@workload
def sum_all(normal, random):
    return [normal(4000, 4000) + 1], for_each_library(lambda xp, x: x.sum())


@workload
def sum_columns(normal, random):
    return [normal(4000, 4000)], for_each_library(lambda xp, x: x.sum(axis=0))


@workload
def argmax_rows(normal, random):
    return [normal(4000, 4000)], for_each_library(lambda xp, x: x.argmax(axis=1))


@workload
def row_norms(normal, random):
    return [normal(4000, 4000)], for_each_library(lambda xp, x: xp.linalg.vector_norm(x, axis=1))


@workload
def softmax(normal, random):
    def on_jax(_, x):
        import jax

        return jax.nn.softmax(x)

    functions = for_each_library(
        lambda xp, x: xp.softmax(x, -1), numpy=lambda _, x: scipy.special.softmax(x, -1), jax=on_jax
    )
    return [normal(4000, 4000)], functions


@workload
def gather_rows(normal, random):
    functions = for_each_library(
        lambda xp, x, i: xp.take(x, i, axis=0), torch=lambda _, x, i: x.index_select(0, i)
    )
    return [normal(100_000, 64), random.integers(100_000, size=500_000)], functions


@workload
def index_add(normal, random):
    def on_numpy(_, x, i, rows):
        np.add.at(total := x.copy(), i, rows)
        return total

    functions = for_each_library(
        lambda xp, x, i, rows: xp.index_add(x, i, rows),
        numpy=on_numpy,
        torch=lambda _, x, i, rows: x.index_add(0, i, rows),
        jax=lambda _, x, i, rows: x.at[i].add(rows),
    )
    return [normal(100_000, 64), random.integers(100_000, size=500_000), normal(500_000, 64)], functions


@workload
def mask_select(normal, random):
    return [normal(4_000_000), normal(4_000_000) > 0], for_each_library(lambda xp, x, mask: x[mask], jax=None)


@workload
def mask_assign(normal, random):
    def clear(xp, x, mask):
        x[mask] = 0
        return x

    return [normal(4_000_000), normal(4_000_000) > 0], for_each_library(clear, jax=None)


@workload
def sort(normal, random):
    return [normal(4_000_000)], for_each_library(
        lambda xp, x: xp.sort(x), torch=lambda _, x: x.sort().values, jax=None
    )


@workload
def stable_argsort(normal, random):
    return [normal(4_000_000)], for_each_library(lambda xp, x: xp.argsort(x, stable=True), jax=None)


@workload
def top_10(normal, random):
    def on_jax(_, x):
        import jax

        return jax.lax.top_k(x, 10)[0]

    functions = for_each_library(
        lambda xp, x: xp.top_k(x, 10).values,
        numpy=lambda _, x: np.sort(np.partition(x, -10)[:, -10:])[:, ::-1],
        torch=lambda _, x: x.topk(10).values,
        jax=on_jax,
    )
    return [normal(200, 100_000)], functions


# Each of the remaining workloads has about a million elements.


@workload
def add_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16) for _ in range(2)], for_each_library(lambda xp, x, y: x + y)


@workload
def exp_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16)], for_each_library(lambda xp, x: xp.exp(x))


@workload
def sum_float16(normal, random):
    return [normal(1000, 1000).astype(np.float16)], for_each_library(lambda xp, x: x.sum(axis=1))


@workload
def multiply_bfloat16(normal, random):
    inputs = [normal(1000, 1000).astype(ml_dtypes.bfloat16) for _ in range(2)]
    return inputs, for_each_library(lambda xp, x, y: x * y, torch=None)


@workload
def cumulative_sum(normal, random):
    return [normal(1_000_000)], for_each_library(lambda xp, x: xp.cumsum(x, axis=0))


@workload
def cumulative_columns(normal, random):
    return [normal(1000, 1000)], for_each_library(lambda xp, x: xp.cumsum(x, axis=0))


@workload
def median(normal, random):
    return [normal(1_000_001)], for_each_library(lambda xp, x: xp.median(x), jax=None)


@workload
def quantile_rows(normal, random):
    return [normal(1000, 1000)], for_each_library(lambda xp, x: xp.quantile(x, 0.9, axis=1), jax=None)


def with_nans(normal):
    return np.where(normal(1000, 1000) > 1.3, np.nan, normal(1000, 1000) + 1)


@workload
def nanmean_columns(normal, random):
    return [with_nans(normal)], for_each_library(lambda xp, x: xp.nanmean(x, axis=0))


@workload
def nanstd(normal, random):
    return [with_nans(normal)], for_each_library(lambda xp, x: xp.nanstd(x), torch=None)


@workload
def nanmax_rows(normal, random):
    return [with_nans(normal)], for_each_library(lambda xp, x: xp.nanmax(x, axis=1), torch=None)


@workload
def nanquantile_columns(normal, random):
    return [with_nans(normal)], for_each_library(lambda xp, x: xp.nanquantile(x, 0.9, axis=0), jax=None)
