"""MXNet's gradients: only what runs within `record` is taped, and integers have them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import nbtensor as nbt
from nbtensor._base.graphs import ordered
from nbtensor._base.scopes import Scope, decorating, setting
from nbtensor._core.grad_mode import recording
from nbtensor._core.node import ancestry
from nbtensor.compat.mxnet._state import Leaf, Record, State, as_floats, is_recorded, modes, shadow_of
from nbtensor.compat.mxnet.base import MXNetError, translated, unsupported

__all__ = [
    "backward", "is_recording", "is_training", "mark_variables", "pause", "predict_mode", "record",
    "train_mode",
]  # fmt: skip


@decorating
def _within(records: bool | None, trains: bool) -> Scope:
    return setting(modes, (is_recording() if records is None else records, trains))


def record(train_mode: bool = True) -> Any:
    """Return a ``with`` block in which ops are taped."""
    return _within(True, train_mode)


def pause(train_mode: bool = False) -> Any:
    """Return one in which they are not."""
    return _within(False, train_mode)


def train_mode() -> Any:
    """Return one in which `is_training` is true."""
    return _within(None, True)


def predict_mode() -> Any:
    """Return one in which it is false."""
    return _within(None, False)


def is_recording() -> bool:
    """Return whether ops are being taped."""
    return modes.get()[0]


def is_training() -> bool:
    """Return whether layers act as in training."""
    return modes.get()[1]


def mark_variables(variables: Any, gradients: Any, grad_reqs: str | Sequence[str] = "write") -> None:
    """Make these arrays leaves, whose gradients go to those others: to "write", to "add", or "null"."""
    arrays, targets = _listed(variables), _listed(gradients)
    ways = [grad_reqs] * len(arrays) if isinstance(grad_reqs, str) else grad_reqs
    for x, grad, way in zip(arrays, targets, ways, strict=True):
        if way not in ("write", "add", "null") or (x.shape, x.dtype) != (grad.shape, grad.dtype):
            raise MXNetError(
                f"grad_req must be 'write', 'add' or 'null', not {way!r}, and a gradient like its array"
            )
        shadow = as_floats(x._tensor).detach().requires_grad_(way != "null")
        x._record = Leaf(shadow._node, shadow=shadow, grad=grad, way=way)


def backward(heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True) -> None:
    """Fill `grad` of each leaf that `heads` came from. By default each of their elements has weight 1."""
    arrays = _listed(heads)
    seeds = [None] * len(arrays) if head_grads is None else _listed(head_grads)
    if not all(is_recorded(x) and not isinstance(x._record, Leaf) for x in arrays):
        raise MXNetError(
            "backward: the array is not in a graph; compute it within autograd.record(), from arrays "
            "that have had attach_grad(), and pass retain_graph=True to differentiate it twice"
        )
    every: list[Record] = ordered([x._record for x in arrays], lambda record: record.parents)
    totals = {leaf: nbt.zeros_like(leaf.shadow) for leaf in every if isinstance(leaf, Leaf) and leaf.node}
    if not totals:
        raise MXNetError("backward: none of the arrays that this came from wants a gradient")
    with translated(), recording(False):
        for head, seed in zip(map(shadow_of, arrays), seeds, strict=True):
            reached = set(ancestry([head._node] if head._node else []))
            if found := [leaf for leaf in totals if leaf.node in reached]:
                weights = nbt.ones_like(head) if seed is None else seed._tensor
                slopes = head.gradient(*(leaf.shadow for leaf in found), gradient=weights)
                for leaf, slope in zip(found, slopes, strict=True):
                    totals[leaf] += slope
        for leaf, total in totals.items():
            grad = leaf.grad._tensor
            grad[...] = grad + total.astype(grad.dtype) if leaf.way == "add" else total.astype(grad.dtype)
    for spent in () if retain_graph else (record for record in every if not isinstance(record, Leaf)):
        spent.node, spent.parents, spent.freed = None, (), True


def _listed(arrays: Any) -> list[Any]:
    listed = list(arrays) if isinstance(arrays, list | tuple) else [arrays]
    for x in (x for x in listed if x is not None and not isinstance(x, State)):
        raise TypeError(f"autograd needs NDArrays, not {type(x).__name__}; mx.nd.array makes them")
    return listed


__getattr__ = unsupported("mx.autograd")
