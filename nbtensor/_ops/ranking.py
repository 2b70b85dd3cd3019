"""The ranks of elements, from a stable sort."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from nbtensor._base import dtypes
from nbtensor._base.dtypes import float64, int64
from nbtensor._core import targets
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, as_tensor, wrap
from nbtensor._ops.comparison import isnan
from nbtensor._ops.creation import empty, ones, zeros
from nbtensor._ops.cumulative import cumulative_sum
from nbtensor._ops.index import gather_along, index_add
from nbtensor._ops.selection import where
from nbtensor._ops.sort import argsort
from nbtensor._ops.views import flatten_if_no_axis, moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_METHODS = ("average", "min", "max", "dense", "ordinal")
_POLICIES = ("propagate", "omit", "raise")


def rankdata(
    x: TensorLike,
    /,
    method: Literal["average", "min", "max", "dense", "ordinal"] = "average",
    *,
    axis: int | None = None,
    nan_policy: Literal["propagate", "omit", "raise"] = "propagate",
) -> Tensor:
    """Return the rank of each element along `axis`, counted from 1, as SciPy's ``rankdata`` does.

    With no `axis`, `x` is flattened first.

    Ties get the "average", "min" or "max" of their ranks. "dense" leaves no gaps after them, and "ordinal"
    ranks them in the order they came. A NaN makes every rank of its slice NaN, or with "omit" only its own.
    So the ranks of floats are float64, as averages are. Others are int64. No gradient flows.

    Examples
    --------
    >>> nbt.rankdata([30, 10, 30, 20])
    Tensor([3.5, 1. , 3.5, 2. ])
    """
    x = as_tensor(x, "rankdata").detach()
    dtypes.require_real(x.dtype, "rankdata")
    for name, given, known in (("method", method, _METHODS), ("nan_policy", nan_policy, _POLICIES)):
        if given not in known:
            raise ValueError(f"rankdata: {name} must be one of {known}, not {given!r}")
    x, axis = flatten_if_no_axis(x, axis, "rankdata")
    is_float = dtypes.is_float(x.dtype)
    dtype = float64 if is_float or method == "average" else int64
    if not x.size:
        return empty(x.shape, dtype, device=x.device)
    if is_float and nan_policy == "raise":
        check(isnan(x), raiser(ValueError, "rankdata: the input contains NaN, and nan_policy is 'raise'"))
    lines = moveaxis(x, axis, -1)
    ranks = _ranks(lines.reshape(-1, x.shape[axis]), method, dtype).reshape(lines.shape)
    if is_float:
        missing = isnan(lines) if nan_policy == "omit" else isnan(lines).any(-1, keepdims=True)
        ranks = where(missing, float("nan"), ranks)
    return moveaxis(ranks, -1, axis)


def _ranks(lines: Tensor, method: str, dtype: dtypes.DType) -> Tensor:
    """Rank each row of a matrix. NaN sorts last, so it does not affect the rank of a number."""
    order, device = argsort(lines), lines.device
    rows, positions = (wrap(targets.arange(size, device), device) for size in lines.shape)
    ranks = empty(lines.shape, dtype, device=device)
    if method == "ordinal":
        sorted_ranks = positions + 1
    else:
        sorted_ranks = _ranks_with_ties(gather_along(lines, order, 1), rows[:, None], method)
    ranks[rows[:, None], order] = sorted_ranks
    return ranks


def _ranks_with_ties(ordered: Tensor, rows: Tensor, method: str) -> Tensor:
    """Return the ranks of the elements of sorted rows, from the runs of equal elements."""
    starts = ones(ordered.shape, dtypes.bool_, device=ordered.device)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    runs = cumulative_sum(starts, axis=1)
    if method == "dense":
        return runs
    pitch = ordered.shape[1] + 1
    sizes = index_add(zeros(len(rows) * pitch, int64, device=ordered.device), runs + rows * pitch, 1)
    ends = cumulative_sum(sizes.reshape(-1, pitch), axis=1)
    if method == "max":
        return gather_along(ends, runs, 1)
    first = gather_along(ends, runs - 1, 1) + 1
    return first if method == "min" else (first + gather_along(ends, runs, 1)) / 2
