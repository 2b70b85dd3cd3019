"""Joining and splitting along the axes that NumPy has names for, and from nested blocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from nbtensor._core.state import TensorLike, as_tensor, as_tensors
from nbtensor._ops.join import concat_parts, parts_of, split_parts
from nbtensor._ops.views import require_ndim

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _with_leading_axes(x: Tensor, ndim: int) -> Tensor:
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def _as_3d(x: Tensor) -> Tensor:
    return _with_leading_axes(x, 2)[..., None] if x.ndim < 3 else x


def _one_or_all(tensors: list[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def atleast_1d(*tensors: TensorLike) -> Any:
    """Return a tensor with at least one axis, as a view. Several tensors give a tuple.

    Examples
    --------
    >>> nbt.atleast_1d(5)
    Tensor([5])
    """
    return _one_or_all([_with_leading_axes(x, 1) for x in as_tensors(tensors, "atleast_1d")])


def atleast_2d(*tensors: TensorLike) -> Any:
    """Return a view with at least two axes, in which a vector is a row. Several tensors give a tuple.

    Examples
    --------
    >>> nbt.atleast_2d([1, 2])
    Tensor([[1, 2]])
    """
    return _one_or_all([_with_leading_axes(x, 2) for x in as_tensors(tensors, "atleast_2d")])


def atleast_3d(*tensors: TensorLike) -> Any:
    """Return a view with at least three axes: as `atleast_2d`, and then a new last axis if one is needed.

    Examples
    --------
    >>> nbt.atleast_3d([1, 2]).shape
    (1, 2, 1)
    """
    return _one_or_all([_as_3d(x) for x in as_tensors(tensors, "atleast_3d")])


def vstack(tensors: Iterable[TensorLike], /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join tensors along the first axis. A vector counts as a row.

    Examples
    --------
    >>> nbt.vstack([[1, 2], [3, 4]])
    Tensor([[1, 2],
            [3, 4]])
    """
    return concat_parts([_with_leading_axes(x, 2) for x in parts_of(tensors, "vstack")], 0, dtype, "vstack")


def hstack(tensors: Iterable[TensorLike], /, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join tensors along the second axis, or vectors and numbers end to end.

    Examples
    --------
    >>> nbt.hstack([[1, 2], 3])
    Tensor([1, 2, 3])
    """
    parts = [_with_leading_axes(x, 1) for x in parts_of(tensors, "hstack")]
    return concat_parts(parts, min(1, parts[0].ndim - 1), dtype, "hstack")


def dstack(tensors: Iterable[TensorLike], /) -> Tensor:
    """Join tensors along the third axis, after `atleast_3d`.

    Examples
    --------
    >>> nbt.dstack([nbt.ones((4, 5))] * 3).shape
    (4, 5, 3)
    """
    return concat_parts([_as_3d(x) for x in parts_of(tensors, "dstack")], 2, None, "dstack")


def column_stack(tensors: Iterable[TensorLike], /) -> Tensor:
    """Join tensors along the second axis. A vector counts as a column.

    Examples
    --------
    >>> nbt.column_stack([[1, 2], [3, 4]])
    Tensor([[1, 3],
            [2, 4]])
    """
    parts = [x if x.ndim > 1 else x.reshape(x.size, 1) for x in parts_of(tensors, "column_stack")]
    return concat_parts(parts, 1, None, "column_stack")


def append(x: TensorLike, values: TensorLike, /, axis: int | None = None) -> Tensor:
    """Return `x` followed by `values` along `axis`. With no `axis`, both are flattened first.

    Examples
    --------
    >>> nbt.append([1, 2], 3)
    Tensor([1, 2, 3])
    """
    return concat_parts(parts_of((x, values), "append"), axis, None, "append")


def block(blocks: Any, /) -> Tensor:
    """Join nested lists of tensors: the innermost along the last axis, the next along the one before.

    Examples
    --------
    >>> nbt.block([[nbt.eye(2), nbt.zeros((2, 1))], [nbt.ones(2), 5]])
    Tensor([[1., 0., 0.],
            [0., 1., 0.],
            [1., 1., 5.]])
    """
    leaves, depth = [blocks], 0
    while all(type(item) is list for item in leaves):
        if not all(leaves):
            raise ValueError("block: a list cannot be empty")
        leaves, depth = [*itertools.chain.from_iterable(leaves)], depth + 1
    if any(type(item) is tuple for item in leaves):
        raise TypeError("block: only lists can arrange the blocks, not tuples")
    if any(type(item) is list for item in leaves):
        raise ValueError(
            f"block: all blocks must be equally deep in lists, but some are {depth} deep and others deeper"
        )
    tensors = as_tensors(leaves, "block")
    ndim, remaining = max(depth, *(x.ndim for x in tensors)), iter(tensors)

    def assemble(level: Any, axis: int) -> Tensor:
        if axis == ndim:
            return _with_leading_axes(next(remaining), ndim)
        return concat_parts([assemble(item, axis + 1) for item in level], axis, None, "block")

    return assemble(blocks, ndim - depth) if depth else tensors[0].copy()


def array_split(
    x: TensorLike, /, indices_or_sections: int | Sequence[int], axis: int = 0
) -> tuple[Tensor, ...]:
    """Split `x` as `split` does, but allow unequal sections, of which the first are longer by one.

    Examples
    --------
    >>> nbt.array_split(nbt.arange(5), 2)
    (Tensor([0, 1, 2]), Tensor([3, 4]))
    """
    return split_parts(as_tensor(x, "array_split"), indices_or_sections, axis, "array_split", equal=False)


def vsplit(x: TensorLike, /, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Split `x`, which has at least two axes, along the first. See `split`.

    Examples
    --------
    >>> nbt.vsplit([[1, 2], [3, 4]], 2)
    (Tensor([[1, 2]]), Tensor([[3, 4]]))
    """
    return split_parts(require_ndim(x, 2, "vsplit"), indices_or_sections, 0, "vsplit")


def hsplit(x: TensorLike, /, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Split `x` along its second axis, or its only one. See `split`.

    Examples
    --------
    >>> nbt.hsplit([[1, 2]], 2)
    (Tensor([[1]]), Tensor([[2]]))
    """
    x = require_ndim(x, 1, "hsplit")
    return split_parts(x, indices_or_sections, min(1, x.ndim - 1), "hsplit")


def dsplit(x: TensorLike, /, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Split `x` along its third axis. See `split`.

    Examples
    --------
    >>> nbt.dsplit([[[1, 2]]], 2)
    (Tensor([[[1]]]), Tensor([[[2]]]))
    """
    return split_parts(require_ndim(x, 3, "dsplit"), indices_or_sections, 2, "dsplit")
