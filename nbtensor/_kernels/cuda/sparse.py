"""Products of a CSR matrix with dense matrices, with a thread for each element of the result.

Each function returns None if the matrix's indices are invalid.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, int64, uint8
from nbtensor._kernels.cuda import elementwise, sort, tuning
from nbtensor._kernels.recording import is_clear
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function, Pointer, jitable


def multiply(
    data: DeviceArray, indices: DeviceArray, indptr: DeviceArray, x: DeviceArray
) -> DeviceArray | None:
    """`A @ x`."""
    if not _is_valid(indices, indptr, len(x)):
        return None
    out = x.gpu.empty((len(indptr) - 1, x.shape[1]), x.dtype)
    return _launch_over(
        out, _by_rows(x.dtype, indices.dtype, indptr.dtype), data, indices, indptr, x, x.shape[1]
    )


def multiply_transposed(
    data: DeviceArray, indices: DeviceArray, indptr: DeviceArray, x: DeviceArray, columns: int
) -> DeviceArray | None:
    """`A.T @ x`. A stable sort brings the entries of each column together, so there are no atomics."""
    if not _is_valid(indices, indptr, columns):
        return None
    keys, order = sort.with_order(elementwise.contiguous(indices, int64), tuning.ceil_log2(columns))
    out, rows = x.gpu.empty((columns, x.shape[1]), x.dtype), _rows_of(indptr, len(indices))
    return _launch_over(out, _by_columns(x.dtype), data, keys, order, rows, x, len(indices), x.shape[1])


def sample(indices: DeviceArray, indptr: DeviceArray, x: DeviceArray, y: DeviceArray) -> DeviceArray | None:
    """`x @ y.T`, at the stored entries only (SDDMM)."""
    if not _is_valid(indices, indptr, len(y)):
        return None
    out, rows = x.gpu.empty(indices.shape, x.dtype), _rows_of(indptr, len(indices))
    return _launch_over(out, _dots(x.dtype, indices.dtype), indices, rows, x, y, x.shape[1])


def _launch_over(out: DeviceArray, kernel: CudaKernel, *arguments: DeviceArray | int) -> DeviceArray:
    """Launch `kernel` with a thread for each element of `out`, and return that."""
    if out.size:
        kernel.run(out.gpu, tuning.ceil_div(out.size, THREADS), out, out.size, *arguments)
    return out


def _is_valid(indices: DeviceArray, indptr: DeviceArray, columns: int) -> bool:
    flag, rows, count = elementwise.filled(indptr.gpu, (), 0, uint8), len(indptr) - 1, len(indices)
    _validate(indices.dtype, indptr.dtype).run(
        flag.gpu, tuning.ceil_div(max(rows, count, 1), THREADS), flag, indices, indptr, rows, columns, count
    )
    return is_clear(flag)


def _rows_of(indptr: DeviceArray, count: int) -> DeviceArray:
    """The row of each entry."""
    return _launch_over(indptr.gpu.empty((count,), int64), _row_numbers(indptr.dtype), indptr, len(indptr))


@jitable
def _count_below(ascending: Pointer, size: int, value: int) -> int:
    """How many of the sorted elements are less than `value`, by binary search."""
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low


@kernel_family
def _validate(index_dtype: DType, bound_dtype: DType) -> Function:
    index, bound = index_dtype.type, bound_dtype.type

    def run(flag: int, indices: int, indptr: int, rows: int, columns: int, count: int) -> None:
        k, bounds = block_index() * THREADS + thread_index(), pointer(indptr, bound)
        if (
            (k == 0 and (bounds[0] != 0 or bounds[rows] != count))
            or (k < rows and bounds[k] > bounds[k + 1])
            or (k < count and not 0 <= pointer(indices, index)[k] < columns)
        ):
            pointer(flag, np.uint8)[0] = 1

    return run


@kernel_family
def _row_numbers(bound_dtype: DType) -> Function:
    bound = bound_dtype.type

    def run(out: int, size: int, indptr: int, length: int) -> None:
        k = block_index() * THREADS + thread_index()
        if k < size:
            pointer(out, np.int64)[k] = _count_below(pointer(indptr, bound), length, k + 1) - 1

    return run


@kernel_family
def _by_rows(dtype: DType, index_dtype: DType, bound_dtype: DType) -> Function:
    kind, index, bound, zero = dtype.type, index_dtype.type, bound_dtype.type, dtype.type(0)

    def run(out: int, size: int, data: int, indices: int, indptr: int, x: int, width: int) -> None:
        k = block_index() * THREADS + thread_index()
        if k < size:
            row, total, bounds = k // width, zero, pointer(indptr, bound)
            for entry in range(bounds[row], bounds[row + 1]):
                column = pointer(indices, index)[entry]
                total += pointer(data, kind)[entry] * pointer(x, kind)[(column - row) * width + k]
            pointer(out, kind)[k] = total

    return run


@kernel_family
def _by_columns(dtype: DType) -> Function:
    kind, zero = dtype.type, dtype.type(0)

    def run(
        out: int, size: int, data: int, keys: int, order: int, rows: int, x: int, count: int, width: int
    ) -> None:
        k = block_index() * THREADS + thread_index()
        if k < size:
            column, total, columns = k // width, zero, pointer(keys, np.int64)
            for place in range(
                _count_below(columns, count, column), _count_below(columns, count, column + 1)
            ):
                entry = pointer(order, np.int64)[place]
                row = pointer(rows, np.int64)[entry]
                total += pointer(data, kind)[entry] * pointer(x, kind)[(row - column) * width + k]
            pointer(out, kind)[k] = total

    return run


@kernel_family
def _dots(dtype: DType, index_dtype: DType) -> Function:
    kind, index, zero = dtype.type, index_dtype.type, dtype.type(0)

    def run(out: int, size: int, indices: int, rows: int, x: int, y: int, width: int) -> None:
        k = block_index() * THREADS + thread_index()
        if k < size:
            total, row, column = zero, pointer(rows, np.int64)[k], pointer(indices, index)[k]
            for j in range(width):
                total += pointer(x, kind)[row * width + j] * pointer(y, kind)[column * width + j]
            pointer(out, kind)[k] = total

    return run
