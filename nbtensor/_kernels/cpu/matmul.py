"""Matrix products, which go to NumPy and so, for floats, to BLAS.

After a product, BLAS's threads spin for about a tenth of a second, and halve the speed of the kernels
that follow. So products of middling size are cut up and run on our own threads, one BLAS call on each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._runtime import blas_threads, buffer_pool, thread_pool
from nbtensor._runtime.kernel import address
from nbtensor._runtime.thread_count import get_num_threads

THIN = 256  # below this inner size, mirroring half a symmetric result costs more than computing it


def matmul(a: Array, b: Array, dtype: DType) -> Array:
    """Of stacks of matrices."""
    a, b = _for_blas(a, dtype), _for_blas(b, dtype)
    if a.shape[-1] < THIN and address(a) == address(b):  # NumPy would take `a @ a.T` as symmetric
        b = elementwise.copy(b)
    stack = shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2])
    out = buffer_pool.empty((*stack, a.shape[-2], b.shape[-1]), dtype)
    work = out.size * a.shape[-1]
    if dtype.kind != "f" or not tuning.shared_products[0] <= work <= tuning.shared_products[1]:
        return quiet().run(np.matmul, a, b, out)
    with blas_threads.borrowed() as threads:
        parts = _parts(a, b, out, max(1, min(threads, get_num_threads(), work // tuning.product_task)))
        thread_pool.run_python(lambda task: quiet().run(np.matmul, *parts[task]), len(parts))
    return out


def _parts(a: Array, b: Array, out: Array, count: int) -> list[tuple[Array, Array, Array]]:
    """Up to `count` smaller products, cut along a stack axis that is long enough, else the longer side."""
    stacked = [axis for axis in range(-out.ndim, -2) if out.shape[axis] >= 4 * count]
    axis = stacked[0] if stacked else -2 if out.shape[-2] >= out.shape[-1] else -1
    size, count = out.shape[axis], min(count, out.shape[axis])

    def cut(x: Array, part: int, summed_axis: int | None) -> Array:
        if axis == summed_axis or x.ndim < -axis or x.shape[axis] == 1:
            return x
        key: Any = (
            ...,
            slice(size * part // count, size * (part + 1) // count),
            *[slice(None)] * (-axis - 1),
        )
        return x[key]

    return [(cut(a, part, -1), cut(b, part, -2), cut(out, part, None)) for part in range(count)]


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
