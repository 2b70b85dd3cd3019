"""Cross entropy of contiguous rows of logits with one label each, and its gradient, in one launch each."""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.arithmetic import chain
from nbtensor._kernels.scalar.exponential import exp_nonpositive
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import address_of, advance, like, prefetch, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import first_lanes, fold_lanes, lane_numbers, load_lanes, splat, store_lanes

WIDTH = 16  # lanes in a vector


def losses(x: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the float64 losses, and for `gradient`, each row's maximum and log-sum and a copy of the labels.

    The labels must be contiguous, and within the number of classes.
    """
    rows, length = x.shape
    tasks = tuning.task_count(x.size, rows)
    results = (
        buffer_pool.empty((rows,), float64),
        buffer_pool.empty((rows, 2), x.dtype),
        buffer_pool.empty((rows,), int64),
    )
    _forward(x.dtype).run(tasks, x, labels, *results, rows, length, tasks)
    return results


def gradient(x: Array, shifts: Array, labels: Array, g: Array, divisor: int) -> Array:
    """Return the gradient of `sum(losses) / divisor`, whose cotangent is the one element of `g`."""
    out, tasks = buffer_pool.empty(x.shape, x.dtype), tuning.task_count(x.size, len(x))
    _backward(x.dtype).run(tasks, x, shifts, labels, g, out, *x.shape, divisor, tasks)
    return out


@jitable
def _tail(row: Pointer, length: int) -> Scalar:
    """Load the elements that follow a row's last whole vector, padded with minus infinity."""
    count = length % WIDTH
    return select(first_lanes(count, WIDTH), load_lanes(row, length - count, count, WIDTH), -math.inf)


@functools.cache
def _forward(dtype: DType) -> Kernel:
    """Two passes over a row in cache: its maximum, and the sum of exponentials. The next is prefetched."""

    def run(
        task: int, x: Pointer, labels: Pointer, out: Pointer, shifts: Pointer, saved_labels: Pointer,
        rows: int, length: int, tasks: int,
    ) -> None:  # fmt: skip
        whole = length - length % WIDTH
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row = advance(x, r * length)
            maxima = last = _tail(row, length)
            for i in range(0, whole, WIDTH):
                maxima = max(maxima, load_lanes(row, i, WIDTH, WIDTH))
            maximum = fold_lanes(maxima, "max")
            totals = np.float64(exp_nonpositive(last - maximum))
            for i in range(0, whole, WIDTH):
                prefetch(address_of(advance(row, length + i)))
                totals += exp_nonpositive(load_lanes(row, i, WIDTH, WIDTH) - maximum)
            log_sum = math.log(fold_lanes(totals, "add"))
            out[r], saved_labels[r] = np.float64(maximum) - row[labels[r]] + log_sum, labels[r]
            shifts[2 * r], shifts[2 * r + 1] = maximum, log_sum

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _backward(dtype: DType) -> Kernel:
    """One pass: recompute the softmax from the saved maximum and log-sum, and subtract 1 at the label."""

    @jitable
    def gradients(x: Scalar, shifts: Pointer, label: int, scale: Scalar) -> Scalar:
        is_label = np.int32(lane_numbers(WIDTH)) == np.int32(max(-1, min(label, WIDTH)))
        return chain(splat(scale, WIDTH), exp_nonpositive(x - shifts[0] - shifts[1]) - like(x, is_label))

    def run(
        task: int, x: Pointer, shifts: Pointer, labels: Pointer, g: Pointer, out: Pointer,
        rows: int, length: int, divisor: int, tasks: int,
    ) -> None:  # fmt: skip
        whole, scale = length - length % WIDTH, like(x[0], g[0] / divisor)
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row, target, own = advance(x, r * length), advance(out, r * length), advance(shifts, 2 * r)
            for i in range(0, whole, WIDTH):
                store_lanes(
                    target, i, WIDTH, gradients(load_lanes(row, i, WIDTH, WIDTH), own, labels[r] - i, scale)
                )
            store_lanes(
                target, whole, length - whole, gradients(_tail(row, length), own, labels[r] - whole, scale)
            )

    return Kernel(run, (dtype,), native.DIRECT)
