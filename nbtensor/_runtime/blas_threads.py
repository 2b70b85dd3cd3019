"""Holding BLAS's threads, which are the whole process's, to one while our own threads call it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

_lock = threading.Lock()
_owed: list[tuple[Any, int]] = []  # each library that is held, and the threads that it had


@contextlib.contextmanager
def borrowed() -> Iterator[int]:
    """Give how many BLAS calls may run at once: as many as BLAS had threads, so a user's limit holds.

    That is 1 if BLAS cannot be controlled, or if another thread has borrowed its threads already.
    Call it within `no_fork`.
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
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return found if all(getattr(library, "threading_layer", "") == "pthreads" for library in found) else []
