"""Making tensors from data, and copies, casts and moves of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes, shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import Array
from nbtensor._core import targets
from nbtensor._core.apply import apply, node_of, record_result
from nbtensor._core.mode import current_mode
from nbtensor._core.node import Node
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, alias, as_tensor, is_tracked, storage_of, untraced, wrap
from nbtensor._core.tracing import leave_trace, lifted, tracing, tracing_with
from nbtensor._kernels import cpu
from nbtensor._ops.layout import Order, axes_in, is_dense

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

# The rule is the identity, since the backward pass gives each gradient the dtype and device of its tensor.
_COPY = Primitive(
    "copy",
    lambda _, x, *, dtype, device: targets.moved(x, dtype, device),
    lambda g: g,
    stacks=True,
    shape=lambda x, *, dtype, device: (x.shape, dtype or x.dtype),
    lowering=lambda trace, x, *, dtype, device: trace.copy(x, dtype) if device is x._device else None,
)
EXPORTED = "it hands a tensor to NumPy or another library; compute with nbtensor's functions"


def asarray(
    data: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return `data` as a tensor, sharing its memory if possible.

    Parameters
    ----------
    data
        A tensor, a NumPy array of any layout, an Arrow array, a buffer, a number, or nested lists of
        these. Gradients flow to the tensors in a list.
    dtype, device
        Those of `data` by default.
    copy
        True always copies. False raises ValueError if a copy is needed.
    requires_grad
        Track gradients for the result. A tensor that is passed in is not changed.

    Examples
    --------
    >>> array = np.zeros(2)
    >>> tensor = nbt.asarray(array)
    >>> array[0] = 5
    >>> tensor
    Tensor([5., 0.])
    """
    return convert(data, dtype, device, copy, requires_grad, "asarray")


def array(
    data: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: Order = "K",
    ndmin: int = 0,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Convert `data` as `asarray` does, but copy by default. Unlike with `Tensor(data)`, gradients flow.

    `order` is the layout, as in `copy`. Leading axes of size 1 are added until there are `ndmin` axes.

    Examples
    --------
    >>> angle = nbt.Tensor(0.0, requires_grad=True)
    >>> nbt.array([[angle.cos(), 2], [3, angle.sin()]])
    Tensor([[1., 2.],
            [3., 0.]], requires_grad=True)
    """
    x = convert(data, dtype, device, None if copy else copy, False, "array")
    axes, shared = axes_in(x, order, "array"), x is data or x._storage is not None
    if (copy and shared) or (order in ("C", "F") and not is_dense(x, axes)):
        if copy is False:
            raise ValueError(f"array: copy=False, but this data is not in order {order!r}; pass copy=None")
        x = _copy_in_order(x, axes)
    if (missing := shapes.as_int(ndmin, "ndmin", "array") - x.ndim) > 0:
        x = x[(None,) * missing]
    return requires_grad_(detach(x)) if requires_grad and not is_tracked(x) else x


def convert(
    data: Any, dtype: DTypeLike | None, device: str | None, copy: bool | None, requires_grad: bool, op: str
) -> Tensor:
    """Implement `asarray`, naming `op` in errors."""
    wanted = None if dtype is None else dtypes.as_dtype(dtype, op)
    place = None if device is None else devices.as_device(device, op)
    x = as_tensor(data, op, place or devices.CPU, wanted)
    shared = x is data or x._storage is not None
    differs = (wanted is not None and wanted != x.dtype) or (place is not None and place is not x._device)
    if copy is False and (differs or not shared):
        raise ValueError(f"{op}: copy=False, but this data cannot be used without a copy; pass copy=None")
    if wanted is not None and x.dtype.kind == "c" and wanted.kind not in "bc":
        dtypes.require_real(x.dtype, f"{op} to {wanted}")
    if differs or (copy and shared):
        x = _copy_as(x, wanted, place or x._device)
    if requires_grad and not is_tracked(x):
        return requires_grad_(detach(x) if x is data else x)
    return x


def astype(
    x: TensorLike,
    dtype: DTypeLike,
    /,
    order: Order = "K",
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
    *,
    copy: bool = True,
    device: str | None = None,
) -> Tensor:
    """Return `x` as `dtype`. With ``copy=False``, that is `x` itself if nothing changes.

    Floats become integers by truncation. The result is undefined where they do not fit. A cast that
    NumPy's rule `casting` forbids raises TypeError. An `order` of "C" or "F" sets the layout.

    Examples
    --------
    >>> nbt.astype([1.9, -1.9], nbt.int32)
    Tensor([ 1, -1], dtype=int32)
    """
    x, dtype = as_tensor(x, "astype"), dtypes.as_dtype(dtype, "astype")
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"astype: cannot cast {x.dtype} to {dtype} with casting={casting!r}")
    if device is None and x._array.dtype.kind != "c":
        result = _copy_as(x, dtype, x._device) if copy or dtype != x._array.dtype else x
    else:
        result = convert(x, dtype, device, copy or None, False, "astype")
    if order == "K" or is_dense(result, axes := axes_in(x, order, "astype")):
        return result
    return _copy_in_order(result, axes)


def copy(x: TensorLike, /, order: Order = "C") -> Tensor:
    """Return a copy, through which gradients flow.

    `order` is its layout: "C" is row-major, "F" column-major, "A" column-major only if `x` is, and "K" as
    close to that of `x` as possible.

    Examples
    --------
    >>> nbt.Tensor([1, 2]).copy()
    Tensor([1, 2])
    """
    x = as_tensor(x, "copy")
    return _copy_as(x, None, x._device) if order == "C" else _copy_in_order(x, axes_in(x, order, "copy"))


def _copy_in_order(x: Tensor, axes: shapes.Shape) -> Tensor:
    """Return a copy whose memory has the `axes` in this order, from slowest to fastest."""
    if axes == tuple(range(x.ndim)):
        return copy(x)
    return copy(x.transpose(axes)).transpose(shapes.inverse_order(axes))


def _copy_as(x: Tensor, dtype: dtypes.DType | None, device: str) -> Tensor:
    trace, watching, _ = current_mode()
    if trace is None and device is CPU is x._device:
        result = untraced(cpu.elementwise.copy(x._array, dtype))
        if x._node is None and x._base is None and not watching:
            return result
    elif tracing_with(x) is not None:
        return apply(_COPY, x, dtype=dtype, device=device)
    else:
        result = wrap(targets.moved(x._array, dtype, device), device)
    return record_result(_COPY, result, (x,), {"dtype": dtype, "device": device})


def to(x: Tensor, /, device: str) -> Tensor:
    """Return the tensor on `device`: itself if it is there, else a copy through which gradients flow.

    Examples
    --------
    >>> nbt.Tensor([1, 2]).to("CPU:1")
    Tensor([1, 2], device='cpu:1')
    """
    place = device if device is x._device else devices.as_device(device, "to")
    return convert(x, None, place, None, False, "to")


def detach(x: Tensor, /) -> Tensor:
    """Return a tensor over the same memory that does not require gradients.

    Examples
    --------
    >>> nbt.Tensor([1.0], requires_grad=True).detach()
    Tensor([1.])
    """
    x = lifted(x)
    return alias(x._array, storage_of(x), x._device)


def requires_grad_(x: Tensor, /, requires_grad: bool = True) -> Tensor:
    """Start or stop tracking gradients for this tensor, and return it.

    Examples
    --------
    >>> nbt.ones(2).requires_grad_()
    Tensor([1., 1.], requires_grad=True)
    """
    if tracing() is not None and requires_grad != is_tracked(x) and lifted(x) is not x:
        leave_trace("it sets requires_grad on a tensor from outside; use nbt.grad, or set it on a detach()")
    if not requires_grad:
        if (node := node_of(x)) is not None and not node.is_leaf:
            raise RuntimeError("requires_grad_: a computed tensor cannot leave its graph; use detach()")
        x._node = None
    elif not is_tracked(x):
        if not dtypes.is_inexact(x._array.dtype):
            raise TypeError(
                f"only float and complex tensors can require gradients, not {x.dtype}; convert with astype"
            )
        x._node, x._base = Node(x), None
    return x


def numpy(x: Tensor, /) -> Array:
    """Return a NumPy array over the same memory. It is read-only if the tensor requires gradients.

    A tensor on a GPU raises TypeError.

    Examples
    --------
    >>> nbt.Tensor([1, 2]).numpy()
    array([1, 2])
    """
    if devices.is_cuda(x._device):
        raise TypeError(
            f"numpy: the tensor is on {x._device}, which NumPy cannot read; copy it with .to('cpu')"
        )
    return exported(x)


def exported(x: Tensor) -> Array:
    """Return the data of `x` for another library, which may write to it unless `x` requires gradients."""
    leave_trace(EXPORTED)
    data = x._array.view()
    if is_tracked(x):
        data.flags.writeable = False
    elif data.flags.writeable:
        storage_of(x).expose()
    return data
