"""Multi-head attention, with its input and output projections."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Literal

from numpy.typing import DTypeLike

from nbtensor import quant
from nbtensor._base import dtypes
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import common_device
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.creation import arange
from nbtensor._ops.join import concat, split
from nbtensor._ops.repetition import pad
from nbtensor._ops.selection import where
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor.nn import functional
from nbtensor.nn._linear import Linear
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import Parameter, constant_parameter, normal_parameter, uniform_parameter
from nbtensor.nn.functional._arguments import as_floats, as_fraction, as_sizes, as_type

OP = "MultiheadAttention"


class MultiheadAttention(Module):
    """Multi-head attention, with input and output projections.

    Inputs have shape (length, batch, features), or (batch, length, features) with `batch_first`, or (length,
    features) if unbatched. The input projections get Xavier uniform initialization, and the biases start at
    zero.

    Parameters
    ----------
    embed_dim
        The number of features in the queries and the output, which are split evenly among the heads.
    num_heads
        The number of attention heads.
    dropout
        The dropout probability on the attention weights, during training.
    bias
        Whether the input and output projections have biases.
    add_bias_kv, add_zero_attn
        Append a learned key and value, or a key and value of zeros, to each sequence. Masks never hide them.
    kdim, vdim
        The number of features in the keys and in the values. The default is `embed_dim`.
    batch_first
        Whether the batch axis comes before the length in the inputs and the output.
    device, dtype
        The device and dtype of the parameters. The defaults are the CPU and float32.

    Examples
    --------
    >>> layer, x = nbt.nn.MultiheadAttention(8, 2, batch_first=True), nbt.ones((1, 3, 8), nbt.float32)
    >>> out, weights = layer(x, x, x, key_padding_mask=[[False, False, True]])
    >>> out.shape, weights[0, 0].tolist()
    ((1, 3, 8), [0.5, 0.5, 0.0])
    """

    activations: Literal["float", "int8"] = "float"
    _repr_fields = ("embed_dim", "num_heads", "dropout", "batch_first")
    _quantizable = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        (width,) = as_sizes(embed_dim, 1, "embed_dim", OP)
        (self.num_heads,) = as_sizes(num_heads, 1, "num_heads", OP)
        if width % num_heads:
            raise ValueError(f"{OP}: num_heads={num_heads} must divide embed_dim={width}")
        self.embed_dim, self.head_dim = width, width // self.num_heads
        (self.kdim,) = as_sizes(width if kdim is None else kdim, 1, "kdim", OP)
        (self.vdim,) = as_sizes(width if vdim is None else vdim, 1, "vdim", OP)
        self.dropout = as_fraction(dropout, "dropout", OP)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first

        def xavier(outputs: int, inputs: int) -> Parameter:
            # This fan-in gives Xavier's bound, sqrt(6 / (outputs + inputs)).
            return uniform_parameter((outputs, inputs), (outputs + inputs) / 6, device, dtype)

        packed = self.kdim == self.vdim == width
        self.in_proj_weight = xavier(3 * width, width) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else xavier(width, inputs) for inputs in (width, self.kdim, self.vdim)
        )
        self.in_proj_bias = constant_parameter((3 * width,), 0, device, dtype) if bias else None
        self.out_proj = Linear(width, width, False, device, dtype)
        self.out_proj.bias = constant_parameter((width,), 0, device, dtype) if bias else None
        self.bias_k, self.bias_v = (
            normal_parameter((1, 1, width), width**-0.5, device, dtype) if add_bias_kv else None
            for _ in range(2)
        )

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the attention output, shaped like `query`, and the attention weights or None.

        A boolean mask is True where attention is *not* allowed, which is the opposite of
        `scaled_dot_product_attention`. A float mask is added to the scores. A fully masked query gets weights
        of zero.

        Parameters
        ----------
        key_padding_mask
            A mask of shape (batch, keys), for the keys to ignore.
        need_weights
            Whether to return the weights. False is faster, and does not materialize the scores.
        attn_mask
            A mask of shape (queries, keys) or (batch * heads, queries, keys).
        average_attn_weights
            Average the weights over the heads, giving (batch, queries, keys) instead of (batch, heads,
            queries, keys).
        is_causal
            Apply a causal mask too, so that query `i` attends only to keys up to `i`. No `attn_mask` is
            needed.
        """
        q, k, v = map(self._split_heads, self._project(query, key, value))
        extra = (self.bias_k is not None) + bool(self.add_zero_attn)
        masks = _masks(q, k, key_padding_mask, attn_mask)
        if is_causal and (need_weights or extra):
            rows, columns = (arange(x.shape[-2], device=q.device) for x in (q, k))
            masks, is_causal = [*masks, columns > rows[:, None]], False
        if extra:
            k, v = self._with_extra_keys(k, self.bias_k), self._with_extra_keys(v, self.bias_v)
            masks = [pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, extra)]) for mask in masks]
        mask = _merge_masks(masks, dtypes.computed(q.dtype))
        p = self.dropout if self.training else 0.0
        if need_weights:
            out, weights = _attend_with_weights(q, k, v, mask, p, average_attn_weights)
        else:
            out, weights = functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal), None
        out = out.swapaxes(-2, -3) if self.batch_first or out.ndim == 3 else out.transpose(2, 0, 1, 3)
        return self.out_proj(out.reshape(*out.shape[:-2], self.embed_dim)), weights

    def _project(self, query: TensorLike, key: TensorLike, value: TensorLike) -> list[Tensor]:
        device = next(x.device for x in (self.in_proj_weight, self.q_proj_weight) if x is not None)
        inputs = q, k, v = [as_tensor(x, OP, device) for x in (query, key, value)]
        widths = self.embed_dim, self.kdim, self.vdim
        batch = 0 if self.batch_first else 1
        if (
            (q.ndim, k.ndim) not in ((2, 2), (3, 3))
            or k.shape[:-1] != v.shape[:-1]
            or tuple(x.shape[-1] for x in inputs) != widths
            or (q.ndim == 3 and q.shape[batch] != k.shape[batch])
        ):
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"{OP}: query, key and value must have shape ({axes}, features) or (length, features), with "
                f"{widths} features, equal batch sizes and a value for each key, "
                f"not {q.shape}, {k.shape} and {v.shape}"
            )
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key is value:
            return list(split(self._linear(q, weight, bias), 3, -1))
        separate: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        width = self.embed_dim
        weights = separate if weight is None else [weight[k * width : (k + 1) * width] for k in range(3)]
        return [*map(self._linear, inputs, weights, [None] * 3 if bias is None else split(bias, 3))]

    def _linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if isinstance(weight, quant.QuantizedTensor):
            return quant.linear(x, weight, bias, self.activations)
        return functional.linear(x, weight, bias)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape to (batch, heads, length, head_dim), without the batch axis if `x` is unbatched."""
        x = x.reshape(*x.shape[:-1], self.num_heads, self.head_dim)
        return x.swapaxes(-2, -3) if self.batch_first or x.ndim == 3 else x.transpose(1, 2, 0, 3)

    def _with_extra_keys(self, x: Tensor, learned: Tensor | None) -> Tensor:
        if learned is not None:
            row = learned.reshape(self.num_heads, 1, self.head_dim)
            x = concat([x, broadcast_to(row, (*x.shape[:-2], 1, self.head_dim))], axis=-2)
        return pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 1), (0, 0)]) if self.add_zero_attn else x


def _masks(
    q: Tensor, k: Tensor, key_padding_mask: TensorLike | None, attn_mask: TensorLike | None
) -> list[Tensor]:
    """Return the given masks, reshaped to broadcast against the scores."""
    *batch, heads, queries, _ = q.shape
    keys = k.shape[-2]
    masks = []
    if key_padding_mask is not None:
        masks.append(
            _mask(key_padding_mask, "key_padding_mask", q, (*batch, keys)).reshape(*batch, 1, 1, keys)
        )
    if attn_mask is not None:
        mask = _mask(attn_mask, "attn_mask", q, (queries, keys), (math.prod(batch) * heads, queries, keys))
        masks.append(mask if mask.ndim == 2 else mask.reshape(*batch, heads, queries, keys))
    return masks


def _mask(value: TensorLike, name: str, q: Tensor, *allowed: Shape) -> Tensor:
    mask = as_tensor(value, OP, q.device)
    common_device([q, mask], OP)
    if not (mask.dtype.kind == "b" or dtypes.is_float(mask.dtype)):
        raise TypeError(f"{OP}: {name} must be bools or floats, not {mask.dtype}; convert with astype")
    if mask.shape not in allowed:
        raise ValueError(f"{OP}: {name} must have shape {' or '.join(map(str, allowed))}, not {mask.shape}")
    return mask


def _merge_masks(masks: list[Tensor], dtype: dtypes.DType) -> Tensor | None:
    """Merge the masks into one for `scaled_dot_product_attention`: True to attend, or additive floats."""
    boolean = [mask for mask in masks if mask.dtype.kind == "b"]
    terms = [as_type(mask, dtype) for mask in masks if mask.dtype.kind != "b"]
    allowed = ~functools.reduce(operator.or_, boolean) if boolean else None
    if not terms:
        return allowed
    total = functools.reduce(operator.add, terms)
    return total if allowed is None else where(allowed, total, -math.inf)


def _attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, average: bool
) -> tuple[Tensor, Tensor]:
    """Attend with the scores materialized, and return the output and the attention weights."""
    (q, k, v), dtype = as_floats(OP, q, k, v)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        weights = functional.softmax(scores)
    else:
        terms = as_type(where(mask, 0.0, -math.inf) if mask.dtype.kind == "b" else mask, q.dtype)
        has_keys = (terms != -math.inf).any(-1, keepdims=True)
        weights = functional.softmax(scores + where(has_keys, terms, 0)) * as_type(has_keys, q.dtype)
    weights = functional.dropout(weights, p)
    return as_type(weights @ v, dtype), as_type(weights.mean(-3) if average else weights, dtype)
