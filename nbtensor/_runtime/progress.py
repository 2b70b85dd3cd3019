"""Printing a notice when compiling keeps an interactive user waiting."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

MESSAGE = "nbtensor: compiling on first use. The machine code is cached, so later runs start sooner."
DELAY = 1.5  # seconds of compiling before the message
GAP = 1.0  # compiles less than this many seconds apart count as one wait

_timing = threading.Lock()  # held by the one compile that is being timed
_waited = _last_end = 0.0
_silent = False


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Count the time in this block as compiling.

    A timer thread writes the message, so it can come mid-compile.
    """
    global _waited, _last_end
    if not _is_watched() or not _timing.acquire(blocking=False):
        yield
        return
    start = time.monotonic()
    earlier = _waited if start - _last_end < GAP else 0.0
    timer = threading.Timer(DELAY - earlier, _announce)
    try:
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # no thread can be started
            timer.start()
        yield
    finally:
        timer.cancel()
        _last_end = time.monotonic()
        _waited = earlier + _last_end - start
        _timing.release()
        if timer.is_alive():
            timer.join()


def silence() -> None:
    """Write no message from now on, in this process."""
    global _silent
    _silent = True


def _is_watched() -> bool:
    """Whether this is a main process, with a terminal or a notebook, that is running no tests."""
    if _silent or os.environ.get("NBTENSOR_PROGRESS", "").strip() == "0":
        return False
    if (
        os.environ.keys() & {"PYTEST_VERSION", "PYTEST_CURRENT_TEST"}
        or type(sys.stdout).__module__ == "doctest"
    ):
        return False
    if (parent := getattr(sys.modules.get("multiprocessing"), "parent_process", None)) and parent():
        return False
    try:
        return type(sys.stderr).__module__.startswith("ipykernel.") or sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # it is missing or closed
        return False


def _announce() -> None:
    if not _is_watched():
        return
    silence()
    with contextlib.suppress(OSError, ValueError):
        if tqdm := getattr(sys.modules.get("tqdm"), "tqdm", None):
            # `tqdm.write` keeps the user's progress bars intact. It must not take their lock, which the
            # compiling thread may hold.
            tqdm.write(MESSAGE, sys.stderr, nolock=True)
        else:
            sys.stderr.write(MESSAGE + "\n")
        sys.stderr.flush()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=silence)
