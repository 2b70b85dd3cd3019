"""The functions `linear` and `embedding`."""

from __future__ import annotations

import math
from typing import Any

from nbtensor import quant
from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply, check, common_device, raiser
from nbtensor._core.primitive import IndexedCotangent, Primitive
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._core.tracing import tracing
from nbtensor._ops.index import check_index, recheck_indices
from nbtensor._ops.matmul import MATMUL
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor
from nbtensor.nn.functional._arguments import (
    as_type,
    as_uncast_floats,
    common_float_dtype,
    known_in_range,
    require_shape,
)
from nbtensor.quant import QuantizedTensor


def _product(kernels: Any, x: Array, weight: Array, *bias: Array) -> Array:
    out = kernels.matmul.matmul(_rows(kernels, x), weight.swapaxes(0, 1), x.dtype, *bias)
    return out if x.ndim == 2 else out.reshape((*x.shape[:-1], len(weight)))


def _rows(kernels: Any, x: Array) -> Array:
    return x if x.ndim == 2 else _as_matrix(kernels.elementwise.contiguous(x))


def _as_matrix(x: Any) -> Any:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _traced_product(trace: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor | None:
    """Lower `linear` so that half precision is rounded once, after the bias, as the CPU kernel does."""
    rows = as_type(_as_matrix(x), dtypes.computed(x.dtype))
    if (out := trace.matmul(rows, weight.mT)) is None:
        return None
    return as_type(out + bias[0] if bias else out, x.dtype).reshape(*x.shape[:-1], len(weight))


def _inputs_gradient(g: Tensor, weight: Tensor) -> Tensor:
    if g._array.ndim == 2 or (tracing() is None and g._array.flags.c_contiguous):
        return apply(MATMUL, g, weight)
    return apply(MATMUL, _as_matrix(g), weight).reshape(*g.shape[:-1], weight.shape[1])


def _weight_gradient(g: Tensor, x: Tensor) -> Tensor:
    """Return ``g.T @ x`` in the weight's layout. Eager code uses one op, as only traced views are free."""
    return apply(_OUTER_SUM, g, x) if tracing() is None else apply(MATMUL, _as_matrix(g).mT, _as_matrix(x))


_OUTER_SUM: Primitive = Primitive(
    "matmul",
    lambda kernels, y, x: kernels.matmul.matmul(_rows(kernels, y).swapaxes(0, 1), _rows(kernels, x), x.dtype),
    lambda g, x: apply(_LINEAR, x, g),
    lambda g, y: _inputs_gradient(y, g),
)

# `_WIDENING_LINEAR` takes a half-precision weight with a wider input. It behaves as if the weight had been
# cast to a copy, so a later write to the weight does not affect the gradient.
_LINEAR: Primitive
_LINEAR, _WIDENING_LINEAR = (
    Primitive(
        "linear",
        _product,
        _inputs_gradient,
        _weight_gradient,
        lambda g: g,
        copies_on_write=widens,
        shape=lambda x, weight, *_: ((*x.shape[:-1], len(weight)), x.dtype),
        lowering=_traced_product,
    )
    for widens in (False, True)
)


def linear(input: TensorLike, weight: TensorLike | QuantizedTensor, bias: TensorLike | None = None) -> Tensor:
    """Apply a linear transformation, ``input @ weight.T + bias``.

    `input` has shape (..., in_features), `weight` has shape (out_features, in_features), and `bias` has shape
    (out_features,). If `weight` is a `QuantizedTensor`, this calls `quant.linear`.

    Examples
    --------
    >>> nbt.nn.functional.linear([1.0, 2.0], [[1.0, 1.0], [0.0, 3.0]], [10.0, 20.0])
    Tensor([13., 26.])
    """
    if isinstance(weight, QuantizedTensor):
        return quant.linear(input, weight, bias)
    values: Any = input, weight, bias
    primitive = _LINEAR
    if common_float_dtype(values) is None:
        values, primitive = _cast_operands(*values)
    x, matrix, shift = values
    shape, weight_shape = x._array.shape, matrix._array.shape
    if len(weight_shape) != 2 or shape[-1:] != weight_shape[1:]:
        raise ValueError(
            "linear: the input and the weight must have shapes (..., in_features) and "
            f"(out_features, in_features), not {shape} and {weight_shape}"
        )
    rows = x if len(shape) > 1 else x[None]
    if shift is None:
        out = apply(primitive, rows, matrix)
    else:
        require_shape(shift, weight_shape[:1], "the bias", "linear")
        out = apply(primitive, rows, matrix, shift)
    return out if len(shape) > 1 else out.reshape(weight_shape[0])


def _cast_operands(input: Any, weight: Any, bias: Any) -> tuple[list[Any], Primitive]:
    """Cast the operands to one dtype, except a half-precision weight, which the kernel widens in blocks."""
    (x, matrix, shift), dtype = as_uncast_floats("linear", input, weight, bias)
    matrix = matrix if dtypes.is_half(matrix.dtype) else as_type(matrix, dtype)
    operands = [as_type(x, dtype), matrix, None if shift is None else as_type(shift, dtype)]
    return operands, _LINEAR if matrix.dtype == dtype else _WIDENING_LINEAR


def _embedding_rule(g: Tensor, index: Tensor, shapes: list[Shape], padding: int | None) -> IndexedCotangent:
    values = g if padding is None else where((index == padding)[..., None], 0, g)
    return IndexedCotangent(values, (), 0, recheck_indices([index], shapes[0], 0))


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
    """Look up the rows of `weight` at the indices in `input`.

    `weight` has shape (num_embeddings, embedding_dim), and the result has shape ``(*input.shape,
    embedding_dim)``. A negative or out-of-range index raises IndexError.

    Row `padding_idx` gets no gradient. If `weight` is a `QuantizedTensor`, only the selected rows are
    dequantized, to float32.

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
    if index.size and not known_in_range(index, len(table)):
        least = index.min()
        check(least < 0, raiser(IndexError, "embedding: index {} is negative"), least)
        check_index(index, len(table), 0, "embedding")
    padding = padding_row(padding_idx, len(table), "embedding")
    if isinstance(weight, QuantizedTensor):
        return weight[index].dequantize()
    return apply(_EMBEDDING, table, index, padding=padding)


def padding_row(padding_idx: int | None, rows: int, op: str) -> int | None:
    if padding_idx is not None and not -rows <= shapes.as_int(padding_idx, "padding_idx", op) < rows:
        raise ValueError(f"{op}: padding_idx {padding_idx} is not among the {rows} rows")
    return None if padding_idx is None else int(padding_idx) % rows
