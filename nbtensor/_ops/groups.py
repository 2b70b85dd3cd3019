"""Rows grouped by integer ids, and the ops on them: reducing each group, and gathering a row per member."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._base.shapes import Shape
from nbtensor._core import targets
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import wrap
from nbtensor._kernels.scalar.fold import Fold, extreme_of, summing, totalling
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._ops.chain import chain
from nbtensor._ops.creation import full, zeros
from nbtensor._ops.index import recheck_indices

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


class Grouping(Protocol):
    """A partition of the rows of a tensor into groups."""

    def total(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        """Return the sum of each group."""

    def extreme(self, x: Tensor, largest: bool) -> Tensor:
        """Return each group's maximum or minimum. NaN propagates, and no rows give `extreme_identity`."""

    def spread(self, x: Tensor) -> Tensor:
        """Gather from `x`, which has a row for each group, the row of each member's group."""

    def counts(self, ndim: int) -> Tensor:
        """Return the number of rows in each group, to broadcast against a result of `ndim` axes."""

    def positions(self) -> Tensor:
        """Return the index that `segment_argmax` reports for each row."""

    def by_ids(self) -> Groups:
        """Return the same partition as `Groups`, for the ops that only that class has."""


class Groups:
    """A `Grouping` in which row `i` is in group `ids[i]`. The ids are known to be in `range(size)`."""

    def __init__(self, ids: Tensor, size: int) -> None:
        self.ids, self.size = ids, size

    def total(self, x: Tensor, dtype: DType | None = None) -> Tensor:
        dtype = dtype or dtypes.summed(x.dtype)
        return self._fold(_SUM, totalling(x.dtype, dtype, "add"), x)

    def extreme(self, x: Tensor, largest: bool) -> Tensor:
        return self._fold(_EXTREME, extreme_or_identity(x.dtype, largest), x)

    def spread(self, x: Tensor) -> Tensor:
        return apply(_SPREAD, x, self.ids)

    def counts(self, ndim: int) -> Tensor:
        return self._counts.reshape(self.size, *[1] * (ndim - 1))

    def positions(self) -> Tensor:
        return wrap(targets.arange(len(self.ids), self.ids.device), self.ids.device)

    def by_ids(self) -> Groups:
        return self

    def squares(self, x: Tensor) -> Tensor:
        """Return the sum of each group's squared deviations from its mean, in float64."""
        terms = formula("(x - y) * (x - y)", (x.dtype, float64), float64, float64)
        return self._fold(_SQUARES, summing(terms, "x", float64), x, means(x.detach(), self))

    def top_k(self, x: Tensor, k: int, largest: bool) -> Tensor:
        """Return the rows of each group's top `k` in each column, as (size, k, ...), padded with -1."""
        if not (x.size and k):
            return full((self.size, k, *x.shape[1:]), -1, int64, device=x.device)
        return apply(_TOP_K, x, self.ids, size=self.size, k=k, largest=largest)

    @functools.cached_property
    def _counts(self) -> Tensor:
        if not self.ids.size:
            return zeros(self.size, int64, device=self.ids.device)
        return self._fold(_SUM, summing(formula("1", (self.ids.dtype,), int64), "x", int64), self.ids)

    def _fold(self, primitive: Primitive, fold: Fold, x: Tensor, *centers: Tensor) -> Tensor:
        return apply(primitive, x, self.ids, *centers, size=self.size, fold=fold)


def means(x: Tensor, groups: Grouping) -> Tensor:
    """Return the mean of each group in float64. An empty group gives 0."""
    return groups.total(x, float64) / groups.counts(x.ndim).clip(1)


def extreme_identity(dtype: DType, largest: bool) -> float:
    """Return the identity of the maximum, which is the lowest value of `dtype`, or that of the minimum."""
    return dtypes.limits(dtype)[not largest]


@functools.cache
def extreme_or_identity(dtype: DType, largest: bool) -> Fold:
    """Return `extreme_of`, changed to give `extreme_identity` for no elements, as integers already do."""
    fold = extreme_of(Program((dtype,)), largest)
    if dtype.kind in "iu":
        return fold
    number, flip = f"np.{dtypes.computed(dtype)}", 0 if largest else -1
    floor = f"exact_key({number}({str(extreme_identity(dtype, largest)).replace('inf', 'math.inf')}), {flip})"
    finish = f"from_key({number}(0), max(x, {floor}), {flip})"
    return fold._replace(finish=formula(finish, (fold.terms.dtype, float64), dtype))


def extreme_rule(g: Tensor, x: Tensor, out: Tensor, groups: Grouping) -> Tensor:
    """Return the gradient of each group's maximum or minimum, which ties share evenly."""
    winners = ((x == groups.spread(out)) | (x != x)).astype(dtypes.computed(x.dtype))
    return chain(winners, groups.spread(g / groups.total(winners).clip(1)))


def _squares_rule(g: Tensor, x: Tensor, ids: Tensor, size: int) -> Tensor:
    """Compute the means again, so that the rule can itself be differentiated."""
    groups = _saved_groups(ids, size)
    return chain(groups.spread(2 * g), x - groups.spread(means(x, groups)))


def _saved_groups(ids: Tensor, size: int) -> Groups:
    return Groups(recheck_indices([ids], (size,), 0)[0], size)


def _matrix(kernels: Any, x: Array) -> Array:
    return kernels.elementwise.contiguous(x).reshape((x.shape[0], math.prod(x.shape[1:])))


def _fold_forward(kernels: Any, x: Array, ids: Array, *centers: Array, size: int, fold: Fold) -> Array:
    shape, dtype = _fold_shape(x, size=size, fold=fold)
    if not x.size:
        identity = (
            0 if fold.combine == "add" else extreme_identity(dtype, fold == extreme_or_identity(dtype, True))
        )
        return kernels.elementwise.assign(targets.empty(shape, dtype, x.device), np.array(identity, dtype))
    matrices = [_matrix(kernels, array) for array in (x, *centers)]
    return kernels.groups.fold_groups(fold, kernels.elementwise.contiguous(ids), size, *matrices).reshape(
        shape
    )


def _fold_shape(x: Array, *_: Array, size: int, fold: Fold) -> tuple[Shape, DType]:
    assert fold.finish is not None
    return (size, *x.shape[1:]), fold.finish.dtype


def _best_rows(kernels: Any, x: Array, ids: Array, *, size: int, k: int, largest: bool) -> Array:
    rows = kernels.groups.top_k(kernels.elementwise.contiguous(ids), size, _matrix(kernels, x), k, largest)
    return rows.reshape((size, k, *x.shape[1:]))


_SUM = Primitive(
    "segment_sum", _fold_forward, lambda g, ids, size: _saved_groups(ids, size).spread(g), shape=_fold_shape
)
_EXTREME = Primitive(
    "segment_extreme",
    _fold_forward,
    lambda g, x, out, ids, size: extreme_rule(g, x, out, _saved_groups(ids, size)),
    shape=_fold_shape,
)
_SQUARES = Primitive("segment_var", _fold_forward, _squares_rule, shape=_fold_shape)
_SPREAD = Primitive(
    "segment_spread",
    lambda kernels, x, ids: kernels.index.gather(x, 0, [ids]),
    lambda g, ids, shapes: _saved_groups(ids, shapes[0][0]).total(g),
    shape=lambda x, ids: ((*ids.shape, *x.shape[1:]), x.dtype),
    lowering=lambda trace, x, ids: trace.gather(x, 0, [ids]),
)
_TOP_K = Primitive(
    "segment_top_k", _best_rows, shape=lambda x, ids, *, size, k, largest: ((size, k, *x.shape[1:]), int64)
)
