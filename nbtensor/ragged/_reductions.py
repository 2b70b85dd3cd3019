"""Ops over each segment: the first `lengths[0]` rows of `x`, the next `lengths[1]`, and so on."""

from __future__ import annotations

import math
from typing import Any

from nbtensor._base import dtypes
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.exponential import exp, log
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor
from nbtensor.ragged._segments import Segments, peak, spread, total


def segment_sum(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return the sum of the rows of each segment. An empty one gives 0.

    Examples
    --------
    >>> nbt.ragged.segment_sum([1, 2, 3], [2, 0, 1])
    Tensor([3, 0, 3])
    """
    x, segments = _checked(x, lengths, "segment_sum")
    return total(x, segments)


def segment_mean(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return the mean of the rows of each segment. An empty one gives 0, so it pools to nothing.

    Examples
    --------
    >>> nbt.ragged.segment_mean([1, 2, 3], [2, 0, 1])
    Tensor([1.5, 0. , 3. ])
    """
    x, segments = _checked(x, lengths, "segment_mean")
    means = total(x, segments, dtypes.float64) / segments.counts(x.ndim).clip(1)
    return means.astype(dtypes.averaged(x.dtype), copy=False)


def segment_max(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return the greatest in each column of each segment, or NaN. Ties share the gradient evenly.

    An empty segment gives the least value of the type.

    Examples
    --------
    >>> nbt.ragged.segment_max([1.0, 2.0, 3.0], [2, 0, 1])
    Tensor([  2., -inf,   3.])
    """
    x, segments = _checked(x, lengths, "segment_max")
    least = as_tensor(dtypes.limits(x.dtype)[0], "segment_max", x.device, x.dtype)
    return where(segments.counts(x.ndim) > 0, peak(x, segments), least)


def segment_argmax(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return where in its segment each `segment_max` first is. An empty one gives -1.

    Examples
    --------
    >>> nbt.ragged.segment_argmax([1.0, 2.0, 3.0], [2, 0, 1])
    Tensor([ 1, -1,  0])
    """
    x, segments = _checked(x, lengths, "segment_argmax")
    x, positions = x.detach(), segments.positions().reshape(len(x), *[1] * (x.ndim - 1))
    winners = (x == spread(peak(x, segments), segments)) | (x != x)
    return where(segments.counts(x.ndim) > 0, -peak(where(winners, -positions, -len(x)), segments), -1)


def segment_softmax(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return `softmax` over the rows of each segment, column by column, in the shape of `x`.

    Examples
    --------
    >>> nbt.ragged.segment_softmax([1000.0, 1000.0, 3.0], [2, 0, 1])
    Tensor([0.5, 0.5, 1. ])
    """
    x, segments = _checked(x, lengths, "segment_softmax")
    dtype, x = _widened(x)
    powers = exp(x - spread(peak(x.detach(), segments), segments))
    return (powers / spread(total(powers, segments), segments)).astype(dtype, copy=False)


def segment_logsumexp(x: TensorLike, lengths: TensorLike) -> Tensor:
    """Return `logsumexp` over the rows of each segment. An empty one gives minus infinity.

    Examples
    --------
    >>> nbt.ragged.segment_logsumexp([1000.0, 1000.0, 3.0], [2, 0, 1])
    Tensor([1000.69314718,          -inf,    3.        ])
    """
    x, segments = _checked(x, lengths, "segment_logsumexp")
    dtype, x = _widened(x)
    peaks = where(segments.counts(x.ndim) > 0, peak(x.detach(), segments), -math.inf)
    shifts = where(isfinite(peaks), peaks, 0)
    return (log(total(exp(x - spread(shifts, segments)), segments)) + shifts).astype(dtype, copy=False)


def _checked(x: Any, lengths: Any, op: str) -> tuple[Tensor, Segments]:
    rows = as_tensor(x, op, device_of([lengths]))
    dtypes.require_real(rows.dtype, op)
    return rows, Segments(lengths, rows, op)


def _widened(x: Tensor) -> tuple[dtypes.DType, Tensor]:
    """The type of the result, and `x` in that of the arithmetic."""
    dtype = dtypes.floating(x.dtype)
    return dtype, x.astype(dtypes.computed(dtype), copy=False)
