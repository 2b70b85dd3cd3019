"""Callbacks for each op in a block of code, on which `detect_anomaly` and `checkpoint` are built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbtensor._base.scopes import Scope
from nbtensor._core.mode import OBSERVERS, current_mode, mode_with

if TYPE_CHECKING:
    from nbtensor._core.node import Node
    from nbtensor._core.primitive import Primitive
    from nbtensor._tensor import Tensor


class Observer:
    needs_every_op = True  # and its values, so a fused function falls back to eager execution

    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        """An op has run. `out` is a tensor or a tuple of them. `node` is None if it was not recorded."""

    def on_gradient(self, node: Node, incoming: Tensor, outgoing: Tensor) -> None:
        """One of the rules of `node` has run."""


def observers() -> tuple[Observer, ...]:
    return current_mode()[OBSERVERS]


def observed_by(*active: Observer) -> Scope:
    """Within the block, these are the only observers."""
    return mode_with(OBSERVERS, active)
