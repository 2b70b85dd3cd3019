"""The gradients of attention. Each block of scores is computed again, and serves all three.

A head's blocks of rows are dealt into some parts, and so are its blocks of keys. In each round, a task pairs
one part of the keys with one of the rows, which no other task then has. So all add straight into the results,
in an order that sizes alone decide.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import attention, tuning
from nbtensor._kernels.cpu import attention_blocks as blocks
from nbtensor._kernels.cpu.attention_blocks import BYTES, SLOTS, Tile, padded, round_up
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import address_of, advance, like, pointer, select
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, spread, store_lanes

ENOUGH_TASKS = 32  # in a round. More would suit more threads, and take more rounds
LEAST_BLOCKS = 2  # in a part


def gradients(
    q: Array,
    k: Array,
    v: Array,
    mask: Any,
    seed: Any,
    grad: Array,
    out: Array,
    sums: Array,
    settings: at.Settings,
) -> list[Array]:
    """The arrays of `gradient_types`. `out` and the contiguous `sums` are what `attend` gave."""
    if (
        q.shape[-2] <= attention.FEW
    ):  # whose scores may have been rounded otherwise, which large ones would show
        out, sums = attention.forward(q, k, v, mask, seed, settings, 0)
    results = [buffer_pool.empty(*pair) for pair in at.gradient_types(q, k, v, settings=settings)]
    means = buffer_pool.empty(sums.shape[:-1], q.dtype)
    table, heads, rows = at.plan_for(q, k, v, mask, out, grad, settings)
    kinds, (keys, width), value_width = at.kinds_of(q, k, mask), k.shape[-2:], v.shape[-1]
    tile, (row_block, key_block) = Tile.of(kinds[0]), tuning.attention_blocks[1]
    row_block, key_block = (
        round_up(min(row_block, rows), tile.rows),
        round_up(min(key_block, keys), blocks.WIDEST),
    )
    parts = max(1, min(-(-ENOUGH_TASKS // heads), min(rows // row_block, keys // key_block) // LEAST_BLOCKS))
    wide, value_wide = round_up(width, tile.width), round_up(value_width, tile.width)
    room, area = round_up(key_block, tile.rows), row_block * (key_block + blocks.WIDEST // 2)
    lengths = (
        *[row_block * wide] * 2, row_block * value_wide, *[room * wide] * 3, *[room * value_wide] * 2, area, area,
        area // row_block * tile.rows,
    )  # fmt: skip
    addresses = [0 if x is None else address(x) for x in (q, k, v, mask, out, grad, seed)]
    threads = tuning.task_count(heads * rows * keys * (width + value_width) // attention.TERMS, heads * parts)
    for turn in range(parts):
        _kernel(tile, *kinds[1:]).run(
            heads * parts, table, *addresses, sums, means, *results, settings.scale, settings.gain, row_block,
            key_block, parts, turn, Scratch(int64, row_block * SLOTS), Scratch(int64, 2 * row_block),
            *[Scratch(q.dtype, length) for length in lengths], threads=threads,
        )  # fmt: skip
    return results


@functools.cache
def _kernel(tile: Tile, kind: str, added: str) -> Kernel:
    lanes, size = tile.lanes, BYTES[tile.kind]

    def gradients(
        task: int, table: ConstPointer, q: int, k: int, v: int, mask: int, out: int, grad: int, seed: int,
        sums: Pointer, means: Pointer, for_q: Pointer, for_k: Pointer, for_v: Pointer, scale: float, gain: float,
        row_block: int, key_block: int, parts: int, turn: int, places: Pointer, ranges: Pointer, queries: Pointer,
        query_sums: Pointer, grads: Pointer, keys: Pointer, key_panels: Pointer, key_sums: Pointer,
        value_panels: Pointer, value_sums: Pointer, weights: Pointer, slopes: Pointer, bias: Pointer,
    ) -> None:  # fmt: skip
        width, value_width, pitch = table[at.WIDTH], table[at.VALUE_WIDTH], key_block + blocks.WIDEST // 2
        wide, value_wide = padded(width, tile.width), padded(value_width, tile.width)
        head = at.head_places(table, (q, k, v, mask, out, grad, 0, 0, 0), task // parts)
        rows, part, factor, one = table[at.ROWS], task % parts, like(tile.zero, scale), like(tile.zero, 1)
        if turn == 0:
            for first_row in range(part * row_block, rows, parts * row_block):
                count = min(row_block, rows - first_row)
                blocks.place_rows(places, table, head, first_row, count, tile)
                for r in range(count):
                    own = advance(places, r * SLOTS)
                    means[own[at.QUERY_NUMBER]] = _mean_slope(table, own, tile)
                    _clear(advance(for_q, own[at.QUERY_NUMBER] * width), width, tile)
        for first in range(part * key_block, table[at.KEYS], parts * key_block):
            length = min(key_block, table[at.KEYS] - first)
            blocks.copy_keys(
                value_sums, value_wide, table, head, at.VALUE, first, length, value_width, kind, tile
            )
            blocks.transpose_keys(value_panels, value_sums, value_wide, length, tile)
            blocks.copy_keys(keys, wide, table, head, at.KEY, first, length, width, kind, tile)
            blocks.transpose_keys(key_panels, keys, wide, length, tile)
            _clear(key_sums, padded(length, tile.rows) * wide, tile)
            _clear(value_sums, padded(length, tile.rows) * value_wide, tile)
            for first_row in range((part + turn) % parts * row_block, rows, parts * row_block):
                count = min(row_block, rows - first_row)
                seen = min(length, blocks.place_rows(places, table, head, first_row, count, tile) - first)
                if seen <= 0:
                    continue
                for r in range(0, count, tile.rows):
                    own = advance(places, r * SLOTS)
                    start, stop = blocks.visible(bias, pitch, table, own, first, length, added, tile)
                    ranges[2 * r], ranges[2 * r + 1] = start, stop
                    rows_q, rows_g = advance(queries, r * wide), advance(grads, r * value_wide)
                    scores, pulls = advance(weights, r * pitch), advance(slopes, r * pitch)
                    blocks.copy_queries(rows_q, wide, table, own, at.QUERY, tile.rows, width, factor, tile)
                    blocks.copy_queries(
                        rows_g, value_wide, table, own, at.GRAD, tile.rows, value_width, one, tile
                    )
                    if start < stop:
                        blocks.dot_panels(scores, pitch, rows_q, key_panels, wide, width, start, stop, False, tile)
                        blocks.dot_panels(
                            pulls, pitch, rows_g, value_panels, value_wide, value_width, start, stop, True, tile
                        )
                        blocks.hide(scores, bias, pitch, table, own, first, start, stop, tile)
                    for n in range(tile.rows):
                        row = advance(scores, n * pitch), advance(pulls, n * pitch), advance(own, n * SLOTS)
                        _differentiate(row, table, sums, means, seed, gain, first, start, stop, seen, tile)
                    if start < stop:
                        _clear(query_sums, tile.rows * wide, tile)
                        lines = address_of(keys) + start * wide * size
                        blocks.add_product(
                            query_sums,
                            wide,
                            advance(pulls, start),
                            pitch,
                            1,
                            (lines, wide * size, tile.kind),
                            stop - start,
                            tile,
                        )
                        for n in range(min(tile.rows, count - r)):
                            target = advance(for_q, own[n * SLOTS + at.QUERY_NUMBER] * width)
                            _store(target, advance(query_sums, n * wide), width, factor, True, lanes)
                _add_transposed(value_sums, value_wide, weights, pitch, grads, ranges, count, seen, tile)
                _add_transposed(key_sums, wide, slopes, pitch, queries, ranges, count, seen, tile)
            for j in range(length):
                number = head[at.KEY_NUMBER] + first + j
                _store(
                    advance(for_k, number * width), advance(key_sums, j * wide), width, one, turn > 0, lanes
                )
                target = advance(for_v, number * value_width)
                _store(target, advance(value_sums, j * value_wide), value_width, one, turn > 0, lanes)

    return Kernel(gradients, (tile, kind, added), native.DIRECT)


@jitable
def _clear(target: Pointer, length: int, tile: Tile) -> None:
    for c in range(0, length, tile.lanes):
        store_lanes(target, c, min(tile.lanes, length - c), spread(tile.zero, tile.lanes))


@jitable
def _store(target: Pointer, source: Pointer, length: int, factor: Scalar, adds: bool, lanes: int) -> None:
    for c in range(0, length, lanes):
        count, line = min(lanes, length - c), load_lanes(source, c, lanes, lanes) * factor
        if adds:
            line += load_lanes(target, c, count, lanes)
        store_lanes(target, c, count, line)


@jitable
def _mean_slope(table: Pointer, places: Pointer, tile: Tile) -> Scalar:
    """The mean under a row's weights of their gradients, which is the dot product of its result and gradient."""
    total, length = spread(tile.zero, tile.lanes), table[at.VALUE_WIDTH]
    down, across = table[at.ACROSS + at.GRAD], table[at.ACROSS + at.OUT]
    for c in range(0, length, tile.lanes):
        grad = blocks.read_any(places[at.GRAD] + c * down, down, length - c, tile.kind, tile.lanes)
        out = blocks.read_any(places[at.OUT] + c * across, across, length - c, tile.kind, tile.lanes)
        total += chain_either(grad, out)
    return fold_lanes(total, "add")


@jitable
def _differentiate(
    row: Any, table: Pointer, sums: Pointer, means: Pointer, seed: int, gain: float, first: int, start: int,
    stop: int, seen: int, tile: Tile,
) -> None:  # fmt: skip
    """Turn a row's scores into weights, and the gradients of those into the scores'. Outside its range, 0."""
    (scores, pulls, places), lanes, zeros = row, tile.lanes, spread(tile.zero, tile.lanes)
    number = places[at.QUERY_NUMBER]
    shift, inverse, mean = sums[2 * number], sums[2 * number + 1], means[number]
    numbers, drops = places[at.SCORE_NUMBER] + first + lane_numbers(lanes), table[at.DROP_BELOW] != 0
    for j in range(0, padded(seen, tile.rows), lanes):
        kept, slope = zeros, zeros
        if (start <= j) & (j < stop):
            weight = at.weight_of(load_lanes(scores, j, lanes, lanes), shift, inverse)
            kept, pull = weight, load_lanes(pulls, j, lanes, lanes)
            if drops:
                is_dropped = at.is_dropped(table, pointer(seed, np.int64)[0], numbers + j)
                kept = select(is_dropped, zeros, weight * like(zeros, gain))
                pull = select(is_dropped, zeros, pull * like(zeros, gain))
            slope = chain_either(weight, pull - mean)
        store_lanes(scores, j, lanes, kept)
        store_lanes(pulls, j, lanes, slope)


@jitable
def _add_transposed(
    out: Pointer,
    length: int,
    a: Pointer,
    pitch: int,
    b: Pointer,
    ranges: Pointer,
    count: int,
    seen: int,
    tile: Tile,
) -> None:
    """Add `a.T @ b` for the keys that are seen, each tile of them over the rows that it is in the range of."""
    step = length * BYTES[tile.kind]
    for j in range(0, seen, tile.rows):
        low, high = count, 0
        for r in range(0, count, tile.rows):
            if (ranges[2 * r] < j + tile.rows) & (j < ranges[2 * r + 1]):
                low, high = min(low, r), min(count, r + tile.rows)
        if low < high:
            terms, lines = advance(a, low * pitch + j), address_of(b) + low * step
            blocks.add_product(
                advance(out, j * length), length, terms, 1, pitch, (lines, step, tile.kind), high - low, tile
            )
