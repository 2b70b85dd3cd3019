"""Helpers for fused kernels that make several passes over a row while it is in cache."""

from __future__ import annotations

import math

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.keys import exact_key, from_key
from nbtensor._runtime.intrinsics import select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.lanes import first_lanes, fold_lanes, load_lanes, splat, store_lanes

CHUNK = 256  # elements computed between two prefetches, so that loads and arithmetic overlap


def row_length(x: Array, axes: Shape) -> int:
    """Return the length of the rows that `axes` span, or 0 unless contiguous and within `fused_rows`."""
    length = math.prod([x.shape[axis] for axis in axes])
    trailing = x.flags.c_contiguous and length == math.prod(x.shape[min(axes, default=x.ndim) :])
    shortest, longest = tuning.fused_rows
    return length if trailing and shortest <= length <= longest else 0


def width_of(dtype: DType) -> int:
    """Return the lanes of two registers, which hide latency and waste little of a row."""
    return 2 * tuning.register_bytes() // dtype.itemsize


@jitable
def load_until(p: Pointer, start: int, stop: int, filler: Scalar, width: int) -> Scalar:
    """Load a vector from `p[start]`, with `filler` from index `stop` on.

    A whole vector avoids the slow mask.
    """
    if stop - start >= width:
        return load_lanes(p, start, width, width)
    count = max(0, stop - start)
    return select(first_lanes(count, width), load_lanes(p, start, count, width), splat(filler, width))


@jitable
def store_until(p: Pointer, start: int, stop: int, x: Scalar, width: int) -> None:
    if stop - start >= width:
        store_lanes(p, start, width, x)
    else:
        store_lanes(p, start, stop - start, x)


@jitable
def row_maximum(row: Pointer, length: int, width: int) -> Scalar:
    """Return the maximum of a row, or NaN if it has one."""
    first = row[0]
    best = splat(exact_key(first, 0), width)
    for i in range(0, length, width):
        best = max(best, exact_key(load_until(row, i, length, first, width), 0))
    return from_key(first, fold_lanes(best, "max"), 0)
