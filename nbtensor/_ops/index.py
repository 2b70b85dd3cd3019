"""Reading by index: all of NumPy's forms, and the functions built on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply, apply_several, check, common_device
from nbtensor._core.primitive import IndexedCotangent, Primitive, like_first, slicing_primitive
from nbtensor._core.state import TensorLike, TensorState, as_tensor, device_of, storage_of, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._ops.views import permute_dims, reshape

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

IndexMode: TypeAlias = Literal["raise", "wrap", "clip"]


def _scatter_add(kernels: Any, x: Array, *indices: Array, axis: int, shape: Shape) -> Array:
    return kernels.index.added(np.zeros((), x.dtype), axis, indices, x, shape)


def recheck_indices(indices: list[Tensor], shape: Shape, axis: int) -> list[Tensor]:
    """Check saved indices again before a kernel uses them, and return them.

    NumPy may have written to the memory of an exported array, and the fingerprint of a large one covers only
    a sample of it.
    """
    for k, index in enumerate(indices, axis):
        if storage_of(index).exposed:
            check_index(index, shape[k], k, "backward")
    return indices


def _gather_at_saved(g: Tensor, indices: list[Tensor], axis: int) -> Tensor:
    return apply(GATHER, g, *recheck_indices(indices, g.shape, axis), axis=axis)


SLICE = slicing_primitive("getitem", lambda _, x, *, key: x[key])
GATHER = Primitive(
    "getitem",
    lambda kernels, x, *indices, axis: kernels.index.gather(x, axis, indices),
    lambda g, indices, shapes, axis: IndexedCotangent(g, (), axis, recheck_indices(indices, shapes[0], axis)),
    tangent=lambda given, named: _gather_at_saved(given[0], named("indices"), named("axis")),
    shape=lambda x, *indices, axis: (
        indexing.gathered_shape(x.shape, axis, [k.shape for k in indices]),
        x.dtype,
    ),
    lowering=lambda trace, x, *indices, axis: trace.gather(x, axis, indices),
)
SCATTER_ADD = Primitive(
    "getitem",
    _scatter_add,
    _gather_at_saved,
    shape=lambda x, *_, axis, shape: (shape, x.dtype),
)


def _compress_rule(g: Tensor, mask: Tensor) -> Tensor:
    return apply(SCATTER_ADD, g, *nonzero(reshape(mask, -1)), axis=0, shape=(mask.size,)).reshape(mask.shape)


_COMPRESS = Primitive("getitem", lambda kernels, x, mask: kernels.mask.compress(x, mask), _compress_rule)


class ParsedKey:
    """A key, split into a basic `view` of the tensor and the advanced indices that remain.

    Those are `picks`: integer arrays or masks, for the axes of `view` from `axis` on.
    """

    def __init__(self, x: Tensor, key: Any, op: str) -> None:
        self.axis, self._op = 0, op
        self._error_axes = [0]  # for each pick, the axis of `x` that an error names
        self.picks: list[Tensor] = []
        if (view := _basic_view(x, key)) is not None:
            self.view, self._error_axes = view, []
        elif isinstance(key, TensorState) and _is_one_pick(key, x):  # type: ignore[arg-type]
            self.view, self.picks = x, [key]  # type: ignore[list-item]
        else:
            self._parse(x, key if isinstance(key, tuple) else (key,), op)

    def _parse(self, x: Tensor, items: tuple[Any, ...], op: str) -> None:
        if x._device is not CPU:
            items = tuple(_foreign_as_tensor(item, op) for item in items)
        arrays = [item._array if isinstance(item, TensorState) else item for item in items]
        selection = indexing.parse(arrays, x.shape, op)
        try:
            self.view = apply(SLICE, x, key=selection.view)
        except (TypeError, ValueError) as error:  # from a slice's start, stop or step
            raise type(error)(f"{op}: {error}") from None
        self.axis, self._error_axes = selection.axis, [pick.axis for pick in selection.picks]
        if selection.order != tuple(range(len(selection.order))):
            self.view = permute_dims(self.view, selection.order)
        for pick in selection.picks:
            item = items[pick.item]
            if not isinstance(item, TensorState):
                self.picks.append(as_tensor(pick.array, op, x.device))
            else:  # parsing gives a 0-d mask one axis
                self.picks.append(item if item._array.ndim == pick.array.ndim else reshape(item, 1))  # type: ignore[arg-type]
        common_device([x, *self.picks, *(item for item in items if isinstance(item, TensorState))], op)  # type: ignore[list-item]

    def whole_mask(self) -> Tensor | None:
        """Return the only advanced index, if it is a mask of the whole view."""
        if (
            len(self.picks) == 1
            and self.picks[0].dtype.kind == "b"
            and self.picks[0].shape == self.view.shape
        ):
            return self.picks[0]
        return None

    def indices(self) -> list[Tensor]:
        """Return the advanced indices as bounds-checked integers, with one tensor for each axis."""
        indices: list[Tensor] = []
        for pick, error_axis in zip(self.picks, self._error_axes, strict=True):
            if pick.dtype.kind == "b":
                indices += nonzero(pick)
            else:
                check_index(pick, self.view.shape[self.axis + len(indices)], error_axis, self._op)
                indices.append(pick)
        if len(indices) > 1:
            indexing.gathered_shape(self.view.shape, self.axis, [index.shape for index in indices], self._op)
        return indices


def _basic_view(x: Tensor, key: Any) -> Tensor | None:
    """Apply a key that holds no arrays, without parsing it. Return None if the parser is needed."""
    items = key if type(key) is tuple else (key,)
    if x._device is not CPU or not indexing.is_constant(items):
        return None
    try:
        return apply(SLICE, x, key=items if ... in items else (*items, ...))
    except indexing.INDEX_ERRORS:
        return None


def _is_one_pick(key: Tensor, x: Tensor) -> bool:
    """Return whether `key` is an integer array for the first axis, or a mask of the whole of `x`."""
    fits = key.dtype.kind in "iu" or (key.dtype.kind == "b" and key.shape == x.shape)
    return fits and key._device is x._device and key.ndim > 0 and x.ndim > 0


def getitem(x: Tensor, key: Any, /) -> Tensor:
    """Implement `x[key]`, for any key and in any mode."""
    parsed = ParsedKey(x, key, "getitem")
    if not parsed.picks:
        return parsed.view
    if (mask := parsed.whole_mask()) is not None and tracing() is None:
        return apply(_COMPRESS, parsed.view, mask)
    return apply(GATHER, parsed.view, *parsed.indices(), axis=parsed.axis)


_NONZERO = Primitive("nonzero", lambda kernels, mask: kernels.mask.positions(mask), results=...)


def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """Return the indices of the elements that are not zero, in C order, as one tensor for each axis.

    Examples
    --------
    >>> nbt.nonzero([[0, 5], [7, 0]])
    (Tensor([0, 1]), Tensor([1, 0]))
    """
    x = as_tensor(x, "nonzero")
    if not x.ndim:
        raise ValueError("nonzero: needs at least one axis, but got a 0-d tensor; use atleast_1d")
    mask = x if x.dtype.kind == "b" else x != 0
    return apply_several(_NONZERO, mask)


def take(
    x: TensorLike, indices: TensorLike, /, axis: int | None = None, *, mode: IndexMode = "raise"
) -> Tensor:
    """Return the slices of `x` at `indices` along `axis`. With no `axis`, `x` is flattened first.

    An index that is out of range raises IndexError, unless `mode` says to "wrap" or "clip" it.

    Examples
    --------
    >>> nbt.take([[1, 2, 3], [4, 5, 6]], [2, 0], axis=1)
    Tensor([[3, 1],
            [6, 4]])
    """
    x, index, axis = _along(x, indices, axis, "take", mode)
    return apply(GATHER, x, index, axis=axis)


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int | None = -1) -> Tensor:
    """Pick from each 1-D slice of `x` along `axis` the elements that the same slice of `indices` names.

    The other axes of the two broadcast together. Use it to apply the result of `argsort`.

    Examples
    --------
    >>> nbt.take_along_axis([[1, 2, 3], [4, 5, 6]], [[2], [0]])
    Tensor([[3],
            [4]])
    """
    x, index, axis = _along(x, indices, axis, "take_along_axis")
    pairs = zip(shapes.after_reduction(x.shape, (axis,)), index.shape, strict=False)
    if index.ndim != x.ndim or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise ValueError(
            f"take_along_axis: indices of shape {index.shape} do not fit {x.shape} along axis {axis}; "
            "they need as many axes as x, and the other axes must broadcast"
        )
    return gather_along(x, index, axis)


def gather_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """Compute `take_along_axis` without checking the arguments."""
    lines = [
        wrap(targets.arange(size, x.device).reshape((size, *[1] * (x.ndim - k - 1))), x.device)
        if k != axis
        else index
        for k, size in enumerate(x.shape)
    ]
    return apply(GATHER, x, *lines, axis=0)


def _index_add(kernels: Any, x: Array, values: Array, index: Array, *, axis: int) -> Array:
    return kernels.index.added(x, axis, [index], values, x.shape)


def _lower_index_add(trace: Any, x: Tensor, values: Tensor, index: Tensor, *, axis: int) -> Tensor:
    trace.write(out := x.copy(), values, axis, [index], True)
    return out


_INDEX_ADD = Primitive(
    "index_add",
    _index_add,
    lambda g: g,
    lambda g, index, axis: apply(GATHER, g, *recheck_indices([index], g.shape, axis), axis=axis),
    shape=like_first,
    lowering=_lower_index_add,
)


def index_add(x: TensorLike, indices: TensorLike, values: TensorLike, /, axis: int = 0) -> Tensor:
    """Return a copy of `x` with the slices of `values` added at `indices` along `axis`.

    Repeated indices add up in order, and floats in float64, so the result is accurate and the same at any
    thread count. `values` broadcasts to the shape of ``take(x, indices, axis)``, and must cast to the dtype
    of `x` by NumPy's "same_kind" rule.

    Examples
    --------
    >>> nbt.index_add(nbt.zeros(3), [0, 2, 0], [1.0, 2.0, 3.0])
    Tensor([4., 0., 2.])
    """
    x = as_tensor(x, "index_add", device_of((indices, values)))
    x, index, axis = _along(x, indices, shapes.as_int(axis, "axis", "index_add"), "index_add")
    number_dtype = dtypes.promoted(x.dtype, type(values)) if type(values) in dtypes.WEAK else None
    values = as_tensor(values, "index_add", x.device, number_dtype)
    if x.dtype.kind == "b" or not dtypes.same_kind(values.dtype, x.dtype):
        raise TypeError(f"index_add: cannot add {values.dtype} into {x.dtype}; convert with astype")
    shape = indexing.gathered_shape(x.shape, axis, [index.shape])
    if not shapes.broadcasts_to(values.shape, shape):
        raise ValueError(f"index_add: cannot broadcast values of shape {values.shape} to {shape}")
    return apply(_INDEX_ADD, x, values.astype(x.dtype, copy=False), index, axis=axis)


def _along(
    x: TensorLike, indices: Any, axis: int | None, op: str, mode: IndexMode = "raise"
) -> tuple[Tensor, Tensor, int]:
    """Check the arguments of an op such as `take`, and return `x`, the indices and the axis."""
    x = as_tensor(x, op, device_of([indices]))
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = shapes.as_axis(axis, x.ndim, op)
    return x, as_indices(indices, x.shape[axis], axis, x.device, op, mode), axis


def as_indices(indices: Any, size: int, axis: int, device: str, op: str, mode: IndexMode) -> Tensor:
    """Return `indices` as an integer tensor that is checked, wrapped or clipped for an axis of `size`."""
    index = as_tensor(
        indices
        if isinstance(_foreign_as_tensor(indices, op), TensorState)
        else indexing.as_index(indices, op),
        op,
        device,
    )
    if index.dtype.kind not in "iu":
        raise IndexError(f"{op}: indices must be integers, not {index.dtype}")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{op}: mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and size:
        wide = index.astype(dtypes.summed(index.dtype), copy=False)
        return wide % size if mode == "wrap" else wide.clip(0, size - 1)
    check_index(index, size, axis, op)
    return index


def _foreign_as_tensor(index: Any, op: str) -> Any:
    """Return `index`, converted to a tensor if it is another library's array on a GPU."""
    return (
        as_tensor(index, op)
        if isinstance(index, TensorState) or hasattr(index, "__cuda_array_interface__")
        else index
    )


def check_index(index: Tensor, size: int, axis: int, op: str) -> None:
    """Raise IndexError unless all of `index` fits an axis of `size`."""
    if tracing() is None:
        kernels_for(index.device).index.check(index._array, size, axis, op)
    else:
        wide = index.astype(dtypes.summed(index.dtype), copy=False)
        wrong = wide >= size if wide.dtype.kind == "u" else (wide >= size) | (wide < -size)
        check(wrong, lambda values: check_index(values, size, axis, op), index)
