"""A matrix product as a step of a compiled program: NumPy's loop, and so BLAS, on a part for each task."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nbtensor._base.dtypes import DType
from nbtensor._base.windows import Window
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.layout import axes_of, coalesce
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.thread_count import get_num_threads

# The words are a memory, an offset and a step along the cut for each matrix, then the loop and the cut, and
# then the loop's own four sizes and nine strides.
_BY_BLAS = """\
own, which, tasks = on_stack(np.int64, 7), words[10], words[11]
first, stop = words[12 + which] * task // tasks, words[12 + which] * (task + 1) // tasks
for k in range(3):
    own[k] = slots[words[3 * k]] + words[3 * k + 1] + first * words[3 * k + 2]
for k in range(4):
    own[3 + k] = select(k == which, stop - first, words[12 + k])
call(words[9], address_of(own), address_of(advance(own, 3)), address_of(advance(words, 16)), 0)"""


def launches(operands: Sequence[tuple[Memory, Window]], dtype: DType) -> list[Launch]:
    """For the two factors and the result, whose leading axes merge into one."""
    (_, a), _, (_, out) = operands
    size, windows = dtype.itemsize, [window for _, window in operands]
    stack = coalesce(axes_of(out.shape[:-2], tuple((x.shape[:-2], x.strides[:-2]) for x in windows)))
    count, outer = (stack[0].size, stack[0].strides) if stack else (1, (0, 0, 0))
    sizes, inner = (count, a.shape[-2], a.shape[-1], out.shape[-1]), [_strides(x) for x in windows]
    work = math.prod(sizes)
    tasks = max(1, min(get_num_threads(), work // tuning.product_task))
    if count >= 4 * tasks:
        which, steps = 0, outer
    else:
        which, steps = (
            (1, (inner[0][0], 0, inner[2][0])) if sizes[1] >= sizes[3] else (3, (0, inner[1][1], 1))
        )
    words: list[Any] = []
    for (memory, window), step in zip(operands, steps, strict=True):
        words += memory, window.offset * size, step * size
    tasks = min(tasks, sizes[which])
    words += ufunc_loop("matmul", dtype)[0], which, tasks, *sizes
    words += [stride * size for stride in (*outer, *(stride for pair in inner for stride in pair))]
    return [Launch(_BY_BLAS, words, tasks, work >= tuning.shared_products[0])]


def _strides(x: Window) -> tuple[int, int]:
    """With those for an axis of size 1 that let NumPy see a matrix for BLAS."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    if rows == 1:
        return max(1, across * columns), across or 1
    return (down, 1) if columns == 1 else (down, across)
