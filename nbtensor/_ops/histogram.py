"""Histograms. NumPy computes the edges of the bins from the two ends alone, so they match its own exactly."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, DType, float64, int64
from nbtensor._core import targets
from nbtensor._core.apply import apply, check, common_device, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, TensorState, as_tensor, as_tensors, device_of, wrap
from nbtensor._ops.cumulative import diff
from nbtensor._ops.float_parts import from_parts, imag, real
from nbtensor._ops.groups import Groups
from nbtensor._ops.join import stack
from nbtensor._ops.search import searchsorted
from nbtensor._ops.selection import where
from nbtensor._ops.spacing import linspace
from nbtensor._ops.views import flip

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _numpy_edges(values: Array, bins: int | str, ends: Any) -> Array:
    try:
        return np.histogram_bin_edges(values, bins, ends)
    except (TypeError, ValueError) as error:
        raise type(error)(f"histogram: {str(error).replace('supplied', 'the')}") from None


def _edges_between(kernels: Any, ends: Array, *, bins: int, dtype: DType) -> Array:
    edges = [_numpy_edges(np.empty(0, dtype), bins, pair) for pair in targets.on_host(ends).reshape(-1, 2)]
    return targets.placed(np.reshape(edges, (*ends.shape[:-1], bins + 1)), ends.device)


def _edges_rule(g: Tensor, bins: int) -> Tensor:
    along = linspace(0, 1, bins + 1, device=g.device)
    return stack([(g * (1 - along)).sum(), (g * along).sum()])


_EDGES = Primitive(
    "histogram",
    _edges_between,
    _edges_rule,
    stacks=True,
    shape=lambda ends, *, bins, dtype: ((bins + 1,), dtypes.averaged(dtypes.promoted(ends.dtype, dtype))),
)
_EVEN_BINS = Primitive(
    "histogram",
    lambda kernels, edges, x: kernels.search.even_bins(edges, x),
    shape=lambda edges, x: (x.shape, int64),
)


def histogram(
    x: TensorLike,
    /,
    bins: int | str | TensorLike = 10,
    range: tuple[float, float] | None = None,
    density: bool | None = None,
    weights: TensorLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Return how many of `x` are in each bin, or the sum of their `weights`, and the edges of the bins.

    `bins` is a number of equal bins over `range`, which by default is that of `x`, or the name of one of
    NumPy's rules for that number, or the edges. A bin includes its left edge, and the last both edges.
    With `density` the integral over the bins is 1. Gradients flow to the weights, and through the edges.

    Examples
    --------
    >>> nbt.histogram([1.0, 2.0, 2.5, 3.0], 2)
    (Tensor([1, 3]), Tensor([1., 2., 3.]))
    """
    x = as_tensor(x, "histogram", device_of([weights, bins]))
    dtypes.require_real(x.dtype, "histogram")
    if weights is not None:
        weights = as_tensor(weights, "histogram", x.device)
        common_device([x, weights], "histogram")
        if weights.shape != x.shape:
            raise ValueError(f"histogram: the weights have shape {weights.shape}, but x has {x.shape}")
        if isinstance(bins, str):
            raise TypeError(f"histogram: the rule {bins!r} cannot take weights; give a number of bins")
    dtype = {"b": dtypes.uint8, "V": dtypes.float32}.get(x.dtype.kind, x.dtype)  # for bool and bfloat16
    x = x.reshape(-1).astype(dtype, copy=False)
    is_even = np.ndim(bins) == 0
    edges = _even_edges(x, bins, range) if is_even else _given_edges(x, bins)
    groups = Groups(_slots(x, edges, is_even), len(edges) + 1)
    totals = (groups.counts(1) if weights is None else _totals(weights.reshape(-1), groups))[1:-1]
    if density:
        totals = totals / diff(edges).astype(float64) / totals.sum()
    return totals, edges


def _even_edges(x: Tensor, bins: Any, range: Any) -> Tensor:
    ends = None if range is None else _ends(range, x.device)
    if isinstance(bins, str):
        known = targets.on_host(ends._array) if isinstance(ends, TensorState) else ends
        bins = len(_numpy_edges(targets.on_host(x._array), bins, known)) - 1
    elif (bins := shapes.as_int(bins, "bins", "histogram")) < 1:
        raise ValueError(f"histogram: needs at least one bin, not {bins}")
    if ends is None and x.size:
        ends = stack([x.min(), x.max()])
    if isinstance(ends, TensorState):
        return apply(_EDGES, ends, bins=bins, dtype=x.dtype).to(x.device)  # type: ignore[arg-type]
    return wrap(targets.placed(_numpy_edges(np.empty(0, x.dtype), bins, ends), x.device), x.device)


def _ends(range: Any, device: str) -> Any:
    """Return `range` as a tensor, unless both ends are Python numbers, which adapt to the values' dtype."""
    if not hasattr(range, "__len__") or len(range) != 2:
        raise ValueError(f"histogram: range must be a pair of numbers, not {range!r:.60}")
    if all(type(end) in dtypes.WEAK for end in range):
        return range
    kinds = [type(end) if type(end) in dtypes.WEAK else as_tensor(end, "histogram").dtype for end in range]
    return stack([as_tensor(end, "histogram", device, dtypes.promoted(*kinds)) for end in range])


def _given_edges(x: Tensor, bins: Any) -> Tensor:
    edges = _vector(as_tensor(bins, "histogram", x.device), x, "histogram").copy()
    if not edges.size:
        raise ValueError("histogram: needs at least one edge")
    check(~(edges[:-1] <= edges[1:]), raiser(ValueError, "histogram: edges must not decrease or be NaN"))
    return edges


def _slots(x: Tensor, edges: Tensor, is_even: bool) -> Tensor:
    """Return each value's bin, counted from 1. The first and last slots take values that are in no bin."""
    if is_even and not is_cuda(x.device):
        dtype = dtypes.computed(edges.dtype)
        return apply(_EVEN_BINS, edges.astype(dtype, copy=False), x.astype(dtype, copy=False))
    return searchsorted(edges, x, "right") - (x == edges[-1])


def _totals(weights: Tensor, groups: Groups) -> Tensor:
    if weights.dtype.kind == "c":
        return from_parts(groups.total(real(weights)), groups.total(imag(weights)))
    return groups.total(weights)


def digitize(x: TensorLike, bins: TensorLike, /, right: bool = False) -> Tensor:
    """Return the bin of each element of `x`, given monotonic edges. Bin 0 is before the first edge.

    A bin includes its lower edge, or with `right`, its upper one.

    Examples
    --------
    >>> nbt.digitize([0.5, 2.0, 9.0], [1.0, 2.0, 4.0])
    Tensor([0, 2, 3])
    """
    x, edges = as_tensors((x, bins), "digitize")
    dtypes.require_real(x.dtype, "digitize")
    edges = _vector(edges, x, "digitize")
    rises, falls = (edges[:-1] <= edges[1:]).all(), (edges[:-1] >= edges[1:]).all()
    check(~(rises | falls), raiser(ValueError, "digitize: the edges must be monotonic, with no NaN"))
    below = searchsorted(where(rises, edges, flip(edges)), x, "left" if right else "right")
    return where(rises, below, len(edges) - below)


def _vector(edges: Tensor, x: Tensor, op: str) -> Tensor:
    common_device([x, edges], op)
    dtypes.require_real(edges.dtype, op)
    if edges.ndim != 1:
        raise ValueError(f"{op}: the edges must be a vector, not of shape {edges.shape}")
    return edges
