"""MXNet's autograd: only ops within `record` are recorded, and integer arrays have gradients too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base.graphs import topological_order
from nbtensor._base.scopes import Scope, decorating, setting
from nbtensor._core.apply import node_of
from nbtensor._core.grad_mode import recording
from nbtensor._core.node import Node, ancestry
from nbtensor.compat.mxnet._state import (
    Leaf,
    Record,
    State,
    as_floats,
    is_recorded,
    modes,
    proxy_of,
    wrapped,
)
from nbtensor.compat.mxnet.base import MXNetError, translated, unsupported

__all__ = [
    "Function", "backward", "grad", "is_recording", "is_training", "mark_variables", "pause", "predict_mode",
    "record", "train_mode",
]  # fmt: skip


@decorating
def _within(records: bool | None, trains: bool) -> Scope:
    return setting(modes, (is_recording() if records is None else records, trains))


def record(train_mode: bool = True) -> Any:
    """Return a context manager in which ops are recorded."""
    return _within(True, train_mode)


def pause(train_mode: bool = False) -> Any:
    """Return a context manager in which ops are not recorded."""
    return _within(False, train_mode)


def train_mode() -> Any:
    """Return a context manager in which `is_training` is true."""
    return _within(None, True)


def predict_mode() -> Any:
    """Return a context manager in which `is_training` is false."""
    return _within(None, False)


def is_recording() -> bool:
    """Return whether ops are being recorded."""
    return modes.get()[0]


def is_training() -> bool:
    """Return whether layers act as in training."""
    return modes.get()[1]


def mark_variables(variables: Any, gradients: Any, grad_reqs: str | Sequence[str] = "write") -> None:
    """Make `variables` leaves whose gradients go to `gradients`.

    `grad_reqs`, or each item of it, is "write", "add" or "null".
    """
    arrays, targets = _listed(variables), _listed(gradients)
    requests = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else grad_reqs
    for x, target, grad_req in zip(arrays, targets, requests, strict=True):
        if grad_req not in ("write", "add", "null"):
            raise MXNetError(f"grad_req must be 'write', 'add' or 'null', not {grad_req!r}")
        if (x.shape, x.dtype) != (target.shape, target.dtype):
            raise MXNetError(
                f"mark_variables: a gradient must have its array's shape {x.shape} and dtype "
                f"{x.dtype.__name__}, not {target.shape} and {target.dtype.__name__}"
            )
        proxy = as_floats(x._tensor).detach().requires_grad_(grad_req != "null")
        x._record = Leaf(proxy._node, proxy=proxy, grad=target, grad_req=grad_req)


def backward(heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True) -> None:
    """Fill `grad` of each leaf that `heads` were computed from. `head_grads` defaults to ones."""
    arrays, seeds = _heads(heads, head_grads, "backward")
    history = _history(arrays)
    if not (leaves := _leaves_in(history)):
        raise MXNetError(
            "backward: the heads were not computed from any array that requires a gradient; "
            "call attach_grad() before recording"
        )
    grads = _gradients_of(arrays, seeds, leaves, False, train_mode)
    with translated(), recording(False):
        for leaf, gradient in zip(leaves, grads, strict=True):
            target = leaf.grad._tensor
            target[...] = (
                target + gradient.astype(target.dtype)
                if leaf.grad_req == "add"
                else gradient.astype(target.dtype)
            )
            leaf.is_fresh = True
    _free(() if retain_graph else history)


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[Any]:
    """Return a list of the gradients of `heads` with respect to the leaves `variables`. No `grad` changes.

    With `create_graph`, the results are recorded and can be differentiated, and `retain_graph` defaults to
    True.
    """
    (arrays, seeds), wanted = _heads(heads, head_grads, "grad"), _listed(variables)
    history = _history(arrays)
    if not wanted:
        raise MXNetError("grad: needs at least one variable")
    for k, x in enumerate(wanted):
        if not isinstance(getattr(x, "_record", None), Leaf) or not x._record.node:
            raise MXNetError(
                f"grad: variable {k} does not require a gradient; call attach_grad() before recording"
            )
        if x._record not in history:
            raise MXNetError(f"grad: the heads were not computed from variable {k}")
    grads = _gradients_of(arrays, seeds, [x._record for x in wanted], create_graph, train_mode)
    leaves = _leaves_in(_history([*arrays, *(x for x in seeds if x is not None and is_recorded(x))]))

    def result(x: State, gradient: Tensor) -> Any:
        reached = _reached(gradient)
        record = Record(
            node_of(gradient), [leaf for leaf in leaves if leaf.node in reached or leaf is x._record]
        )
        return wrapped(
            gradient.detach().astype(x._tensor.dtype), x._context, record if create_graph else None
        )

    results = [*map(result, wanted, grads)]
    _free(() if (create_graph if retain_graph is None else retain_graph) else history)
    return results


class Function:
    """An op with a custom derivative. Define `forward` and `backward`, and call each instance once.

    Neither method is recorded, so both may use NumPy. There is no second derivative.

    Examples
    --------
    >>> from nbtensor.compat.mxnet import autograd, nd
    >>> class Round(autograd.Function):
    ...     def forward(self, x):
    ...         return nd.round(x)
    ...
    ...     def backward(self, dy):
    ...         return dy
    >>> x = nd.array([1.4])
    >>> x.attach_grad()
    >>> with autograd.record():
    ...     y = 3 * Round()(x)
    >>> autograd.grad(y, x)[0].asnumpy()
    array([3.], dtype=float32)
    """

    saved_tensors: tuple[Any, ...] = ()
    _used = False

    def forward(self, *inputs: Any) -> Any:
        """Return an array, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *output_grads: Any) -> Any:
        """Return the gradient of each input, given that of each result."""
        raise NotImplementedError(f"{type(self).__name__} must define backward")

    def save_for_backward(self, *args: Any) -> None:
        """Keep `args` as `saved_tensors`."""
        self.saved_tensors = args

    def __call__(self, *inputs: Any) -> Any:
        name = type(self).__name__
        if self._used:
            raise AssertionError(f"{name}: each instance of a Function can be called only once; make another")
        self._used = True
        with pause(is_training()):
            returned = self.forward(*inputs)
        parents = [x._record for x in inputs if isinstance(x, State) and x._record and is_recorded(x)]
        if not (is_recording() and parents):
            return returned
        outputs = _arrays(returned, f"the results of {name}.forward")
        given = [
            proxy_of(x) if is_recorded(x) else x._tensor for x in _arrays(inputs, f"the inputs of {name}")
        ]
        kinds, count = [(x._tensor.dtype, x._context) for x in outputs], len(inputs)

        def pull_back(_: None, cotangents: list[Tensor]) -> tuple[Tensor, ...]:
            pairs = zip(cotangents, kinds, strict=True)
            found = self.backward(*[wrapped(g.astype(dtype), context) for g, (dtype, context) in pairs])
            grads = _arrays(found, f"the results of {name}.backward")
            if len(grads) != count:
                raise MXNetError(f"{name}.backward must return {count} gradients, not {len(grads)}")
            return tuple(x._tensor for x in grads)

        op = _with_rule(name, [as_floats(x._tensor) for x in outputs], pull_back)
        with translated(), recording(True):
            proxies = op(*given)
        results = [
            wrapped(proxy.detach().astype(dtype), context, Record(node_of(proxy), parents))
            for proxy, (dtype, context) in zip(proxies, kinds, strict=True)
        ]
        return results[0] if isinstance(returned, State) else type(returned)(results)


def _with_rule(name: str, values: list[Tensor], pull_back: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that returns the precomputed `values`, and whose VJP is `pull_back`."""

    def known(*_: Tensor) -> list[Tensor]:
        return values

    known.__name__ = name
    op = nbt.custom_vjp(known)
    op.defvjp(lambda *_: (values, None), pull_back)
    return op


def _heads(heads: Any, head_grads: Any, op: str) -> tuple[list[Any], list[Any]]:
    """Validate the heads, and return them with their cotangents. A missing cotangent is None."""
    arrays = _listed(heads)
    seeds = [None] * len(arrays) if head_grads is None else _listed(head_grads)
    if not all(x is not None and is_recorded(x) and not isinstance(x._record, Leaf) for x in arrays):
        raise MXNetError(
            f"{op}: the array is not in a graph; compute it within autograd.record(), from arrays "
            "that have had attach_grad(), and pass retain_graph=True to differentiate it twice"
        )
    with translated():
        shapes, given = ([x if x is None else x.shape for x in part] for part in (arrays, seeds))
        if len(given) != len(shapes) or any(b not in (None, a) for a, b in zip(shapes, given, strict=True)):
            raise ValueError(f"{op}: the heads have shapes {shapes}, but their gradients have {given}")
    return arrays, seeds


def _history(arrays: Sequence[Any]) -> list[Record]:
    return topological_order([x._record for x in arrays], lambda record: record.parents)


def _leaves_in(history: Sequence[Record]) -> list[Leaf]:
    return [leaf for leaf in history if isinstance(leaf, Leaf) and leaf.node]


def _reached(x: Tensor) -> set[Node]:
    return set(ancestry([node] if (node := node_of(x)) else []))


def _gradients_of(
    arrays: list[Any], seeds: list[Any], leaves: list[Leaf], create_graph: bool, train_mode: bool
) -> list[Tensor]:
    """Return each leaf's gradient.

    All heads share one backward pass, so a `Function` gets complete cotangents.
    """

    def joined(parts: list[Tensor]) -> Tensor:
        return nbt.concat([x.to(parts[0].device) for x in parts], None) if parts[1:] else parts[0]

    def cotangent(head: Tensor, seed: Any) -> Tensor:
        if seed is None:
            return nbt.ones_like(head)
        return proxy_of(seed) if create_graph else seed._tensor

    with translated(), recording(True), pause(train_mode):
        heads = [*map(proxy_of, arrays)]
        weights = [*map(cotangent, heads, seeds)]
        reached, grads = _reached(head := joined(heads)), dict[Leaf, Tensor]()
        if found := [leaf for leaf in leaves if leaf.node in reached]:
            targets = [leaf.proxy for leaf in found]
            gradients = head.gradient(*targets, gradient=joined(weights), create_graph=create_graph)
            grads.update(zip(found, gradients, strict=True))
        return [grads[leaf] if leaf in grads else nbt.zeros_like(leaf.proxy) for leaf in leaves]


def _free(history: Sequence[Record]) -> None:
    for record in history:
        if not isinstance(record, Leaf):
            record.node, record.parents, record.freed = None, (), True


def _arrays(values: Any, what: str) -> list[Any]:
    listed = list(values) if isinstance(values, list | tuple) else [values]
    if not all(isinstance(x, State) for x in listed):
        raise TypeError(f"{what} must be NDArrays, not {[type(x).__name__ for x in listed]}")
    return listed


def _listed(arrays: Any) -> list[Any]:
    listed = list(arrays) if isinstance(arrays, list | tuple) else [arrays]
    for x in (x for x in listed if x is not None and not isinstance(x, State)):
        raise TypeError(f"autograd needs NDArrays, not {type(x).__name__}; mx.nd.array makes them")
    return listed


__getattr__ = unsupported("mx.autograd")
