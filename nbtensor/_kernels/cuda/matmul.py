"""Matrix products. Floats and complex numbers go to cuBLAS, and integers, which it lacks, to a reduction."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, bool_, float64, is_half
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.reduce import reduce
from nbtensor._kernels.layout import axes_of, coalesce
from nbtensor._kernels.scalar.fold import accumulator, summing
from nbtensor._kernels.scalar.program import cast, formula, in_memory, scalar_function
from nbtensor._runtime.cuda.blas import Matrices
from nbtensor._runtime.cuda.intrinsics import block_index, registers, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import pointer
from nbtensor._runtime.jit import Function

MAX_CUBLAS_SIZE = 2**31 - 1


def matmul(a: DeviceArray, b: DeviceArray, dtype: DType, bias: DeviceArray | None = None) -> DeviceArray:
    """The batched product `a @ b` in `dtype`. `bias` is a vector that is added to each row."""
    if bias is not None:
        out = matmul(a, b, dtype)
        return elementwise.evaluate(formula("x + y", (dtype, bias.dtype), dtype), [out, bias], out)
    stack = shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2])
    rows, depth, columns = *a.shape[-2:], b.shape[-1]
    shape, count = (*stack, rows, columns), math.prod(stack)
    if not math.prod(shape) * depth:
        return elementwise.filled(a.gpu, shape, 0, dtype)
    if dtype.kind in "iub" or max(rows, depth, columns, count) > MAX_CUBLAS_SIZE:
        fold = summing(formula("x * y", (a.dtype, b.dtype), accumulator(dtype), dtype), "x", dtype)
        factors = a[..., None].broadcast((*stack, rows, depth, columns)), b[..., None, :, :]
        return reduce(fold, factors, (len(stack) + 1,)).reshape(shape)
    step = tuning.ceil_div(tuning.upcast_elements, depth)
    if b.ndim == 2 and b.dtype != dtype and is_half(b.dtype) and columns > step:  # widen `b` in chunks
        out = a.gpu.empty(shape, dtype)
        for start in range(0, columns, step):
            elementwise.assign(out[..., start : start + step], matmul(a, b[:, start : start + step], dtype))
        return out
    a, b = (x if x.dtype == dtype else elementwise.copy(x, dtype) for x in (a, b))
    # One large product is quicker than many small ones.
    if b.ndim == 2 and a.c_contiguous and count * rows <= MAX_CUBLAS_SIZE:
        a, stack, rows, count = a.reshape((count * rows, depth)), (), count * rows, 1
    out = a.gpu.empty((count, rows, columns), dtype)
    a.gpu.multiply(_matrices(a, stack, depth), _matrices(b, stack, depth), out)
    return out.reshape(shape)


def chain_matmul(a: DeviceArray, b: DeviceArray, either: bool) -> DeviceArray:
    """`a @ b` in one float dtype, where a zero in `a`, or with `either` in `b` too, cancels NaN and infinity.

    A second kernel recomputes each NaN of the plain product, so the host need not synchronize to look for
    one.
    """
    out = matmul(a, b, a.dtype)
    if out.size and a.shape[-1]:
        layouts = tuple((x.shape, x.strides) for x in (a[..., :1], b[..., :1, :]))
        table = table_for(a.gpu, coalesce(axes_of(out.shape, layouts)), 2)
        arguments = out.size, table, out, a, b, a.strides[-1], b.strides[-2], a.shape[-1]
        _recompute_nan(a.dtype, either).run(a.gpu, tuning.ceil_div(out.size, THREADS), *arguments)
    return out


@kernel_family
def _recompute_nan(dtype: DType, either: bool) -> Function:
    item, locate = in_memory(dtype).type, locator(2, 1)
    term = scalar_function(
        formula(f"{'chain_either' if either else 'chain'}(x, y)", (dtype,) * 2, float64, float64)
    )
    is_nan = scalar_function(formula("x != x", (dtype,), bool_))
    narrow = scalar_function(cast(float64, dtype))

    def run(size: int, table: int, out: int, a: int, b: int, across: int, down: int, depth: int) -> None:
        i, at = block_index() * THREADS + thread_index(), registers(np.int64, 2)
        if i < size and is_nan(pointer(out, item)[i]):
            locate(table, i, 0, size - 1, at)
            total = 0.0
            for k in range(depth):
                total += term(
                    pointer(a + at[0] + k * across, item)[0], pointer(b + at[1] + k * down, item)[0]
                )
            pointer(out, item)[i] = narrow(total)

    return run


def _matrices(x: DeviceArray, stack: Shape, depth: int) -> Matrices:
    """`x` broadcast to the batch shape `stack`, and copied only if cuBLAS cannot read its strides."""
    rows, columns = x.shape[-2:]
    down, across = (stride // x.itemsize for stride in x.strides[-2:])
    if (across == 1 or columns == 1) and (rows == 1 or columns <= down <= MAX_CUBLAS_SIZE):
        transposed, pitch = False, down if rows > 1 else columns
    elif (down == 1 or rows == 1) and (columns == 1 or rows <= across <= MAX_CUBLAS_SIZE):
        transposed, pitch = True, across if columns > 1 else rows
    else:
        return _matrices(elementwise.copy(x), stack, depth)
    steps = coalesce(axes_of(stack, ((x.shape[:-2], x.strides[:-2]),)))
    if len(steps) > 1 or (steps and steps[0].strides[0] < 0):
        return _matrices(elementwise.copy(x.broadcast((*stack, rows, columns))), stack, depth)
    return Matrices(x, transposed, pitch, steps[0].strides[0] // x.itemsize if steps else 0, depth)
