"""Detecting a traced function's side effects on Python objects, which a replay would not repeat."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from typing import Any

from nbtensor._base.scopes import Scope, calls
from nbtensor._compile.guard_code import CacheMiss
from nbtensor._compile.guards import Guards
from nbtensor._compile.purity import same
from nbtensor._graph.trace import Trace


def first_difference(before: Guards, after: Guards) -> tuple[CacheMiss | None, bool]:
    """Return the first thing that a call changed, and whether it is a number, such as a counter.

    The guards were found `before` and `after` the call, so a change shows in their constants or their source.
    """
    if after.escaped is not None:
        return CacheMiss(*after.escaped[:2]), False
    old, new = (list(guards.scope.values()) for guards in (before, after))
    for k, (a, b) in enumerate(zip(old, new, strict=False)):
        if not (
            same(a, b)
            or type(a) is type(b) is CacheMiss
            or (type(a) is types.MappingProxyType and type(b) is type(a))
        ):
            miss = next((x for x in old[k:] if type(x) is CacheMiss), CacheMiss("its state", None))
            return miss, type(a) in (int, float) and type(b) in (int, float)
    for a, b in zip(before.lines, after.lines, strict=False):
        if a != b:
            return before.scope.get(a.rpartition(" ")[2], CacheMiss("its state", None)), False
    old_ids, new_ids = ([*map(id, (*guards.tensors, *guards.arrays))] for guards in (before, after))
    if old_ids != new_ids or len(before.lines) != len(after.lines):
        return CacheMiss("which tensors it holds", None), False
    return None, False


def detecting_calls(
    trace: Trace, codes: set[types.CodeType], ran: set[types.CodeType]
) -> contextlib.AbstractContextManager[Any]:
    """Within the block, add to `ran` each of `codes` that is called before the trace is abandoned."""

    def watch(frame: types.FrameType, *_: Any) -> None:
        if trace.is_abandoned:
            stop()
        elif frame.f_code in codes:
            ran.add(frame.f_code)

    install = sys.settrace if sys.gettrace() is None else sys.setprofile  # `settrace` sees far fewer events
    start, stop = (functools.partial(install, function) for function in (watch, None))
    return Scope(calls(start), calls(stop)) if codes else contextlib.nullcontext()
