"""`x[key]` and `x[key] = value`, with their fast paths.

On the CPU, with no trace or observer, NumPy itself handles the common keys. Any other key, and any that NumPy
refuses, falls back to the general function, which parses it and reports errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import indexing, shapes
from nbtensor._base.devices import CPU
from nbtensor._base.dtypes import WEAK, Array
from nbtensor._base.indexing import BASIC, INDEX_ERRORS
from nbtensor._base.quiet import quiet
from nbtensor._core.apply import node_for
from nbtensor._core.mode import current_mode
from nbtensor._core.state import TensorLike, TensorState, storage_of, untraced, untraced_view
from nbtensor._kernels import cpu
from nbtensor._kernels.cpu import tuning
from nbtensor._ops import index, write
from nbtensor._ops.history import same_elements

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_ELLIPSIS = (...,)  # appended to a key, it makes NumPy return a view even of a single element
_BASIC_BUT_ELLIPSIS = BASIC - {type(...)}


def getitem(x: Tensor, key: Any, /) -> Tensor:
    """Index as NumPy does. Integers and slices give views; integer arrays and masks give copies."""
    trace, watching, recording = current_mode()
    if not (trace or watching) and x._device is CPU:
        items = key if type(key) is tuple else (key,)
        for item in items:
            if type(item) not in _BASIC_BUT_ELLIPSIS:
                basic = items if item is ... and BASIC.issuperset(map(type, items)) else None
                break
        else:
            basic = items + _ELLIPSIS
        may_track = recording and (x._node is not None or (x._base is not None and x._base._node is not None))
        try:
            if basic is None:
                if not may_track and (data := _try_advanced_index(x._array, items)) is not None:
                    return untraced(data)
            elif not may_track:
                return untraced_view(x, x._array[basic], recording)
            elif indexing.is_constant(basic):
                view = untraced_view(x, x._array[basic], True)
                view._node = node_for(index.SLICE, view, (x,), {"key": basic})
                return view
        except INDEX_ERRORS:
            pass
    elif trace and (result := trace.getitem(x, key)) is not None:
        return result
    return index.getitem(x, key)


def _try_advanced_index(a: Array, items: tuple[Any, ...]) -> Array | None:
    """Index by one small array or mask, or by 0-d tensors among basic items. Return None for other keys."""
    key: Any = []
    for item in items:
        if type(item) in _BASIC_BUT_ELLIPSIS:
            key.append(item)
        elif not isinstance(item, TensorState) or item._device is not CPU:
            return None
        elif (pick := item._array).ndim:
            if (kind := pick.dtype.kind) == "b":
                is_small = pick.shape == a.shape and a.size < tuning.small_size
            else:  # NumPy would take a huge unsigned index for a negative one
                is_index = kind == "i" or (kind == "u" and pick.itemsize < 8)
                is_small = is_index and pick.size * a.size < tuning.small_size * len(a)
            return a[pick] if is_small and len(items) == 1 else None
        elif pick.dtype.kind in "iu":
            key.append(int(pick))
        else:
            return None
    view = a[*key, ...]
    return view.copy() if view.size < tuning.small_size else None


def setitem(x: Tensor, key: Any, value: TensorLike, /) -> None:
    """Assign as NumPy does. Where an index repeats, the last value wins."""
    trace, watching, _ = current_mode()
    source: Any = value
    other: Any = value if isinstance(value, TensorState) else x
    storage = x._storage or storage_of(x)
    if not (
        trace
        or watching
        or not (x._device is CPU and other._device is CPU and x._node is None and other._node is None)
        or (x._base is not None and x._base._node is not None)
        or (other._base is not None and other._base._node is not None)
        or storage.saved  # saved values must not be notified of a write before it has been checked
    ):
        a = x._array
        items = key if type(key) is tuple else (key,)
        for item in items:
            if type(item) not in _BASIC_BUT_ELLIPSIS:
                basic = items if item is ... and BASIC.issuperset(map(type, items)) else None
                break
        else:
            basic = items + _ELLIPSIS
        storage.version += 1
        try:
            source = source._array if other is value else _number(value, a.dtype)
            if source is None:
                pass
            elif basic is None:
                if _try_masked_assign(a, key, source):
                    return
            elif (
                (target := a[basic]).size < tuning.small_size
                and source.dtype is a.dtype
                and (not source.ndim or other._storage is None or source.strides == target.strides)
            ):  # NumPy can be wrong where arrays with unequal strides overlap
                target[...] = source
                return
            elif _try_assign(target, source, other._storage is not None):
                return
        except INDEX_ERRORS:
            pass
        storage.version -= 1
    elif trace and trace.setitem(x, key, value):
        return
    write.setitem(x, key, value)


def _number(value: Any, dtype: np.dtype[Any]) -> Array | None:
    if type(value) in WEAK:
        return quiet().run(np.array, value, dtype)
    return np.asarray(value) if type(value) is dtype.type else None


def _try_assign(target: Array, source: Array, may_overlap: bool) -> bool:
    """Try `target[...] = source`. Return False if that needs a large copy, or would be an error."""
    if not target.flags.writeable or (source.dtype.kind == "c" and target.dtype.kind != "c"):
        return False
    if source.shape != target.shape and not shapes.broadcasts_to(source.shape, target.shape):
        return False
    if may_overlap and np.may_share_memory(source, target):
        if target.size >= tuning.small_size:
            return same_elements(source, target)  # as at the end of `x[i] += y`
        source = source.copy()
    cpu.elementwise.assign(target, source)
    return True


def _try_masked_assign(a: Array, key: Any, source: Array) -> bool:
    """Try `a[key] = source` for a full mask. Return False if a kernel is quicker, or memory overlaps."""
    if not isinstance(key, TensorState) or key._device is not CPU or source.dtype is not a.dtype:
        return False
    mask = key._array
    if (
        mask.dtype.kind != "b"
        or mask.shape != a.shape
        or not (source.ndim == 1 or a.size < tuning.small_size)
    ):
        return False
    if np.may_share_memory(a, source) or np.may_share_memory(a, mask):
        return False
    a[mask] = source
    return True
