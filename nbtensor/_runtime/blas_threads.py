"""Holding BLAS's threads, which are the whole process's, to one while our own threads call it."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import threadpoolctl

_lock = threading.RLock()
_loans: set[object] = set()  # those that are open
_owed: list[tuple[Any, int]] = []  # each library, and the threads that it had before the first


def borrow(work: Callable[[int], Any]) -> Any:
    """Call `work` with how many BLAS calls may run at once: as many as BLAS had threads, so a limit holds.

    That is 1 if BLAS cannot be controlled. It gets its threads back when the last borrower is done, so that
    no product is summed in another order because a second thread was at work. Call it within `no_fork`.
    """
    loan = object()
    try:
        with _lock:
            _loans.add(loan)
            if len(_loans) == 1:
                libraries = _libraries("scipy.linalg.cython_blas" in sys.modules)
                _owed[:] = [(library, library.get_num_threads() or 1) for library in libraries]
                for library, _ in _owed:
                    _limit(library, 1)
        result = work(min((threads for _, threads in _owed), default=1))
        _give_back(loan)
        return result
    except BaseException:  # such as Ctrl-C, which may have cut into giving back
        _give_back(loan)
        raise


def _give_back(loan: object) -> None:
    with _lock:
        if _loans == {loan}:
            for library, threads in _owed:
                _limit(library, threads)
            _owed.clear()
        _loans.discard(loan)


def _limit(library: Any, threads: int) -> None:
    """From 3.8 on, threadpoolctl's own setter ignores every thread but one, so a loan could never end."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


@functools.cache
def _libraries(has_scipy: bool) -> list[Any]:
    """SciPy brings a BLAS of its own, so they are looked for again once that has loaded.

    An OpenMP build counts its threads for each caller apart, so it is left to use them itself.
    """
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return found if all(getattr(library, "threading_layer", "") == "pthreads" for library in found) else []
