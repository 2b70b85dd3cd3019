"""Operations on one tile of attention scores, which the forward and backward kernels share.

A thread block owns a tile of query rows or of keys, and iterates over the other in square tiles. Its threads
form 16 teams of 16. A team owns `side` adjacent lines (query rows or keys) of the tile, and each of its
threads keeps every 16th score of those lines in registers. Operands are staged in shared memory, whose rows
are padded to avoid bank conflicts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.attention import BYTES, STORED
from nbtensor._runtime.cuda.intrinsics import (
    VECTOR_BYTES,
    barrier,
    load,
    registers,
    shared,
    shuffle_xor,
    thread_index,
)
from nbtensor._runtime.cuda.kernel import THREADS
from nbtensor._runtime.hints import rare_range, unlikely, unrolled_range
from nbtensor._runtime.intrinsics import advance, fma, from_bits, like, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable

TEAM_BITS, TEAM = 4, 16
LIMIT = at.OPERANDS  # after a row's addresses comes the number of keys that it may attend to


class TileConfig(NamedTuple):
    """The compile-time types and sizes of a kernel.

    `kind`, `stored` and `added` name the dtypes of the accumulators, of keys and values, and of an additive
    mask. A tile is `size` square, and a thread holds `side` x `side` of its scores. A block accumulates
    `across` tiles of the result's columns.
    """

    kind: str
    stored: str
    added: str
    zero: Any
    side: int
    size: int
    across: int

    @staticmethod
    def of(kinds: tuple[str, str, str], columns: int) -> TileConfig:
        side = VECTOR_BYTES // BYTES[kinds[0]]
        return TileConfig(*kinds, STORED[kinds[0]](0), side, TEAM * side, 1 if columns <= TEAM * side else 2)


class BlockState(NamedTuple):
    """A thread block's table of sizes, the addresses of its head, and its shared memory."""

    table: Pointer
    head: Sequence[int]
    places: Pointer  # the addresses of a tile of rows, for one operand after another
    operands: Pointer
    weights: Pointer
    flags: Pointer  # one for each team


class OperandTile(NamedTuple):
    """A tile of lines of an operand, scaled by `factor`. For keys and values, it starts at line `first`."""

    operand: int
    first: int
    factor: Scalar


@jitable
def block_for(table: Pointer, origins: Sequence[int], head: int, tile: TileConfig) -> BlockState:
    """Allocate a block's shared memory, and locate its `head` in the operands that start at `origins`."""
    number, size, flags = STORED[tile.kind], tile.size, shared(np.uint8, TEAM)
    operands = shared(number, size * (size + 2 * tile.side))
    weights = shared(number, size * (size + tile.side))
    places = shared(np.int64, size * (at.OPERANDS + 1))
    return BlockState(table, at.head_places(table, origins, head), places, operands, weights, flags)


@jitable
def number_from(bits: int, tile: TileConfig) -> Scalar:
    """Reinterpret a kernel's argument as a float64, and convert it to the accumulators' type."""
    return like(tile.zero, from_bits(np.float64(0), bits))


@jitable
def own_line(i: int, tile: TileConfig) -> int:
    """The line of the tile that holds this thread's scores `[i, :]`."""
    return (thread_index() >> TEAM_BITS) * tile.side + i


@jitable
def own_column(j: int) -> int:
    """The column of the tile that holds this thread's scores `[:, j]`."""
    return (thread_index() & TEAM - 1) + TEAM * j


@jitable
def result_column(n: int, tile: TileConfig) -> int:
    """The column of the block's result for this thread's accumulator `n`.

    Its line is `own_line(n // side % side)`.
    """
    side = tile.side
    return n // (side * side) * tile.size + (thread_index() & TEAM - 1) * side + n % side


@jitable
def row_entry(block: BlockState, operand: int, r: int, tile: TileConfig) -> int:
    """The address or number that `store_row_entries` stored for row `r` of an operand."""
    return block.places[operand * tile.size + r]


@jitable
def zeros(count: int, tile: TileConfig) -> Pointer:
    values = registers(STORED[tile.kind], count)
    for n in range(count):
        values[n] = 0
    return values


@jitable
def team_reduce(x: Scalar, combine: str) -> Scalar:
    """A butterfly all-reduce over the team, by "max" or "add"."""
    for bit in unrolled_range(TEAM_BITS):
        x = max(x, shuffle_xor(x, 1 << bit)) if combine == "max" else x + shuffle_xor(x, 1 << bit)
    return x


@jitable
def store_row_entries(block: BlockState, top: int, tile: TileConfig) -> None:
    """Store the addresses of a tile of rows in shared memory.

    Padding rows repeat the last, and see no keys.
    """
    r, rows = thread_index(), block.table[at.ROWS]
    barrier()
    if r < tile.size:
        places, query = at.row_places(block.table, block.head, min(top + r, rows - 1))
        for k in unrolled_range(at.OPERANDS):
            block.places[k * tile.size + r] = places[k]
        block.places[LIMIT * tile.size + r] = at.keys_seen(block.table, query) * (top + r < rows)
    barrier()


@jitable
def most_keys_seen(table: Pointer, top: int, tile: TileConfig) -> int:
    """The most keys that any row in the tile from `top` on attends to."""
    return at.keys_seen(table, min(top % table[at.QUERIES] + tile.size, table[at.QUERIES]) - 1)


@jitable
def row_and_key(n: int, owns_keys: bool, tile: TileConfig) -> tuple[int, int]:
    """The row and the key, within a tile, of this thread's score `n`."""
    i, j = own_line(n // tile.side, tile), own_column(n % tile.side)
    return (j, i) if owns_keys else (i, j)


@jitable
def weight_slot(block: BlockState, n: int, tile: TileConfig) -> Pointer:
    """The location in the shared tile of weights for this thread's score `n`.

    Until the weight is known, it holds the mask's bias, which would otherwise take a register throughout a
    product.
    """
    return advance(
        block.weights, own_line(n // tile.side, tile) * (tile.size + tile.side) + own_column(n % tile.side)
    )


@jitable
def load_bias(block: BlockState, first: int, owns_keys: bool, tile: TileConfig) -> bool:
    """Store the masks' bias in each score's `weight_slot`. Return False if the whole tile is masked out."""
    table, is_visible = block.table, False
    masking, step, last = table[at.MASKING], table[at.ACROSS + at.MASK], table[at.KEYS] - 1
    barrier()
    for n in range(tile.side * tile.side):
        r, key = row_and_key(n, owns_keys, tile)
        address, added = row_entry(block, at.MASK, r, tile) + min(first + key, last) * step, tile.zero
        if masking == at.BOOLEAN:
            added = at.element(address, "bool")
        elif masking == at.ADDITIVE:
            added = at.element(address, tile.added)
        bias = select(first + key < row_entry(block, LIMIT, r, tile), added, at.minus_infinity(added))
        weight_slot(block, n, tile)[0] = bias
        is_visible |= bias != at.minus_infinity(added)
    is_visible_to_team, flags = team_reduce(np.int32(is_visible), "max"), registers(np.uint8, TEAM)
    if own_column(0) == 0:
        block.flags[thread_index() >> TEAM_BITS] = is_visible_to_team
    barrier()
    load(flags, 0, block.flags, TEAM)
    for team in range(TEAM):
        is_visible |= flags[team] != 0
    return is_visible


@jitable
def is_dropped(block: BlockState, seed: int, first: int, n: int, owns_keys: bool, tile: TileConfig) -> bool:
    r, key = row_and_key(n, owns_keys, tile)
    return at.is_dropped(block.table, seed, row_entry(block, at.SCORE_NUMBER, r, tile) + first + key)


@jitable
def length_of(block: BlockState, source: OperandTile) -> int:
    return block.table[at.WIDTH if source.operand <= at.KEY else at.VALUE_WIDTH]


@jitable
def _copy_to_shared(
    target: Pointer, columns: int, block: BlockState, source: OperandTile, left: int, tile: TileConfig
) -> None:
    """Copy `columns` columns from `left` on, padded with zeros. All loads are issued before any store."""
    table, operand, step = block.table, source.operand, THREADS // columns
    count, length, line = tile.size // step, length_of(block, source), thread_index() // columns
    values, c = registers(STORED[tile.kind], count), thread_index() % columns
    offset = min(left + c, length - 1) * table[at.ACROSS + operand]
    for n in range(count):
        if operand == at.KEY or operand == at.VALUE:
            key = min(source.first + line + n * step, table[at.KEYS] - 1)
            values[n] = at.element(block.head[operand] + key * table[at.DOWN + operand] + offset, tile.stored)
        else:
            values[n] = at.element(row_entry(block, operand, line + n * step, tile) + offset, tile.kind)
    for n in range(count):
        scaled = select(left + c < length, values[n] * source.factor, 0)
        target[(line + n * step) * (columns + tile.side) + c] = scaled


@jitable
def dot_products(
    block: BlockState, owned: OperandTile, others: OperandTile, count: int, zero_wins: bool, tile: TileConfig
) -> Pointer:
    """This thread's dot products of the first `count` lines of `owned` with those of `others`."""
    side, chunk, length = tile.side, tile.size // 2, length_of(block, owned)
    pitch, sums = chunk + side, zeros(side * side, tile)
    second = advance(block.operands, tile.size * pitch)
    for left in range(0, length, chunk):
        barrier()
        _copy_to_shared(block.operands, chunk, block, owned, left, tile)
        _copy_to_shared(second, chunk, block, others, left, tile)
        barrier()
        if own_line(0, tile) < count:
            a, b = advance(block.operands, own_line(0, tile) * pitch), advance(second, own_column(0) * pitch)
            _add_product(sums, a, b, pitch, True, min(chunk, length - left), zero_wins, tile)
    return sums


@jitable
def add_weighted(
    sums: Pointer,
    weights: Pointer,
    block: BlockState,
    others: OperandTile,
    left: int,
    count: int,
    depth: int,
    tile: TileConfig,
) -> None:
    """Add the tile's `weights` times the first `depth` lines of `others`, from column `left` on."""
    side, pitch = tile.side, tile.size + tile.side
    barrier()
    for n in range(side * side):
        weight_slot(block, n, tile)[0] = weights[n]
    for t in unrolled_range(tile.across):
        if left + t * tile.size < length_of(block, others):
            if t:
                barrier()
            _copy_to_shared(block.operands, tile.size, block, others, left + t * tile.size, tile)
            barrier()
            if own_line(0, tile) < count:
                a, b = (
                    advance(block.weights, own_line(0, tile) * pitch),
                    advance(block.operands, result_column(0, tile)),
                )
                _add_product(advance(sums, t * side * side), a, b, pitch, False, depth, True, tile)


@jitable
def _add_product(
    sums: Pointer, a: Pointer, b: Pointer, pitch: int, is_transposed: bool, depth: int, zero_wins: bool,
    tile: TileConfig,
) -> None:  # fmt: skip
    """Add this thread's part of `a @ b`, or of `a @ b.T`. Both are padded to a whole vector of terms.

    With `zero_wins`, 0 times NaN or infinity is 0: if a sum comes out NaN, the product is redone without the
    terms that have a zero factor.
    """
    side, area = tile.side, tile.side * tile.side
    across, down = (TEAM * pitch, 1) if is_transposed else (1, pitch)
    product = zeros(area, tile) if zero_wins else sums
    x, y, is_nan = zeros(area, tile), zeros(area, tile), False
    for k in range(0, depth, side):
        for i in range(side):
            load(x, i * side, advance(a, i * pitch + k), side)
            load(y, i * side, advance(b, i * (across if is_transposed else down) + k * down), side)
        for u in range(side):
            for n in range(area):
                term = y[n % side * side + u] if is_transposed else y[u * side + n % side]
                product[n] = fma(x[n // side * side + u], term, product[n])
    if zero_wins:
        for n in range(area):
            is_nan |= product[n] != product[n]
        if unlikely(is_nan):
            for n in range(area):
                product[n] = 0
            for k in rare_range(depth):
                for n in range(area):
                    left, right = a[n // side * pitch + k], b[n % side * across + k * down]
                    is_zero = (left == tile.zero) | (right == tile.zero)
                    product[n] = select(is_zero, product[n], fma(left, right, product[n]))
        for n in range(area):
            sums[n] += product[n]
