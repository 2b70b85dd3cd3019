"""Attention, by a softmax that runs over one block of keys at a time, so that the scores are never held.

A task owns a block of a head's rows. It copies each block of keys and values once, for all those rows, and
then takes a tile of rows through scores, softmax and the weighted sum while its scores are in the first-level
cache. A few rows would not repay the copies, so they read keys and values where those lie.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import attention_blocks as blocks
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.attention_blocks import BYTES, SLOTS, STORED, Tile, padded, round_up
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain
from nbtensor._kernels.scalar.exponential import exp_flushed
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, like, pointer, prefetch, select
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, spread, store_lanes

FEW = 16  # rows of a head, up to which its keys are read in place
REGISTERS = 12  # for sums, of the 16 that AVX2 has
TERMS = 32  # multiply-adds that take about as long as one element of an elementwise op


def attend(q: Array, k: Array, v: Array, mask: Any, seed: Any, settings: at.Settings) -> list[Array]:
    """The arrays of `result_types`. No size is 0 but the width of the keys."""
    return forward(q, k, v, mask, seed, settings, FEW)


def forward(
    q: Array, k: Array, v: Array, mask: Any, seed: Any, settings: at.Settings, few: int
) -> list[Array]:
    out, sums = [buffer_pool.empty(*pair) for pair in at.result_types(q, k, v, settings=settings)]
    table, heads, rows = at.plan_for(q, k, v, mask, out, None, settings)
    kinds, (keys, width), value_width = at.kinds_of(q, k, mask), k.shape[-2:], v.shape[-1]
    is_dense = k.strides[-1] == v.strides[-1] == k.itemsize
    tile, in_place = _tile_for(kinds[0], rows if rows <= few and is_dense else 0, width, value_width)
    most = tuning.task_count(heads * rows * keys * (width + value_width) // TERMS, heads * rows)
    row_block, key_block = tuning.attention_blocks[0]
    row_block = round_up(rows if in_place else min(row_block, -(-heads * rows // most), rows), tile.rows)
    key_block = round_up(min(key_block, keys), blocks.WIDEST)
    wide, value_wide, pitch = (
        round_up(width, tile.width),
        round_up(value_width, tile.width),
        key_block + blocks.WIDEST,
    )
    copied = 0 if in_place else key_block
    lengths = (
        row_block * wide, row_block * value_wide, row_block * 2 * tile.lanes, 2 * tile.rows * pitch,
        copied * wide, copied * max(wide, value_wide),
    )  # fmt: skip
    _kernel(tile, in_place, *kinds[1:]).run(
        heads * -(-rows // row_block), table, *[0 if x is None else address(x) for x in (q, k, v, mask, out, seed)],
        sums, settings.scale, settings.gain, row_block, key_block, Scratch(int64, row_block * SLOTS),
        *[Scratch(q.dtype, length) for length in lengths], threads=most,
    )  # fmt: skip
    return [out, sums]


@functools.lru_cache(maxsize=512)
def _tile_for(kind: str, few_rows: int, width: int, value_width: int) -> tuple[Tile, bool]:
    """And whether it reads in place, for which keys and values must be whole registers."""
    tile = Tile.of(kind)
    if not few_rows or width % tile.lanes or value_width % tile.lanes:
        return tile, False
    rows = -(-few_rows // -(-few_rows // 4))
    return tile._replace(
        rows=rows, width=min(value_width & -value_width, (4 if rows < 4 else 2) * tile.lanes)
    ), True


@functools.cache
def _kernel(tile: Tile, in_place: bool, kind: str, added: str) -> Kernel:
    lanes, size = tile.lanes, BYTES[tile.kind]

    def attend(
        task: int, table: ConstPointer, q: int, k: int, v: int, mask: int, out: int, seed: int, sums: Pointer,
        scale: float, gain: float, row_block: int, key_block: int, places: Pointer, queries: Pointer,
        results: Pointer, running: Pointer, scores: Pointer, panels: Pointer, values: Pointer,
    ) -> None:  # fmt: skip
        width, value_width, pitch = table[at.WIDTH], table[at.VALUE_WIDTH], key_block + blocks.WIDEST
        wide, value_wide = padded(width, tile.width), padded(value_width, tile.width)
        parts, bias = (table[at.ROWS] + row_block - 1) // row_block, advance(scores, tile.rows * pitch)
        head = at.head_places(table, (q, k, v, mask, out, 0, 0, 0, 0), task // parts)
        first_row = (parts - 1 - task % parts) * row_block  # later rows see more keys, so they start first
        count = min(row_block, table[at.ROWS] - first_row)
        seen = blocks.place_rows(places, table, head, first_row, count, tile)
        factor = like(tile.zero, scale)
        blocks.copy_queries(
            queries, wide, table, places, at.QUERY, padded(count, tile.rows), width, factor, tile
        )
        for r in range(padded(count, tile.rows)):
            _start(advance(results, r * value_wide), value_wide, advance(running, 2 * lanes * r), tile)
        for first in range(0, seen, key_block):
            keys, is_copied = min(key_block, seen - first), False
            for r in range(0, count, tile.rows):
                own, rows, totals = (
                    advance(places, r * SLOTS),
                    advance(queries, r * wide),
                    advance(results, r * value_wide),
                )
                start, stop = blocks.visible(bias, pitch, table, own, first, keys, added, tile)
                if start >= stop:
                    continue
                if in_place:
                    _dot_keys(scores, pitch, rows, wide, table, head, first, start, stop, kind, tile)
                    down = table[at.DOWN + at.VALUE]
                    lines = head[at.VALUE] + (first + start) * down
                else:
                    if not is_copied:
                        blocks.copy_keys(values, wide, table, head, at.KEY, first, keys, width, kind, tile)
                        blocks.transpose_keys(panels, values, wide, keys, tile)
                        blocks.copy_keys(
                            values, value_wide, table, head, at.VALUE, first, keys, value_width, kind, tile
                        )
                        is_copied = True
                    blocks.dot_panels(scores, pitch, rows, panels, wide, width, start, stop, False, tile)
                    down = value_wide * size
                    lines = address_of(values) + start * down
                blocks.hide(scores, bias, pitch, table, own, first, start, stop, tile)
                _exponentiate(
                    scores, pitch, start, stop, advance(running, 2 * lanes * r), totals, value_wide, tile
                )
                if table[at.DROP_BELOW]:
                    _drop(scores, pitch, table, pointer(seed, np.int64)[0], own, first, start, stop, tile)
                weights, stored = advance(scores, start), kind if in_place else tile.kind
                blocks.add_product(
                    totals, value_wide, weights, pitch, 1, (lines, down, stored), stop - start, tile
                )
        for r in range(count):
            own, state = advance(places, r * SLOTS), advance(running, 2 * lanes * r)
            inverse = at.inverse_of(fold_lanes(load_lanes(state, lanes, lanes, lanes), "add"))
            sums[2 * own[at.QUERY_NUMBER]], sums[2 * own[at.QUERY_NUMBER] + 1] = (
                at.shift_for(state[0]),
                inverse,
            )
            for c in range(0, value_width, lanes):
                line = load_lanes(results, r * value_wide + c, lanes, lanes) * (inverse * like(inverse, gain))
                store_lanes(pointer(own[at.OUT], STORED[tile.kind]), c, min(lanes, value_width - c), line)

    return Kernel(attend, (tile, in_place, kind, added), native.DIRECT)


@jitable
def _start(result: Pointer, length: int, running: Pointer, tile: Tile) -> None:
    """A row's `running` state is a vector of its greatest score, and one of sums of exponentials."""
    lanes, zeros = tile.lanes, spread(tile.zero, tile.lanes)
    for c in range(0, length, lanes):
        store_lanes(result, c, lanes, zeros)
    store_lanes(running, 0, lanes, spread(at.hidden(tile.zero), lanes))
    store_lanes(running, lanes, lanes, zeros)


@jitable
def _dot_keys(
    scores: Pointer, pitch: int, queries: Pointer, wide: int, table: Pointer, head: Any, first: int, start: int,
    stop: int, kind: str, tile: Tile,
) -> None:  # fmt: skip
    """Of a tile of rows with keys where they lie, several at a time. Their values are fetched meanwhile."""
    lanes, rows, group = tile.lanes, tile.rows, 4 if 4 * tile.rows <= REGISTERS else 2
    down, value_down = table[at.DOWN + at.KEY], table[at.DOWN + at.VALUE]
    for j in range(start, stop, group):
        keys = [head[at.KEY] + (first + min(j + n, stop - 1)) * down for n in range(group)]
        sums = [spread(tile.zero, lanes) for n in range(rows * group)]
        for c in range(0, table[at.WIDTH], lanes):
            lines = [blocks.read(keys[n] + c * BYTES[kind], kind, lanes) for n in range(group)]
            own = [load_lanes(queries, r * wide + c, lanes, lanes) for r in range(rows)]
            sums = [fma(lines[n // rows], own[n % rows], sums[n]) for n in range(rows * group)]
        for c in range(0, table[at.VALUE_WIDTH] * BYTES[kind], 64):
            for n in unrolled_range(group):
                prefetch(head[at.VALUE] + (first + j + n) * value_down + c)
        for n in unrolled_range(rows * group):
            scores[n % rows * pitch + j + n // rows] = fold_lanes(sums[n], "add")


@jitable
def _exponentiate(
    scores: Pointer,
    pitch: int,
    start: int,
    stop: int,
    running: Pointer,
    results: Pointer,
    length: int,
    tile: Tile,
) -> None:
    """Turn a tile's scores into exponentials. Where a row's peak rises, what it has summed so far shrinks."""
    lanes, rows = tile.lanes, tile.rows
    peaks = [load_lanes(running, 2 * lanes * r, lanes, lanes) for r in range(rows)]
    for j in range(start, stop, lanes):
        peaks = [max(peaks[r], load_lanes(scores, r * pitch + j, lanes, lanes)) for r in range(rows)]
    tops = [fold_lanes(peaks[r], "max") for r in range(rows)]
    for r in unrolled_range(rows):
        running[2 * lanes * r + 1] = tops[r]
    for r in range(rows):
        state = advance(running, 2 * lanes * r)
        before, peak = state[0], state[1]
        shift, total = at.shift_for(peak), load_lanes(state, lanes, lanes, lanes)
        if (before < peak) & (before > at.hidden(before)):
            total = _shrunk(total, advance(results, r * length), length, exp_flushed(before - peak), lanes)
        for j in range(r * pitch + start, r * pitch + stop, lanes):
            powers = exp_flushed(load_lanes(scores, j, lanes, lanes) - shift)
            store_lanes(scores, j, lanes, powers)
            total += powers
        store_lanes(state, 0, lanes, spread(peak, lanes))
        store_lanes(state, lanes, lanes, total)


@jitable
def _shrunk(total: Scalar, result: Pointer, length: int, factor: Scalar, lanes: int) -> Scalar:
    for c in range(0, length, lanes):
        store_lanes(result, c, lanes, chain(factor, load_lanes(result, c, lanes, lanes)))
    return total * factor


@jitable
def _drop(
    weights: Pointer, pitch: int, table: Pointer, seed: int, places: Pointer, first: int, start: int, stop: int,
    tile: Tile,
) -> None:  # fmt: skip
    lanes = tile.lanes
    for r in range(tile.rows):
        numbers = places[r * SLOTS + at.SCORE_NUMBER] + first + lane_numbers(lanes)
        for j in range(start, stop, lanes):
            line = load_lanes(weights, r * pitch + j, lanes, lanes)
            store_lanes(
                weights,
                r * pitch + j,
                lanes,
                select(at.is_dropped(table, seed, numbers + j), tile.zero, line),
            )
