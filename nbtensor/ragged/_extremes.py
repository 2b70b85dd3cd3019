"""The maximum, minimum and top-k of each segment, and their indices."""

from __future__ import annotations

from typing import Literal

from nbtensor._base import dtypes, shapes
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.groups import Grouping, extreme_identity
from nbtensor._ops.index import gather_along
from nbtensor._ops.selection import where
from nbtensor._ops.sort import TopK, is_largest
from nbtensor._ops.views import broadcast_to
from nbtensor._tensor import Tensor
from nbtensor.ragged._arguments import rows_and_segments
from nbtensor.ragged._segments import Segments


def segment_max(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the maximum of each column of each segment. NaN propagates, and ties share the gradient evenly.

    An empty segment gives the least value of the type.

    Examples
    --------
    >>> nbt.ragged.segment_max([1.0, 2.0, 3.0], [2, 0, 1])
    Tensor([  2., -inf,   3.])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_max")
    return segments.extreme(x, True)


def segment_min(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the minimum of each column of each segment. NaN propagates, and ties share the gradient evenly.

    An empty segment gives the greatest value of the type.

    Examples
    --------
    >>> nbt.ragged.segment_min([1.0, 2.0, 3.0], ids=[2, 0, 2])
    Tensor([ 2., inf,  1.])
    """
    x, segments = rows_and_segments(x, lengths, ids, num_segments, "segment_min")
    return segments.extreme(x, False)


def segment_argmax(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the index of the first maximum of each segment.

    With `lengths` it counts from the segment's start, and with `ids` it is a row of `x`.
    An empty segment gives -1.

    Examples
    --------
    >>> nbt.ragged.segment_argmax([1.0, 2.0, 3.0], [2, 0, 1])
    Tensor([ 1, -1,  0])
    """
    return _first_extreme(*rows_and_segments(x, lengths, ids, num_segments, "segment_argmax"), True)


def segment_argmin(
    x: TensorLike,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
) -> Tensor:
    """Return the index of the first minimum of each segment.

    With `lengths` it counts from the segment's start, and with `ids` it is a row of `x`.
    An empty segment gives -1.

    Examples
    --------
    >>> nbt.ragged.segment_argmin([3.0, 2.0, 1.0], ids=[2, 0, 2])
    Tensor([ 1, -1,  2])
    """
    return _first_extreme(*rows_and_segments(x, lengths, ids, num_segments, "segment_argmin"), False)


def segment_top_k(
    x: TensorLike,
    k: int,
    lengths: TensorLike | None = None,
    *,
    ids: TensorLike | None = None,
    num_segments: int | None = None,
    mode: Literal["largest", "smallest"] = "largest",
) -> TopK:
    """Return `top_k` in each column of each segment, as (segments, k, ...), best first.

    The indices count as those of `segment_argmax` do. A segment of fewer than `k` rows is padded with the
    index -1, and with the value that `segment_max` or `segment_min` gives for an empty one.

    Examples
    --------
    >>> best = nbt.ragged.segment_top_k([5.0, 7.0, 6.0, 9.0], 2, ids=[0, 1, 0, 0])
    >>> best.values.tolist(), best.indices.tolist()
    ([[9.0, 6.0], [7.0, -inf]], [[3, 2], [1, -1]])
    """
    op = "segment_top_k"
    k, largest = shapes.as_int(k, "k", op), is_largest(mode, op)
    if k < 0:
        raise ValueError(f"{op}: k cannot be negative, got {k}")
    x, segments = rows_and_segments(x, lengths, ids, num_segments, op)
    rows = segments.by_ids().top_k(x.detach(), k, largest)
    padding, is_filled = as_tensor(extreme_identity(x.dtype, largest), op, x.device, x.dtype), rows >= 0
    picked = gather_along(x[None], rows, 1) if len(x) else broadcast_to(padding, rows.shape)
    starts = segments.starts(rows.ndim) if isinstance(segments, Segments) else 0
    return TopK(where(is_filled, picked, padding), where(is_filled, rows - starts, -1))


def _first_extreme(x: Tensor, segments: Grouping, largest: bool) -> Tensor:
    x, positions = x.detach(), segments.positions().reshape(len(x), *[1] * (x.ndim - 1))
    winners = (x == segments.spread(segments.extreme(x, largest))) | (x != x)
    nowhere = extreme_identity(dtypes.int64, False)
    firsts = segments.extreme(where(winners, positions, nowhere), False)
    return where(firsts == nowhere, -1, firsts)
