"""Products of a CSR matrix with dense ones. All arrays are contiguous, and the values have one dtype.

The pattern is memory that others can write, so each kernel checks it a block at a time, just ahead of its
work, and keeps nothing between calls. Each function gives None if the pattern is damaged.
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

TILE = 16  # columns whose sums stay in registers. Each narrower width has a kernel of its own
AHEAD = 8  # entries between asking memory for a dense row and using it
FETCHED_BYTES = 24  # in the narrowest dense row that is worth asking for
BLOCK = 64  # rows whose indices are checked together, and are then in cache
MOST_PIECES = 64
_CLEAR = np.zeros((), uint8)


def multiply(data: Array, indices: Array, indptr: Array, x: Array) -> Array | None:
    """`A @ x`. Tasks own whole rows, and add the entries of each in their stored order."""
    rows, (columns, width), count = len(indptr) - 1, x.shape, len(indices)
    out, flag = buffer_pool.empty((rows, width), x.dtype), elementwise.copy(_CLEAR)
    tasks = tuning.task_count((count + rows) * width, rows)
    tile = min(width or TILE, TILE)
    _gather(x.dtype, tile, tile == width).run(
        tasks, data, indices, indptr, x, out, flag, rows, columns, count, width, tasks
    )
    return out if is_clear(flag) else None


def multiply_transposed(data: Array, indices: Array, indptr: Array, x: Array, columns: int) -> Array | None:
    """`A.T @ x`. Pieces of the rows add into results of their own, which are then summed in order.

    A piece clears only the window of its result that it reaches, which for a banded matrix is small.
    """
    (rows, width), count = x.shape, len(indices)
    pieces, flag = _piece_count(count, columns, width), elementwise.copy(_CLEAR)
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
    """`x @ y.T`, at the stored entries alone."""
    (rows, width), count = x.shape, len(indices)
    out, flag = buffer_pool.empty((count,), x.dtype), elementwise.copy(_CLEAR)
    tasks = tuning.task_count(count * width + rows, rows)
    _sample(x.dtype, width == 1).run(
        tasks, indices, indptr, x, y, out, flag, rows, len(y), count, width, tasks
    )
    return out if is_clear(flag) else None


def _piece_count(count: int, columns: int, width: int) -> int:
    """A power of two that follows from the sizes alone, so the sums do not depend on the threads."""
    if count * width < 4 * tuning.task_size:
        return 1
    worthwhile = min(count * width // tuning.task_size, count // (tuning.sparse_piece * max(1, columns)))
    affordable = max(count, tuning.sparse_copies) // max(1, columns * width)
    return 1 << max(2, min(worthwhile, affordable, MOST_PIECES)).bit_length() - 1


@jitable
def _first_row(indptr: Pointer, rows: int, count: int, task: int, tasks: int) -> int:
    """Tasks get equal shares of rows and entries together. They cover every row, whatever `indptr` holds."""
    low, high, share = 0, rows, (rows + count) * task // tasks
    if task == 0 or task == tasks:
        return rows if task else 0
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indptr[middle] + middle < share else (low, middle)
    return low


@jitable
def _share(indptr: Pointer, rows: int, count: int, task: int, tasks: int) -> tuple[int, int]:
    return _first_row(indptr, rows, count, task, tasks), _first_row(indptr, rows, count, task + 1, tasks)


@jitable
def _reach(
    indices: Pointer, indptr: Pointer, first: int, last: int, rows: int, columns: int, count: int
) -> tuple[int, int]:
    """The least column in these rows and the one after the greatest. Damage makes that negative."""
    start, stop = indptr[first], indptr[last]
    is_damaged = indptr[0] != 0 or indptr[rows] != count or start < 0 or stop > count
    for row in range(first, last):
        is_damaged |= indptr[row + 1] < indptr[row]
    if is_damaged or start == stop:
        return 0, -np.int64(is_damaged)  # type: ignore[return-value]
    low = high = indices[start]
    for k in range(start, stop):
        low, high = min(low, indices[k]), max(high, indices[k])
    return np.int64(low), -1 if low < 0 or high >= columns else high + 1  # type: ignore[return-value]


@jitable
def _fetch_row(x: Pointer, indices: Pointer, k: int, count: int, width: int, size: int) -> None:
    """Start loading a constant `size` of bytes, of the row of `x` that a later entry needs."""
    start = address_of(advance(x, indices[min(k + AHEAD, count - 1)] * width))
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
    """Two sums, since one would wait on itself, and more would cost short rows another branch."""
    even = odd = zero
    while k + 1 < stop:
        even = _multiply_add(data[k], x[indices[k]], even)
        odd = _multiply_add(data[k + 1], x[indices[k + 1]], odd)
        k += 2
    return (_multiply_add(data[k], x[indices[k]], even) if k < stop else even) + odd


@kernel_family
def _gather(dtype: DType, tile: int, is_whole: bool) -> Function:
    """Sums stay in registers, a tile of columns at a time. The last tile may overlap the one before."""
    kind, zero, size = dtype.type, dtype.type(0), tile * dtype.itemsize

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
        last, end = _share(indptr, rows, count, task, tasks)
        sums, width = on_stack(kind, tile), tile if is_whole else width
        while last < end:
            first, last = last, min(last + BLOCK, end)
            if _reach(indices, indptr, first, last, rows, columns, count)[1] < 0:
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
                        if size >= FETCHED_BYTES:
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
    """`tile` is the width, whose factors then stay in registers, or 0 for any width."""
    kind, held, size = dtype.type, max(tile, 1), (tile or TILE) * dtype.itemsize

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
        last, end = _share(indptr, rows, count, task, tasks)
        factors, width, low, high = on_stack(kind, held), tile if tile else width, 0, 0
        own = advance(others, (task - 1) * columns * width) if task else out
        while last < end:
            first, last = last, min(last + BLOCK, end)
            least, most = _reach(indices, indptr, first, last, rows, columns, count)
            if most < 0:
                flag[0] = 1
                return
            if most:
                low, high = (low, high) if high else (least * width, least * width)
                _clear(own, least * width, low)
                _clear(own, high, most * width)
                low, high = min(low, least * width), max(high, most * width)
            for row in range(first, last):
                source = advance(x, row * width)
                for j in range(tile):
                    factors[j] = source[j]
                k, stop = np.int64(indptr[row]), np.int64(indptr[row + 1])
                while k < stop:
                    if size >= FETCHED_BYTES:
                        _fetch_row(own, indices, k, count, width, size)
                    value, target = data[k], advance(own, indices[k] * width)
                    for j in range(width):
                        target[j] = _multiply_add(value, factors[j] if tile else source[j], target[j])
                    k += 1
        windows[2 * task], windows[2 * task + 1] = low, high

    return run


@Kernel
def _merge(
    task: int, out: Pointer, others: ConstPointer, windows: ConstPointer, size: int, pieces: int, tasks: int
) -> None:
    start, stop = size * task // tasks, size * (task + 1) // tasks
    _clear(out, start, min(stop, windows[0]))
    _clear(out, max(start, windows[1]), stop)
    for piece in range(1, pieces):
        own = advance(others, (piece - 1) * size)
        for k in range(max(start, windows[2 * piece]), min(stop, windows[2 * piece + 1])):
            out[k] += own[k]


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
        last, end = _share(indptr, rows, count, task, tasks)
        while last < end:
            first, last = last, min(last + BLOCK, end)
            if _reach(indices, indptr, first, last, rows, columns, count)[1] < 0:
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
