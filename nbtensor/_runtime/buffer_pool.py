"""Memory for results. Large blocks are reused, because faulting in fresh pages costs as much as an add.

NumPy keeps a lease alive as the base of every view of its block, and only the lease's end returns
the block. Each step on the pool is one dict operation, so it needs no lock, even in a finalizer.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

POOLED_BYTES = 1 << 17  # from here on, malloc may take fresh pages from the system
CAPACITY = 1 << 30  # idle bytes kept; the blocks idle for longest go first
MAX_BLOCKS = 64  # idle blocks kept, which bounds the search for one
SLACK = 1.25  # how much larger than the request a reused block may be
ALIGNMENT = 64

_idle: dict[int, NDArray[np.uint8]] = {}  # by aligned address


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An uninitialised C-ordered array."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return np.empty(shape, dtype)
    address, block = _reuse(size + ALIGNMENT) or _allocate(size + ALIGNMENT)
    array = np.asarray(_Lease(address, block, shape, dtype))
    return array if array.dtype is dtype else array.view(dtype)  # the interface cannot name bfloat16


def release() -> None:
    """Free the blocks that wait for reuse."""
    _idle.clear()


def idle_bytes() -> int:
    """How much memory waits for reuse."""
    return sum(map(len, _idle.copy().values()))


def _reuse(size: int) -> tuple[int, NDArray[np.uint8]] | None:
    for address, block in reversed(_idle.copy().items()):  # the latest is likeliest to be in cache
        if size <= len(block) <= size * SLACK and _idle.pop(address, None) is block:
            return address, block
    return None


def _allocate(size: int) -> tuple[int, NDArray[np.uint8]]:
    try:
        block = np.empty(size, np.uint8)
    except MemoryError:
        release()
        block = np.empty(size, np.uint8)
    start = block.ctypes.data
    return start + -start % ALIGNMENT, block


def _give_back(address: int, block: NDArray[np.uint8]) -> None:
    if len(block) > CAPACITY:
        return
    _idle[address] = block
    while len(_idle) > MAX_BLOCKS or idle_bytes() > CAPACITY:
        _idle.pop(next(iter(_idle.copy()), 0), None)


class _Lease:
    __slots__ = ("__array_interface__", "_held")

    def __init__(
        self, address: int, block: NDArray[np.uint8], shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._held = address, block
        self.__array_interface__ = {
            "data": (address, False),
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }

    def __reduce__(self) -> Any:
        raise TypeError("a lease on pooled memory cannot be copied")

    def __del__(self) -> None:
        if _idle is not None and hasattr(self, "_held"):  # not at shutdown, or after an interrupt
            _give_back(*self._held)
