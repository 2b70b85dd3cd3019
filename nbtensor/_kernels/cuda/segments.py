"""Sums and maxima over short runs of rows, with a thread for each column of each run."""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, limits
from nbtensor._kernels.cuda import team, tuning
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import like, pointer
from nbtensor._runtime.jit import Function, Scalar

LONGEST_RUN = 64  # in rows; a thread with a longer run would hold up its warp


def longest_run(width: int) -> int:
    """The most rows in a run that `fold_runs` should get. Callers split longer ones."""
    return LONGEST_RUN


def fold_runs(fold: Fold, x: DeviceArray, bounds: Array) -> DeviceArray:
    """Reduce the rows of the contiguous matrix `x` between each two consecutive `bounds`."""
    assert fold.finish is not None
    out = x.gpu.empty((len(bounds) - 1, x.shape[1]), fold.finish.dtype)
    _runs(fold).run(
        x.gpu, tuning.ceil_div(out.size, THREADS), x, out, x.gpu.upload(bounds), out.size, x.shape[1]
    )
    return out


def merge_and_identity(fold: Fold) -> tuple[Function, Scalar]:
    """The function that combines two partial results, and the identity in the range of the terms' type."""
    combiner = team.combiner_for(fold.combine, fold.terms.dtype)
    return combiner.merge, combiner.dtype.type(0 if fold.combine == "add" else limits(fold.terms.dtype)[0])


@kernel_family
def _runs(fold: Fold) -> Function:
    assert fold.finish is not None
    term, finish = scalar_function(fold.terms), scalar_function(fold.finish)
    source, target = in_memory(fold.terms.inputs[0]).type, in_memory(fold.finish.dtype).type
    (merge, start), kind = merge_and_identity(fold), fold.terms.dtype.type

    def run(x: int, out: int, bounds: int, count: int, width: int) -> None:
        k = block_index() * THREADS + thread_index()
        if k < count:
            number, total, ends = k // width, start, pointer(bounds, np.int64)
            for i in range(ends[number], ends[number + 1]):
                total, _ = merge(total, k, like(total, term(pointer(x, source)[(i - number) * width + k])), k)
            pointer(out, target)[k] = finish(kind(total), 0.0)

    return run
