"""A caching allocator for results. Large blocks are reused, since page faults cost as much as an addition.

The pool keeps a list of the blocks that it handed out most recently, and uses reference counts in place of
finalizers, which cost more. Every view of a block refers to it, so a block that only the pool refers to is
idle, and a block that the pool evicts is freed with its last view. A thread owns a block if its view is the
only one, so no lock is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from sys import getrefcount
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbtensor._runtime.recorders import recorder, recorders

POOLED_BYTES = 1 << 17  # the smallest pooled size; from about here, malloc may map fresh pages
CAPACITY = 1 << 30  # the most bytes in the pool's list, and so the most that can be idle
MAX_BLOCKS = 64  # the most blocks in the list, which bounds the linear search
SLACK = 1.25  # how much larger than the request a reused block may be
ALIGNMENT = 64  # in bytes: a cache line, and the widest vector

Result = TypeVar("Result")


class _PooledBlock:
    __slots__ = ("memory", "offset", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory: NDArray[np.uint8] = np.empty(size + ALIGNMENT, np.uint8)
        self.offset = -self.memory.ctypes.data % ALIGNMENT  # of the first aligned byte

    def references(self) -> int:
        return getrefcount(self.memory)


_IDLE = _PooledBlock(0).references()  # the reference count of a block that has no view
_blocks: list[_PooledBlock] = []  # most recently used first, since that is likeliest to be in cache


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialized array in C order."""
    if recorders and (recording := recorder()):
        return recording.empty(shape, dtype)
    size = prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return np.empty(shape, dtype)
    array = _reuse(shape, dtype, size)
    return _allocate(shape, dtype, size) if array is None else array


def reclaiming(function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """Call `function`. If memory runs out, free the idle blocks and call it once more.

    Large allocations that do not come from `empty` go through this. `function` must be safe to repeat.
    """
    try:
        return function(*arguments, **options)
    except MemoryError:
        release()
    # Retry outside the handler, whose traceback keeps the first attempt's arrays alive.
    return function(*arguments, **options)


def release() -> None:
    """Free the idle blocks."""
    _blocks.clear()


def idle_bytes() -> int:
    """The total size of the blocks that are waiting to be reused."""
    return sum(block.size for block in _blocks.copy() if block.references() == _IDLE)


def _reuse(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any] | None:
    """Return an array over an idle block of a suitable size, or None if there is none."""
    for block in _blocks:
        if getrefcount(block.memory) == _IDLE and size <= block.size <= size * SLACK:
            array: NDArray[Any] = np.ndarray(shape, dtype, block.memory, block.offset)
            if getrefcount(block.memory) == _IDLE + 1:  # else another thread has found it too
                try:  # noqa: SIM105, as `suppress` would double the cost of this function
                    _blocks.remove(block)
                except ValueError:  # another thread has evicted it
                    pass
                _blocks.insert(0, block)
                return array
    return None


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    if size <= CAPACITY:
        _make_room(size)
    block = reclaiming(_PooledBlock, size)
    array: NDArray[Any] = np.ndarray(shape, dtype, block.memory, block.offset)
    if size <= CAPACITY:
        _blocks.insert(0, block)  # only now that it has a view, so no other thread finds it idle
    return array


def _make_room(size: int) -> None:
    """Evict the least recently used blocks, until a new one of `size` bytes fits."""
    for count, block in enumerate(_blocks):
        size += block.size
        if count + 2 > MAX_BLOCKS or size > CAPACITY:
            del _blocks[count:]
            return
