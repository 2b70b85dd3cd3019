"""Whether a function is being traced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtensor._base.scopes import Scope
from nbtensor._core.mode import TRACE, current_mode, mode_with, set_mode

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def tracing() -> Any:
    """The `_graph.trace.Trace`, or None."""
    return current_mode()[TRACE]


def traced_by(trace: Any) -> Scope:
    return mode_with(TRACE, trace)


def stop_tracing() -> None:
    set_mode((None, *current_mode()[1:]))


def tracing_with(*tensors: Tensor) -> Any:
    """The trace, if there is one and it can take all these tensors."""
    trace = current_mode()[TRACE]
    return trace if trace is not None and trace.try_lift(tensors) else None


def lifted(x: Tensor) -> Tensor:
    """`x`, or under a trace, the traced tensor that stands for it."""
    trace = current_mode()[TRACE]
    return x if trace is None or not trace.try_lift((x,)) else trace.lifted(x)


def leave_trace(reason: str) -> None:
    """Abandon any trace, and continue eagerly. `reason` says what the function did, and how to avoid it."""
    if (trace := current_mode()[TRACE]) is not None:
        trace.abandon(reason)
