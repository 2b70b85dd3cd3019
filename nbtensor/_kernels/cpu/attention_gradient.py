"""The gradients of attention. Each block of scores is computed again, and serves all three.

A head's blocks of rows are dealt into some parts, and so are its blocks of keys. In each round, a task pairs
one part of the keys with one of the rows, which no other task then has. So all add straight into the results,
in an order that sizes alone decide.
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
    Matrix,
    Span,
    Tile,
    padded,
    part,
    round_up,
    row,
)
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._runtime import buffer_pool, native
from nbtensor._runtime.intrinsics import advance, like, pointer, select
from nbtensor._runtime.jit import ConstPointer, Pointer, jitable
from nbtensor._runtime.kernel import Kernel, Scratch, address
from nbtensor._runtime.lanes import fold_lanes, lane_numbers, load_lanes, spread, store_lanes

ENOUGH_TASKS = 32  # in a round. More would suit more threads, and take more rounds
LEAST_BLOCKS = 2  # in a part
FETCHED = at.QUERY, at.KEY, at.VALUE, at.OUT, at.GRAD  # of the next head


class _Saved(NamedTuple):
    """What turns scores into weights and their gradients. `sums` and `means` go by the number of a query."""

    sums: Pointer
    means: Pointer
    seed: int
    gain: float


def gradients(
    q: Array, k: Array, v: Array, mask: Any, seed: Any, grad: Array, out: Array, sums: Array,
    settings: at.Settings,
) -> list[Array]:  # fmt: skip
    """The arrays of `gradient_types`. `out` and the contiguous `sums` are what `attend` gave."""
    if q.shape[-2] <= attention.FEW:  # their scores may have been rounded otherwise, which large ones show
        out, sums = attention.attend(q, k, v, mask, seed, settings, few=0)
    results = [buffer_pool.empty(*pair) for pair in at.gradient_types(q, k, v, settings=settings)]
    means = buffer_pool.empty(sums.shape[:-1], q.dtype)
    table, heads, rows = at.plan_for(q, k, v, mask, out, grad, settings)
    (kind, *others), (keys, width), value_width = at.kinds_of(q, k, mask), k.shape[-2:], v.shape[-1]
    tile, (row_block, key_block) = Tile.of(kind), tuning.attention_blocks[1]
    row_block = round_up(min(row_block, rows), tile.rows)
    key_block = round_up(min(key_block, keys, blocks.MOST_KEYS), blocks.WIDEST)
    parts = max(1, min(-(-ENOUGH_TASKS // heads), min(rows // row_block, keys // key_block) // LEAST_BLOCKS))
    wide = round_up(max(width, value_width), tile.width)
    lengths = (
        *[row_block * wide] * 2,
        tile.rows * wide,
        *[(key_block + tile.rows) * wide] * 5,
        *[row_block * PITCH] * 2,
        tile.rows * PITCH,
    )
    scratch = [Scratch(int64, row_block * SLOTS)] * 2 + [Scratch(q.dtype, length) for length in lengths]
    addresses = [0 if x is None else address(x) for x in (q, k, v, mask, out, grad, seed)]
    threads = tuning.task_count(heads * rows * keys * (width + value_width) // blocks.TERMS, heads * parts)
    for turn in range(parts):
        _kernel(tile, *others).run(
            heads * parts, table, *addresses, sums, means, *results, settings.scale, settings.gain, row_block,
            key_block, parts, turn, *scratch, threads=threads,
        )  # fmt: skip
    return results


@functools.cache
def _kernel(tile: Tile, kind: str, added: str) -> Kernel:
    def gradients(
        task: int, table: ConstPointer, q: int, k: int, v: int, mask: int, out: int, grad: int, seed: int,
        sums: Pointer, means: Pointer, for_q: Pointer, for_k: Pointer, for_v: Pointer, scale: float,
        gain: float, row_block: int, key_block: int, parts: int, turn: int, places: Any, spans: Pointer,
        queries: Any, grads: Any, query_sums: Any, keys: Any, key_panels: Pointer, value_panels: Pointer,
        key_sums: Any, value_sums: Any, weights: Any, slopes: Any, bias: Any,
    ) -> None:  # fmt: skip
        rows, width, value_width = table[at.ROWS], table[at.WIDTH], table[at.VALUE_WIDTH]
        wide, value_wide = padded(width, tile.width), padded(value_width, tile.width)
        queries, query_sums = Matrix(queries, wide), Matrix(query_sums, wide)
        keys, key_sums = Matrix(keys, wide), Matrix(key_sums, wide)
        grads, value_sums = Matrix(grads, value_wide), Matrix(value_sums, value_wide)
        weights, slopes = Matrix(weights, PITCH), Matrix(slopes, PITCH)
        places, bias = Matrix(places, SLOTS), Matrix(bias, PITCH * table[at.MASK_VARIES])
        for_q, for_k, for_v = Matrix(for_q, width), Matrix(for_k, width), Matrix(for_v, value_width)
        origins, mine = (q, k, v, mask, out, grad, 0, 0, 0), task % parts
        head, following = [at.head_places(table, origins, task // parts + n) for n in range(2)]
        for top in range(mine * row_block, rows if turn == 0 else 0, parts * row_block):
            blocks.place_rows(places, table, head, top, min(row_block, rows - top), tile)
            for r in range(min(row_block, rows - top)):
                _prepare(table, part(places, r, 0), grads, means, for_q, tile)
        for first in range(mine * key_block, table[at.KEYS], parts * key_block):
            block = Span(first, 0, min(key_block, table[at.KEYS] - first))
            blocks.copy_keys(value_sums, table, head, at.VALUE, block, kind, tile)
            blocks.transpose_keys(value_panels, value_sums, block.stop, tile)
            blocks.copy_keys(keys, table, head, at.KEY, block, kind, tile)
            blocks.transpose_keys(key_panels, keys, block.stop, tile)
            _clear(key_sums, block.stop + tile.rows, tile)
            _clear(value_sums, block.stop + tile.rows, tile)
            for top in range((mine + turn) % parts * row_block, rows, parts * row_block):
                count = min(row_block, rows - top)
                seen = min(block.stop, blocks.place_rows(places, table, head, top, count, tile) - first)
                if seen <= 0:
                    continue
                blocks.copy_queries(queries, table, places, at.QUERY, padded(count, tile.rows), scale, tile)
                blocks.copy_queries(grads, table, places, at.GRAD, padded(count, tile.rows), 1, tile)
                for r in range(0, count, tile.rows):
                    own, scores, pulls = part(places, r, 0), part(weights, r, 0), part(slopes, r, 0)
                    if (parts == 1) & (first == 0):
                        blocks.fetch(table, following, FETCHED, top + r, tile)
                    span = blocks.visible(bias, table, own, block, added, tile)
                    spans[r], spans[r + 1] = span.start, span.stop
                    if span.start < span.stop:
                        blocks.dot_panels(scores, part(queries, r, 0), key_panels, width, span, False, tile)
                        blocks.hide(scores, bias, table, own, span, tile)
                        blocks.dot_panels(
                            pulls, part(grads, r, 0), value_panels, value_width, span, True, tile
                        )
                        _differentiate(scores, pulls, span, table, own, _Saved(sums, means, seed, gain), tile)
                        _clear(query_sums, tile.rows, tile)
                        terms, lines = part(pulls, 0, span.start), blocks.lines_of(keys, span.start, tile)
                        blocks.add_product(query_sums, terms, 1, lines, span.stop - span.start, tile)
                        for n in range(min(tile.rows, count - r)):
                            _store(for_q, row(own, n)[at.QUERY_NUMBER], row(query_sums, n), scale, True, tile)
                    _clear_outside(scores, pulls, span, seen, tile)
                _add_transposed(value_sums, weights, grads, spans, count, seen, tile)
                _add_transposed(key_sums, slopes, queries, spans, count, seen, tile)
            for j in range(block.stop):
                _store(for_k, head[at.KEY_NUMBER] + first + j, row(key_sums, j), 1, turn > 0, tile)
                _store(for_v, head[at.KEY_NUMBER] + first + j, row(value_sums, j), 1, turn > 0, tile)

    return Kernel(gradients, (tile, kind, added), native.DIRECT)


@jitable
def _prepare(
    table: Pointer, places: Matrix, spare: Matrix, means: Pointer, for_q: Matrix, tile: Tile
) -> None:
    """Clear a query's gradient, and find the mean under its weights of their gradients.

    That is the dot product of its result with the gradient of that.
    """
    lanes, number, zeros = tile.lanes, places.data[at.QUERY_NUMBER], spread(tile.zero, tile.lanes)
    blocks.copy_queries(spare, table, places, at.GRAD, 1, 1, tile)
    blocks.copy_queries(part(spare, 1, 0), table, places, at.OUT, 1, 1, tile)
    total = zeros
    for c in range(0, spare.pitch, lanes):
        total += chain_either(
            load_lanes(spare.data, c, lanes, lanes), load_lanes(row(spare, 1), c, lanes, lanes)
        )
    means[number] = fold_lanes(total, "add")
    for c in range(0, for_q.pitch, lanes):
        store_lanes(row(for_q, number), c, min(lanes, for_q.pitch - c), zeros)


@jitable
def _clear(matrix: Matrix, rows: int, tile: Tile) -> None:
    blocks.fill(matrix.data, 0, rows * matrix.pitch, tile.zero, tile.width)


@jitable
def _store(result: Matrix, number: int, source: Pointer, factor: float, adds: bool, tile: Tile) -> None:
    lanes, target = tile.lanes, row(result, number)
    for c in range(0, result.pitch, lanes):
        count, line = (
            min(lanes, result.pitch - c),
            load_lanes(source, c, lanes, lanes) * like(tile.zero, factor),
        )
        if adds:
            line += load_lanes(target, c, count, lanes)
        store_lanes(target, c, count, line)


@jitable
def _differentiate(
    scores: Matrix, pulls: Matrix, span: Span, table: Pointer, places: Matrix, saved: _Saved, tile: Tile
) -> None:
    """Turn a tile's scores into weights, and the gradients of those into the gradients of the scores."""
    pair, drops = tile.pair, table[at.DROP_BELOW] != 0
    for r in range(tile.rows):
        own, number = row(places, r), row(places, r)[at.QUERY_NUMBER]
        shift, inverse, mean = saved.sums[2 * number], saved.sums[2 * number + 1], saved.means[number]
        for j in range(span.start, span.stop, pair):
            weight = at.weight_of(load_lanes(row(scores, r), j, pair, pair), shift, inverse)
            kept, pull = weight, load_lanes(row(pulls, r), j, pair, pair)
            if drops:
                numbers, gain = (
                    own[at.SCORE_NUMBER] + span.first + j + lane_numbers(pair),
                    like(mean, saved.gain),
                )
                is_dropped = at.is_dropped(table, pointer(saved.seed, np.int64)[0], numbers)
                kept, pull = (
                    select(is_dropped, tile.zero, kept * gain),
                    select(is_dropped, tile.zero, pull * gain),
                )
            store_lanes(row(scores, r), j, pair, kept)
            store_lanes(row(pulls, r), j, pair, chain_either(weight, pull - mean))


@jitable
def _clear_outside(weights: Matrix, slopes: Matrix, span: Span, seen: int, tile: Tile) -> None:
    """A tile of keys may reach past the span of a tile of rows."""
    pair, end = tile.pair, padded(seen, tile.rows)
    start, stop = min(span.start, end), padded(span.stop, pair)
    if (start > 0) | (stop < end):
        for r in range(2 * tile.rows):
            own = row(weights, r) if r < tile.rows else row(slopes, r - tile.rows)
            blocks.fill(own, 0, start, tile.zero, pair)
            blocks.fill(own, stop, end, tile.zero, pair)


@jitable
def _add_transposed(
    out: Matrix, a: Matrix, b: Matrix, spans: Pointer, count: int, seen: int, tile: Tile
) -> None:
    """Add `a.T @ b`, each tile of keys over the rows from the first that sees any of them to the last."""
    rows = tile.rows
    for j in range(0, seen, rows):
        top, last = 0, (count - 1) // rows * rows
        while top <= last and not _meets(advance(spans, top), j, rows):
            top += rows
        while top < last and not _meets(advance(spans, last), j, rows):
            last -= rows
        if top <= last:
            columns, depth = Matrix(advance(row(a, top), j), 1), min(count, last + rows) - top
            blocks.add_product(part(out, j, 0), columns, a.pitch, blocks.lines_of(b, top, tile), depth, tile)


@jitable
def _meets(span: Pointer, first: int, count: int) -> bool:
    return max(span[0], first) < min(span[1], first + count)
