"""Holding BLAS's threads, which are the whole process's, to one while our own threads call it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import threadpoolctl

from nbtensor._base.disturbances import no_fork

# The modules through which we call BLAS. Each may bring its own, and SciPy's loads on first use.
NUMPY, SCIPY = "numpy._core._multiarray_umath", "scipy.linalg.cython_blas"

_process = os.getpid()
_lock = threading.RLock()
_loans: set[object] = set()  # those that are open
_owed: list[tuple[Any, int]] = []  # each library, and the threads that it had before the first


def borrow(work: Callable[[int], Any]) -> Any:
    """Call `work` with how many BLAS calls may run at once: as many as BLAS had threads, so a limit holds.

    That is 1 unless we `can_hold` it. It gets its threads back when the last borrower is done, so that
    no product is summed in another order because a second thread was at work. Call it within `no_fork`.
    """
    loan = object()
    try:
        with _lock:
            _loans.add(loan)
            callers = [name for name in (NUMPY, SCIPY) if name in sys.modules]
            if len(_loans) == 1:
                libraries = [x for name in callers for x in _called_by(name) if _has_one_count(x)]
                _owed[:] = [(library, library.get_num_threads() or 1) for library in libraries]
                for library, _ in _owed:
                    _limit(library, 1)
        result = work(min(threads for _, threads in _owed) if _owed and all(map(can_hold, callers)) else 1)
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


def can_hold(caller: str = NUMPY) -> bool:
    """Whether this module's BLAS can be held to one thread, so that our threads may share its work."""
    return bool(libraries := _called_by(caller)) and all(map(_has_one_count, libraries))


def has_accelerate() -> bool:
    """Whether NumPy calls Apple's BLAS, which threadpoolctl does not know, and this is no forked child.

    There it has been reported to crash, since the dispatch queues that run its threads do not survive a fork.
    """
    return sys.platform == "darwin" and os.getpid() == _process and not _called_by(NUMPY)


def _has_one_count(library: Any) -> bool:
    """MKL and the OpenMP builds are limited for each calling thread apart, which would miss our workers."""
    return getattr(library, "threading_layer", "") == "pthreads"


@functools.cache
def _called_by(caller: str) -> list[Any]:
    """The BLAS that an extension module is linked to. Other packages, such as faiss, load their own."""
    with no_fork():
        loaded = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        if sys.platform == "win32":
            return _by_folder(loaded, caller.partition(".")[0])
        module = ctypes.CDLL(sys.modules[caller].__file__)
        return [library for library in loaded if _reaches(module, library)]


def _reaches(module: ctypes.CDLL, library: Any) -> bool:
    """A symbol that is sought in a module is also sought in the libraries that it is linked to."""
    for name in getattr(library, "check_symbols", ()):
        found, own = (ctypes.cast(getattr(x, name, 0), ctypes.c_void_p) for x in (module, library.dynlib))
        if own.value and found.value == own.value:
            return True
    return False


def _by_folder(loaded: list[Any], package: str) -> list[Any]:
    """Windows seeks a symbol in one file only. A wheel keeps its libraries in `<package>.libs`."""
    folders = [(library, os.path.basename(os.path.dirname(library.filepath))) for library in loaded]
    own = [library for library, folder in folders if folder == f"{package}.libs"]
    return own or [library for library, folder in folders if not folder.endswith(".libs")]
