"""Cross entropy of contiguous rows of scores with one label each, and its gradient, in a launch each."""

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
from nbtensor._runtime.lanes import first_lanes, fold_lanes, lane_numbers, load_lanes, spread, store_lanes

WIDTH = 16


def losses(x: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The float64 losses, and for `gradient` each row's peak and log-sum, and a copy of the labels.

    Those must be contiguous, and among the classes.
    """
    (rows, length), tasks = x.shape, tuning.task_count(x.size, len(x))
    found = (
        buffer_pool.empty((rows,), float64),
        buffer_pool.empty((rows, 2), x.dtype),
        buffer_pool.empty((rows,), int64),
    )
    _forward(x.dtype).run(tasks, x, labels, *found, rows, length, tasks)
    return found


def gradient(x: Array, parts: Array, labels: Array, g: Array, divisor: int) -> Array:
    """Of the sum of the losses over `divisor`, whose own gradient is the one element of `g`."""
    out, tasks = buffer_pool.empty(x.shape, x.dtype), tuning.task_count(x.size, len(x))
    _backward(x.dtype).run(tasks, x, parts, labels, g, out, *x.shape, divisor, tasks)
    return out


@jitable
def _last(row: Pointer, length: int) -> Scalar:
    """What whole vectors leave of a row, and then minus infinity."""
    count = length % WIDTH
    return select(first_lanes(count, WIDTH), load_lanes(row, length - count, count, WIDTH), -math.inf)


@functools.cache
def _forward(dtype: DType) -> Kernel:
    def run(
        task: int, x: Pointer, labels: Pointer, out: Pointer, parts: Pointer, kept: Pointer,
        rows: int, length: int, tasks: int,
    ) -> None:  # fmt: skip
        whole = length - length % WIDTH
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row = advance(x, r * length)
            peaks = last = _last(row, length)
            for i in range(0, whole, WIDTH):
                peaks = max(peaks, load_lanes(row, i, WIDTH, WIDTH))
            peak = fold_lanes(peaks, "max")
            totals = np.float64(exp_nonpositive(last - peak))
            for i in range(0, whole, WIDTH):
                prefetch(address_of(advance(row, length + i)))
                totals += exp_nonpositive(load_lanes(row, i, WIDTH, WIDTH) - peak)
            rest = math.log(fold_lanes(totals, "add"))
            out[r], kept[r] = np.float64(peak) - row[labels[r]] + rest, labels[r]
            parts[2 * r], parts[2 * r + 1] = peak, rest

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _backward(dtype: DType) -> Kernel:
    @jitable
    def slopes(x: Scalar, parts: Pointer, label: int, pull: Scalar) -> Scalar:
        is_label = np.int32(lane_numbers(WIDTH)) == np.int32(max(-1, min(label, WIDTH)))
        return chain(spread(pull, WIDTH), exp_nonpositive(x - parts[0] - parts[1]) - like(x, is_label))

    def run(
        task: int, x: Pointer, parts: Pointer, labels: Pointer, g: Pointer, out: Pointer,
        rows: int, length: int, divisor: int, tasks: int,
    ) -> None:  # fmt: skip
        whole, pull = length - length % WIDTH, like(x[0], g[0] / divisor)
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row, target, own = advance(x, r * length), advance(out, r * length), advance(parts, 2 * r)
            for i in range(0, whole, WIDTH):
                store_lanes(
                    target, i, WIDTH, slopes(load_lanes(row, i, WIDTH, WIDTH), own, labels[r] - i, pull)
                )
            store_lanes(
                target, whole, length - whole, slopes(_last(row, length), own, labels[r] - whole, pull)
            )

    return Kernel(run, (dtype,), native.DIRECT)
