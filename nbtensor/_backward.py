"""The reverse walk: from an output's gradient to those of the tensors that it was computed from."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from nbtensor._base.dtypes import is_float
from nbtensor._core.apply import common_device, node_of
from nbtensor._core.grad_mode import recording
from nbtensor._core.node import Node
from nbtensor._core.state import TensorLike, TensorState, as_tensor
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import ones_like

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def backward(output: Tensor, /, gradient: TensorLike | None = None, retain_graph: bool = False) -> None:
    """Add the gradient of this tensor to `grad` of each tracked tensor that it came from.

    That is every leaf, and every intermediate result that is still referred to.

    Parameters
    ----------
    gradient
        The weight of each element. It is needed unless there is only one.
    retain_graph
        Keep the values that the graph has saved, so that it can be walked again.

    Examples
    --------
    >>> x = nbt.Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """
    root = _tracked(output, "the output", "backward")
    seed, nodes = _seed(output, gradient, "backward"), _reachable(root)
    held = {node: x for node in nodes if (x := node.tensor()) is not None and x._node is node}
    with recording(False):
        for node, total in list(_walk(nodes, seed, held, free=not retain_graph)):
            x = held[node]
            if x.grad is None:
                x.grad = total
            else:
                x.grad += total


def gradient(
    output: Tensor,
    /,
    *targets: Tensor,
    gradient: TensorLike | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """Return the gradient of this tensor by each of `targets`. No `grad` changes, and nothing is freed.

    Parameters
    ----------
    gradient
        The weight of each element. It is needed unless there is only one.
    create_graph
        Track the results, so that they can be differentiated in turn.

    Examples
    --------
    >>> x = nbt.Tensor(2.0, requires_grad=True)
    >>> (slope,) = (x**3).gradient(x, create_graph=True)
    >>> slope.gradient(x)
    [Tensor(12.)]
    """
    wanted = [_tracked(target, f"target {k}", "gradient") for k, target in enumerate(targets)]
    root = _tracked(output, "the output", "gradient")
    seed, nodes = _seed(output, gradient, "gradient"), _reachable(root)
    for k in (k for k, node in enumerate(wanted) if node not in nodes):
        raise RuntimeError(f"gradient: the output was not computed from target {k}; leave it out")
    with recording(create_graph):
        found = dict(_walk(nodes, seed, set(wanted), free=False))
    return [found[node] for node in wanted]


def _tracked(x: Tensor, what: str, op: str) -> Node:
    if not isinstance(x, TensorState):
        raise TypeError(f"{op}: {what} must be a Tensor, not {type(x).__name__}")
    if not is_float(x.dtype):
        raise RuntimeError(
            f"{op}: {what} has dtype {x.dtype}, and only real floats have gradients; use astype"
        )
    if (node := node_of(x)) is None:
        raise RuntimeError(
            f"{op}: {what} is not tracked; set requires_grad=True on the inputs before computing"
        )
    return node


def _seed(output: Tensor, gradient: TensorLike | None, op: str) -> Tensor:
    if gradient is None:
        if output.size != 1:
            raise RuntimeError(f"{op}: the output has shape {output.shape}; sum it, or pass gradient=")
        return ones_like(output)
    seed = as_tensor(gradient, op, output.device)
    common_device([output, seed], op)
    if seed.shape != output.shape:
        raise ValueError(f"{op}: the gradient has shape {seed.shape}, but the output has {output.shape}")
    return seed.astype(output.dtype, copy=False)


def _reachable(root: Node) -> dict[Node, None]:
    """`root` and all its ancestors, with parents first."""
    seen, pending = {root}, [root]
    while pending:
        for parent in pending.pop().parents:
            if parent is not None and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return dict.fromkeys(sorted(seen, key=lambda node: node.number))


def _walk(
    nodes: Collection[Node], seed: Tensor, targets: Collection[Node], free: bool
) -> Iterator[tuple[Node, Tensor]]:
    """The gradient of each of `targets`, in memory of its own. `seed` is that of the last of `nodes`."""
    edges: dict[Node, list[tuple[int, Node]]] = {}  # of the nodes that lead to a target
    for node in nodes:
        leading = [
            (k, parent) for k, parent in enumerate(node.parents) if parent is not None and parent in edges
        ]
        if leading or node in targets:
            edges[node] = leading
            for position, _ in leading:
                node.check(position)

    totals = {next(reversed(edges)): seed} if edges else {}
    owned: set[Node] = set()  # whose totals nothing else refers to, so that they may be added to in place
    for node in reversed(edges):
        total = totals.pop(node)
        for position, parent in edges[node]:
            part = _conformed(node.pull_back(position, total), parent)
            fresh = part is not total and part._storage is None and part._node is None
            if parent not in totals:
                totals[parent] = part
            elif parent in owned and part._node is None:
                totals[parent] += part
                continue
            else:
                totals[parent] = totals[parent] + part
                fresh = totals[parent]._node is None
            (owned.add if fresh else owned.discard)(parent)
        if free and node.saved:
            node.saved = None
        if node in targets:
            yield node, total if node in owned and not edges[node] else total.copy()


def _conformed(part: Tensor, node: Node) -> Tensor:
    """A rule's result with the shape, dtype and device of its tensor: broadcasting is undone here."""
    if part.shape != node.shape:
        extra = part.ndim - len(node.shape)
        spread = [k for k, size in enumerate(node.shape, extra) if size == 1]
        part = part.sum((*range(extra), *spread), keepdims=not extra)
        if part.shape != node.shape:
            part = part.reshape(node.shape)
    if part.dtype != node.dtype or part._device is not node.device:
        part = convert(part, node.dtype, node.device, None, False, "backward")
    return part
