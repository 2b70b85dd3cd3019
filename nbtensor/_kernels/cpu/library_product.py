"""Matrix products by NumPy and so, for floats, by BLAS.

After a product, BLAS's threads spin for about a tenth of a second, and halve the speed of the kernels
that follow. So what it gets of middling size is cut up and run on our own threads, one call on each.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.disturbances import no_fork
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

# A record holds the three arrays' addresses, then these: what NumPy's loop takes, and the cut's strides.
SIZES, STRIDES, STEPS = 3, 7, 16

THIN = 256  # below this inner size, mirroring half a symmetric result costs more than computing it


def multiply(a: Array, b: Array, dtype: DType, shape: Shape, work: int) -> Array:
    """For operands of `dtype` that have adjacent elements in their rows or columns."""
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
