"""The steps on a block of attention, which its forward and its backward kernel share.

Blocks are copied into scratch whose rows are padded to whole tiles, so only the copies meet strides, halves
and odd sizes. Keys lie along the lanes. A `kind` is the name of a dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._kernels.cpu import register_tile, tuning
from nbtensor._kernels.scalar import attention as at
from nbtensor._kernels.scalar.halves import from_bfloat16, from_float16
from nbtensor._runtime.hints import rarely, unrolled_range
from nbtensor._runtime.intrinsics import address_of, advance, fma, like, on_stack, pointer, select
from nbtensor._runtime.jit import Pointer, Scalar, jitable
from nbtensor._runtime.lanes import any_lane, load_lanes, spread, store_lanes, transposed_lanes

WIDEST = 32  # lanes of a tile; wider ones would mostly be padding for narrow heads
LIMIT, SLOTS = at.OPERANDS, at.OPERANDS + 1  # a row's places are followed by the number of keys it sees
STORED = {"bool": np.uint8, "float16": np.uint16, "bfloat16": np.uint16, "float32": np.float32, "float64": np.float64}  # fmt: skip
BYTES = {kind: np.dtype(stored).itemsize for kind, stored in STORED.items()}

Lines: TypeAlias = tuple[int, int, str]  # the address of a matrix, its pitch in bytes, and its kind


class Tile(NamedTuple):
    """Sums of the type `kind`, in `rows` of `width` lanes. One register has `lanes`."""

    kind: str
    rows: int
    width: int
    lanes: int

    @staticmethod
    def of(kind: str) -> Tile:
        width = min(WIDEST, register_tile.width_for(np.dtype(kind)))
        return Tile(kind, register_tile.ROWS, width, tuning.register_bytes() // BYTES[kind])

    @property
    def zero(self) -> Any:
        return STORED[self.kind](0)


def round_up(count: int, step: int) -> int:
    return (count + step - 1) // step * step


padded = jitable(round_up)

# Reading


@jitable
def widened(stored: Scalar, kind: str) -> Scalar:
    return (
        from_float16(stored) if kind == "float16" else from_bfloat16(stored) if kind == "bfloat16" else stored
    )


@jitable
def read(address: int, kind: str, width: int) -> Scalar:
    return widened(load_lanes(pointer(address, STORED[kind]), 0, width, width), kind)


@jitable
def read_any(address: int, step: int, count: int, kind: str, width: int) -> Scalar:
    """Elements `step` bytes apart, with zeros after the first `count`."""
    gathered = on_stack(STORED[kind], width)
    if rarely((step != BYTES[kind]) | (count < width)):
        store_lanes(gathered, 0, width, spread(STORED[kind](0), width))
        for k in range(min(count, width)):
            gathered[k] = pointer(address + k * step, STORED[kind])[0]
        address = address_of(gathered)
    return read(address, kind, width)


@jitable
def _copy_row(
    target: Pointer, pitch: int, address: int, step: int, length: int, kind: str, factor: Scalar, lanes: int
) -> None:
    """`length` elements times `factor`, then zeros up to `pitch`."""
    for c in range(0, pitch, lanes):
        line = read_any(address + c * step, step, length - c, kind, lanes)
        store_lanes(target, c, lanes, line * factor)


@jitable
def copy_keys(
    target: Pointer, pitch: int, table: Pointer, head: Sequence[int], operand: int, first: int, count: int,
    length: int, kind: str, tile: Tile,
) -> None:  # fmt: skip
    """`count` rows of the keys or the values."""
    down, across, one = table[at.DOWN + operand], table[at.ACROSS + operand], like(tile.zero, 1)
    for j in range(count):
        source = head[operand] + (first + j) * down
        _copy_row(advance(target, j * pitch), pitch, source, across, length, kind, one, tile.lanes)


@jitable
def copy_queries(
    target: Pointer, pitch: int, table: Pointer, places: Pointer, operand: int, count: int, length: int,
    factor: Scalar, tile: Tile,
) -> None:  # fmt: skip
    """`count` rows of the queries or of the result's gradient."""
    for r in range(count):
        source, across = places[r * SLOTS + operand], table[at.ACROSS + operand]
        _copy_row(advance(target, r * pitch), pitch, source, across, length, tile.kind, factor, tile.lanes)


@jitable
def transpose_keys(panels: Pointer, rows: Pointer, pitch: int, count: int, tile: Tile) -> None:
    """Into a panel for each `tile.width` rows, which holds their first elements, then their second, and so on."""
    side, width = tile.lanes if tile.lanes < 8 else 8, tile.width
    for j in range(0, padded(count, width), side):
        sources = [advance(rows, min(j + k, count - 1) * pitch) for k in range(side)]
        target = advance(panels, (j & -width) * pitch + (j & width - 1))
        for c in range(0, pitch, side):
            columns = transposed_lanes([load_lanes(sources[k], c, side, side) for k in range(side)])
            for k in unrolled_range(side):
                store_lanes(target, (c + k) * width, side, columns[k])


@jitable
def place_rows(
    places: Pointer, table: Pointer, head: Sequence[int], first: int, count: int, tile: Tile
) -> int:
    """Note where these rows are, repeating the last to fill a tile. Give the most keys that any sees."""
    own, query, most = head, table[at.QUERIES], 0
    for r in range(padded(count, tile.rows)):
        if r < count:
            own, query = [own[k] + table[at.DOWN + k] for k in range(at.OPERANDS)], query + 1
            if query >= table[at.QUERIES]:
                own, query = at.row_places(table, head, first + r)
        for k in unrolled_range(at.OPERANDS):
            places[r * SLOTS + k] = own[k]
        places[r * SLOTS + LIMIT] = at.keys_seen(table, query)
        most = max(most, at.keys_seen(table, query))
    return most


# Masks


@jitable
def visible(
    bias: Pointer, pitch: int, table: Pointer, places: Pointer, first: int, count: int, added: str, tile: Tile
) -> tuple[int, int]:
    """The range of a block's keys that a tile of rows may see. With a mask, `bias` gets what that adds."""
    most, lanes, step = 0, tile.lanes, table[at.ACROSS + at.MASK]
    for r in range(tile.rows):
        most = max(most, min(count, places[r * SLOTS + LIMIT] - first))
    if table[at.MASKING] == at.UNMASKED:
        return 0, most
    start, stop, zeros = most, 0, spread(tile.zero, lanes)
    for j in range(0, most, lanes):
        line, seen = zeros, zeros != zeros
        for r in range(tile.rows):
            source = places[r * SLOTS + at.MASK] + (first + j) * step
            if table[at.MASKING] == at.BOOLEAN:
                line = select(read_any(source, step, most - j, "bool", lanes), zeros, at.hidden(zeros))
            else:
                line = like(tile.zero, read_any(source, step, most - j, added, lanes))
            store_lanes(bias, r * pitch + j, lanes, line)
            seen |= line != at.hidden(line)
        if any_lane(seen):
            start, stop = min(start, j), min(most, j + lanes)
    return start & -lanes, stop


@jitable
def hide(
    scores: Pointer, bias: Pointer, pitch: int, table: Pointer, places: Pointer, first: int, start: int,
    stop: int, tile: Tile,
) -> None:  # fmt: skip
    """Apply the mask to a tile of rows, and hide what lies past the last key of each."""
    lanes = tile.lanes
    for r in range(tile.rows):
        if table[at.MASKING] != at.UNMASKED:
            for j in range(r * pitch + start, r * pitch + stop, lanes):
                line = at.masked(load_lanes(scores, j, lanes, lanes), load_lanes(bias, j, lanes, lanes))
                store_lanes(scores, j, lanes, line)
        for j in range(max(start, places[r * SLOTS + LIMIT] - first), padded(stop, lanes), lanes):
            store_lanes(scores, r * pitch + j, lanes, spread(at.hidden(tile.zero), lanes))


# Products


@jitable
def dot_panels(
    out: Pointer, pitch: int, rows: Pointer, panels: Pointer, padding: int, depth: int, start: int, stop: int,
    zero_wins: bool, tile: Tile,
) -> None:  # fmt: skip
    """The dot products of a tile of `rows` with these keys in `panels`. Both are `padding` long."""
    for j in range(start & -tile.width, stop, tile.width):
        lines = address_of(advance(panels, j * padding)), tile.width * BYTES[tile.kind], tile.kind
        sums = _product(rows, padding, 1, lines, depth, zero_wins, tile)
        for r in unrolled_range(tile.rows):
            store_lanes(out, r * pitch + j, tile.width, sums[r])


@jitable
def add_product(
    out: Pointer, length: int, a: Pointer, down: int, across: int, b: Lines, depth: int, tile: Tile
) -> None:
    """Add `a @ b` to a tile of rows of this padded `length`. A zero in either wins over NaN and infinity."""
    (address, pitch, kind), width = b, tile.width
    for c in range(0, length, width):
        sums = _product(a, down, across, (address + c * BYTES[kind], pitch, kind), depth, True, tile)
        for r in unrolled_range(tile.rows):
            store_lanes(out, r * length + c, width, load_lanes(out, r * length + c, width, width) + sums[r])


@jitable
def _product(
    a: Pointer, down: int, across: int, b: Lines, depth: int, zero_wins: bool, tile: Tile
) -> Sequence[Scalar]:
    """One tile of `a @ b`. If `zero_wins`, sums that turn out NaN are taken again without the zeros' terms."""
    (address, pitch, kind), width, rows = b, tile.width, tile.rows
    starts, sums = [advance(a, r * down) for r in range(rows)], [spread(tile.zero, width) for r in range(rows)]
    if kind == tile.kind:
        first = pointer(address, STORED[kind])
        sums = register_tile.multiply_tile(sums, starts, across, first, pitch // BYTES[kind], depth, width)
    else:
        for k in range(depth):
            line = read(address + k * pitch, kind, width)
            sums = [fma(line, starts[r][k * across], sums[r]) for r in range(rows)]
    if zero_wins:
        probe, again = sums[0], on_stack(STORED[tile.kind], rows * width)
        for n in unrolled_range(1, rows):
            probe += sums[n]
        if rarely(any_lane(probe != probe)):
            for r in range(rows):
                total = spread(tile.zero, width)
                for k in range(depth):
                    factor, line = a[r * down + k * across], read(address + k * pitch, kind, width)
                    if factor != tile.zero:
                        total = select(line == tile.zero, total, fma(line, factor, total))
                store_lanes(again, r * width, width, total)
            sums = [load_lanes(again, r * width, width, width) for r in range(rows)]
    return sums
