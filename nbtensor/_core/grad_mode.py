"""Whether ops are recorded for differentiation. Each thread and each async task has its own setting."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

_recording = ContextVar("nbtensor_recording", default=True)
is_recording = _recording.get

_written: ContextVar[MutableMapping[int, Any] | None] = ContextVar("nbtensor_written", default=None)
written_in_transform = _written.get  # None, unless a transform such as `grad` is running its function


@contextlib.contextmanager
def transforming() -> Iterator[MutableMapping[int, Any]]:
    """Record, and gather the tensors that recorded writes change."""
    written: MutableMapping[int, Any] = weakref.WeakValueDictionary()
    token = _written.set(written)
    try:
        with recording(True):
            yield written
    finally:
        _written.reset(token)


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
