"""What fused kernels need that make several passes over a row while it is in cache."""

from __future__ import annotations

import math

from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.keys import exact_key, from_key
from nbtensor._runtime.jit import Pointer, Scalar, jitable

CHUNK = 256  # elements of arithmetic between two requests to memory, so that the two overlap


def row_length(x: Array, axes: Shape) -> int:
    """The length of the rows that `axes` span, or 0 if they are not adjacent or not of a size that pays."""
    length = math.prod([x.shape[axis] for axis in axes])
    trailing = x.flags.c_contiguous and length == math.prod(x.shape[min(axes, default=x.ndim) :])
    shortest, longest = tuning.fused_rows
    return length if trailing and shortest <= length <= longest else 0


@jitable
def extreme_in(row: Pointer, length: int, flip: int) -> Scalar:
    """The greatest element, or the least if `flip` is -1. NaN wins both ways."""
    best = exact_key(row[0], flip)
    for i in range(length):
        best = max(best, exact_key(row[i], flip))
    return from_key(row[0], best, flip)
