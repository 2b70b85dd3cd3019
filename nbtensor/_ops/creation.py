"""New tensors. Floats are float64 by default, and integers int64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes, old_names, shapes
from nbtensor._base.dtypes import Array, DType
from nbtensor._core import targets
from nbtensor._core.mode import TRACE, current_mode
from nbtensor._core.state import TensorLike, as_tensor, is_tracked, untraced, wrap
from nbtensor._core.targets import kernels_for
from nbtensor._core.tracing import tracing
from nbtensor._kernels import cpu
from nbtensor._ops.conversion import convert, requires_grad_
from nbtensor._ops.views import broadcast_to
from nbtensor._runtime import buffer_pool

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def wrap_new(data: Array, device: str | None, requires_grad: bool, op: str) -> Tensor:
    """Wrap a new array as a tensor on `device`, uploading it if need be."""
    dtypes.as_dtype(data.dtype, op)
    place = _device(device, op)
    x = wrap(targets.placed(data, place) if data.device == "cpu" else data, place)
    return requires_grad_(x, requires_grad) if requires_grad else x


def as_count(value: Any, what: str, op: str) -> int:
    """Return the argument `what` as an integer that is not negative."""
    if (count := shapes.as_int(value, what, op)) < 0:
        raise ValueError(f"{op}: {what} cannot be negative, got {count}")
    return count


def _device(device: str | None, op: str) -> str:
    return devices.CPU if device is None else devices.as_device(device, op)


def _dtype(dtype: DTypeLike | None, op: str) -> DType | None:
    return None if dtype is None else dtypes.as_dtype(dtype, op)


def _is_host(device: str | None) -> bool:
    """Return whether a tensor for `device` is a plain NumPy array, outside any trace."""
    return (device is None or device is devices.CPU) and current_mode()[TRACE] is None


def _wrap_host(data: Array, requires_grad: bool) -> Tensor:
    return requires_grad_(untraced(data), requires_grad) if requires_grad else untraced(data)


def _always_fits(value: Any) -> bool:
    """Return whether `value` is a number that every dtype can hold, and so needs no range check."""
    return (type(value) is int or type(value) is float) and 0 <= value < 128


def _full(
    shape: Any, value: Any, dtype: DTypeLike | None, device: str | None, requires_grad: bool, op: str
) -> Tensor:
    sizes = shapes.as_shape(shape, op)
    if _is_host(device) and _always_fits(value):
        kind = dtypes.as_dtype(type(value) if dtype is None else dtype, op)
        return _wrap_host(cpu.elementwise.full_of(sizes, value, kind), requires_grad)
    fill = convert(value, dtype, device, None, False, op)
    if fill.ndim or is_tracked(fill) or tracing():
        return convert(broadcast_to(fill, sizes), None, None, True, requires_grad, op)
    return wrap_new(
        kernels_for(fill.device).elementwise.full(sizes, fill._array), fill.device, requires_grad, op
    )


def _full_like(
    x: TensorLike, value: Any, dtype: DTypeLike | None, device: str | None, requires_grad: bool, op: str
) -> Tensor:
    a = (x := as_tensor(x, op))._array
    if dtype is None and _is_host(device or x._device) and _always_fits(value):
        return _wrap_host(cpu.elementwise.full_of(a.shape, value, a.dtype), requires_grad)
    return _full(a.shape, value, a.dtype if dtype is None else dtype, device or x._device, requires_grad, op)


def empty(
    shape: int | Sequence[int],
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of uninitialized memory.

    Examples
    --------
    >>> nbt.empty((2, 3)).shape
    (2, 3)
    """
    sizes, kind = shapes.as_shape(shape, "empty"), _dtype(dtype, "empty") or dtypes.float64
    if _is_host(device):
        return _wrap_host(buffer_pool.empty(sizes, kind), requires_grad)
    return wrap_new(targets.empty(sizes, kind, _device(device, "empty")), device, requires_grad, "empty")


def zeros(
    shape: int | Sequence[int],
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of zeros. On the host, its memory is not touched until it is used.

    Examples
    --------
    >>> nbt.zeros(2, nbt.float32)
    Tensor([0., 0.], dtype=float32)
    """
    is_host = _is_host(device)
    if not is_host and (devices.is_cuda(_device(device, "zeros")) or tracing()):
        return _full(shape, 0.0, dtype, device, requires_grad, "zeros")
    data = buffer_pool.reclaiming(np.zeros, shapes.as_shape(shape, "zeros"), _dtype(dtype, "zeros"))
    return _wrap_host(data, requires_grad) if is_host else wrap_new(data, device, requires_grad, "zeros")


def ones(
    shape: int | Sequence[int],
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of ones.

    Examples
    --------
    >>> nbt.ones(2)
    Tensor([1., 1.])
    """
    return _full(shape, 1.0, dtype, device, requires_grad, "ones")


def full(
    shape: int | Sequence[int],
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor filled with `fill_value`. By default the dtype is that of `fill_value`.

    Examples
    --------
    >>> nbt.full(2, 7)
    Tensor([7, 7])
    """
    return _full(shape, fill_value, dtype, device, requires_grad, "full")


def empty_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return an uninitialized tensor with the shape, dtype and device of `x`.

    Examples
    --------
    >>> nbt.empty_like([1, 2]).shape
    (2,)
    """
    a = (x := as_tensor(x, "empty_like"))._array
    if dtype is None and _is_host(device or x._device):
        return _wrap_host(buffer_pool.empty(a.shape, a.dtype), requires_grad)
    kind = a.dtype if dtype is None else dtype
    return empty(a.shape, kind, device=device or x._device, requires_grad=requires_grad)


def zeros_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return zeros with the shape, dtype and device of `x`.

    Examples
    --------
    >>> nbt.zeros_like([1, 2])
    Tensor([0, 0])
    """
    return _full_like(x, 0, dtype, device, requires_grad, "zeros_like")


def ones_like(
    x: TensorLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return ones with the shape, dtype and device of `x`.

    Examples
    --------
    >>> nbt.ones_like([1, 2])
    Tensor([1, 1])
    """
    return _full_like(x, 1, dtype, device, requires_grad, "ones_like")


def full_like(
    x: TensorLike,
    /,
    fill_value: TensorLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor filled with `fill_value`, with the shape, dtype and device of `x`.

    Examples
    --------
    >>> nbt.full_like([1.0, 2.0], 7)
    Tensor([7., 7.])
    """
    return _full_like(x, fill_value, dtype, device, requires_grad, "full_like")


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return the numbers from `start` up to, but not including, `stop`. A single bound is the stop.

    Examples
    --------
    >>> nbt.arange(3)
    Tensor([0, 1, 2])
    """
    bounds = [
        _number(bound, "arange") for bound in ((0, start, step) if stop is None else (start, stop, step))
    ]
    if not bounds[2]:
        raise ValueError("arange: the step cannot be zero")
    place = _device(device, "arange")
    if (
        devices.is_cuda(place)
        and (dtype is None or _dtype(dtype, "arange") == dtypes.int64)
        and np.array(bounds).dtype.kind == "i"
    ):
        numbers = wrap(targets.arange(len(range(*bounds)), place), place)
        return requires_grad_(
            numbers if bounds[::2] == [0, 1] else numbers * bounds[2] + bounds[0], requires_grad
        )
    return wrap_new(
        buffer_pool.reclaiming(np.arange, *bounds, dtype=_dtype(dtype, "arange")),
        device,
        requires_grad,
        "arange",
    )


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a matrix of zeros with ones on diagonal `k`, counted upward from the main one.

    Examples
    --------
    >>> nbt.eye(2)
    Tensor([[1., 0.],
            [0., 1.]])
    """
    rows, columns = shapes.as_shape((n_rows, n_rows if n_cols is None else n_cols), "eye")
    place = _device(device, "eye")
    if not devices.is_cuda(place):
        return wrap_new(
            buffer_pool.reclaiming(np.eye, rows, columns, k, _dtype(dtype, "eye")),
            device,
            requires_grad,
            "eye",
        )
    k = min(max(shapes.as_int(k, "k", "eye"), -rows), columns)
    ones = arange(k, rows + k, device=place)[:, None] == arange(columns, device=place)
    return convert(ones, dtype or dtypes.float64, None, None, requires_grad, "eye")


def _number(value: Any, op: str) -> Any:
    x = as_tensor(value, op)
    if x.ndim or is_tracked(x):
        raise TypeError(
            f"{op}: start, stop and step must be single numbers that do not require gradients; "
            "scale and shift the result instead"
        )
    return x.item()


old_names.forward(globals(), {"_ops.spacing": ("linspace",)})
