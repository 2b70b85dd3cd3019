"""Numerical derivatives of sampled values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbtensor._base import dtypes, shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.state import TensorLike, as_tensor, device_of
from nbtensor._ops.chain import chain
from nbtensor._ops.join import concat
from nbtensor._ops.views import sliced

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def gradient(f: TensorLike, /, *spacings: TensorLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """Differentiate the samples `f` by central differences: a tensor for one axis, else a tuple.

    This is NumPy's function. For the derivative of a function, see `grad`.

    Parameters
    ----------
    spacings
        For each axis, the distance between samples or a vector of their coordinates. A single distance
        applies to every axis.
    edge_order
        1 or 2: the order of the one-sided differences at the ends.

    Examples
    --------
    >>> nbt.gradient([0, 1, 4, 9], 0.5)
    Tensor([ 2.,  4.,  8., 10.])
    """
    f = as_tensor(f, "gradient", device_of(spacings))
    axes, dtype = shapes.as_ordered_axes(axis, f.ndim, "gradient"), dtypes.averaged(f.dtype)
    given: list[Any] = [
        h if type(h) in dtypes.WEAK else as_tensor(h, "gradient", f.device) for h in spacings or (1.0,)
    ]
    if len(given) == 1 and not getattr(given[0], "ndim", 0):
        given *= len(axes)
    if len(given) != len(axes):
        raise TypeError(
            f"gradient: needs one distance, or a spacing for each of {len(axes)} axes, not {len(given)}"
        )
    if f.dtype.kind == "b":
        raise TypeError("gradient: not defined for bool; convert with astype")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}")
    f = f.astype(dtypes.computed(dtype), copy=False)
    slopes = [
        _slopes(f, h, along, edge_order).astype(dtype, copy=False)
        for along, h in zip(axes, given, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Tensor, spacing: Any, axis: int, edge_order: int) -> Tensor:
    size, ndim = f.shape[axis], getattr(spacing, "ndim", 0)
    if size <= edge_order:
        raise ValueError(f"gradient: needs at least {edge_order + 1} samples along axis {axis} of {f.shape}")
    if ndim and spacing.shape != (size,):
        raise ValueError(
            f"gradient: axis {axis} needs a distance or {size} coordinates, not shape {spacing.shape}"
        )
    below, middle, above = (sliced(f, axis, k, size - 2 + k) for k in range(3))
    if ndim:
        points = spacing.astype(dtypes.averaged(spacing.dtype), copy=False).reshape(
            size, *[1] * (f.ndim - axis - 1)
        )
        gaps = points[1:] - points[:-1]
        left, right = gaps[:-1], gaps[1:]
        inside = (above * (left / right) - below * (right / left)) / (left + right)
        inside = inside + chain((right - left) / (left * right), middle)  # even gaps skip a NaN in the middle
    else:
        inside = (above - below) / (2.0 * spacing)

    def secant(k: int) -> tuple[Tensor, Any]:
        gap = gaps[k] if ndim else spacing
        return (sliced(f, axis, k + 1, k + 2) - sliced(f, axis, k, k + 1)) / gap, gap

    def end(outer: int, inner: int) -> Tensor:
        slope, gap = secant(outer)
        if edge_order == 1:
            return slope
        next_slope, next_gap = secant(inner)
        return slope + (slope - next_slope) * gap / (1.0 * gap + next_gap)

    return concat([end(0, 1), inside, end(size - 2, size - 3)], axis)
