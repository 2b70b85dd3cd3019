"""Arrays in memory that several processes map.

The memory has no name: `multiprocessing` passes its descriptor, and the system frees it when the last process
that has it closes it or dies. So nothing is left behind, and the size of /dev/shm does not matter.
"""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any, SupportsIndex

import numpy as np

from nbtensor._base.dtypes import Array, DType
from nbtensor._base.memory_map import MemoryMap
from nbtensor._base.shapes import Shape


class SharedBlock(MemoryMap):
    """A writeable mapping that keeps a descriptor, to send to other processes."""

    def __init__(self, descriptor: int, size: int) -> None:
        super().__init__(descriptor, size, writeable=True)
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)

    def sendable(self, array: Array) -> Sendable:
        return Sendable(self, array)


# Keyed by device and inode, so that a process maps each once, and can see which of its arrays overlap.
_blocks: weakref.WeakValueDictionary[tuple[int, int], SharedBlock] = weakref.WeakValueDictionary()


def empty(shape: Shape, dtype: DType) -> Array:
    size = max(1, math.prod(shape) * dtype.itemsize)
    np.empty(size, np.uint8)  # raises if there is too little memory, where a mapping would be killed later
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("nbtensor")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    return np.ndarray(shape, dtype, np.asarray(_mapped(descriptor, size)))


def _mapped(descriptor: int, size: int = 0) -> SharedBlock:
    """Map the file, after resizing it if `size` is given, and close `descriptor`."""
    try:
        if size:
            os.ftruncate(descriptor, size)
        status = os.fstat(descriptor)
        if (block := _blocks.get(key := (status.st_dev, status.st_ino))) is None:
            block = _blocks[key] = SharedBlock(descriptor, status.st_size)
        return block
    finally:
        os.close(descriptor)


class Sendable:
    """Unpickles as its array: over the same memory if `multiprocessing` sent it, and otherwise as a copy."""

    def __init__(self, block: SharedBlock, array: Array) -> None:
        self.block, self.array = block, array

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.array.__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Array:
        return self.array.copy("K")


def _reduce_block(block: SharedBlock) -> tuple[Any, ...]:
    """Pickle remembers the block, so a message carries one descriptor for all its views."""
    return _rebuild_block, (reduction.DupFd(block.descriptor),)


def _rebuild_block(handle: Any) -> SharedBlock:
    return _mapped(handle.detach())


def _reduce_view(sent: Sendable) -> tuple[Any, ...]:
    array = sent.array
    offset = array.ctypes.data - sent.block.address if array.size else 0
    return _rebuild_view, (sent.block, array.shape, array.dtype, offset, array.strides, array.flags.writeable)


def _rebuild_view(
    block: SharedBlock, shape: Shape, dtype: DType, offset: int, strides: Shape, writeable: bool
) -> Array:
    array: Array = np.ndarray(shape, dtype, np.asarray(block), offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


reduction.ForkingPickler.register(SharedBlock, _reduce_block)
reduction.ForkingPickler.register(Sendable, _reduce_view)
