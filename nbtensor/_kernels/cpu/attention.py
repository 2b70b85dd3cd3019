"""Attention by an online softmax over blocks of keys, as in FlashAttention, so the scores are never stored.

A task owns a block of one head's query rows. It packs each block of keys and values once for all those rows,
and then takes a tile of rows through the scores, the softmax and the weighted sum while its scores are in L1.
A few rows would not repay the packing, so they read keys and values in place.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import attention_blocks as blocks
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.cpu.attention_blocks import (
    PITCH,
    SLOTS,
    KeySpan,
    OperandMatrix,
    RegisterTile,
    ScratchMatrix,
    padded,
    row,
    submatrix,
)
from nbtensor._kernels.layout import even_part_size, round_up
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain
from nbtensor._kernels.scalar.attention import BYTES, STORED
from nbtensor._kernels.scalar.exponential import exp_flushed
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import advance, fma, like, pointer, prefetch, select
from nbtensor._runtime.jit import ConstPointer, Pointer, Scalar, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, splat, store_lanes, sums_of_four

FEW = 16  # up to this many query rows in a head, its keys are read in place
FEW_AT_ONCE = 3  # such rows in a tile; with four keys they fill the registers of AVX2
# Offsets in a row's running state: its maximum before and after this block, and a vector of partial sums.
MAXIMUM, NEW_MAXIMUM, TOTALS = 0, 1, 16


def attend(
    q: Array, k: Array, v: Array, mask: Any, seed: Any, settings: at.AttentionOptions, few: int = FEW
) -> list[Array]:
    """Return the arrays that `result_types` describes. No operand may be empty."""
    out, sums = [buffer_pool.empty(*pair) for pair in at.result_types(q, k, v, settings=settings)]
    table, heads, rows = at.plan_for(q, k, v, mask, out, None, settings)
    kind, *others = at.kinds_of(q, k, mask)
    keys, width = k.shape[-2:]
    value_width = v.shape[-1]
    is_dense = k.strides[-1] == v.strides[-1] == k.itemsize
    tile, in_place = _tile_for(kind, rows if rows <= few and is_dense else 0, width, value_width)
    work = heads * max(rows, FEW) * keys * (width + value_width)  # few rows cost as much as `FEW`
    max_threads = tuning.task_count(work // blocks.TERMS_PER_ELEMENT, heads * rows)
    row_block, key_block = tuning.attention_blocks[0]
    row_block = round_up(min(rows, max(few, min(row_block, heads * rows // max_threads))), tile.rows)
    key_block = round_up(min(key_block, keys, blocks.MAX_KEYS), blocks.WIDEST)
    wide = round_up(max(width, value_width), tile.width)
    lengths = (
        *[row_block * wide] * 2,  # queries, results
        row_block * (TOTALS + tile.pair),  # running
        *[tile.rows * PITCH] * 2,  # scores, bias
        *[0 if in_place else key_block * wide] * 2,  # panels, copies
    )
    scratch = [Scratch(int64, row_block * SLOTS), *[Scratch(q.dtype, length) for length in lengths]]
    addresses = [0 if x is None else address(x) for x in (q, k, v, mask, out, seed)]
    _kernel(tile, in_place, *others).run(
        heads * -(-rows // row_block), table, *addresses, sums, settings.scale, settings.gain, row_block,
        key_block, *scratch, threads=max_threads,
    )  # fmt: skip
    return [out, sums]


@functools.lru_cache(maxsize=512)
def _tile_for(kind: str, few_rows: int, width: int, value_width: int) -> tuple[RegisterTile, bool]:
    """Return the tile, and whether it reads in place, which needs keys and values of whole vectors."""
    tile = RegisterTile.of(kind)
    lanes = max(4, tile.lanes)
    if not few_rows or width % lanes or value_width % lanes:
        return tile, False
    rows = even_part_size(few_rows, FEW_AT_ONCE)
    widest = lanes * (2 if rows == FEW_AT_ONCE else 4)
    return tile._replace(rows=rows, width=min(value_width & -value_width, widest), lanes=lanes), True


@functools.cache
def _kernel(tile: RegisterTile, in_place: bool, kind: str, mask_kind: str) -> Kernel:
    """Return the kernel for keys and values of dtype `kind`, and an additive mask of dtype `mask_kind`."""

    def attend(
        task: int, table: ConstPointer, q: int, k: int, v: int, mask: int, out: int, seed: int, sums: Pointer,
        scale: float, gain: float, row_block: int, key_block: int, places: Any, queries: Any, results: Any,
        running: Any, scores: Any, bias: Any, panels: Pointer, copies: Pointer,
    ) -> None:  # fmt: skip
        wide, value_wide = padded(table[at.WIDTH], tile.width), padded(table[at.VALUE_WIDTH], tile.width)
        places, running = ScratchMatrix(places, SLOTS), ScratchMatrix(running, TOTALS + tile.pair)
        queries, results = ScratchMatrix(queries, wide), ScratchMatrix(results, value_wide)
        scores, bias = ScratchMatrix(scores, PITCH), ScratchMatrix(bias, PITCH * table[at.MASK_VARIES])
        parts = (table[at.ROWS] + row_block - 1) // row_block
        origins = q, k, v, mask, out, 0, 0, 0, 0
        head, following = [at.head_places(table, origins, task // parts + n) for n in range(2)]
        top = (parts - 1 - task % parts) * row_block  # later rows see more keys, so they start first
        count = min(row_block, table[at.ROWS] - top)
        seen = blocks.place_rows(places, table, head, top, count, tile)
        blocks.copy_queries(queries, table, places, at.QUERY, padded(count, tile.rows), scale, tile)
        _start(results, running, padded(count, tile.rows), tile)
        for first in range(0, seen, key_block):
            block, is_copied = KeySpan(first, 0, min(key_block, seen - first)), False
            for r in range(0, count, tile.rows):
                tile_places = submatrix(places, r, 0)
                span = blocks.visible_span(bias, table, tile_places, block, mask_kind, tile)
                if span.start >= span.stop:
                    continue
                if in_place:
                    _dot_keys(scores, submatrix(queries, r, 0), table, head, span, kind, tile)
                    down = table[at.DOWN + at.VALUE]
                    values = OperandMatrix(head[at.VALUE] + (first + span.start) * down, down, kind)
                else:
                    if (parts == 1) & (first == 0):
                        blocks.prefetch_rows(table, following, (at.QUERY, at.KEY, at.VALUE, at.OUT), r, tile)
                    if not is_copied:
                        blocks.copy_keys(ScratchMatrix(copies, wide), table, head, at.KEY, block, kind, tile)
                        blocks.transpose_keys(panels, ScratchMatrix(copies, wide), block.stop, tile)
                        blocks.copy_keys(
                            ScratchMatrix(copies, value_wide), table, head, at.VALUE, block, kind, tile
                        )
                        is_copied = True
                    blocks.dot_panels(
                        scores, submatrix(queries, r, 0), panels, table[at.WIDTH], span, False, tile
                    )
                    values = blocks.as_operand(ScratchMatrix(copies, value_wide), span.start, tile)
                blocks.apply_mask(scores, bias, table, tile_places, span, tile)
                _exponentiate(scores, span, submatrix(running, r, 0), submatrix(results, r, 0), tile)
                if table[at.DROP_BELOW]:
                    _drop(scores, span, table, tile_places, pointer(seed, np.int64)[0], tile)
                weights, depth = submatrix(scores, 0, span.start), span.stop - span.start
                blocks.add_product(submatrix(results, r, 0), weights, 1, values, depth, tile)
        for r in range(count):
            _finish(row(places, r), row(running, r), row(results, r), table[at.VALUE_WIDTH], sums, gain, tile)

    return Kernel(attend, (tile, in_place, kind, mask_kind), native.DIRECT)


@jitable
def _start(results: ScratchMatrix, running: ScratchMatrix, count: int, tile: RegisterTile) -> None:
    """Zero the results of `count` rows, and reset their running maxima and sums."""
    blocks.fill(results.data, 0, count * results.pitch, tile.zero, tile.width)
    for r in range(count):
        row(running, r)[MAXIMUM] = at.minus_infinity(tile.zero)
        store_lanes(row(running, r), TOTALS, tile.pair, splat(tile.zero, tile.pair))


@jitable
def _dot_keys(
    scores: ScratchMatrix,
    queries: ScratchMatrix,
    table: Pointer,
    head: Sequence[int],
    span: KeySpan,
    kind: str,
    tile: RegisterTile,
) -> None:
    """Score a tile of rows against keys that are read in place, four at a time, and prefetch their values."""
    lanes, rows, down, value_down = tile.lanes, tile.rows, table[at.DOWN + at.KEY], table[at.DOWN + at.VALUE]
    for j in range(span.start, span.stop, 4):
        keys = [head[at.KEY] + (span.first + min(j + n, span.stop - 1)) * down for n in range(4)]
        sums = [[splat(tile.zero, lanes) for n in range(4)] for r in range(rows)]
        for c in range(0, table[at.WIDTH], lanes):
            query_parts = [load_lanes(row(queries, r), c, lanes, lanes) for r in range(rows)]
            lines = [blocks.read(keys[n] + c * BYTES[kind], kind, lanes) for n in range(4)]
            terms = [[fma(lines[n], query_parts[r], sums[r][n]) for r in range(rows)] for n in range(4)]
            sums = [[terms[n][r] for n in range(4)] for r in range(rows)]
        for c in range(0, table[at.VALUE_WIDTH] * BYTES[kind], 64):
            for n in unrolled_range(4):
                prefetch(head[at.VALUE] + (span.first + j + n) * value_down + c)
        for r in unrolled_range(rows):
            store_lanes(row(scores, r), j, 4, sums_of_four(sums[r]))


@jitable
def _exponentiate(
    scores: ScratchMatrix, span: KeySpan, running: ScratchMatrix, results: ScratchMatrix, tile: RegisterTile
) -> None:
    """Exponentiate a tile's scores. Where a row's maximum rises, rescale what it has summed so far."""
    lanes, pair, rows = tile.lanes, tile.pair, tile.rows
    maxima = [splat(row(running, r)[MAXIMUM], pair) for r in range(rows)]
    for j in range(span.start, span.stop, pair):
        maxima = [max(maxima[r], load_lanes(row(scores, r), j, pair, pair)) for r in range(rows)]
    for r in unrolled_range(rows):
        row(running, r)[NEW_MAXIMUM] = fold_lanes(maxima[r], "max")
    for r in range(rows):
        state, line, result = row(running, r), row(scores, r), row(results, r)
        before, maximum, total = state[MAXIMUM], state[NEW_MAXIMUM], load_lanes(state, TOTALS, pair, pair)
        if (before < maximum) & (before > at.minus_infinity(before)):
            factor = splat(exp_flushed(before - maximum), lanes)
            for c in range(0, results.pitch, lanes):
                store_lanes(result, c, lanes, chain(factor, load_lanes(result, c, lanes, lanes)))
            total *= exp_flushed(before - maximum)
        shift, rest = at.shift_for(maximum), span.start + (padded(span.stop, pair) - span.start & -2 * pair)
        for j in range(span.start, rest, 2 * pair):  # four registers hide the polynomial's latency
            store_lanes(line, j, 2 * pair, exp_flushed(load_lanes(line, j, 2 * pair, 2 * pair) - shift))
            total = total + load_lanes(line, j, pair, pair) + load_lanes(line, j + pair, pair, pair)
        if rest < span.stop:
            store_lanes(line, rest, pair, exp_flushed(load_lanes(line, rest, pair, pair) - shift))
            total += load_lanes(line, rest, pair, pair)
        state[MAXIMUM] = maximum
        store_lanes(state, TOTALS, pair, total)


@jitable
def _drop(
    weights: ScratchMatrix,
    span: KeySpan,
    table: Pointer,
    places: ScratchMatrix,
    seed: int,
    tile: RegisterTile,
) -> None:
    """Apply dropout's mask to a tile of weights. `_finish` applies its gain."""
    pair = tile.pair
    for r in range(tile.rows):
        line, numbers = row(weights, r), row(places, r)[at.SCORE_NUMBER] + span.first + lane_numbers(pair)
        for j in range(span.start, span.stop, pair):
            kept = select(at.is_dropped(table, seed, numbers + j), tile.zero, 1)
            store_lanes(line, j, pair, load_lanes(line, j, pair, pair) * kept)


@jitable
def _finish(
    places: Pointer,
    state: Pointer,
    result: Pointer,
    length: int,
    sums: Pointer,
    gain: Scalar,
    tile: RegisterTile,
) -> None:
    """Normalize and store a row's result, and save its shift and reciprocal sum for the backward pass."""
    lanes, saved = tile.lanes, advance(sums, 2 * places[at.QUERY_NUMBER])
    inverse = at.inverse_of(fold_lanes(load_lanes(state, TOTALS, tile.pair, tile.pair), "add"))
    saved[0], saved[1] = at.shift_for(state[MAXIMUM]), inverse
    target, factor = pointer(places[at.OUT], STORED[tile.kind]), inverse * like(inverse, gain)
    for c in range(0, length, lanes):
        store_lanes(target, c, min(lanes, length - c), load_lanes(result, c, lanes, lanes) * factor)
