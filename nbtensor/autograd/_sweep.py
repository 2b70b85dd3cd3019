"""Forward mode: one sweep over the recorded graph, from its inputs on, gives each node its tangent.

Most ops need no JVP rule. An elementwise op's Jacobian is diagonal, so its VJP rule works on a tangent just
as on a cotangent, and a view is its own derivative. Any other VJP rule is linear in its cotangent, so
differentiating it with respect to that cotangent gives the JVP. Under a trace, dead code elimination removes
the unneeded half of that work.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from nbtensor._core.apply import apply, node_of
from nbtensor._core.grad_mode import is_recording, recording
from nbtensor._core.node import Node, ancestry, next_number
from nbtensor._core.primitive import LINK
from nbtensor._core.tracing import tracing
from nbtensor._ops.creation import empty, ones, zeros
from nbtensor._ops.fused_rules import apply_fused_rule
from nbtensor._ops.views import broadcast_to
from nbtensor._reverse.walk import Walk, is_zero
from nbtensor._tensor import Tensor


def is_sweep_faster(walk: Walk) -> bool:
    """Whether an eager sweep beats transposing the whole graph at once.

    It does if no op needs transposing on its own, and none is a write, which would copy its whole tensor.
    """
    steps: list[Any] = [node for node, positions in walk.edges.items() if positions]
    return all(
        node.primitive.view
        or "loop" in node.options
        or (node.primitive.tangent and node.primitive.replays and not node.primitive.consumes)
        for node in steps
    )


def sweep(walk: Walk, tangents: dict[Node, Any]) -> dict[Node, Any]:
    """Propagate `tangents` through the graph, and return those of all nodes but the ones known to be zero.

    The tangents may share memory, and are differentiable if ops are being recorded. An op with several
    results gets a list of them.
    """
    walk.check()
    cache: dict[Any, Any] = {}
    is_eager, result_nodes = not (is_recording() or tracing()), _result_nodes_in(walk)
    node: Any
    for node, positions in walk.edges.items():
        given = {k: tangents[node.parents[k]] for k in positions if tangents.get(node.parents[k]) is not None}
        given = {k: x for k, x in given.items() if not (is_eager and is_zero(x))}
        if not given:
            continue
        if node.is_result:
            tangent = given[0][node.options["position"]]
        elif node.primitive.view:
            is_dense = is_eager or given[0]._array.flags.c_contiguous
            tangent = apply(node.primitive, given[0] if is_dense else given[0].copy(), **node.options)
        elif "loop" in node.options:
            tangent = _elementwise(node, given, cache, is_eager)
        elif node.primitive.tangent:
            tangent = _by_own_rule(node, positions, given, cache)
        else:
            tangent = _by_transposing(node, given, result_nodes.get(node))
        tangents[node] = tangent if tangent is None or type(tangent) is list else _cast_like(tangent, node)
    return {node: x for node, x in tangents.items() if x is not None}


def _cast_like(x: Tensor, node: Node) -> Tensor:
    """Cast and broadcast a tangent to the dtype, device and shape of `node`."""
    x = x.real if x.dtype.kind == "c" != node.dtype.kind else x
    x = x if (x.dtype, x.device) == (node.dtype, node.device) else x.astype(node.dtype).to(node.device)
    return x if x.shape == node.shape else broadcast_to(x, node.shape)


def _elementwise(node: Node, given: dict[int, Tensor], cache: dict[Any, Any], is_eager: bool) -> Tensor:
    """Return the tangent of an elementwise op: the sum of each input's VJP rule, applied to its tangent."""
    parts = []
    for position, x in given.items():
        if x.dtype.kind == "c" != node.dtype.kind:  # as for abs, whose tangent is the real part of this
            parts += node.pull_back([position], x, is_recording(), cache)
        elif is_eager:
            parts.append(apply_fused_rule(node, position, _cast_like(x, node), cache))
        else:
            parts += node.pull_back([position], _cast_like(x, node), is_recording(), cache)
    first, *others = (_cast_like(part, node) for part in parts)
    return sum(others, first)


def _by_own_rule(
    node: Any, positions: tuple[int, ...], given: dict[int, Tensor], cache: dict[Any, Any]
) -> Any:
    """Apply the primitive's `tangent` rule. Missing tangents become zeros, so one kernel serves all."""
    parents = {k: node.parents[k] for k in positions}
    given = {
        k: given[k] if k in given else zeros(x.shape, x.dtype, device=x.device) for k, x in parents.items()
    }

    def named(name: str) -> Any:
        if name == "zero":
            return zeros(node.shape, node.dtype, device=node.device)
        return node.argument(name, positions, is_recording(), cache)

    return node.primitive.tangent(given, named)


def _result_nodes_in(walk: Walk) -> dict[Any, list[Node]]:
    """Return, for each op with several results, the nodes of its individual results."""
    by_op: dict[Any, list[Node]] = {}
    for node in (node for node in walk.edges if node.is_result):
        by_op.setdefault(node.parents[0], []).append(node)
    return by_op


def _by_transposing(node: Node, given: dict[int, Tensor], result_nodes: Sequence[Node] | None) -> Any:
    """Return the node's tangent, by differentiating its VJP rule with respect to a dummy cotangent.

    This works on a copy of the node with new parents, so that no path through the real graph connects them.
    """
    links = {k: _link_node(node.parents[k]) for k in given}
    clone = copy.copy(node)
    clone.number, clone.parents = (
        next_number(),
        [links.get(k, parent) for k, parent in enumerate(node.parents)],
    )
    ends = [clone] if result_nodes is None else [copy.copy(result) for result in result_nodes]
    for end in ends if result_nodes else ():
        end.number, end.parents = next_number(), [clone]
    with recording(True):
        probes = [ones(end.shape, end.dtype, device=end.device, requires_grad=True) for end in ends]
    walk = Walk([*links.values(), *dict.fromkeys([clone, *ends])], set(links.values()))
    pulled = walk.run(dict(zip(ends, probes, strict=True)), create_graph=True)
    seeds: dict[Any, Tensor] = {}
    for k, link in links.items():
        if link in pulled and (root := node_of(pulled[link])) is not None:
            seeds[root] = seeds[root] + given[k] if root in seeds else given[k]
    targets: list[Any] = [probe._node for probe in probes]
    tangents = Walk(ancestry([*seeds], targets[0].number), set(targets)).run(
        seeds, create_graph=is_recording()
    )
    if result_nodes is None:
        return tangents.get(targets[0])
    parts: list[Any] = [None] * result_nodes[0].options["total"]
    for result, target in zip(result_nodes, targets, strict=True):
        parts[result.options["position"]] = tangents.get(target)
    return parts


def _link_node(parent: Any) -> Node:
    """Return a new identity node on top of `parent`."""
    node = Node(empty(parent.shape, parent.dtype, device=parent.device), LINK, [parent], {})
    node.rules = LINK.rules
    return node
