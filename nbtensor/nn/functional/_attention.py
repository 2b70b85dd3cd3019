"""Scaled dot-product attention."""

from __future__ import annotations

import math

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import common_device
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.creation import arange
from nbtensor._ops.selection import where
from nbtensor._ops.softmax import softmax
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import floats, narrowed
from nbtensor.nn.functional._dropout import dropout
from nbtensor.nn.functional._masked_products import scores_of, weighted_sum


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return ``softmax(query @ key.mT * scale) @ value``, for (..., length, width). All the scores are held.

    Parameters
    ----------
    attn_mask
        Of (..., queries, keys): true where a query may look, or floats to add to the scores. A query that may
        look nowhere gives zeros. NaN or infinity in a key or value reaches neither the result nor the
        gradient of a query that may not look at it.
    is_causal
        Also, query `i` looks only at keys up to `i`.
    scale
        By default one over the root of the width.
    enable_gqa
        Neighbouring heads of `query`, on the third axis from the end, share one of `key` and `value`.

    Examples
    --------
    >>> values = nbt.Tensor([[2.0], [4.0]])
    >>> nbt.nn.functional.scaled_dot_product_attention(values, 0 * values, values, is_causal=True)
    Tensor([[2.],
            [3.]])
    """
    op = "scaled_dot_product_attention"
    (q, k, v), dtype = floats(op, query, key, value)
    if (
        min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ValueError(
            f"{op}: needs (..., queries, width), (..., keys, width) and (..., keys, any), "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa:
        if any(not x.shape[-3] or q.shape[-3] % x.shape[-3] for x in (k, v)):
            raise ValueError(f"{op}: the heads of {k.shape} and {v.shape} must divide those of {q.shape}")
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    shapes.broadcast(op, q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q = q * (1 / math.sqrt(max(1, q.shape[-1])) if scale is None else scale)
    if attn_mask is None and not is_causal:
        return narrowed(dropout(softmax(q @ k.mT), dropout_p) @ v, dtype)
    q = narrowed(q, k.dtype)  # a NumPy scalar as the scale may have widened it
    scores, seen = scores_of(q, k), None
    if attn_mask is not None:
        seen = as_tensor(attn_mask, op, q.device)
        common_device([q, seen], op)
        if not (seen.dtype.kind == "b" or dtypes.is_float(seen.dtype)):
            raise TypeError(f"{op}: the mask must be bools or floats, not {seen.dtype}; convert with astype")
        if not shapes.broadcasts_to(seen.shape, scores.shape):
            raise ValueError(
                f"{op}: a mask of shape {seen.shape} does not fit scores of shape {scores.shape}"
            )
        if seen.dtype.kind != "b":
            scores, seen = scores + narrowed(seen, q.dtype), narrowed(seen, q.dtype) != -math.inf
    if is_causal:
        earlier = arange(k.shape[-2], device=q.device) <= arange(q.shape[-2], device=q.device)[:, None]
        seen = earlier if seen is None else seen & earlier
    assert seen is not None
    looks = (seen if seen.ndim else seen[None]).any(-1, keepdims=True)
    weights = softmax(where(seen, scores, narrowed(where(looks, -math.inf, 0.0), q.dtype)))
    return narrowed(where(looks, weighted_sum(dropout(weights, dropout_p), v), 0), dtype)
