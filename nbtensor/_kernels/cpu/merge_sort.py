"""A parallel merge sort of one long row, whose pieces are first sorted by NumPy's SIMD sort.

In each round a task produces an equal part of the output, whose sources it finds by binary search (merge
path). It merges a vector at a time with a bitonic network, so a round costs a tenth of the sort.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base.dtypes import SIGNED, Array, DType
from nbtensor._kernels.cpu.rows import load_until, store_until, width_of
from nbtensor._kernels.scalar.keys import from_key, sort_key
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, call, like, select, to_bits
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel
from nbtensor._runtime.lanes import picked_lanes, splat
from nbtensor._runtime.numpy_loops import sort_loop


def sort(x: Array, keys: Array, flip: int, pieces: int) -> None:
    """Sort the vector `x` in two or more `pieces`. `keys` ends up with the bits of the sorted values."""
    length, piece = len(x), -(-len(x) // pieces)
    rounds = ((length - 1) // piece).bit_length()
    spare = buffer_pool.empty(keys.shape, keys.dtype)
    source, target = (spare, keys) if rounds % 2 else (keys, spare)
    kernel, loop = _kernel(x.dtype), sort_loop(keys.dtype)
    kernel.run(pieces, x, source, source, length, piece, 0, flip, loop)
    for level in range(rounds):
        kernel.run(pieces, x, source, target, length, piece, piece << level, flip, loop)
        source, target = target, source


@jitable
def _merge_path(a: Pointer, a_length: int, b: Pointer, b_length: int, count: int) -> int:
    """Return how many of the `count` smallest elements of two sorted runs come from `a`."""
    low, high = max(0, count - b_length), min(count, a_length)
    while low < high:
        middle = low + high >> 1
        if a[middle] <= b[count - middle - 1]:
            low = middle + 1
        else:
            high = middle
    return low


@jitable
def _bitonic_sort(x: Scalar, width: int, steps: int) -> Scalar:
    """Sort a bitonic vector: one whose lanes rise and then fall, or a rotation of that."""
    for step in unrolled_range(1, steps + 1):
        other = picked_lanes((x,), [k ^ width >> step for k in range(width)])
        upper = [k + width * (k >> steps - step & 1) for k in range(width)]
        x = picked_lanes((min(x, other), max(x, other)), upper)
    return x


@functools.cache
def _kernel(dtype: DType) -> Kernel:
    key_type, width = SIGNED[dtype.itemsize].type, width_of(dtype)
    steps, greatest = width.bit_length() - 1, np.iinfo(key_type).max

    def run(
        task: int,
        x: Pointer,
        source: Pointer,
        target: Pointer,
        length: int,
        piece: int,
        run: int,
        flip: int,
        loop: int,
    ) -> None:
        """Sort a piece if `run` is 0. Otherwise merge pairs of sorted runs of that length."""
        start, stop, highest = task * piece, min(length, task * piece + piece), key_type(greatest)
        if start >= stop:
            return
        if not run:
            for k in range(start, stop, width):
                numbers = load_until(x, k, stop, x[0], width)
                store_until(target, k, stop, sort_key(numbers, like(highest, flip)), width)
            call(loop, address_of(advance(target, start)), stop - start, 0)
            return
        left = start - start % (2 * run)
        middle, right = min(length, left + run), min(length, left + 2 * run)
        pair = advance(source, left), middle - left, advance(source, middle), right - middle
        i = left + _merge_path(pair[0], pair[1], pair[2], pair[3], start - left)
        i_stop = left + _merge_path(pair[0], pair[1], pair[2], pair[3], stop - left)
        j, j_stop = middle + start - i, middle + stop - i_stop
        carried, i = load_until(source, i, i_stop, highest, width), i + width
        for k in range(start, stop, width):
            is_less = source[min(i, length - 1)] <= source[min(j, length - 1)]
            from_left = (j >= j_stop) | ((i < i_stop) & is_less)
            incoming = load_until(
                source, select(from_left, i, j), select(from_left, i_stop, j_stop), highest, width
            )
            i, j = i + select(from_left, width, 0), j + select(from_left, 0, width)
            incoming = picked_lanes((incoming,), [width - 1 - lane for lane in range(width)])
            least = _bitonic_sort(min(carried, incoming), width, steps)
            carried = _bitonic_sort(max(carried, incoming), width, steps)
            if 2 * run >= length:
                least = to_bits(from_key(splat(x[0], width), least, like(highest, flip)))
            store_until(target, k, stop, least, width)

    return Kernel(run, (dtype,), native.DIRECT)
