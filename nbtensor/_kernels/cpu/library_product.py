"""Matrix products by NumPy, which uses BLAS for floats.

After a product, BLAS's threads spin for about a tenth of a second, and halve the speed of the kernels that
follow. So a product of medium size is split among our own threads, with one single-threaded call on each.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.critical_sections import no_fork
from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._runtime import blas_threads, buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.numpy_loops import ufunc_loop
from nbtensor._runtime.recorders import preparation, recorder
from nbtensor._runtime.thread_count import get_num_threads

# Offsets in a record, which starts with the three arrays' addresses. The sizes and the strides are those that
# NumPy's loop takes, and the steps are the arrays' strides along the axis that is split.
SIZES, STRIDES, STEPS = 3, 7, 16

THIN = 256  # below this inner size, mirroring half a symmetric result costs more than computing it


def multiply(a: Array, b: Array, dtype: DType, shape: Shape, work: int) -> Array:
    """Return `a @ b`, for operands of `dtype` with a unit stride along their rows or columns."""
    if a.shape[-1] < THIN and address(a) == address(b):  # NumPy would take `a @ a.T` as symmetric
        b = elementwise.copy(b)
    out = buffer_pool.empty(shape, dtype)
    if work < tuning.parallel_products[0] or (recorder() and work <= tuning.parallel_products[1]):
        return quiet().run(np.matmul, a, b, out)
    stacks = _as_stacks(a, b, out) if dtype.kind == "f" and work <= tuning.parallel_products[1] else None
    if recording := recorder():
        recording.refuse()  # BLAS's own threads serve these best, and a step in Python costs them nothing
    if stacks is None:
        with no_fork():
            return quiet().run(np.matmul, a, b, out)
    _prepare(dtype)
    max_tasks = max(1, min(get_num_threads(), work // tuning.blas_task_work))
    with no_fork():
        blas_threads.with_one_thread(lambda threads: _run_split(stacks, min(threads, max_tasks)))
    return out


def _as_stacks(a: Array, b: Array, out: Array) -> list[Array] | None:
    """Reshape all three to one batch axis, or return None if that would copy a broadcast operand."""
    stack = out.shape[:-2]
    may_copy = None if a.shape[:-2] == b.shape[:-2] else False
    a, b = (np.broadcast_to(x, stack + x.shape[-2:]) if x.shape[:-2] != stack else x for x in (a, b))
    try:
        return [x.reshape((-1, *x.shape[-2:]), copy=may_copy) for x in (a, b, out)]
    except ValueError:
        return None


@preparation
def _prepare(dtype: DType) -> None:
    """Compile the kernel before BLAS is in use, since a fork waits for both, in no fixed order."""
    _run_split([np.ones((1, 1, 1), dtype) for _ in range(3)], 1)


def _run_split(stacks: list[Array], tasks: int) -> None:
    """Split the product along the batch if that is long enough, or else along the result's longer side."""
    a, b, out = stacks
    count, rows, columns = out.shape
    sizes, strides = (count, rows, a.shape[2], columns), [x.strides[0] for x in stacks]
    if count >= 4 * tasks:
        split_axis, steps = 0, strides
    elif rows >= columns:
        split_axis, steps = 1, [a.strides[1], 0, out.strides[1]]
    else:
        split_axis, steps = 3, [0, b.strides[2], out.strides[2]]
    record = [
        *map(address, stacks),
        *sizes,
        *strides,
        *a.strides[1:],
        *b.strides[1:],
        *out.strides[1:],
        *steps,
    ]
    tasks = min(tasks, sizes[split_axis])
    _multiply.run(
        tasks,
        np.array(record, int64),
        Scratch(int64, STRIDES),
        split_axis,
        tasks,
        ufunc_loop(np.matmul, *[out.dtype] * 3)[0],
    )


@Kernel
def _multiply(task: int, record: Pointer, arguments: Pointer, split_axis: int, tasks: int, loop: int) -> None:
    """Call NumPy's matmul loop on this task's range of the axis that is split."""
    size = record[SIZES + split_axis]
    start, stop = size * task // tasks, size * (task + 1) // tasks
    for k in range(STRIDES):
        arguments[k] = record[k] + start * record[STEPS + k] if k < SIZES else record[k]
    arguments[SIZES + split_axis] = stop - start
    call(
        loop,
        address_of(arguments),
        address_of(advance(arguments, SIZES)),
        address_of(advance(record, STRIDES)),
        0,
    )
