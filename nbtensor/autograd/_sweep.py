"""Forward mode in one sweep, for graphs of elementwise ops, views and gathers, as most fitted models are.

An elementwise op's Jacobian is diagonal, so its rule serves a tangent just as it does a gradient.
"""

from __future__ import annotations

from typing import Any

from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import no_grad
from nbtensor._core.node import Node
from nbtensor._ops.creation import zeros
from nbtensor._ops.fused_rules import elementwise_part
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor._walk import Walk, is_zero


def can_sweep(walk: Walk) -> bool:
    steps: list[Any] = [node for node, positions in walk.edges.items() if positions]
    return all(node.primitive.view or node.primitive.tangent or "loop" in node.options for node in steps)


def sweep(walk: Walk, tangents: dict[Node, Tensor]) -> dict[Node, Tensor]:
    """Add to `tangents` those that follow from them and are not plainly zero. They may share memory."""
    walk.check()
    cache: dict[Any, Any] = {}
    node: Any
    with no_grad():
        for node, positions in walk.edges.items():
            if positions and node.primitive.tangent:
                _by_own_rule(node, positions, tangents, cache)
                continue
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


def _by_own_rule(
    node: Any, positions: tuple[int, ...], tangents: dict[Node, Tensor], cache: dict[Any, Any]
) -> None:
    """Zeros stand in for the tangents that are missing, so that one kernel serves every pass."""
    parents = {k: node.parents[k] for k in positions}
    if all(parent not in tangents or is_zero(tangents[parent]) for parent in parents.values()):
        return
    given = {
        k: tangents[x] if x in tangents else zeros(x.shape, x.dtype, device=x.device)
        for k, x in parents.items()
    }
    part = node.primitive.tangent(given, lambda name: node.argument(name, positions, False, cache))
    part = broadcast_to(part.astype(node.dtype, copy=False), node.shape)
    tangents[node] = tangents[node] + part if node in tangents else part
