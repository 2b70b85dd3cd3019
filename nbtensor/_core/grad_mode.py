"""Whether ops are recorded for differentiation. Each thread and each async task has its own setting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_recording = ContextVar("nbtensor_recording", default=True)
is_recording = _recording.get


@contextlib.contextmanager
def recording(enabled: bool) -> Iterator[None]:
    token = _recording.set(enabled)
    try:
        yield
    finally:
        _recording.reset(token)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record no graph in this thread, within a ``with`` block or a decorated function.

    This is also where a leaf that requires gradients may be written, as an optimizer does.

    Examples
    --------
    >>> w = nbt.Tensor([1.0, 2.0], requires_grad=True)
    >>> with nbt.no_grad():
    ...     w -= 0.5
    >>> w
    Tensor([0.5, 1.5], requires_grad=True)
    """
    with recording(False):
        yield
