"""Static memory planning: a program's intermediates share one block, wherever their lifetimes allow."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from nbtensor._kernels.scalar.nest import Memory

ALIGNMENT, GPU_ALIGNMENT = 64, 256


def plan_offsets(
    uses: Sequence[Sequence[Memory]], start: int, alignment: int
) -> tuple[dict[Memory, int], int]:
    """Return each memory's offset in bytes, from `start` on, and the size of the block.

    `uses` lists the memories of each step. Allocation is first fit, and a memory is freed after its last use.
    """
    last_uses = {memory: k for k, used in enumerate(uses) for memory in used}
    offsets: dict[Memory, int] = {}
    gaps: list[tuple[int, int]] = []  # the free ranges, as sorted pairs of a start and a stop
    end = _round_up(start, alignment)
    for k, used in enumerate(uses):
        for memory in (memory for memory in used if memory not in offsets):
            size = _round_up(memory.nbytes, alignment)
            fitting = (n for n, (low, high) in enumerate(gaps) if high - low >= size or high == end)
            if (n := next(fitting, None)) is None:
                offsets[memory], end = end, end + size
            else:
                low, high = gaps[n]
                offsets[memory], end = low, max(end, low + size)
                gaps[n : n + 1] = [(low + size, high)] if low + size < high else []
        for memory in dict.fromkeys(used):
            if last_uses[memory] == k:
                _free(gaps, offsets[memory], offsets[memory] + _round_up(memory.nbytes, alignment))
    return offsets, end


def _round_up(size: int, alignment: int) -> int:
    return max(alignment, size + -size % alignment)


def _free(gaps: list[tuple[int, int]], low: int, high: int) -> None:
    """Add a range to `gaps`, merging it with its neighbours."""
    first = stop = bisect.bisect(gaps, (low, high))
    if first and gaps[first - 1][1] == low:
        first, low = first - 1, gaps[first - 1][0]
    if stop < len(gaps) and gaps[stop][0] == high:
        stop, high = stop + 1, gaps[stop][1]
    gaps[first:stop] = [(low, high)]
