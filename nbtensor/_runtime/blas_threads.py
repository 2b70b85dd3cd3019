"""Limiting BLAS to one thread while our own threads call it. The limit applies to the whole process."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import threadpoolctl

from nbtensor._base.critical_sections import no_fork

# The modules through which we call BLAS. Each may bring its own, and SciPy's loads on first use.
NUMPY, SCIPY = "numpy._core._multiarray_umath", "scipy.linalg.cython_blas"

_original_pid = os.getpid()
_lock = threading.RLock()
_borrowers: set[object] = set()  # a token for each call in progress
_saved_counts: dict[str, tuple[Any, int]] = {}  # by path: each library, with its earlier thread count


def with_one_thread(work: Callable[[int], Any]) -> Any:
    """Call `work(count)` with BLAS limited to one thread. Call this within `no_fork`.

    `count` is how many BLAS calls `work` may run at once. It is the thread count that BLAS had, so a user's
    limit still holds, or 1 if BLAS cannot be limited. The count is restored only when the last concurrent
    caller is done, so that another thread never changes the order in which a product is summed.
    """
    token = object()
    try:
        with _lock:
            _borrowers.add(token)
            callers = [name for name in (NUMPY, SCIPY) if name in sys.modules]
            # SciPy's library may have loaded since another thread's call began.
            for library in [x for name in callers for x in _called_by(name) if _has_global_count(x)]:
                if library.filepath not in _saved_counts:
                    _saved_counts[library.filepath] = library, library.get_num_threads() or 1
                    _limit(library, 1)
            counts = [threads for _, threads in _saved_counts.values()]
        result = work(min(counts) if counts and all(map(can_limit, callers)) else 1)
        _restore(token)
        return result
    except BaseException:  # such as Ctrl-C, which may have interrupted the restoring
        _restore(token)
        raise


def _restore(token: object) -> None:
    with _lock:
        if _borrowers == {token}:
            for library, threads in _saved_counts.values():
                _limit(library, threads)
            _saved_counts.clear()
        _borrowers.discard(token)


def _limit(library: Any, threads: int) -> None:
    """Set the thread count. From 3.8 on, threadpoolctl's own setter ignores calls from all threads but one.

    The count might then never be restored, so this goes to the library's real setter.
    """
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


def can_limit(caller: str = NUMPY) -> bool:
    """Whether the BLAS of module `caller` can be limited to one thread, so that ours can split its work."""
    return bool(libraries := _called_by(caller)) and all(map(_has_global_count, libraries))


def has_accelerate() -> bool:
    """Whether NumPy calls Apple's Accelerate, and this process is not a forked child.

    threadpoolctl does not know Accelerate. It has been reported to crash in a forked child, since the
    dispatch queues that run its threads do not survive a fork.
    """
    return sys.platform == "darwin" and os.getpid() == _original_pid and not _called_by(NUMPY)


def _has_global_count(library: Any) -> bool:
    """MKL and the OpenMP builds keep a limit for each calling thread, which would miss our workers."""
    return getattr(library, "threading_layer", "") == "pthreads"


@functools.cache
def _called_by(caller: str) -> list[Any]:
    """The BLAS libraries that an extension module is linked to.

    Other packages, such as faiss, load their own.
    """
    with no_fork():
        loaded = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        if sys.platform == "win32":
            return _by_folder(loaded, caller.partition(".")[0])
        module = ctypes.CDLL(sys.modules[caller].__file__)
        return [library for library in loaded if _is_linked_to(module, library)]


def _is_linked_to(module: ctypes.CDLL, library: Any) -> bool:
    """Compare symbols' addresses, since `dlsym` on a module also searches the libraries that it links to."""
    for name in getattr(library, "check_symbols", ()):
        found, own = (ctypes.cast(getattr(x, name, 0), ctypes.c_void_p) for x in (module, library.dynlib))
        if own.value and found.value == own.value:
            return True
    return False


def _by_folder(loaded: list[Any], package: str) -> list[Any]:
    """Pick the libraries of `package` by their paths, since Windows looks up a symbol in one file only.

    A wheel keeps its libraries in `<package>.libs`.
    """
    folders = [(library, os.path.basename(os.path.dirname(library.filepath))) for library in loaded]
    own = [library for library, folder in folders if folder == f"{package}.libs"]
    return own or [library for library, folder in folders if not folder.endswith(".libs")]
