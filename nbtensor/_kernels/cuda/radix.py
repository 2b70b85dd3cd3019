"""What radix sort and radix select share: order-preserving keys, and ranking a tile by one byte of them.

Values are moved unchanged, and their keys are recomputed each time, so zeros and NaNs keep their bits.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import SIGNED, DType
from nbtensor._kernels.cuda.team import BLOCK_BITS, WARP_BITS, sum_and_prefix
from nbtensor._runtime.cuda.intrinsics import (
    WARP,
    barrier,
    byte_of,
    fetch_add,
    match_any,
    popcount,
    shuffle,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS
from nbtensor._runtime.intrinsics import advance, bit_width, like, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable

DIGITS = THREADS  # the values of a byte, one for each thread
WARPS = THREADS // WARP
COUNTERS = WARPS * DIGITS


@functools.cache
def key_function(dtype: DType) -> Function:
    """`key(bits, flip)`: a signed integer of the width of `dtype` that sorts as `sort_key` does.

    `flip` is 0 for ascending order, and -1 for descending.
    """
    lowest, kind = -(1 << 8 * dtype.itemsize - 1), ord(dtype.kind)
    floating, unsigned, boolean = kind in b"fV", kind in b"u", kind in b"b"
    infinity = int(np.array(np.inf, dtype).view(SIGNED[dtype.itemsize])) if floating else 0

    @jitable
    def key(bits: Scalar, flip: int) -> Scalar:
        if floating:
            size = like(bits, bits & ~lowest)
            signed = like(bits, select(bits < 0, like(bits, -size), size) ^ flip)
            return select(size > infinity, like(bits, ~lowest), signed)
        return like(bits, (np.int64(bits != 0) if boolean else bits ^ lowest * unsigned) ^ flip)

    return key


@jitable
def digit_of(key: Scalar, shift: int) -> Scalar:
    """The byte of `key` from bit `shift` on, with the sign bit flipped so that negative keys come first."""
    return byte_of(like(key, key ^ -1 << bit_width(key) - 1), shift)


@jitable
def first_item(items: int) -> int:
    """This thread's first element in the tile. It takes every 32nd from there, within its warp's range."""
    return (thread_index() >> WARP_BITS) * items * WARP + (thread_index() & WARP - 1)


@functools.cache
def ranker(items: int) -> Function:
    @jitable
    def rank(digits: Pointer, counts: Pointer, scratch: Pointer) -> tuple[Scalar, Scalar]:
        """Replace each of a thread's `digits` by its position in a stable sort of the tile by digit.

        Each warp has its own histogram. Among its lanes with the same digit, the first adds the count for
        all. Thread `d` gets back the number of elements with digit `d`, and the position of the first.
        """
        thread = thread_index()
        own, lower = advance(counts, (thread >> WARP_BITS) * DIGITS), np.int32((1 << (thread & WARP - 1)) - 1)
        barrier()
        for warp in range(WARPS):
            counts[warp * DIGITS + thread] = 0
        barrier()
        for u in range(items):
            digit, peers, earlier = digits[u], match_any(digits[u]), np.int32(0)
            ahead = popcount(peers & lower)
            if ahead == 0:
                earlier = fetch_add(own, digit, popcount(peers))
            digits[u] = shuffle(earlier, popcount(~peers & peers - 1)) + ahead << 8 | digit
        barrier()
        count = np.int32(0)
        for warp in range(WARPS):
            count = np.int32(count + counts[warp * DIGITS + thread])
        start = place = sum_and_prefix(count, BLOCK_BITS, scratch)[1]
        for warp in range(WARPS):
            counts[warp * DIGITS + thread], place = place, np.int32(place + counts[warp * DIGITS + thread])
        barrier()
        for u in range(items):
            digits[u] = own[digits[u] & DIGITS - 1] + (digits[u] >> 8)
        return count, start

    return rank
