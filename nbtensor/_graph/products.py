"""Lowering a matrix product: to a `MATMUL` step if that pays, and otherwise to a sum that can be fused."""

from __future__ import annotations

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import DType, float32
from nbtensor._base.windows import Window
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import Kind, Symbol, window_of
from nbtensor._kernels.layout import axes_of, coalesce
from nbtensor._kernels.scalar.fold import accumulator, summing
from nbtensor._kernels.scalar.program import formula

MAX_FUSED_PRODUCT = 512  # multiply-adds in one product, up to which a BLAS call costs more than they do


def product(graph: Builder, a: Symbol, b: Symbol, dtype: DType) -> Symbol | None:
    """Return the batched product of `a` and `b`, or None to leave it to a call of the library's kernel."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    shape = (*shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2]), rows, columns)
    # A matrix that comes from a broadcast, times a vector, is fused so that the matrix is never stored.
    is_broadcast_matvec = (a.is_expanded and columns == 1) or (b.is_expanded and rows == 1)
    if dtype.kind != "b" and (
        rows * depth * columns <= MAX_FUSED_PRODUCT
        or depth == 1
        or rows == columns == 1
        or is_broadcast_matvec
    ):
        left = graph.with_window(a, lambda w: Window(w.offset, (*w.shape, 1), (*w.strides, 0)))
        right = graph.with_window(b, _with_row_axis)
        # A single float32 product rounds the same with or without a wider accumulator.
        wide = dtype if depth == 1 and dtype == float32 else accumulator(dtype)
        terms = formula("x * y", (a.dtype, b.dtype), wide, wide)
        total = graph.fold(summing(terms, "x", dtype), [left, right], (len(shape) - 1,))
        return graph.view(total, Window.whole(shape))
    if not dtypes.is_float(dtype) or is_cuda(a.device):
        return None
    if dtypes.is_half(dtype):
        single = product(graph, a, b, float32)
        return single and graph.copy(single, dtype)
    # The larger operand may stay in half precision, since the kernel widens it as it goes.
    larger = max(b, a, key=lambda x: x.size)
    operands = [
        _for_blas(graph, x, x.dtype if x is larger and dtypes.is_half(x.dtype) else dtype) for x in (a, b)
    ]
    # The batch axes must merge into one.
    stacks = [window_of(x).broadcast((*shape[:-2], *x.shape[-2:])) for x in operands]
    if len(coalesce(axes_of(shape[:-2], tuple((w.shape[:-2], w.strides[:-2]) for w in stacks)))) > 1:
        return None
    return graph.interned(Kind.MATMUL, shape, dtype, operands, None)


def _with_row_axis(window: Window) -> Window:
    """Insert an axis of size 1 before the last two."""
    offset, shape, strides = window
    return Window(offset, (*shape[:-2], 1, *shape[-2:]), (*strides[:-2], 0, *strides[-2:]))


def _for_blas(graph: Builder, x: Symbol, dtype: DType) -> Symbol:
    """Return `x` as `dtype` with contiguous rows or columns, copying it if necessary."""
    (rows, columns), (down, across) = x.shape[-2:], window_of(x).strides[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    by_columns = (down == 1 or rows == 1) and (across >= rows or columns == 1)
    return x if x.dtype == dtype and (by_rows or by_columns) else graph.copy(x, dtype)
