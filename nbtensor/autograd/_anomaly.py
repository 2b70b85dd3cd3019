"""Finding where a NaN comes from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbtensor._base.diagnostics import user_location
from nbtensor._base.scopes import Scope, decorating
from nbtensor._core.node import Node
from nbtensor._core.observers import Observer, observed_by, observers
from nbtensor._core.primitive import Primitive
from nbtensor._ops.comparison import isnan
from nbtensor._tensor import Tensor


@decorating
def detect_anomaly() -> Scope:
    """Raise FloatingPointError as soon as an op, or the gradient of one, makes a NaN.

    The message names the op and the line of your code that called it. An op that was given a NaN is not
    blamed. Use it as a ``with`` block or a decorator. It applies only to the current thread, and is slow.

    Examples
    --------
    >>> with nbt.autograd.detect_anomaly():  # doctest: +ELLIPSIS
    ...     nbt.log(nbt.Tensor([1.0, -1.0]))
    Traceback (most recent call last):
    FloatingPointError: log made a NaN, at ...
    """
    return observed_by(*observers(), _Detector())


class _Detector(Observer):
    def on_op(
        self,
        primitive: Primitive,
        out: Any,
        inputs: Sequence[Tensor],
        options: dict[str, Any],
        node: Node | None,
    ) -> None:
        if node is not None:
            node.origin = str(user_location())
        results = out if primitive.results else [out]
        if not primitive.view and any(map(_has_nan, results)) and not any(map(_has_nan, inputs)):
            raise FloatingPointError(f"{primitive.name} made a NaN, at {user_location()}")

    def on_gradient(self, node: Node, incoming: Tensor, outgoing: Tensor) -> None:
        if _has_nan(outgoing) and not _has_nan(incoming):
            origin = node.origin or "a line outside detect_anomaly"
            raise FloatingPointError(f"the gradient of {node.name} made a NaN; it was called at {origin}")


def _has_nan(x: Tensor) -> bool:
    with observed_by():
        return x.dtype.kind in "fVc" and bool(isnan(x).any())
