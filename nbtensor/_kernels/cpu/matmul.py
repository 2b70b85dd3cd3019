"""Matrix products: the choice between our own kernels and NumPy's, which is cached for each layout."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, float32, float64, is_half
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import (
    elementwise,
    library_product,
    row_dots,
    statistics,
    tiled_product,
    tuning,
    vector_product,
)
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.cpu.tiled_product import FEW_ROWS
from nbtensor._kernels.scalar.fold import accumulator, summing
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._runtime import blas_threads, buffer_pool
from nbtensor._runtime.recorders import recorder, recorders
from nbtensor._runtime.thread_count import get_num_threads

FEW_VECTORS = 5  # up to this many vectors, dot products are faster than packing the matrix
NARROW = 8  # shorter result rows fill no register, and cost more to store than a few multiply-adds

# A route computes a product. It takes the two operands, the bias and the activation.
Route: TypeAlias = Callable[[Array, Array, Any, Any], Array]


class _Layout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def mT(self) -> _Layout:
        shape, strides = ((*own[:-2], own[-1], own[-2]) for own in self[:2])
        return _Layout(shape, strides, self.dtype)

    @property
    def is_dense(self) -> bool:
        dense = shapes.dense_strides(self.shape, self.dtype.itemsize)
        return all(n == 1 or own == wanted for n, own, wanted in zip(*self[:2], dense, strict=True))

    def has_unit_stride(self, dtype: DType) -> bool:
        """Whether the operand has this dtype and a unit stride along its rows or columns, as kernels need.

        The stride of an axis of size 1 proves nothing, since a batch axis may take its place.
        """
        (rows, columns), (down, across), size = self.shape[-2:], self.strides[-2:], self.dtype.itemsize
        by_rows = (across == size or columns == 1) and (rows == 1 or down >= columns * size)
        by_columns = rows > 1 and down == size and across >= rows * size
        return self.dtype == dtype and (by_rows or by_columns)


def matmul(
    a: Array, b: Array, dtype: DType, bias: Array | None = None, activation: Program | None = None
) -> Array:
    """Multiply stacks of matrices, add the vector `bias` to each row, and then apply `activation`."""
    threads, is_recorded = get_num_threads(), bool(recorders and recorder())
    route = _route(a.shape, a.strides, a.dtype, b.shape, b.strides, b.dtype, dtype, threads, is_recorded)
    return route(a, b, bias, activation)


@tuning.planner
def _route(*key: Any) -> Route:
    """Choose a product's route. The flat `key`, which `matmul` builds, is quicker to hash than layouts."""
    a = _Layout(*key[:3])
    b = _Layout(*key[3:6])
    dtype, threads, is_recorded = key[6:]
    if is_half(dtype):
        return lambda x, y, *rest: elementwise.copy(matmul(x, y, float32, *rest), dtype)
    shape = (*shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    depth, work = a.shape[-1], math.prod(shape) * a.shape[-1]
    is_large = work >= tuning.parallel_products[0]
    # BLAS matches us on one small matrix, but is slow on a stack, and wakes its threads for a long dot.
    min_work = tuning.small_size
    is_one_vector = math.prod(shape) > 1 and math.prod(shape) == max(shape[-2:])
    if is_one_vector:  # in a recording a launch is free, so enough work for two tasks will do
        min_work = 4 * tuning.task_size if is_recorded else tuning.parallel_products[0]
    is_worthwhile = depth > 1 and work > 0 and (is_large or work >= min_work)
    has_vector = 1 in shape[-2:] and a.dtype == b.dtype == dtype and dtype.kind == "f"
    if is_worthwhile and has_vector and (route := _by_vectors(a, b, shape, threads)):
        return route
    if len(a.shape) > 2 and len(b.shape) == 2 and a.is_dense:  # one large product is quicker than many
        rows = math.prod(shape[:-1]), depth
        return lambda x, y, *rest: matmul(x.reshape(rows), y, dtype, *rest).reshape(shape)
    if is_large and _suits_registers(a, b, dtype):
        return _in_registers(a, b, dtype, threads)
    if (is_large or is_worthwhile) and dtype.kind in "fiu" and shape[-2:] == (1, 1):
        return _with_epilogue(lambda x, y: _dot_products(x, y.mT, dtype))
    if is_large and dtype.kind == "f" and depth == 1:  # BLAS is slow at outer products
        product = formula("x * y + like(x, 0)", (a.dtype, b.dtype), dtype, dtype)
        return _with_epilogue(
            lambda x, y: elementwise.evaluate(product, [x, y], buffer_pool.empty(shape, dtype))
        )
    multiply = _with_epilogue(lambda x, y: library_product.multiply(x, y, dtype, shape, work))
    return _with_copies(
        multiply, None if a.has_unit_stride(dtype) else dtype, None if b.has_unit_stride(dtype) else dtype
    )


if hasattr(os, "register_at_fork"):  # a child must not inherit routes to Accelerate
    os.register_at_fork(after_in_child=tuning.forget_plans)


def _with_epilogue(multiply: Callable[[Array, Array], Array]) -> Route:
    """Turn a plain product into a route, by applying the bias and the activation in separate passes."""

    def route(a: Array, b: Array, bias: Array | None, activation: Program | None) -> Array:
        out = multiply(a, b)
        if bias is not None:
            elementwise.evaluate(formula("x + y", (out.dtype, bias.dtype), out.dtype), [out, bias], out)
        return out if activation is None else elementwise.evaluate(activation, [out], out)

    return route


def _with_copies(route: Route, left: DType | None, right: DType | None) -> Route:
    """Wrap `route` to take a contiguous copy of each operand for which a dtype is given."""
    if left is None and right is None:
        return route
    return lambda a, b, *rest: route(
        a if left is None else elementwise.copy(a, left),
        b if right is None else elementwise.copy(b, right),
        *rest,
    )


def _layout_after_copy(x: _Layout, dtype: DType | None) -> _Layout:
    """Return the layout that `_with_copies` leaves an operand with."""
    return x if dtype is None else _Layout(x.shape, shapes.dense_strides(x.shape, dtype.itemsize), dtype)


def _by_vectors(a: _Layout, b: _Layout, shape: Shape, threads: int) -> Route | None:
    """Return a route through `vector_product`, or None.

    A much smaller operand may be copied, if it lacks a unit stride along the inner dimension.
    """
    dtype = a.dtype
    for left, right in (
        (None, None),
        (dtype if 4 * a.size <= b.size else None, dtype if 4 * b.size <= a.size else None),
    ):
        layouts = _layout_after_copy(a, left)[:2], _layout_after_copy(b, right)[:2]
        if (multiply := vector_product.plan_product(layouts, shape, dtype, threads)) is not None:
            return _with_copies(_with_epilogue(multiply), left, right)
    return None


def _suits_registers(a: _Layout, b: _Layout, dtype: DType) -> bool:
    """Whether our register tiles should take the product instead of BLAS.

    BLAS has no half precision, and is slow when one side is short. Our threads can share its work only if we
    can limit it to one thread.
    """
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    if dtype.kind != "f" or depth == 1 or rows == columns == 1:
        return False
    if is_half((b if b.size >= a.size else a).dtype):
        return True
    if min(rows, columns) == 1:
        return _are_dots(a, b) or _are_dots(b.mT, a.mT)
    if columns < NARROW and depth < 4 * NARROW:
        return not blas_threads.can_limit()
    if min(rows, columns) <= FEW_ROWS:
        return True
    if (
        tuning.is_arm()
        and rows * depth * columns >= tuning.matrix_unit_work
        and blas_threads.has_accelerate()
    ):
        return False
    return tuning.tiles_match_blas() or not blas_threads.can_limit()


def _are_dots(a: _Layout, b: _Layout) -> bool:
    """Whether `a` is a few vectors, and the columns of `b` are long and contiguous."""
    is_few = len(a.shape) == len(b.shape) == 2 and a.shape[0] <= FEW_VECTORS
    return is_few and b.shape[0] >= 32 and b.strides[0] == b.dtype.itemsize


def _in_registers(a: _Layout, b: _Layout, dtype: DType, threads: int) -> Route:
    """Return a route through `tiled_product` or `row_dots`.

    Only the right operand can stay in half precision, or be read in place by a few rows. If the left one
    would gain more from that, the route computes the transposed product.
    """
    is_streamed = b.shape[-1] <= FEW_ROWS and a.strides[-2] == a.dtype.itemsize
    if a.size > b.size and (is_half(a.dtype) or is_streamed or _are_dots(b.mT, a.mT)):
        transposed = _in_registers(b.mT, a.mT, dtype, threads)
        return _with_epilogue(lambda x, y: elementwise.contiguous(transposed(y.mT, x.mT, None, None).mT))
    wanted = b.dtype if is_half(b.dtype) else dtype
    left, right = None if a.has_unit_stride(dtype) else dtype, None if b.has_unit_stride(wanted) else wanted
    a, b = _layout_after_copy(a, left), _layout_after_copy(b, right)
    if _are_dots(a, b):
        return _with_copies(_with_epilogue(row_dots.multiply), left if a.is_dense else dtype, right)
    return _with_copies(tiled_product.plan_product((a[:2], b[:2]), dtype, wanted, threads), left, right)


def chain_matmul(a: Array, b: Array, either: bool) -> Array:
    """Return `a @ b` in one float dtype, where a zero in `a` times NaN or infinity is zero.

    With `either`, so is a zero in `b`. Only operands that are not finite pay for this: their non-finite terms
    are summed separately, without BLAS.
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
    """Return the dot products of rows by a reduction, which takes any layout and makes no calls to BLAS."""
    wide = accumulator(dtype)
    fold = summing(formula("x * y", (a.dtype, b.dtype), wide, wide), "x", dtype)
    return reduce(fold, np.broadcast_arrays(a, b), (max(a.ndim, b.ndim) - 1,))
