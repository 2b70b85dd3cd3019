"""The LLVM behind `byte_intrinsics`, which says what each does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from nbtensor._runtime.byte_intrinsics import FILLED, NIBBLES, top_place
from nbtensor._runtime.lowering import I16, I32, I64, Lowerings, constant, external

BYTE_LOWERINGS = Lowerings()
lowers = BYTE_LOWERINGS.add
I8 = ir.IntType(8)


def _at(builder: Any, p: Any, element: Any, count: int) -> Any:
    """A pointer to a vector, from a pointer or an address."""
    return (builder.inttoptr if p.type == I64 else builder.bitcast)(
        p, ir.VectorType(element, count).as_pointer()
    )


def _load(builder: Any, p: Any, element: Any, count: int) -> Any:
    return builder.load(_at(builder, p, element, count), align=1)


def _store(builder: Any, value: Any, p: Any) -> None:
    builder.store(value, _at(builder, p, value.type.element, value.type.count), align=1)


def _picked(builder: Any, lanes: Sequence[int], a: Any, b: Any = None) -> Any:
    return builder.shuffle_vector(
        a, a if b is None else b, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    )


def _repeated(builder: Any, value: Any, count: int) -> Any:
    return _picked(
        builder, [0] * count, builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    )


def _all(like: Any, value: int) -> Any:
    return like.type([value] * like.type.count)


def _ahead(builder: Any, address: Any, index: Any, step: int, more: int = 0) -> Any:
    return builder.add(address, builder.add(builder.mul(index, I64(step)), I64(more)))


class _Products:
    """Sums of four products of an unsigned byte and a signed one, in the best way that the processor has."""

    def __init__(self, context: Any) -> None:
        features = context.codegen().magic_tuple()[2].split(",")
        wide = "+avx512bw" in features
        self.lanes = 16 if wide else 8
        self.vnni = ("+avx512vnni" if wide else "+avxvnni") in features
        self.saturates = not self.vnni and (wide or "+avx2" in features)

    def added(self, builder: Any, total: Any, *pairs: tuple[Any, Any]) -> Any:
        """`total` and the products of each (unsigned, signed) pair of vectors."""
        lanes = total.type.count
        if lanes > self.lanes:
            halves = []
            for first in (0, lanes // 2):
                parts = [
                    [_picked(builder, range(4 * first, 4 * first + 2 * lanes), v) for v in pair]
                    for pair in pairs
                ]
                half = _picked(builder, range(first, first + lanes // 2), total)
                halves.append(self.added(builder, half, *[(u, s) for u, s in parts]))
            return _picked(builder, range(lanes), *halves)
        if self.saturates:
            first_step, second_step = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
            if lanes == 16:
                first_step, second_step = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
            twos, *more = (
                external(builder, f"llvm.x86.{first_step}", ir.VectorType(I16, 2 * lanes), *p) for p in pairs
            )
            twos = builder.add(twos, more[0]) if more else twos
            return builder.add(
                total, external(builder, f"llvm.x86.{second_step}", total.type, twos, _all(twos, 1))
            )
        for unsigned, signed in pairs:
            if self.vnni:
                total = external(
                    builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, unsigned, signed
                )
                continue
            for k in range(4):
                u, s = (_picked(builder, range(k, 4 * lanes, 4), v) for v in (unsigned, signed))
                total = builder.add(
                    total, builder.mul(builder.zext(u, total.type), builder.sext(s, total.type))
                )
        return total


@lowers
def fill_line(to: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, to: Any, value: Any) -> None:
        _store(builder, _repeated(builder, value, FILLED), to)

    return types.void(to, types.float32), emit


def _halves(distance: Any, high_first: Any) -> list[int]:
    """Which codes go in the low halves of the bytes, and then which in the high."""
    apart = constant(distance)
    firsts = [k for k in range(NIBBLES) if not k & apart]
    seconds = [k + apart for k in firsts]
    return seconds + firsts if constant(high_first) else firsts + seconds


def _tops(bits: Any) -> tuple[list[int], list[list[int]]]:
    """The byte that has each code's top bits, and for each of those bits, its mask there for each code."""
    places = [top_place(j, constant(bits)) for j in range(NIBBLES)]
    masks = [[1 << shift + k for _, shift in places] for k in range(constant(bits) - 4)]
    return [byte for byte, _ in places], masks


def _moved_bits(builder: Any, x: Any, tested: Sequence[int], placed: Sequence[int]) -> Any:
    """`placed` in the lanes that have their `tested` bit. x86 cannot shift each byte by its own count."""
    found = builder.icmp_unsigned("!=", builder.and_(x, x.type(list(tested))), _all(x, 0))
    return builder.select(found, x.type(list(placed)), _all(x, 0))


@lowers
def pack_codes(to: Any, source: Any, bits: Any, distance: Any, high_first: Any) -> Any:
    order, (owners, masks) = _halves(distance, high_first), _tops(bits)
    top_bytes, by_owner = NIBBLES * len(masks) // 8, sorted(range(NIBBLES), key=owners.__getitem__)

    def emit(_: Any, builder: Any, to: Any, source: Any, *forms: Any) -> None:
        codes = _load(builder, source, I8, NIBBLES)
        if masks:
            moved = (_moved_bits(builder, codes, [16 << k] * NIBBLES, mask) for k, mask in enumerate(masks))
            tops, sharing = functools.reduce(builder.or_, moved), NIBBLES // top_bytes
            fields = (_picked(builder, by_owner[k::sharing], tops) for k in range(sharing))
            _store(builder, functools.reduce(builder.or_, fields), to)
            codes = builder.and_(codes, _all(codes, 15))
        low, high = (
            _picked(builder, order[: NIBBLES // 2], codes),
            _picked(builder, order[NIBBLES // 2 :], codes),
        )
        _store(builder, builder.or_(low, builder.shl(high, _all(high, 4))), builder.gep(to, [I64(top_bytes)]))

    return types.void(to, source, bits, distance, high_first), emit


@lowers
def unpack_codes(to: Any, source: Any, bits: Any, distance: Any, high_first: Any) -> Any:
    order, (owners, masks) = _halves(distance, high_first), _tops(bits)
    top_bytes = NIBBLES * len(masks) // 8

    def emit(_: Any, builder: Any, to: Any, source: Any, *forms: Any) -> None:
        pairs = _load(builder, builder.gep(source, [I64(top_bytes)]), I8, NIBBLES // 2)
        low, high = builder.and_(pairs, _all(pairs, 15)), builder.lshr(pairs, _all(pairs, 4))
        codes = _picked(builder, [order.index(k) for k in range(NIBBLES)], low, high)
        for k, mask in enumerate(masks):
            tops = _picked(builder, owners, _load(builder, source, I8, top_bytes))
            codes = builder.or_(codes, _moved_bits(builder, tops, mask, [16 << k] * NIBBLES))
        _store(builder, codes, to)

    return types.void(to, source, bits, distance, high_first), emit
