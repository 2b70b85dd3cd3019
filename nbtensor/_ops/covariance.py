"""Weighted means, covariances and correlations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import full, zeros
from nbtensor._ops.diagonals import diagonal
from nbtensor._ops.float_parts import conjugated, from_parts
from nbtensor._ops.join import concat
from nbtensor._ops.moments import mean
from nbtensor._ops.reducing import count
from nbtensor._ops.reduction import sum
from nbtensor._ops.rounding import round
from nbtensor._ops.stacking import atleast_2d
from nbtensor._ops.views import broadcast_to, permute_dims

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def average(
    x: TensorLike,
    /,
    axis: Axes = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """Return the mean with `weights`, which have the shape of `x`, or of its axes `axis`.

    With `returned`, the result is a pair of that and the sums of the weights. Weights that sum to zero raise
    ZeroDivisionError.

    Examples
    --------
    >>> nbt.average([1, 2, 5], weights=[3, 0, 1])
    Tensor(2.)
    """
    x = as_tensor(x, "average", device_of([weights]))
    axes = shapes.as_ordered_axes(axis, x.ndim, "average")
    if weights is None:
        result = mean(x, axes, keepdims=keepdims)
        if not returned:
            return result
        return result, full(result.shape, count(x.shape, axes), result.dtype, device=x.device)
    weights = as_tensor(weights, "average", x.device)
    if weights.shape != x.shape:
        if axis is None:
            raise TypeError(
                f"average: the weights have shape {weights.shape}, but x has {x.shape}; give their axis"
            )
        if weights.shape != tuple(x.shape[k] for k in axes):
            raise ValueError(f"average: weights of shape {weights.shape} do not fit axis {axis} of {x.shape}")
        weights = permute_dims(weights, shapes.inverse_order(axes))
        weights = weights.reshape([size if k in axes else 1 for k, size in enumerate(x.shape)])
    dtype = dtypes.promoted(dtypes.averaged(x.dtype), weights.dtype)
    weights = weights.astype(dtypes.computed(dtype), copy=False)
    total = sum(weights, axes, keepdims=keepdims)
    check(total == 0, raiser(ZeroDivisionError, "average: the weights sum to zero"))
    result = (sum(x * weights, axes, keepdims=keepdims) / total).astype(dtype, copy=False)
    return (result, broadcast_to(total, result.shape).astype(dtype)) if returned else result


def cov(
    x: TensorLike,
    /,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return the covariance matrix of the variables in `x` and `y`, by default as float64 or complex128.

    Parameters
    ----------
    rowvar
        Each row is a variable, and each column an observation. If false, it is the other way round.
    bias, ddof
        The divisor is the number of observations minus `ddof`, which by default is 1, or with `bias`, 0.
    fweights, aweights
        For each observation, its frequency and its relative importance.

    Examples
    --------
    >>> nbt.cov([0, 1, 2], [4, 2, 0])
    Tensor([[ 1., -2.],
            [-2.,  4.]])
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be a whole number, not {ddof}")
    rows = _variables(x, y, rowvar, dtype, device_of((x, y, fweights, aweights)), "cov")
    weights, importance = _weights(fweights, rows, "fweights"), _weights(aweights, rows, "aweights")
    if weights is not None:
        check(weights != round(weights), raiser(TypeError, "cov: fweights must be whole numbers"))
    if importance is not None:
        weights = importance if weights is None else weights * importance
    return _covariance(rows, int(not bias) if ddof is None else ddof, weights, importance)


def corrcoef(
    x: TensorLike, /, y: TensorLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tensor:
    """Return the matrix of Pearson's correlations, which are from -1 to 1. The arguments are those of `cov`.

    Examples
    --------
    >>> nbt.corrcoef([0, 1, 2], [4, 2, 0])
    Tensor([[ 1., -1.],
            [-1.,  1.]])
    """
    c = _covariance(_variables(x, y, rowvar, dtype, device_of((x, y)), "corrcoef"), 1)
    if not c.ndim:
        return c / c
    deviations = sqrt(diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return from_parts(_within_one(c.real), _within_one(c.imag)) if c.dtype.kind == "c" else _within_one(c)


def _within_one(x: Tensor) -> Tensor:
    """Clip to [-1, 1] without changing any derivative, since an excess is only rounding error."""
    return x + (x.detach().clip(-1, 1) - x.detach())


def _variables(x: Any, y: Any, rowvar: bool, dtype: DTypeLike | None, device: str, op: str) -> Tensor:
    """Return the variables of `x` and `y` as the rows of one matrix."""
    given = [as_tensor(t, op, device) for t in ((x,) if y is None else (x, y))]
    if any(t.ndim > 2 for t in given):
        raise ValueError(
            f"{op}: needs vectors or matrices, not shape {max((t.shape for t in given), key=len)}"
        )
    wanted = (
        dtypes.promoted(dtypes.float64, *(t.dtype for t in given))
        if dtype is None
        else dtypes.as_dtype(dtype, op)
    )
    if not dtypes.is_inexact(wanted):
        raise TypeError(f"{op}: dtype must be a float or complex type, not {wanted}")
    first, *others = (atleast_2d(convert(t, wanted, None, None, False, op)) for t in given)
    first = first if rowvar or given[0].ndim == 1 else first.T
    if not others or not len(first):
        return first
    second = others[0] if rowvar or len(others[0]) == 1 else others[0].T
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"{op}: x has {first.shape[1]} observations, but y has {second.shape[1]}")
    return concat([first, second])


def _weights(given: TensorLike | None, rows: Tensor, name: str) -> Tensor | None:
    if given is None:
        return None
    weights = convert(as_tensor(given, "cov", rows.device), dtypes.float64, None, None, False, "cov")
    if weights.shape != rows.shape[1:]:
        raise RuntimeError(f"cov: {name} must have shape {rows.shape[1:]}, not {weights.shape}")
    check(weights < 0, raiser(ValueError, f"cov: {name} cannot be negative"))
    return weights


def _covariance(
    rows: Tensor, ddof: int, weights: Tensor | None = None, importance: Tensor | None = None
) -> Tensor:
    if not len(rows):
        return zeros((0, 0), device=rows.device)
    dtype = rows.dtype
    rows = rows.astype(dtypes.computed(dtype), copy=False)
    if weights is None:
        centred = rows - mean(rows, 1, keepdims=True)
        result = centred @ conjugated(centred).T / max(rows.shape[1] - ddof, 0)
    else:
        centred, total = rows - average(rows, 1, weights, keepdims=True), sum(weights)
        lost = ddof if importance is None else ddof * sum(weights * importance) / total
        result = centred @ conjugated(centred * weights).T / (total - lost).clip(0)
        dtype = result.dtype
    return result.astype(dtype, copy=False).squeeze()
