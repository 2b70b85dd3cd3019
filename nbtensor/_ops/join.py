"""Joining tensors, and taking them apart."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, wrap
from nbtensor._ops.views import broadcast_to, expand_dims, reshape, sliced

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _concatenate(kernels: Any, *parts: Array, axis: int, dtype: DType, bounds: list[int]) -> Array:
    return kernels.elementwise.concatenate(parts, axis, dtype)


def _concat_shape(*parts: Any, axis: int, dtype: DType, bounds: list[int]) -> tuple[shapes.Shape, DType]:
    return (*parts[0].shape[:axis], bounds[-1], *parts[0].shape[axis + 1 :]), dtype


def _lower_concat(trace: Any, *parts: Tensor, axis: int, dtype: DType, bounds: list[int]) -> Tensor | None:
    shape, device = _concat_shape(*parts, axis=axis, dtype=dtype, bounds=bounds)[0], parts[0].device
    if any(map(trace.is_expanded, parts)):  # writes to a computed tensor become selects, with no memory
        out = broadcast_to(as_tensor(0, "concat", device, dtype), shape).copy()
    else:
        out = wrap(trace.empty(shape, dtype, device), device)
    for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True):
        trace.write(sliced(out, axis, start, stop), part, 0, (), False)
    return out


_CONCAT = Primitive(
    "concat",
    _concatenate,
    lambda g, positions, axis, bounds: [sliced(g, axis, bounds[k], bounds[k + 1]) for k in positions],
    shape=_concat_shape,
    lowering=_lower_concat,
)


def _stack(kernels: Any, *parts: Array, axis: int, dtype: DType) -> Array:
    key = (*[slice(None)] * axis, None)
    return kernels.elementwise.concatenate([part[key] for part in parts], axis, dtype)


_STACK = Primitive(
    "stack",
    _stack,
    lambda g, positions, axis: [g[*[slice(None)] * axis, k] for k in positions],
    shape=lambda *parts, axis, dtype: ((*parts[0].shape[:axis], len(parts), *parts[0].shape[axis:]), dtype),
    lowering=lambda _, *parts, axis, dtype: concat([expand_dims(x, axis) for x in parts], axis, dtype=dtype),
)


def concat(
    tensors: Iterable[TensorLike], /, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Join tensors along an existing axis. With ``axis=None`` they are flattened first.

    Examples
    --------
    >>> nbt.concat([[1, 2], [3.5]])
    Tensor([1. , 2. , 3.5])
    """
    return concat_parts(parts_of(tensors, "concat"), axis, dtype, "concat")


def concat_parts(parts: list[Tensor], axis: int | None, dtype: DTypeLike | None, op: str) -> Tensor:
    """Implement `concat`, naming `op` in errors."""
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = shapes.as_axis(axis, parts[0].ndim, op)
    expected = shapes.after_reduction(parts[0].shape, (axis,))
    for part in parts:
        if part.ndim != parts[0].ndim or shapes.after_reduction(part.shape, (axis,)) != expected:
            raise ValueError(
                f"{op}: shapes {parts[0].shape} and {part.shape} may differ only along axis {axis}"
            )
    bounds = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    return apply(_CONCAT, *parts, axis=axis, dtype=_common_dtype(parts, dtype, op), bounds=bounds)


def _common_dtype(parts: list[Tensor], dtype: DTypeLike | None, op: str) -> DType:
    given = {part._array.dtype for part in parts}
    if dtype is None:
        return given.pop() if len(given) == 1 else dtypes.promoted(*given)
    wanted = dtypes.as_dtype(dtype, op)
    if not all(dtypes.same_kind(own, wanted) for own in given):
        raise TypeError(f"{op}: cannot store {dtypes.promoted(*given)} in {wanted}; convert with astype")
    return wanted


def stack(tensors: Iterable[TensorLike], /, axis: int = 0, *, dtype: DTypeLike | None = None) -> Tensor:
    """Join tensors of one shape along a new axis.

    Examples
    --------
    >>> nbt.stack([[1, 2], [3, 4]], axis=1)
    Tensor([[1, 3],
            [2, 4]])
    """
    parts = parts_of(tensors, "stack")
    shape = parts[0]._array.shape
    for part in parts:
        if part._array.shape != shape:
            raise ValueError(f"stack: shapes must be equal, got {shape} and {part.shape}")
    axis = shapes.as_axis(axis, len(shape) + 1, "stack")
    return apply(_STACK, *parts, axis=axis, dtype=_common_dtype(parts, dtype, "stack"))


def unstack(x: TensorLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """Return a view of each slice along `axis`.

    Examples
    --------
    >>> nbt.unstack([[1, 2], [3, 4]])
    (Tensor([1, 2]), Tensor([3, 4]))
    """
    x = as_tensor(x, "unstack")
    axis = shapes.as_axis(axis, x.ndim, "unstack")
    return tuple(x[(slice(None),) * axis + (i,)] for i in range(x.shape[axis]))


def split(x: TensorLike, /, indices_or_sections: int | Sequence[int], axis: int = 0) -> tuple[Tensor, ...]:
    """Split `x` along `axis` into views: a number of equal sections, or the parts between given indices.

    Examples
    --------
    >>> nbt.split(nbt.arange(5), [1, 3])
    (Tensor([0]), Tensor([1, 2]), Tensor([3, 4]))
    """
    return split_parts(as_tensor(x, "split"), indices_or_sections, axis, "split")


def split_parts(
    x: Tensor, sections: int | Sequence[int], axis: int, op: str, equal: bool = True
) -> tuple[Tensor, ...]:
    """Implement `split`, naming `op` in errors. Unless `equal`, sections may differ in length by one."""
    axis, cuts = shapes.as_axis(axis, x.ndim, op), shapes.as_ints(sections, "an index", op)
    if not np.ndim(sections):
        size, count = x.shape[axis], cuts[0]
        if count < 1 or (equal and size % count):
            raise ValueError(
                f"{op}: cannot cut {size} elements into {count} equal parts; give the indices instead"
            )
        cuts = tuple(size // count * k + min(k, size % count) for k in range(1, count))
    return tuple(sliced(x, axis, start, stop) for start, stop in itertools.pairwise((None, *cuts, None)))


def parts_of(tensors: Iterable[TensorLike], op: str) -> list[Tensor]:
    """Return the operands of a join as a list of tensors, which must not be empty."""
    parts = as_tensors(list(tensors), op)
    if not parts:
        raise ValueError(f"{op}: needs at least one tensor")
    return parts
