"""Forward mode in one sweep, for graphs of elementwise ops and views, which most models to be fitted are.

An elementwise op's Jacobian is diagonal, so its rule serves a tangent just as it does a gradient.
"""

from __future__ import annotations

from typing import Any

from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.node import Node
from nbtensor._ops.fused_rules import elementwise_part
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor._walk import Walk, is_zero


def can_sweep(walk: Walk) -> bool:
    steps: list[Any] = [node for node, positions in walk.edges.items() if positions]
    return all(node.primitive.view or "loop" in node.options for node in steps)


def sweep(walk: Walk, tangents: dict[Node, Tensor]) -> dict[Node, Tensor]:
    """Add to `tangents` those that follow from them and are not plainly zero. They may share memory."""
    walk.check()
    cache: dict[Any, Any] = {}
    node: Any
    with no_grad():
        for node, positions in walk.edges.items():
            for position in positions:
                if (given := tangents.get(node.parents[position])) is None or is_zero(given):
                    continue
                if node.primitive.view:
                    part = apply(node.primitive, given, **node.options)
                else:
                    given = given if given.dtype == node.dtype else given.astype(node.dtype)
                    spread = given if given.shape == node.shape else broadcast_to(given, node.shape)
                    part = elementwise_part(node, position, spread, cache)
                    part = part if part.dtype == node.dtype else part.astype(node.dtype)
                tangents[node] = tangents[node] + part if node in tangents else part
    return tangents
