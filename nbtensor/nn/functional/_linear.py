"""Layers that are one matrix: `linear` and `embedding`."""

from __future__ import annotations

import math
from typing import Any

from nbtensor import quant
from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, check, common_device, refusal
from nbtensor._core.primitive import Part, Primitive
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._ops.index import check_index, rechecked
from nbtensor._ops.matmul import MATMUL
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import given_floats, narrowed, require_shape
from nbtensor.quant import QuantizedTensor


def _product(kernels: Any, x: Array, weight: Array, *bias: Array) -> Array:
    return kernels.matmul.matmul(x, weight.swapaxes(0, 1), x.dtype, *bias)


def _traced_product(trace: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor | None:
    out = trace.matmul(x, weight.mT)
    return out + bias[0] if bias and out is not None else out


# The weight's gradient comes out laid as the weight is, which `x @ weight.T` would not give. A weight of
# halves counts as converted, so a later write to it leaves the gradient alone.
_LINEAR, _WIDENING_LINEAR = (
    Primitive(
        "linear",
        _product,
        lambda g, weight: apply(MATMUL, g, weight),
        lambda g, x: apply(MATMUL, g.mT, x),
        lambda g: g,
        copies_on_write=widens,
        shape=lambda x, weight, *_: ((len(x), len(weight)), x.dtype),
        lowering=_traced_product,
    )
    for widens in (False, True)
)


def linear(input: TensorLike, weight: TensorLike | QuantizedTensor, bias: TensorLike | None = None) -> Tensor:
    """Return ``input @ weight.T + bias``, for a `weight` of shape (outputs, inputs).

    With a quantized `weight`, this is `quant.linear`.

    Examples
    --------
    >>> nbt.nn.functional.linear([1.0, 2.0], [[1.0, 1.0], [0.0, 3.0]], [10.0, 20.0])
    Tensor([13., 26.])
    """
    if isinstance(weight, QuantizedTensor):
        return quant.linear(input, weight, bias)
    (x, matrix, shift), dtype = given_floats("linear", input, weight, bias)
    # The product widens half weights a part at a time.
    x, matrix = narrowed(x, dtype), matrix if dtypes.is_half(matrix.dtype) else narrowed(matrix, dtype)
    shift = None if shift is None else narrowed(shift, dtype)
    if matrix.ndim != 2 or x.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            "linear: an input (..., inputs) needs a weight (outputs, inputs), "
            f"not {x.shape} and {matrix.shape}"
        )
    require_shape(shift, matrix.shape[:1], "the bias", "linear")
    rows = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    primitive = _LINEAR if matrix.dtype == dtype else _WIDENING_LINEAR
    out = apply(primitive, rows, matrix) if shift is None else apply(primitive, rows, matrix, shift)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], len(matrix))


def _embedding_rule(g: Tensor, index: Tensor, shapes: list[Shape], padding: int | None) -> Part:
    values = g if padding is None else where((index == padding)[..., None], 0, g)
    return Part(values, (), 0, rechecked([index], shapes[0], 0))


_EMBEDDING = Primitive(
    "embedding",
    lambda kernels, weight, index, *, padding: kernels.index.gather(weight, 0, [index]),
    _embedding_rule,
    shape=lambda weight, index, *, padding: ((*index.shape, weight.shape[1]), weight.dtype),
    lowering=lambda trace, weight, index, *, padding: trace.gather(weight, 0, [index]),
)


def embedding(
    input: TensorLike, weight: TensorLike | QuantizedTensor, padding_idx: int | None = None
) -> Tensor:
    """Return the rows of `weight` that `input` names. Row `padding_idx` gets no gradient.

    Of a quantized `weight`, only those rows are decoded, as float32.

    Examples
    --------
    >>> nbt.nn.functional.embedding([1, 1], [[0.0, 0.5], [2.0, 3.0]])
    Tensor([[2., 3.],
            [2., 3.]])
    """
    index, table = as_tensors(
        (input, weight.codes if isinstance(weight, QuantizedTensor) else weight), "embedding"
    )
    common_device((index, table), "embedding")
    if table.ndim != 2:
        raise ValueError(f"embedding: the weight must be a matrix, not of shape {table.shape}")
    if index.size and index.dtype.kind not in "iu":
        raise TypeError(f"embedding: the input must be integers, not {index.dtype}")
    index = index if index.size else index.astype("int64")
    if index.size:
        least = index.min()
        check(least < 0, refusal(IndexError, "embedding: index {} is negative"), least)
    check_index(index, len(table), 0, "embedding")
    padding = padding_row(padding_idx, len(table), "embedding")
    if isinstance(weight, QuantizedTensor):
        return weight[index].dequantize()
    return apply(_EMBEDDING, table, index, padding=padding)


def padding_row(padding_idx: int | None, rows: int, op: str) -> int | None:
    if padding_idx is not None and not -rows <= shapes.as_int(padding_idx, "padding_idx", op) < rows:
        raise ValueError(f"{op}: padding_idx {padding_idx} is not among the {rows} rows")
    return None if padding_idx is None else int(padding_idx) % rows
