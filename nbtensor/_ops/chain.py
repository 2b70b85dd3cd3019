"""The chain rule's product, in which a zero cotangent masks an infinite or NaN derivative.

That keeps the branch that `where` did not take from leaking NaN. The derivatives of these ops are those of a
plain product and quotient, so second derivatives stay right where the cotangent is zero.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.signatures import floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

# `x * y` for a cotangent `x`, but zero wherever `x` is.
chain: Callable[[Any, Any], Tensor] = Elementwise(
    "chain",
    "chain(x, y)",
    lambda x, y: np.where(x, x * y, x),
    lambda g, y: chain(g, y),
    lambda g, x: chain_either(g, x),
    signature=floating,
    unmasked=operator.mul,
    takes_complex=True,
    cheap=True,
).binary

# `x / y`, but zero wherever `x` is.
chain_over: Callable[[Any, Any], Tensor] = Elementwise(
    "chain_over",
    "select(x == like(x, 0), x, x / y)",
    lambda x, y: np.where(x, x / y, x),
    lambda g, y: chain_over(g, y),
    lambda g, y, out: -chain_either(g, chain_over(out, y)),
    signature=floating,
    unmasked=operator.truediv,
    takes_complex=True,
    cheap=True,
).binary

# `x * y`, but zero wherever either is. In a second derivative, both factors are cotangents.
chain_either: Callable[[Any, Any], Tensor] = Elementwise(
    "chain_either",
    "chain_either(x, y)",
    lambda x, y: np.where(y, np.where(x, x * y, x), y),
    lambda g, y: chain_either(g, y),
    lambda g, x: chain_either(g, x),
    signature=floating,
    unmasked=operator.mul,
    takes_complex=True,
    cheap=True,
).binary


def flat(g: Tensor) -> Tensor:
    """The derivative rule of a piecewise constant function, which gives zero."""
    return chain(0.0, g)
