"""Routines of SciPy's BLAS and LAPACK that NumPy has no loop for, called for each matrix of a stack.

One kernel serves them all, since Fortran takes every argument by its address. Fortran reads by columns, so it
sees the transpose of each of our matrices.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from nbtensor._base import capsules
from nbtensor._base.disturbances import imported, no_fork
from nbtensor._base.dtypes import DType
from nbtensor._kernels.cpu import tuning
from nbtensor._runtime import blas_threads
from nbtensor._runtime.intrinsics import address_of, advance, call, on_stack, pointer, select
from nbtensor._runtime.jit import Function
from nbtensor._runtime.kernel import Launch, address
from nbtensor._runtime.native import direct
from nbtensor._runtime.recorders import recorder
from nbtensor._runtime.thread_count import get_num_threads

MOST_ARGUMENTS = 11
LARGEST = 2**31 - 1  # of Fortran's integers
THREADED = 1 << 10  # elements of an operand, from which a routine may start BLAS's threads

# The words are these three, and then a kind, a value and a step for each argument.
ROUTINE, COUNT, TASKS, ARGUMENTS = range(4)
SCALAR, ARRAY, SHARED = range(3)

SHARE = object()
"""An argument for how many items a task has. The routine is then called once, with the first of them."""


def for_each(name: str, dtype: DType, count: int, *arguments: Any, is_large: bool = False) -> None:
    """Call a routine, named without its prefix for `dtype`, for `count` items.

    An array has an item at each index of its first axis, or one for all. A string is a flag, and a float is
    of `dtype`. The items are shared among our threads, or if each `is_large`, each has BLAS's own.
    """
    if not count:
        return
    arrays = [x for x in arguments if hasattr(x, "strides")]
    elements = sum(x.size for x in arrays if len(x) == count)
    tasks = (
        1
        if is_large
        else max(min(tuning.task_count(elements, count), get_num_threads()), -(-count // LARGEST))
    )
    words = [routine(name, dtype), count, tasks]
    for x in (*arguments, *[0] * (MOST_ARGUMENTS - len(arguments))):
        words += _described(x, dtype)
    launch = Launch(_caller(), struct.pack(f"{len(words)}q", *words), 0, (), set())
    takes_many = any(x is SHARE for x in arguments)
    is_held = not is_large and max(x.size // (1 if takes_many else len(x)) for x in arrays) >= THREADED
    if recording := recorder():
        if is_large:
            recording.refuse()
        launch.run(tasks)
        recording.steps[-1] = recording.steps[-1]._replace(calls_blas=is_held)
        return
    with no_fork():
        if is_held:
            blas_threads.borrow(lambda threads: launch.run(tasks, threads=threads))
        else:
            launch.run(tasks)


def _described(x: Any, dtype: DType) -> tuple[int, int, int]:
    """A scalar is a word whose low bytes Fortran reads."""
    if type(x) is int:
        if x > LARGEST:
            raise ValueError(f"LAPACK takes sizes of up to {LARGEST}, not {x}")
        return SCALAR, x, 0
    if type(x) is str:
        return SCALAR, ord(x), 0
    if type(x) is float:
        return SCALAR, int.from_bytes(np.array(x, dtype).real.tobytes(), "little", signed=True), 0
    return (SHARED, 0, 0) if x is SHARE else (ARRAY, address(x), x.strides[0] if len(x) > 1 else 0)


@functools.cache
def routine(name: str, dtype: DType) -> int:
    """The address of one that is named without its prefix."""
    blas, lapack = (imported(f"scipy.linalg.cython_{part}").__pyx_capi__ for part in ("blas", "lapack"))
    name = "sdcz"["fdFD".index(dtype.char)] + name
    return capsules.address_in(blas.get(name) or lapack[name])


@direct
def _caller() -> Function:
    def run(arguments: int, task: int, thread: int) -> None:
        """A scalar is followed by a word of zeros, which is the imaginary part of a complex one."""
        words = pointer(arguments, np.int64)
        scalars, p = on_stack(np.int64, 2 * MOST_ARGUMENTS), on_stack(np.int64, MOST_ARGUMENTS)
        first, stop = words[COUNT] * task // words[TASKS], words[COUNT] * (task + 1) // words[TASKS]
        while first < stop:
            taken = 1
            for k in range(MOST_ARGUMENTS):
                own = advance(words, ARGUMENTS + 3 * k)
                taken = select(own[0] == SHARED, stop - first, taken)
                scalars[2 * k], scalars[2 * k + 1] = select(own[0] == SHARED, taken, own[1]), 0
                p[k] = select(own[0] == ARRAY, own[1] + first * own[2], address_of(advance(scalars, 2 * k)))
            call(words[ROUTINE], p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10])
            first += taken

    return run
