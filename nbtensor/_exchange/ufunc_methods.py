"""The methods of NumPy's ufuncs, and their options `where` and `dtype`, composed from our own ops."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, indexing, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.state import TensorLike, as_target, as_tensor, as_tensors, device_of
from nbtensor._core.tracing import tracing
from nbtensor._ops import nan_reduction, reducing, reduction, selection
from nbtensor._ops.creation import full
from nbtensor._ops.cumulative import cumprod, cumsum
from nbtensor._ops.index import ParsedKey
from nbtensor._ops.join import concat, stack
from nbtensor._ops.masking import as_initial, as_mask, masked
from nbtensor._ops.reducing import store_if_out
from nbtensor._ops.softmax import logsumexp
from nbtensor._ops.views import broadcast_arrays, broadcast_to, moveaxis
from nbtensor._ops.write import update_at

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

# The ufuncs whose `reduce` or `accumulate` is one op of ours. Any other is composed from its elementwise op.
_REDUCTIONS = {np.add: reduction.sum, np.multiply: reduction.prod}
_SCANS = {np.add: cumsum, np.multiply: cumprod}
_EXTREMES = {
    np.maximum: reduction.max,
    np.minimum: reduction.min,
    np.fmax: nan_reduction.nanmax,
    np.fmin: nan_reduction.nanmin,
}
_FOLDS: dict[Any, Callable[..., Tensor]] = {
    np.logaddexp: logsumexp,
    np.logical_and: reduction.all,
    np.logical_or: reduction.any,
}


class UfuncMethods:
    """The methods of a NumPy ufunc, built on our `function` for it. NumPy still resolves the dtypes."""

    def __init__(self, ufunc: Any, function: Callable[..., Tensor], name: str) -> None:
        self.ufunc, self.function, self.name = ufunc, function, name
        self.is_associative = ufunc.identity is not None or ufunc in _EXTREMES

    def __call__(
        self,
        *inputs: Any,
        out: Tensor | None = None,
        where: TensorLike = True,
        dtype: DTypeLike | None = None,
        casting: str = "same_kind",
    ) -> Tensor:
        if self.ufunc.nout != 1:
            raise TypeError(
                f"{self.name}: options such as `where` are not supported for a ufunc with several results"
            )
        out, device = None if out is None else as_target(out, self.name), device_of((*inputs, out, where))
        operands = [x if type(x) in dtypes.WEAK else as_tensor(x, self.name, device) for x in inputs]
        *kinds, kind = self.ufunc.resolve_dtypes(
            (*[getattr(x, "dtype", type(x)) for x in operands], getattr(out, "dtype", None)),
            signature=(*[None] * len(inputs), None if dtype is None else dtypes.as_dtype(dtype, self.name)),
            casting=casting,
        )
        operands = [
            as_tensor(x, self.name, device, k).astype(k, copy=False)
            for x, k in zip(operands, kinds, strict=True)
        ]
        if where is True:
            result = self.function(*operands).astype(kind, copy=False)
            if out is not None and not self.ufunc.signature and shapes.broadcasts_to(result.shape, out.shape):
                result = broadcast_to(result, out.shape)
        else:
            result = self._masked(operands, as_tensor(where, self.name, device, dtypes.bool_), kind, out)
        return result if out is None else out._store(result.astype(out.dtype, copy=False), self.name)

    def _masked(
        self, operands: list[Tensor], mask: Tensor, dtype: dtypes.DType, out: Tensor | None
    ) -> Tensor:
        """Replace masked-out operands by 1 first, so that they can neither raise nor reach a gradient."""
        shape = shapes.broadcast(self.name, mask.shape, *[x.shape for x in operands])
        result = self.function(*[masked(broadcast_to(x, shape), mask, 1, self.name) for x in operands])
        rest = as_tensor(0, self.name, mask.device, dtype) if out is None else out
        return selection.where(mask, result.astype(dtype, copy=False).astype(rest.dtype, copy=False), rest)

    def outer(self, x: TensorLike, y: TensorLike, /, **options: Any) -> Tensor:
        x, y = as_tensors((x, y), self.name)
        return self(x[..., *[None] * y.ndim], y, **options)

    def reduce(
        self,
        x: TensorLike,
        /,
        axis: Axes = 0,
        dtype: DTypeLike | None = None,
        out: Tensor | None = None,
        keepdims: bool = False,
        initial: TensorLike | None = None,
        where: TensorLike = True,
    ) -> Tensor:
        x, dtype = self._reducible(x, dtype, out)
        axes = shapes.as_axes(None if not x.ndim and axis in (0, -1) else axis, x.ndim, self.name)
        if self.ufunc in _REDUCTIONS:
            result = _REDUCTIONS[self.ufunc](x, axes, dtype, None, keepdims, initial, where)
        elif self.ufunc in _EXTREMES:
            result = _EXTREMES[self.ufunc](x.astype(dtype, copy=False), axes, None, keepdims, initial, where)
        else:
            x = x.astype(dtype, copy=False)
            start = None if initial is None else as_initial(initial, x, self.name)
            reduce = self._reduce_pairwise if self.is_associative else self._reduce_sequentially
            result = reduce(x, axes, start, where).reshape(shapes.after_reduction(x.shape, axes, keepdims))
        return store_if_out(result, out, self.name)

    def _reducible(self, x: TensorLike, dtype: DTypeLike | None, out: Tensor | None) -> tuple[Tensor, Any]:
        """Return `x` as a tensor, and the dtype in which it is reduced."""
        x = as_tensor(x, self.name, device_of([out]))
        given = None if out is None else as_target(out, self.name).dtype, x.dtype, None
        signature = None if dtype is None else dtypes.as_dtype(dtype, self.name), None, None
        return x, self.ufunc.resolve_dtypes(given, signature=signature, casting="unsafe", reduction=True)[0]

    def _reduce_pairwise(
        self, x: Tensor, axes: shapes.Shape, start: Tensor | None, where: TensorLike
    ) -> Tensor:
        identity = np.array(self.ufunc.identity).astype(x.dtype).item()
        rows = _rows(masked(x, where, identity, self.name), axes)
        if not len(rows):
            rows = full((1, *rows.shape[1:]), identity, x.dtype, device=x.device)
        if self.ufunc in _FOLDS:
            rows = _FOLDS[self.ufunc](rows, 0, keepdims=True)
        while half := len(rows) // 2:
            pairs = self.function(rows[:half], rows[half : 2 * half])
            rows = concat([pairs, rows[-1:]]) if len(rows) % 2 else pairs
        return self.function(identity if start is None else start, rows[0])

    def _reduce_sequentially(
        self, x: Tensor, axes: shapes.Shape, start: Tensor | None, where: TensorLike
    ) -> Tensor:
        if len(axes) > 1:
            raise ValueError(f"{self.name}: the result depends on order, so it takes one axis, not {axes}")
        rows = _rows(masked(x, where, 1, self.name), axes)
        if start is None and (where is not True or not len(rows)):
            raise ValueError(f"{self.name}: it has no identity, so a mask or an empty axis needs initial")
        mask = None if where is True else _rows(as_mask(where, x.shape, x.device, self.name), axes)
        total = (rows[0] if start is None else broadcast_to(start, rows.shape[1:])).copy()
        for k in range(1 if start is None else 0, len(rows)):
            following = self.function(total, rows[k])
            total = following if mask is None else selection.where(mask[k], following, total)
        return total

    def accumulate(
        self, x: TensorLike, /, axis: int = 0, dtype: DTypeLike | None = None, out: Tensor | None = None
    ) -> Tensor:
        x, dtype = self._reducible(x, dtype, out)
        axis = shapes.as_axis(axis, x.ndim, self.name)
        if self.ufunc in _SCANS:
            return _SCANS[self.ufunc](x, axis, dtype=dtype, out=out)
        rows = moveaxis(x.astype(dtype, copy=False), axis, 0)
        if self.is_associative or not len(rows):
            totals = self._prefix_scan(rows)
        else:
            totals = stack(itertools.accumulate(rows, self.function))
        return store_if_out(moveaxis(totals, 0, axis), out, self.name)

    def _prefix_scan(self, rows: Tensor) -> Tensor:
        """Scan recursively: the scan of pairs gives the odd positions, and one more step gives the even."""
        totals = rows.copy()
        if len(rows) > 1:
            totals[1::2] = odd = self._prefix_scan(self.function(rows[:-1:2], rows[1::2]))
            totals[2::2] = self.function(odd[: (len(rows) - 1) // 2], rows[2::2])
        return totals

    def reduceat(
        self,
        x: TensorLike,
        indices: TensorLike,
        /,
        axis: int = 0,
        dtype: DTypeLike | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Start each segment from its first row, and combine the other rows into it with `at`."""
        x, dtype = self._reducible(x, dtype, out)
        rows = moveaxis(x.astype(dtype, copy=False), axis := shapes.as_axis(axis, x.ndim, self.name), 0)
        starts = indexing.as_index(as_tensor(indices, self.name).tolist(), self.name).astype(np.int64)
        if starts.ndim != 1:
            raise ValueError(f"{self.name}: indices must be a vector, not of shape {starts.shape}")
        if (wrong := starts[(starts < 0) | (starts >= len(rows))]).size:
            raise IndexError(f"{self.name}: index {wrong[0]} is out of bounds for size {len(rows)}")
        counts = np.maximum(np.diff(starts, append=len(rows)) - 1, 0)
        owners = np.repeat(np.arange(len(starts)), counts)
        others = np.arange(len(owners)) + (starts + 1 + counts - counts.cumsum())[owners]
        self.at(totals := rows[starts], owners, rows[others])
        return store_if_out(moveaxis(totals, 0, axis), out, self.name)

    def at(self, x: Tensor, key: Any, /, *operands: TensorLike) -> None:
        target, picks, values = _indexed_operands(as_target(x, self.name), key, operands, self.name)
        if self.ufunc in (np.add, np.subtract) and x.dtype.kind != "b":
            if not dtypes.same_kind(values[0].dtype, x.dtype):
                raise TypeError(f"{self.name}: cannot store a result of {values[0].dtype} in {x.dtype}")
            terms = values[0].astype(x.dtype, copy=False)
            return update_at(target, picks, terms if self.ufunc is np.add else -terms, self.name, add=True)
        targets = picks[0].astype(dtypes.int64) % max(len(target), 1)
        for pick, size in zip(picks[1:], target.shape[1:], strict=False):
            targets = targets * size + pick.astype(dtypes.int64) % max(size, 1)
        if self.is_associative:
            order = targets.argsort()
            terms = values[0][order].astype(dtypes.promoted(x.dtype, values[0].dtype), copy=False)
            # Of several writes to one target the last wins, and that one holds the whole segment.
            rounds = [(order, [self._segmented_scan(targets[order], terms)])]
        else:
            rounds = [
                (chosen, [value[chosen] for value in values]) for chosen in _collision_free_rounds(targets)
            ]
        for chosen, others in rounds:
            here = tuple(pick[chosen] for pick in picks)
            update_at(target, here, self.function(target[here], *others), self.name)
        return None

    def _segmented_scan(self, groups: Tensor, rows: Tensor) -> Tensor:
        """Return the inclusive scan within each of the sorted `groups`, by Hillis-Steele doubling."""
        groups, distance = groups[:, *[None] * (rows.ndim - 1)], 1
        while distance < len(rows):
            together = groups[distance:] == groups[:-distance]
            if tracing() is None and not together.any():
                break
            joined = selection.where(
                together, self.function(rows[:-distance], rows[distance:]), rows[distance:]
            )
            rows, distance = concat([rows[:distance], joined]), 2 * distance
        return rows


def _rows(x: Tensor, axes: shapes.Shape) -> Tensor:
    """Return `x` with `axes` merged into one leading axis."""
    rest = shapes.after_reduction(x.shape, axes, keepdims=False)
    return moveaxis(x, axes, range(len(axes))).reshape((reducing.count(x.shape, axes), *rest))


def _indexed_operands(
    x: Tensor, key: Any, operands: tuple[TensorLike, ...], op: str
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Return a view of `x`, index vectors for its leading axes, and `operands` with a row for each index."""
    selected = ParsedKey(x, key, op)
    view, axis, picks = selected.view, selected.axis, selected.indices()
    shape = indexing.gathered_shape(view.shape, axis, [pick.shape for pick in picks])
    if not picks:  # a basic index selects the whole view once
        view, picks = view[None], [full((), 0, dtypes.int64, device=x.device)]
    picks = list(broadcast_arrays(*picks))
    rows = []
    for operand in operands:
        weak = dtypes.promoted(x.dtype, type(operand)) if type(operand) in dtypes.WEAK else None
        values = as_tensor(operand, op, x.device, weak)
        if not shapes.broadcasts_to(values.shape, shape):
            raise ValueError(f"{op}: cannot broadcast values of shape {values.shape} to {shape}")
        rows.append(_rows(broadcast_to(values, shape), tuple(range(axis, axis + picks[0].ndim))))
    target = moveaxis(view, range(axis, axis + len(picks)), range(len(picks)))
    return target, [pick.ravel() for pick in picks], rows


def _collision_free_rounds(targets: Tensor) -> list[Any]:
    """Group the updates into rounds with distinct targets: first occurrences, second ones, and so on.

    It reads the values of `targets`, which ends a trace.
    """
    known = np.array(targets.tolist(), np.int64)
    order = known.argsort(stable=True)
    ranks = np.arange(len(order)) - np.searchsorted(known[order], known[order])
    return np.split(order[ranks.argsort(stable=True)], np.bincount(ranks).cumsum()[:-1])
