"""Matrix products, by our own kernels where those are quicker, and else by NumPy and so, for floats, by BLAS.

After a product, BLAS's threads spin for about a tenth of a second, and halve the speed of the kernels
that follow. So what it gets of middling size is cut up and run on our own threads, one call on each.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array, DType, float32, float64, int64, is_half
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, row_dots, statistics, tiled_product, tuning
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.cpu.tiled_product import FEW_ROWS
from nbtensor._kernels.scalar.fold import accumulator, summing
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import blas_threads, buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.recorders import preparation, recorder
from nbtensor._runtime.thread_count import get_num_threads

# A record holds the three arrays' addresses, then these: what NumPy's loop takes, and the cut's strides.
SIZES, STRIDES, STEPS = 3, 7, 16

FEW_VECTORS = 5  # up to which dot products are quicker than packing the matrix
NARROW = 8  # shorter rows of the result fill no register, and storing them costs more than a few terms do
THIN = 256  # below this inner size, mirroring half a symmetric result costs more than computing it


def matmul(
    a: Array, b: Array, dtype: DType, bias: Array | None = None, activation: Program | None = None
) -> Array:
    """Of stacks of matrices. The vector `bias` is added to each row, and then `activation` is applied."""
    if is_half(dtype):
        return elementwise.copy(matmul(a, b, float32, bias, activation), dtype)
    shape = (*shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.ndim > b.ndim == 2 and a.flags.c_contiguous:  # one large product is quicker than many
        rows = a.reshape((math.prod(shape[:-1]), a.shape[-1]))
        return matmul(rows, b, dtype, bias, activation).reshape(shape)
    work = math.prod(shape) * a.shape[-1]
    if work >= tuning.shared_products[0] and _suits_registers(a, b, dtype):
        return _in_registers(a, b, dtype, bias, activation)
    return _finished(_by_library(a, b, dtype, shape, work), bias, activation)


def _finished(out: Array, bias: Array | None, activation: Program | None) -> Array:
    if bias is not None:
        elementwise.evaluate(formula("x + y", (out.dtype, bias.dtype), out.dtype), [out, bias], out)
    return out if activation is None else elementwise.evaluate(activation, [out], out)


def _suits_registers(a: Array, b: Array, dtype: DType) -> bool:
    """BLAS has no halves, and on any processor is slow when one side is short."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if dtype.kind != "f" or depth == 1 or rows == columns == 1:
        return False
    if is_half((b if b.size >= a.size else a).dtype):
        return True
    if min(rows, columns) == 1:
        return _are_dots(a, b) or _are_dots(b.mT, a.mT)
    if columns < NARROW and depth < 4 * NARROW:
        return False
    return min(rows, columns) <= FEW_ROWS or tuning.tiles_beat_blas()


def _are_dots(a: Array, b: Array) -> bool:
    """Whether `a` is a few vectors, and the columns of `b` are long runs in memory."""
    return a.ndim == b.ndim == 2 and len(a) <= FEW_VECTORS and len(b) >= 32 and b.strides[0] == b.itemsize


def _in_registers(a: Array, b: Array, dtype: DType, bias: Array | None, activation: Program | None) -> Array:
    """The right operand is the one that may stay in halves, and the one that a few rows stream past.

    If the left is better for that, this is the transpose of a smaller product.
    """
    is_streamed = b.shape[-1] <= FEW_ROWS and a.strides[-2] == a.itemsize
    if a.size > b.size and (is_half(a.dtype) or is_streamed or _are_dots(b.mT, a.mT)):
        return _finished(
            elementwise.contiguous(_in_registers(b.mT, a.mT, dtype, None, None).mT), bias, activation
        )
    a, b = _with_runs(a, dtype), _with_runs(b, b.dtype if is_half(b.dtype) else dtype)
    if _are_dots(a, b):
        return _finished(row_dots.multiply(elementwise.contiguous(a), b), bias, activation)
    if bias is not None and (bias.dtype != dtype or bias.strides != (dtype.itemsize,)):
        bias = elementwise.copy(bias, dtype)
    return tiled_product.multiply(a, b, bias, activation)


def _by_library(a: Array, b: Array, dtype: DType, shape: Shape, work: int) -> Array:
    if dtype.kind in "fiu" and work >= tuning.shared_products[0] and shape[-2:] == (1, 1):
        return _dot_products(a, b.mT, dtype)
    if dtype.kind == "f" and work >= tuning.shared_products[0] and a.shape[-1] == 1:  # BLAS is slow at these
        product = formula("x * y + like(x, 0)", (a.dtype, b.dtype), dtype, dtype)
        return elementwise.evaluate(product, [a, b], buffer_pool.empty(shape, dtype))
    a, b = _with_runs(a, dtype), _with_runs(b, dtype)
    if a.shape[-1] < THIN and address(a) == address(b):  # NumPy would take `a @ a.T` as symmetric
        b = elementwise.copy(b)
    out = buffer_pool.empty(shape, dtype)
    if work < tuning.shared_products[0] or (recorder() and work <= tuning.shared_products[1]):
        return quiet().run(np.matmul, a, b, out)
    stacks = _as_stacks(a, b, out) if dtype.kind == "f" and work <= tuning.shared_products[1] else None
    if recording := recorder():
        recording.refuse()  # BLAS's own threads serve these best, and a step in Python costs them nothing
    if stacks is None:
        with no_fork():
            return quiet().run(np.matmul, a, b, out)
    _prepare(dtype)
    most = max(1, min(get_num_threads(), work // tuning.product_task))
    with no_fork():
        blas_threads.borrow(lambda threads: _share(stacks, min(threads, most)))
    return out


def chain_matmul(a: Array, b: Array, either: bool) -> Array:
    """`a @ b` in one float dtype. A zero in `a`, or with `either` in `b` too, wins over NaN and infinity.

    Only operands that are not finite pay for that: their non-finite terms are summed apart, without BLAS.
    """
    dtype, out = a.dtype, matmul(a, b, a.dtype)
    suspects = [a, b] if either else [b]
    if out.size < sum(x.size for x in suspects):
        suspects = [out]
    if not out.size or all(map(statistics.is_within, suspects)):
        return out
    finite_part = formula("select(abs(x) < math.inf, x, like(x, 0))", (dtype,), dtype)
    out = matmul(elementwise.evaluate(finite_part, [a]), elementwise.evaluate(finite_part, [b]), dtype)
    term = f"{'chain_either' if either else 'chain'}(x, y)"
    terms = formula(f"select((abs(x) < math.inf) & (abs(y) < math.inf), 0.0, {term})", (dtype,) * 2, float64)
    factors = np.broadcast_arrays(a[..., None], b[..., None, :, :])
    rest = reduce(summing(terms, "x", dtype), factors, (out.ndim - 1,)).reshape(out.shape)
    return elementwise.evaluate(formula("x + y", (dtype,) * 2, dtype), [out, rest], out)


def _dot_products(a: Array, b: Array, dtype: DType) -> Array:
    """Of rows. As a reduction they take any layout, with no call to BLAS for each."""
    wide = accumulator(dtype)
    fold = summing(formula("x * y", (a.dtype, b.dtype), wide, wide), "x", dtype)
    return reduce(fold, np.broadcast_arrays(a, b), (max(a.ndim, b.ndim) - 1,))


def _as_stacks(a: Array, b: Array, out: Array) -> list[Array] | None:
    """With one leading axis. That may take a copy, but none is made of what is broadcast."""
    stack = out.shape[:-2]
    may_copy = None if a.shape[:-2] == b.shape[:-2] else False
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) if x.shape[:-2] != stack else x for x in (a, b))
    try:
        return [x.reshape((-1, *x.shape[-2:]), copy=may_copy) for x in (a, b, out)]
    except ValueError:
        return None


@preparation
def _prepare(dtype: DType) -> None:
    """Compile outside `in_use`: a fork waits for both, in no fixed order."""
    _share([np.ones((1, 1, 1), dtype) for _ in range(3)], 1)


def _share(stacks: list[Array], tasks: int) -> None:
    """Cut along the stack if it is long enough, and else along the longer side of the result."""
    a, b, out = stacks
    count, rows, columns = out.shape
    sizes, strides = (count, rows, a.shape[2], columns), [x.strides[0] for x in stacks]
    if count >= 4 * tasks:
        which, steps = 0, strides
    elif rows >= columns:
        which, steps = 1, [a.strides[1], 0, out.strides[1]]
    else:
        which, steps = 3, [0, b.strides[2], out.strides[2]]
    record = [
        *map(address, stacks),
        *sizes,
        *strides,
        *a.strides[1:],
        *b.strides[1:],
        *out.strides[1:],
        *steps,
    ]
    tasks = min(tasks, sizes[which])
    _multiply.run(
        tasks,
        np.array(record, int64),
        Scratch(int64, STRIDES),
        which,
        tasks,
        ufunc_loop(np.matmul, *[out.dtype] * 3)[0],
    )


@Kernel
def _multiply(task: int, record: Pointer, own: Pointer, which: int, tasks: int, loop: int) -> None:
    size = record[SIZES + which]
    start, stop = size * task // tasks, size * (task + 1) // tasks
    for k in range(STRIDES):
        own[k] = record[k] + start * record[STEPS + k] if k < SIZES else record[k]
    own[SIZES + which] = stop - start
    call(loop, address_of(own), address_of(advance(own, SIZES)), address_of(advance(record, STRIDES)), 0)


def _with_runs(x: Array, dtype: DType) -> Array:
    """`x` with adjacent elements in its rows or columns, which BLAS and our kernels both need.

    The stride of an axis of size 1 says nothing, since an axis of the stack may take its place.
    """
    (rows, columns), (down, across), size = x.shape[-2:], x.strides[-2:], x.itemsize
    by_rows = (across == size or columns == 1) and (rows == 1 or down >= columns * size)
    by_columns = rows > 1 and down == size and across >= rows * size
    return x if x.dtype == dtype and (by_rows or by_columns) else elementwise.copy(x, dtype)
