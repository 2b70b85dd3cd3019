"""From a call in Python to tasks on the threads.

A launcher is a built-in function of `(context, threads, ...)`. The context is an array that each calling
thread keeps, with scratch memory and the way to the workers. A launcher that finds too little there does
nothing but say what it needs, so Python's part in the usual launch is one call.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._runtime import buffer_pool, scheduler, thread_pool
from nbtensor._runtime.intrinsics import call, pointer
from nbtensor._runtime.jit import Pointer, jitable
from nbtensor._runtime.python_abi import ACQUIRE, INT_VALUE, NEW_INT, RELEASE, data_of
from nbtensor._runtime.thread_count import MAX_THREADS, get_num_threads

KEPT_SCRATCH = 1 << 20  # bytes for each thread, beyond which the memory of a launch goes back to the pool
LEAST_SCRATCH = 1 << 15

# A context starts with these. The pool was ASKED for so many threads, and has so many READY. TURN is a
# bit that launchers may flip, to go each way in turn.
SCRATCH, CAPACITY, RUN_JOB, BOARD, ASKED, READY, TURN, CONTEXT_WORDS = range(8)


class _Caller(threading.local):
    context: Array = np.zeros(CONTEXT_WORDS, int64)


_caller = _Caller()


def launch(launcher: Callable[..., int], most_threads: int | None, *arguments: Any) -> None:
    context, threads = _caller.context, get_num_threads()
    if most_threads and most_threads < threads:
        threads = most_threads
    while need := launcher(context, threads, *arguments):
        context = _enlarged(context, *divmod(need, MAX_THREADS + 1))


def _enlarged(old: Array, size: int, threads: int) -> Array:
    size, threads = max(size, int(old[CAPACITY]), LEAST_SCRATCH), max(threads, int(old[ASKED]))
    board, ready = thread_pool.board(threads)
    context = buffer_pool.empty((CONTEXT_WORDS + size // 8 + 9,), int64)
    start = context.ctypes.data + 8 * CONTEXT_WORDS + 63 & -64
    context[:CONTEXT_WORDS] = start, size, scheduler.run_job(), board, threads, ready, 0
    if size <= KEPT_SCRATCH * threads:
        _caller.context = context
    return context


@jitable
def caller_of(api: Pointer, given: Pointer) -> tuple[Pointer, int]:
    """The first two arguments of a launcher."""
    return pointer(data_of(given[0]), np.int64), call(api[INT_VALUE], given[1])


@jitable
def needing(api: Pointer, size: int, threads: int) -> int:
    """What a launcher returns to be called again, with `size` bytes of scratch."""
    return call(api[NEW_INT], size * (MAX_THREADS + 1) + threads)


@jitable
def run_tasks(
    api: Pointer, context: Pointer, function: int, tasks: int, threads: int, used: int, share: int
) -> int:
    """The end of a launcher. `function` gets the address of the scratch, whose first `used` bytes are filled.

    After those, each thread has a `share`.
    """
    threads = max(1, min(tasks, threads))
    if (used + threads * share > context[CAPACITY]) | (threads > context[ASKED]):
        return needing(api, used + threads * share, threads)
    threads, state = min(threads, context[READY]), call(api[RELEASE])
    if threads > 1:
        call(context[RUN_JOB], context[BOARD], function, context[SCRATCH], tasks, threads)
    else:
        for task in range(tasks):
            call(function, context[SCRATCH], task, 0)
    call(api[ACQUIRE], state)
    return call(api[NEW_INT], 0)


def _forget_workers() -> None:
    global _caller
    _caller = _Caller()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
