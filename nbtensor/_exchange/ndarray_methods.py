"""The ndarray methods that differ from our functions of the same name. They have NumPy's parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorLike, alias, as_tensor, is_tracked, storage_of
from nbtensor._core.tracing import leave_trace
from nbtensor._ops import sort as ordering
from nbtensor._ops.creation import arange
from nbtensor._ops.index import IndexMode, as_indices
from nbtensor._ops.reducing import store_if_out

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def element(x: Tensor, index: int | Sequence[int], op: str = "item") -> Tensor:
    """Return a view of one element, given an index for each axis or one flat index in C order."""
    indices = shapes.as_ints(index, "an index", op)
    if len(indices) == 1:
        if not -x.size <= indices[0] < x.size:
            raise IndexError(f"{op}: index {indices[0]} is out of bounds for size {x.size}")
        return x[_unraveled(indices[0], x.shape)]
    if len(indices) != x.ndim:
        raise ValueError(f"{op}: shape {x.shape} needs 1 or {x.ndim} indices, not {len(indices)}")
    return x[indices]


def _unraveled(position: Any, shape: shapes.Shape) -> tuple[Any, ...]:
    return tuple(
        position // step % size for step, size in zip(shapes.dense_strides(shape), shape, strict=True)
    )


def fill(x: Tensor, /, value: TensorLike) -> None:
    """Set every element to one number."""
    number = as_tensor(value, "fill", x.device, x.dtype)
    if number.ndim:
        raise ValueError(f"fill: needs one number, not shape {number.shape}; write `tensor[...] = values`")
    x[...] = number


def put(x: Tensor, indices: TensorLike, values: TensorLike, /, mode: IndexMode = "raise") -> None:
    """Assign at `indices`, which count in C order. If there are fewer `values`, they are repeated.

    `mode` is that of `take`.
    """
    positions = as_indices(indices, x.size, 0, x.device, "put", mode).ravel().astype(dtypes.int64, copy=False)
    source = as_tensor(values, "put", x.device, x.dtype).ravel()
    if not (source.size and positions.size):
        return
    if source.size not in (1, positions.size):
        source = source[arange(positions.size, device=x.device) % source.size]
    if x._array.flags.c_contiguous:
        x.ravel()[positions] = source
    else:
        x[_unraveled(positions, x.shape)] = source


def compress(
    x: Tensor, /, condition: TensorLike, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """Return the slices along `axis` where the vector `condition` is true. None flattens first."""
    mask = as_tensor(condition, "compress", x.device)
    if mask.ndim != 1:
        raise ValueError(f"compress: the condition must be a vector, not of shape {mask.shape}")
    return store_if_out(x.take(mask.nonzero()[0], axis), out, "compress")


def sort(x: Tensor, /, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
    """Sort in place. It is stable whatever `kind` and `stable` say. `nbtensor.sort` returns a new tensor."""
    x[...] = ordering.sort(x, shapes.as_int(axis, "axis", "sort"))


def argsort(
    x: Tensor,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Tensor:
    """Return `nbtensor.argsort`, which is stable whatever `kind` says."""
    return ordering.argsort(x, axis, descending=descending)


def argpartition(x: Tensor, /, kth: int | Sequence[int], axis: int | None = -1) -> Tensor:
    """Return `argsort`, which puts element `kth` in its place along with all others. `top_k` is faster."""
    size = x.size if axis is None else x.shape[shapes.as_axis(axis, x.ndim, "argpartition")]
    if not all(-size <= k < size for k in shapes.as_ints(kth, "kth", "argpartition")):
        raise ValueError(f"argpartition: kth {kth} is out of bounds for size {size}")
    return ordering.argsort(x, axis)


def view(x: Tensor, /, dtype: DTypeLike | None = None) -> Tensor:
    """Return a view, whose bytes are read as `dtype` if that is given. No gradient passes to another type.

    So a tracked tensor can be viewed only as integers, and floats as other floats only for reading.
    """
    if isinstance(dtype, int | tuple):
        raise TypeError(f"view: takes a dtype, not {dtype!r}; use reshape")
    wanted = x.dtype if dtype is None else dtypes.as_dtype(dtype, "view")
    if wanted == x.dtype:
        return x[...]
    if dtypes.is_inexact(wanted) and is_recording() and is_tracked(x):
        raise TypeError(f"view: reading {x.dtype} as {wanted} would drop the gradient; detach() the tensor")
    if is_cuda(x.device) and wanted.itemsize != x.dtype.itemsize:
        raise TypeError(f"view: on a GPU, {x.dtype} can be read only as a type of its size, not {wanted}")
    leave_trace("it views a tensor as another dtype; do that outside")
    try:
        data = x._array.view(wanted)
    except ValueError as error:
        raise ValueError(f"view: {error}") from None
    if not is_cuda(x.device) and not data.flags.aligned:
        raise ValueError(f"view: the memory is not aligned for {wanted}; view a copy()")
    if is_tracked(x) or (dtypes.is_inexact(x.dtype) and dtypes.is_inexact(wanted)):
        data.flags.writeable = False  # the graph of `x` would miss the write
    return alias(data, storage_of(x), x.device)
