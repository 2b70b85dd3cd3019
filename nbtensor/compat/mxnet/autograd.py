"""MXNet's gradients: only what runs within `record` is taped, and integers have them too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import nbtensor as nbt
from nbtensor._base.graphs import ordered
from nbtensor._core.grad_mode import recording
from nbtensor.compat.mxnet._state import Record, State, modes
from nbtensor.compat.mxnet.base import MXNetError, translated, unsupported

__all__ = [
    "backward", "is_recording", "is_training", "mark_variables", "pause", "predict_mode", "record",
    "train_mode",
]  # fmt: skip


@contextlib.contextmanager
def _within(records: bool | None, trains: bool) -> Iterator[None]:
    token = modes.set((is_recording() if records is None else records, trains))
    try:
        yield
    finally:
        modes.reset(token)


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
        x._record, x._grad, x._grad_req = None, grad, way


def backward(heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True) -> None:
    """Fill `grad` of each leaf that `heads` came from. By default each of their elements has weight 1."""
    arrays = _listed(heads)
    seeds, roots = (
        [None] * len(arrays) if head_grads is None else _listed(head_grads),
        [x._record for x in arrays],
    )
    if any(root is None or root.shadow is None for root in roots):
        raise MXNetError(
            "backward: the array is not in a graph; compute it within autograd.record(), "
            "from arrays that have "
            "had attach_grad(), and pass retain_graph=True to differentiate it twice"
        )
    every: list[Record] = ordered(roots, lambda record: record.parents)
    uses = [
        (record.leaf, record.shadow)
        for record in every
        if record.leaf is not None and record.shadow is not None and record.shadow.requires_grad
    ]
    if not uses:
        raise MXNetError("backward: none of the arrays that this came from wants a gradient")
    totals = {id(leaf): nbt.zeros_like(shadow) for leaf, shadow in uses}
    with translated(), recording(False):
        for root, seed in zip(roots, seeds, strict=True):
            reached = set(nbt.autograd.leaves(root.shadow))
            if found := [(leaf, shadow) for leaf, shadow in uses if shadow in reached]:
                weights = nbt.ones_like(root.shadow) if seed is None else seed._tensor
                slopes = root.shadow.gradient(*(shadow for _, shadow in found), gradient=weights)
                for (leaf, _), slope in zip(found, slopes, strict=True):
                    totals[id(leaf)] += slope
        for leaf in {id(leaf): leaf for leaf, _ in uses}.values():
            grad, total = leaf._grad._tensor, totals[id(leaf)].astype(leaf._tensor.dtype, copy=False)
            grad[...] = grad + total if leaf._grad_req == "add" else total
    for spent in () if retain_graph else (record for record in every if record.leaf is None):
        spent.shadow = None


def _listed(arrays: Any) -> list[Any]:
    return [arrays] if isinstance(arrays, State) else list(arrays)


__getattr__ = unsupported("mx.autograd")
