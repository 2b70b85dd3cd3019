"""NumPy functions that are short formulas over our ops. They serve NumPy's dispatch, and are not public."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, device_of
from nbtensor._ops.arithmetic import sign, subtract
from nbtensor._ops.comparison import isinf
from nbtensor._ops.cumulative import cumulative_sum, diff
from nbtensor._ops.float_parts import conjugated
from nbtensor._ops.join import concat_parts
from nbtensor._ops.reduction import max, min
from nbtensor._ops.rounding import ceil
from nbtensor._ops.selection import where
from nbtensor._ops.solvers import inv, solve
from nbtensor._ops.views import moveaxis, require_ndim

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def ptp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None) -> Tensor:
    return subtract(max(x, axis, keepdims=keepdims), min(x, axis, keepdims=keepdims), out=out)


def ediff1d(x: TensorLike, /, to_end: TensorLike | None = None, to_begin: TensorLike | None = None) -> Tensor:
    x = as_tensor(x, "ediff1d", device_of((to_end, to_begin))).reshape(-1)
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    return concat_parts(as_tensors(parts, "ediff1d"), None, x.dtype, "ediff1d")


def unwrap(
    x: TensorLike, /, discont: float | None = None, axis: int = -1, *, period: float = math.tau
) -> Tensor:
    """Count whole periods, and subtract them only at the end, so that their rounding does not accumulate."""
    x = as_tensor(x, "unwrap", device_of([period]))
    dtype = (x[:0] * period).dtype
    dtypes.require_real(dtype, "unwrap")
    x = x.astype(dtypes.computed(dtypes.averaged(dtype)), copy=False)
    jumps = diff(x.detach(), axis=axis)
    periods = ceil(abs(jumps) / period - 0.5) * sign(jumps)
    if discont is not None:
        periods = where(abs(jumps) < discont, 0, periods)
    periods = where(isinf(jumps), math.nan, periods)
    return (x - cumulative_sum(periods, axis, include_initial=True) * period).astype(dtype, copy=False)


def matvec(x: TensorLike, y: TensorLike, /) -> Tensor:
    x, y = as_tensors((x, y), "matvec")
    return (require_ndim(x, 2, "matvec") @ require_ndim(y, 1, "matvec")[..., None])[..., 0]


def vecmat(x: TensorLike, y: TensorLike, /) -> Tensor:
    x, y = as_tensors((x, y), "vecmat")
    return (conjugated(require_ndim(x, 1, "vecmat"))[..., None, :] @ require_ndim(y, 2, "vecmat"))[..., 0, :]


def tensorinv(x: TensorLike, /, ind: int = 2) -> Tensor:
    x = as_tensor(x, "tensorinv")
    if shapes.as_int(ind, "ind", "tensorinv") < 1:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}")
    return inv(x.reshape(math.prod(x.shape[:ind]), -1)).reshape(x.shape[ind:] + x.shape[:ind])


def tensorsolve(x: TensorLike, y: TensorLike, /, axes: Sequence[int] | None = None) -> Tensor:
    x, y = as_tensors((x, y), "tensorsolve")
    x = x if axes is None else moveaxis(x, axes, range(-len(axes), 0))
    return solve(x.reshape(y.size, -1), y.reshape(-1)).reshape(x.shape[y.ndim :])
