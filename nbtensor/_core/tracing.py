"""Whether a function is being traced. Each thread and each async task has its own answer."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from nbtensor._base.scopes import Scope, setting

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_trace: ContextVar[Any] = ContextVar("nbtensor_trace", default=None)
tracing = _trace.get  # gives the `_graph.trace.Trace`, or None


def traced_by(trace: Any) -> Scope:
    return setting(_trace, trace)


def stop_tracing() -> None:
    _trace.set(None)


def tracing_with(*tensors: Tensor) -> Any:
    """The trace, if there is one and it can take all these tensors."""
    trace = tracing()
    return trace if trace is not None and trace.takes(tensors) else None


def lifted(x: Tensor) -> Tensor:
    """`x`, or under a trace, the tensor that stands for it."""
    return x if tracing() is None or (trace := tracing_with(x)) is None else trace.lifted(x)


def leave_trace(reason: str) -> None:
    """Give every tensor real memory, and go on plainly. `reason` says what the function did, and a remedy."""
    if (trace := tracing()) is not None:
        trace.abandon(reason)
