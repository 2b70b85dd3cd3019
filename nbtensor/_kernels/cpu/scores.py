"""Scoring float32 vectors against one row at a time, which may first be decoded into the cache."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import decoder, descriptor_of, workspace
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, call, fma, select
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, splat

METRICS = ("dot", "cosine", "l2")
DOT, COSINE, L2 = range(3)
FEW = 10  # up to this many vectors, reading each row once is faster than a matrix product
SAFE_RANGE = 2.0**80  # a float32 sum of squares within this factor of 1 has not overflowed or underflowed
WIDTH = 16  # float64 lanes in a vector


def products(x: Array, rows: CodedRows) -> Array | None:
    """Return `x @ rows.T` for a contiguous matrix and any group size, or None if `x` has many rows."""
    if len(x) > FEW:
        return None
    count, decode = len(rows.codes), decoder(rows.scheme, rows.offset is not None)
    (vectors, length), out = x.shape, buffer_pool.empty((len(x), count), float32)
    tasks = tuning.task_count(count * length, count)
    scratch = Scratch(float32, length), workspace()
    _products.run(tasks, descriptor_of(rows), x, out, *scratch, decode, count, length, vectors, tasks)
    return out


@Kernel
def _products(
    task: int, rows: ConstPointer, x: Pointer, out: Pointer, row: Pointer, workspace_at: Pointer,
    decode: int, count: int, length: int, vectors: int, tasks: int,
) -> None:  # fmt: skip
    for r in range(count * task // tasks, count * (task + 1) // tasks):
        call(decode, address_of(rows), r, 0, length, address_of(row), address_of(workspace_at))
        for m in range(vectors):
            vector, total = advance(x, m * length), np.float32(0)
            for i in range(length):
                total = add_in_any_order(total, vector[i] * row[i])
            out[m * count + r] = total


@jitable
def load_float64(p: Pointer, first: int, length: int) -> Scalar:
    """Load `WIDTH` elements as float64, with zeros from index `length` on."""
    count = min(WIDTH, length - first)
    return np.float64(select(first_lanes(count, WIDTH), load_lanes(p, first, count, WIDTH), 0))


@jitable
def precise_score(query: Pointer, row: Pointer, length: int, metric: int) -> Scalar:
    """Return a score summed in float64. "cosine" needs a unit query, and "l2" gives minus the distance."""
    dots, squares = splat(0.0, WIDTH), splat(0.0, WIDTH)
    for i in range(0, length, WIDTH):
        a, b = load_float64(query, i, length), load_float64(row, i, length)
        difference = select(metric == L2, a - b, b)
        dots, squares = fma(a, b, dots), fma(difference, difference, squares)
    dot, norm = fold_lanes(dots, "add"), math.sqrt(fold_lanes(squares, "add"))
    return np.float32(-norm if metric == L2 else dot / norm if metric == COSINE and norm != 0 else dot)
