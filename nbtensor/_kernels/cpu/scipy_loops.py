"""SciPy's special functions on our threads, for those where a version of ours would gain little."""

from __future__ import annotations

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.critical_sections import imported
from nbtensor._base.dtypes import Array, float64, int64
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call
from nbtensor._runtime.jit import ConstPointer, Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.numpy_loops import ufunc_loop

COST = 16  # the cost of an element relative to a cheap op, so that shorter arrays use threads
MAX_INPUTS = 3


def evaluate(name: str, *arrays: Array) -> Array:
    """Apply SciPy's ufunc of this name to float64 arrays that broadcast."""
    ufunc = getattr(imported("scipy.special._ufuncs"), name)
    out = buffer_pool.empty(shapes.broadcast(name, *[x.shape for x in arrays]), float64)
    if tuning.left_to_numpy(COST * out.size, float64):
        return ufunc(*arrays, out=out)
    inputs = [x if x.size == 1 else _broadcast_copy(x, out.shape) for x in arrays]
    varying = sum(1 << k for k, x in enumerate(inputs) if x.size > 1)
    tasks = tuning.task_count(COST * out.size, out.size)
    loop = ufunc_loop(ufunc, *[float64] * ufunc.nargs)
    inputs += inputs[:1] * (MAX_INPUTS - ufunc.nin)
    words = Scratch(int64, 2 * MAX_INPUTS + 3)
    _run.run(tasks, *loop, *inputs, out, ufunc.nin, varying, out.size, tasks, words)
    return out


def _broadcast_copy(x: Array, shape: shapes.Shape) -> Array:
    if x.shape == shape and x.flags.c_contiguous:
        return x
    return elementwise.assign(buffer_pool.empty(shape, float64), x)


@Kernel
def _run(
    task: int,
    loop: int,
    data: int,
    x: ConstPointer,
    y: ConstPointer,
    z: ConstPointer,
    out: Pointer,
    inputs: int,
    varying: int,
    size: int,
    tasks: int,
    words: Pointer,
) -> None:
    """Call the ufunc's loop on a task's range.

    `varying` has a bit set for each input that is not a scalar.
    """
    start, places, strides = size * task // tasks, advance(words, 1), advance(words, MAX_INPUTS + 2)
    words[0] = size * (task + 1) // tasks - start
    places[0], places[1], places[2] = address_of(x), address_of(y), address_of(z)
    places[inputs] = address_of(out)
    for k in range(inputs + 1):
        strides[k] = 8 * np.int64(k == inputs or varying >> k & 1)
        places[k] += start * strides[k]
    call(loop, address_of(places), address_of(words), address_of(strides), data)
