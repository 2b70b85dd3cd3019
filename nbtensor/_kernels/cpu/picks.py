"""Index arrays as the gather and scatter kernels see them.

`indices` are arrays that broadcast together and address the axes from `axis` on. They are combined into one
array of flat indices, the picks. Any such access then has the shape (outer, picks, inner): one run of
elements for each outer position and each pick.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import Axis, coalesce
from nbtensor._kernels.scalar.program import formula
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, prefetch, select
from nbtensor._runtime.jit import Pointer, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.thread_count import get_num_threads

PREFETCH_DISTANCE = 12  # in picks
FETCHED_BYTES = 512  # bytes of each run to prefetch; the hardware follows longer runs by itself
DIGIT_BITS = 10  # bits sorted in one pass; more would write to more cache lines than the cache holds
# Adds to the byte offset x that of the index y, on an axis of size z and stride w.
OFFSET = formula("x + select(y < 0, y + z, y) * w", (int64,) * 4, int64)


class Access(NamedTuple):
    """Pick `i` is at the byte offset `(i + wrap if i < 0 else i) * stride`. All strides are in bytes."""

    outer: int
    outer_stride: int
    picks: Array
    wrap: int
    stride: int
    inner: int
    inner_stride: int


def access_of(x: Array, axis: int, indices: Sequence[Array]) -> Access:
    """Describe an indexed access. Axes that do not merge into one outer and one inner join the picks."""
    every = [Axis(size, (stride,)) for size, stride in zip(x.shape, x.strides, strict=True)]
    unit, stop = Axis(1, (x.itemsize,)), axis + len(indices)
    outer, *before = coalesce(every[:axis]) or [unit]
    *after, inner = coalesce(every[stop:]) or [unit]
    ndim = max(index.ndim for index in indices)
    terms = [
        (elementwise.contiguous(index, int64).reshape(index.shape + (1,) * len(after)), along)
        for index, along in zip(indices, every[axis:stop], strict=False)
    ]
    for k, along in enumerate(before + after):
        trailing = len(before) + len(after) - k - 1 + (ndim if k < len(before) else 0)
        terms.append((np.arange(along.size).reshape(-1, *[1] * trailing), along))
    if len(terms) == 1:
        picks, wrap, stride = terms[0][0], terms[0][1].size, terms[0][1].strides[0]
        elementwise.prepare(OFFSET)
    else:
        picks = np.array(0)
        wrap = 0
        stride = 1
        for index, along in sorted(terms, key=lambda term: term[0].size):
            picks = elementwise.evaluate(
                OFFSET, [picks, index, np.array(along.size), np.array(along.strides[0])]
            )
    picks = elementwise.contiguous(picks)
    return Access(outer.size, outer.strides[0], picks, wrap, stride, inner.size, inner.strides[0])


@jitable
def offset_of(pick: int, wrap: int, stride: int) -> int:
    return select(pick < 0, pick + wrap, pick) * stride


class SortedPicks(NamedTuple):
    """Picks sorted by destination. Each entry has a destination in its high bits, above the pick's position.

    Destination `p` is at the byte offset `offset + p * stride`.
    """

    entries: Array
    position_bits: int
    offset: int
    stride: int


def sort_picks(access: Access, reach: tuple[int, int], itemsize: int) -> SortedPicks:
    """Sort the picks stably by destination. `reach` bounds their offsets in bytes.

    This is an LSD radix sort over only the bits that a destination can have, which `argsort` would not know.
    """
    count = access.picks.size
    (low, high), shift = ((0, access.wrap - 1), 0) if access.wrap else (reach, itemsize.bit_length() - 1)
    destination_bits = ((high - low) >> shift).bit_length()
    position_bits = count.bit_length()
    passes = -(-destination_bits // DIGIT_BITS)
    tasks = tuning.task_count(count, get_num_threads())
    entries, spare = buffer_pool.empty((2, count), int64)
    _pack.run(tasks, access.picks, entries, count, access.wrap, low, shift, position_bits, tasks)
    for radix_pass in range(passes):
        digit = -(-destination_bits // passes)
        counts = np.zeros((tasks, 1 << digit), int64)
        sizes = count, position_bits + radix_pass * digit, 1 << digit, tasks
        _count.run(tasks, entries, counts, *sizes)
        slots = np.ascontiguousarray(counts.T.cumsum().reshape(-1, tasks).T - counts)
        _scatter.run(tasks, entries, spare, slots, *sizes)
        entries, spare = spare, entries
    return SortedPicks(entries, position_bits, low * access.stride, access.stride << shift)


@Kernel
def _pack(
    task: int,
    picks: Pointer,
    entries: Pointer,
    count: int,
    wrap: int,
    low: int,
    shift: int,
    bits: int,
    tasks: int,
) -> None:
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        entries[k] = (offset_of(picks[k], wrap, 1) - low) >> shift << bits | k


@Kernel
def _count(
    task: int, entries: Pointer, counts: Pointer, count: int, shift: int, digits: int, tasks: int
) -> None:
    task_bins = advance(counts, task * digits)
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        task_bins[entries[k] >> shift & digits - 1] += 1


@Kernel
def _scatter(
    task: int, entries: Pointer, out: Pointer, slots: Pointer, count: int, shift: int, digits: int, tasks: int
) -> None:
    task_bins = advance(slots, task * digits)
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        entry = entries[k]
        digit = entry >> shift & digits - 1
        slot = task_bins[digit]
        out[slot], task_bins[digit] = entry, slot + 1
        prefetch(address_of(advance(out, slot)) + LINE)  # the hardware cannot prefetch this many streams
