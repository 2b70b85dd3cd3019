"""Overlapping windows, as a view."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.creation import zeros
from nbtensor._ops.join import concat
from nbtensor._ops.views import broadcast_to, moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

BLOCK = 1 << 22  # elements of a cotangent that are copied at once: more take fewer ops, but more memory


def _windows(_: Any, x: Array, *, axis: int, size: int) -> Array:
    shape = (*x.shape[:axis], x.shape[axis] - size + 1, *x.shape[axis + 1 :], size)
    view = shapes.restrided(x, shape, (*x.strides, x.strides[axis]))
    view.flags.writeable = False
    return view


def _windows_rule(g: Tensor, axis: int) -> Tensor:
    """Element `p` gets the sum of each `g[i, j]` with `i + j == p`, so the shorter axis can be the rows."""
    g = moveaxis(g, axis, -2)
    g = g.mT if g.shape[-2] > g.shape[-1] else g
    *stack, rows, columns = g.shape
    total = zeros((*stack, rows + columns - 1), g.dtype, device=g.device)
    step = max(1, BLOCK * rows // max(g.size, 1))
    for start in range(0, rows if g.size else 0, step):
        sums = _antidiagonal_sums(g[..., start : start + step, :])
        total[..., start : start + sums.shape[-1]] += sums
    return moveaxis(total, -1, axis)


def _antidiagonal_sums(x: Tensor) -> Tensor:
    """Pad the rows and reshape them one element shorter, so that each antidiagonal becomes a column."""
    *stack, rows, columns = x.shape
    width = rows + columns - 1
    padded = concat([x, zeros((*stack, rows, rows), x.dtype, device=x.device)], -1)
    return padded.reshape(*stack, -1)[..., : rows * width].reshape(*stack, rows, width).sum(-2)


_WINDOWS = Primitive("sliding_window_view", _windows, _windows_rule, view=True)


def sliding_window_view(x: TensorLike, /, window_shape: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Return a read-only view of every window of `window_shape` along `axis`, or along all axes.

    The original axes index the windows, and new last axes index the elements within a window.

    Examples
    --------
    >>> nbt.sliding_window_view([1, 2, 3, 4], 3)
    Tensor([[1, 2, 3],
            [2, 3, 4]])
    """
    op = "sliding_window_view"
    x, sizes = as_tensor(x, op), shapes.as_shape(window_shape, op)
    given = range(x.ndim) if axis is None else shapes.as_ints(axis, "axis", op)
    axes = [shapes.as_axis(k, x.ndim, op) for k in given]
    if len(sizes) != len(axes):
        raise ValueError(f"{op}: needs a size for each of the axes {tuple(axes)}, not {sizes}")
    for along, size in zip(axes, sizes, strict=True):
        if size > x.shape[along]:
            raise ValueError(
                f"{op}: a window of {size} does not fit the {x.shape[along]} elements of axis {along}"
            )
        x = apply(_WINDOWS, x, axis=along, size=size)
    return x if axes else broadcast_to(x, x.shape)
