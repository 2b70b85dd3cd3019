"""The threads that are recording the CPU's kernels for a compiled program, and so must not run them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any

recorders: dict[int, Any] = {}  # by thread. It is nearly always empty, which is the quickest test


def recorder() -> Any:
    """This thread's `_kernels.cpu.commands.HostRecorder`, or None."""
    return recorders.get(get_ident()) if recorders else None


def preparation(function: Callable[..., None]) -> Callable[..., None]:
    """Mark a function that only compiles ahead of need. It runs once, and not for a recording."""
    once = functools.cache(function)

    def prepare(*arguments: Hashable) -> None:
        if not (recorders and recorder()):
            once(*arguments)

    return prepare
