"""Critical sections, which a fork or a Ctrl-C must wait for.

A forked child has none of its parent's other threads, so it could never take the locks that they held to
import or compile. OpenBLAS stops its threads at a fork, which hangs a call that is using them. And an import
of Numba that has been interrupted cannot be repeated.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from nbtensor._base.scopes import Scope, calls

# A waiting fork keeps new sections from starting, but lets them in after this many seconds, in case a running
# section is waiting for one of them.
RETRY_SECONDS = 0.1

_gate = threading.RLock()  # held across a fork
_busy: dict[Any, int] = {}  # the locks that a fork must wait for, each with the thread that holds it
_held_across_fork: list[Any] = []


def no_fork() -> Scope:
    """Make a fork in another thread wait. Any number of threads may be inside."""
    held = threading.Lock()
    register = functools.partial(_busy.setdefault, held, threading.get_ident())
    return Scope(
        calls(_gate.acquire, held.acquire, register, _gate.release),
        calls(functools.partial(_busy.pop, held), held.release),
    )


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Like `no_fork`, and also defers Ctrl-C to the end of the block, unless it is pressed twice."""
    handler: Any = signal.getsignal(signal.SIGINT)
    defers = threading.current_thread() is threading.main_thread() and callable(handler)
    frames: list[Any] = []  # where the deferred interrupt arrived

    def defer(number: int, frame: Any) -> None:
        if frames:
            handler(number, frames.pop())
        frames.append(frame)

    try:
        if defers:
            signal.signal(signal.SIGINT, defer)
        with no_fork():
            yield
    finally:
        if defers:
            signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames.pop())


def imported(name: str) -> Any:
    """Import a module lazily. This is safe in any thread, and against forks and Ctrl-C."""
    with uninterrupted():
        return importlib.import_module(name)


def numba_lock() -> Any:
    """The lock that Numba holds while it compiles, or None if nothing has imported Numba."""
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


def _before_fork() -> None:
    _gate.acquire()
    while others := [held for held, thread in _busy.copy().items() if thread != threading.get_ident()]:
        if others[0].acquire(timeout=RETRY_SECONDS):
            others[0].release()
        else:
            _gate.release()
            threading.Event().wait(RETRY_SECONDS / 10)
            _gate.acquire()
    # The user's own functions may be compiling, under the lock that ours need.
    if lock := numba_lock():
        lock.acquire()
        _held_across_fork.append(lock)


def _after_fork() -> None:
    if _held_across_fork:
        _held_across_fork.pop().release()
    _gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
