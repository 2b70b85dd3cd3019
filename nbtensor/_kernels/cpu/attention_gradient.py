"""The backward pass of attention. Each block of scores is recomputed once, and serves all three gradients.

A head's blocks of rows are divided round-robin into parts, and so are its blocks of keys. In each round, a
task pairs one part of the keys with one part of the rows, which no other task has in that round. So all tasks
add directly into the results, in an order that depends on sizes alone.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._kernels.cpu import attention, tuning
from nbtensor._kernels.cpu import attention_blocks as blocks
from nbtensor._kernels.cpu.attention_blocks import (
    PITCH,
    SLOTS,
    KeySpan,
    RegisterTile,
    ScratchMatrix,
    padded,
    row,
    submatrix,
)
from nbtensor._kernels.layout import round_up
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import advance, like, pointer, select
from nbtensor._runtime.jit import ConstPointer, Pointer, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, splat, store_lanes

ENOUGH_TASKS = 32  # tasks in a round; more would suit more threads, and take more rounds
MIN_BLOCKS = 2  # the fewest blocks in a part
PREFETCHED = at.QUERY, at.KEY, at.VALUE, at.OUT, at.GRAD  # prefetched for the next head


class _Residuals(NamedTuple):
    """What is needed to turn scores into weights and cotangents. `sums` and `means` are indexed by query."""

    sums: Pointer
    means: Pointer
    seed: int
    gain: float


def gradients(
    q: Array, k: Array, v: Array, mask: Any, seed: Any, grad: Array, out: Array, sums: Array,
    settings: at.AttentionOptions,
) -> list[Array]:  # fmt: skip
    """Return the arrays that `gradient_types` describes. `out` and the contiguous `sums` are `attend`'s."""
    # The in-place forward kernel rounds scores differently, which matters when they are large.
    if q.shape[-2] <= attention.FEW:
        out, sums = attention.attend(q, k, v, mask, seed, settings, few=0)
    results = [buffer_pool.empty(*pair) for pair in at.gradient_types(q, k, v, settings=settings)]
    means = buffer_pool.empty(sums.shape[:-1], q.dtype)
    table, heads, rows = at.plan_for(q, k, v, mask, out, grad, settings)
    kind, *others = at.kinds_of(q, k, mask)
    keys, width = k.shape[-2:]
    value_width = v.shape[-1]
    tile, (row_block, key_block) = RegisterTile.of(kind), tuning.attention_blocks[1]
    row_block = round_up(min(row_block, rows), tile.rows)
    key_block = round_up(min(key_block, keys, blocks.MAX_KEYS), blocks.WIDEST)
    parts = max(1, min(-(-ENOUGH_TASKS // heads), min(rows // row_block, keys // key_block) // MIN_BLOCKS))
    wide = round_up(max(width, value_width), tile.width)
    lengths = (
        *[row_block * wide] * 2,  # queries, grads
        tile.rows * wide,  # query_sums
        *[(key_block + tile.rows) * wide] * 5,  # keys, key_panels, value_panels, key_sums, value_sums
        *[row_block * PITCH] * 2,  # weights, score_grads
        tile.rows * PITCH,  # bias
    )
    scratch = [Scratch(int64, row_block * SLOTS)] * 2 + [Scratch(q.dtype, length) for length in lengths]
    addresses = [0 if x is None else address(x) for x in (q, k, v, mask, out, grad, seed)]
    work = heads * rows * keys * (width + value_width)
    threads = tuning.task_count(work // blocks.TERMS_PER_ELEMENT, heads * parts)
    for round_no in range(parts):
        _kernel(tile, *others).run(
            heads * parts, table, *addresses, sums, means, *results, settings.scale, settings.gain, row_block,
            key_block, parts, round_no, *scratch, threads=threads,
        )  # fmt: skip
    return results


@functools.cache
def _kernel(tile: RegisterTile, kind: str, mask_kind: str) -> Kernel:
    def gradients(
        task: int, table: ConstPointer, q: int, k: int, v: int, mask: int, out: int, grad: int, seed: int,
        sums: Pointer, means: Pointer, grad_q: Pointer, grad_k: Pointer, grad_v: Pointer, scale: float,
        gain: float, row_block: int, key_block: int, parts: int, round_no: int, places: Any, spans: Pointer,
        queries: Any, grads: Any, query_sums: Any, keys: Any, key_panels: Pointer, value_panels: Pointer,
        key_sums: Any, value_sums: Any, weights: Any, score_grads: Any, bias: Any,
    ) -> None:  # fmt: skip
        rows, width, value_width = table[at.ROWS], table[at.WIDTH], table[at.VALUE_WIDTH]
        wide, value_wide = padded(width, tile.width), padded(value_width, tile.width)
        queries, query_sums = ScratchMatrix(queries, wide), ScratchMatrix(query_sums, wide)
        keys, key_sums = ScratchMatrix(keys, wide), ScratchMatrix(key_sums, wide)
        grads, value_sums = ScratchMatrix(grads, value_wide), ScratchMatrix(value_sums, value_wide)
        weights, score_grads = ScratchMatrix(weights, PITCH), ScratchMatrix(score_grads, PITCH)
        places, bias = ScratchMatrix(places, SLOTS), ScratchMatrix(bias, PITCH * table[at.MASK_VARIES])
        grad_q, grad_k = ScratchMatrix(grad_q, width), ScratchMatrix(grad_k, width)
        grad_v = ScratchMatrix(grad_v, value_width)
        origins, own_part = (q, k, v, mask, out, grad, 0, 0, 0), task % parts
        head, following = [at.head_places(table, origins, task // parts + n) for n in range(2)]
        for top in range(own_part * row_block, rows if round_no == 0 else 0, parts * row_block):
            blocks.place_rows(places, table, head, top, min(row_block, rows - top), tile)
            for r in range(min(row_block, rows - top)):
                _start_query(table, submatrix(places, r, 0), grads, means, grad_q, tile)
        for first in range(own_part * key_block, table[at.KEYS], parts * key_block):
            block = KeySpan(first, 0, min(key_block, table[at.KEYS] - first))
            # The values pass through `value_sums`, which is not in use yet, on the way to their panels.
            blocks.copy_keys(value_sums, table, head, at.VALUE, block, kind, tile)
            blocks.transpose_keys(value_panels, value_sums, block.stop, tile)
            blocks.copy_keys(keys, table, head, at.KEY, block, kind, tile)
            blocks.transpose_keys(key_panels, keys, block.stop, tile)
            _clear(key_sums, block.stop + tile.rows, tile)
            _clear(value_sums, block.stop + tile.rows, tile)
            for top in range((own_part + round_no) % parts * row_block, rows, parts * row_block):
                count = min(row_block, rows - top)
                seen = min(block.stop, blocks.place_rows(places, table, head, top, count, tile) - first)
                if seen <= 0:
                    continue
                blocks.copy_queries(queries, table, places, at.QUERY, padded(count, tile.rows), scale, tile)
                blocks.copy_queries(grads, table, places, at.GRAD, padded(count, tile.rows), 1, tile)
                for r in range(0, count, tile.rows):
                    row_places = submatrix(places, r, 0)
                    scores = submatrix(weights, r, 0)
                    cotangents = submatrix(score_grads, r, 0)
                    if (parts == 1) & (first == 0):
                        blocks.prefetch_rows(table, following, PREFETCHED, top + r, tile)
                    span = blocks.visible_span(bias, table, row_places, block, mask_kind, tile)
                    spans[r], spans[r + 1] = span.start, span.stop
                    if span.start < span.stop:
                        blocks.dot_panels(
                            scores, submatrix(queries, r, 0), key_panels, width, span, False, tile
                        )
                        blocks.apply_mask(scores, bias, table, row_places, span, tile)
                        blocks.dot_panels(
                            cotangents, submatrix(grads, r, 0), value_panels, value_width, span, True, tile
                        )
                        _differentiate(
                            scores,
                            cotangents,
                            span,
                            table,
                            row_places,
                            _Residuals(sums, means, seed, gain),
                            tile,
                        )
                        _clear(query_sums, tile.rows, tile)
                        terms = submatrix(cotangents, 0, span.start)
                        lines = blocks.as_operand(keys, span.start, tile)
                        blocks.add_product(query_sums, terms, 1, lines, span.stop - span.start, tile)
                        for n in range(min(tile.rows, count - r)):
                            _store(
                                grad_q,
                                row(row_places, n)[at.QUERY_NUMBER],
                                row(query_sums, n),
                                scale,
                                True,
                                tile,
                            )
                    _clear_outside(scores, cotangents, span, seen, tile)
                _add_transposed(value_sums, weights, grads, spans, count, seen, tile)
                _add_transposed(key_sums, score_grads, queries, spans, count, seen, tile)
            for j in range(block.stop):
                _store(grad_k, head[at.KEY_NUMBER] + first + j, row(key_sums, j), 1, round_no > 0, tile)
                _store(grad_v, head[at.KEY_NUMBER] + first + j, row(value_sums, j), 1, round_no > 0, tile)

    return Kernel(gradients, (tile, kind, mask_kind), native.DIRECT)


@jitable
def _start_query(
    table: Pointer,
    places: ScratchMatrix,
    buffer: ScratchMatrix,
    means: Pointer,
    grad_q: ScratchMatrix,
    tile: RegisterTile,
) -> None:
    """Zero a query's gradient, and compute the weighted mean of its weights' cotangents.

    That mean equals the dot product of the query's result with that result's cotangent.
    """
    lanes, number, zeros = tile.lanes, places.data[at.QUERY_NUMBER], splat(tile.zero, tile.lanes)
    blocks.copy_queries(buffer, table, places, at.GRAD, 1, 1, tile)
    blocks.copy_queries(submatrix(buffer, 1, 0), table, places, at.OUT, 1, 1, tile)
    total = zeros
    for c in range(0, buffer.pitch, lanes):
        total += chain_either(
            load_lanes(buffer.data, c, lanes, lanes), load_lanes(row(buffer, 1), c, lanes, lanes)
        )
    means[number] = fold_lanes(total, "add")
    for c in range(0, grad_q.pitch, lanes):
        store_lanes(row(grad_q, number), c, min(lanes, grad_q.pitch - c), zeros)


@jitable
def _clear(matrix: ScratchMatrix, rows: int, tile: RegisterTile) -> None:
    blocks.fill(matrix.data, 0, rows * matrix.pitch, tile.zero, tile.width)


@jitable
def _store(
    result: ScratchMatrix, number: int, source: Pointer, factor: float, adds: bool, tile: RegisterTile
) -> None:
    """Store `source * factor` in row `number` of `result`, or if it `adds`, add it there."""
    lanes, target = tile.lanes, row(result, number)
    for c in range(0, result.pitch, lanes):
        count = min(lanes, result.pitch - c)
        line = load_lanes(source, c, lanes, lanes) * like(tile.zero, factor)
        if adds:
            line += load_lanes(target, c, count, lanes)
        store_lanes(target, c, count, line)


@jitable
def _differentiate(
    scores: ScratchMatrix,
    cotangents: ScratchMatrix,
    span: KeySpan,
    table: Pointer,
    places: ScratchMatrix,
    saved: _Residuals,
    tile: RegisterTile,
) -> None:
    """Turn a tile's scores into weights, and the weights' cotangents into the scores' cotangents."""
    pair, drops = tile.pair, table[at.DROP_BELOW] != 0
    for r in range(tile.rows):
        row_places, number = row(places, r), row(places, r)[at.QUERY_NUMBER]
        shift, inverse, mean = saved.sums[2 * number], saved.sums[2 * number + 1], saved.means[number]
        for j in range(span.start, span.stop, pair):
            weight = at.weight_of(load_lanes(row(scores, r), j, pair, pair), shift, inverse)
            kept, cotangent = weight, load_lanes(row(cotangents, r), j, pair, pair)
            if drops:
                numbers = row_places[at.SCORE_NUMBER] + span.first + j + lane_numbers(pair)
                gain = like(mean, saved.gain)
                is_dropped = at.is_dropped(table, pointer(saved.seed, np.int64)[0], numbers)
                kept = select(is_dropped, tile.zero, kept * gain)
                cotangent = select(is_dropped, tile.zero, cotangent * gain)
            store_lanes(row(scores, r), j, pair, kept)
            store_lanes(row(cotangents, r), j, pair, chain_either(weight, cotangent - mean))


@jitable
def _clear_outside(
    weights: ScratchMatrix, score_grads: ScratchMatrix, span: KeySpan, seen: int, tile: RegisterTile
) -> None:
    """Zero a tile's weights and cotangents outside its span, since a tile of keys may reach past that."""
    pair, end = tile.pair, padded(seen, tile.rows)
    start, stop = min(span.start, end), padded(span.stop, pair)
    if (start > 0) | (stop < end):
        for r in range(2 * tile.rows):
            line = row(weights, r) if r < tile.rows else row(score_grads, r - tile.rows)
            blocks.fill(line, 0, start, tile.zero, pair)
            blocks.fill(line, stop, end, tile.zero, pair)


@jitable
def _add_transposed(
    out: ScratchMatrix,
    a: ScratchMatrix,
    b: ScratchMatrix,
    spans: Pointer,
    count: int,
    seen: int,
    tile: RegisterTile,
) -> None:
    """Add `a.T @ b` to `out`.

    Each tile of keys sums over the rows from the first that sees it to the last.
    """
    rows = tile.rows
    for j in range(0, seen, rows):
        top, last = 0, (count - 1) // rows * rows
        while top <= last and not _overlaps(advance(spans, top), j, rows):
            top += rows
        while top < last and not _overlaps(advance(spans, last), j, rows):
            last -= rows
        if top <= last:
            columns, depth = ScratchMatrix(advance(row(a, top), j), 1), min(count, last + rows) - top
            blocks.add_product(
                submatrix(out, j, 0), columns, a.pitch, blocks.as_operand(b, top, tile), depth, tile
            )


@jitable
def _overlaps(span: Pointer, first: int, count: int) -> bool:
    return max(span[0], first) < min(span[1], first + count)
