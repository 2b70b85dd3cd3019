"""Which threads are recording CPU kernel launches for a compiled program, instead of running them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any

# The recorders by thread id. Hot paths first test whether this is empty, which it nearly always is.
recorders: dict[int, Any] = {}


def recorder() -> Any:
    """This thread's `_kernels.cpu.commands.HostRecorder`, or None."""
    return recorders.get(get_ident()) if recorders else None


def preparation(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a function that only precompiles kernels.

    It runs once for given arguments, and never in a recording.
    """
    once = functools.cache(function)

    def prepare(*arguments: Hashable) -> None:
        if not (recorders and recorder()):
            once(*arguments)

    return prepare
