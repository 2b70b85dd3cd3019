"""NumPy's C loops as steps of a compiled program, which reaches BLAS, LAPACK and the FFT through them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import narrow_product, tuning
from nbtensor._kernels.layout import Axis, axes_of, coalesce
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.thread_count import get_num_threads

# The command's words are the fields that `_launch` lists, then a memory, an offset and a stride along the
# split axis for each operand, and then the loop's own sizes and strides.
_CALL = """\
own, count, rank, which = on_stack(np.int64, 16), words[2], words[3], words[4]
first, stop = words[5] * task // words[6], words[5] * (task + 1) // words[6]
sizes, share = advance(words, 7 + 3 * count), select(which < 0, 1, stop - first)
while first < stop:
    for k in range(count):
        own[k] = slots[words[7 + 3 * k]] + words[8 + 3 * k] + first * words[9 + 3 * k]
    for k in range(rank):
        own[count + k] = select(k == which, share, sizes[k])
    call(words[0], address_of(own), address_of(own) + 8 * count, address_of(sizes) + 8 * rank, words[1])
    first += share"""


class LoopOperand(NamedTuple):
    """An array that is passed to a loop. The offset and the strides are in bytes."""

    memory: Memory
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType


def product(operands: Sequence[LoopOperand]) -> Launch | None:
    """Return the launch for two factors and their product, or None unless the batch axes merge into one."""
    a, _, out = operands
    stacks = tuple((x.shape[:-2], x.strides[:-2]) for x in operands)
    (count, outer, _), *others = coalesce(axes_of(out.shape[:-2], stacks)) or [Axis(1, (0, 0, 0))]
    if others:
        return None
    if count == 1 and (narrow := narrow_product.launch(*operands)):
        return narrow
    sizes = count, a.shape[-2], a.shape[-1], out.shape[-1]
    inner = [_for_blas(x) for x in operands]
    work = math.prod(sizes)
    tasks = max(1, min(get_num_threads(), work // tuning.blas_task_work))
    if count >= 4 * tasks:
        split_axis, steps = 0, outer
    elif sizes[1] >= sizes[3]:
        split_axis, steps = 1, (inner[0][0], 0, inner[2][0])
    else:
        split_axis, steps = 3, (0, inner[1][1], inner[2][1])
    strides = [*outer, *(stride for pair in inner for stride in pair)]
    launch = _launch(np.matmul, operands, sizes, strides, split_axis, Axis(sizes[split_axis], steps), tasks)
    return launch._replace(calls_blas=work >= tuning.parallel_products[0])


def core_axes(ufunc: np.ufunc) -> list[list[str]]:
    """Return the names of the core dimensions of each input and result."""
    return [
        re.findall(r"\w+", names) for names in re.findall(r"\(.*?\)", ufunc.signature or "()" * ufunc.nargs)
    ]


def of_ufunc(ufunc: np.ufunc, operands: Sequence[LoopOperand], calls_blas: bool) -> Launch | None:
    """Return the launch for a ufunc's inputs and results, or None unless its loop axes merge into two."""
    sizes: dict[str, int] = {}
    strides: list[int] = []
    stacks = []
    for x, names in zip(operands, core_axes(ufunc), strict=True):
        start = len(x.shape) - len(names)
        sizes |= zip(names, x.shape[start:], strict=True)
        strides += x.strides[start:]
        stacks.append((x.shape[:start], x.strides[:start]))
    *outer, inner = coalesce(axes_of(stacks[-1][0], tuple(stacks))) or [Axis(1, (0,) * len(operands))]
    cut, *others = outer or [inner]
    if others:
        return None
    tasks = tuning.task_count(max(math.prod(x.shape) for x in operands), cut.size)
    loop_sizes, loop_strides = [inner.size, *sizes.values()], [*inner.strides, *strides]
    launch = _launch(ufunc, operands, loop_sizes, loop_strides, -1 if outer else 0, cut, tasks)
    return launch._replace(calls_blas=calls_blas)


def _launch(
    ufunc: np.ufunc, operands: Sequence[LoopOperand], sizes: Sequence[int], strides: Sequence[int],
    split_axis: int, cut: Axis, tasks: int,
) -> Launch:  # fmt: skip
    """Return the launch of a loop, whose tasks divide the axis `cut`.

    `split_axis` is the index of that axis in `sizes`, or -1 if it is an outer axis that the loop does not
    see.
    """
    tasks, loop = min(tasks, cut.size), ufunc_loop(ufunc, *[x.dtype for x in operands])
    words: list[Any] = [*loop, len(operands), len(sizes), split_axis, cut.size, tasks]
    for x, step in zip(operands, cut.strides, strict=True):
        words += x.memory, x.offset, step
    return Launch(_CALL, [*words, *sizes, *strides], tasks)


def _for_blas(x: LoopOperand) -> tuple[int, int]:
    """Return the last two strides, with those of size-1 axes chosen so that NumPy can use BLAS."""
    (rows, columns), (down, across), size = x.shape[-2:], x.strides[-2:], x.dtype.itemsize
    if rows == 1:
        return max(size, across * columns), across or size
    return (down, size) if columns == 1 else (down, across)
