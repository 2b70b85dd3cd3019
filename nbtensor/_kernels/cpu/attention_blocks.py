"""The steps on a block of attention that the forward and the backward kernel share.

Blocks are copied into scratch whose rows are padded to whole tiles, so only the copies deal with strides,
half precision and odd sizes. In a tile of scores, the keys lie along the lanes. A row's `places` are its
address or index in each operand, followed by the number of keys that it attends to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._kernels.cpu import register_tile, tuning
from nbtensor._kernels.cpu.move import LINE
from nbtensor._kernels.layout import round_up
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.attention import BYTES, STORED
from nbtensor._runtime.hints import unlikely, unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, like, on_stack, pointer, prefetch, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.lanes import any_lane, load_lanes, splat, store_lanes, transposed_lanes

WIDEST = 32  # the most lanes in a tile; wider ones would be mostly padding for narrow heads
MAX_KEYS = 256  # the most keys in a block
# The row pitch of scores in scratch. It is a constant, which saves the products a register. It has room for a
# vector past the last key, and is an odd number of cache lines, so that a column uses every cache set.
PITCH = MAX_KEYS + WIDEST + 16
# The index of a row's key count among its places, and the number of places.
LIMIT, SLOTS = at.OPERANDS, at.OPERANDS + 1

TERMS_PER_ELEMENT = 32  # multiply-adds that take about as long as one element of an elementwise op


class RegisterTile(NamedTuple):
    """The shape of a register tile: `rows` accumulators of `width` lanes, whose dtype is named `kind`.

    A register has `lanes`. A pass over scores takes `pair` lanes, two registers that share the loads of
    constants.
    """

    kind: str
    zero: Any
    rows: int
    width: int
    lanes: int
    pair: int

    @staticmethod
    def of(kind: str) -> RegisterTile:
        width = register_tile.width_for(np.dtype(kind))
        lanes = tuning.register_bytes() // BYTES[kind]
        return RegisterTile(kind, STORED[kind](0), register_tile.ROWS, min(WIDEST, width), lanes, 2 * lanes)


class ScratchMatrix(NamedTuple):
    """A matrix of the tile's dtype, usually in scratch, whose rows are `pitch` elements apart."""

    data: Pointer
    pitch: int


class OperandMatrix(NamedTuple):
    """A matrix at any address and of any stored type, whose rows are `pitch` bytes apart."""

    address: int
    pitch: int
    kind: str


class KeySpan(NamedTuple):
    """The keys from `start` to `stop` of the block that begins at key `first`."""

    first: int
    start: int
    stop: int


padded = jitable(round_up)


@jitable
def row(matrix: ScratchMatrix, number: int) -> Pointer:
    return advance(matrix.data, number * matrix.pitch)


@jitable
def submatrix(matrix: ScratchMatrix, top: int, left: int) -> ScratchMatrix:
    return ScratchMatrix(advance(row(matrix, top), left), matrix.pitch)


@jitable
def as_operand(matrix: ScratchMatrix, top: int, tile: RegisterTile) -> OperandMatrix:
    return OperandMatrix(address_of(row(matrix, top)), matrix.pitch * BYTES[tile.kind], tile.kind)


@jitable
def fill(target: Pointer, start: int, stop: int, value: Scalar, lanes: int) -> None:
    """Fill `target[start:stop]` in whole vectors, which may write past `stop`."""
    for c in range(start, stop, lanes):
        store_lanes(target, c, lanes, splat(value, lanes))


# Copying


@jitable
def read(address: int, kind: str, width: int) -> Scalar:
    """Load `width` adjacent elements as floats."""
    return at.widened(load_lanes(pointer(address, STORED[kind]), 0, width, width), kind)


@jitable
def copy_row(
    target: Pointer,
    room: int,
    address: int,
    step: int,
    length: int,
    kind: str,
    factor: float,
    tile: RegisterTile,
) -> None:
    """Copy `length` elements that are `step` bytes apart, times `factor`, and pad with zeros up to `room`."""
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
    target: ScratchMatrix,
    table: Pointer,
    head: Sequence[int],
    operand: int,
    span: KeySpan,
    kind: str,
    tile: RegisterTile,
) -> None:
    """Copy a span of the keys or of the values into scratch."""
    down, across = table[at.DOWN + operand], table[at.ACROSS + operand]
    length = table[at.WIDTH if operand == at.KEY else at.VALUE_WIDTH]
    for j in range(span.start, span.stop):
        source = head[operand] + (span.first + j) * down
        copy_row(row(target, j), target.pitch, source, across, length, kind, 1, tile)


@jitable
def copy_queries(
    target: ScratchMatrix,
    table: Pointer,
    places: ScratchMatrix,
    operand: int,
    count: int,
    factor: float,
    tile: RegisterTile,
) -> None:
    """Copy rows of the queries, of the results or of the results' cotangents into scratch."""
    across, length = table[at.ACROSS + operand], table[at.WIDTH if operand == at.QUERY else at.VALUE_WIDTH]
    for r in range(count):
        copy_row(
            row(target, r), target.pitch, row(places, r)[operand], across, length, tile.kind, factor, tile
        )


@jitable
def prefetch_rows(
    table: Pointer, head: Sequence[int], operands: Sequence[int], top: int, tile: RegisterTile
) -> None:
    """Prefetch a tile of rows of each operand. Short heads spend much of their time waiting for memory."""
    for k in unrolled_range(len(operands)):
        length = table[at.WIDTH if operands[k] <= at.KEY else at.VALUE_WIDTH]
        down, across = table[at.DOWN + operands[k]], table[at.ACROSS + operands[k]]
        start, size = head[operands[k]] + top * down, length * min(across, BYTES[tile.kind])
        for c in range(0, size + LINE, LINE):
            for r in unrolled_range(tile.rows):
                prefetch(start + r * down + min(c, size - 1))


@jitable
def transpose_keys(panels: Pointer, keys: ScratchMatrix, count: int, tile: RegisterTile) -> None:
    """Transpose keys into a panel for each `tile.width` of them, with one key in each lane."""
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
    places: ScratchMatrix, table: Pointer, head: Sequence[int], first: int, count: int, tile: RegisterTile
) -> int:
    """Fill in the `places` of these rows, repeating the last to fill a tile.

    Return the greatest number of keys that any of them attends to.
    """
    current, query, most = head, table[at.QUERIES], 0
    for r in range(padded(count, tile.rows)):
        if r < count:
            current, query = [current[k] + table[at.DOWN + k] for k in range(at.OPERANDS)], query + 1
            if query >= table[at.QUERIES]:
                current, query = at.row_places(table, head, first + r)
        target, seen = row(places, r), at.keys_seen(table, query)
        for k in unrolled_range(at.OPERANDS):
            target[k] = current[k]
        target[LIMIT], most = seen, max(most, seen)
    return most


# Masks


@jitable
def visible_span(
    bias: ScratchMatrix,
    table: Pointer,
    places: ScratchMatrix,
    block: KeySpan,
    mask_kind: str,
    tile: RegisterTile,
) -> KeySpan:
    """Return the span of a block's keys that a tile of rows may see. Any mask is copied to `bias` as addends.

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
                copy_row(row(bias, r), room, source, step, stop, mask_kind, 1, tile)
            fill(row(bias, r), stop, room, at.minus_infinity(tile.zero), tile.lanes)
        while start < stop and not _any_visible(bias, rows, start, pair):
            start += pair
        while start < stop and not _any_visible(bias, rows, stop - 1 & -pair, pair):
            stop = stop - 1 & -pair
    return KeySpan(block.first, start, stop)


@jitable
def _any_visible(bias: ScratchMatrix, rows: int, start: int, lanes: int) -> bool:
    seen = splat(False, lanes)
    for r in range(rows):
        line = load_lanes(row(bias, r), start, lanes, lanes)
        seen |= line != at.minus_infinity(line)
    return any_lane(seen)


@jitable
def apply_mask(
    scores: ScratchMatrix,
    bias: ScratchMatrix,
    table: Pointer,
    places: ScratchMatrix,
    span: KeySpan,
    tile: RegisterTile,
) -> None:
    """Apply the mask to a tile of scores, and mask out everything past each row's last key."""
    pair, is_masked = tile.pair, table[at.MASKING] != at.UNMASKED
    for r in range(tile.rows):
        row_scores = row(scores, r)
        limit = max(span.start, min(span.stop, row(places, r)[LIMIT] - span.first))
        if is_masked:
            for j in range(span.start, span.stop, pair):
                line = at.masked(
                    load_lanes(row_scores, j, pair, pair), load_lanes(row(bias, r), j, pair, pair)
                )
                store_lanes(row_scores, j, pair, line)
        fill(row_scores, limit, padded(span.stop, pair), at.minus_infinity(tile.zero), tile.lanes)


# Products


@jitable
def dot_panels(
    out: ScratchMatrix,
    rows: ScratchMatrix,
    panels: Pointer,
    depth: int,
    span: KeySpan,
    masks_zeros: bool,
    tile: RegisterTile,
) -> None:
    """Store the dot products of a tile of `rows` with a span of the keys in `panels`, padded alike."""
    width = tile.width
    for j in range(span.start & -width, span.stop, width):
        panel = ScratchMatrix(advance(panels, j * rows.pitch), width)
        sums = _product(rows, 1, as_operand(panel, 0, tile), depth, masks_zeros, tile)
        for r in unrolled_range(tile.rows):
            store_lanes(row(out, r), j, width, sums[r])


@jitable
def add_product(
    out: ScratchMatrix, a: ScratchMatrix, across: int, b: OperandMatrix, depth: int, tile: RegisterTile
) -> None:
    """Add `a @ b` to a tile of whole rows. A zero in either operand times NaN or infinity counts as zero.

    The elements of a row of `a` are `across` apart.
    """
    width = tile.width
    for c in range(0, out.pitch, width):
        sums = _product(
            a, across, OperandMatrix(b.address + c * BYTES[b.kind], b.pitch, b.kind), depth, True, tile
        )
        for r in unrolled_range(tile.rows):
            store_lanes(row(out, r), c, width, load_lanes(row(out, r), c, width, width) + sums[r])


@jitable
def _product(
    a: ScratchMatrix, across: int, b: OperandMatrix, depth: int, masks_zeros: bool, tile: RegisterTile
) -> Sequence[Scalar]:
    """Return one tile of `a @ b`.

    If `masks_zeros`, a tile with a NaN is recomputed without the zeros' terms.
    """
    width, rows = tile.width, tile.rows
    starts, sums = [row(a, r) for r in range(rows)], [splat(tile.zero, width) for r in range(rows)]
    if b.kind == tile.kind:
        first, pitch = pointer(b.address, STORED[b.kind]), b.pitch // BYTES[b.kind]
        sums = register_tile.multiply_tile(sums, starts, across, first, pitch, depth, width)
    else:
        for k in range(depth):
            line = read(b.address + k * b.pitch, b.kind, width)
            sums = [fma(line, starts[r][k * across], sums[r]) for r in range(rows)]
    if masks_zeros:
        probe, recomputed = sums[0], on_stack(STORED[tile.kind], rows * width)
        for n in unrolled_range(1, rows):
            probe += sums[n]
        if unlikely(any_lane(probe != probe)):
            for r in range(rows):
                store_lanes(recomputed, r * width, width, _without_zeros(row(a, r), across, b, depth, tile))
            sums = [load_lanes(recomputed, r * width, width, width) for r in range(rows)]
    return sums


@jitable
def _without_zeros(factors: Pointer, across: int, b: OperandMatrix, depth: int, tile: RegisterTile) -> Scalar:
    """Return one row of a tile of a product, leaving out each term that has a zero factor."""
    total = splat(tile.zero, tile.width)
    for k in range(depth):
        factor, line = factors[k * across], read(b.address + k * b.pitch, b.kind, tile.width)
        if factor != tile.zero:
            total = select(line == tile.zero, total, fma(line, factor, total))
    return total
