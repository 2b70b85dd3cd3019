"""Attention and its gradient as primitives, whose blockwise kernels never materialize the scores.

Queries, keys and values have the same rank. The `extras` are the mask, if any, and then the dropout seed, if
any. The kernels give the first derivatives for the queries, keys and values. A mask's gradient and higher
orders come from `unfused_attention`, which does materialize the scores.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply_several
from nbtensor._core.primitive import Primitive
from nbtensor._kernels.scalar.attention import AttentionOptions, gradient_types, result_types, stack_of
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import arange, ones
from nbtensor._ops.selection import where
from nbtensor._ops.softmax import softmax
from nbtensor._ops.views import broadcast_to, moveaxis
from nbtensor._tensor import Tensor
from nbtensor.autograd._transforms import vjp
from nbtensor.nn.functional._arguments import as_type
from nbtensor.nn.functional._dropout import seeded_dropout
from nbtensor.nn.functional._masked_products import scores_of, weighted_sum


def _mask_and_seed(extras: Sequence[Any], settings: AttentionOptions) -> tuple[Any, Any]:
    mask = extras[0] if len(extras) > bool(settings.dropout) else None
    return mask, extras[-1] if settings.dropout else None


def unfused_attention(q: Tensor, k: Tensor, v: Tensor, *extras: Tensor, settings: AttentionOptions) -> Tensor:
    """Compute `ATTENTION` with ordinary tensor ops."""
    mask, seed = _mask_and_seed(extras, settings)
    heads = stack_of(q, k, v)[-1:]
    k, v = (
        x.repeat(heads[0] // x.shape[-3], -3) if heads and 1 < x.shape[-3] < heads[0] else x for x in (k, v)
    )
    scores = scores_of(q * settings.scale, as_type(k, q.dtype))
    allowed = mask
    if mask is not None and mask.dtype.kind != "b":
        scores = scores + as_type(mask, q.dtype)
        allowed = as_type(mask, q.dtype) != -math.inf
    if settings.is_causal:
        causal = arange(k.shape[-2], device=q.device) <= arange(q.shape[-2], device=q.device)[:, None]
        allowed = causal if allowed is None else allowed & causal
    if allowed is None:
        weights = softmax(scores)
    else:
        fill = where(allowed.any(-1, keepdims=True), -math.inf, 0.0)  # a whole row of -inf would give NaN
        weights = where(allowed, softmax(where(allowed, scores, as_type(fill, q.dtype))), 0)
    if seed is not None:  # the mask has the original scores' shape, though the inputs may now be broadcast
        kept = seeded_dropout(ones(settings.scores, q.dtype, device=q.device), seed, settings.dropout)
        weights = chain(kept, weights)
    return moveaxis(weighted_sum(weights, as_type(v, q.dtype)), -2, settings.axis)


def _vjp_at(
    function: Callable[..., Any], inputs: Sequence[Tensor], positions: Sequence[int], cotangent: Any
) -> list[Tensor]:
    """Return the vector-Jacobian product of `function` with respect to the `inputs` at `positions`."""

    def of_chosen(*chosen: Tensor) -> Any:
        given = dict(zip(positions, chosen, strict=True))
        return function(*[given.get(k, x) for k, x in enumerate(inputs)])

    return list(vjp(of_chosen, *[inputs[k] for k in positions])[1](cotangent))


def _rule(
    g: Tensor, q: Tensor, k: Tensor, v: Tensor, extras: list[Tensor], attended: Tensor, sums: Tensor,
    settings: AttentionOptions, positions: tuple[int, ...],
) -> list[Tensor]:  # fmt: skip
    if max(positions) > 2:  # the gradient of a mask is that of the scores
        return _vjp_at(
            functools.partial(unfused_attention, settings=settings), [q, k, v, *extras], positions, g
        )
    gradients = apply_several(_GRADIENT, q, k, v, g, attended, sums, *extras, settings=settings)
    return [gradients[position] for position in positions]


def _second_order_rule(
    cotangents: list[Any], q: Tensor, k: Tensor, v: Tensor, g: Tensor, extras: list[Tensor],
    settings: AttentionOptions, positions: tuple[int, ...],
) -> list[Tensor]:  # fmt: skip
    """Differentiate the gradient. `attended` and `sums` are only caches, so they get no cotangent."""
    wanted = [position for position in range(3) if cotangents[position] is not None]

    def gradients(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *extras: Tensor) -> list[Tensor]:
        types = gradient_types(q, k, v, settings=settings)
        broadcast = [
            broadcast_to(as_type(x, dtype), shape) for x, (shape, dtype) in zip((q, k, v), types, strict=True)
        ]
        return _vjp_at(
            functools.partial(unfused_attention, settings=settings), [*broadcast, *extras], wanted, g
        )

    places = [min(position, 4) for position in positions]  # the mask follows `g` here
    return _vjp_at(gradients, [q, k, v, g, *extras], places, [cotangents[n] for n in wanted])


def _attend(kernels: Any, q: Array, k: Array, v: Array, *extras: Array, settings: AttentionOptions) -> Any:
    return kernels.attention.attend(q, k, v, *_mask_and_seed(extras, settings), settings)


def _gradients(
    kernels: Any, q: Array, k: Array, v: Array, g: Array, attended: Array, sums: Array, *extras: Array,
    settings: AttentionOptions,
) -> Any:  # fmt: skip
    saved = attended, kernels.elementwise.contiguous(sums)
    return kernels.attention_gradient.gradients(
        q, k, v, *_mask_and_seed(extras, settings), g, *saved, settings
    )


ATTENTION = Primitive(
    "scaled_dot_product_attention",
    _attend,
    *[_rule] * 4,
    results=("attended", "sums"),
    auxiliary=True,
    copies_on_write=True,
    stacks=True,
    shape=result_types,
)
_GRADIENT = Primitive(
    "attention_gradient",
    _gradients,
    *[_second_order_rule] * 4,
    None,
    None,
    _second_order_rule,
    results=...,
    stacks=True,
    shape=gradient_types,
)
