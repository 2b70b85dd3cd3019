"""Products of a CSR matrix with dense ones. All arrays are contiguous, and the values have one dtype.

Other code can write to the index arrays, so each kernel validates them a block at a time, just before using
them, and caches nothing between calls. Each function returns None if they are invalid.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.recording import is_clear
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import add_in_any_order, address_of, advance, fma, on_stack, prefetch
from nbtensor._runtime.jit import ConstPointer, Function, Pointer, Scalar, by_kind, jitable
from nbtensor._runtime.kernel import Kernel, kernel_family
from nbtensor._runtime.thread_count import get_num_threads

TILE = 16  # columns whose sums stay in registers; each narrower width has a kernel of its own
PREFETCH_DISTANCE = 8  # in stored entries
MIN_PREFETCHED_ROW = 24  # the narrowest dense row that is worth prefetching
BLOCK = 64  # rows whose indices are checked together, and are then in cache
MAX_PIECES = 64  # more would use more threads, and more memory for copies of a transposed product
_CLEAR_FLAG = np.zeros((), uint8)


def multiply(data: Array, indices: Array, indptr: Array, x: Array) -> Array | None:
    """Return `A @ x`. Tasks own whole rows, and add each row's entries in their stored order."""
    rows = len(indptr) - 1
    columns, width = x.shape
    count = len(indices)
    out, flag = buffer_pool.empty((rows, width), x.dtype), elementwise.copy(_CLEAR_FLAG)
    tasks = tuning.task_count((count + rows) * width, rows)
    tile = min(width or TILE, TILE)
    _gather(x.dtype, tile, tile == width).run(
        tasks, data, indices, indptr, x, out, flag, rows, columns, count, width, tasks
    )
    return out if is_clear(flag) else None


def multiply_transposed(data: Array, indices: Array, indptr: Array, x: Array, columns: int) -> Array | None:
    """Return `A.T @ x`. Each piece of the rows accumulates its own result, and those are summed in order.

    A piece zeroes only the window of its result that it reaches, which is small for a banded matrix.
    """
    (rows, width), count = x.shape, len(indices)
    pieces, flag = _piece_count(count, columns, width), elementwise.copy(_CLEAR_FLAG)
    out, others = (buffer_pool.empty((n * columns, width), x.dtype) for n in (1, pieces - 1))
    windows = buffer_pool.empty((pieces, 2), int64)
    _scatter(x.dtype, width if width < TILE else 0).run(
        pieces, data, indices, indptr, x, out, others, windows, flag, rows, columns, count, width, pieces
    )
    if not is_clear(flag):
        return None
    tasks = tuning.task_count(out.size, get_num_threads() * 4)
    _merge.run(tasks, out, others, windows, out.size, pieces, tasks)
    return out


def sample(indices: Array, indptr: Array, x: Array, y: Array) -> Array | None:
    """Return `x @ y.T` at the stored entries only (SDDMM)."""
    (rows, width), count = x.shape, len(indices)
    out, flag = buffer_pool.empty((count,), x.dtype), elementwise.copy(_CLEAR_FLAG)
    tasks = tuning.task_count(count * width + rows, rows)
    _sample(x.dtype, width == 1).run(
        tasks, indices, indptr, x, y, out, flag, rows, len(y), count, width, tasks
    )
    return out if is_clear(flag) else None


def _piece_count(count: int, columns: int, width: int) -> int:
    """Return the pieces of a transposed product: a power of two that does not depend on the thread count."""
    if count * width < 4 * tuning.task_size:
        return 1
    worthwhile = min(count * width // tuning.task_size, count // (tuning.sparse_piece * max(1, columns)))
    affordable = max(count, tuning.sparse_copies) // max(1, columns * width)
    pieces = max(2, min(worthwhile, affordable, MAX_PIECES))
    return 1 << (pieces.bit_length() - 1)


@jitable
def _first_row(indptr: Pointer, rows: int, count: int, task: int, tasks: int) -> int:
    """Return a task's first row, balancing rows plus entries.

    Tasks cover every row, whatever `indptr` holds.
    """
    low, high, share = 0, rows, (rows + count) * task // tasks
    if task == 0 or task == tasks:
        return rows if task else 0
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indptr[middle] + middle < share else (low, middle)
    return low


@jitable
def _row_range(indptr: Pointer, rows: int, count: int, task: int, tasks: int) -> tuple[int, int]:
    return _first_row(indptr, rows, count, task, tasks), _first_row(indptr, rows, count, task + 1, tasks)


@jitable
def _column_range(
    indices: Pointer, indptr: Pointer, first: int, last: int, rows: int, columns: int, count: int
) -> tuple[int, int]:
    """Return these rows' lowest column and one past their highest, which is negative if invalid."""
    start, stop = indptr[first], indptr[last]
    is_invalid = indptr[0] != 0 or indptr[rows] != count or start < 0 or stop > count
    for row in range(first, last):
        is_invalid |= indptr[row + 1] < indptr[row]
    if is_invalid or start == stop:
        return 0, -np.int64(is_invalid)  # type: ignore[return-value]
    low = high = indices[start]
    for k in range(start, stop):
        low, high = min(low, indices[k]), max(high, indices[k])
    return np.int64(low), -1 if low < 0 or high >= columns else high + 1  # type: ignore[return-value]


@jitable
def _fetch_row(x: Pointer, indices: Pointer, k: int, count: int, width: int, size: int) -> None:
    """Prefetch `size` bytes, a constant, of the row of `x` that a later entry needs."""
    start = address_of(advance(x, indices[min(k + PREFETCH_DISTANCE, count - 1)] * width))
    for line in range((size + LINE - 1) // LINE):
        prefetch(start + line * LINE)
    prefetch(start + size - 1)


@jitable
def _fused(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return fma(a, b, c)


@jitable
def _unfused(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return a * b + c


_multiply_add = by_kind(f=_fused, ic=_unfused)


@jitable
def _row_product(data: Pointer, indices: Pointer, x: Pointer, k: int, stop: int, zero: Scalar) -> Scalar:
    """Return a row times a vector. Two accumulators hide the latency; more would cost short rows a branch."""
    even = odd = zero
    while k + 1 < stop:
        even = _multiply_add(data[k], x[indices[k]], even)
        odd = _multiply_add(data[k + 1], x[indices[k + 1]], odd)
        k += 2
    return (_multiply_add(data[k], x[indices[k]], even) if k < stop else even) + odd


@kernel_family
def _gather(dtype: DType, tile: int, is_whole: bool) -> Function:
    """Return the kernel of `multiply`, which keeps the sums of `tile` columns in registers.

    The last tile may overlap the one before. `is_whole` means that one tile is the whole width.
    """
    kind = dtype.type
    zero = dtype.type(0)
    size = tile * dtype.itemsize

    def run(
        task: int,
        data: ConstPointer,
        indices: ConstPointer,
        indptr: ConstPointer,
        x: ConstPointer,
        out: Pointer,
        flag: Pointer,
        rows: int,
        columns: int,
        count: int,
        width: int,
        tasks: int,
    ) -> None:
        last, end = _row_range(indptr, rows, count, task, tasks)
        sums, width = on_stack(kind, tile), tile if is_whole else width
        while last < end:
            first, last = last, min(last + BLOCK, end)
            if _column_range(indices, indptr, first, last, rows, columns, count)[1] < 0:
                flag[0] = 1
                return
            for row in range(first, last):
                start, stop = np.int64(indptr[row]), np.int64(indptr[row + 1])
                if tile == 1:
                    out[row] = _row_product(data, indices, x, start, stop, zero)
                    continue
                for part in range((width + tile - 1) // tile):
                    offset = min(part * tile, width - tile)
                    for j in range(tile):
                        sums[j] = zero
                    for k in range(start, stop):
                        if size >= MIN_PREFETCHED_ROW:
                            _fetch_row(advance(x, offset), indices, k, count, width, size)
                        value, source = data[k], advance(x, indices[k] * width + offset)
                        for j in range(tile):
                            sums[j] = _multiply_add(value, source[j], sums[j])
                    for j in range(tile):
                        out[row * width + offset + j] = sums[j]

    return run


@jitable
def _clear(x: Pointer, start: int, stop: int) -> None:
    for k in range(start, stop):
        x[k] = 0


@kernel_family
def _scatter(dtype: DType, tile: int) -> Function:
    """Return the kernel of `multiply_transposed`.

    `tile` is the width of `x`, whose row then stays in registers, or 0 to take any width.
    """
    kind = dtype.type
    held = max(tile, 1)
    size = (tile or TILE) * dtype.itemsize

    def run(
        task: int,
        data: ConstPointer,
        indices: ConstPointer,
        indptr: ConstPointer,
        x: ConstPointer,
        out: Pointer,
        others: Pointer,
        windows: Pointer,
        flag: Pointer,
        rows: int,
        columns: int,
        count: int,
        width: int,
        tasks: int,
    ) -> None:
        last, end = _row_range(indptr, rows, count, task, tasks)
        factors, width, low, high = on_stack(kind, held), tile if tile else width, 0, 0
        partial = advance(others, (task - 1) * columns * width) if task else out
        while last < end:
            first, last = last, min(last + BLOCK, end)
            least, most = _column_range(indices, indptr, first, last, rows, columns, count)
            if most < 0:
                flag[0] = 1
                return
            if most:
                low, high = (low, high) if high else (least * width, least * width)
                _clear(partial, least * width, low)
                _clear(partial, high, most * width)
                low, high = min(low, least * width), max(high, most * width)
            for row in range(first, last):
                source = advance(x, row * width)
                for j in range(tile):
                    factors[j] = source[j]
                k, stop = np.int64(indptr[row]), np.int64(indptr[row + 1])
                while k < stop:
                    if size >= MIN_PREFETCHED_ROW:
                        _fetch_row(partial, indices, k, count, width, size)
                    value, target = data[k], advance(partial, indices[k] * width)
                    for j in range(width):
                        target[j] = _multiply_add(value, factors[j] if tile else source[j], target[j])
                    k += 1
        windows[2 * task], windows[2 * task + 1] = low, high

    return run


@Kernel
def _merge(
    task: int, out: Pointer, others: ConstPointer, windows: ConstPointer, size: int, pieces: int, tasks: int
) -> None:
    """Add each later piece's window to the first piece's result, which is zeroed outside its own window."""
    start, stop = size * task // tasks, size * (task + 1) // tasks
    _clear(out, start, min(stop, windows[0]))
    _clear(out, max(start, windows[1]), stop)
    for piece in range(1, pieces):
        partial = advance(others, (piece - 1) * size)
        for k in range(max(start, windows[2 * piece]), min(stop, windows[2 * piece + 1])):
            out[k] += partial[k]


@jitable
def _add_in_order(a: Scalar, b: Scalar) -> Scalar:
    return a + b


@kernel_family
def _sample(dtype: DType, is_vector: bool) -> Function:
    zero, size = dtype.type(0), TILE * dtype.itemsize
    add = add_in_any_order if dtype.kind == "f" else _add_in_order

    def run(
        task: int,
        indices: ConstPointer,
        indptr: ConstPointer,
        x: ConstPointer,
        y: ConstPointer,
        out: Pointer,
        flag: Pointer,
        rows: int,
        columns: int,
        count: int,
        width: int,
        tasks: int,
    ) -> None:
        last, end = _row_range(indptr, rows, count, task, tasks)
        while last < end:
            first, last = last, min(last + BLOCK, end)
            if _column_range(indices, indptr, first, last, rows, columns, count)[1] < 0:
                flag[0] = 1
                return
            for row in range(first, last):
                for k in range(indptr[row], indptr[row + 1]):
                    if is_vector:
                        out[k] = x[row] * y[indices[k]]
                        continue
                    _fetch_row(y, indices, k, count, width, size)
                    total, left, right = zero, advance(x, row * width), advance(y, indices[k] * width)
                    for j in range(width):
                        total = add(total, left[j] * right[j])
                    out[k] = total

    return run
