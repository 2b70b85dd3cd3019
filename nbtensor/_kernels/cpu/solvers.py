"""Triangular and banded systems, and factorizations of large matrices, on SciPy's BLAS and LAPACK.

Right-hand sides are the rows of `b`, which Fortran sees as columns. Where a stack shares one matrix, its
right-hand sides are then just more rows, which tasks divide among themselves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.critical_sections import imported
from nbtensor._base.dtypes import Array, DType, float64, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.fortran import ITEM_COUNT, THREADED, for_each
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.recording import is_clear
from nbtensor._kernels.scalar.fold import truth_of
from nbtensor._kernels.scalar.pivoting import permute
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call, on_stack, pointer
from nbtensor._runtime.jit import ConstPointer, Pointer
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.recorders import recorder

PIVOT: DType = np.dtype(np.int32)

# Up to these sizes one thread factorizes a matrix, so that BLAS's threads are not left spinning. Cholesky's
# limit is higher, since one thread here is faster than NumPy with its copies.
SERIAL_LU, SERIAL_CHOLESKY = 256, 1024


def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    """For each row of `b`, return the row `z` for which `a @ z` equals it."""
    is_one_system = type(a) is type(b) is np.ndarray and a.ndim == b.ndim == 2
    if is_one_system and a.size < THREADED and 0 < b.size < THREADED:
        return _solve_small(a, b, lower, unit)
    out, size = _right_sides(a, b), a.shape[-1]
    if not out.size:
        return out
    a = _flatten_stack(a, out.shape[:-2])
    if not (_has_rows(a) or _has_rows(a.mT)):
        a = elementwise.copy(a)
    is_transposed = _has_rows(a)
    flags = "L" if lower != is_transposed else "U", "T" if is_transposed else "N", "U" if unit else "N"
    pitch = max(size, a.strides[1 if is_transposed else 2] // a.itemsize) if size > 1 else 1
    items, rows = _items(out, len(a))
    if out.size == len(a) * size:  # trsm would first copy the whole triangle
        for_each("trsv", a.dtype, len(items), *flags, size, a, pitch, items, 1)
    else:
        for_each("trsm", a.dtype, len(items), "L", *flags, size, rows, 1.0, a, pitch, items, size)
    return out


def _solve_small(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    """Solve with SciPy's own wrappers, which cost less than a launch. They copy `b`, and `a` if they must."""
    is_transposed, (trsv, trsm) = a.strides[1] == a.itemsize, _wrappers(a.dtype)
    if is_transposed:
        a, lower = a.T, not lower
    if len(b) == 1:
        return trsv(a, b[0], 1, 0, lower, is_transposed, unit)[None]
    return trsm(1.0, a, b.T, 0, lower, is_transposed, unit).T


@functools.cache
def _wrappers(dtype: DType) -> Any:
    return imported("scipy.linalg.blas").get_blas_funcs(("trsv", "trsm"), dtype=dtype)


def factorizer(name: str, x: Array) -> Callable[[Array], Any] | None:
    """Return the function here that replaces NumPy's of this name for `x`, or None."""
    if name == "cholesky" and x.shape[-1] > tuning.recorded_lapack[1]:
        return _cholesky
    return _lu_factor if name == "lu_factor" else None


def _cholesky(x: Array) -> Array:
    """Factorize in double precision as NumPy does, but without its two transposing copies."""
    size, out = x.shape[-1], elementwise.copy(x, np.result_type(x.dtype, float64))
    factors = out.reshape((-1, size, size))
    count, failures = len(factors), buffer_pool.empty((len(factors),), PIVOT)
    for_each("laset", out.dtype, count, "L", size - 1, size - 1, 0.0, 0.0, factors[..., 1:], size)
    for_each("potrf", out.dtype, count, "U", size, factors, size, failures, is_large=size > SERIAL_CHOLESKY)
    if not is_clear(reduce(truth_of(PIVOT, False), [failures], (0,)) if recorder() else failures.any()):
        raise np.linalg.LinAlgError("Matrix is not positive definite")
    return elementwise.contiguous(out, x.dtype)


def _lu_factor(x: Array) -> tuple[Array, Array]:
    """Return L and U in one matrix, and zero-based pivots. A singular matrix has a zero on U's diagonal."""
    size, count = x.shape[-1], math.prod(x.shape[:-2])
    out, pivots = elementwise.copy(x.mT), buffer_pool.empty(x.shape[:-1], PIVOT)
    if out.size:
        arguments = size, size, out.reshape((count, size, size)), size, pivots.reshape((count, size)), 0
        for_each("getrf", x.dtype, count, *arguments, is_large=size > SERIAL_LU)
    return out.mT, np.subtract(pivots, 1)


def permutation(pivots: Array, inverse: bool) -> Array:
    """Convert the row swaps along the last axis of `pivots` to a permutation, or to its inverse."""
    out, size = buffer_pool.empty(pivots.shape, int64), pivots.shape[-1]
    if out.size:
        _permutation.run(1, out, elementwise.contiguous(pivots, PIVOT), out.size // size, size, int(inverse))
    return out


@Kernel
def _permutation(task: int, out: Pointer, pivots: ConstPointer, count: int, size: int, inverse: int) -> None:
    for k in range(count):
        permute(advance(out, k * size), advance(pivots, k * size), size, inverse)


def factor_banded(bands: Array, below: int, above: int) -> tuple[Array, Array, Array]:
    """Return LU factors and pivots in `solve_banded`'s layout, and a status that is nonzero if singular."""
    stack, size, height = bands.shape[:-2], bands.shape[-1], 2 * below + above + 1
    count = math.prod(stack)
    out = elementwise.full((*stack, height, size), np.zeros((), bands.dtype))
    pivots, failures = buffer_pool.empty((*stack, 1, size), PIVOT), buffer_pool.empty(stack, PIVOT)
    factors = out.reshape((count, height, size))
    results = pivots.reshape((count, size)), failures.reshape((count,))
    if below == above == 1:
        elementwise.assign(out[..., 1:, :], bands)
        for_each("gttrf", out.dtype, count, size, *_diagonals(factors), *results)
    else:
        elementwise.assign(out.reshape((*stack, size, height))[..., below:], bands.mT)
        for_each("gbtrf", out.dtype, count, size, size, below, above, factors, height, *results)
    return out, pivots, failures


def solve_banded(factors: Array, pivots: Array, b: Array, below: int, above: int, transposed: bool) -> Array:
    """Solve a system that `factor_banded` has factorized, for each row of `b`."""
    out, (height, size) = _right_sides(factors, b), factors.shape[-2:]
    if not out.size:
        return out
    factors, pivots = (elementwise.contiguous(_flatten_stack(x, out.shape[:-2])) for x in (factors, pivots))
    items, rows = _items(out, max(len(factors), len(pivots)))
    flag = "T" if transposed else "N"
    if below == above == 1:
        for_each(
            "gttrs", out.dtype, len(items), flag, size, rows, *_diagonals(factors), pivots, items, size, 0
        )
    else:
        matrix = size, below, above, rows, factors, height, pivots
        for_each("gbtrs", out.dtype, len(items), flag, *matrix, items, size, 0)
    return out


def _diagonals(factors: Array) -> tuple[Array, ...]:
    """Return the lower, main and upper diagonals, and the second upper diagonal that pivoting fills."""
    return factors[:, 3], factors[:, 2], factors[:, 1, 1:], factors[:, 0]


def squared(x: Array, times: Array) -> Array | None:
    """Square each matrix as often as the int64 `times` says, or return None if they would need threads."""
    size = x.shape[-1]
    if size**3 >= tuning.parallel_products[0]:
        return None
    out = elementwise.copy(x)
    count = math.prod(x.shape[:-2])
    loop = ufunc_loop(np.matmul, *[x.dtype] * 3)[0]
    if out.size:
        times = elementwise.contiguous(times)
        tasks = tuning.task_count(out.size * size, count)
        previous = Scratch(uint8, size * size * x.itemsize)
        _square.run(tasks, address(out), times, previous, count, size, x.itemsize, tasks, loop)
    return out


@Kernel
def _square(
    task: int, out: int, times: ConstPointer, previous: Pointer,
    count: int, size: int, item: int, tasks: int, loop: int,
) -> None:  # fmt: skip
    """Square by NumPy's matmul loop, which takes three addresses, four sizes and nine strides."""
    words, length = on_stack(np.int64, 16), size * size * item
    words[3], words[4], words[5], words[6] = 1, size, size, size
    for k in range(3):
        words[7 + k], words[10 + 2 * k], words[11 + 2 * k] = 0, size * item, item
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        matrix = pointer(out + k * length, np.uint8)
        words[0], words[1], words[2] = address_of(previous), address_of(previous), address_of(matrix)
        for _ in range(times[k]):
            for i in range(length):
                previous[i] = matrix[i]
            call(loop, address_of(words), address_of(advance(words, 3)), address_of(advance(words, 7)), 0)


def _right_sides(a: Array, b: Array) -> Array:
    """Return a contiguous copy of `b` for each matrix, to be solved in place."""
    stack = shapes.broadcast("solve", a.shape[:-2], b.shape[:-2])
    return elementwise.assign(buffer_pool.empty(stack + b.shape[-2:], b.dtype), b)


def _items(out: Array, matrices: int) -> tuple[Array, Any]:
    """Return the right-hand sides as items for `for_each`, and the argument that counts those in one call."""
    if matrices == 1:
        return out.reshape((-1, out.shape[-1])), ITEM_COUNT
    return out.reshape((-1, *out.shape[-2:])), out.shape[-2]


def _flatten_stack(x: Array, stack: Shape) -> Array:
    """Merge `stack` into one leading axis, which has length 1 if all the matrices are the same."""
    if not any(size > 1 and stride for size, stride in zip(x.shape[:-2], x.strides, strict=False)):
        return x[(0,) * (x.ndim - 2)][None]
    x = np.broadcast_to(x, stack + x.shape[-2:])
    try:
        return x.reshape((-1, *x.shape[-2:]), copy=False)
    except ValueError:
        return elementwise.copy(x).reshape((-1, *x.shape[-2:]))


def _has_rows(x: Array) -> bool:
    """Whether BLAS can read the rows of these square matrices in place."""
    (down, across), size = x.strides[-2:], x.shape[-1]
    return size == 1 or (across == x.itemsize and down >= size * across and not down % across)
