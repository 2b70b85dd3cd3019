"""A stable radix sort of integer keys with their indices, for as many as fit in cache.

Two counting passes order the keys by the leading bits of their range. Those are a few more bits than the
count of keys has, so few keys are left tied. Short runs of ties get an insertion sort, and long ones another
round on their own, narrower range. Every round consumes bits, so no input takes quadratic time.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import DType, int64
from nbtensor._runtime.intrinsics import advance, bit_length, pointer
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Scratch
from nbtensor._runtime.native import native

FEW = 24  # up to this many keys, an insertion sort is quicker than clearing the counters
DIGIT_BITS = 11  # two sets of counters still fit the first-level cache
SPARE_BITS = 6  # bits sorted beyond those of the count; each halves the ties
COUNTERS = 1 << DIGIT_BITS


def workspace(longest: int) -> Scratch:
    """Return the scratch for sorting `longest` keys: counters, a copy of both arrays, and a stack of runs."""
    return Scratch(int64, 2 * COUNTERS + 2 * longest + 2 * (longest // FEW + 1))


@jitable
def distance_above(key: Scalar, low: Scalar) -> Scalar:
    """Return `key - low` as uint64, since it may need all 64 bits."""
    return np.uint64(np.int64(key) - np.int64(low))


@jitable
def _digit(key: Scalar, low: Scalar, shift: int, mask: int) -> Scalar:
    return np.int64(distance_above(key, low) >> np.uint64(shift)) & mask


@jitable
def _insertion_sort(keys: Pointer, order: Pointer, count: int) -> None:
    for i in range(1, count):
        key, position, j = keys[i], order[i], i
        while j > 0 and keys[j - 1] > key:
            keys[j], order[j] = keys[j - 1], order[j - 1]
            j -= 1
        keys[j], order[j] = key, position


@jitable
def _distribute(
    to: tuple[Pointer, Pointer],
    at: tuple[Pointer, Pointer],
    count: int,
    counts: Pointer,
    low: Scalar,
    shift: int,
    mask: int,
) -> None:
    """Do one stable pass of a counting sort, from `at` to `to`. `counts` is the histogram of the digit."""
    start = 0
    for digit in range(mask + 1):
        counts[digit], start = start, start + counts[digit]
    for i in range(count):
        key = at[0][i]
        digit = _digit(key, low, shift, mask)
        slot = counts[digit]
        counts[digit] = slot + 1
        to[0][slot], to[1][slot] = key, at[1][i]


@native
def sorter(dtype: DType) -> Function:
    """Return the sorting function, which takes `(keys, order, count, workspace)` with arrays as addresses."""
    key_type = dtype.type

    def sort(keys_at: int, order_at: int, total: int, workspace: int) -> None:
        lower, upper = pointer(workspace, np.int64), pointer(workspace + 8 * COUNTERS, np.int64)
        spare = pointer(workspace + 8 * (2 * COUNTERS + total), key_type), advance(lower, 2 * COUNTERS)
        stack, depth = advance(lower, 2 * COUNTERS + 2 * total), 1
        stack[0], stack[1] = 0, total
        while depth:
            depth -= 1
            start, count = stack[2 * depth], stack[2 * depth + 1]
            keys = advance(pointer(keys_at, key_type), start)
            order = advance(pointer(order_at, np.int64), start)
            if count <= FEW:
                _insertion_sort(keys, order, count)
                continue
            low, high, ordered = keys[0], keys[0], True
            for i in range(1, count):
                low, high = min(low, keys[i]), max(high, keys[i])
                ordered &= keys[i - 1] <= keys[i]
            if ordered:
                continue
            span = bit_length(distance_above(high, low))
            bits = min(DIGIT_BITS, (min(span, bit_length(count) + SPARE_BITS) + 1) >> 1)
            shift, mask = max(0, span - 2 * bits), (1 << bits) - 1
            for digit in range(mask + 1):
                lower[digit] = upper[digit] = 0
            for i in range(count):
                both = _digit(keys[i], low, shift, -1)
                lower[both & mask] += 1
                upper[both >> bits] += 1
            _distribute(spare, (keys, order), count, lower, low, shift, mask)
            _distribute((keys, order), spare, count, upper, low, shift + bits, mask)
            i = 1 if shift else count
            while i < count:
                if keys[i - 1] > keys[i]:  # out of order, so in a run of ties
                    tied, first = _digit(keys[i], low, shift, -1), i - 1
                    while first > 0 and _digit(keys[first - 1], low, shift, -1) == tied:
                        first -= 1
                    while i < count and _digit(keys[i], low, shift, -1) == tied:
                        i += 1
                    if i - first <= FEW:
                        _insertion_sort(advance(keys, first), advance(order, first), i - first)
                    else:
                        stack[2 * depth], stack[2 * depth + 1] = start + first, i - first
                        depth += 1
                i += 1

    return sort
