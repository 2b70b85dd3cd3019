"""Checks and conversions that the functions share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._core.apply import common_device
from nbtensor._core.state import as_tensor, device_of
from nbtensor._tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]
Reduction: TypeAlias = Literal["mean", "sum", "none"]


def floats(op: str, *values: Any, widen: bool = True) -> tuple[list[Any], DType]:
    """The values, which may be None, in the type to compute in, and the float type of the result."""
    tensors, dtype = given_floats(op, *values)
    working = dtypes.computed(dtype) if widen else dtype
    return [None if x is None else narrowed(x, working) for x in tensors], dtype


def given_floats(op: str, *values: Any) -> tuple[list[Any], DType]:
    """`floats`, with each value in the type that it has."""
    device = device_of(values)
    tensors = [None if value is None else as_tensor(value, op, device) for value in values]
    given = [x for x in tensors if x is not None]
    common_device(given, op)
    kinds = {x.dtype for x in given}
    dtype = dtypes.floating(kinds.pop() if len(kinds) == 1 else dtypes.promoted(*kinds))
    dtypes.require_real(dtype, op)
    return tensors, dtype


def narrowed(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def sizes(value: Any, count: int, what: str, op: str, least: int = 1) -> Shape:
    """One integer for each of `count` axes."""
    given = shapes.as_ints(value, what, op)
    if len(given) not in (1, count) or min(given) < least:
        many = "an integer" if count == 1 else f"1 or {count} integers"
        raise ValueError(f"{op}: {what} must be {many} from {least} on, not {value!r}")
    return given * (count // len(given))


def fraction(value: Any, what: str, op: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{op}: {what} must be from 0 to 1, not {value!r}")
    return float(value)


def require_shape(x: Tensor | None, shape: Shape, what: str, op: str) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{op}: {what} must have shape {shape}, not {x.shape}")


def require_images(x: Tensor, axes: int, op: str) -> None:
    if x.ndim not in (axes + 1, axes + 2):
        spatial = "length" if axes == 1 else "height, width"
        raise ValueError(
            f"{op}: the input must be (batch, channels, {spatial}), or one of those, not {x.shape}"
        )


def delivered(result: Tensor, x: Any, inplace: bool) -> Tensor:
    """With `inplace`, `x` with the result stored in it."""
    if not inplace:
        return result
    if not isinstance(x, Tensor):
        raise TypeError(f"inplace=True needs a Tensor, not {type(x).__name__}")
    return x._store(result, "inplace")


def reduced(losses: Tensor, reduction: str, dtype: DType, op: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return narrowed(losses if reduction == "none" else getattr(losses, reduction)(), dtype)
