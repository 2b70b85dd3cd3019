"""Segmented sums and maxima over runs of rows. Tasks get about equal numbers of rows, in whole runs."""

from __future__ import annotations

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.move import prefetch_bytes
from nbtensor._kernels.scalar.fold import Fold
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, by_kind, jitable
from nbtensor._runtime.kernel import Scratch, kernel_family

COLUMNS = 512  # columns that are accumulated at a time, whose totals stay in L1
PREFETCH_DISTANCE = 2048  # in bytes


def longest_run(width: int) -> int:
    """Return the number of rows above which a run should be split."""
    return max(2, tuning.segment_piece // min(width, COLUMNS))


def fold_runs(fold: Fold, x: Array, bounds: Array) -> Array:
    """Reduce the rows of a contiguous matrix between each pair of adjacent `bounds`."""
    assert fold.finish is not None
    runs, width = len(bounds) - 1, x.shape[1]
    out = buffer_pool.empty((runs, width), fold.finish.dtype)
    tasks = tuning.task_count(x.size + runs * width, runs)
    task_bounds = np.searchsorted(
        bounds + np.arange(runs + 1), np.arange(tasks + 1) * (len(x) + runs) // tasks
    )
    arrays = x.view(in_memory(x.dtype)), out.view(in_memory(out.dtype)), bounds, task_bounds
    _fold(fold).run(tasks, *arrays, Scratch(fold.terms.dtype, COLUMNS), width)
    return out


@jitable
def _greater(a: Scalar, b: Scalar) -> Scalar:
    return max(a, b)


@jitable
def _float_sum(a: Scalar, b: Scalar) -> Scalar:
    return add_in_any_order(a, b)


@jitable
def _integer_sum(a: Scalar, b: Scalar) -> Scalar:
    return a + b


_sum = by_kind(f=_float_sum, iu=_integer_sum)


def combiner_of(fold: Fold) -> tuple[Function, Scalar]:
    """Return the function that combines two partial results, and its identity."""
    kind = fold.terms.dtype
    return (_sum, kind.type(0)) if fold.combine == "add" else (_greater, kind.type(dtypes.limits(kind)[0]))


@kernel_family
def _fold(fold: Fold) -> Function:
    term = scalar_function(fold.terms)
    finish = scalar_function(fold.finish)
    merge, start = combiner_of(fold)
    size = fold.terms.inputs[0].itemsize

    def run(
        task: int,
        x: Pointer,
        out: Pointer,
        bounds: ConstPointer,
        task_bounds: ConstPointer,
        totals: Pointer,
        width: int,
    ) -> None:
        for k in range(task_bounds[task], task_bounds[task + 1]):
            if width == 1:
                total = start
                for i in range(bounds[k], bounds[k + 1]):
                    total = merge(total, term(x[i]))
                out[k] = finish(total, 0.0)
                continue
            for chunk in range((width + COLUMNS - 1) // COLUMNS):
                first, count = chunk * COLUMNS, min(COLUMNS, width - chunk * COLUMNS)
                for c in range(count):
                    totals[c] = start
                for i in range(bounds[k], bounds[k + 1]):
                    row = advance(x, i * width + first)
                    prefetch_bytes(address_of(row) + max(PREFETCH_DISTANCE, width * size), count * size)
                    for c in range(count):
                        totals[c] = merge(totals[c], term(row[c]))
                for c in range(count):
                    out[k * width + first + c] = finish(totals[c], 0.0)

    return run
