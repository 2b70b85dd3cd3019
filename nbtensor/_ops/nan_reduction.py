"""Reductions that skip NaN. A slice that is all NaN has a sum of 0, and a mean, maximum or minimum of NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import float64
from nbtensor._base.shapes import Axes, Shape
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._core.tracing import tracing
from nbtensor._kernels.cpu import small_statistics
from nbtensor._kernels.scalar.fold import extreme_number, position_of_number, summing
from nbtensor._kernels.scalar.program import formula
from nbtensor._ops.chain import chain, chain_over
from nbtensor._ops.comparison import isnan
from nbtensor._ops.cumulative import cumprod, cumsum
from nbtensor._ops.definition import Definition, Expr, constant, folded, mapped, sum_of
from nbtensor._ops.masking import masked
from nbtensor._ops.moments import either_correction, mean, moment_operand, std, var, variance_of_empty
from nbtensor._ops.reducing import Reduction, store_if_out, with_kept_axes
from nbtensor._ops.reduction import argmax, argmin, max, min, prod, split_among_ties, sum
from nbtensor._ops.selection import maximum, minimum, where

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _cannot_hold_nan(x: TensorLike, op: str) -> bool:
    """Return whether `x` has integers or bools. Complex numbers raise TypeError."""
    dtype = as_tensor(x, op).dtype
    dtypes.require_real(dtype, op)
    return not dtypes.is_float(dtype)


def _counts(x: Tensor, axes: Shape, correction: float = 0) -> Tensor:
    """Return how many elements of each slice are not NaN, less `correction`, but at least 0."""
    return (sum(~isnan(x), axes, dtype=dtypes.computed(x.dtype), keepdims=True) - correction).clip(0)


def _nansum_of(x: Expr, dtype: dtypes.DType = float64) -> Expr:
    return sum_of(mapped("select(x == x, x, like(x, 0))", x), dtype=dtype)


def _count_of(x: Expr) -> Expr:
    """Count the elements that are not NaN, within a definition."""
    return folded(summing(formula("x == x", (x.dtype,), dtypes.int64), "x", float64), x)


_NANSUM = Reduction(
    "nansum",
    Definition(lambda x: _nansum_of(x, x.dtype)),
    lambda g, x, axes: where(isnan(x), 0, with_kept_axes(g, x.shape, axes)),
    empty=0,
    small=small_statistics.nansum,
)


def nansum(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the `sum` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nansum([1.0, nbt.nan, 2.0])
    Tensor(3.)
    """
    x = masked(x, where, 0, "nansum")
    if _cannot_hold_nan(x, "nansum") or dtype is not None or out is not None or initial is not None:
        return sum(_nan_replaced(x, 0), axis, dtype, out, keepdims, initial)
    return _NANSUM(x, axis, keepdims, out)


def nanprod(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the `prod` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanprod([3.0, nbt.nan, 2.0])
    Tensor(6.)
    """
    return prod(_nan_replaced(masked(x, where, 1, "nanprod"), 1), axis, dtype, out, keepdims, initial)


def nancumsum(
    x: TensorLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `cumsum`, with NaN taken as 0.

    Examples
    --------
    >>> nbt.nancumsum([2.0, nbt.nan, 3.0])
    Tensor([2., 2., 5.])
    """
    return cumsum(_nan_replaced(as_tensor(x, "nancumsum"), 0), axis, dtype=dtype, out=out)


def nancumprod(
    x: TensorLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `cumprod`, with NaN taken as 1.

    Examples
    --------
    >>> nbt.nancumprod([2.0, nbt.nan, 3.0])
    Tensor([2., 2., 6.])
    """
    return cumprod(_nan_replaced(as_tensor(x, "nancumprod"), 1), axis, dtype=dtype, out=out)


def _nan_replaced(x: Tensor, value: int) -> Tensor:
    return where(isnan(x), value, x) if x.dtype.kind in "fVc" else x


_NANMEAN = Reduction(
    "nanmean",
    Definition(lambda x: mapped("x / y", _nansum_of(x), _count_of(x), dtype=x.dtype)),
    lambda g, x, axes: where(isnan(x), 0, chain_over(with_kept_axes(g, x.shape, axes), _counts(x, axes))),
    identity=math.nan,
    small=small_statistics.nanmean,
)


def nanmean(
    x: TensorLike,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    *,
    where: TensorLike = True,
) -> Tensor:
    """Return the `mean` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanmean([1.0, nbt.nan, 2.0])
    Tensor(1.5)
    """
    x = moment_operand(x, dtype, "nanmean")
    if _cannot_hold_nan(x, "nanmean"):
        return mean(x, axis, keepdims=keepdims, out=out, where=where)
    return _NANMEAN.over_mask(x, where, axis, keepdims, out)


def _nanvar(x: Expr, correction: float, root: bool) -> Expr:
    """Define the variance by the two-pass algorithm, or with `root`, the standard deviation."""
    count = _count_of(x)
    centre = mapped("x / y", _nansum_of(x), count)
    squares = mapped("select(x == x, (x - y) * (x - y), 0)", x, centre, working=float64)
    variance = "x / select(y > z, y - z, math.nan)"
    result = f"math.sqrt({variance})" if root else variance
    return mapped(result, sum_of(squares), count, constant(correction), dtype=x.dtype)


def _half_variance_gradient(g: Tensor, x: Tensor, axes: Shape, correction: float) -> Tensor:
    deviations = where(isnan(x), 0, x - nanmean(x, axes, keepdims=True))
    scale = chain_over(with_kept_axes(g, x.shape, axes), _counts(x, axes, correction))
    return where(isnan(x), 0, chain(scale, deviations))


_NANVAR = Reduction(
    "nanvar",
    Definition(functools.partial(_nanvar, root=False)),
    lambda g, x, axes, correction: _half_variance_gradient(2 * g, x, axes, correction),
    empty=variance_of_empty,
    identity=math.nan,
    small=functools.partial(small_statistics.nanvar, root=False),
)
_NANSTD = Reduction(
    "nanstd",
    Definition(functools.partial(_nanvar, root=True)),
    lambda g, x, out, axes, correction: _half_variance_gradient(
        chain_over(g, where(out == 0, math.inf, out)), x, axes, correction
    ),
    empty=variance_of_empty,
    identity=math.nan,
    small=functools.partial(small_statistics.nanvar, root=True),
)


def nanvar(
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
    """Return the `var` of the elements that are not NaN.

    The result is NaN where their number is at most `correction`.

    Examples
    --------
    >>> nbt.nanvar([1.0, nbt.nan, 5.0])
    Tensor(4.)
    """
    x, correction = moment_operand(x, dtype, "nanvar"), either_correction(correction, ddof, "nanvar")
    if _cannot_hold_nan(x, "nanvar"):
        return var(x, axis, correction=correction, keepdims=keepdims, out=out, where=where)
    return _NANVAR.over_mask(x, where, axis, keepdims, out, correction=correction)


def nanstd(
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
    """Return the `std` of the elements that are not NaN.

    The result is NaN where their number is at most `correction`.

    Examples
    --------
    >>> nbt.nanstd([1.0, nbt.nan, 5.0])
    Tensor(2.)
    """
    x, correction = moment_operand(x, dtype, "nanstd"), either_correction(correction, ddof, "nanstd")
    if _cannot_hold_nan(x, "nanstd"):
        return std(x, axis, correction=correction, keepdims=keepdims, out=out, where=where)
    return _NANSTD.over_mask(x, where, axis, keepdims, out, correction=correction)


def _extreme_rule(g: Tensor, x: Tensor, out: Tensor, axes: Shape) -> Tensor:
    return split_among_ties(x == with_kept_axes(out, x.shape, axes), g, axes)


def _skipping_nan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return where(isnan(x), y, where(isnan(y), x, combine(x, y)))


def _extremum(name: str, largest: bool) -> Reduction:
    return Reduction(
        name,
        Definition(lambda x: folded(extreme_number(x.dtype, largest), x)),
        _extreme_rule,
        compares=True,
        identity=math.nan,
        combine=functools.partial(_skipping_nan, maximum if largest else minimum),
        small=functools.partial(small_statistics.nanmax, largest=largest),
    )


def _position(name: str, largest: bool) -> Reduction:
    definition = Definition(lambda x: folded(position_of_number(x.dtype, largest), x))

    def lowering(trace: Any, x: Tensor, axes: Shape) -> Tensor | None:
        """Leave a large tensor to the eager kernel, which takes one pass where the graph may take two."""
        return None if trace.is_large(x) else definition.lower(trace, [x], axes)

    return Reduction(name, definition, compares=True, lowering=lowering)


def _checked_position(
    op: Reduction, x: TensorLike, axis: int | None, keepdims: bool, out: Tensor | None
) -> Tensor:
    """Apply nanargmax or nanargmin, and raise if a slice is all NaN.

    A NaN loses to every number, and the first of a tie wins. So such a slice is one whose first element is
    NaN and still wins, which takes no second pass to see.
    """
    x, axis = as_tensor(x, op.name), None if axis is None else shapes.as_int(axis, "axis", op.name)
    index, first = op(x, axis, keepdims), slice(1) if keepdims else 0
    key = (first,) * x.ndim if axis is None else (*[slice(None)] * (axis % x.ndim), first)
    report = raiser(ValueError, f"{op.name}: a slice holds nothing but NaN")
    if tracing() is not None or x._device is not CPU:
        check(isnan(x[key]) & (index == 0), report)
    elif np.count_nonzero(np.isnan(x._array[key]) & (index._array == 0)):  # bare arrays are quicker
        report()
    return store_if_out(index, out, op.name)


_NANMAX = _extremum("nanmax", largest=True)


def nanmax(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the `max` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanmax([1.0, nbt.nan, 2.0])
    Tensor(2.)
    """
    if _cannot_hold_nan(x, "nanmax"):
        return max(x, axis, out, keepdims, initial, where)
    if where is True and initial is None:
        return _NANMAX(x, axis, keepdims, out)
    return _NANMAX.starting_from(initial, x, where, axis, keepdims, out)


_NANARGMAX = _position("nanargmax", largest=True)


def nanargmax(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the `argmax` of the elements that are not NaN. An all-NaN slice raises ValueError.

    Examples
    --------
    >>> nbt.nanargmax([nbt.nan, 1.0, 2.0])
    Tensor(2)
    """
    if _cannot_hold_nan(x, "nanargmax"):
        return argmax(x, axis, keepdims=keepdims, out=out)
    return _checked_position(_NANARGMAX, x, axis, keepdims, out)


_NANMIN = _extremum("nanmin", largest=False)


def nanmin(
    x: TensorLike,
    /,
    axis: Axes = None,
    out: Tensor | None = None,
    keepdims: bool = False,
    initial: TensorLike | None = None,
    where: TensorLike = True,
) -> Tensor:
    """Return the `min` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanmin([1.0, nbt.nan, 2.0])
    Tensor(1.)
    """
    if _cannot_hold_nan(x, "nanmin"):
        return min(x, axis, out, keepdims, initial, where)
    if where is True and initial is None:
        return _NANMIN(x, axis, keepdims, out)
    return _NANMIN.starting_from(initial, x, where, axis, keepdims, out)


_NANARGMIN = _position("nanargmin", largest=False)


def nanargmin(
    x: TensorLike, /, axis: int | None = None, out: Tensor | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the `argmin` of the elements that are not NaN. An all-NaN slice raises ValueError.

    Examples
    --------
    >>> nbt.nanargmin([nbt.nan, 1.0, 2.0])
    Tensor(1)
    """
    if _cannot_hold_nan(x, "nanargmin"):
        return argmin(x, axis, keepdims=keepdims, out=out)
    return _checked_position(_NANARGMIN, x, axis, keepdims, out)
