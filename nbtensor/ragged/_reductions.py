"""Sums over each segment, and the reductions that are built on them."""

from __future__ import annotations

from nbtensor._base import dtypes, old_names
from nbtensor._core.state import TensorLike
from nbtensor._ops.arithmetic import sqrt
from nbtensor._ops.comparison import isfinite
from nbtensor._ops.exponential import exp, log
from nbtensor._ops.groups import Grouping, means
from nbtensor._ops.moments import either_correction
from nbtensor._ops.selection import where
from nbtensor._tensor import Tensor
from nbtensor.ragged._arguments import rows_and_segments


def segment_sum(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the sum of the rows of each segment. An empty one gives 0.

    The segments are the first `lengths[0]` rows, the next `lengths[1]`, and so on. Or else `ids` has the
    segment of each row, in any order, from 0 to ``num_segments - 1``. By default the last segment is that of
    the greatest id.

    Examples
    --------
    >>> nbt.ragged.segment_sum([1, 2, 3], [2, 0, 1])
    Tensor([3, 0, 3])
    >>> nbt.ragged.segment_sum([1, 2, 3], ids=[2, 0, 2], num_segments=4)
    Tensor([2, 0, 4, 0])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_sum")
    return segments.total(x)


def segment_mean(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the mean of the rows of each segment. An empty one gives 0, rather than NaN.

    Examples
    --------
    >>> nbt.ragged.segment_mean([1, 2, 3], [2, 0, 1])
    Tensor([1.5, 0. , 3. ])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_mean")
    return means(x, segments).astype(dtypes.averaged(x.dtype), copy=False)


def segment_var(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
    correction: float = 0,
    ddof: float = 0,
) -> Tensor:
    """Return `var` over the rows of each segment, in two passes. An empty one gives 0.

    Examples
    --------
    >>> nbt.ragged.segment_var([1, 5, 3], ids=[0, 1, 0], correction=1)
    Tensor([ 2., nan])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_var")
    variances = _variances(x, segments, either_correction(correction, ddof, "segment_var"))
    return variances.astype(dtypes.averaged(x.dtype), copy=False)


def segment_std(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
    correction: float = 0,
    ddof: float = 0,
) -> Tensor:
    """Return the square root of `segment_var`. Where it is 0, so is the gradient.

    Examples
    --------
    >>> nbt.ragged.segment_std([1, 5, 3], ids=[0, 1, 0])
    Tensor([1., 0.])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_std")
    variances = _variances(x, segments, either_correction(correction, ddof, "segment_std"))
    roots = where(variances == 0, 0, sqrt(where(variances == 0, 1, variances)))
    return roots.astype(dtypes.averaged(x.dtype), copy=False)


def segment_softmax(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return `softmax` over the rows of each segment, column by column, in the shape of `x`.

    Examples
    --------
    >>> nbt.ragged.segment_softmax([1000.0, 1000.0, 3.0], [2, 0, 1])
    Tensor([0.5, 0.5, 1. ])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_softmax")
    dtype, x = _widened(x)
    exponentials = exp(x - segments.spread(segments.extreme(x.detach(), True)))
    return (exponentials / segments.spread(segments.total(exponentials))).astype(dtype, copy=False)


def segment_logsumexp(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return `logsumexp` over the rows of each segment. An empty one gives minus infinity.

    Examples
    --------
    >>> nbt.ragged.segment_logsumexp([1000.0, 1000.0, 3.0], [2, 0, 1])
    Tensor([1000.69314718,          -inf,    3.        ])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_logsumexp")
    dtype, x = _widened(x)
    maxima = segments.extreme(x.detach(), True)
    shifts = where(isfinite(maxima), maxima, 0)
    return (log(segments.total(exp(x - segments.spread(shifts)))) + shifts).astype(dtype, copy=False)


def _variances(x: Tensor, segments: Grouping, correction: float) -> Tensor:
    """Return the variance of each segment, in float64."""
    groups = segments.by_ids()
    counts = groups.counts(x.ndim)
    return groups.squares(x) / where(counts > 0, (counts - correction).clip(0), 1)


def _widened(x: Tensor) -> tuple[dtypes.DType, Tensor]:
    """Return the dtype of the result, and `x` cast to the dtype of the arithmetic."""
    dtype = dtypes.floating(x.dtype)
    return dtype, x.astype(dtypes.computed(dtype), copy=False)


old_names.forward(globals(), {"ragged._extremes": ("segment_argmax", "segment_max")})
