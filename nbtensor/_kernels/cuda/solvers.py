"""Triangular systems and LU factors, which go to cuBLAS and cuSOLVER through CuPy, and banded systems.

The right-hand sides are the rows of `b`. Elimination along a band is serial, so a thread takes a whole
system: many short systems are quick, but one long system is slower than on the CPU.
"""

from __future__ import annotations

import math
import warnings

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, int64
from nbtensor._kernels.cuda import elementwise, tuning
from nbtensor._kernels.scalar.pivoting import permute
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, direct, kernel_family
from nbtensor._runtime.intrinsics import advance, pointer
from nbtensor._runtime.jit import Function, jitable

PIVOT: DType = np.dtype(np.int32)


def solve_triangular(a: DeviceArray, b: DeviceArray, lower: bool, unit: bool) -> DeviceArray:
    """Solve `a @ z = row` for each row of `b`."""
    stack, size = shapes.broadcast("solve", a.shape[:-2], b.shape[:-2]), a.shape[-1]
    shape = stack + b.shape[-2:]
    if not math.prod(shape):
        return b.gpu.empty(shape, b.dtype)
    b = elementwise.contiguous(b.broadcast(shape))
    if a.size == size * size:
        a, b = a.reshape((size, size)), b.reshape((-1, size))
    else:
        a = a.broadcast((*stack, size, size))
    operands = [elementwise.contiguous(x) for x in (a, b.swapaxes(-2, -1))]
    result = b.gpu.call(
        "scipy.linalg",
        "solve_triangular",
        operands,
        {"lower": lower, "unit_diagonal": unit, "check_finite": False},
    )
    return elementwise.contiguous(result.swapaxes(-2, -1)).reshape(shape)


def lu_factor(x: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """The LU factors and pivots of each matrix, as on the CPU. CuPy takes one matrix at a time."""
    out, pivots = elementwise.copy(x), x.gpu.empty(x.shape[:-1], PIVOT)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for singular matrices
        for k in np.ndindex(x.shape[:-2] if x.size else 0):
            result = x.gpu.call("scipy.linalg", "lu_factor", [out[k]], {"check_finite": False})
            for target, part in zip((out, pivots), result, strict=True):
                elementwise.assign(target[k], part)
    return out, pivots


def permutation(pivots: DeviceArray, inverse: bool) -> DeviceArray:
    """The permutation of the rows that the pivots along the last axis produce, or its inverse."""
    out, size = pivots.gpu.empty(pivots.shape, int64), pivots.shape[-1]
    if out.size:
        count, pivots = out.size // size, elementwise.contiguous(pivots, PIVOT)
        _permutation().run(out.gpu, tuning.ceil_div(count, THREADS), out, pivots, count, size, int(inverse))
    return out


@kernel_family
def _permutation() -> Function:
    def run(out: int, pivots: int, count: int, size: int, inverse: int) -> None:
        i = block_index() * THREADS + thread_index()
        if i < count:
            permute(
                advance(pointer(out, np.int64), i * size),
                advance(pointer(pivots, np.int32), i * size),
                size,
                inverse,
            )

    return run


def factor_banded(bands: DeviceArray, below: int, above: int) -> tuple[DeviceArray, ...]:
    """LU factors and pivots in the layout of `solve_banded`, and a flag for each matrix that is singular."""
    gpu, stack, size = bands.gpu, bands.shape[:-2], bands.shape[-1]
    out = elementwise.filled(gpu, (*stack, 2 * below + above + 1, size), 0, bands.dtype)
    pivots, failures = gpu.empty((*stack, 1, size), PIVOT), gpu.empty(stack, PIVOT)
    elementwise.assign(out[..., below:, :], bands)
    if count := failures.size:
        _eliminate(out.dtype).run(
            gpu, tuning.ceil_div(count, THREADS), out, pivots, failures, count, size, below, above
        )
    return out, pivots, failures


def solve_banded(
    factors: DeviceArray, pivots: DeviceArray, b: DeviceArray, below: int, above: int, transposed: bool
) -> DeviceArray:
    """Solve for each row of `b`, with the factors and pivots from `factor_banded`."""
    stack, (rows, size) = shapes.broadcast("solve", factors.shape[:-2], b.shape[:-2]), b.shape[-2:]
    out = elementwise.copy(b.broadcast((*stack, rows, size)))
    if out.size:
        count, is_shared = out.size // size, pivots.size == size
        given = [
            elementwise.contiguous(x if is_shared else x.broadcast(stack + x.shape[-2:]))
            for x in (factors, pivots)
        ]
        sizes = count, count if is_shared else rows, size, below, above
        _substitute(out.dtype, transposed).run(out.gpu, tuning.ceil_div(count, THREADS), out, *given, *sizes)
    return out


def squared(x: DeviceArray, times: DeviceArray) -> None:
    """Return None, so that the caller squares by matrix products. No kernel here would be faster."""


@jitable
def _at(row: int, column: int, size: int, reach: int) -> int:
    """The offset of an element in banded storage, which has `reach` bands above the diagonal."""
    return (reach + row - column) * size + column


@kernel_family
def _eliminate(dtype: DType) -> Function:
    """Gaussian elimination with partial pivoting. Row swaps widen the upper factor by `below` bands."""
    item = dtype.type

    def run(out: int, pivots: int, failures: int, count: int, size: int, below: int, above: int) -> None:
        i, reach = block_index() * THREADS + thread_index(), below + above
        if i < count:
            a, failed = advance(pointer(out, item), i * (reach + below + 1) * size), 0
            for k in range(size):
                stop, best, largest = min(size, k + below + 1), k, -1.0
                for row in range(k, stop):
                    magnitude = abs(a[_at(row, k, size, reach)])
                    if not magnitude <= largest:
                        best, largest = row, magnitude
                pointer(pivots, np.int32)[i * size + k], failed = best, failed | (largest == 0)
                for column in range(k, min(size, k + reach + 1)):
                    here, there = _at(k, column, size, reach), _at(best, column, size, reach)
                    a[here], a[there] = a[there], a[here]
                    for row in range(k + 1, stop):
                        own = _at(row, column, size, reach)
                        a[own] = (
                            a[own] / a[here]
                            if column == k
                            else a[own] - a[_at(row, k, size, reach)] * a[here]
                        )
            pointer(failures, np.int32)[i] = failed

    return direct(run)


@kernel_family
def _substitute(dtype: DType, transposed: bool) -> Function:
    """Forward and back substitution. Each matrix serves `rows` consecutive rows of `out`."""
    item = dtype.type

    def run(
        out: int, factors: int, pivots: int, count: int, rows: int, size: int, below: int, above: int
    ) -> None:
        i, reach = block_index() * THREADS + thread_index(), below + above
        if i < count:
            a = advance(pointer(factors, item), i // rows * (reach + below + 1) * size)
            z = advance(pointer(out, item), i * size)
            others = advance(pointer(pivots, np.int32), i // rows * size)
            for k in range(size):
                if transposed:
                    for row in range(max(0, k - reach), k):
                        z[k] -= a[_at(row, k, size, reach)] * z[row]
                    z[k] /= a[_at(k, k, size, reach)]
                else:
                    z[k], z[others[k]] = z[others[k]], z[k]
                    for row in range(k + 1, min(size, k + below + 1)):
                        z[row] -= a[_at(row, k, size, reach)] * z[k]
            for step in range(size):
                k = size - 1 - step
                if transposed:
                    for row in range(k + 1, min(size, k + below + 1)):
                        z[k] -= a[_at(row, k, size, reach)] * z[row]
                    z[k], z[others[k]] = z[others[k]], z[k]
                else:
                    z[k] /= a[_at(k, k, size, reach)]
                    for row in range(max(0, k - reach), k):
                        z[row] -= a[_at(row, k, size, reach)] * z[k]

    return direct(run)
