"""Fast paths for softmax and its relatives, on contiguous rows that fit the cache.

One kernel makes all the passes over a row, so the data crosses memory once. Every other layout goes to
`fallback`, which runs the op's definition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, float64, is_half
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import prefetch_bytes, stream_bytes
from nbtensor._kernels.cpu.rows import CHUNK, load_until, row_length, row_maximum, store_until, width_of
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._kernels.scalar.exponential import exp_nonpositive
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import address_of, advance, fence, like
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import fold_lanes, splat
from nbtensor._runtime.recorders import preparation


def softmax(x: Array, axes: Shape, logarithm: bool, fallback: Callable[..., Array]) -> Array:
    """Return the softmax of a float array, or with `logarithm` its log_softmax."""
    if is_half(x.dtype):
        return elementwise.copy(softmax(elementwise.widened(x), axes, logarithm, fallback), x.dtype)
    out = buffer_pool.empty(x.shape, x.dtype)
    if not x.size:
        return out
    _prepare(x.dtype, logarithm, fallback)
    if length := row_length(x, axes):
        _run_rows(x, out, length, logarithm)
        return out
    return fallback([x], axes, out, logarithm=logarithm)


def softmax_gradient(
    grad: Array, out: Array, axes: Shape, in_place: bool, fallback: Callable[..., Array]
) -> Array:
    """Return `out * (grad - sum(grad * out))`, in which a zero factor wins over an infinite or NaN one."""
    grad, out = elementwise.widened(grad), elementwise.widened(out)
    result = grad if in_place else buffer_pool.empty(out.shape, out.dtype)
    if not out.size:
        return result
    _prepare_gradient(out.dtype, fallback)
    if (length := row_length(out, axes)) and grad.flags.c_contiguous:
        tasks = tuning.task_count(out.size, out.size // length)
        _gradient_rows(out.dtype).run(tasks, grad, out, result, out.size // length, length, tasks)
        return result
    return fallback([out, grad], axes, result)


def maximum_and_log_sum(x: Array, axes: Shape, fallback: Callable[..., Any]) -> Any:
    """Return the two terms of logsumexp, the second as float64. `x` is float32 or float64, and not empty."""
    if not (length := row_length(x, axes)):
        return fallback([x], axes)
    shape = shapes.after_reduction(x.shape, axes)
    maxima, logs = buffer_pool.empty(shape, x.dtype), buffer_pool.empty(shape, float64)
    tasks = tuning.task_count(x.size, maxima.size)
    _log_sum_rows(x.dtype).run(tasks, x, maxima, logs, maxima.size, length, tasks)
    return maxima, logs


@preparation
def _prepare(dtype: DType, logarithm: bool, fallback: Callable[..., Array]) -> None:
    """Compile both paths at first use, so that no later shape causes a wait."""
    one = np.ones(1, dtype)
    fallback([one], (0,), logarithm=logarithm)
    _run_rows(one, one.copy(), 1, logarithm)


@preparation
def _prepare_gradient(dtype: DType, fallback: Callable[..., Array]) -> None:
    one = np.ones(1, dtype)
    fallback([one, one], (0,))
    _gradient_rows(dtype).run(0, one, one, one, 0, 0, 0)


def _run_rows(x: Array, out: Array, length: int, logarithm: bool) -> None:
    rows = x.size // length
    streamed = 2 * x.nbytes > tuning.cache_bytes()
    tasks = tuning.task_count(x.size, rows)
    _softmax_rows(x.dtype, logarithm).run(
        tasks, x, out, Scratch(x.dtype, length), rows, length, tasks, streamed
    )


@functools.cache
def _softmax_rows(dtype: DType, logarithm: bool) -> Kernel:
    """Three passes over a row in cache: its maximum, the exponentials and their sum, and the scaling.

    While one row's exponentials are computed, the next row is prefetched. With `streamed`, a row is built in
    `scratch`, and goes out by non-temporal stores while the next is computed.
    """
    width, size = width_of(dtype), dtype.itemsize

    def run(
        task: int,
        x: Pointer,
        out: Pointer,
        scratch: Pointer,
        rows: int,
        length: int,
        tasks: int,
        streamed: int,
    ) -> None:
        first, stop = rows * task // tasks, rows * (task + 1) // tasks
        for r in range(first, stop):
            row, target = advance(x, r * length), scratch if streamed else advance(out, r * length)
            maximum, total = row_maximum(row, length, width), splat(0.0, width)
            for start in range(0, length, CHUNK):
                end, chunk_sum = min(length, start + CHUNK), splat(like(maximum, 0), width)
                prefetch_bytes(address_of(advance(row, length + start)), (end - start) * size)
                if streamed and r > first:
                    earlier = advance(out, (r - 1) * length + start)
                    stream_bytes(
                        address_of(earlier), address_of(advance(scratch, start)), (end - start) * size
                    )
                for i in range(start, end, width):
                    shifted = load_until(row, i, end, like(maximum, -math.inf), width) - maximum
                    exponential = exp_nonpositive(shifted)
                    store_until(target, i, end, shifted if logarithm else exponential, width)
                    chunk_sum += exponential
                total += chunk_sum
            row_sum = fold_lanes(total, "add")
            adjustment = like(maximum, math.log(row_sum) if logarithm else 1 / row_sum)
            for i in range(0, length, width):
                y = load_until(target, i, length, adjustment, width)
                store_until(target, i, length, y - adjustment if logarithm else y * adjustment, width)
        if streamed:
            stream_bytes(address_of(advance(out, (stop - 1) * length)), address_of(scratch), length * size)
            fence()

    return Kernel(run, (dtype, logarithm), native.DIRECT)


@functools.cache
def _gradient_rows(dtype: DType) -> Kernel:
    """Two passes over a row in cache: the sum of `grad * out`, and then the result."""
    width, number = width_of(dtype), dtype.type

    def run(
        task: int, grad: Pointer, out: Pointer, result: Pointer, rows: int, length: int, tasks: int
    ) -> None:
        zero = number(0)
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            start, end, total = r * length, (r + 1) * length, splat(0.0, width)
            for i in range(start, end, width):
                total += chain_either(
                    load_until(out, i, end, zero, width), load_until(grad, i, end, zero, width)
                )
            mean = number(fold_lanes(total, "add"))
            for i in range(start, end, width):
                y, g = load_until(out, i, end, zero, width), load_until(grad, i, end, zero, width)
                store_until(result, i, end, chain_either(y, g - mean), width)

    return Kernel(run, (dtype,), native.DIRECT)


@functools.cache
def _log_sum_rows(dtype: DType) -> Kernel:
    """Two passes over a row in cache: its maximum, and the sum of exponentials. The next is prefetched."""
    width, size = width_of(dtype), dtype.itemsize

    def run(
        task: int, x: Pointer, maxima: Pointer, logs: Pointer, rows: int, length: int, tasks: int
    ) -> None:
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row = advance(x, r * length)
            maximum, total = row_maximum(row, length, width), splat(0.0, width)
            for start in range(0, length, CHUNK):
                end, chunk_sum = min(length, start + CHUNK), splat(like(maximum, 0), width)
                prefetch_bytes(address_of(advance(row, length + start)), (end - start) * size)
                for i in range(start, end, width):
                    chunk_sum += exp_nonpositive(
                        load_until(row, i, end, like(maximum, -math.inf), width) - maximum
                    )
                total += chunk_sum
            maxima[r], logs[r] = maximum, math.log(fold_lanes(total, "add"))

    return Kernel(run, (dtype,), native.DIRECT)
