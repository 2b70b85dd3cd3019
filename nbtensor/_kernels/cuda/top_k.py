"""The positions of the k best elements along the last axis, best first, by radix select.

A thread block finds the key of the k-th best in its segment of a row, byte by byte from the highest, and
keeps the k best in their original order. The survivors of all segments then go through another round. Only
the final k are sorted.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, int64
from nbtensor._kernels.cuda import elementwise, index, memory, sort, tuning
from nbtensor._kernels.cuda.radix import DIGITS, digit_of, first_item, key_function
from nbtensor._kernels.cuda.team import BLOCK_BITS, sum_and_prefix
from nbtensor._runtime.cuda.intrinsics import (
    WARP,
    ballot,
    barrier,
    block_index,
    fetch_add,
    popcount,
    registers,
    shared,
    shuffle,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.intrinsics import advance, pointer, select
from nbtensor._runtime.jit import Function, Pointer, jitable

ITEMS = 16  # keys that a thread holds; more make the tile longer, but take registers
TILE = THREADS * ITEMS  # a segment up to this long stays in registers, and is read once
SEGMENT_RATIO = 16  # the least ratio of a segment's length to k, by which each round shrinks the row
SHORT_ROW = 256  # up to this, sorting many rows in one block is quicker than a block for each


def top_k(x: DeviceArray, k: int, largest: bool) -> DeviceArray:
    gpu, shape, length = x.gpu, (*x.shape[:-1], k), x.shape[-1]
    if not math.prod(shape):
        return gpu.empty(shape, int64)
    if length <= SHORT_ROW or 4 * k > length or SEGMENT_RATIO * k >= 2**31:
        return elementwise.contiguous(sort.argsort(x, largest)[..., :k])
    values, rows = elementwise.contiguous(x), x.size // length
    positions: Any = 0
    while length > k:
        segments = tuning.ceil_div(length, max(TILE, SEGMENT_RATIO * k))
        kept = gpu.empty((rows, segments * k), x.dtype), gpu.empty((rows, segments * k), int64)
        _select(x.dtype).run(
            gpu, rows * segments, length, segments, k, -int(largest), values, positions, *kept
        )
        (values, positions), length = kept, segments * k
    if k > 1:
        positions = index.gather(
            positions, 0, [memory.arange(rows, x.device)[:, None], sort.argsort(values, largest)]
        )
    return positions.reshape(shape)


@kernel_family
def _select(dtype: DType) -> Function:
    """One round. `positions` is null in the first, and later maps each survivor to its place in the row."""
    item, key, bits = SIGNED[dtype.itemsize].type, key_function(dtype), 8 * dtype.itemsize
    lowest = item(np.iinfo(item).min)

    @jitable
    def read(keys: Pointer, source: Pointer, first: int, size: int, flip: int) -> None:
        for u in range(ITEMS):
            keys[u] = key(source[min(np.int32(first + u * WARP), np.int32(size - 1))], flip)

    def run(
        length: int, segments: int, k: int, flip: int, x: int, positions: int, out: int, out_positions: int
    ) -> None:
        keys, thread, first = registers(item, ITEMS), thread_index(), first_item(ITEMS)
        counts, scratch, pivot = shared(np.int32, DIGITS), shared(np.int32, THREADS), shared(np.int32, 3)
        row = block_index() // segments
        segment = block_index() - row * segments
        start = length * segment // segments
        origin, size = row * length + start, np.int32(length * (segment + 1) // segments - start)
        source, tiles = advance(pointer(x, item), origin), (size + TILE - 1) // TILE
        read(keys, source, first, size, flip)

        # Narrow the range of keys from `low` to `high`. All keys below it are selected, and so are the first
        # `needed` within it.
        low, high, needed, shift = lowest, item(~lowest), k, bits
        while shift:
            shift -= 8
            counts[thread] = 0
            barrier()
            for tile in range(tiles):
                if tiles > 1:
                    read(keys, source, tile * TILE + first, size, flip)
                left = np.int32(size - tile * TILE - first)
                for u in range(ITEMS):
                    if (low <= keys[u]) & (keys[u] <= high) & (u * WARP < left):
                        fetch_add(counts, digit_of(keys[u], shift), 1)
            barrier()
            count = counts[thread]
            before = sum_and_prefix(count, BLOCK_BITS, scratch)[1]
            if before < needed <= before + count:
                pivot[0], pivot[1], pivot[2] = thread, needed - before, count
            barrier()
            low, needed = item(low + (np.int64(pivot[0]) << shift)), pivot[1]
            high = item(low + (1 << shift) - 1)
            if needed == pivot[2]:
                break

        # Compact the selected elements, in their original order.
        better, tied, lower = 0, 0, (1 << (thread & WARP - 1)) - 1
        for tile in range(tiles):
            if tiles > 1:
                read(keys, source, tile * TILE + first, size, flip)
            left, both = np.int32(size - tile * TILE - first), np.int32(0)  # two counts of 16 bits
            for u in range(ITEMS):
                if (keys[u] <= high) & (u * WARP < left):
                    both = np.int32(both + select(keys[u] < low, 1, 1 << 16))
            whole, before = sum_and_prefix(both, BLOCK_BITS, scratch)
            before = shuffle(before, 0)
            wins, ties = better + (before & 0xFFFF), tied + (before >> 16)
            better, tied = better + (whole & 0xFFFF), tied + (whole >> 16)
            if not ballot(both != 0):
                continue
            for u in range(ITEMS):
                good = (keys[u] <= high) & (u * WARP < left)
                if not ballot(good):
                    continue
                winning, tying = ballot(good & (keys[u] < low)), ballot(good & (keys[u] >= low))
                earlier_ties, i = ties + popcount(tying & lower), tile * TILE + first + u * WARP
                if good and (keys[u] < low or earlier_ties < needed):
                    to = block_index() * k + wins + popcount(winning & lower) + min(earlier_ties, needed)
                    pointer(out, item)[to] = source[i]
                    pointer(out_positions, np.int64)[to] = (
                        pointer(positions, np.int64)[origin + i] if positions else start + i
                    )
                wins, ties = wins + popcount(winning), ties + popcount(tying)

    return run
