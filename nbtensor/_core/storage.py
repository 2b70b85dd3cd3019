"""Knowing whether a value that a derivative needs is still the one that the op saw.

Our own writes announce themselves to the values saved from their storage. NumPy's cannot be seen, so
memory that NumPy can write is copied when it is saved, or if it is large, sampled. On a GPU, the samples
stay there and are compared there, so that a backward pass waits once and a forward pass not at all.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np
from numpy.exceptions import TooHardError

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._core.targets import duplicate, kernels_for
from nbtensor._core.tracing import tracing

if TYPE_CHECKING:
    from nbtensor._core.node import Node

COPIED_BYTES = 1 << 20  # below this, a copy costs little beside the op
SAMPLES = 509
SPARE_ROOM = 64
OVERLAP_EFFORT = 1000  # steps in the search for a shared element, after which there is taken to be one
SURVIVES = -1  # as the reader of a saved value: any write first moves it to memory of its own

_tidying = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_tidying.acquire, after_in_parent=_tidying.release, after_in_child=_tidying.release
    )


class Storage:
    """What all the tensors over one piece of memory share."""

    __slots__ = ("exposed", "room", "saved", "version")

    def __init__(self, exposed: bool = False) -> None:
        self.version = 0
        self.exposed = exposed  # another library can write it
        self.saved: list[ref[Saved]] = []
        self.room = SPARE_ROOM  # in that list, before it is cleared of the dead

    def expose(self) -> None:
        if not self.exposed:
            self.exposed = True
            for saved in self._living():
                saved.protect()

    def announce(self, target: Array, whole: bool, write: Node | None) -> None:
        """Count a write that is about to change the `whole` of `target`, or some of it.

        Saved values that it misses move to memory of their own, so that no later write need look at them.
        So do those that the ops leading to a recorded `write` have read. The others are lost.
        """
        self.version += 1
        if not self.saved:
            return
        struck = []
        for saved in self._living():
            is_at_risk = saved.reader != SURVIVES and (whole or saved.memory.size >= target.size)
            if is_at_risk and overlap(saved.memory, target):
                struck.append(saved)
            else:
                saved.move_out()
        readers = [saved.reader for saved in struck if saved.reader is not None]
        leading = write.lineage(min(readers)) if write and readers else set()
        for saved in struck:
            if saved.reader in leading:
                saved.move_out()
            else:
                saved.overwritten = True
        self.saved.clear()

    def tidy(self) -> None:
        if not _tidying.locked():
            with _tidying:  # other threads may append meanwhile, but not tidy
                seen = self.saved.copy()
                self.saved[: len(seen)] = [reference for reference in seen if reference()]
                self.room = 2 * len(self.saved) + SPARE_ROOM

    def _living(self) -> Iterator[Saved]:
        return (saved for reference in self.saved.copy() if (saved := reference()) is not None)


class Saved:
    """An array kept for a derivative, the node that made it, and the number of the one that read it."""

    __slots__ = ("__weakref__", "array", "fingerprint", "memory", "node", "overwritten", "reader", "storage")

    def __init__(self, array: Array, storage: Storage, node: Node | None, reader: int | None) -> None:
        self.array = self.memory = array
        self.node, self.reader, self.storage = node, reader, storage
        self.fingerprint: bytes | Array | None = None
        self.overwritten = False
        if storage.exposed or len(storage.saved) >= storage.room:
            self.watch(storage)
        else:  # which is all that `watch` would do
            storage.saved.append(ref(self))
        if type(array) is not np.ndarray and (trace := tracing()) is not None:
            trace.adopt(self)

    def watch(self, storage: Storage) -> None:
        self.storage = storage
        storage.saved.append(ref(self))
        if len(storage.saved) > storage.room:
            storage.tidy()
        if storage.exposed:
            self.protect()

    def load(self, cache: dict[Any, Any]) -> Array:
        return self.array

    def protect(self) -> None:
        if self.array.nbytes < COPIED_BYTES:
            self.array = duplicate(self.array)
        else:
            self.fingerprint = _fingerprint(self.array)

    def move_out(self) -> None:
        """A copy of sampled memory stays exposed: it may hold a write that the samples have missed."""
        self.storage = Storage(self.fingerprint is not None)
        if type(self.fingerprint) is bytes or tracing() is not None:  # else the copy is compared later
            self.overwritten, self.fingerprint = not self.is_intact(), None
        self.array = self.memory = duplicate(self.array) if self.array is self.memory else self.array

    def is_intact(self, postponed: list[Saved] | None = None) -> bool:
        """If finding out would wait for a GPU, it joins any list of the `postponed`, for `are_unchanged`."""
        if self.overwritten or self.fingerprint is None:
            return not self.overwritten
        if type(self.fingerprint) is bytes:
            return self.fingerprint == _fingerprint(self.array)
        if postponed is None:
            return are_unchanged([self])
        postponed.append(self)
        return True


def are_unchanged(values: Sequence[Saved]) -> bool:
    """For values whose samples are on GPUs. This waits once for each GPU."""
    by_device: dict[str, list[Any]] = {}
    for saved in dict.fromkeys(values):
        by_device.setdefault(saved.array.device, []).append((saved.array, saved.fingerprint))
    return all(
        kernels_for(device).fingerprint.all_match(pairs, _sampled) for device, pairs in by_device.items()
    )


def owner_of(array: Any) -> Any:
    """The object whose memory `array` views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


def overlap(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except TooHardError:
        return True


@functools.lru_cache(maxsize=64)
def _sampled(size: int) -> Array:
    return np.sort(np.append(shapes.scattered(SAMPLES, size), size - 1))


def _fingerprint(array: Array) -> bytes | Array:
    if type(array) is not np.ndarray:
        return kernels_for(array.device).fingerprint.taken(array, _sampled)
    return (array.reshape(-1) if array.flags.c_contiguous else array.flat)[_sampled(array.size)].tobytes()
