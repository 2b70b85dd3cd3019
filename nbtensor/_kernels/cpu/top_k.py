"""The indices of the k best elements along the last axis, best first.

One vectorized pass finds the best key of each block. The k best elements lie in the k best blocks, so only
those are read again, and only their candidates are sorted. The speed does not depend on the order of the
input.
"""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import Array, computed, int64, uint8
from nbtensor._kernels.cpu import elementwise, radix, tuning
from nbtensor._kernels.cpu.move import prefetch_bytes
from nbtensor._kernels.cpu.sort import radix_key
from nbtensor._kernels.scalar.keys import sort_key
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, call
from nbtensor._runtime.jit import Pointer
from nbtensor._runtime.kernel import Kernel, Scratch
from nbtensor._runtime.thread_count import get_num_threads

BLOCKS = (8, 256)  # the fewest and most elements in a block; larger ones leave fewer keys, but more to reread
PREFETCH_DISTANCE = 4096  # in bytes
SEGMENT_RATIO = 64  # a row is split among threads only while each part is this many times k


def top_k(x: Array, k: int, largest: bool) -> Array:
    shape = (*x.shape[:-1], k)
    if not math.prod(shape):
        return np.empty(shape, int64)
    dtype = uint8 if x.dtype.kind == "b" else computed(x.dtype)
    rows = elementwise.contiguous(x, dtype).reshape(-1, x.shape[-1])
    wanted = -(-2 * get_num_threads() // len(rows))
    segments = max(1, min(wanted, x.shape[-1] // max(SEGMENT_RATIO * k, tuning.task_size)))
    indices = _select(rows, k, largest, segments)
    if segments > 1:  # equal finalists are in index order, so ties still go to the lowest index
        finalists = np.take_along_axis(rows, indices, 1)
        indices = np.take_along_axis(indices, _select(finalists, k, largest, 1), 1)
    return indices.reshape(shape)


def _select(rows: Array, k: int, largest: bool, segments: int) -> Array:
    """Return the indices of the k best in each of `segments` parts of each row."""
    (count, length), key = rows.shape, radix_key(rows.dtype)
    longest = -(-length // segments)
    block = min(max(1 << round(math.log2(4 * math.sqrt(longest / k))), BLOCKS[0]), BLOCKS[1])
    blocks = -(-longest // block)
    most = max(blocks, min(longest, k * block)) + 1
    out = buffer_pool.empty((count, segments * k), int64)
    scratch = Scratch(key, blocks), Scratch(key, most), Scratch(int64, most), radix.workspace(most)
    tasks = tuning.task_count(rows.size, count * segments)
    sizes = count * segments, segments, length, k, block
    _best.run(tasks, rows, out, *scratch, *sizes, -int(largest), tasks, radix.sorter(key))
    return out


@Kernel
def _best(
    task: int,
    x: Pointer,
    out: Pointer,
    bests: Pointer,
    keys: Pointer,
    order: Pointer,
    workspace: Pointer,
    parts: int,
    segments: int,
    length: int,
    k: int,
    block: int,
    flip: int,
    tasks: int,
    sorter: int,
) -> None:
    size = address_of(advance(x, 1)) - address_of(x)
    for part in range(parts * task // tasks, parts * (task + 1) // tasks):
        row, segment = advance(x, part // segments * length), part % segments
        start, stop = length * segment // segments, length * (segment + 1) // segments
        blocks = (stop - start + block - 1) // block
        for b in range(blocks):
            prefetch_bytes(address_of(advance(row, start + b * block)) + PREFETCH_DISTANCE, block * size)
            best = sort_key(row[start + b * block], flip)
            for i in range(start + b * block, min(stop, start + b * block + block)):
                best = min(best, sort_key(row[i], flip))
            bests[b], keys[b], order[b] = best, best, b
        threshold, last = 2**63 - 1, blocks
        if blocks >= k:
            call(sorter, address_of(keys), address_of(order), blocks, address_of(workspace))
            threshold, last = keys[k - 1], order[k - 1]
        count = 0
        for b in range(blocks):
            if bests[b] < threshold or (bests[b] == threshold and b <= last):
                for i in range(start + b * block, min(stop, start + b * block + block)):
                    key = sort_key(row[i], flip)
                    keys[count], order[count] = key, i
                    count += key <= threshold
        call(sorter, address_of(keys), address_of(order), count, address_of(workspace))
        for i in range(k):
            out[part * k + i] = order[i]
