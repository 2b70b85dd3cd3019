"""Whether `fuse` is tracing, and what the ops then tell it. Each thread and each async task has its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from nbtensor._base.scopes import Scope, setting

if TYPE_CHECKING:
    from nbtensor._base.dtypes import Array
    from nbtensor._core.primitive import Primitive
    from nbtensor._tensor import Tensor


class Tracing(Protocol):
    """An op that knows nothing of this is still right: values are computed when `_data` is read."""

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor], options: dict[str, Any]) -> Tensor:
        """Takes the place of `apply`."""

    def constant(self, array: Array, device: str, shared: bool) -> Tensor:
        """A tensor for a Python number. One that is `shared` is never written."""

    def detach(self, x: Tensor) -> Tensor: ...

    def replace(self, out: Tensor, result: Tensor) -> bool:
        """Let `out` stand for `result` with no write, if nothing could tell."""

    def before_write(self, target: Tensor) -> None: ...

    def spoil(self) -> None:
        """Note that something has happened which a replay would not repeat."""


_tracer: ContextVar[Tracing | None] = ContextVar("nbtensor_tracer", default=None)
tracing = _tracer.get


def traced_by(tracer: Tracing | None) -> Scope:
    return setting(_tracer, tracer)


def spoil_trace() -> None:
    if (tracer := tracing()) is not None:
        tracer.spoil()
