"""Memory for results. Large blocks are reused, because faulting in fresh pages costs as much as an add.

The pool remembers the blocks that it handed out last. Every view of a block refers to it, so one that
only the pool refers to is idle, and one that the pool forgets is freed with its last view. A finalizer
could say the same, at a greater cost. Each step on the pool is one dict operation, so it needs no lock.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nbtensor._runtime.recorders import recorder, recorders

POOLED_BYTES = 1 << 17  # from here on, malloc may take fresh pages from the system
CAPACITY = 1 << 30  # bytes remembered, and so the most that can be idle
MAX_BLOCKS = 64  # blocks remembered, which bounds the search for one
SLACK = 1.25  # how much larger than the request a reused block may be
ALIGNMENT = 64

Result = TypeVar("Result")


class _Block(NamedTuple):
    size: int
    memory: NDArray[np.uint8]
    offset: int  # of the first aligned byte

    def references(self) -> int:
        return sys.getrefcount(self.memory)


_IDLE = _Block(0, np.empty(0, np.uint8), 0).references()
_blocks: dict[int, _Block] = {}  # by id, with the latest last


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised C-ordered array."""
    if recorders and (recording := recorder()):
        return recording.empty(shape, dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _reuse(size) or _allocate(size)
    array: NDArray[Any] = np.ndarray(shape, dtype, block.memory, block.offset)
    if block.size <= CAPACITY:
        _blocks[id(block)] = block  # only now that it has a view, so no other thread finds it idle
    return array


def reclaiming(function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
    """Call `function`. If memory runs out, free the idle blocks and call it once more.

    Large allocations that do not come from `empty` go through this. `function` must be safe to repeat.
    """
    try:
        return function(*arguments, **options)
    except MemoryError:
        release()
    return function(
        *arguments, **options
    )  # outside the handler, whose traceback holds the first try's arrays


def release() -> None:
    """Free the blocks that wait for reuse."""
    _blocks.clear()


def idle_bytes() -> int:
    """How much memory waits for reuse."""
    return sum(block.size for block in _blocks.copy().values() if block.references() == _IDLE)


def _reuse(size: int) -> _Block | None:
    """Take an idle block out of the pool. The latest is likeliest to be in cache."""
    most = size * SLACK
    for block in reversed(_blocks.copy().values()):
        if size <= block.size <= most and block.references() == _IDLE:
            taken = _blocks.pop(id(block), None)
            if taken and taken.references() == _IDLE:  # another thread may have used it meanwhile
                return taken
    return None


def _allocate(size: int) -> _Block:
    if size <= CAPACITY:
        _make_room(size)
    memory: NDArray[Any] = reclaiming(np.empty, size + ALIGNMENT, np.uint8)
    return _Block(size, memory, -memory.ctypes.data % ALIGNMENT)


def _make_room(size: int) -> None:
    """Forget the oldest blocks, until one of `size` fits."""
    for count, block in enumerate(reversed(_blocks.copy().values()), 2):
        size += block.size
        if count > MAX_BLOCKS or size > CAPACITY:
            _blocks.pop(id(block), None)
