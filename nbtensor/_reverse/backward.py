"""The methods of a tensor that start a backward pass, and its hooks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base.dtypes import is_inexact
from nbtensor._core.apply import common_device, node_of
from nbtensor._core.conversions import warn_of_conversions
from nbtensor._core.grad_mode import recording
from nbtensor._core.node import Node, ancestry
from nbtensor._core.state import TensorLike, TensorState, as_tensor, wrap
from nbtensor._core.targets import placed
from nbtensor._core.tracing import tracing
from nbtensor._ops.creation import zeros_like
from nbtensor._ops.float_parts import conjugated
from nbtensor._reverse.walk import Walk

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_accumulating = threading.RLock()  # graphs in different threads may share a leaf
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_accumulating.acquire,
        after_in_parent=_accumulating.release,
        after_in_child=_accumulating.release,
    )


def backward(output: Tensor, /, gradient: TensorLike | None = None, retain_graph: bool = False) -> None:
    """Add the gradient of this tensor to `grad` of each tracked tensor that it came from.

    That is every leaf, and every intermediate result that is still referred to.

    Parameters
    ----------
    gradient
        The cotangent of this tensor: the vector in the vector-Jacobian product. It is needed unless the
        tensor has one element.
    retain_graph
        Keep the values that the graph has saved, so that `backward` can run on it again.

    Examples
    --------
    >>> x = nbt.Tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """
    root = tracked_node(output, "the output", "backward")
    seed, nodes = seed_for(output, gradient, "backward"), ancestry([root])
    warn_of_conversions(nodes)
    held = {node: x for node in nodes if (x := node.tensor()) is not None and x._node is node}
    hooked = [node for node in nodes if node.hooks]
    found = Walk(nodes, {*held, *hooked}).run({root: seed}, free=not retain_graph)
    with _accumulating, recording(False):
        for node, x in held.items():
            if x.grad is not None:
                x.grad += conjugated(found[node])
            elif tracing() is None:  # so that the checks of the property are not needed
                x._grad = conjugated(found[node])
            else:
                x.grad = conjugated(found[node])


def gradient(
    output: Tensor,
    /,
    *targets: Tensor,
    gradient: TensorLike | None = None,
    create_graph: bool = False,
) -> list[Tensor]:
    """Return the gradient of this tensor with respect to each of `targets`.

    Unlike `backward`, this changes no `grad`, and keeps the graph.

    Parameters
    ----------
    gradient
        The cotangent of this tensor: the vector in the vector-Jacobian product. It is needed unless the
        tensor has one element.
    create_graph
        Record the backward pass, so that its results can be differentiated again.

    Examples
    --------
    >>> x = nbt.Tensor(2.0, requires_grad=True)
    >>> (slope,) = (x**3).gradient(x, create_graph=True)
    >>> slope.gradient(x)
    [Tensor(12.)]
    """
    wanted = [tracked_node(target, f"target {k}", "gradient") for k, target in enumerate(targets)]
    root = tracked_node(output, "the output", "gradient")
    seed = seed_for(output, gradient, "gradient")
    nodes = ancestry([root], min([node.number for node in wanted], default=0))
    warn_of_conversions(nodes, ends_step=not create_graph)
    walk = Walk(nodes, set(wanted))
    for k, node in enumerate(wanted):
        if node not in walk.edges:
            raise RuntimeError(f"gradient: the output was not computed from target {k}; leave it out")
    found = walk.run({root: seed}, create_graph=create_graph)
    if "c" not in [node.dtype.kind for node in wanted]:
        return [found[node] for node in wanted]
    with recording(create_graph):
        return [conjugated(found[node]) for node in wanted]


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for x in tensors:
        x.grad = None if set_to_none or x.grad is None else zeros_like(x)


class HookHandle:
    """The result of `register_hook`."""

    def __init__(self, hooks: dict[object, Callable[[Tensor], Any]]) -> None:
        self._hooks, self._key = hooks, object()

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)


def register_hook(x: Tensor, /, hook: Callable[[Tensor], TensorLike | None]) -> HookHandle:
    """Call `hook` with the whole gradient of this tensor, each time that one is computed.

    What the hook returns, unless that is None, takes the place of the gradient.

    Examples
    --------
    >>> x = nbt.Tensor([1.0, 10.0], requires_grad=True)
    >>> handle = x.register_hook(lambda g: g.clip(-5, 5))
    >>> (x * x).sum().gradient(x)
    [Tensor([2., 5.])]
    >>> handle.remove()
    """
    node = tracked_node(x, "the tensor", "register_hook")
    if not callable(hook):
        raise TypeError(f"register_hook: the hook must be a function, not {hook!r}")
    if node.hooks is None:
        node.hooks = {}
    handle = HookHandle(node.hooks)
    node.hooks[handle._key] = hook
    return handle


def tracked_node(x: Tensor, what: str, op: str) -> Node:
    if (trace := tracing()) is not None:
        trace.walks_graph = True
    if not isinstance(x, TensorState):
        raise TypeError(f"{op}: {what} must be a Tensor, not {type(x).__name__}")
    if not is_inexact(x._array.dtype):
        raise RuntimeError(f"{op}: {what} has dtype {x.dtype}, which has no gradients; use astype")
    if (node := node_of(x)) is None:
        raise RuntimeError(
            f"{op}: {what} is not tracked; set requires_grad=True on the inputs before computing"
        )
    return node


def seed_for(output: Tensor, gradient: TensorLike | None, op: str) -> Tensor:
    if gradient is None:
        if (data := output._array).size != 1:
            raise RuntimeError(f"{op}: the output has shape {output.shape}; sum it, or pass gradient=")
        if data.dtype.kind == "c":
            raise RuntimeError(f"{op}: the output is complex; take its real part or abs, or pass gradient=")
        return wrap(placed(np.array(1, data.dtype, ndmin=data.ndim), output._device), output._device)
    seed = as_tensor(gradient, op, output.device)
    common_device([output, seed], op)
    if seed.shape != output.shape:
        raise ValueError(f"{op}: the gradient has shape {seed.shape}, but the output has {output.shape}")
    return conjugated(seed.astype(output.dtype, copy=False))
