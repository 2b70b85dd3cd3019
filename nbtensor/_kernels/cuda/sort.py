"""Stable sort and argsort along the last axis: an LSD radix sort, one byte at a time.

Rows that fit a tile are sorted in shared memory, several to a thread block, with their row number as the last
digit. Longer rows take a pass through global memory for each byte. One launch builds a histogram of the
digits in each span of a row, and another scatters each tile in sorted runs. If there are many spans, a launch
between those takes the prefix sums of their histograms.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import SIGNED, DType, int32, int64
from nbtensor._kernels.cuda import elementwise, scan, tuning
from nbtensor._kernels.cuda.offsets import divisor, quotient
from nbtensor._kernels.cuda.radix import COUNTERS, DIGITS, WARPS, digit_of, first_item, key_function, ranker
from nbtensor._kernels.cuda.team import BLOCK_BITS, WARP_BITS, combiner_for
from nbtensor._runtime.cuda.intrinsics import (
    WARP,
    barrier,
    block_index,
    fetch_add,
    registers,
    shared,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family, min_blocks
from nbtensor._runtime.intrinsics import advance, pointer, select
from nbtensor._runtime.jit import Function, Pointer, jitable

FEW_SPANS = 128  # up to this many, each block sums the histograms itself, which beats another launch


def sort(x: DeviceArray, descending: bool) -> DeviceArray:
    values = x.gpu.empty(x.shape, x.dtype)
    _sort(x, descending, values, None, x.itemsize)
    return values


def argsort(x: DeviceArray, descending: bool) -> DeviceArray:
    order = x.gpu.empty(x.shape, int64)
    _sort(x, descending, None, order, x.itemsize)
    return order


def with_order(keys: DeviceArray, bits: int) -> tuple[DeviceArray, DeviceArray]:
    """The sorted keys and their argsort, for integers from 0 up to `2**bits`."""
    values, order = keys.gpu.empty(keys.shape, keys.dtype), keys.gpu.empty(keys.shape, int64)
    _sort(keys, False, values, order, max(1, tuning.ceil_div(bits, 8)))
    return values, order


def _items(*kinds: DType) -> int:
    """The elements for each thread: as many as fit in shared memory for the whole block."""
    return 8 if any(kind.itemsize == 8 for kind in kinds) else 16


def _sort(
    x: DeviceArray, descending: bool, values: DeviceArray | None, order: DeviceArray | None, passes: int
) -> None:
    """Sort by the lowest `passes` bytes of the keys, into whichever of `values` and `order` are given."""
    if not x.size:
        return
    x, gpu, length, flip = elementwise.contiguous(x), x.gpu, x.shape[-1], -int(descending)
    rows, outputs = x.size // length, [0 if out is None else out for out in (values, order)]
    if rows_per_block := min(THREADS * _items(x.dtype) // length, DIGITS, rows):
        sizes = x.size, rows_per_block * length, length, *divisor(length), passes, flip
        _sort_tiles(x.dtype).run(gpu, tuning.ceil_div(rows, rows_per_block), *sizes, x, *outputs)
        return
    position = int32 if length <= tuning.narrow_positions or order is None else int64
    tile = THREADS * _items(x.dtype, position)
    span = tuning.ceil_div(length, tile * tuning.ceil_div(tuning.enough_blocks, 2 * rows)) * tile
    spans, positions = tuning.ceil_div(length, span), 0
    is_summed = spans > FEW_SPANS
    counts = gpu.empty((rows, DIGITS, spans) if is_summed else (rows, spans, DIGITS), int64)
    for digit_pass in range(passes):
        layout = length, span, spans, int(is_summed), 8 * digit_pass, flip
        _count_digits(x.dtype).run(gpu, rows * spans, *layout, x, counts)
        sums, last = scan.scan(counts, 2, int64, False) if is_summed else counts, digit_pass == passes - 1
        targets: Any = outputs
        if not last:
            targets = gpu.empty(x.shape, x.dtype), 0 if order is None else gpu.empty(x.shape, position)
        _scatter(x.dtype, position, order is not None).run(
            gpu, rows * spans, *layout, sums, x, positions, *targets, int(last)
        )
        x, positions = targets


@kernel_family
def _sort_tiles(dtype: DType) -> Function:
    """Sort whole rows in shared memory. A block takes `step` elements, and one pass for each digit."""
    item, key, items = SIGNED[dtype.itemsize].type, key_function(dtype), _items(dtype)
    rank, tile = ranker(items), THREADS * items

    def run(
        size: int, step: int, length: int, reciprocal: int, exponent: int, passes: int, flip: int,
        x: int, values: int, order: int,
    ) -> None:  # fmt: skip
        own, origins, places = registers(item, items), registers(np.int16, items), registers(np.int32, items)
        tile_values, tile_origins = shared(item, tile), shared(np.int16, tile)
        counts, scratch = shared(np.int32, COUNTERS), shared(np.int32, THREADS)
        start, first = block_index() * step, first_item(items)
        count = min(step, size - start)
        for u in range(items):
            own[u], origins[u] = pointer(x, item)[start + min(first + u * WARP, count - 1)], first + u * WARP
        for digit_pass in range(passes + (count > length)):
            for u in range(items):
                if digit_pass < passes:
                    digit = digit_of(key(own[u], flip), 8 * digit_pass)
                else:
                    digit = np.int32(quotient(origins[u], reciprocal, exponent))
                places[u] = select(origins[u] < count, digit, DIGITS - 1)  # the padding stays last
            rank(places, counts, scratch)
            for u in range(items):
                tile_values[places[u]], tile_origins[places[u]] = own[u], origins[u]
            barrier()
            for u in range(items):
                own[u], origins[u] = tile_values[first + u * WARP], tile_origins[first + u * WARP]
        for u in range(items):
            i = first + u * WARP
            if values and i < count:
                pointer(values, item)[start + i] = own[u]
            if order and i < count:
                pointer(order, np.int64)[start + i] = origins[u] - quotient(i, reciprocal, exponent) * length

    return min_blocks(3, run)


@jitable
def _block_span(length: int, span: int, spans: int) -> tuple[int, int, int, int]:
    """This block's row, the number of its span, and where that starts and stops in the row."""
    row = block_index() // spans
    part = block_index() - row * spans
    return row, part, part * span, min(length, part * span + span)


@jitable
def _slot(row: int, part: int, spans: int, is_summed: int) -> int:
    """Where thread `d` stores its count of digit `d`, such that the kernel that sums them coalesces."""
    digit = thread_index()
    return row * spans * DIGITS + select(is_summed != 0, digit * spans + part, part * DIGITS + digit)


_join = combiner_for("add", int64).join


@jitable
def _first_place(counts: Pointer, row: int, part: int, spans: int, is_summed: int, scratch: Pointer) -> int:
    """For thread `d`, the sorted position in the row of this span's first element with digit `d`."""
    total = earlier = zero = np.int64(0)
    if is_summed:
        total = counts[_slot(row, spans - 1, spans, 1)]
        earlier = counts[_slot(row, part - 1, spans, 1)] if part else zero
    else:
        for other in range(spans):
            count = counts[_slot(row, other, spans, 0)]
            total, earlier = total + count, earlier + select(other < part, count, zero)
    return earlier + _join(total, zero, zero, np.int64(BLOCK_BITS), scratch, scratch)[2]


@kernel_family
def _count_digits(dtype: DType) -> Function:
    """A histogram of one digit over each span. Each warp has its own counters, which limits contention."""
    item, key, items = SIGNED[dtype.itemsize].type, key_function(dtype), _items(dtype)

    def run(
        length: int, span: int, spans: int, is_summed: int, shift: int, flip: int, x: int, out: int
    ) -> None:
        own, counts, thread = registers(item, items), shared(np.int32, COUNTERS), thread_index()
        row, part, start, stop = _block_span(length, span, spans)
        for warp in range(WARPS):
            counts[warp * DIGITS + thread] = 0
        barrier()
        while start < stop:
            source = advance(pointer(x, item), row * length + start)
            count = np.int32(min(stop - start, THREADS * items))
            for u in range(items):
                own[u] = source[min(np.int32(thread + u * THREADS), np.int32(count - 1))]
            for u in range(items):
                if thread + u * THREADS < count:
                    fetch_add(counts, (thread >> WARP_BITS) * DIGITS + digit_of(key(own[u], flip), shift), 1)
            start += THREADS * items
        barrier()
        total = 0
        for warp in range(WARPS):
            total += counts[warp * DIGITS + thread]
        pointer(out, np.int64)[_slot(row, part, spans, is_summed)] = total

    return run


@kernel_family
def _scatter(dtype: DType, position: DType, ordering: bool) -> Function:
    """One pass's scatter. `positions` is null in the first pass, and the `last` writes them as int64."""
    item, index = SIGNED[dtype.itemsize].type, position.type
    key, items = key_function(dtype), _items(dtype, position)
    rank, tile = ranker(items), THREADS * items

    @jitable
    def fetch(to: Pointer, source: Pointer, left: int) -> None:
        """Load at constant offsets.

        Clamped offsets would each take registers, and there are none to spare.
        """
        for u in range(items):
            to[u] = 0
            if np.int32(u * WARP) < left:
                to[u] = source[u * WARP]

    def run(
        length: int, span: int, spans: int, is_summed: int, shift: int, flip: int, sums: int,
        x: int, positions: int, out: int, out_positions: int, last: int,
    ) -> None:  # fmt: skip
        own, origins, places = registers(item, items), registers(index, items), registers(np.int32, items)
        tile_values, tile_positions = shared(item, tile), shared(index, tile)
        counts, scratch = shared(np.int32, COUNTERS), shared(np.int32, THREADS)
        shifts, thread, first = shared(np.int64, DIGITS), thread_index(), first_item(items)
        row, part, start, stop = _block_span(length, span, spans)
        cursor = row * length + _first_place(pointer(sums, np.int64), row, part, spans, is_summed, shifts)
        while start < stop:
            origin, count = row * length + start, np.int32(min(stop - start, tile))
            left = np.int32(count - first)
            fetch(own, advance(pointer(x, item), origin + first), left)
            for u in range(items):
                places[u] = select(u * WARP < left, digit_of(key(own[u], flip), shift), DIGITS - 1)
            digit_count, place = rank(places, counts, scratch)
            shifts[thread], cursor = cursor - place, cursor + digit_count
            for u in range(items):
                tile_values[places[u]] = own[u]
            if ordering and positions:
                fetch(origins, advance(pointer(positions, index), origin + first), left)
                for u in range(items):
                    tile_positions[places[u]] = origins[u]
            elif ordering:
                for u in range(items):
                    tile_positions[places[u]] = start + first + u * WARP
            barrier()
            for u in range(items):
                i = thread + u * THREADS
                if i < count:
                    to = shifts[digit_of(key(tile_values[i], flip), shift)] + i
                    if out:
                        pointer(out, item)[to] = tile_values[i]
                    if ordering and last:
                        pointer(out_positions, np.int64)[to] = tile_positions[i]
                    elif ordering:
                        pointer(out_positions, index)[to] = tile_positions[i]
            start += tile

    return min_blocks(3, run)
