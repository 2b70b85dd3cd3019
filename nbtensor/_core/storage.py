"""Knowing whether a value that a derivative needs is still the one that the op saw.

Our own writes count up a version. NumPy's cannot be seen, so memory that NumPy can write is copied
when it is saved, or if it is large, sampled.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base.dtypes import Array

if TYPE_CHECKING:
    from nbtensor._core.node import Node

COPIED_BYTES = 1 << 20  # below this, a copy costs little beside the op
SAMPLES = 509


class Storage:
    """What all the tensors over one piece of memory share."""

    __slots__ = ("exposed", "saved", "version")

    def __init__(self, exposed: bool = False) -> None:
        self.version = 0
        self.exposed = exposed  # NumPy can write it
        self.saved: set[weakref.ref[Saved]] = set()  # values to protect if it becomes exposed

    def expose(self) -> None:
        self.exposed = True
        while self.saved:
            if (saved := self.saved.pop()()) is not None:
                saved.protect()


class Saved:
    """An array that a node keeps for its derivative, and the node that made it."""

    __slots__ = ("__weakref__", "array", "fingerprint", "node", "storage", "version")

    def __init__(self, array: Array, storage: Storage, node: Node | None) -> None:
        self.array, self.storage, self.version, self.node = array, storage, storage.version, node
        self.fingerprint: bytes | None = None
        if storage.exposed:
            self.protect()
        else:
            storage.saved.add(weakref.ref(self, storage.saved.discard))

    def protect(self) -> None:
        if self.array.nbytes < COPIED_BYTES:
            self.array = self.array.copy()
        else:
            self.fingerprint = _fingerprint(self.array)

    def is_intact(self) -> bool:
        if self.storage.version != self.version:
            return False
        return self.fingerprint is None or self.fingerprint == _fingerprint(self.array)


def _fingerprint(array: Array) -> bytes:
    """Both ends, and elements scattered by the golden ratio, which falls in with no row length."""
    spots = (np.arange(SAMPLES) * 0.6180339887498949 % 1 * array.size).astype(np.intp)
    return array.flat[np.append(spots, array.size - 1)].tobytes()
