"""softmax, log_softmax and logsumexp.

Rows that fit the cache take one fused kernel, and so one trip through memory. Every other layout
takes a maximum, a sum and an elementwise pass.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, float64, is_half
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import fetch, stream
from nbtensor._kernels.cpu.reduce import reduce, slabs
from nbtensor._kernels.cpu.rows import CHUNK, greatest_in, load_until, row_length, store_until, width_of
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._kernels.scalar.exponential import exp_nonpositive
from nbtensor._kernels.scalar.fold import extreme_of, summing
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import address_of, advance, fence, like
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.lanes import fold_lanes, spread
from nbtensor._runtime.recorders import preparation


def softmax(x: Array, axes: Shape, logarithm: bool) -> Array:
    """Of a float array. With `logarithm`, log_softmax."""
    if is_half(x.dtype):
        return elementwise.copy(softmax(elementwise.widened(x), axes, logarithm), x.dtype)
    out = buffer_pool.empty(x.shape, x.dtype)
    if not x.size:
        return out
    _prepare(x.dtype, logarithm)
    if length := row_length(x, axes):
        _run_rows(x, out, length, logarithm)
    else:
        for key in slabs(x.shape, axes):
            _in_passes(x[key], axes, out[key], logarithm)
    return out


def softmax_gradient(grad: Array, out: Array, axes: Shape, in_place: bool) -> Array:
    """`out * (grad - sum(grad * out))`, in which a zero factor wins over an infinite or NaN one."""
    grad, out = elementwise.widened(grad), elementwise.widened(out)
    result = grad if in_place else buffer_pool.empty(out.shape, out.dtype)
    if out.size:
        _prepare_gradient(out.dtype)
        if (length := row_length(out, axes)) and grad.flags.c_contiguous:
            tasks = tuning.task_count(out.size, out.size // length)
            _gradient_rows(out.dtype).run(tasks, grad, out, result, out.size // length, length, tasks)
        else:
            _gradient_in_passes(grad, out, axes, result)
    return result


def logsumexp(x: Array, axes: Shape) -> Array:
    """Of a float array."""
    out = elementwise.full(shapes.collapsed(x.shape, axes), np.array(-np.inf, x.dtype))
    joined = formula("select(abs(x) < math.inf, x + y, x)", (x.dtype, float64), x.dtype, float64)
    for key in slabs(x.shape, axes) if x.size else ():
        elementwise.evaluate(joined, _peak_and_sum(x[key], axes, "log(x)", float64), out[key])
    return out


def peak_and_log_sum(x: Array, axes: Shape) -> tuple[Array, Array]:
    """The two parts of `logsumexp`, the second as float64, for float32 or float64 that is not empty."""
    if not (length := row_length(x, axes)):
        return _peak_and_sum(x, axes, "log(x)", float64)
    peaks, logs = (buffer_pool.empty(shapes.collapsed(x.shape, axes), dtype) for dtype in (x.dtype, float64))
    tasks = tuning.task_count(x.size, peaks.size)
    _log_sum_rows(x.dtype).run(tasks, x, peaks, logs, peaks.size, length, tasks)
    return peaks, logs


def _peak_and_sum(x: Array, axes: Shape, finish: str, dtype: DType) -> tuple[Array, Array]:
    peak = reduce(extreme_of(Program((x.dtype,)), True), [x], axes)
    terms = formula("exp_nonpositive(x - y)", (x.dtype, x.dtype), float64)
    return peak, reduce(summing(terms, finish, dtype), [x, peak], axes)


def _in_passes(x: Array, axes: Shape, out: Array, logarithm: bool) -> None:
    finish, last = ("log(x)", "x - y - z") if logarithm else ("1 / x", "exp_nonpositive(x - y) * z")
    program = formula(last, (x.dtype,) * 3, x.dtype)
    elementwise.evaluate(program, [x, *_peak_and_sum(x, axes, finish, x.dtype)], out)


def _gradient_in_passes(grad: Array, out: Array, axes: Shape, result: Array) -> None:
    dtype = out.dtype
    mean = reduce(
        summing(formula("chain_either(x, y)", (dtype, dtype), float64), "x", dtype), [out, grad], axes
    )
    elementwise.evaluate(formula("chain_either(x, y - z)", (dtype,) * 3, dtype), [out, grad, mean], result)


@preparation
def _prepare(dtype: DType, logarithm: bool) -> None:
    """Compile both paths at first use, so that no later shape causes a wait."""
    one = np.ones(1, dtype)
    _in_passes(one, (0,), one.copy(), logarithm)
    _run_rows(one, one.copy(), 1, logarithm)


@preparation
def _prepare_gradient(dtype: DType) -> None:
    one = np.ones(1, dtype)
    _gradient_in_passes(one, one, (0,), one.copy())
    _gradient_rows(dtype).run(0, one, one, one, 0, 0, 0)


def _run_rows(x: Array, out: Array, length: int, logarithm: bool) -> None:
    rows, streamed = x.size // length, 2 * x.nbytes > tuning.cache_bytes()
    tasks = tuning.task_count(x.size, rows)
    _softmax_rows(x.dtype, logarithm).run(
        tasks, x, out, Scratch(x.dtype, length), rows, length, tasks, streamed
    )


@functools.cache
def _softmax_rows(dtype: DType, logarithm: bool) -> Kernel:
    """While one row's exponentials are computed, the next row is fetched and the last one written."""
    width, size = width_of(dtype), dtype.itemsize

    def run(
        task: int, x: Pointer, out: Pointer, spare: Pointer, rows: int, length: int, tasks: int, streamed: int
    ) -> None:
        first, stop = rows * task // tasks, rows * (task + 1) // tasks
        for r in range(first, stop):
            row, target = advance(x, r * length), spare if streamed else advance(out, r * length)
            peak, total = greatest_in(row, length, width), spread(0.0, width)
            for start in range(0, length, CHUNK):
                end, part = min(length, start + CHUNK), spread(like(peak, 0), width)
                fetch(address_of(advance(row, length + start)), (end - start) * size)
                if streamed and r > first:
                    earlier = advance(out, (r - 1) * length + start)
                    stream(address_of(earlier), address_of(advance(spare, start)), (end - start) * size)
                for i in range(start, end, width):
                    lowered = load_until(row, i, end, like(peak, -math.inf), width) - peak
                    power = exp_nonpositive(lowered)
                    store_until(target, i, end, lowered if logarithm else power, width)
                    part += power
                total += part
            whole = fold_lanes(total, "add")
            adjustment = like(peak, math.log(whole) if logarithm else 1 / whole)
            for i in range(0, length, width):
                y = load_until(target, i, length, adjustment, width)
                store_until(target, i, length, y - adjustment if logarithm else y * adjustment, width)
        if streamed:
            stream(address_of(advance(out, (stop - 1) * length)), address_of(spare), length * size)
            fence()

    return Kernel(run, (dtype, logarithm), native.DIRECT)


@functools.cache
def _gradient_rows(dtype: DType) -> Kernel:
    width, number = width_of(dtype), dtype.type

    def run(
        task: int, grad: Pointer, out: Pointer, result: Pointer, rows: int, length: int, tasks: int
    ) -> None:
        zero = number(0)
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            start, end, total = r * length, (r + 1) * length, spread(0.0, width)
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
    width, size = width_of(dtype), dtype.itemsize

    def run(task: int, x: Pointer, peaks: Pointer, logs: Pointer, rows: int, length: int, tasks: int) -> None:
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row = advance(x, r * length)
            peak, total = greatest_in(row, length, width), spread(0.0, width)
            for start in range(0, length, CHUNK):
                end, part = min(length, start + CHUNK), spread(like(peak, 0), width)
                fetch(address_of(advance(row, length + start)), (end - start) * size)
                for i in range(start, end, width):
                    part += exp_nonpositive(load_until(row, i, end, like(peak, -math.inf), width) - peak)
                total += part
            peaks[r], logs[r] = peak, math.log(fold_lanes(total, "add"))

    return Kernel(run, (dtype,), native.DIRECT)
