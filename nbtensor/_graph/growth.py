"""Limits for a long trace: garbage collection runs less often, and past a maximum size tracing stops."""

from __future__ import annotations

import gc
import sys
from types import FrameType

from nbtensor._base.diagnostics import package_of

# From this many symbols on, the garbage collector's passes over them take much of the tracing time.
LONG_TRACE = 5000
GC_THRESHOLD = 200_000  # allocations between its passes from then on; Python's default is some hundreds


class Growth:
    """Watches the size of one trace.

    Call `must_stop` at each op once the graph has more than `checked_from` symbols, and `end` when tracing
    ends.
    """

    def __init__(self, max_symbols: float) -> None:
        self.max_symbols, self.checked_from = max_symbols, min(max_symbols, LONG_TRACE)
        self._threshold: int | None = None  # the collector's own threshold, if this has raised it
        self._entry: FrameType | None = None

    def must_stop(self, size: int) -> bool:
        """Whether the graph is too long, and this op is the first of a call from the user's code.

        Stopping later in a call is unsafe, since library code may still be using the trace that it found on
        entry.
        """
        if self.checked_from < self.max_symbols:
            self.checked_from = self.max_symbols
            if 0 < (threshold := gc.get_threshold()[0]) < GC_THRESHOLD:
                self._threshold = threshold
                gc.set_threshold(GC_THRESHOLD)
        if size <= self.max_symbols:
            return False
        entry = sys._getframe()
        while entry.f_back is not None and _is_library(entry.f_back):
            entry = entry.f_back
        self._entry = self._entry or entry
        return entry is not self._entry

    def end(self) -> None:
        if self._threshold is not None and gc.get_threshold()[0] == GC_THRESHOLD:
            gc.set_threshold(self._threshold)
        self._threshold = self._entry = None


def _is_library(frame: FrameType) -> bool:
    return (package := package_of(frame)) in ("nbtensor", "numpy") or package in sys.stdlib_module_names
