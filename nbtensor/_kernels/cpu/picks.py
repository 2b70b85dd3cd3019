"""Index arrays as the gather and scatter kernels see them.

`indices` are arrays that broadcast together and address the axes from `axis` on. Any such access
comes down to (outer, picks, inner): for each outer position and each pick, one run of elements.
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

AHEAD = 12  # picks between asking memory for a run and using it
FETCHED_BYTES = 512  # of each run; the processor follows longer ones by itself
DIGIT_BITS = 10  # of a place, sorted in one pass; more would write to more lines than the cache holds
OFFSET = formula("x + select(y < 0, y + z, y) * w", (int64,) * 4, int64)


class Access(NamedTuple):
    """A pick `i` is `(i + wrap if i < 0 else i) * stride` bytes on. All strides are in bytes."""

    outer: int
    outer_stride: int
    picks: Array
    wrap: int
    stride: int
    inner: int
    inner_stride: int


def access_of(x: Array, axis: int, indices: Sequence[Array]) -> Access:
    """Axes before and after the indexed ones that do not merge into one join the picks."""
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
        picks, wrap, stride = np.array(0), 0, 1
        for index, along in sorted(terms, key=lambda term: term[0].size):
            picks = elementwise.evaluate(
                OFFSET, [picks, index, np.array(along.size), np.array(along.strides[0])]
            )
    picks = elementwise.contiguous(picks)
    return Access(outer.size, outer.strides[0], picks, wrap, stride, inner.size, inner.strides[0])


@jitable
def offset_of(pick: int, wrap: int, stride: int) -> int:
    return select(pick < 0, pick + wrap, pick) * stride


class Groups(NamedTuple):
    """Sorted entries, each a place above its pick's position. Place `p` is `offset + p * stride` bytes on."""

    entries: Array
    position_bits: int
    offset: int
    stride: int


def grouped(access: Access, reach: tuple[int, int], itemsize: int) -> Groups:
    """The picks by place, in their own order within each. `reach` bounds their offsets in bytes.

    This is a radix sort over just the bits that a place can have, which `argsort` would not know.
    """
    count = access.picks.size
    (low, high), shift = ((0, access.wrap - 1), 0) if access.wrap else (reach, itemsize.bit_length() - 1)
    place_bits, position_bits = ((high - low) >> shift).bit_length(), count.bit_length()
    passes, tasks = -(-place_bits // DIGIT_BITS), tuning.task_count(count, get_num_threads())
    entries, spare = buffer_pool.empty((2, count), int64)
    _pack.run(tasks, access.picks, entries, count, access.wrap, low, shift, position_bits, tasks)
    for turn in range(passes):
        digit = -(-place_bits // passes)
        counts = np.zeros((tasks, 1 << digit), int64)
        sizes = count, position_bits + turn * digit, 1 << digit, tasks
        _count.run(tasks, entries, counts, *sizes)
        slots = np.ascontiguousarray(counts.T.cumsum().reshape(-1, tasks).T - counts)
        _deal.run(tasks, entries, spare, slots, *sizes)
        entries, spare = spare, entries
    return Groups(entries, position_bits, low * access.stride, access.stride << shift)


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
    own = advance(counts, task * digits)
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        own[entries[k] >> shift & digits - 1] += 1


@Kernel
def _deal(
    task: int, entries: Pointer, out: Pointer, slots: Pointer, count: int, shift: int, digits: int, tasks: int
) -> None:
    own = advance(slots, task * digits)
    for k in range(count * task // tasks, count * (task + 1) // tasks):
        entry = entries[k]
        digit = entry >> shift & digits - 1
        slot = own[digit]
        out[slot], own[digit] = entry, slot + 1
        prefetch(
            address_of(advance(out, slot)) + LINE
        )  # there are too many streams for the processor to follow
