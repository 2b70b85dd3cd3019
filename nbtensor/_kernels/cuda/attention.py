"""FlashAttention: an online softmax over one tile of keys at a time, so the scores never reach memory.

A thread block owns a tile of one head's query rows. If those are too few to fill the GPU, as when one token
is decoded, the keys are split into segments, whose results a second kernel merges in order.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import attention_tiles as tiles
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.attention_tiles import BlockState, OperandTile, TileConfig
from nbtensor._kernels.cuda.offsets import words_on
from nbtensor._kernels.cuda.operands import bits_of
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain
from nbtensor._kernels.scalar.attention import STORED
from nbtensor._kernels.scalar.exponential import exp_flushed
from nbtensor._runtime.cuda.intrinsics import block_index, thread_index
from nbtensor._runtime.cuda.kernel import THREADS, direct, kernel_family, min_blocks
from nbtensor._runtime.intrinsics import advance, from_bits, like, pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable


def attend(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, mask: Any, seed: Any, settings: at.AttentionOptions
) -> list[DeviceArray]:
    """Compute attention, and return the arrays that `result_types` describes. No operand may be empty."""
    gpu, (keys, columns) = q.gpu, v.shape[-2:]
    out, sums = [gpu.empty(*pair) for pair in at.result_types(q, k, v, settings=settings)]
    words, heads, rows = at.plan_for(q, k, v, mask, out, None, settings)
    table, tile = words_on(gpu, tuple(words.tolist())), TileConfig.of(at.kinds_of(q, k, mask), columns)
    blocks = heads * tuning.ceil_div(rows, tile.size) * tuning.ceil_div(columns, tile.across * tile.size)
    span = tuning.ceil_div(keys, tile.size * max(1, tuning.attention_blocks // blocks)) * tile.size
    segments, gain = tuning.ceil_div(keys, span), bits_of(settings.gain)
    partial = gpu.empty((heads * rows, segments, columns + 2), q.dtype) if segments > 1 else 0
    arrays = [0 if x is None else x for x in (q, k, v, mask, out, seed)]
    _attend(tile).run(
        gpu, blocks * segments, table, *arrays, sums, partial, bits_of(settings.scale), gain, segments, span
    )
    if segments > 1:
        _merge(tile.kind).run(
            gpu, tuning.ceil_div(out.size, THREADS), table, out, sums, partial, gain, segments, out.size
        )
    return [out, sums]


@kernel_family
def _attend(tile: TileConfig) -> Function:
    """A block takes a tile of query rows against one segment of `span` keys.

    With one segment it writes the result. With more it writes records to `partial`, for `_merge`.
    """
    side, size, number = tile.side, tile.size, STORED[tile.kind]
    area, wide = side * side, tile.across * size

    def run(
        words: int, q: int, k: int, v: int, mask: int, out: int, seed: int, sums: int, partial: int,
        scale: int, gain: int, segments: int, span: int,
    ) -> None:  # fmt: skip
        table = pointer(words, np.int64)
        rows, columns = table[at.ROWS], table[at.VALUE_WIDTH]
        down, across = (rows + size - 1) // size, (columns + wide - 1) // wide
        segment, rest = block_index() % segments, block_index() // segments
        # The last rows go first, since under a causal mask they attend to the most keys.
        left, top = rest % across * wide, (down - 1 - rest // across % down) * size
        block = tiles.block_for(table, (q, k, v, mask, out, 0, 0, 0, 0), rest // across // down, tile)
        tiles.store_row_entries(block, top, tile)
        results = tiles.zeros(tile.across * area, tile)
        maxima, totals, one = tiles.zeros(side, tile), tiles.zeros(side, tile), number(1)
        for i in range(side):
            maxima[i] = at.minus_infinity(one)
        stop = min((segment + 1) * span, tiles.most_keys_seen(table, top, tile))
        for first in range(segment * span, stop, size):
            if not tiles.load_bias(block, first, False, tile):
                continue
            queries = OperandTile(at.QUERY, 0, tiles.number_from(scale, tile))
            scores = tiles.dot_products(
                block, queries, OperandTile(at.KEY, first, one), rows - top, False, tile
            )
            _online_softmax(scores, block, maxima, totals, results, tile)
            if table[at.DROP_BELOW]:
                for n in range(area):
                    is_dropped = tiles.is_dropped(block, pointer(seed, np.int64)[0], first, n, False, tile)
                    scores[n] = select(is_dropped, tile.zero, scores[n])
            values, depth = OperandTile(at.VALUE, first, one), min(size, stop - first)
            tiles.add_weighted(results, scores, block, values, left, rows - top, depth, tile)
        for i in range(side):
            r, total = tiles.own_line(i, tile), tiles.team_reduce(totals[i], "add")
            query = tiles.row_entry(block, at.QUERY_NUMBER, r, tile)
            is_first = (left == 0) & (tiles.own_column(0) == 0)
            target, factor = pointer(tiles.row_entry(block, at.OUT, r, tile), number), one
            if top + r < rows:
                if segments > 1:
                    target = advance(pointer(partial, number), (query * segments + segment) * (columns + 2))
                    if is_first:
                        target[columns], target[columns + 1] = maxima[i], total
                else:
                    factor = _finish(advance(pointer(sums, number), 2 * query), maxima[i], total, is_first)
                    factor *= tiles.number_from(gain, tile)
                for m in range(tile.across * side):
                    n = m // side * area + i * side + m % side
                    if left + tiles.result_column(n, tile) < columns:
                        target[left + tiles.result_column(n, tile)] = results[n] * factor

    return direct(min_blocks(2, run))


@jitable
def _online_softmax(
    scores: Pointer, block: BlockState, maxima: Pointer, totals: Pointer, results: Pointer, tile: TileConfig
) -> None:
    """Replace a thread's scores by their exponentials.

    When a row's maximum rises, rescale its accumulators.
    """
    side = tile.side
    for i in range(side):
        own, maximum = advance(scores, i * side), maxima[i]
        for j in range(side):
            own[j] = at.masked(own[j], tiles.weight_slot(block, i * side + j, tile)[0])
            maximum = max(maximum, own[j])
        maximum = tiles.team_reduce(maximum, "max")
        factor, maxima[i] = exp_flushed(maxima[i] - at.shift_for(maximum)), maximum
        totals[i] *= factor
        for j in range(side):
            own[j] = exp_flushed(own[j] - at.shift_for(maximum))
            totals[i] += own[j]
            for t in range(tile.across):
                results[(t * side + i) * side + j] = chain(factor, results[(t * side + i) * side + j])


@jitable
def _finish(saved: Pointer, maximum: Scalar, total: Scalar, saves: bool) -> Scalar:
    """Return the factor that normalizes a row.

    With `saves`, also store its statistics for the backward pass.
    """
    if saves:
        saved[0], saved[1] = at.shift_for(maximum), at.inverse_of(total)
    return at.inverse_of(total)


@kernel_family
def _merge(kind: str) -> Function:
    """Merge the segments, with a thread for each element of the result.

    For each segment, a row's record holds its weighted sums, its maximum, and its sum of exponentials.
    """
    number = STORED[kind]

    def run(words: int, out: int, sums: int, partial: int, gain: int, segments: int, size: int) -> None:
        table, index = pointer(words, np.int64), block_index() * THREADS + thread_index()
        if index >= size:
            return
        rows, columns = table[at.ROWS], table[at.VALUE_WIDTH]
        head = at.head_places(table, (0, 0, 0, 0, out, 0, 0, 0, 0), index // columns // rows)
        places = at.row_places(table, head, index // columns % rows)[0]
        c, pitch = index % columns, columns + 2
        records = advance(pointer(partial, number), places[at.QUERY_NUMBER] * segments * pitch)
        maximum, total, result = at.minus_infinity(number(0)), number(0), number(0)
        for n in range(segments):
            maximum = max(maximum, records[n * pitch + columns])
        for n in range(segments):
            factor = exp_flushed(records[n * pitch + columns] - at.shift_for(maximum))
            total += factor * records[n * pitch + columns + 1]
            result += chain(factor, records[n * pitch + c])
        inverse = _finish(advance(pointer(sums, number), 2 * places[at.QUERY_NUMBER]), maximum, total, c == 0)
        pointer(places[at.OUT], number)[c] = result * inverse * like(result, from_bits(np.float64(0), gain))

    return direct(run)
