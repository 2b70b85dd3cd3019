"""Tensors that repeat, shift or extend the elements of another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.shapes import Axes
from nbtensor._core.apply import apply, common_device
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, TensorState, as_tensor, as_tensors, device_of
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import empty, full
from nbtensor._ops.index import take
from nbtensor._ops.join import concat
from nbtensor._ops.views import broadcast_arrays, broadcast_to, expand_dims, flatten_if_no_axis, sliced

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

# Up to this many elements, filling the whole of a padded tensor costs less than filling each border.
MAX_WHOLE_FILL = 1 << 16


def tile(x: TensorLike, repetitions: int | Sequence[int], /) -> Tensor:
    """Return `x` repeated along each axis by `repetitions`, which are matched with the axes from the last.

    Examples
    --------
    >>> nbt.tile([1, 2], (2, 2))
    Tensor([[1, 2, 1, 2],
            [1, 2, 1, 2]])
    """
    x, counts = as_tensor(x, "tile"), shapes.as_shape(repetitions, "tile")
    pairs = list(itertools.zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    spread = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs], copy=True)


_REPEATED = Primitive("repeat", lambda kernels, counts: kernels.index.repeated(counts))


def repeat(x: TensorLike, repeats: TensorLike, /, axis: int | None = None) -> Tensor:
    """Repeat each slice along `axis`. `repeats` is one count for all, or a count for each slice.

    With no `axis`, `x` is flattened first.

    Examples
    --------
    >>> nbt.repeat([1, 2], [3, 1])
    Tensor([1, 1, 1, 2])
    """
    x, counts = as_tensors((x, repeats), "repeat")
    x, axis = flatten_if_no_axis(x, axis, "repeat")
    size = x.shape[axis]
    if counts.size and counts.dtype.kind not in "iu":
        raise TypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (size,)) or (counts < 0).any():
        raise ValueError(f"repeat: needs 1 or {size} counts, none of them negative, not {counts!r:.60}")
    if counts.size != 1:
        common_device([x, counts], "repeat")
        return take(x, apply(_REPEATED, counts), axis)
    before, count, after = x.shape[:axis], counts.item(), x.shape[axis + 1 :]
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, size, count, *after))
    return spread.reshape((*before, size * count, *after), copy=True)


def roll(x: TensorLike, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Shift the elements by `shift` along `axis`. Those that pass the end wrap around to the start.

    With no `axis`, the flattened tensor is rolled, and the shape restored.

    Examples
    --------
    >>> nbt.roll([1, 2, 3, 4], 1)
    Tensor([4, 1, 2, 3])
    """
    x = result = as_tensor(x, "roll")
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = shapes.as_ints(shift, "shift", "roll"), shapes.as_ints(axis, "axis", "roll")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(
            f"roll: shift {shift} and axis {axis} must have the same length, unless one is a single number"
        )
    for step, along in zip(shifts * len(axes) if len(shifts) == 1 else shifts, itertools.cycle(axes)):
        along = shapes.as_axis(along, x.ndim, "roll")
        cut = -step % max(1, x.shape[along])
        result = concat([sliced(result, along, cut, None), sliced(result, along, None, cut)], along)
    return x.copy() if result is x else result


def pad(
    x: TensorLike,
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: TensorLike = 0,
) -> Tensor:
    """Return `x` padded at the start and the end of each axis.

    Parameters
    ----------
    pad_width, constant_values
        One number, a pair (before, after), or a pair for each axis.
    mode
        "edge" repeats the outermost element. "reflect" mirrors about it, and "symmetric" about the border.
        "wrap" continues from the other end.

    Examples
    --------
    >>> nbt.pad([1, 2, 3], (2, 1), "reflect")
    Tensor([3, 2, 1, 2, 3, 2])
    """
    x = as_tensor(x, "pad", device_of([constant_values]))
    if isinstance(constant_values, TensorState):
        common_device((x, constant_values), "pad")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(
            f"pad: mode must be 'constant', 'edge', 'reflect', 'symmetric' or 'wrap', not {mode!r}"
        )
    spans = [(*pair, size) for pair, size in zip(_widths(pad_width, x.ndim), x.shape, strict=True)]
    fill = convert(constant_values, x.dtype, x.device, None, False, "pad")
    fills = _pairs(fill, x.ndim, "constant_values") if fill.ndim else None
    shape = [sum(span) for span in spans]
    inner = [slice(before, before + size) for before, _, size in spans]
    if mode == "constant" and fills is None and math.prod(shape) <= MAX_WHOLE_FILL:
        out = full(shape, fill)
        out[*inner] = x
        return out
    out = empty(shape, x.dtype, device=x.device)
    out[*inner] = x
    for axis, (before, after, size) in enumerate(spans):
        if mode != "constant" and not size and before + after:
            raise ValueError(
                f"pad: axis {axis} of shape {x.shape} has no element for mode {mode!r} to repeat"
            )
        band = out[*[slice(None)] * (axis + 1), *inner[axis + 1 :]]  # includes the earlier axes' padding
        for k, end in enumerate((slice(0, before), slice(before + size, None))):
            if mode == "constant":
                band[*[slice(None)] * axis, end] = fill if fills is None else fills[axis, k]
            elif (before, after)[k]:
                sources = np.pad(np.arange(before, before + size), (before, after), mode)[end]
                band[*[slice(None)] * axis, end] = take(band, sources, axis)
    return out


def _widths(given: Any, ndim: int) -> list[shapes.Shape]:
    if type(given) is int:
        return [shapes.as_shape((given, given), "pad")] * ndim
    return [
        shapes.as_shape(pair, "pad") for pair in _pairs(as_tensor(given, "pad"), ndim, "pad_width").tolist()
    ]


def _pairs(given: Tensor, ndim: int, what: str) -> Tensor:
    if not shapes.broadcasts_to(given.shape, (ndim, 2)):
        raise ValueError(f"pad: {what} must be a number, a pair, or {ndim} pairs, not of shape {given.shape}")
    return broadcast_to(given, (ndim, 2))


def meshgrid(*tensors: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of each point of the grid that these vectors span.

    With "xy", the first vector runs along the second axis, as x does in a plot. With "ij", they go in order.

    Examples
    --------
    >>> nbt.meshgrid([1, 2, 3], [10, 20])[0]
    Tensor([[1, 2, 3],
            [1, 2, 3]])
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [
        x.reshape([x.size if k == axis else 1 for k in range(len(axes))])
        for x, axis in zip(as_tensors(tensors, "meshgrid"), axes, strict=True)
    ]
    return tuple(grid.copy() for grid in broadcast_arrays(*lines))
