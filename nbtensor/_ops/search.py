"""Looking values up, and counting them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import dtypes, shapes
from nbtensor._base.devices import is_cuda
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import apply, check, common_device, raiser
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor, as_tensors, device_of
from nbtensor._core.targets import kernels_for
from nbtensor._ops.chain import chain
from nbtensor._ops.comparison import isfinite, isnan
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange, full_like, zeros
from nbtensor._ops.index import index_add, take
from nbtensor._ops.reduction import sum
from nbtensor._ops.selection import where
from nbtensor._ops.sort import sort

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_SEARCH = Primitive(
    "searchsorted",
    lambda kernels, x, values, *, right: kernels.search.searchsorted(x, values, right),
    shape=lambda x, values, *, right: (values.shape, dtypes.int64),
)


def searchsorted(
    x: TensorLike,
    values: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: TensorLike | None = None,
) -> Tensor:
    """Return where each of `values` would go in the sorted vector `x`: before its equals, or after them.

    If `x` is not sorted, `sorter` must be its `argsort`.

    Examples
    --------
    >>> nbt.searchsorted([1, 3, 3, 7], [3, 8], side="right")
    Tensor([3, 4])
    """
    x, values = _comparable(x, values, "searchsorted")
    dtypes.require_real(x.dtype, "searchsorted")
    if x.ndim != 1 or side not in ("left", "right"):
        raise ValueError(
            f"searchsorted: needs a vector, and a side of 'left' or 'right', not shape {x.shape} and {side!r}"
        )
    if sorter is not None:
        if (shape := as_tensor(sorter, "searchsorted").shape) != x.shape:
            raise ValueError(f"searchsorted: sorter must have shape {x.shape}, not {shape}")
        x = take(x, sorter)
    if not x.size:
        return zeros(values.shape, dtypes.int64, device=common_device([x, values], "searchsorted"))
    return apply(_SEARCH, x, values, right=side == "right")


_COMPLEX_ISIN = Primitive(
    "isin",
    lambda _, x, candidates, *, invert: np.asarray(np.isin(x, candidates, invert=invert)),
    shape=lambda x, candidates, *, invert: (x.shape, dtypes.bool_),
)


def isin(x: TensorLike, candidates: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Return where `x` equals one of `candidates`, or with `invert`, none of them.

    Examples
    --------
    >>> nbt.isin([1, 2, 3], [3, 1])
    Tensor([ True, False,  True])
    """
    given, (x, candidates) = as_tensors((x, candidates), "isin"), _comparable(x, candidates, "isin")
    if x.dtype.kind == "f" and all(t.dtype.kind in "iu" for t in given):  # a signed dtype with uint64
        x, candidates = (t.astype(dtypes.summed(t.dtype), copy=False) for t in given)
        candidates = candidates[(candidates >= 0) & (candidates < 2**63)].astype(x.dtype)
    device = common_device([x, candidates], "isin")
    if not candidates.size:
        return full_like(x, invert, bool)
    if x.dtype.kind == "c":
        if is_cuda(device):
            kernels_for(device).operands.unsupported("isin of complex numbers")
        return apply(_COMPLEX_ISIN, x, candidates, invert=invert)
    ordered = sort(candidates.detach(), None)
    nearest = take(ordered, searchsorted(ordered[:-1], x))
    return nearest != x if invert else nearest == x


def _comparable(x: Any, y: Any, op: str) -> list[Tensor]:
    """Return both operands in one dtype. A Python float adapts to a float tensor, as in a comparison."""
    tensors = as_tensors((x, y), op)
    kinds = [
        type(value) if type(value) in (float, complex) else t.dtype
        for value, t in zip((x, y), tensors, strict=True)
    ]
    dtype = dtypes.promoted(*kinds)
    if (
        dtype.kind == "f"
        and all(t.dtype.kind in "iu" for t in tensors)
        and not any((t < 0).any() for t in tensors)
    ):
        dtype = dtypes.uint64  # rather than a float that cannot tell large ones apart
    return [t.astype(dtype, copy=False) for t in tensors]


def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    /,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
) -> Tensor:
    """Interpolate linearly between the points (`xp`, `fp`), at `x`. Gradients flow to every argument.

    `xp` must not decrease. Beyond its ends the result is `left` and `right`, by default the nearest of `fp`.

    Examples
    --------
    >>> nbt.interp([0.5, 9.0], [0.0, 1.0], [10.0, 20.0])
    Tensor([15., 20.])
    """
    is_number = type(x) in dtypes.WEAK
    x, xp, fp = as_tensors((x, xp, fp), "interp")
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp: xp and fp must be non-empty vectors of one length, not shapes {xp.shape} and {fp.shape}"
        )
    dtypes.require_real(dtypes.promoted(x.dtype, xp.dtype), "interp")
    dtype = dtypes.averaged(dtypes.promoted(float if is_number else x.dtype, xp.dtype, fp.dtype))
    x, xp = (
        t.astype(dtypes.computed(dtypes.averaged(dtypes.promoted(x.dtype, xp.dtype))), copy=False)
        for t in (x, xp)
    )
    fp = fp.astype(dtypes.computed(dtype), copy=False)
    unsorted = "interp: xp must be in ascending order, with no NaN; sort xp and fp together"
    check(~(xp[1:] >= xp[:-1]), raiser(ValueError, unsorted))
    below = searchsorted(xp[1:-1], x, "right")
    above = (below + 1).clip(max=xp.size - 1)
    start, end, low, high = xp[below], xp[above], fp[below], fp[above]
    fraction = where((end > start) & isfinite(start), (x - start) / (end - start), where(isnan(x), x, 1))
    inside = lerp(low, high, fraction)
    inside = where(x > xp[-1], fp[-1] if right is None else right, inside)
    return where(x < xp[0], fp[0] if left is None else left, inside).astype(dtype, copy=False)


def lerp(low: Tensor, high: Tensor, fraction: Tensor) -> Tensor:
    """Interpolate from the nearer end, so that the ends are exact. An infinite end gives no NaN by itself."""
    gap = high - low
    line = where(fraction < 0.5, low + fraction * gap, high - (1 - fraction) * gap)
    return where(isfinite(gap), line, chain(1 - fraction, low) + chain(fraction, high))


def count_nonzero(
    x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Return the number of nonzero elements.

    Examples
    --------
    >>> nbt.count_nonzero([[0, 3], [1, 2]], axis=1)
    Tensor([1, 2])
    """
    x = as_tensor(x, "count_nonzero")
    axes = shapes.as_axes(axis, x.ndim, "count_nonzero")
    return sum(x if x.dtype.kind == "b" else x != 0, axes, keepdims=keepdims, out=out)


def bincount(x: TensorLike, /, weights: TensorLike | None = None, minlength: int = 0) -> Tensor:
    """Return how often each of 0, 1, 2 and so on occurs in the vector `x`, or the sum of its `weights`.

    Examples
    --------
    >>> nbt.bincount([2, 0, 2], minlength=4)
    Tensor([1, 0, 2, 0])
    """
    x = _labels(as_tensor(x, "bincount", device_of([weights])), "bincount")
    if x.ndim != 1 or shapes.as_int(minlength, "minlength", "bincount") < 0:
        raise ValueError(
            f"bincount: needs a vector, and a minlength of at least 0, not shape {x.shape} and {minlength}"
        )
    size = max(_class_count(x), minlength)
    if weights is None:
        return index_add(zeros(size, dtypes.int64, device=x.device), x, 1)
    weights = as_tensor(weights, "bincount", x.device)
    if weights.shape != x.shape:
        raise ValueError(f"bincount: the weights have shape {weights.shape}, but x has {x.shape}")
    totals = zeros(size, dtypes.promoted(weights.dtype, dtypes.float64), device=x.device)
    return index_add(totals, x, weights).astype(dtypes.averaged(weights.dtype), copy=False)


def one_hot(x: TensorLike, /, num_classes: int | None = None, *, dtype: DTypeLike | None = None) -> Tensor:
    """Return, along a new last axis, a 1 at each label of `x` and 0 elsewhere, as float64 by default.

    By default there are just enough classes for the greatest label.

    Examples
    --------
    >>> nbt.one_hot([2, 0], 3)
    Tensor([[0., 0., 1.],
            [1., 0., 0.]])
    """
    x = _labels(x, "one_hot")
    count = _class_count(x) if num_classes is None else shapes.as_int(num_classes, "num_classes", "one_hot")

    def too_few(labels: Tensor) -> None:
        raise ValueError(
            f"one_hot: needs at least {_class_count(labels)} classes for these labels, not {count}"
        )

    check(x.max() >= count if x.size else as_tensor(count < 0, "one_hot", x.device), too_few, x)
    return convert(
        x[..., None] == arange(count, device=x.device), dtype or dtypes.float64, None, None, False, "one_hot"
    )


def _labels(x: TensorLike, op: str) -> Tensor:
    """Return `x` as an integer tensor, checked to hold no negative value."""
    x = as_tensor(x, op)
    if x.size and x.dtype.kind not in "iub":
        raise TypeError(f"{op}: needs integers, not {x.dtype}")
    x = x if x.dtype.kind in "iu" else x.astype(dtypes.int64)
    if x.size:
        least = x.min()
        check(least < 0, raiser(ValueError, f"{op}: cannot take a negative number, and got {{}}"), least)
    return x


def _class_count(labels: Tensor) -> int:
    return labels.max().item() + 1 if labels.size else 0
