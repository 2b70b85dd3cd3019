"""Copying an array's bytes in chunks, for writing to a file."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from nbtensor._base.dtypes import Array, uint8
from nbtensor._core import targets

CHUNK_BYTES = 1 << 20  # stays in cache from the copy to the write; smaller chunks cost more calls


def chunks_of(array: Array) -> Iterator[memoryview]:
    """Yield copies of the bytes in C order, so no other thread can change a chunk after its checksum."""
    return _split(targets.on_host(array))


def _split(array: Array) -> Iterator[memoryview]:
    if array.nbytes <= CHUNK_BYTES:
        yield np.array(array, order="C").reshape(-1).view(uint8).data
    elif rows := CHUNK_BYTES // array[:1].nbytes:
        for start in range(0, len(array), rows):
            yield from _split(array[start : start + rows])
    else:
        for row in array:
            yield from _split(row)
