"""`c += a @ b` on any strides, for compiled loops to call. It uses BLAS where the size and layout allow."""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import DType
from nbtensor._kernels.cpu.fortran import MAX_INTEGER, routine
from nbtensor._runtime.hints import scalar_code
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, call, like, on_stack, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.native import direct

MIN_BLAS_WORK = 256  # with fewer multiplications, a call to BLAS costs more than it saves

NOT_TRANSPOSED, TRANSPOSED = ord("N"), ord("T")


@functools.cache
def addresses(dtype: DType) -> tuple[int, int, int]:
    """Return the addresses of the function, and of the `gemm` and `gemv` that are its first two arguments."""
    return _added_product(dtype), routine("gemm", dtype), routine("gemv", dtype)


@jitable
def _leading_dimension(rows: int, columns: int, down: int, across: int) -> int:
    """Return a matrix's leading dimension if BLAS can read it as column-major, and otherwise 0."""
    distance = rows if columns == 1 else across
    return distance if (down == 1 or rows == 1) and rows <= distance and distance <= MAX_INTEGER else 0


@jitable
def _by_loops(
    m: int, k: int, a: Pointer, down: int, across: int, x: Pointer, step: int, y: Pointer, y_step: int
) -> None:
    """Add `a @ x` to `y` without BLAS, for an `m` by `k` matrix."""
    if down == 1 and y_step == 1 and m > 1:
        for j in range(k):
            factor = x[j * step]
            for i in range(m):
                y[i] += a[j * across + i] * factor
    else:
        for i in range(m):
            total = like(a[0], 0)
            for j in range(k):
                total = add_in_any_order(total, a[i * down + j * across] * x[j * step])
            y[i * y_step] += total


@direct
def _added_product(dtype: DType) -> Function:
    scalar = dtype.type

    def product(
        gemm: int, gemv: int, m: int, n: int, k: int,
        a: int, a0: int, a1: int, b: int, b0: int, b1: int, c: int, c0: int, c1: int,
    ) -> None:  # fmt: skip
        """Add an `m` by `k` matrix times a `k` by `n` one to `c`. Each has two strides, in elements."""
        if m == 0 or n == 0 or k == 0:
            return
        if m == 1 or (c1 == 1 and n > 1):  # BLAS is column-major, so compute the transpose
            m, n, a, a0, a1, b, b0, b1, c0, c1 = n, m, b, b1, b0, a, a1, a0, c1, c0
        words, one = on_stack(np.int32, 8), on_stack(scalar, 1)
        flags, at, unit = on_stack(np.uint8, 2), address_of(words), address_of(one)
        left, right, one[0] = _leading_dimension(m, k, a0, a1), _leading_dimension(k, n, b0, b1), 1
        flags[0], flags[1] = NOT_TRANSPOSED if left else TRANSPOSED, NOT_TRANSPOSED if right else TRANSPOSED
        # Fortran takes these by address: the three sizes, three leading dimensions, and `gemv`'s two strides.
        words[0], words[1], words[2] = m, n, k
        words[3], words[4] = (
            max(left, _leading_dimension(k, m, a1, a0) * (left == 0)),
            max(right, _leading_dimension(n, k, b1, b0) * (right == 0)),
        )
        words[5], words[6], words[7] = _leading_dimension(m, n, c0, c1), b0, c0
        use_blas = m * n * k >= MIN_BLAS_WORK and k > 1 and max(max(m, n), k) <= MAX_INTEGER and words[3] != 0
        if use_blas and n == 1 and min(b0, c0) > 0 and max(b0, c0) <= MAX_INTEGER:
            rows, columns = at if left else at + 8, at + 8 if left else at
            call(gemv, address_of(flags), rows, columns, unit, a, at + 12, b, at + 24, unit, c, at + 28)
        elif use_blas and words[4] != 0 and words[5] != 0:
            first = address_of(flags)
            call(gemm, first, first + 1, at, at + 4, at + 8, unit, a, at + 12, b, at + 16, unit, c, at + 20)
        else:
            for j in range(n):
                x, y = advance(pointer(b, scalar), j * b1), advance(pointer(c, scalar), j * c1)
                _by_loops(m, k, pointer(a, scalar), a0, a1, x, b0, y, c0)

    return scalar_code(product)
