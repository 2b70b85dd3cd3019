"""The mean and the spread about it. Both are accumulated in float64, and the spread takes two passes."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import apply
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._kernels.cpu import small_statistics
from nbtensor._kernels.scalar.fold import summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.masking import as_mask, masked
from nbtensor._ops.reducing import SPREAD, Reduction, aligned, count, delivered, repeated
from nbtensor._ops.reduction import sum, total_type
from nbtensor._ops.selection import where
from nbtensor._ops.trigonometric import hypot

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def traced_mean(trace: Any, x: Tensor, axes: Shape, dtype: dtypes.DType | None = None) -> Tensor:
    wide = dtypes.promoted(x.dtype, float64)
    fold = summing(formula("x", (x.dtype,), wide, wide), "x / y", dtype or dtypes.averaged(x.dtype))
    return trace.fold(fold, [x], axes, count(x.shape, axes))


def _traced_variance(trace: Any, x: Tensor, axes: Shape, correction: float, finish: str = "x / y") -> Tensor:
    squares = formula("(x - y) * (x - y)", (x.dtype, float64), float64, float64)
    operands, freedom = [x, traced_mean(trace, x, axes, float64)], max(count(x.shape, axes) - correction, 0.0)
    return trace.fold(summing(squares, finish, dtypes.averaged(x.dtype)), operands, axes, freedom)


_MEAN = Reduction(
    "mean",
    lambda kernels, x, axes: kernels.statistics.mean(x, axes, dtypes.averaged(x.dtype)),
    lambda g, shapes, axes: apply(SPREAD, g / count(shapes[0], axes), shape=shapes[0], axes=axes),
    lowering=traced_mean,
    small=lambda source, axes, keepdims: small_statistics.mean(
        source, axes, keepdims, dtypes.averaged(source)
    ),
    dtype=dtypes.averaged,
)
_MEAN.primitive.on_arrays = lambda g, _, shapes, axes, **__: (
    [repeated(np.asarray(g / count(shapes[0], axes)), shapes[0], axes)] if g.itemsize > 2 else None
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
    x = for_moment(x, dtype, "mean")
    if where is True:
        return _MEAN(x, axis, keepdims, out)
    result = _masked_mean(x, as_mask(where, x.shape, x.device, "mean"), axis, keepdims, "mean")
    return delivered(result.astype(dtypes.averaged(x.dtype), copy=False), out, "mean")


def _masked_mean(x: Tensor, mask: Tensor, axis: Axes, keepdims: bool, op: str) -> Tensor:
    """In double precision."""
    axes, wide = shapes.as_axes(axis, x.ndim, op), dtypes.promoted(x.dtype, float64)
    return sum(masked(x, mask, 0, op), axes, wide, keepdims=keepdims) / sum(mask, axes, keepdims=keepdims)


def _masked_variance(
    x: Tensor, picked: TensorLike, axis: Axes, keepdims: bool, correction: float, op: str
) -> Tensor:
    mask = as_mask(picked, x.shape, x.device, op)
    deviations = where(mask, x - _masked_mean(x, mask, axis, True, op), 0)
    squares = deviations.real**2 + deviations.imag**2 if x.dtype.kind == "c" else deviations**2
    freedom = (sum(mask, axis, keepdims=keepdims) - correction).clip(0)
    variance = sum(squares, axis, keepdims=keepdims) / freedom
    result = where(variance == 0, 0, sqrt(variance)) if op == "std" else variance
    return result.astype(dtypes.real_of(dtypes.averaged(x.dtype)), copy=False)


def _deviations(x: Tensor, axes: Shape, correction: float) -> Tensor:
    """Half the slope of the variance."""
    return (x - mean(x, axes, keepdims=True)) / max(count(x.shape, axes) - correction, 0)


_VAR = Reduction(
    "var",
    lambda kernels, x, axes, correction: kernels.statistics.variance(x, axes, correction, root=False),
    lambda g, x, axes, correction: chain(2 * aligned(g, x.shape, axes), _deviations(x, axes, correction)),
    lowering=_traced_variance,
    small=functools.partial(small_statistics.variance, root=False),
    dtype=dtypes.averaged,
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
    """Return the variance: the squared deviations, summed and divided by their number less `correction`.

    `ddof` is NumPy's name for `correction`.

    Examples
    --------
    >>> nbt.var([1, 2, 3], correction=1)
    Tensor(1.)
    """
    x, correction = for_moment(x, dtype, "var"), either_correction(correction, ddof, "var")
    if where is True and x.dtype.kind == "c":
        parts = [_VAR(part, axis, keepdims, correction=correction) for part in (x.real, x.imag)]
        return delivered(parts[0] + parts[1], out, "var")
    if where is True:
        return _VAR(x, axis, keepdims, out, correction=correction)
    return delivered(_masked_variance(x, where, axis, keepdims, correction, "var"), out, "var")


_STD = Reduction(
    "std",
    lambda kernels, x, axes, correction: kernels.statistics.variance(x, axes, correction, root=True),
    lambda g, x, out, axes, correction: chain(
        aligned(chain_over(g, where(out == 0, math.inf, out)), x.shape, axes),
        _deviations(x, axes, correction),
    ),
    lowering=functools.partial(_traced_variance, finish="math.sqrt(x / y)"),
    small=functools.partial(small_statistics.variance, root=True),
    dtype=dtypes.averaged,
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
    x, correction = for_moment(x, dtype, "std"), either_correction(correction, ddof, "std")
    if where is True and x.dtype.kind == "c":
        parts = [_STD(part, axis, keepdims, correction=correction) for part in (x.real, x.imag)]
        return delivered(hypot(*parts), out, "std")
    if where is True:
        return _STD(x, axis, keepdims, out, correction=correction)
    return delivered(_masked_variance(x, where, axis, keepdims, correction, "std"), out, "std")


def for_moment(x: TensorLike, dtype: DTypeLike | None, op: str) -> Tensor:
    """`x` as the `dtype` option of a mean or variance."""
    x = as_tensor(x, op)
    if dtype is None:
        return x
    if (wanted := total_type(x, dtype, None, op)) is None or wanted.kind not in "fVc":
        raise TypeError(f"{op}: dtype must be a float or complex type, not {wanted}")
    return x.astype(wanted, copy=False)


def either_correction(correction: float, ddof: float, op: str) -> float:
    if correction and ddof:
        raise ValueError(f"{op}: correction and ddof are the same thing; give only one")
    return float(correction or ddof)
