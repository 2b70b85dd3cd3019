"""Rows in runs of given lengths, and the ops on them: reducing each run, and repeating a row along it."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import as_tensor, wrap
from nbtensor._kernels.scalar.fold import Fold, totalling
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._ops.groups import Groups, extreme_or_identity, extreme_rule
from nbtensor._tensor import Tensor


def checked_lengths(lengths: Any, op: str) -> Array:
    """Return a copy of `lengths` on the host, where the work is divided even if the rows are on a GPU."""
    given = targets.on_host(as_tensor(lengths, op)._array)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"{op}: lengths must be integers, not {given.dtype}")
    if given.ndim != 1:
        raise ValueError(f"{op}: lengths must be a vector, not of shape {given.shape}")
    counts = given.astype(int64)
    if counts.min(initial=0) < 0:
        raise ValueError(
            f"{op}: lengths cannot be negative, but lengths[{counts.argmin()}] is {counts.min()}"
        )
    return counts


class Segments:
    """A `Grouping` of the rows of `x` into consecutive runs of checked `lengths`."""

    def __init__(self, lengths: Any, x: Tensor, op: str) -> None:
        self.lengths, self.device = checked_lengths(lengths, op), x.device
        if not x.ndim:
            raise ValueError(f"{op}: the data needs at least one axis, for its rows, but is 0-d")
        self.bounds = np.concatenate([[0], self.lengths.cumsum()])
        if self.bounds[-1] != len(x) or self.lengths.max(initial=0) > len(x):
            raise ValueError(
                f"{op}: the lengths add up to {sum(self.lengths.tolist())}, but there are {len(x)} rows"
            )

    @functools.cached_property
    def owners(self) -> Array:
        """The segment of each row."""
        return targets.placed(np.repeat(np.arange(len(self.lengths)), self.lengths), self.device)

    def total(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        return apply(_SUM, x, segments=self, fold=totalling(x.dtype, dtype or dtypes.summed(x.dtype), "add"))

    def extreme(self, x: Tensor, largest: bool) -> Tensor:
        return apply(_EXTREME, x, segments=self, fold=extreme_or_identity(x.dtype, largest))

    def spread(self, x: Tensor) -> Tensor:
        return apply(_SPREAD, x, segments=self)

    def by_ids(self) -> Groups:
        return Groups(wrap(self.owners, self.device), len(self.lengths))

    def positions(self) -> Tensor:
        """Return the index of each row within its segment."""
        return self._tensor(np.arange(self.bounds[-1]) - np.repeat(self.bounds[:-1], self.lengths))

    def counts(self, ndim: int) -> Tensor:
        return self._tensor(self.lengths.reshape(-1, *[1] * (ndim - 1)))

    def starts(self, ndim: int) -> Tensor:
        """Return the first row of each segment, to broadcast against a result of `ndim` axes."""
        return self._tensor(self.bounds[:-1].reshape(-1, *[1] * (ndim - 1)))

    def _tensor(self, array: Array) -> Tensor:
        return wrap(targets.placed(array, self.device), self.device)


def _fold_forward(kernels: Any, x: Array, *, segments: Segments, fold: Fold) -> Array:
    """Reduce each run. Long runs are cut into pieces whose totals are then reduced, to balance the load."""
    shape, dtype = _fold_shape(x, segments=segments, fold=fold)
    accumulator, bounds = fold.terms.dtype, segments.bounds
    if 0 in shape:
        return targets.empty(shape, dtype, x.device)
    rows = kernels.elementwise.contiguous(x).reshape((len(x), math.prod(shape[1:])))
    longest = kernels.segments.longest_run(rows.shape[1])
    while np.diff(bounds).max() > longest:
        pieces = -(-np.diff(bounds) // longest)
        ends = np.concatenate([[0], pieces.cumsum()])
        starts = np.repeat(bounds[:-1] - ends[:-1] * longest, pieces) + np.arange(ends[-1]) * longest
        partial = fold._replace(finish=formula("x", (accumulator, float64), accumulator))
        rows, bounds = kernels.segments.fold_runs(partial, rows, np.append(starts, len(rows))), ends
        fold = fold._replace(terms=Program((accumulator,)))
    return kernels.segments.fold_runs(fold, rows, bounds).reshape(shape)


def _fold_shape(x: Array, *, segments: Segments, fold: Fold) -> tuple[Any, DType]:
    assert fold.finish is not None
    return (len(segments.lengths), *x.shape[1:]), fold.finish.dtype


_SUM = Primitive("segment_sum", _fold_forward, lambda g, segments: segments.spread(g), shape=_fold_shape)
_EXTREME = Primitive(
    "segment_extreme",
    _fold_forward,
    lambda g, x, out, segments: extreme_rule(g, x, out, segments),
    shape=_fold_shape,
)
_SPREAD = Primitive(
    "segment_spread",
    lambda kernels, x, *, segments: kernels.index.gather(x, 0, [segments.owners]),
    lambda g, segments: segments.total(g),
    shape=lambda x, *, segments: ((int(segments.bounds[-1]), *x.shape[1:]), x.dtype),
)
