"""Living with BLAS's threads, which are the whole process's.

They are held to one while our own threads call BLAS. And a fork waits for our calls to end, because
OpenBLAS stops its threads at a fork, which hangs a call that is using them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_owed: list[tuple[Any, int]] = []  # each library that is held, and the threads that it had
_gate = threading.Lock()  # held across a fork, so that no call starts
_calls: set[Any] = set()  # a held lock for each call that is running


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Surround any call that may use BLAS's threads."""
    call = threading.Lock()
    try:
        with call:
            with _gate:
                _calls.add(call)
            yield
    finally:
        _calls.discard(call)


@contextlib.contextmanager
def borrowed() -> Iterator[int]:
    """Give how many BLAS calls may run at once: as many as BLAS had threads, so a user's limit holds.

    That is 1 if BLAS cannot be controlled, or if another thread has borrowed its threads already.
    Call it within `in_use`.
    """
    if not _lock.acquire(blocking=False):
        yield 1
        return
    try:
        _owed.extend((library, library.get_num_threads() or 1) for library in _libraries())
        for library, _ in _owed:
            library.set_num_threads(1)
        yield min((threads for _, threads in _owed), default=1)
    finally:
        _give_back()


def _give_back() -> None:
    try:
        for library, threads in _owed:
            library.set_num_threads(threads)
    finally:
        _owed.clear()
        _lock.release()


@functools.cache
def _libraries() -> list[Any]:
    """An OpenMP build counts its threads for each caller apart, so it is left to use them itself."""
    import threadpoolctl

    found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return found if all(getattr(library, "threading_layer", "") == "pthreads" for library in found) else []


def _before_fork() -> None:
    _gate.acquire()
    for call in _calls.copy():
        with call:
            pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release)
