"""Sorting and top-k. Sorts are stable, NaN goes last in both directions, and indices are int64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import Array
from nbtensor._core.apply import apply
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, is_tracked
from nbtensor._ops.float_parts import imag, real
from nbtensor._ops.index import gather_along

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _along_axis(name: str, kernel: Callable[..., Array], gives_indices: bool = True) -> Primitive:
    """Return a primitive for any axis, from a `kernel` that works along the last."""

    def forward(kernels: Any, x: Array, *, axis: int, **options: Any) -> Array:
        return kernel(kernels, x.swapaxes(axis, -1), **options).swapaxes(axis, -1)

    def shape(x: Array, *, axis: int, k: int | None = None, **_: Any) -> tuple[shapes.Shape, dtypes.DType]:
        sizes = x.shape if k is None else (*x.shape[:axis], k, *x.shape[axis + 1 :])
        return sizes, dtypes.int64 if gives_indices else x.dtype

    return Primitive(name, forward, stacks=True, shape=shape)


_SORT = _along_axis(
    "sort", lambda kernels, x, descending: kernels.sort.sort(x, descending), gives_indices=False
)
_ARGSORT = _along_axis("argsort", lambda kernels, x, descending: kernels.sort.argsort(x, descending))
_TOP_K = _along_axis("top_k", lambda kernels, x, k, largest: kernels.top_k.top_k(x, k, largest))


def sort(x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """Return `x` sorted along `axis`. With ``axis=None``, it is flattened first.

    NaN goes last in both directions. The sort is stable whatever `stable` says.

    Examples
    --------
    >>> nbt.sort([2.0, nbt.nan, 3.0, 1.0], descending=True)
    Tensor([ 3.,  2.,  1., nan])
    """
    x, axis = _lines(x, axis, "sort")
    if is_recording() and is_tracked(x):
        return gather_along(x, argsort(x, axis, descending=descending), axis)
    return apply(_SORT, x, axis=axis, descending=bool(descending))


def argsort(
    x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """Return the indices that `sort` would take. Equal elements keep their order, in both directions.

    Examples
    --------
    >>> nbt.argsort([5, 9, 5, 1], descending=True)
    Tensor([1, 0, 2, 3])
    """
    x, axis = _lines(x, axis, "argsort")
    return apply(_ARGSORT, x, axis=axis, descending=bool(descending))


def lexsort(keys: TensorLike | Sequence[TensorLike], /, axis: int = -1) -> Tensor:
    """Return the indices that sort by the last of `keys`, then among ties by the one before, and so on.

    The keys are tensors of one shape and any dtypes, or the slices of one tensor along its first axis.

    Examples
    --------
    >>> nbt.lexsort([[0.5, 0.2, 0.1, 0.9], [1, 0, 1, 0]])
    Tensor([1, 3, 2, 0])
    """
    given: Any = keys if isinstance(keys, list | tuple) else as_tensor(keys, "lexsort")
    if getattr(given, "ndim", 1) == 0 or not len(given):
        raise TypeError("lexsort: needs a sequence of at least one key")
    columns = [key.detach() for key in as_tensors(list(given), "lexsort")]
    if len({key.shape for key in columns}) > 1:
        raise ValueError(f"lexsort: the keys differ in shape: {[key.shape for key in columns]}")
    axis = shapes.as_axis(axis, columns[0].ndim, "lexsort")
    first, *rest = (
        part for key in columns for part in ((imag(key), real(key)) if key.dtype.kind == "c" else (key,))
    )
    order = argsort(first, axis)
    for key in rest:
        order = gather_along(order, argsort(gather_along(key, order, axis), axis), axis)
    return order


class TopK(NamedTuple):
    """The result of `top_k`."""

    values: Tensor
    indices: Tensor


def top_k(
    x: TensorLike,
    k: int,
    /,
    axis: int | None = -1,
    *,
    mode: Literal["largest", "smallest"] = "largest",
    sorted: bool = True,
) -> TopK:
    """Return the `k` largest or smallest elements along `axis`, and their indices, best first.

    Among ties the lowest index wins, and NaN is chosen last in both modes. The result is sorted
    whatever `sorted` says.

    Examples
    --------
    >>> nbt.top_k([7, 9, 7, 1], 2)
    TopK(values=Tensor([9, 7]), indices=Tensor([1, 0]))
    """
    (x, axis), k = _lines(x, axis, "top_k"), shapes.as_int(k, "k", "top_k")
    largest = is_largest(mode, "top_k")
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(
            f"top_k: k must be from 0 to {x.shape[axis]} for axis {axis} of shape {x.shape}, not {k}"
        )
    indices = apply(_TOP_K, x, axis=axis, k=k, largest=largest)
    saved = indices.copy() if is_tracked(x) else indices  # the caller may write to the returned indices
    return TopK(gather_along(x, saved, axis), indices)


def is_largest(mode: str, op: str) -> bool:
    """Check the option `mode` of a top-k, and return whether it asks for the largest."""
    if mode not in ("largest", "smallest"):
        raise ValueError(f"{op}: mode must be 'largest' or 'smallest', not {mode!r}")
    return mode == "largest"


def _lines(x: TensorLike, axis: int | None, op: str) -> tuple[Tensor, int]:
    x = as_tensor(x, op)
    dtypes.require_real(x.dtype, op)
    return (x.reshape(-1), 0) if axis is None else (x, shapes.as_axis(axis, x.ndim, op))
