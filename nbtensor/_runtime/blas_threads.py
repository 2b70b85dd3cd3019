"""Holding BLAS's threads, which are the whole process's, to one while our own threads call it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import threadpoolctl

_loans: dict[str, list[tuple[Any, int]]] = {}  # the one that is open: each library, and the threads it had


def borrow(work: Callable[[int], Any]) -> Any:
    """Call `work` with how many BLAS calls may run at once: as many as BLAS had threads, so a limit holds.

    That is 1 if BLAS cannot be controlled, or if another thread has borrowed its threads already.
    Call it within `no_fork`.
    """
    owed: list[tuple[Any, int]] = []
    try:
        if _loans.setdefault("open", owed) is owed:
            owed += [(library, library.get_num_threads() or 1) for library in _libraries()]
            for library, _ in owed:
                library.set_num_threads(1)
        result = work(min((threads for _, threads in owed), default=1))
        _give_back(owed)
        return result
    except BaseException:  # such as Ctrl-C, which may have cut into giving back
        _give_back(owed)
        raise


def _give_back(owed: list[tuple[Any, int]]) -> None:
    if _loans.get("open") is owed:
        for library, threads in owed:
            library.set_num_threads(threads)
        del _loans["open"]


@functools.cache
def _libraries() -> list[Any]:
    """An OpenMP build counts its threads for each caller apart, so it is left to use them itself."""
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return found if all(getattr(library, "threading_layer", "") == "pthreads" for library in found) else []
