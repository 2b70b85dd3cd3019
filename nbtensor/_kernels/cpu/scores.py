"""Scores of a few float32 vectors against every row of a matrix, which is read from memory once."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, float32, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.coded import decoder, described, workspace
from nbtensor._kernels.cpu.move import fetch
from nbtensor._kernels.schemes.scheme import CodedRows
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, call, like, pointer
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address

METRICS = ("dot", "cosine", "l2")
DOT, COSINE, L2 = range(3)
FEW = 10  # vectors up to which this is quicker than a matrix product
SAFE = 2.0**80  # a sum of squares within this factor of 1 has lost nothing to the range of float32
AHEAD = 4096  # bytes between asking memory for a row and reading it


def scores_of(x: Array, rows: CodedRows | Array, metric: str = "dot") -> Array | None:
    """For contiguous matrices, or None if `x` has too many rows. They need norm 1 for cosines.

    The score for "l2" is minus the distance.
    """
    if len(x) > FEW:
        return None
    if isinstance(rows, CodedRows):
        count, source, decode = (
            len(rows.codes),
            described(rows),
            decoder(rows.scheme, rows.offset is not None),
        )
    else:
        count, source, decode = len(rows), np.array([address(rows)], int64), 0
    (vectors, length), out = x.shape, buffer_pool.empty((len(x), count), float32)
    tasks, scratch = tuning.task_count(count * length, count), (Scratch(float32, length), workspace())
    _scores.run(tasks, source, x, out, *scratch, decode, count, length, vectors, METRICS.index(metric), tasks)
    return out


@jitable
def dot(a: Pointer, b: Pointer, length: int, total: Scalar) -> Scalar:
    """Added to `total`, and computed in its type."""
    for i in range(length):
        total = add_in_any_order(total, like(total, a[i]) * b[i])
    return total


@jitable
def squared_distance(a: Pointer, b: Pointer, length: int, total: Scalar) -> Scalar:
    for i in range(length):
        gap = like(total, a[i]) - b[i]
        total = add_in_any_order(total, gap * gap)
    return total


@Kernel
def _scores(
    task: int, source: ConstPointer, x: Pointer, out: Pointer, decoded: Pointer, spare: Pointer,
    decode: int, count: int, length: int, vectors: int, metric: int, tasks: int,
) -> None:  # fmt: skip
    for r in range(count * task // tasks, count * (task + 1) // tasks):
        row = decoded if decode else advance(pointer(source[0], np.float32), r * length)
        if decode:
            call(decode, address_of(source), r, 0, length, address_of(row), address_of(spare))
        else:
            fetch(address_of(row) + AHEAD, min(4 * length, AHEAD))
        square = dot(row, row, length, np.float32(0)) if metric == COSINE else np.float32(1)
        for m in range(vectors):
            vector = advance(x, m * length)
            if metric == L2:
                total = np.float64(squared_distance(vector, row, length, np.float32(0)))
                if not 1 / SAFE < total < SAFE:
                    total = squared_distance(vector, row, length, 0.0)
                out[m * count + r] = -math.sqrt(total)
            elif 1 / SAFE < square < SAFE:
                out[m * count + r] = dot(vector, row, length, np.float32(0)) / math.sqrt(square)
            else:
                norm = math.sqrt(dot(row, row, length, 0.0))
                out[m * count + r] = dot(vector, row, length, 0.0) / (norm if norm else 1.0)
