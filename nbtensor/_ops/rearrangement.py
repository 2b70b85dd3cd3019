"""NumPy's functions that pick, insert or reorder elements. NumPy dispatches to them, and none is public."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes, shapes
from nbtensor._core.apply import check, raiser
from nbtensor._core.state import TensorLike, TensorState, as_tensor, as_tensors
from nbtensor._ops.comparison import isnan
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import arange, zeros
from nbtensor._ops.diagonals import diag
from nbtensor._ops.index import nonzero, take, take_along_axis
from nbtensor._ops.join import concat, stack
from nbtensor._ops.sort import sort
from nbtensor._ops.unique import unique_all
from nbtensor._ops.views import broadcast_arrays, expand_dims, flatten_if_no_axis, moveaxis

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _on_host(key: Any) -> Any:
    return np.asarray(key.to("cpu")) if isinstance(key, TensorState) else key  # type: ignore[attr-defined]


def delete(x: TensorLike, key: Any, /, axis: int | None = None) -> Tensor:
    x, axis = flatten_if_no_axis(x, axis, "delete")
    return take(x, np.delete(np.arange(x.shape[axis]), _on_host(key)), axis)


def insert(x: TensorLike, key: Any, values: TensorLike, /, axis: int | None = None) -> Tensor:
    """Let NumPy insert flat indices and then gather, since how `values` broadcasts depends on `key`."""
    x, values = as_tensors((x, values), "insert")
    old, new = np.arange(x.size).reshape(x.shape), x.size + np.arange(values.size).reshape(values.shape)
    both = concat([x, convert(values, x.dtype, None, None, False, "insert")], None)
    return take(both, np.insert(old, _on_host(key), new, axis))


def resize(x: TensorLike, /, new_shape: int | Sequence[int]) -> Tensor:
    x, shape = as_tensor(x, "resize"), shapes.as_shape(new_shape, "resize")
    if not x.size:
        return zeros(shape, x.dtype, device=x.device)
    return take(x, arange(math.prod(shape), device=x.device).reshape(shape) % x.size)


def compress(condition: TensorLike, x: TensorLike, /, axis: int | None = None) -> Tensor:
    condition, x = as_tensors((condition, x), "compress")
    if condition.ndim != 1:
        raise ValueError(f"compress: the condition must be a vector, not of shape {condition.shape}")
    return take(x, nonzero(condition)[0], axis)


def extract(condition: TensorLike, x: TensorLike, /) -> Tensor:
    condition, x = as_tensors((condition, x), "extract")
    return compress(condition.reshape(-1), x)


def choose(index: TensorLike, choices: Sequence[TensorLike], /, mode: str = "raise") -> Tensor:
    index, *options = broadcast_arrays(index, *choices)
    if index.dtype.kind not in "biu":
        raise TypeError(f"choose: the indices must be integers, not {index.dtype}")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"choose: mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    kinds = [type(v) if type(v) in dtypes.WEAK else x.dtype for v, x in zip(choices, options, strict=True)]
    index, count = index.astype(dtypes.int64), len(options)
    table = stack(options).astype(dtypes.promoted(*kinds))
    if mode == "raise":
        check(
            (index < 0) | (index >= count),
            raiser(ValueError, f"choose: indices must be from 0 to {count - 1}"),
        )
    return take_along_axis(table, (index % count if mode == "wrap" else index.clip(0, count - 1))[None], 0)[0]


def partition(x: TensorLike, /, kth: int | Sequence[int], axis: int | None = -1) -> Tensor:
    """Sort in full, which is a valid partition for every `kth`."""
    x, axis = flatten_if_no_axis(x, axis, "partition")
    if not all(-x.shape[axis] <= k < x.shape[axis] for k in shapes.as_ints(kth, "kth", "partition")):
        raise ValueError(f"partition: kth {kth} is out of bounds for {x.shape[axis]} elements")
    return sort(x, axis)


def unique(
    x: TensorLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    values, indices, inverse, counts = unique_all(x)
    if equal_nan and (nans := isnan(values).sum().item()) > 1:
        dtypes.require_real(values.dtype, "unique with NaN")
        kept = len(values) - nans + 1
        values, indices, counts = values[:kept], indices[:kept], counts[:kept]
        inverse = inverse.clip(max=kept - 1)
        counts[-1] = nans
    extras = [*itertools.compress((indices, inverse, counts), (return_index, return_inverse, return_counts))]
    return (values, *extras) if extras else values


def union1d(x: TensorLike, y: TensorLike, /) -> Tensor:
    return unique(concat([x, y], None))


def trim_zeros(x: TensorLike, /, trim: str = "fb") -> Tensor:
    x, ends = as_tensor(x, "trim_zeros"), trim.lower()
    if x.ndim != 1 or ends not in ("f", "b", "fb", "bf"):
        raise ValueError(
            f"trim_zeros: needs a vector, and a trim of 'f', 'b' or 'fb', not shape {x.shape} and {trim!r}"
        )
    (kept,) = nonzero(x)
    if not kept.size:
        return x[:0]
    start = kept[0].item() if "f" in ends else None
    stop = kept[-1].item() + 1 if "b" in ends else None
    return x[start:stop]


def rollaxis(x: TensorLike, /, axis: int, start: int = 0) -> Tensor:
    x = as_tensor(x, "rollaxis")
    axis = shapes.as_axis(axis, x.ndim, "rollaxis")
    start = start if start == x.ndim else shapes.as_axis(start, x.ndim, "rollaxis")
    return moveaxis(x, axis, start - 1 if axis < start else start)


def diagflat(x: TensorLike, /, k: int = 0) -> Tensor:
    return diag(as_tensor(x, "diagflat").reshape(-1), k)


def piecewise(
    x: TensorLike, conditions: Any, functions: Sequence[Any], /, *extra: Any, **options: Any
) -> Tensor:
    """Call each function on its own elements only. One extra function takes those that no condition picks."""
    x = as_tensor(x, "piecewise")
    masks = as_tensor(conditions, "piecewise", x.device).astype(bool)
    masks = masks[None] if masks.ndim == x.ndim else masks
    if masks.shape[1:] != x.shape or len(functions) - len(masks) not in (0, 1):
        raise ValueError(
            f"piecewise: needs conditions of shape {x.shape}, and as many functions or one more, but got "
            f"conditions that stack to {masks.shape} and {len(functions)} functions"
        )
    out = zeros(x.shape, x.dtype, device=x.device)
    for mask, function in zip([*masks, ~masks.any(0)], functions, strict=False):
        if not callable(function):
            out[mask] = function
        elif (own := x[mask]).size:
            out[mask] = function(own, *extra, **options)
    return out


def apply_along_axis(
    function: Callable[..., Any], axis: int, x: TensorLike, /, *extra: Any, **options: Any
) -> Tensor:
    x, axis = flatten_if_no_axis(x, shapes.as_int(axis, "axis", "apply_along_axis"), "apply_along_axis")
    lines = moveaxis(x, axis, -1)
    result = stack([function(lines[index], *extra, **options) for index in np.ndindex(lines.shape[:-1])])
    result, added = result.reshape(lines.shape[:-1] + result.shape[1:]), result.ndim - 1
    return moveaxis(result, range(-added, 0), range(axis, axis + added))


def apply_over_axes(function: Callable[..., Any], x: TensorLike, /, axes: int | Sequence[int]) -> Tensor:
    x = as_tensor(x, "apply_over_axes")
    for given in shapes.as_ints(axes, "axis", "apply_over_axes"):
        axis = shapes.as_axis(given, x.ndim, "apply_over_axes")
        result = function(x, axis)
        if x.ndim - result.ndim not in (0, 1):
            raise ValueError(
                f"apply_over_axes: the function gave shape {result.shape} for {x.shape}; "
                "it must keep all the axes, or drop one"
            )
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return as_tensor(x, "apply_over_axes")
