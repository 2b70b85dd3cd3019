"""The guard that no array which a replay writes shares memory with another array that it uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._ops.history import address
from nbtensor._runtime import executor

MIN_NATIVE_ARRAYS = 16  # from this many arrays on, native code fetches their addresses faster than Python

# The lowest and highest offsets from an array's address, its itemsize, and whether it is written.
Extent: TypeAlias = tuple[int, int, int, bool]


def overlap_test(spans: Sequence[Extent], on_host: bool) -> Callable[..., bool]:
    """Return a function of arrays with these extents, which says whether a written one overlaps another."""
    if len(spans) < MIN_NATIVE_ARRAYS or not on_host:
        return lambda *arrays: _overlap(map(address, arrays), spans)
    first, stop = executor.FREE_SLOTS, executor.FREE_SLOTS + len(spans)
    bind, passed = executor.runner(range(first, stop), []), b""

    def test(*arrays: Array) -> bool:
        """A model's arrays seldom move, so the addresses that last passed are remembered."""
        nonlocal passed
        bind(frame := np.empty(stop, int64), executor.SERIAL, *arrays)
        if (addresses := frame[first:].tobytes()) != passed and _overlap(frame[first:].tolist(), spans):
            return True
        passed = addresses
        return False

    return test


def _overlap(addresses: Iterable[int], spans: Sequence[Extent]) -> bool:
    pairs = zip(addresses, spans, strict=True)
    end = end_of_written = 0
    for start, stop, is_written in sorted(
        [(at + low, at + high + size, flag) for at, (low, high, size, flag) in pairs]
    ):
        if start < (end if is_written else end_of_written):
            return True
        end, end_of_written = max(end, stop), stop if is_written else end_of_written
    return False
