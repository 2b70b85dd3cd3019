"""Whether ops are recorded for differentiation. Each thread and each async task has its own setting."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextvars import ContextVar
from typing import Any

from nbtensor._base.scopes import Scope, decorating, setting
from nbtensor._core.mode import RECORDING, current_mode, mode_with

_written: ContextVar[MutableMapping[int, Any] | None] = ContextVar("nbtensor_written", default=None)
written_in_transform = _written.get  # None, unless a transform such as `grad` is running its function


def gathering_writes(written: MutableMapping[int, Any]) -> Scope:
    """The scope of a transform, in which `written` collects the tensors that tracked writes change."""
    return setting(_written, written)


def is_recording() -> bool:
    return current_mode()[RECORDING]


def recording(enabled: bool) -> Scope:
    return mode_with(RECORDING, enabled)


@decorating
def no_grad() -> Scope:
    """Record no graph in this thread, within a ``with`` block or a decorated function.

    This is also where a leaf that requires gradients may be written, as an optimizer does. The body
    of a decorated generator or ``async def`` is untracked too, and the code that drives it is not affected.

    Examples
    --------
    >>> w = nbt.Tensor([1.0, 2.0], requires_grad=True)
    >>> with nbt.no_grad():
    ...     w -= 0.5
    >>> w
    Tensor([0.5, 1.5], requires_grad=True)
    """
    return recording(False)
