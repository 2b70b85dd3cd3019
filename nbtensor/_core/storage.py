"""Detecting writes to the values that are saved for a gradient, as PyTorch's version counter does.

Our own writes notify the values that were saved from their storage. Another library's writes cannot be seen,
so memory that is exposed to one is copied when it is saved. If it is large, it gets a fingerprint instead: a
sample of its elements, which the backward pass compares. On a GPU, fingerprints stay there and are compared
there, so that a backward pass waits once and a forward pass not at all.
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
SAMPLES = 509  # elements in a fingerprint: more would catch smaller writes, and cost each saved value more
SPARE_ROOM = 64  # dead references that a storage may gather, beyond as many as it has live ones
OVERLAP_EFFORT = 1000  # steps in NumPy's search for a shared element, after which we assume an overlap
SURVIVES = -1  # as a saved value's `reader`, this means that it is copied before any write

_pruning = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pruning.acquire, after_in_parent=_pruning.release, after_in_child=_pruning.release
    )


class Storage:
    """What all the tensors over one piece of memory share."""

    __slots__ = ("exposed", "room", "saved", "version")

    def __init__(self, exposed: bool = False) -> None:
        self.version = 0
        self.exposed = exposed  # another library can write it
        self.saved: list[ref[Saved]] = []
        self.room = SPARE_ROOM  # the length at which that list is pruned of dead references

    def expose(self) -> None:
        if not self.exposed:
            self.exposed = True
            for saved in self._living():
                saved.protect()

    def before_write(self, target: Array, whole: bool, write: Node | None) -> None:
        """Prepare for a write to `target`: to all of it if `whole`, and otherwise to some of its elements.

        Saved values that the write misses are copied out, so that no later write need look at them. So are
        those that an ancestor of the node `write` has read, as in `x[1:] *= x[:-1]`. The others are marked as
        overwritten, and raise if a gradient needs them.
        """
        self.version += 1
        if not self.saved:
            return
        hit = []
        for saved in self._living():
            is_at_risk = saved.reader != SURVIVES and (whole or saved.memory.size >= target.size)
            if is_at_risk and overlap(saved.memory, target):
                hit.append(saved)
            else:
                saved.copy_out()
        readers = [saved.reader for saved in hit if saved.reader is not None]
        ancestors = write.lineage(min(readers)) if write and readers else set()
        for saved in hit:
            if saved.reader in ancestors:
                saved.copy_out()
            else:
                saved.overwritten = True
        self.saved.clear()

    def prune(self) -> None:
        if not _pruning.locked():
            with _pruning:  # other threads may append meanwhile, but not prune
                seen = self.saved.copy()
                self.saved[: len(seen)] = [reference for reference in seen if reference()]
                self.room = 2 * len(self.saved) + SPARE_ROOM

    def _living(self) -> Iterator[Saved]:
        return (saved for reference in self.saved.copy() if (saved := reference()) is not None)


class Saved:
    """An array that a rule needs. `node` computed it, and `reader` is the number of the node that saved it.

    `memory` is the array in its storage. `array` is the same, or a copy that other libraries cannot write.
    """

    __slots__ = ("__weakref__", "array", "fingerprint", "memory", "node", "overwritten", "reader", "storage")

    def __init__(self, array: Array, storage: Storage, node: Node | None, reader: int | None) -> None:
        self.array = self.memory = array
        self.node, self.reader, self.storage = node, reader, storage
        self.fingerprint: bytes | Array | None = None
        self.overwritten = False
        if storage.exposed or len(storage.saved) >= storage.room:
            self.watch(storage)
        else:  # this is all that `watch` would do
            storage.saved.append(ref(self))
        if type(array) is not np.ndarray and (trace := tracing()) is not None:
            trace.adopt(self)

    def watch(self, storage: Storage) -> None:
        self.storage = storage
        storage.saved.append(ref(self))
        if len(storage.saved) > storage.room:
            storage.prune()
        if storage.exposed:
            self.protect()

    def load(self, cache: dict[Any, Any]) -> Array:
        return self.array

    def protect(self) -> None:
        """Guard against writes by another library."""
        if self.array.nbytes < COPIED_BYTES:
            self.array = duplicate(self.array)
        else:
            self.fingerprint = _fingerprint(self.array)

    def copy_out(self) -> None:
        """Leave the storage, for a copy.

        A copy of fingerprinted memory stays exposed, since it may hold a write that the fingerprint missed.
        """
        self.storage = Storage(self.fingerprint is not None)
        if type(self.fingerprint) is bytes or tracing() is not None:  # else the copy is compared later
            self.overwritten, self.fingerprint = not self.is_intact(), None
        self.array = self.memory = duplicate(self.array) if self.array is self.memory else self.array

    def is_intact(self, postponed: list[Saved] | None = None) -> bool:
        """Whether it is unchanged. A check that would wait for a GPU is added to `postponed` instead."""
        if self.overwritten or self.fingerprint is None:
            return not self.overwritten
        if type(self.fingerprint) is bytes:
            return self.fingerprint == _fingerprint(self.array)
        if postponed is None:
            return are_unchanged([self])
        postponed.append(self)
        return True


def are_unchanged(values: Sequence[Saved]) -> bool:
    """Whether all these fingerprints on GPUs still match. This waits once for each GPU."""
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
    return np.sort(np.append(shapes.sample_positions(SAMPLES, size), size - 1))


def _fingerprint(array: Array) -> bytes | Array:
    if type(array) is not np.ndarray:
        return kernels_for(array.device).fingerprint.taken(array, _sampled)
    return (array.reshape(-1) if array.flags.c_contiguous else array.flat)[_sampled(array.size)].tobytes()
