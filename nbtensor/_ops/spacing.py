"""Evenly spaced numbers, on a line or on a logarithmic scale. Gradients flow to the ends."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, as_tensors, device_of
from nbtensor._ops.arithmetic import pow, sign
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange, as_count, full, wrap_new
from nbtensor._ops.exponential import log10
from nbtensor._ops.rounding import floor
from nbtensor._ops.selection import where
from nbtensor._ops.views import broadcast_arrays, moveaxis
from nbtensor._runtime import buffer_pool

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


@overload
def linspace(
    start: TensorLike, stop: TensorLike, /, num: int = ..., endpoint: bool = ...,
    retstep: Literal[False] = ..., dtype: DTypeLike | None = ..., axis: int = ..., **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def linspace(
    start: TensorLike, stop: TensorLike, /, num: int = ..., endpoint: bool = ...,
    *, retstep: Literal[True], **options: Any,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def linspace(  # type: ignore[misc]
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `num` evenly spaced numbers from `start` to `stop`, and with `retstep`, their step too.

    The ends broadcast, and the numbers run along a new `axis`. Without `endpoint`, they stop one step short.
    Between two single numbers they are float64 by default.

    Examples
    --------
    >>> nbt.linspace(0, 1, 3)
    Tensor([0. , 0.5, 1. ])
    """
    num = as_count(num, "num", "linspace")
    dtype = None if dtype is None else dtypes.as_dtype(dtype, "linspace")
    if not retstep and axis == 0 and all(isinstance(end, (*dtypes.WEAK, np.number)) for end in (start, stop)):
        numbers: Any = [np.asarray(end).item() for end in (start, stop)]
        data = buffer_pool.reclaiming(np.linspace, *numbers, num, endpoint, dtype=dtype)
        return wrap_new(data, device, requires_grad, "linspace")
    are_numbers = not any(end.ndim for end in as_tensors((start, stop), "linspace"))
    start, stop = _ends(start, stop, dtypes.float64 if are_numbers else float, device, "linspace")
    line, step = _line(start, stop, num, endpoint)
    line = floor(line) if dtype is not None and dtype.kind in "iu" else line
    line = convert(
        _with_axis_and_dtype(line, dtype, axis, "linspace"), None, None, None, requires_grad, "linspace"
    )
    return (line, step) if retstep else line


def logspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    base: TensorLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Tensor:
    """Return `base` raised to the powers that `linspace` gives for the other arguments.

    Examples
    --------
    >>> nbt.logspace(0, 2, 3)
    Tensor([  1.,  10., 100.])
    """
    if type(base) not in dtypes.WEAK:
        device = device or device_of((start, stop, base))
        base = convert(base, None, device, None, False, "logspace")
        if base.ndim:
            start, stop, base = broadcast_arrays(start, stop, base)
    start, stop = _ends(start, stop, float, device, "logspace")
    exponents, _ = _line(start, stop, as_count(num, "num", "logspace"), endpoint)
    return _with_axis_and_dtype(pow(base, exponents), dtype, axis, "logspace")


def geomspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: str | None = None,
) -> Tensor:
    """Return `num` numbers from `start` to `stop`, each the same multiple of the one before.

    Neither end may be zero. The result is float64 or complex128 by default. The options are `linspace`'s.

    Examples
    --------
    >>> nbt.geomspace(1, 8, 4)
    Tensor([1., 2., 4., 8.])
    """
    num = as_count(num, "num", "geomspace")
    least = dtypes.as_dtype(float if dtype is None else dtype, "geomspace")
    start, stop = _ends(start, stop, least, device, "geomspace")
    check((start == 0) | (stop == 0), raiser(ValueError, "geomspace: start and stop cannot be zero"))
    direction = sign(start.detach())  # any constant would do, and this keeps the logarithms real
    exponents, _ = _line(log10(start / direction), log10(stop / direction), num, endpoint)
    index = _index(num, start)
    line = where(index == 0, start, pow(10.0, exponents) * direction)
    line = where(index == num - 1, stop, line) if endpoint and num > 1 else line
    return _with_axis_and_dtype(line, dtype, axis, "geomspace")


def _ends(start: Any, stop: Any, least: dtypes.OperandType, device: str | None, op: str) -> list[Tensor]:
    """Broadcast the two ends, and cast them to one inexact dtype that also holds `least`."""
    ends = as_tensors((start, stop), op)
    kinds = [type(v) if type(v) in dtypes.WEAK else x.dtype for v, x in zip((start, stop), ends, strict=True)]
    dtype = dtypes.promoted(*kinds, least, float)
    shapes.broadcast(op, *(x.shape for x in ends))
    return [*broadcast_arrays(*(convert(x, dtype, device, None, False, op) for x in ends))]


def _index(num: int, end: Tensor) -> Tensor:
    return arange(num, device=end.device).reshape(num, *[1] * end.ndim)


def _line(start: Tensor, stop: Tensor, num: int, endpoint: bool) -> tuple[Tensor, Tensor]:
    """Return evenly spaced numbers along a new first axis, and their step."""
    dtype, index = start.dtype, _index(num, start)
    steps = num - 1 if endpoint else num
    start, stop = (x.astype(dtypes.computed(dtype), copy=False) for x in (start, stop))
    step = (stop - start) / max(steps, 1)
    line = index.astype(dtypes.real_of(start.dtype)) * step + start
    if steps < 1:
        return line.astype(dtype, copy=False), full((), math.nan, device=start.device)
    line = where(index == steps, stop, line) if endpoint else line
    return line.astype(dtype, copy=False), step.astype(dtype, copy=False)


def _with_axis_and_dtype(line: Tensor, dtype: DTypeLike | None, axis: int, op: str) -> Tensor:
    axis = shapes.as_axis(axis, line.ndim, op)
    return convert(moveaxis(line, 0, axis) if axis else line, dtype, None, None, False, op)
