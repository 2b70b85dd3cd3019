"""Calling SciPy's BLAS and LAPACK routines that NumPy has no loop for, on each matrix of a stack.

One kernel serves them all, since Fortran takes every argument by address. Fortran is column-major, so it sees
the transpose of each of our matrices.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from nbtensor._base import capsules
from nbtensor._base.critical_sections import imported, no_fork
from nbtensor._base.dtypes import DType
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import blas_threads
from nbtensor._runtime.intrinsics import address_of, advance, call, on_stack, pointer, select
from nbtensor._runtime.jit import Function
from nbtensor._runtime.kernel import BoundKernel, address
from nbtensor._runtime.native import direct
from nbtensor._runtime.recorders import recorder
from nbtensor._runtime.thread_count import get_num_threads

MAX_ARGUMENTS = 11  # every routine is called with this many, and ignores those that it does not take
MAX_INTEGER = 2**31 - 1  # the largest Fortran integer
THREADED = 1 << 10  # from this many elements in an operand, a routine may start BLAS's threads

# The kernel's int64 arguments are these three fields, and then a kind, a value and a stride for each argument
# of the routine.
ROUTINE, COUNT, TASKS, ARGUMENTS = range(4)
SCALAR, ARRAY, PER_TASK = range(3)

ITEM_COUNT = object()
"""Stands for the number of items in a task. The routine is then called once per task, on its first item."""


def for_each(name: str, dtype: DType, count: int, *arguments: Any, is_large: bool = False) -> None:
    """Call a routine, named without its prefix for `dtype`, on each of `count` items.

    An array has an item at each index of its first axis, or one item for all. A string is a flag, and a float
    is converted to `dtype`. The items are divided among our threads, unless each `is_large`: then they run in
    sequence on BLAS's own threads.
    """
    if not count:
        return
    arrays = [x for x in arguments if hasattr(x, "strides")]
    elements = sum(x.size for x in arrays if len(x) == count)
    tasks = 1
    if not is_large:
        tasks = max(min(tuning.task_count(elements, count), get_num_threads()), -(-count // MAX_INTEGER))
    words = [routine(name, dtype), count, tasks]
    for x in (*arguments, *[0] * (MAX_ARGUMENTS - len(arguments))):
        words += _encode_argument(x, dtype)
    launch = BoundKernel(_caller(), struct.pack(f"{len(words)}q", *words), 0, (), set())
    takes_many = any(x is ITEM_COUNT for x in arguments)
    limits_blas = not is_large and max(x.size // (1 if takes_many else len(x)) for x in arrays) >= THREADED
    if recording := recorder():
        if is_large:
            recording.refuse()
        launch.run(tasks)
        recording.steps[-1] = recording.steps[-1]._replace(calls_blas=limits_blas)
        return
    with no_fork():
        if limits_blas:
            blas_threads.with_one_thread(lambda threads: launch.run(tasks, threads=threads))
        else:
            launch.run(tasks)


def _encode_argument(x: Any, dtype: DType) -> tuple[int, int, int]:
    """Return an argument's kind, value and stride. Fortran reads a scalar from the value's low bytes."""
    if type(x) is int:
        if x > MAX_INTEGER:
            raise ValueError(
                f"LAPACK takes sizes of up to {MAX_INTEGER}, not {x}; split the problem into smaller ones"
            )
        return SCALAR, x, 0
    if type(x) is str:
        return SCALAR, ord(x), 0
    if type(x) is float:
        return SCALAR, int.from_bytes(np.array(x, dtype).real.tobytes(), "little", signed=True), 0
    return (PER_TASK, 0, 0) if x is ITEM_COUNT else (ARRAY, address(x), x.strides[0] if len(x) > 1 else 0)


@functools.cache
def routine(name: str, dtype: DType) -> int:
    """Return the address of a BLAS or LAPACK routine, which is named without its prefix for `dtype`."""
    blas, lapack = (imported(f"scipy.linalg.cython_{part}").__pyx_capi__ for part in ("blas", "lapack"))
    name = "sdcz"["fdFD".index(dtype.char)] + name
    return capsules.address_in(blas.get(name) or lapack[name])


@direct
def _caller() -> Function:
    def run(arguments: int, task: int, thread: int) -> None:
        """Call the routine on a task's items.

        Each scalar is followed by a word of zeros, which is the imaginary part of a complex one.
        """
        words = pointer(arguments, np.int64)
        scalars, p = on_stack(np.int64, 2 * MAX_ARGUMENTS), on_stack(np.int64, MAX_ARGUMENTS)
        first, stop = words[COUNT] * task // words[TASKS], words[COUNT] * (task + 1) // words[TASKS]
        while first < stop:
            taken = 1
            for k in range(MAX_ARGUMENTS):
                argument = advance(words, ARGUMENTS + 3 * k)
                taken = select(argument[0] == PER_TASK, stop - first, taken)
                scalars[2 * k], scalars[2 * k + 1] = select(argument[0] == PER_TASK, taken, argument[1]), 0
                p[k] = select(
                    argument[0] == ARRAY,
                    argument[1] + first * argument[2],
                    address_of(advance(scalars, 2 * k)),
                )
            call(words[ROUTINE], p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10])
            first += taken

    return run
