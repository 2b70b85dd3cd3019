"""The microkernel of a float matrix product: a few rows of accumulators that stay in vector registers."""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._base.dtypes import DType
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import advance, fma
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.lanes import load_lanes, scheduling_barrier, splat

ROWS = 6  # rows of accumulators, which with their operands fill the 16 vector registers of AVX2
UNROLL = 4  # steps along the inner dimension for each iteration of the loop


def width_for(dtype: DType) -> int:
    """Return the elements in a row of accumulators: four registers out of 32, or two out of 16."""
    return tuning.register_count() // 8 * tuning.register_bytes() // dtype.itemsize


@jitable
def _add_term(sums: Sequence[Scalar], starts: Sequence[Pointer], at: int, line: Scalar, width: int) -> Scalar:
    return [
        scheduling_barrier(fma(splat(scheduling_barrier(starts[r][at]), width), line, sums[r]))
        for r in range(len(sums))
    ]


@jitable
def multiply_tile(
    sums: Sequence[Scalar], starts: Sequence[Pointer], across: int, b: Pointer, pitch: int, depth: int,
    width: int,
) -> Sequence[Scalar]:  # fmt: skip
    """Add `starts[r][k * across]` times the vector at `b[k * pitch]` to `sums[r]`, for `k` below `depth`.

    Vectors have `width` lanes. The terms are added in order, so a sum does not depend on which tile it is in.
    """
    at = 0
    for _ in range(depth // UNROLL):
        for k in unrolled_range(UNROLL):
            sums = _add_term(sums, starts, at + k * across, load_lanes(b, k * pitch, width, width), width)
        at, b = at + UNROLL * across, advance(b, UNROLL * pitch)
    for k in range(depth % UNROLL):
        sums = _add_term(sums, starts, at + k * across, load_lanes(b, k * pitch, width, width), width)
    return sums
