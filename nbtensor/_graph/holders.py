"""Giving real memory to the tensors and saved values that hold abstract arrays, once tracing is abandoned.

A holder is either of those: a `Tensor`, or a `Saved` in an autograd node.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from nbtensor._core.state import storage_of
from nbtensor._core.storage import Saved, Storage
from nbtensor._graph.abstract import AbstractArray
from nbtensor._tensor import Tensor


def live_holders(references: list[weakref.ref[Any]]) -> list[tuple[Any, AbstractArray]]:
    """Return each live holder once, with its abstract array, and drop the dead ones from `references`.

    Holders whose values depend on the parameters of a traced body are left out.
    """
    alive = {id(holder): holder for reference in references if (holder := reference()) is not None}
    references[:] = map(weakref.ref, alive.values())
    pairs = [(holder, holder.array if type(holder) is Saved else holder._array) for holder in alive.values()]
    return [
        (x, array) for x, array in pairs if type(array) is AbstractArray and array.owner.value.scope is None
    ]


def make_concrete(holder: Any, array: AbstractArray, stand_ins: dict[int, Tensor]) -> None:
    """Replace the holder's abstract `array` with a real one, now that its buffer has memory.

    A view of an input also joins that input's storage, so that autograd sees later writes to either.
    """
    data, source = array.real_array(), array.owner.source
    owner: Any = source and source.owner
    storage = None
    if source is not None:
        storage = Storage(True) if type(owner) is np.ndarray else storage_of(owner)
    if type(holder) is Saved:
        holder.array = holder.memory = data
        if storage is not None:
            holder.watch(storage)
        return
    holder._array = data
    if storage is not None and type(owner) is not np.ndarray:
        holder._storage, holder._version = storage, storage.version
        if holder._base is not None and holder._base is stand_ins.get(id(owner)):
            holder._base = owner if owner._base is None else owner._base
    elif storage is not None:
        holder._storage.exposed = True
