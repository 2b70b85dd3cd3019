"""Matrix products, which go to NumPy and so, for floats, to BLAS."""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import elementwise
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.kernel import address

THIN = 256  # below this inner size, mirroring half a symmetric result costs more than computing it


def matmul(a: Array, b: Array, dtype: DType) -> Array:
    """Of stacks of matrices."""
    a, b = _for_blas(a, dtype), _for_blas(b, dtype)
    if a.shape[-1] < THIN and address(a) == address(b):  # NumPy would take `a @ a.T` as symmetric
        b = elementwise.copy(b)
    stack = shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2])
    return quiet().run(np.matmul, a, b, buffer_pool.empty((*stack, a.shape[-2], b.shape[-1]), dtype))


def _for_blas(x: Array, dtype: DType) -> Array:
    """`x` with adjacent elements in its rows or columns, without which NumPy falls back to a plain loop."""
    if x.dtype == dtype:
        (rows, columns), (down, across), size = x.shape[-2:], x.strides[-2:], x.itemsize
        if (
            x.flags.forc
            or (across == size and down >= columns * size)
            or (down == size and across >= rows * size)
        ):
            return x
    return elementwise.copy(x, dtype)
