"""The fast path from a call in Python to tasks on the thread pool.

A launcher is a compiled built-in function of `(context, threads, ...)`. The context is an array that each
calling thread keeps, which holds scratch memory and the pool's addresses. If it has too little memory or too
few threads, the launcher runs nothing and returns what it needs, and `launch` retries. So the usual launch
costs Python one call.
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

KEPT_SCRATCH = 1 << 20  # the most bytes for each thread that a context keeps between launches
LEAST_SCRATCH = 1 << 15  # the fewest bytes in a context, so that small launches seldom have to grow it

# The header of a context. THREADS_READY may be below THREADS_REQUESTED if a worker failed to start. DIRECTION
# is a bit that launchers may flip, so that successive launches traverse memory in opposite directions.
SCRATCH, CAPACITY, RUN_JOB, BOARD, THREADS_REQUESTED, THREADS_READY, DIRECTION, CONTEXT_WORDS = range(8)


class _Caller(threading.local):
    context: Array = np.zeros(CONTEXT_WORDS, int64)


_caller = _Caller()


def launch(launcher: Callable[..., int], most_threads: int | None, *arguments: Any) -> None:
    """Call `launcher` with this thread's context, and grow that until the tasks have run."""
    context, threads = _caller.context, get_num_threads()
    if most_threads and most_threads < threads:
        threads = most_threads
    while need := launcher(context, threads, *arguments):
        context = _grow_context(context, *divmod(need, MAX_THREADS + 1))


def _grow_context(old: Array, size: int, threads: int) -> Array:
    """Return a new context with at least `size` bytes of scratch memory and `threads` threads requested."""
    size, threads = max(size, int(old[CAPACITY]), LEAST_SCRATCH), max(threads, int(old[THREADS_REQUESTED]))
    board, ready = thread_pool.board(threads)
    context = buffer_pool.empty((CONTEXT_WORDS + size // 8 + 9,), int64)
    start = context.ctypes.data + 8 * CONTEXT_WORDS + 63 & -64
    context[:CONTEXT_WORDS] = start, size, scheduler.run_job(), board, threads, ready, 0
    if size <= KEPT_SCRATCH * threads:
        _caller.context = context
    return context


@jitable
def launcher_arguments(api: Pointer, given: Pointer) -> tuple[Pointer, int]:
    """Unpack the first two arguments of a launcher: the context and the thread count."""
    return pointer(data_of(given[0]), np.int64), call(api[INT_VALUE], given[1])


@jitable
def request_scratch(api: Pointer, size: int, threads: int) -> int:
    """What a launcher returns to be called again, with `size` bytes of scratch and `threads` threads."""
    return call(api[NEW_INT], size * (MAX_THREADS + 1) + threads)


@jitable
def run_tasks(
    api: Pointer, context: Pointer, function: int, tasks: int, threads: int, used: int, scratch_bytes: int
) -> int:
    """The last step of a launcher: release the GIL and run the tasks, or ask for a larger context.

    `function` gets the address of the scratch memory. Its first `used` bytes hold the arguments, and each
    thread has `scratch_bytes` after those.
    """
    threads = max(1, min(tasks, threads))
    if (used + threads * scratch_bytes > context[CAPACITY]) | (threads > context[THREADS_REQUESTED]):
        return request_scratch(api, used + threads * scratch_bytes, threads)
    threads, state = min(threads, context[THREADS_READY]), call(api[RELEASE])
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
