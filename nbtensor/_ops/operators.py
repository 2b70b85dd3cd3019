"""Python's operator methods, built from the functions that they stand for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._core.state import TensorState
from nbtensor._ops import eager
from nbtensor._ops.elementwise import Elementwise

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_OPERANDS = (TensorState, int, float, complex, np.ndarray, np.generic, list, tuple, range)


def forward(function: Callable[..., Any], op: Elementwise | None = None) -> Callable[..., Any]:
    """Return a method such as `__add__`. `op` is the record behind `function`, and enables the fast path.

    The method returns NotImplemented for a foreign type, so that Python tries that type's reflected method.
    """

    def general(x: Tensor, y: Any, _: None = None) -> Any:
        return function(x, y) if isinstance(y, _OPERANDS) else NotImplemented

    return general if op is None else eager.binary(op, general)


def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method such as `__radd__`."""
    return lambda x, y: function(y, x) if isinstance(y, _OPERANDS) else NotImplemented


def in_place(function: Callable[..., Tensor], op: Elementwise | None = None) -> Callable[..., Tensor]:
    """Return a method such as `__iadd__`."""
    return (lambda x, y: function(x, y, out=x)) if op is None else eager.in_place(op, function)
