"""The steps on a block of attention, which its forward and its backward kernel share.

Blocks are copied into scratch whose rows are padded to whole tiles, so only the copies meet strides, halves
and odd sizes. In a tile of scores, the keys lie along the lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._kernels.cpu import register_tile, tuning
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.attention import BYTES, STORED
from nbtensor._runtime.hints import rarely, unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, like, on_stack, pointer, prefetch, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.lanes import any_lane, load_lanes, spread, store_lanes, transposed_lanes

WIDEST = 32  # lanes of a tile; wider ones would mostly be padding for narrow heads
MOST_KEYS = 256  # in a block
# Of scores in scratch. A constant leaves the products registers to spare. This one has room for a vector past
# the last key, and is an odd number of cache lines, so that a column meets every set of the cache.
PITCH = MOST_KEYS + WIDEST + 16
LIMIT, SLOTS = at.OPERANDS, at.OPERANDS + 1  # a row's places are followed by the number of keys it sees
LINE = 64  # bytes
TERMS = 32  # multiply-adds that take about as long as one element of an elementwise op


class Tile(NamedTuple):
    """Sums of the type `kind`, in `rows` of `width` lanes.

    A register has `lanes`. A pass over scores takes a `pair`, which share the loading of their constants.
    """

    kind: str
    zero: Any
    rows: int
    width: int
    lanes: int
    pair: int

    @staticmethod
    def of(kind: str) -> Tile:
        width, lanes = register_tile.width_for(np.dtype(kind)), tuning.register_bytes() // BYTES[kind]
        return Tile(kind, STORED[kind](0), register_tile.ROWS, min(WIDEST, width), lanes, 2 * lanes)


class Matrix(NamedTuple):
    """In scratch. Its rows are `pitch` elements apart."""

    data: Pointer
    pitch: int


class Lines(NamedTuple):
    """A matrix anywhere. Its rows are `pitch` bytes apart."""

    address: int
    pitch: int
    kind: str


class Span(NamedTuple):
    """The keys from `start` to `stop` of the block that begins at key `first`."""

    first: int
    start: int
    stop: int


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


padded = jitable(round_up)


@jitable
def row(matrix: Matrix, number: int) -> Pointer:
    return advance(matrix.data, number * matrix.pitch)


@jitable
def part(matrix: Matrix, top: int, left: int) -> Matrix:
    return Matrix(advance(row(matrix, top), left), matrix.pitch)


@jitable
def lines_of(matrix: Matrix, top: int, tile: Tile) -> Lines:
    return Lines(address_of(row(matrix, top)), matrix.pitch * BYTES[tile.kind], tile.kind)


@jitable
def fill(target: Pointer, start: int, stop: int, value: Scalar, lanes: int) -> None:
    """In whole vectors, so it may go past `stop`."""
    for c in range(start, stop, lanes):
        store_lanes(target, c, lanes, spread(value, lanes))


# Copying


@jitable
def read(address: int, kind: str, width: int) -> Scalar:
    return at.widened(load_lanes(pointer(address, STORED[kind]), 0, width, width), kind)


@jitable
def copy_row(
    target: Pointer, room: int, address: int, step: int, length: int, kind: str, factor: float, tile: Tile
) -> None:
    """`length` elements that are `step` bytes apart, times `factor`, and then zeros up to `room`."""
    lanes, factor = tile.lanes, like(tile.zero, factor)
    whole = length & -lanes if step == BYTES[kind] else 0
    for c in range(0, whole, lanes):
        store_lanes(target, c, lanes, like(factor, read(address + c * BYTES[kind], kind, lanes)) * factor)
    if whole < room:
        fill(target, length & -lanes if whole < length else whole, room, tile.zero, lanes)
        for c in range(whole, length):
            target[c] = like(factor, at.element(address + c * step, kind)) * factor


@jitable
def copy_keys(
    target: Matrix, table: Pointer, head: Sequence[int], operand: int, span: Span, kind: str, tile: Tile
) -> None:
    """Or values."""
    down, across = table[at.DOWN + operand], table[at.ACROSS + operand]
    length = table[at.WIDTH if operand == at.KEY else at.VALUE_WIDTH]
    for j in range(span.start, span.stop):
        source = head[operand] + (span.first + j) * down
        copy_row(row(target, j), target.pitch, source, across, length, kind, 1, tile)


@jitable
def copy_queries(
    target: Matrix, table: Pointer, places: Matrix, operand: int, count: int, factor: float, tile: Tile
) -> None:
    """Or their results, or the gradients of those."""
    across, length = table[at.ACROSS + operand], table[at.WIDTH if operand == at.QUERY else at.VALUE_WIDTH]
    for r in range(count):
        copy_row(
            row(target, r), target.pitch, row(places, r)[operand], across, length, tile.kind, factor, tile
        )


@jitable
def fetch(table: Pointer, head: Sequence[int], operands: Sequence[int], top: int, tile: Tile) -> None:
    """Start loading a tile of rows of each operand. Short heads spend much of their time waiting."""
    for k in unrolled_range(len(operands)):
        length = table[at.WIDTH if operands[k] <= at.KEY else at.VALUE_WIDTH]
        down, across = table[at.DOWN + operands[k]], table[at.ACROSS + operands[k]]
        start, size = head[operands[k]] + top * down, length * min(across, BYTES[tile.kind])
        for c in range(0, size + LINE, LINE):
            for r in unrolled_range(tile.rows):
                prefetch(start + r * down + min(c, size - 1))


@jitable
def transpose_keys(panels: Pointer, keys: Matrix, count: int, tile: Tile) -> None:
    """Into a panel for each `tile.width` keys, which holds their first elements, then their second ones."""
    side, width = tile.lanes if tile.lanes < 8 else 8, tile.width
    for j in range(0, padded(count, width), side):
        sources = [row(keys, min(j + k, count - 1)) for k in range(side)]
        target = advance(panels, (j & -width) * keys.pitch + (j & width - 1))
        for c in range(0, keys.pitch, side):
            columns = transposed_lanes([load_lanes(sources[k], c, side, side) for k in range(side)])
            for k in unrolled_range(side):
                store_lanes(target, (c + k) * width, side, columns[k])


@jitable
def place_rows(
    places: Matrix, table: Pointer, head: Sequence[int], first: int, count: int, tile: Tile
) -> int:
    """Note where these rows are, repeating the last to fill a tile. Give the most keys that any sees."""
    own, query, most = head, table[at.QUERIES], 0
    for r in range(padded(count, tile.rows)):
        if r < count:
            own, query = [own[k] + table[at.DOWN + k] for k in range(at.OPERANDS)], query + 1
            if query >= table[at.QUERIES]:
                own, query = at.row_places(table, head, first + r)
        target, seen = row(places, r), at.keys_seen(table, query)
        for k in unrolled_range(at.OPERANDS):
            target[k] = own[k]
        target[LIMIT], most = seen, max(most, seen)
    return most


# Masks


@jitable
def visible(bias: Matrix, table: Pointer, places: Matrix, block: Span, added: str, tile: Tile) -> Span:
    """The keys of a block that a tile of rows may see. With a mask, `bias` gets what that adds.

    If the mask does not vary from row to row, the pitch of `bias` is 0.
    """
    start, stop, pair, step = 0, 0, tile.pair, table[at.ACROSS + at.MASK]
    for r in range(tile.rows):
        stop = max(stop, min(block.stop, row(places, r)[LIMIT] - block.first))
    if table[at.MASKING] != at.UNMASKED:
        rows, room = tile.rows if bias.pitch else 1, padded(stop, pair)
        for r in range(rows):
            source = row(places, r)[at.MASK] + block.first * step
            if table[at.MASKING] == at.BOOLEAN:
                copy_row(row(bias, r), room, source, step, stop, "bool", 1, tile)
            else:
                copy_row(row(bias, r), room, source, step, stop, added, 1, tile)
            fill(row(bias, r), stop, room, at.hidden(tile.zero), tile.lanes)
        while start < stop and not _shows(bias, rows, start, pair):
            start += pair
        while start < stop and not _shows(bias, rows, stop - 1 & -pair, pair):
            stop = stop - 1 & -pair
    return Span(block.first, start, stop)


@jitable
def _shows(bias: Matrix, rows: int, start: int, lanes: int) -> bool:
    seen = spread(False, lanes)
    for r in range(rows):
        line = load_lanes(row(bias, r), start, lanes, lanes)
        seen |= line != at.hidden(line)
    return any_lane(seen)


@jitable
def hide(scores: Matrix, bias: Matrix, table: Pointer, places: Matrix, span: Span, tile: Tile) -> None:
    """Apply the mask to a tile of rows, and hide what lies past the last key of each."""
    pair, is_masked = tile.pair, table[at.MASKING] != at.UNMASKED
    for r in range(tile.rows):
        own, limit = row(scores, r), max(span.start, min(span.stop, row(places, r)[LIMIT] - span.first))
        if is_masked:
            for j in range(span.start, span.stop, pair):
                line = at.masked(load_lanes(own, j, pair, pair), load_lanes(row(bias, r), j, pair, pair))
                store_lanes(own, j, pair, line)
        fill(own, limit, padded(span.stop, pair), at.hidden(tile.zero), tile.lanes)


# Products


@jitable
def dot_panels(
    out: Matrix, rows: Matrix, panels: Pointer, depth: int, span: Span, zero_wins: bool, tile: Tile
) -> None:
    """The dot products of a tile of `rows` with these keys in `panels`, which were padded as those are."""
    width = tile.width
    for j in range(span.start & -width, span.stop, width):
        panel = Matrix(advance(panels, j * rows.pitch), width)
        sums = _product(rows, 1, lines_of(panel, 0, tile), depth, zero_wins, tile)
        for r in unrolled_range(tile.rows):
            store_lanes(row(out, r), j, width, sums[r])


@jitable
def add_product(out: Matrix, a: Matrix, across: int, b: Lines, depth: int, tile: Tile) -> None:
    """Add `a @ b` to a tile of whole rows. A zero in either wins over NaN and infinity.

    The elements of a row of `a` are `across` apart.
    """
    width = tile.width
    for c in range(0, out.pitch, width):
        sums = _product(a, across, Lines(b.address + c * BYTES[b.kind], b.pitch, b.kind), depth, True, tile)
        for r in unrolled_range(tile.rows):
            store_lanes(row(out, r), c, width, load_lanes(row(out, r), c, width, width) + sums[r])


@jitable
def _product(a: Matrix, across: int, b: Lines, depth: int, zero_wins: bool, tile: Tile) -> Sequence[Scalar]:
    """One tile of `a @ b`. If `zero_wins`, sums that turn out NaN are taken again without zeros' terms."""
    width, rows = tile.width, tile.rows
    starts, sums = [row(a, r) for r in range(rows)], [spread(tile.zero, width) for r in range(rows)]
    if b.kind == tile.kind:
        first, pitch = pointer(b.address, STORED[b.kind]), b.pitch // BYTES[b.kind]
        sums = register_tile.multiply_tile(sums, starts, across, first, pitch, depth, width)
    else:
        for k in range(depth):
            line = read(b.address + k * b.pitch, b.kind, width)
            sums = [fma(line, starts[r][k * across], sums[r]) for r in range(rows)]
    if zero_wins:
        probe, again = sums[0], on_stack(STORED[tile.kind], rows * width)
        for n in unrolled_range(1, rows):
            probe += sums[n]
        if rarely(any_lane(probe != probe)):
            for r in range(rows):
                store_lanes(again, r * width, width, _without_zeros(row(a, r), across, b, depth, tile))
            sums = [load_lanes(again, r * width, width, width) for r in range(rows)]
    return sums


@jitable
def _without_zeros(factors: Pointer, across: int, b: Lines, depth: int, tile: Tile) -> Scalar:
    total = spread(tile.zero, tile.width)
    for k in range(depth):
        factor, line = factors[k * across], read(b.address + k * b.pitch, b.kind, tile.width)
        if factor != tile.zero:
            total = select(line == tile.zero, total, fma(line, factor, total))
    return total
