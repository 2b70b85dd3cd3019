"""The fields of a tensor, and ways to make one that the layers below `Tensor` can use."""

from __future__ import annotations

import contextlib
from collections import UserString
from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nbtensor._base import dtypes
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.quiet import quiet
from nbtensor._core import arrow
from nbtensor._core.mode import TRACE, current_mode
from nbtensor._core.storage import Storage
from nbtensor._core.targets import placed
from nbtensor._core.tracing import lifted, tracing
from nbtensor._runtime import buffer_pool

if TYPE_CHECKING:
    from nbtensor._core.node import Node
    from nbtensor._tensor import Tensor

TensorLike: TypeAlias = "Tensor | ArrayLike"

_new = object.__new__
_tensor_class: Any = None


class TensorState:
    """The base of `Tensor`."""

    __slots__ = ("_array", "_base", "_device", "_node", "_storage", "_version")

    _array: Array  # `numpy.ma` would read an attribute named `_data`, and so drop gradients unseen
    _device: str
    _storage: Storage | None  # made when the memory is first shared, saved or written
    _node: Node | None  # where gradients for this tensor go
    _base: Tensor | None  # for a view, the tensor that it shows, on which writes through it are recorded
    _version: int  # the storage's version when `_node` was last known to be current

    def _become(self, other: Tensor) -> None:
        other = lifted(other)
        for field in TensorState.__slots__:
            setattr(self, field, getattr(other, field))
        if (trace := tracing()) is not None:
            trace.adopt(self)

    def __init_subclass__(cls) -> None:
        global _tensor_class
        _tensor_class = _tensor_class or cls


def untraced(data: Array, device: str = CPU) -> Tensor:
    """Like `wrap`, but quicker, for a caller that knows that no trace is active."""
    tensor: Tensor = _new(_tensor_class)
    tensor._array, tensor._device, tensor._version = data, device, 0
    tensor._storage = tensor._node = tensor._base = None
    return tensor


def wrap(data: Array, device: str = CPU) -> Tensor:
    """A tensor over an array that nothing else refers to."""
    tensor = untraced(data, device)
    if (trace := current_mode()[TRACE]) is not None:
        trace.adopt(tensor)
    return tensor


def alias(data: Array, storage: Storage, device: str) -> Tensor:
    """An untracked tensor over memory that others share."""
    tensor: Tensor = _new(_tensor_class)
    tensor._array, tensor._device, tensor._node, tensor._base = data, device, None, None
    tensor._storage, tensor._version = storage, storage.version
    if (trace := current_mode()[TRACE]) is not None:
        trace.adopt(tensor)
    return tensor


def untraced_view(x: Tensor, data: Array, recording: bool) -> Tensor:
    """A tensor over a view of the array of `x`. Unless ops are recorded, it is detached from any graph."""
    tensor: Tensor = _new(_tensor_class)
    tensor._array, tensor._device, tensor._node = data, x._device, None
    tensor._storage = storage = x._storage or storage_of(x)
    tensor._version = storage.version
    tensor._base = (x if x._base is None else x._base) if recording or not is_tracked(x) else None
    return tensor


def storage_of(tensor: Tensor) -> Storage:
    if tensor._storage is None:
        made = Storage()
        tensor._storage = tensor._storage or made  # another thread may have run during the call
    return tensor._storage


def is_tracked(tensor: Tensor) -> bool:
    """Whether gradients flow to `tensor`. A view is tracked once a tracked value is written to its base."""
    if tensor._node is not None:
        return True
    root = None if tensor._base is None else tensor._base._node
    return root is not None and not root.is_leaf


def as_tensor(value: Any, op: str, device: str = CPU, dtype: DType | None = None) -> Tensor:
    """`value` itself if it is a tensor. Else a tensor on `device` that shares its memory if it can.

    `dtype` applies to Python numbers and lists, which have none of their own. A list that holds a tracked
    or traced tensor, or one on a GPU, is stacked there.
    """
    if isinstance(value, TensorState):
        return value  # type: ignore[return-value]
    if type(value) is np.ndarray:
        return _from_array(value, value.view(), op, device)
    if _is_sequence(value) and (held := _first_unconvertible(value)) is not None:
        return _stacked(value, held, op, dtype)
    if isinstance(value, list | tuple | range | int | float | complex) and not isinstance(value, np.generic):
        try:
            array, borrowed = buffer_pool.reclaiming(quiet().run, np.array, value, dtype), False
        except (OverflowError, TypeError, ValueError) as error:
            raise type(error)(f"{op}: {error}") from None
    elif isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{op}: a masked array would lose its mask; pass `array.filled(value)`")
    elif not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__"):
        from nbtensor._runtime.cuda import exchange

        return foreign(exchange.imported(value, op))
    elif arrow.is_producer(value):
        array, borrowed = arrow.as_array(value, op)
    else:
        array, borrowed = np.asarray(value).view(), not isinstance(value, np.generic)
    if array.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        raise TypeError(f"{op}: cannot make a tensor of numbers from {value!r:.60}")
    return _from_array(value, array, op, device, borrowed)


def _from_array(value: Any, array: Array, op: str, device: str, borrowed: bool = True) -> Tensor:
    """A tensor over `array`, which has the contents of `value`. If `borrowed`, it has its memory too."""
    native = dtypes.as_dtype(array.dtype, op)
    if (trace := tracing()) is not None and (borrowed or isinstance(value, np.generic)):
        return trace.borrowed(value if isinstance(value, np.ndarray) else array, native, device)
    if native != array.dtype or not array.flags.aligned:
        return wrap(placed(buffer_pool.reclaiming(array.astype, native), device), device)
    if is_cuda(device):
        return wrap(placed(array, device), device)
    return alias(array, Storage(exposed=True), device) if borrowed else wrap(array, device)


def _stacked(items: Any, held: Tensor, op: str, dtype: DType | None) -> Tensor:
    parts = [as_tensor(item, op, held._device, dtype) for item in items]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{op}: the list is ragged, with items of shapes {parts[0].shape} and {part.shape}"
            )
    # Each is cast on its own, as their common type might not hold them all exactly.
    return held._stack(parts if dtype is None else [part.astype(dtype, copy=False) for part in parts])


def foreign(array: Any) -> Tensor:
    """A tensor over another library's memory on a GPU."""
    return alias(array, Storage(exposed=True), array.device)


def as_tensors(values: Any, op: str, out: Tensor | None = None) -> list[Tensor]:
    """Each of `values` as a tensor. New ones go to the device of the first tensor, or else of `out`."""
    for value in values:
        if not isinstance(value, TensorState):
            break
    else:
        return list(values)
    device = device_of(values if out is None else (*values, out))
    return [as_tensor(value, op, device) for value in values]


def device_of(values: Any) -> str:
    for value in values:
        if isinstance(value, TensorState):
            return value._device
    return CPU


def _is_sequence(value: Any) -> bool:
    """Whether NumPy would convert it item by item."""
    kind = type(value)
    if kind in (list, tuple):
        return True
    listed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "__array__")
    # A member of an enum only seems to have those methods, which belong to its metaclass.
    if not listed or isinstance(value, str | UserString | range | Mapping | Enum) or arrow.is_producer(value):
        return False
    with contextlib.suppress(TypeError), memoryview(value):
        return False
    return not any(hasattr(value, n) for n in ("shape", "__array_interface__", "__cuda_array_interface__"))


def _first_unconvertible(values: Any) -> Tensor | None:
    """The first tensor in nested sequences that NumPy could not convert without loss."""
    if not {int, float, complex, bool}.issuperset(map(type, values)):
        for value in values:
            found: Any = _first_unconvertible(value) if _is_sequence(value) else value
            if isinstance(found, TensorState) and _is_unconvertible(found):  # type: ignore[arg-type]
                return found  # type: ignore[return-value]
    return None


def _is_unconvertible(x: Tensor) -> bool:
    """Whether NumPy would lose its gradient or its trace, or would fail, as on CUDA and on 0-d bfloat16."""
    return is_cuda(x._device) or is_tracked(x) or tracing() is not None or x.dtype.kind == "V"


def as_target(out: Any, op: str) -> Tensor:
    """The tensor that `out=` writes to."""
    if not isinstance(out, TensorState):
        raise TypeError(f"{op}: out must be a Tensor, not {type(out).__name__}; asarray wraps an array")
    return out  # type: ignore[return-value]
