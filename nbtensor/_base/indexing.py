"""NumPy's index syntax, split into its basic part, which gives a view, and its advanced indices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array
from nbtensor._base.shapes import Shape

VALID = "integers, slices, ..., None, and integer or boolean arrays"
INDEX_ERRORS = (IndexError, OverflowError, TypeError, ValueError)  # raised for a bad key or value
BASIC = frozenset({int, slice, type(None), type(...), np.int64, np.int32})  # the items that give a view
_BOUNDS = frozenset({int, type(None), np.int64, np.int32})
_ARRAYS: Any = (np.ndarray, DeviceArray)


class AdvancedIndex(NamedTuple):
    """An advanced index: an integer array, or a mask of any number of axes."""

    array: Array
    item: int  # its position in the key
    axis: int  # the first axis of the indexed array that it applies to


class ParsedIndex(NamedTuple):
    """`x[key]` is `x[view].transpose(order)`, with `picks` applied to its axes from `axis` on."""

    view: tuple[Any, ...]
    order: Shape = ()
    axis: int = 0
    picks: tuple[AdvancedIndex, ...] = ()


def is_constant(items: Sequence[Any]) -> bool:
    """Whether all the items are basic, and no slice has a mutable bound, such as a 0-d array."""
    for item in items:
        if type(item) is slice:
            if not _BOUNDS.issuperset((type(item.start), type(item.stop), type(item.step))):
                return False
        elif type(item) not in BASIC:
            return False
    return True


def as_index(item: Any, op: str) -> Array:
    """`item` as an integer or boolean array. An empty list counts as integers."""
    array: Any = item if isinstance(item, DeviceArray) else np.asarray(item)
    if not array.size and isinstance(item, list | tuple | range):
        return array.astype(np.int64)
    if array.dtype.kind not in "iub":
        given = f"an array of {array.dtype}" if array.ndim or isinstance(item, np.ndarray) else repr(item)
        raise IndexError(f"{op}: indices must be {VALID}, not {given}")
    if type(array) is np.ndarray and not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def parse(key: Sequence[Any], shape: Shape, op: str) -> ParsedIndex:
    """Split and check `key`. The values in its arrays are not checked against their bounds."""
    items = [_classified(item, op) for item in key]
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError(f"{op}: an index can have only one ellipsis")
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"{op}: too many indices: {used} for shape {shape}")

    view: list[Any] = []
    picks: list[AdvancedIndex] = []
    picked: list[int] = []  # the axes of the view that they address
    places: list[int] = []  # where they, and plain integers, stand in the key
    axis = ndim = 0  # reached so far, in the array and in the view
    for place, item in enumerate(items):
        span = len(shape) - used if item is ... else _axes_used(item)
        if type(item) is int:
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(
                    f"{op}: index {item} is out of bounds for axis {axis} with size {shape[axis]}"
                )
            view.append(item)
            places.append(place)
        elif isinstance(item, _ARRAYS):
            pairs = zip(item.shape, shape[axis:], strict=False)
            if item.dtype.kind == "b" and any(own not in (size, 0) for own, size in pairs):
                raise IndexError(
                    f"{op}: a mask of shape {item.shape} does not match {shape} from axis {axis}"
                )
            view += [slice(None)] * span or [None]  # a 0-d mask picks from a new axis
            picks.append(AdvancedIndex(item if span else item.reshape(1), place, axis))
            picked += range(ndim, ndim + max(span, 1))
            places.append(place)
            ndim += max(span, 1)
        else:
            view.append(item)
            ndim += 1 if item is None else span
        axis += span
    if not ellipses:
        view.append(...)  # which makes even a single element a view
        ndim += len(shape) - used
    if not picks:
        return ParsedIndex(tuple(view))
    if places[-1] - places[0] == len(places) - 1:  # adjacent indices leave their result in place
        return ParsedIndex(tuple(view), tuple(range(ndim)), picked[0], tuple(picks))
    rest = [k for k in range(ndim) if k not in picked]
    return ParsedIndex(tuple(view), (*picked, *rest), 0, tuple(picks))


def gathered_shape(shape: Shape, axis: int, index_shapes: Sequence[Shape], op: str = "index") -> Shape:
    """The shape of the result of advanced indexing, where the indices apply to the axes from `axis` on."""
    try:
        picked = shapes.broadcast(op, *index_shapes)
    except ValueError:
        listed = " and ".join(map(str, index_shapes))
        raise IndexError(f"{op}: cannot broadcast indices of shapes {listed} together") from None
    return (*shape[:axis], *picked, *shape[axis + len(index_shapes) :])


def _classified(item: Any, op: str) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if type(item) is slice:  # a bound that is an array could change before the gradient needs it
        bounds = item.start, item.stop, item.step
        return slice(*[operator.index(bound) if hasattr(bound, "__index__") else bound for bound in bounds])
    if not isinstance(item, bool | np.bool_ | np.ndarray) and hasattr(item, "__index__"):
        return operator.index(item)
    return as_index(item, op)


def _axes_used(item: Any) -> int:
    if isinstance(item, _ARRAYS) and item.dtype.kind == "b":
        return item.ndim
    return 0 if item is None or item is ... else 1
