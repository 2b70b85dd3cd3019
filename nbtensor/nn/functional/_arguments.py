"""Checks and conversions that the functions share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import DType, float32, float64, int64, uint64
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import common_device
from nbtensor._core.state import as_tensor, device_of
from nbtensor._core.tracing import tracing
from nbtensor._tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
LossReduction: TypeAlias = Literal["mean", "sum", "none"]


def as_floats(op: str, *values: Any, widen: bool = True) -> tuple[list[Any], DType]:
    """Convert the values to tensors of the compute dtype, and return them with the result's float dtype.

    None stays None. With `widen`, half precision is computed in float32.
    """
    if (dtype := common_float_dtype(values)) is not None:
        return [*values], dtype
    tensors, dtype = as_uncast_floats(op, *values)
    working = dtypes.computed(dtype) if widen else dtype
    return [None if x is None else as_type(x, working) for x in tensors], dtype


def common_float_dtype(values: Sequence[Any]) -> DType | None:
    """Return float32 or float64 if all values but None are tensors of that dtype on one device."""
    if not isinstance(first := values[0], Tensor):
        return None
    dtype, device = first._array.dtype, first._device
    for x in values:
        if x is not None and not (isinstance(x, Tensor) and x._array.dtype is dtype and x._device is device):
            return None
    return dtype if dtype is float32 or dtype is float64 else None


def as_uncast_floats(op: str, *values: Any) -> tuple[list[Any], DType]:
    """Convert the values to tensors without casting them, and return them with the result's float dtype."""
    device = device_of(values)
    tensors = [None if value is None else as_tensor(value, op, device) for value in values]
    given = [x for x in tensors if x is not None]
    common_device(given, op)
    kinds = {x.dtype for x in given}
    dtype = dtypes.floating(kinds.pop() if len(kinds) == 1 else dtypes.promoted(*kinds))
    dtypes.require_real(dtype, op)
    return tensors, dtype


def as_type(x: Tensor, dtype: DType) -> Tensor:
    return x if x._array.dtype == dtype else x.astype(dtype)


def as_sizes(value: Any, count: int, what: str, op: str, minimum: int = 1) -> Shape:
    """Validate an integer or a sequence of them, and return one integer for each of `count` axes."""
    if type(value) is int and value >= minimum:
        return (value,) * count
    given = shapes.as_ints(value, what, op)
    if len(given) not in (1, count) or min(given) < minimum:
        many = "an integer" if count == 1 else f"1 or {count} integers"
        raise ValueError(f"{op}: {what} must be {many} of at least {minimum}, not {value!r}")
    return given * (count // len(given))


def as_fraction(value: Any, what: str, op: str) -> float:
    if not (isinstance(value, (float, numbers.Real)) and 0 <= float(value) <= 1):
        raise ValueError(f"{op}: {what} must be from 0 to 1, not {value!r}")
    return float(value)


def require_shape(x: Tensor | None, shape: Shape, what: str, op: str) -> None:
    if x is not None and x._array.shape != shape:
        raise ValueError(f"{op}: {what} must have shape {shape}, not {x.shape}")


def require_images(x: Tensor, axes: int, op: str) -> None:
    if x._array.ndim not in (axes + 1, axes + 2):
        spatial = "length" if axes == 1 else "height, width"
        raise ValueError(
            f"{op}: the input must have shape (batch, channels, {spatial}), with or without the batch axis, "
            f"not {x.shape}"
        )


def known_in_range(indices: Tensor, count: int) -> bool:
    """Return whether non-empty `indices` are all in ``[0, count)``, as a fast path for int64 on the CPU.

    False means only that the caller must do the general check.
    """
    array = indices._array
    if type(array) is not np.ndarray or array.dtype != int64 or tracing() is not None:
        return False
    return bool(np.maximum.reduce(array.view(uint64), None) < count)  # negatives wrap to the largest values


def maybe_inplace(result: Tensor, x: Any, inplace: bool) -> Tensor:
    """Return `result`, or with `inplace`, store it in `x` and return that."""
    if not inplace:
        return result
    if not isinstance(x, Tensor):
        raise TypeError(f"inplace=True needs a Tensor, not {type(x).__name__}")
    return x._store(result, "inplace")


def reduce_losses(losses: Tensor, reduction: str, dtype: DType, op: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return as_type(losses if reduction == "none" else getattr(losses, reduction)(), dtype)
