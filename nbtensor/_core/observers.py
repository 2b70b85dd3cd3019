"""Tools that watch the ops of a block of code. Each thread and each async task has its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbtensor._core.node import Node
    from nbtensor._core.primitive import Primitive
    from nbtensor._tensor import Tensor


class Observer:
    def on_op(
        self,
        primitive: Primitive,
        out: Tensor,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        """An op has run. `node` is None if it was not recorded."""

    def on_gradient(self, node: Node, incoming: Tensor, outgoing: Tensor) -> None:
        """One of the rules of `node` has run."""


_observers: ContextVar[tuple[Observer, ...]] = ContextVar("nbtensor_observers", default=())
observers = _observers.get


@contextlib.contextmanager
def observed_by(*watching: Observer) -> Iterator[None]:
    """Within the block, these are the only observers."""
    token = _observers.set(watching)
    try:
        yield
    finally:
        _observers.reset(token)
