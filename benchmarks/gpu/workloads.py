"""What is timed on a GPU. Inputs are far larger than its cache, but for the rows that time a launch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROWS, COLUMNS = 32768, 4096


class Workload(NamedTuple):
    """`inputs(normal, random)` makes NumPy arrays. A function takes a library, and those on the GPU."""

    inputs: Callable
    nbtensor: Callable
    torch: Callable | None
    cupy: Callable | None
    dtype: str = "float32"


def alike(inputs, function, dtype="float32"):
    return Workload(inputs, function, function, function if dtype == "float32" else None, dtype)


def one(normal, random):
    return [normal(ROWS, COLUMNS)]


def two(normal, random):
    return [normal(ROWS, COLUMNS), normal(ROWS, COLUMNS)]


def line(normal, random):
    return [normal(ROWS * COLUMNS // 4)]


def rows_and_picks(normal, random):
    return [normal(ROWS * 8, 256), random.integers(0, ROWS * 8, ROWS * 8)]


def _cupy_softmax(xp, x):
    powers = xp.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def softmax(inputs, dtype="float32"):
    return alike(inputs, lambda xp, x: xp.softmax(x, -1), dtype)._replace(
        cupy=_cupy_softmax if dtype == "float32" else None
    )


def sort(inputs):
    return Workload(
        inputs,
        lambda xp, x: xp.sort(x),
        lambda xp, x: xp.sort(x, stable=True).values,
        lambda xp, x: xp.sort(x),
    )


def argsort(inputs):
    return Workload(
        inputs,
        lambda xp, x: xp.argsort(x),
        lambda xp, x: xp.argsort(x, stable=True),
        lambda xp, x: xp.argsort(x),
    )


def top_k(inputs, k):
    return Workload(inputs, lambda xp, x: xp.top_k(x, k).values, lambda xp, x: xp.topk(x, k).values, None)


def _cupy_index_add(xp, x, index):
    out = x.copy()
    xp.add.at(out, index, x)
    return out


WORKLOADS = {
    "add_eight": alike(lambda normal, random: [normal(8), normal(8)], lambda xp, x, y: x + y),
    "add": alike(two, lambda xp, x, y: x + y),
    "add_bfloat16": alike(two, lambda xp, x, y: x + y, "bfloat16"),
    "add_row": alike(lambda normal, random: [normal(ROWS, COLUMNS), normal(COLUMNS)], lambda xp, x, y: x + y),
    "add_transposed": alike(
        lambda normal, random: [normal(ROWS, COLUMNS), normal(COLUMNS, ROWS)], lambda xp, x, y: x + y.T
    ),
    "exp": alike(one, lambda xp, x: xp.exp(x)),
    "sum_all": alike(lambda normal, random: [normal(ROWS, COLUMNS) + 1], lambda xp, x: x.sum()),
    "sum_rows": alike(one, lambda xp, x: x.sum(1)),
    "sum_columns": alike(one, lambda xp, x: x.sum(0)),
    "argmax_rows": alike(one, lambda xp, x: x.argmax(1)),
    "norm_rows": alike(one, lambda xp, x: xp.linalg.norm(x, None, 1)),
    "cumsum": alike(lambda normal, random: [normal(ROWS * COLUMNS) + 1], lambda xp, x: x.cumsum(0)),
    "softmax": softmax(one),
    "softmax_bfloat16": softmax(one, "bfloat16"),
    "softmax_long_rows": softmax(lambda normal, random: [normal(ROWS // 16, 50_257)]),
    "quantize": Workload(
        one,
        lambda xp, x: xp.quant.quantize(x, "int8").codes,
        lambda xp, x: (x / (x.abs().amax(1, keepdim=True) / 127)).round().to(xp.int8),
        lambda xp, x: xp.rint(x / (abs(x).max(1, keepdims=True) / 127)).astype(xp.int8),
    ),
    "gather_rows": alike(rows_and_picks, lambda xp, x, index: x[index]),
    "index_add": Workload(
        rows_and_picks,
        lambda xp, x, index: xp.index_add(x, index, x),
        lambda xp, x, index: x.index_add(0, index, x),
        _cupy_index_add,
    ),
    "mask": alike(
        lambda normal, random: [normal(ROWS, COLUMNS), normal(ROWS, COLUMNS) > 0], lambda xp, x, mask: x[mask]
    ),
    "sort": sort(line),
    "argsort": argsort(line),
    "argsort_rows": argsort(lambda normal, random: [normal(ROWS, 1000)]),
    "top_5": top_k(lambda normal, random: [normal(ROWS // 64, 300_000)], 5),
    "top_1000": top_k(line, 1000),
    "matmul_bfloat16": alike(
        lambda normal, random: [normal(ROWS // 4, COLUMNS), normal(COLUMNS, COLUMNS)],
        lambda xp, x, y: x @ y,
        "bfloat16",
    ),
}


def inputs_of(name):
    random = np.random.default_rng(0)
    return WORKLOADS[name].inputs(lambda *shape: random.standard_normal(shape, np.float32), random)
