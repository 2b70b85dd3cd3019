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
from nbtensor._kernels.scalar.attention import Settings
from nbtensor._ops.views import moveaxis
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import floats, fraction, narrowed
from nbtensor.nn.functional._blocked_attention import ATTENTION, composed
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
    """Return ``softmax(query @ key.mT * scale) @ value``, for (..., length, width).

    The scores are never held, so the memory for this and for its gradient is linear in the lengths. They are
    held for the gradient of a mask, in forward mode, and for second derivatives.

    Parameters
    ----------
    attn_mask
        Of (..., queries, keys): true where a query may look, or floats to add to the scores. A query that may
        look nowhere gives zeros. NaN or infinity in a key or value reaches neither the result nor the
        gradient of a query that may not look at it.
    dropout_p
        The chance that a weight is dropped, whether in training or not. `nn.manual_seed` repeats the draws.
    is_causal
        Also, query `i` looks only at keys up to `i`.
    scale
        By default one over the root of the width.
    enable_gqa
        Neighbouring heads of `query`, on the third axis from the end, share one of `key` and `value`.

    Notes
    -----
    If the heads of `query` lie side by side in memory, as after ``reshape(batch, length, heads, -1)`` and
    ``swapaxes(1, 2)``, so do those of the result, which then joins them again with no copy.

    Examples
    --------
    >>> values = nbt.Tensor([[2.0], [4.0]])
    >>> nbt.nn.functional.scaled_dot_product_attention(values, 0 * values, values, is_causal=True)
    Tensor([[2.],
            [3.]])
    """
    q, k, v, dtype = _operands(query, key, value)
    if (
        min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa
        or q.shape[-1] != k.shape[-1]
        or k.shape[-2] != v.shape[-2]
    ):
        raise ValueError(
            f"{_OP}: needs (..., queries, width), (..., keys, width) and (..., keys, any), "
            f"not {q.shape}, {k.shape} and {v.shape}"
        )
    if enable_gqa:
        k, v = _grouped(q, k, v)
    if scale is None:
        scale = 1 / math.sqrt(max(1, q.shape[-1]))
    elif not isinstance(scale, numbers.Real):
        q, scale = narrowed(q * scale, q.dtype), 1.0
    stacks = [(*x.shape[:-3], q.shape[-3]) if enable_gqa else x.shape[:-2] for x in (q, k, v)]
    rank = len(shapes.broadcast(_OP, *stacks)) + 2
    scores = *shapes.broadcast(_OP, *stacks[:2]), q.shape[-2], k.shape[-2]
    inputs = [x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (q, k, v)]
    if attn_mask is not None:
        inputs.append(_mask(attn_mask, q, scores))
    if dropout := fraction(dropout_p, "dropout_p", _OP):
        inputs.append(new_seed(q.device))
    settings = Settings(float(scale), bool(is_causal), dropout, scores, _axis_of_queries(q))
    if q.size and k.size and v.size:
        out = apply_several(ATTENTION, *inputs, settings=settings)[0]
    else:
        out = composed(*inputs, settings=settings)
    if out.dtype != dtype or (out.requires_grad and tracing() is not None):
        out = out.astype(dtype)  # a copy, since the caller may write to it after a fused call has saved it
    return out if settings.axis == -2 else moveaxis(out, settings.axis, -2)


def _operands(*given: Any) -> tuple[Tensor, Tensor, Tensor, DType]:
    """In the type to compute in, but for keys and values of half precision, and the type of the result."""
    device = device_of(given)
    q, k, v = (as_tensor(x, _OP, device) for x in given)
    if dtypes.is_half(k.dtype) and k.dtype == v.dtype and q.dtype in (k.dtype, dtypes.float32):
        common_device([q, k, v], _OP)
        return narrowed(q, dtypes.float32), k, v, q.dtype
    (q, k, v), dtype = floats(_OP, q, k, v)
    return q, k, v, dtype


def _grouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels take one size of group, so keys and values with two are repeated until they agree."""
    heads = k.shape[-3], v.shape[-3]
    if any(not count or q.shape[-3] % count for count in heads):
        raise ValueError(f"{_OP}: the heads of {k.shape} and {v.shape} must divide those of {q.shape}")
    common = math.lcm(*heads) if q.shape[-3] else 0
    k, v = (x if x.shape[-3] in (1, common) else x.repeat(common // x.shape[-3], -3) for x in (k, v))
    return k, v


def _mask(given: TensorLike, q: Tensor, scores: Shape) -> Tensor:
    mask = as_tensor(given, _OP, q.device)
    common_device([q, mask], _OP)
    if not (mask.dtype.kind == "b" or dtypes.is_float(mask.dtype)):
        raise TypeError(f"{_OP}: the mask must be bools or floats, not {mask.dtype}; convert with astype")
    if not shapes.broadcasts_to(mask.shape, scores):
        raise ValueError(f"{_OP}: a mask of shape {mask.shape} does not fit scores of shape {scores}")
    return mask if mask.ndim else mask[None]


def _axis_of_queries(q: Tensor) -> int:
    """In the result's memory. Heads that were split from one row of `q` can be joined again with no copy."""
    is_split = q.ndim > 2 and min(q.shape[-3:-1]) > 1 and 0 < q._array.strides[-3] < q._array.strides[-2]
    return -3 if is_split else -2
