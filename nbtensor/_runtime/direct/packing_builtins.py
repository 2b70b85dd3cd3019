"""The LLVM behind `byte_intrinsics`, which says what each does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from nbtensor._base.dtypes import bool_, float32, int8, int16, int32, int64, uint8, uint16
from nbtensor._runtime.byte_intrinsics import FILLED, LANES, NIBBLES, top_place
from nbtensor._runtime.direct.builtins import builtin
from nbtensor._runtime.direct.byte_builtins import _op, _vector, _viewed
from nbtensor._runtime.direct.emitter import Emitter, Register
from nbtensor._runtime.direct.tile_builtins import load_at


class _Products:
    """Sums of four products of an unsigned byte and a signed one, in the best way that the processor has."""

    def __init__(self, e: Emitter) -> None:
        wide = "+avx512bw" in e.features
        self.e, self.lanes = e, 16 if wide else 8
        self.vnni = ("+avx512vnni" if wide else "+avxvnni") in e.features
        self.saturates = not self.vnni and (wide or "+avx2" in e.features)

    def added(self, total: Register, unsigned: Register, signed: Register) -> Register:
        e, lanes = self.e, self.lanes
        if self.vnni:
            return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, total, unsigned, signed)
        if self.saturates:
            steps = (
                ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
                if lanes == 16
                else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
            )
            ones = e.cast(1, int16, 2 * lanes)
            twos = e.call(f"llvm.x86.{steps[0]}", ones, unsigned, signed)
            return _op(e, "add", total, e.call(f"llvm.x86.{steps[1]}", total, twos, ones))
        for k in range(4):
            u, s = (e.picked(x, range(k, 4 * lanes, 4)) for x in (unsigned, signed))
            total = _op(e, "add", total, _op(e, "mul", e.cast(u, int32), s))
        return total


@builtin
def fill_line(e: Emitter, to: Register, value: Any) -> None:
    e.store(to, e.cast(value, float32, FILLED))


def _halves(distance: int, high_first: bool) -> list[int]:
    """Which codes go in the low halves of the bytes, and then which in the high."""
    firsts = [k for k in range(NIBBLES) if not k & distance]
    seconds = [k + distance for k in firsts]
    return seconds + firsts if high_first else firsts + seconds


def _tops(bits: int) -> tuple[list[int], list[list[int]]]:
    """The byte that has each code's top bits, and for each of those bits, its mask there for each code."""
    places = [top_place(j, bits) for j in range(NIBBLES)]
    return [byte for byte, _ in places], [[1 << shift + k for _, shift in places] for k in range(bits - 4)]


def _moved_bits(e: Emitter, x: Register, tested: Sequence[int], placed: Sequence[int]) -> Register:
    """`placed` in the lanes that have their `tested` bit. x86 cannot shift each byte by its own count."""
    return e.select(_op(e, "and", x, _vector(tested, uint8)), _vector(placed, uint8), 0)


@builtin
def pack_codes(
    e: Emitter, to: Register, source: Register, bits: int, distance: int, high_first: bool
) -> None:
    order, (owners, masks) = _halves(distance, high_first), _tops(bits)
    top_bytes, by_owner = NIBBLES * len(masks) // 8, sorted(range(NIBBLES), key=owners.__getitem__)
    codes, either = e.load(source, e.cast(0, uint8, NIBBLES)), functools.partial(_op, e, "or")
    if masks:
        moved = (_moved_bits(e, codes, [16 << k] * NIBBLES, mask) for k, mask in enumerate(masks))
        tops, sharing = functools.reduce(either, moved), NIBBLES // top_bytes
        e.store(to, functools.reduce(either, (e.picked(tops, by_owner[k::sharing]) for k in range(sharing))))
        codes = _op(e, "and", codes, 15)
    low, high = e.picked(codes, order[: NIBBLES // 2]), e.picked(codes, order[NIBBLES // 2 :])
    e.store(e.advance(to, top_bytes), either(low, _op(e, "shl", high, 4)))


@builtin
def unpack_codes(
    e: Emitter, to: Register, source: Register, bits: int, distance: int, high_first: bool
) -> None:
    order, (owners, masks) = _halves(distance, high_first), _tops(bits)
    top_bytes = NIBBLES * len(masks) // 8
    pairs = e.load(e.advance(source, top_bytes), e.cast(0, uint8, NIBBLES // 2))
    codes = e.picked(
        _op(e, "and", pairs, 15), [order.index(k) for k in range(NIBBLES)], _op(e, "lshr", pairs, 4)
    )
    for k, mask in enumerate(masks):
        tops = e.picked(e.load(source, e.cast(0, uint8, top_bytes)), owners)
        codes = _op(e, "or", codes, _moved_bits(e, tops, mask, [16 << k] * NIBBLES))
    e.store(to, codes)


@builtin
def multiply_bytes(
    e: Emitter, sums: Register, panel: Any, weights: Any, pitch: Any, quads: Any, add: Any, rows: int
) -> None:
    products = _Products(e)
    lanes, zeros = products.lanes, e.cast(0, int32, products.lanes)
    tall = min(rows, 6 if lanes == 16 else 3 if products.vnni else 2)  # rows that fit the registers

    def ahead(address: Any, count: Any, step: int) -> Register:
        return e.binary("+", address, e.binary("*", count, step))

    def tile(top: int, left: int) -> None:
        cells = [(r, c) for r in range(top, top + tall) for c in range(left, left + 4 * lanes, lanes)]
        totals = {cell: e.on_stack(zeros) for cell in cells}
        for total in totals.values():
            e.store(total, zeros)
        with e.counting(quads) as k:
            for (r, c), total in totals.items():
                quad = e.cast(load_at(e, ahead(ahead(weights, pitch, r), k, 4), int32), int32, lanes)
                line = load_at(e, ahead(ahead(panel, k, 4 * LANES), c, 4), uint8, 4 * lanes)
                e.store(total, products.added(e.load(total, zeros), line, _viewed(e, quad, int8)))
        places = {(r, c): e.advance(sums, r * LANES + c) for r, c in cells}
        e.branch(e.cast(add, bool_), added := e.label())
        for cell, total in totals.items():
            e.store(total, _op(e, "add", e.load(total, zeros), e.load(places[cell], zeros)))
        e.jump(added, added)
        for cell, total in totals.items():
            e.store(places[cell], e.load(total, zeros))

    for left in range(0, LANES, 4 * lanes):
        for top in range(0, rows, tall):
            tile(top, left)


@builtin
def crowded_pairs(e: Emitter, weights: Any) -> Any:
    if not _Products(e).saturates:
        return 0
    pairs = load_at(e, weights, int16, 32)
    sums = _op(e, "add", *(_op(e, "ashr", x, 8) for x in (pairs, _op(e, "shl", pairs, 8))))
    beyond = e.compare(">", e.cast(_op(e, "add", sums, 128), uint16), e.cast(256, uint16))
    return e.emit(f"zext {e.emit(f'bitcast {beyond} to i32', int32)} to i64", int64)
