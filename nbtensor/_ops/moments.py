"""The mean, the variance and the standard deviation. All are accumulated in float64."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels.cpu import small_statistics
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.definition import Definition, Expr, mapped, sum_of
from nbtensor._ops.masking import as_mask, masked
from nbtensor._ops.reducing import (
    BROADCAST_ALONG,
    Reduction,
    broadcast_along,
    broadcastable,
    count,
    store_if_out,
)
from nbtensor._ops.reduction import sum, total_dtype
from nbtensor._ops.selection import where
from nbtensor._ops.trigonometric import hypot

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _mean_of(x: Expr, dtype: dtypes.DType) -> Expr:
    return sum_of(x, "x / y", dtype, parameter=lambda count: count)


def _wide_masked_mean(x: Tensor, mask: Tensor, axis: Axes, keepdims: bool, op: str) -> Tensor:
    """Return the mean of the elements that `mask` picks, in double precision."""
    axes, wide = shapes.as_axes(axis, x.ndim, op), dtypes.promoted(x.dtype, float64)
    return sum(masked(x, mask, 0, op), axes, wide, keepdims=keepdims) / sum(mask, axes, keepdims=keepdims)


def _masked_mean(x: Tensor, picked: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    result = _wide_masked_mean(x, as_mask(picked, x.shape, x.device, "mean"), axis, keepdims, "mean")
    return result.astype(dtypes.averaged(x.dtype), copy=False)


_MEAN = Reduction(
    "mean",
    Definition(lambda x: _mean_of(x, dtypes.averaged(x.dtype))),
    lambda g, shapes, axes: apply(BROADCAST_ALONG, g / count(shapes[0], axes), shape=shapes[0], axes=axes),
    masked=_masked_mean,
    linear=True,
    small=small_statistics.mean,
)
_MEAN.primitive.on_arrays = lambda g, _, shapes, axes, **__: (
    [broadcast_along(np.asarray(g / count(shapes[0], axes)), shapes[0], axes)] if g.itemsize > 2 else None
)


def mean(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
) -> Tensor:
    """Return the mean, which is NaN for no elements. Integers give float64, unless `dtype` says otherwise.

    Examples
    --------
    >>> nbt.mean([[1, 2], [3, 4]], axis=1)
    Tensor([1.5, 3.5])
    """
    x = moment_operand(x, dtype, "mean")
    return _MEAN(x, axis, keepdims, out) if where is True else _MEAN.over_mask(x, where, axis, keepdims, out)


def _masked_variance(
    x: Tensor, picked: TensorLike, axis: Axes, keepdims: bool, correction: float, root: bool
) -> Tensor:
    op = "std" if root else "var"
    mask = as_mask(picked, x.shape, x.device, op)
    deviations = where(mask, x - _wide_masked_mean(x, mask, axis, True, op), 0)
    squares = deviations.real**2 + deviations.imag**2 if x.dtype.kind == "c" else deviations**2
    degrees_of_freedom = (sum(mask, axis, keepdims=keepdims) - correction).clip(0)
    variance = sum(squares, axis, keepdims=keepdims) / degrees_of_freedom
    result = where(variance == 0, 0, sqrt(variance)) if root else variance
    return result.astype(dtypes.real_of(dtypes.averaged(x.dtype)), copy=False)


def _variance(x: Expr, correction: float, root: bool) -> Expr:
    """Use two passes, so that a large mean costs no digits. `root` gives the standard deviation."""
    squares = mapped("(x - y) * (x - y)", x, _mean_of(x, float64), working=float64)
    finish = "math.sqrt(x / y)" if root else "x / y"
    return sum_of(squares, finish, dtypes.averaged(x.dtype), lambda count: max(count - correction, 0.0))


def variance_of_empty(correction: float) -> float:
    """Return 0 over the degrees of freedom, of which there are none unless the correction is negative."""
    return 0.0 if correction < 0 else math.nan


def _deviations(x: Tensor, axes: Shape, correction: float) -> Tensor:
    """Return half the derivative of the variance with respect to `x`."""
    return (x - mean(x, axes, keepdims=True)) / max(count(x.shape, axes) - correction, 0)


_VAR = Reduction(
    "var",
    Definition(functools.partial(_variance, root=False)),
    lambda g, x, axes, correction: chain(
        2 * broadcastable(g, x.shape, axes), _deviations(x, axes, correction)
    ),
    empty=variance_of_empty,
    masked=functools.partial(_masked_variance, root=False),
    small=functools.partial(small_statistics.variance, root=False),
)


def var(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
    where: TensorLike = True,
) -> Tensor:
    """Return the variance: the sum of the squared deviations from the mean, over ``N - correction``.

    ``N`` is the number of elements. `ddof` is NumPy's name for `correction`.

    Examples
    --------
    >>> nbt.var([1, 2, 3], correction=1)
    Tensor(1.)
    """
    x, correction = moment_operand(x, dtype, "var"), either_correction(correction, ddof, "var")
    if where is True and x.dtype.kind == "c":
        parts = [_VAR(part, axis, keepdims, correction=correction) for part in (x.real, x.imag)]
        return store_if_out(parts[0] + parts[1], out, "var")
    if where is True:
        return _VAR(x, axis, keepdims, out, correction=correction)
    return _VAR.over_mask(x, where, axis, keepdims, out, correction=correction)


_STD = Reduction(
    "std",
    Definition(functools.partial(_variance, root=True)),
    lambda g, x, out, axes, correction: chain(
        broadcastable(chain_over(g, where(out == 0, math.inf, out)), x.shape, axes),
        _deviations(x, axes, correction),
    ),
    empty=variance_of_empty,
    masked=functools.partial(_masked_variance, root=True),
    small=functools.partial(small_statistics.variance, root=True),
)


def std(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
    where: TensorLike = True,
) -> Tensor:
    """Return the square root of `var`. Where it is 0, so is the gradient.

    Examples
    --------
    >>> nbt.std([1, 3])
    Tensor(1.)
    """
    x, correction = moment_operand(x, dtype, "std"), either_correction(correction, ddof, "std")
    if where is True and x.dtype.kind == "c":
        parts = [_STD(part, axis, keepdims, correction=correction) for part in (x.real, x.imag)]
        return store_if_out(hypot(*parts), out, "std")
    if where is True:
        return _STD(x, axis, keepdims, out, correction=correction)
    return _STD.over_mask(x, where, axis, keepdims, out, correction=correction)


def moment_operand(x: TensorLike, dtype: DTypeLike | None, op: str) -> Tensor:
    """Return `x` as a tensor, cast to the `dtype` option of a mean or variance if that is given."""
    x = as_tensor(x, op)
    if dtype is None:
        return x
    if (wanted := total_dtype(x, dtype, None, op)) is None or wanted.kind not in "fVc":
        raise TypeError(f"{op}: dtype must be a float or complex type, not {wanted}")
    return x.astype(wanted, copy=False)


def either_correction(correction: float, ddof: float, op: str) -> float:
    """Return whichever is given of `correction` and `ddof`, which is NumPy's name for it."""
    if correction and ddof:
        raise ValueError(f"{op}: correction and ddof are the same thing; give only one")
    return float(correction or ddof)
