"""NumPy's options `where` and `initial`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Shape
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.selection import where
from nbtensor._ops.views import broadcast_to

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def as_mask(picked: TensorLike, shape: Shape, device: str, op: str) -> Tensor:
    """Check the option `where`, and broadcast it to `shape`."""
    mask = as_tensor(picked, op, device, dtypes.bool_)
    if mask.dtype.kind != "b":
        raise TypeError(f"{op}: where must be bools, not {mask.dtype}")
    if not shapes.broadcasts_to(mask.shape, shape):
        raise ValueError(f"{op}: cannot broadcast where of shape {mask.shape} to {shape}")
    return mask if mask.shape == shape else broadcast_to(mask, shape)


def masked(x: TensorLike, picked: TensorLike, fill: float, op: str) -> Tensor:
    """Return `x` with `fill` where `picked` is false. An infinite `fill` means that limit of the dtype."""
    if picked is True:
        return as_tensor(x, op)
    x = as_tensor(x, op, device_of([picked]))
    if math.isinf(fill):
        fill = dtypes.limits(x.dtype)[fill > 0]
    return where(as_mask(picked, x.shape, x.device, op), x, as_tensor(fill, op, x.device, x.dtype))


def as_initial(initial: TensorLike, result: Tensor, op: str) -> Tensor:
    """Check the option `initial`, and convert it to the dtype of `result`."""
    start = as_tensor(initial, op, result.device, result.dtype)
    if start.ndim:
        raise ValueError(f"{op}: initial must be one number, not of shape {start.shape}")
    return start.astype(result.dtype, copy=False)
