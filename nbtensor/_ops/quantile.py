"""Medians and quantiles, from the sorted elements. Gradients go to the elements that were taken."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import check, common_device, raiser
from nbtensor._core.state import TensorLike, as_tensors
from nbtensor._core.tracing import tracing
from nbtensor._kernels.cpu import tuning
from nbtensor._ops.comparison import isnan
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import full, zeros_like
from nbtensor._ops.index import gather_along
from nbtensor._ops.join import concat
from nbtensor._ops.reducing import count, store_if_out
from nbtensor._ops.reduction import sum
from nbtensor._ops.rounding import ceil, floor, round
from nbtensor._ops.search import lerp
from nbtensor._ops.selection import where
from nbtensor._ops.sort import sort
from nbtensor._ops.views import moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


# Elements that are sampled from a long vector. More take longer to sort, and leave fewer others to be sorted.
SAMPLES = 1 << 13

Method = Literal["linear", "lower", "higher", "midpoint", "nearest"]

# For each method, the position among the sorted elements that it reads, given the exact position.
_POSITIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda position: position,
    "lower": floor,
    "higher": ceil,
    "midpoint": lambda position: (floor(position) + ceil(position)) / 2,
    "nearest": round,
}


def quantile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the value that a fraction `q` of the elements lie below, or NaN if one of them is NaN.

    Parameters
    ----------
    q
        From 0 to 1. Its axes come first in the result.
    method
        How to interpolate between two elements. Integers give float64 with every method.

    Examples
    --------
    >>> nbt.quantile([1, 2, 3, 10], [0.5, 1.0])
    Tensor([ 2.5, 10. ])
    """
    return _quantile(x, q, axis, method, keepdims, out, "quantile")


def nanquantile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the `quantile` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanquantile([0.0, nbt.nan, 4.0], 0.25)
    Tensor(1.)
    """
    return _quantile(x, q, axis, method, keepdims, out, "nanquantile", skips_nan=True)


def percentile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return `quantile`, for `q` from 0 to 100.

    Examples
    --------
    >>> nbt.percentile([1, 2, 3, 10], 50)
    Tensor(2.5)
    """
    return _quantile(x, q, axis, method, keepdims, out, "percentile", whole=100)


def nanpercentile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: Axes = None,
    *,
    method: Method = "linear",
    keepdims: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return the `percentile` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanpercentile([0.0, nbt.nan, 4.0], 25)
    Tensor(1.)
    """
    return _quantile(x, q, axis, method, keepdims, out, "nanpercentile", whole=100, skips_nan=True)


def median(
    x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Return the middle element, or the mean of the middle two. It is NaN if any element is NaN.

    Examples
    --------
    >>> nbt.median([[1, 9, 2], [4, 4, 7]], axis=1)
    Tensor([2., 4.])
    """
    return _quantile(x, 0.5, axis, "linear", keepdims, out, "median")


def nanmedian(
    x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Return the `median` of the elements that are not NaN.

    Examples
    --------
    >>> nbt.nanmedian([1.0, nbt.nan, 2.0])
    Tensor(1.5)
    """
    return _quantile(x, 0.5, axis, "linear", keepdims, out, "nanmedian", skips_nan=True)


def _quantile(
    x: TensorLike,
    q: TensorLike,
    axis: Axes,
    method: str,
    keepdims: bool,
    out: Tensor | None,
    op: str,
    whole: int = 1,
    skips_nan: bool = False,
) -> Tensor:
    """Implement `quantile` and its relatives, for `q` from 0 to `whole`."""
    x, q = as_tensors((x, q), op)
    common_device((x, q), op)
    dtypes.require_real(x.dtype, op)
    axes, q = shapes.as_axes(axis, x.ndim, op), convert(q, dtypes.float64, None, None, False, op)
    if method not in _POSITIONS:
        raise ValueError(f"{op}: method must be one of {', '.join(map(repr, _POSITIONS))}, not {method!r}")
    check(~((q >= 0) & (q <= whole)), raiser(ValueError, f"{op}: q must be from 0 to {whole}, not {{}}"), q)
    q = q if whole == 1 else q / whole
    shape = q.shape + shapes.after_reduction(x.shape, axes, keepdims)
    dtype, size = dtypes.averaged(x.dtype), count(x.shape, axes)
    if not x.size:
        return store_if_out(full(shape, math.nan, dtype, device=x.device), out, op)
    lines = moveaxis(x, axes, range(-len(axes), 0)).reshape(-1, size)
    valid_counts = size - sum(isnan(lines), -1, keepdims=True)
    last = (valid_counts - 1).clip(0)
    positions = _POSITIONS[method](q.reshape(1, -1) * last)
    below = floor(positions).astype(dtypes.int64).clip(max=last - 1).clip(0)
    ends = _order_statistics(lines, concat([below, (below + 1).clip(max=last)], 1)).astype(dtypes.float64)
    result = lerp(ends[:, : q.size], ends[:, q.size :], positions - below)
    if not skips_nan:
        result = where(valid_counts < size, math.nan, result)
    return store_if_out(result.T.astype(dtype).reshape(shape), out, op)


def _order_statistics(lines: Tensor, ranks: Tensor) -> Tensor:
    """Return the elements that would be at `ranks` in each row of `lines`, if it were sorted.

    For a single long row, a sample brackets their values as in Floyd-Rivest selection, and only the elements
    within the bracket are sorted.
    """
    size = lines.shape[1]
    if len(lines) == 1 and size > tuning.long_sort_row and ranks.size and tracing() is None:
        line, first, last = lines[0], ranks.min().item(), ranks.max().item()
        count = min(SAMPLES, size // 2)
        sample = sort(line.detach()[shapes.sample_positions(count, size)])
        margin = 2 * math.isqrt(count)  # at least four standard deviations of a rank in the sample
        start, stop = first * count // size - margin, last * count // size + margin
        under = line < sample[start] if start > 0 else zeros_like(line, bool)
        skipped = sum(under).item()
        if skipped <= first and stop - start < count // 2 + 2 * margin:
            is_open_above = stop >= count or isnan(sample[stop])
            near = line[~under if is_open_above else ~under & (line <= sample[stop])]
            if last < skipped + near.size:
                return sort(near)[ranks - skipped]
    return gather_along(sort(lines), ranks, 1)
