"""The backward pass of FlashAttention, which recomputes the scores tile by tile.

In the first kernel a thread block owns a tile of queries, and in the second a tile of keys and values. That
computes the scores twice, but each gradient has one owner, and so needs no atomics.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda import attention_tiles as tiles
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.attention_tiles import BlockState, OperandTile, TileConfig
from nbtensor._kernels.cuda.offsets import words_on
from nbtensor._kernels.cuda.operands import bits_of
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.arithmetic import chain_either
from nbtensor._kernels.scalar.attention import STORED
from nbtensor._runtime.cuda.intrinsics import barrier, block_index
from nbtensor._runtime.cuda.kernel import direct, kernel_family, min_blocks
from nbtensor._runtime.hints import rare_range
from nbtensor._runtime.intrinsics import advance, pointer, select
from nbtensor._runtime.jit import Function, Pointer, Scalar, jitable


class _SoftmaxState(NamedTuple):
    """What is needed to turn scores into weights and their gradients.

    `sums` has the forward pass's softmax statistics, and `means` comes from `_find_means`. Both are indexed
    by query. `seed` and `gain` are those of dropout.
    """

    sums: Pointer
    means: Pointer
    seed: int
    gain: Scalar


def gradients(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, mask: Any, seed: Any, grad: DeviceArray, out: DeviceArray,
    sums: DeviceArray, settings: at.AttentionOptions,
) -> list[DeviceArray]:  # fmt: skip
    """Return the arrays that `gradient_types` describes.

    `out` and the contiguous `sums` come from `attend`.
    """
    gpu, (keys, width) = q.gpu, k.shape[-2:]
    for_q, for_k, for_v = [gpu.empty(*pair) for pair in at.gradient_types(q, k, v, settings=settings)]
    words, heads, rows = at.plan_for(q, k, v, mask, out, grad, settings)
    arguments = (
        words_on(gpu, tuple(words.tolist())),
        *[0 if x is None else x for x in (q, k, v, mask, out, grad, seed, sums)],
        gpu.empty(sums.shape[:-1], q.dtype),
        bits_of(settings.scale),
        bits_of(settings.gain),
    )
    for family, lines, columns, results in (
        (_for_queries, rows, width, [for_q]),
        (_for_keys, keys, max(width, v.shape[-1]), [for_k, for_v]),
    ):
        tile = TileConfig.of(at.kinds_of(q, k, mask), columns)
        down, across = tuning.ceil_div(lines, tile.size), tuning.ceil_div(columns, tile.across * tile.size)
        family(tile).run(gpu, heads * down * across, *arguments, down, across, *results)
    return [for_q, for_k, for_v]


@kernel_family
def _for_queries(tile: TileConfig) -> Function:
    """The kernel for the queries' gradients. It also computes the `means`, which `_for_keys` reads."""
    size, area, number = tile.size, tile.side * tile.side, STORED[tile.kind]

    def run(
        words: int, q: int, k: int, v: int, mask: int, out: int, grad: int, seed: int, sums: int, means: int,
        scale: int, gain: int, down: int, across: int, for_q: int,
    ) -> None:  # fmt: skip
        table, rest = pointer(words, np.int64), block_index() // across
        left, top = block_index() % across * tile.across * size, (down - 1 - rest % down) * size
        block = tiles.block_for(table, (q, k, v, mask, out, grad, 0, 0, 0), rest // down, tile)
        saved = _SoftmaxState(
            pointer(sums, number), pointer(means, number), seed, tiles.number_from(gain, tile)
        )
        count, factor, one = table[at.ROWS] - top, tiles.number_from(scale, tile), number(1)
        tiles.store_row_entries(block, top, tile)
        _find_means(block, saved.means, tile)
        results = tiles.zeros(tile.across * area, tile)
        stop = tiles.most_keys_seen(table, top, tile)
        for first in range(0, stop, size):
            if not tiles.load_bias(block, first, False, tile):
                continue
            keys = OperandTile(at.KEY, first, one)
            scores = tiles.dot_products(block, OperandTile(at.QUERY, 0, factor), keys, count, False, tile)
            _recompute_weights(scores, block, saved, False, tile)
            score_grads = tiles.dot_products(
                block, OperandTile(at.GRAD, 0, one), OperandTile(at.VALUE, first, one), count, True, tile
            )
            _softmax_backward(score_grads, block, saved, first, False, tile)
            tiles.add_weighted(results, score_grads, block, keys, left, count, min(size, stop - first), tile)
        for n in range(tile.across * area):
            r, c = tiles.own_line(n % area // tile.side, tile), left + tiles.result_column(n, tile)
            if (r < count) & (c < table[at.WIDTH]):
                query = tiles.row_entry(block, at.QUERY_NUMBER, r, tile)
                pointer(for_q, number)[query * table[at.WIDTH] + c] = results[n] * factor

    return direct(min_blocks(2, run))


@kernel_family
def _for_keys(tile: TileConfig) -> Function:
    """The kernel for the gradients of keys and values. A block's tile of keys meets each tile of queries."""
    size, area, number = tile.size, tile.side * tile.side, STORED[tile.kind]

    def run(
        words: int, q: int, k: int, v: int, mask: int, out: int, grad: int, seed: int, sums: int, means: int,
        scale: int, gain: int, down: int, across: int, for_k: int, for_v: int,
    ) -> None:  # fmt: skip
        table, rest = pointer(words, np.int64), block_index() // across
        left, first = block_index() % across * tile.across * size, rest % down * size
        block = tiles.block_for(table, (q, k, v, mask, out, grad, 0, 0, 0), rest // down, tile)
        saved = _SoftmaxState(
            pointer(sums, number), pointer(means, number), seed, tiles.number_from(gain, tile)
        )
        count, one = table[at.KEYS] - first, number(1)
        queries, grads = (
            OperandTile(at.QUERY, 0, tiles.number_from(scale, tile)),
            OperandTile(at.GRAD, 0, one),
        )
        key_sums = tiles.zeros(tile.across * area, tile)
        value_sums = tiles.zeros(tile.across * area, tile)
        for top in range(0, table[at.ROWS], size):
            if tiles.most_keys_seen(table, top, tile) <= first:
                continue
            tiles.store_row_entries(block, top, tile)
            if not tiles.load_bias(block, first, True, tile):
                continue
            scores = tiles.dot_products(block, OperandTile(at.KEY, first, one), queries, count, False, tile)
            _recompute_weights(scores, block, saved, True, tile)
            score_grads = tiles.dot_products(
                block, OperandTile(at.VALUE, first, one), grads, count, True, tile
            )
            weights = _softmax_backward(score_grads, block, saved, first, True, tile)
            depth = min(size, table[at.ROWS] - top)
            tiles.add_weighted(value_sums, weights, block, grads, left, count, depth, tile)
            tiles.add_weighted(key_sums, score_grads, block, queries, left, count, depth, tile)
        key = block.head[at.KEY_NUMBER] + first
        _store(pointer(for_k, number), key, table[at.WIDTH], key_sums, left, count, tile)
        _store(pointer(for_v, number), key, table[at.VALUE_WIDTH], value_sums, left, count, tile)

    return direct(min_blocks(1, run))


@jitable
def _find_means(block: BlockState, means: Pointer, tile: TileConfig) -> None:
    """For each row, the weighted mean of its weights' gradients, which equals `dot(out, grad)`.

    Blocks that share a row write the same bits.
    """
    table = block.table
    for i in rare_range(tile.side):
        r, total = tiles.own_line(i, tile), tile.zero
        for c in range(tiles.own_column(0), table[at.VALUE_WIDTH], tiles.TEAM):
            grad = at.element(
                tiles.row_entry(block, at.GRAD, r, tile) + c * table[at.ACROSS + at.GRAD], tile.kind
            )
            out = at.element(
                tiles.row_entry(block, at.OUT, r, tile) + c * table[at.ACROSS + at.OUT], tile.kind
            )
            total += chain_either(grad, out)
        total = tiles.team_reduce(total, "add")
        if tiles.own_column(0) == 0:
            means[tiles.row_entry(block, at.QUERY_NUMBER, r, tile)] = total
    barrier()


@jitable
def _query_of(block: BlockState, n: int, owns_keys: bool, tile: TileConfig) -> int:
    return tiles.row_entry(block, at.QUERY_NUMBER, tiles.row_and_key(n, owns_keys, tile)[0], tile)


@jitable
def _recompute_weights(
    scores: Pointer, block: BlockState, saved: _SoftmaxState, owns_keys: bool, tile: TileConfig
) -> None:
    """Replace the mask's bias in each of this thread's slots by the attention weight."""
    for n in range(tile.side * tile.side):
        sums = advance(saved.sums, 2 * _query_of(block, n, owns_keys, tile))
        slot = tiles.weight_slot(block, n, tile)
        slot[0] = at.weight_of(at.masked(scores[n], slot[0]), sums[0], sums[1])


@jitable
def _softmax_backward(
    cotangents: Pointer,
    block: BlockState,
    saved: _SoftmaxState,
    first: int,
    owns_keys: bool,
    tile: TileConfig,
) -> Pointer:
    """Turn the gradients of the weights into those of the scores, and return the weights after dropout."""
    weights = tiles.zeros(tile.side * tile.side, tile)
    for n in range(tile.side * tile.side):
        weight, cotangent = tiles.weight_slot(block, n, tile)[0], cotangents[n]
        weights[n] = weight
        if block.table[at.DROP_BELOW]:
            is_dropped = tiles.is_dropped(block, pointer(saved.seed, np.int64)[0], first, n, owns_keys, tile)
            weights[n] = select(is_dropped, tile.zero, weight * saved.gain)
            cotangent = select(is_dropped, tile.zero, cotangent * saved.gain)
        cotangents[n] = chain_either(weight, cotangent - saved.means[_query_of(block, n, owns_keys, tile)])
    return weights


@jitable
def _store(
    result: Pointer, key: int, length: int, sums: Pointer, left: int, count: int, tile: TileConfig
) -> None:
    """Write this thread's accumulators to the contiguous `result`, for the tile that starts at `key`."""
    for n in range(tile.across * tile.side * tile.side):
        line, c = tiles.own_line(n // tile.side % tile.side, tile), left + tiles.result_column(n, tile)
        if (line < count) & (c < length):
            result[(key + line) * length + c] = sums[n]
