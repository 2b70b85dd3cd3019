"""Choosing between values, element by element."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, OperandType
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.signatures import common, floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _where_signature(condition: OperandType, *kinds: OperandType) -> list[DType]:
    return [dtypes.bool_, *common(*kinds)]


_WHERE = Elementwise(
    "where",
    "select(x, y, z)",
    np.where,
    None,
    lambda g, x: where(x, g, 0),
    lambda g, x: where(x, 0, g),
    signature=_where_signature,
    takes_complex=True,
    cheap=True,
)


def where(condition: TensorLike, x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return `x` where `condition` is true, and `y` elsewhere.

    A NaN or infinity in the branch that is not taken does not reach the gradient.

    Examples
    --------
    >>> nbt.where([True, False], [1, 2], 0)
    Tensor([1, 0])
    """
    return _WHERE(condition, x, y, out=out)


def _step(name: str, tie: float) -> Elementwise:
    """Return the op for d maximum(x, y) / dx: 1 above y, `tie` at it, 0 below it, and NaN for a NaN."""

    def step(x: Array, y: Array) -> Array:
        return np.where(x > y, 1, np.where(x == y, tie, np.where(x < y, 0, np.nan))).astype(x.dtype)

    code = f"select(x > y, like(x, 1), select(x == y, like(x, {tie}), select(x < y, like(x, 0), math.nan)))"
    return Elementwise(name, code, step, signature=floating, cheap=True)


_step_half_at_tie = _step("share", 0.5)
_step_zero_at_tie = _step("above", 0)


_MAXIMUM = Elementwise(
    "maximum",
    "maximum(x, y)",
    np.maximum,
    lambda g, x, y: chain(g, _step_half_at_tie(x, y)),
    lambda g, x, y: chain(g, _step_half_at_tie(y, x)),
    cheap=True,
    on_numbers="any",
)


def maximum(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the greater of each pair, or NaN if either is. Ties share the gradient evenly.

    Examples
    --------
    >>> nbt.maximum([1, 5], 3)
    Tensor([3, 5])
    """
    return _MAXIMUM.binary(x, y, out)


_MINIMUM = Elementwise(
    "minimum",
    "minimum(x, y)",
    np.minimum,
    lambda g, x, y: chain(g, _step_half_at_tie(y, x)),
    lambda g, x, y: chain(g, _step_half_at_tie(x, y)),
    cheap=True,
    on_numbers="any",
)


def minimum(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the lesser of each pair, or NaN if either is. Ties share the gradient evenly.

    Examples
    --------
    >>> nbt.minimum([1, 5], 3)
    Tensor([1, 3])
    """
    return _MINIMUM.binary(x, y, out)


_RELU = Elementwise(
    "relu",
    "maximum(x, like(x, 0))",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda g, out: chain(g, _step_zero_at_tie(out, 0)),
    signature=common,
    on_numbers="any",
)


def relu(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``maximum(x, 0)``. The gradient is 0 at 0, and NaN at NaN.

    Examples
    --------
    >>> nbt.relu([-1.0, 2.0])
    Tensor([0., 2.])
    """
    return _RELU.unary(x, out)


_CLIP = Elementwise(
    "clip",
    "minimum(maximum(x, y), z)",
    lambda x, y, z: np.minimum(np.maximum(x, y), z),
    lambda g, x, y, z: where((x < y) | (x > z), 0, g),
    lambda g, x, y, z: where((x < y) & (y <= z), g, 0),
    lambda g, x, y, z: where((x > z) | (y > z), g, 0),
    signature=common,
    cheap=True,
    on_numbers="any",
)


def clip(
    x: TensorLike,
    /,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Limit `x` to the range from `min` to `max`, either of which may be left out.

    An element that lies exactly on a bound keeps its gradient.

    Examples
    --------
    >>> nbt.clip([-5, 3, 9], 0, 4)
    Tensor([0, 3, 4])
    """
    x = as_tensor(x, "clip", device_of((min, max, out)))
    dtype = dtypes.promoted(x.dtype, *(_kind(bound) for bound in (min, max) if bound is not None))
    dtypes.require_real(dtype, "clip")
    lowest, highest = dtypes.limits(dtype)
    if min is None or (type(min) is int and min < lowest):
        min = lowest
    if max is None or (type(max) is int and max > highest):
        max = highest
    return _CLIP(x, min, max, out=out)


def _kind(value: TensorLike) -> OperandType:
    return type(value) if type(value) in dtypes.WEAK else as_tensor(value, "clip").dtype
