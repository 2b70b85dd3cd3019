"""The sparse-dense product (SpMM) and the sampled dense-dense product (SDDMM).

The derivatives of each are written with these two. A dense operand is contracted along its `axis`, which
counts from the end so that `vmap` can add leading axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._tensor import Tensor
from nbtensor.sparse._pattern import SparsityPattern, raise_invalid


def _as_matrix(kernels: Any, x: Array, axis: int) -> Array:
    """Return `x` as a contiguous matrix, with `axis` first and the other axes flattened."""
    if x.ndim == 1:
        return kernels.elementwise.contiguous(x)[:, None]
    moved = kernels.elementwise.contiguous(x.swapaxes(0, axis))
    return moved.reshape((len(moved), math.prod(moved.shape[1:])))


def _product_shape(
    data: Array, indices: Array, indptr: Array, x: Array, *, columns: int, transposed: bool, axis: int
) -> tuple[Shape, DType]:
    shape = list(x.shape)
    shape[axis] = columns if transposed else len(indptr) - 1
    return tuple(shape), x.dtype


def _product(
    kernels: Any,
    data: Array,
    indices: Array,
    indptr: Array,
    x: Array,
    *,
    columns: int,
    transposed: bool,
    axis: int,
) -> Array:
    dense = kernels.elementwise.contiguous
    operands = dense(data), dense(indices), dense(indptr), _as_matrix(kernels, x, axis)
    out = (
        kernels.sparse.multiply_transposed(*operands, columns)
        if transposed
        else kernels.sparse.multiply(*operands)
    )
    if out is None:
        raise_invalid(indices, indptr, columns, "sparse.matmul")
    out = out.reshape((len(out), *x.swapaxes(0, axis).shape[1:]))
    return out if x.ndim == -axis else dense(out.swapaxes(0, axis))


def _sampled_product(
    kernels: Any, indices: Array, indptr: Array, x: Array, y: Array, *, axis: int, op: str
) -> Array:
    dense = kernels.elementwise.contiguous
    out = kernels.sparse.sample(
        dense(indices), dense(indptr), _as_matrix(kernels, x, axis), _as_matrix(kernels, y, axis)
    )
    return raise_invalid(indices, indptr, y.shape[axis], op) if out is None else out


def _batching(flags: Sequence[bool], size: int, **_: Any) -> tuple[Sequence[bool], dict[str, Any]] | None:
    """The batching rule: examples that share the matrix become more columns of one product."""
    return None if any(flags[:3]) else (flags, {})


_PRODUCT = Primitive(
    "sparse.matmul",
    _product,
    lambda g, indices, indptr, x, columns, transposed, axis: sampled_product(
        SparsityPattern(indices, indptr, columns, transposed), g, x, axis
    ),
    None,
    None,
    lambda g, data, indices, indptr, columns, transposed, axis: product(
        data, SparsityPattern(indices, indptr, columns, not transposed), g, axis
    ),
    shape=_product_shape,
    batching=_batching,
)
_SAMPLED = Primitive(
    "sparse.sampled_matmul",
    _sampled_product,
    None,
    None,
    lambda g, indices, indptr, y, axis: product(
        g, SparsityPattern(indices, indptr, y.shape[axis], False), y, axis
    ),
    lambda g, indices, indptr, x, axis, shapes: product(
        g, SparsityPattern(indices, indptr, shapes[3][axis], True), x, axis
    ),
    shape=lambda indices, indptr, x, y, **_: (indices.shape, x.dtype),
)


def _promote(x: Tensor, y: Tensor) -> tuple[DType, Tensor, Tensor]:
    """Return the product's dtype, and both operands in the compute dtype. Integers wrap the same in int64."""
    dtype, wide = _dtypes_for(x.dtype, y.dtype)
    return dtype, _cast(x, wide), _cast(y, wide)


@functools.cache
def _dtypes_for(left: DType, right: DType) -> tuple[DType, DType]:
    dtype = dtypes.promoted(left, right)
    return dtype, dtypes.computed(dtype) if dtypes.is_inexact(dtype) else dtypes.int64


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def product(data: Tensor, pattern: SparsityPattern, x: Tensor, axis: int) -> Tensor:
    """Multiply the matrix by each vector of `x` along `axis`."""
    dtype, data, x = _promote(data, x)
    indices, indptr, columns, transposed = pattern
    out = apply(_PRODUCT, data, indices, indptr, x, columns=columns, transposed=transposed, axis=axis)
    return _cast(out, dtype)


def sampled_product(
    pattern: SparsityPattern, x: Tensor, y: Tensor, axis: int, op: str = "sparse.matmul"
) -> Tensor:
    """Return, for each stored entry, the dot product of `x` at its row and `y` at its column."""
    _, x, y = _promote(*((y, x) if pattern.transposed else (x, y)))
    return apply(_SAMPLED, pattern.indices, pattern.indptr, x, y, axis=axis, op=op)
