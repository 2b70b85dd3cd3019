"""Scaled dot-product attention."""

from __future__ import annotations

import math
import numbers
from typing import Any

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply_several, common_device
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._core.tracing import tracing
from nbtensor._kernels.scalar.attention import AttentionOptions
from nbtensor._ops.views import moveaxis
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import as_floats, as_fraction, as_type
from nbtensor.nn.functional._blocked_attention import ATTENTION, unfused_attention
from nbtensor.nn.functional._dropout import new_seed

_OP = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute scaled dot-product attention, ``softmax(query @ key.mT * scale) @ value``.

    As in FlashAttention, the scores are never materialized, so memory is linear in the sequence lengths for
    both the result and its gradient. The exceptions are the gradient of a mask, forward mode, and second
    derivatives.

    Parameters
    ----------
    query, key, value
        Tensors of shapes (..., queries, features), (..., keys, features) and (..., keys, any). The leading
        axes, such as the batch and the heads, broadcast. The result has shape (..., queries, any).
    attn_mask
        A mask that broadcasts to (..., queries, keys). A boolean mask is True where attention is allowed, and
        a float mask is added to the scores. A fully masked query gives zeros. NaN or infinity in a masked key
        or value reaches neither the result nor the gradient of that query.
    dropout_p
        The dropout probability on the attention weights. It applies even outside training, and is seeded by
        `nn.manual_seed`.
    is_causal
        Apply a causal mask too, so that query `i` attends only to keys up to `i`.
    scale
        The factor on the scores. The default is ``1 / sqrt(features)``.
    enable_gqa
        Enable grouped-query attention: consecutive heads of `query`, on axis -3, share one head of `key` and
        `value`.

    Notes
    -----
    If the heads of `query` are interleaved in memory, as after ``reshape(batch, length, heads, -1)`` and
    ``swapaxes(1, 2)``, the result has the same layout, so merging its heads again needs no copy.

    Examples
    --------
    >>> values = nbt.Tensor([[2.0], [4.0]])
    >>> nbt.nn.functional.scaled_dot_product_attention(values, 0 * values, values, is_causal=True)
    Tensor([[2.],
            [3.]])
    """
    q, k, v, dtype = _operands(query, key, value)
    if (
        min(q.ndim, k.ndim, v.ndim) < (3 if enable_gqa else 2)
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        lead = "..., heads" if enable_gqa else "..."
        raise ValueError(
            f"{_OP}: query, key and value must have shapes ({lead}, queries, features), "
            f"({lead}, keys, features) and ({lead}, keys, any), not {q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa:
        k, v = _match_kv_heads(q, k, v)
    if scale is None:
        scale = 1 / math.sqrt(max(1, q.shape[-1]))
    elif not isinstance(scale, numbers.Real):
        q, scale = as_type(q * scale, q.dtype), 1.0
    stacks = [(*x.shape[:-3], q.shape[-3]) if enable_gqa else x.shape[:-2] for x in (q, k, v)]
    rank = len(shapes.broadcast(_OP, *stacks)) + 2
    scores = *shapes.broadcast(_OP, *stacks[:2]), q.shape[-2], k.shape[-2]
    inputs = [x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (q, k, v)]
    if attn_mask is not None:
        inputs.append(_mask(attn_mask, q, scores))
    if dropout := as_fraction(dropout_p, "dropout_p", _OP):
        inputs.append(new_seed(q.device))
    settings = AttentionOptions(float(scale), bool(is_causal), dropout, scores, _axis_of_queries(q))
    if q.size and k.size and v.size:
        out = apply_several(ATTENTION, *inputs, settings=settings)[0]
    else:
        out = unfused_attention(*inputs, settings=settings)
    if out.dtype != dtype or (out.requires_grad and tracing() is not None):
        out = out.astype(dtype)  # a copy, since the caller may write to it after a fused call has saved it
    return out if settings.axis == -2 else moveaxis(out, settings.axis, -2)


def _operands(*given: Any) -> tuple[Tensor, Tensor, Tensor, DType]:
    """Return the operands in the compute dtype, and the result's dtype. Half keys and values stay half."""
    device = device_of(given)
    q, k, v = (as_tensor(x, _OP, device) for x in given)
    if dtypes.is_half(k.dtype) and k.dtype == v.dtype and q.dtype in (k.dtype, dtypes.float32):
        common_device([q, k, v], _OP)
        return as_type(q, dtypes.float32), k, v, q.dtype
    (q, k, v), dtype = as_floats(_OP, q, k, v)
    return q, k, v, dtype


def _match_kv_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the heads of `k` and `v` until their counts agree, since the kernels take one group size."""
    heads = k.shape[-3], v.shape[-3]
    if any(not count or q.shape[-3] % count for count in heads):
        raise ValueError(
            f"{_OP}: with enable_gqa, the {heads[0]} heads of key and the {heads[1]} of value must divide "
            f"the {q.shape[-3]} of query"
        )
    common = math.lcm(*heads) if q.shape[-3] else 0
    k, v = (x if x.shape[-3] in (1, common) else x.repeat(common // x.shape[-3], -3) for x in (k, v))
    return k, v


def _mask(given: TensorLike, q: Tensor, scores: Shape) -> Tensor:
    mask = as_tensor(given, _OP, q.device)
    common_device([q, mask], _OP)
    if not (mask.dtype.kind == "b" or dtypes.is_float(mask.dtype)):
        raise TypeError(f"{_OP}: the mask must be bools or floats, not {mask.dtype}; convert with astype")
    if not shapes.broadcasts_to(mask.shape, scores):
        raise ValueError(
            f"{_OP}: a mask of shape {mask.shape} does not broadcast to the scores, whose shape "
            f"(..., queries, keys) is {scores}"
        )
    return mask if mask.ndim else mask[None]


def _axis_of_queries(q: Tensor) -> int:
    """Return the queries' axis in the result's memory: -3 if the heads of `q` are interleaved, else -2."""
    is_split = q.ndim > 2 and min(q.shape[-3:-1]) > 1 and 0 < q._array.strides[-3] < q._array.strides[-2]
    return -3 if is_split else -2
