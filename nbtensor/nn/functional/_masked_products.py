"""The two matrix products of masked attention, which keep NaN and infinity behind the mask from leaking.

A masked key has a weight of 0, and its score has a gradient of 0, but in a plain product ``0 * nan`` is NaN.
These are to `matmul` what `chain` is to `multiply`. Their operands are stacks of matrices of one float dtype.
"""

from __future__ import annotations

from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._ops.matmul import product_shape
from nbtensor._tensor import Tensor


def scores_of(query: Tensor, key: Tensor) -> Tensor:
    """Return ``query @ key.mT``. A score whose cotangent is zero adds nothing to a gradient, even NaN."""
    return apply(_SCORES, query, key.mT)


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    """Return ``weights @ value``, skipping the values whose weight is 0."""
    return apply(_CHAIN_MATMUL, weights, value, either=False)


def _left_rule(g: Tensor, y: Tensor) -> Tensor:
    return apply(_CHAIN_MATMUL, g, y.mT, either=True)


def _right_rule(g: Tensor, x: Tensor) -> Tensor:
    return apply(_CHAIN_MATMUL, x.mT, g, either=True)


_SCORES = Primitive(
    "matmul",
    lambda kernels, x, y: kernels.matmul.matmul(x, y, x.dtype),
    _left_rule,
    _right_rule,
    stacks=True,
    shape=product_shape,
    lowering=lambda trace, x, y: trace.matmul(x, y),
)
_CHAIN_MATMUL = Primitive(
    "chain_matmul",
    lambda kernels, x, y, *, either: kernels.matmul.chain_matmul(x, y, either),
    _left_rule,
    _right_rule,
    stacks=True,
    shape=product_shape,
)
