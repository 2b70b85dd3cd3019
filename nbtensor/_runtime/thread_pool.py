"""The process's one pool of native threads. `scheduler` is the code that they run.

Numba's own threading layers abort when two threads call them, or hang after a fork. These workers
hold no Python state: they start on first need, sleep when idle, and a forked child gets new ones.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from typing import Any

from nbtensor._runtime import scheduler
from nbtensor._runtime.thread_count import MAX_THREADS


def board(threads: int) -> tuple[int, int]:
    """Start workers as needed. Return the job board's address, and how many of `threads` are available."""
    pool = _pool
    if pool.threads < threads:
        threads = pool.grow(threads)
    return pool.address, threads


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


class _Pool:
    """The board and its workers, made with Python's portable C API for threads and locks."""

    def __init__(self) -> None:
        self.threads = 0
        self._growing = threading.RLock()

    def grow(self, threads: int) -> int:
        """Start workers until there are `threads` with the caller, and return how many there are."""
        serve = scheduler.serve()
        with self._growing:
            if not self.threads:
                self._open()
            while self.threads < threads and self._start_worker(serve):
                pass
            return min(threads, self.threads)

    def _open(self) -> None:
        words = scheduler.BOARD_WORDS + scheduler.LINE * MAX_THREADS
        # Never freed, since workers outlive the interpreter's shutdown.
        self.address = _python_api("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(words, 8)
        if not self.address:
            raise MemoryError(f"cannot allocate {8 * words} bytes for the thread pool; free some memory")
        self._board = (c_int64 * words).from_address(self.address)
        self._board[scheduler.WAIT] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        self._board[scheduler.SIGNAL] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._board[scheduler.YIELD] = _address(_yield_function())
        self.threads = 1

    def _start_worker(self, serve: int) -> bool:
        semaphore = _python_api("PyThread_allocate_lock", c_void_p)()
        if not semaphore:
            return False
        _python_api("PyThread_acquire_lock", c_int, c_void_p, c_int)(semaphore, 1)
        start = _python_api("PyThread_start_new_thread", c_ssize_t, c_void_p, c_void_p)
        record = scheduler.BOARD_WORDS + scheduler.LINE * self.threads
        self._board[record + scheduler.SEMAPHORE] = semaphore
        self._board[record + scheduler.BOARD] = self.address
        self._board[record + scheduler.NUMBER] = self.threads
        # Count the worker first: after an interrupt, an unused record is harmless, but one that two workers
        # share is not.
        self.threads += 1
        return bool(start(serve, self.address + 8 * record) != -1)


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
