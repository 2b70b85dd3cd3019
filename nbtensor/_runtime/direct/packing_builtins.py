"""The LLVM IR for the intrinsics in `byte_intrinsics`, which documents them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from nbtensor._base.dtypes import float32, uint8
from nbtensor._runtime.byte_intrinsics import LINE_FLOATS, NIBBLES, top_place
from nbtensor._runtime.direct.builtins import builtin
from nbtensor._runtime.direct.byte_builtins import constant_vector, same_width_op
from nbtensor._runtime.direct.emitter import Emitter, Register


@builtin
def fill_line(e: Emitter, to: Register, value: Any) -> None:
    e.store(to, e.cast(value, float32, LINE_FLOATS))


def _nibble_order(distance: int, high_first: bool) -> list[int]:
    """The numbers of the codes that go in the bytes' low nibbles, and then those for the high nibbles."""
    firsts = [k for k in range(NIBBLES) if not k & distance]
    seconds = [k + distance for k in firsts]
    return seconds + firsts if high_first else firsts + seconds


def _high_bit_layout(bits: int) -> tuple[list[int], list[list[int]]]:
    """The byte that holds each code's high bits, and for each such bit, every code's mask there."""
    places = [top_place(j, bits) for j in range(NIBBLES)]
    return [byte for byte, _ in places], [[1 << shift + k for _, shift in places] for k in range(bits - 4)]


def _move_bits(e: Emitter, x: Register, tested: Sequence[int], placed: Sequence[int]) -> Register:
    """`placed` in the lanes whose `tested` bit is set, and else 0. x86 has no variable shift of bytes."""
    return e.select(
        same_width_op(e, "and", x, constant_vector(tested, uint8)), constant_vector(placed, uint8), 0
    )


@builtin
def pack_codes(
    e: Emitter, to: Register, source: Register, bits: int, distance: int, high_first: bool
) -> None:
    order, (owners, masks) = _nibble_order(distance, high_first), _high_bit_layout(bits)
    top_bytes, by_owner = NIBBLES * len(masks) // 8, sorted(range(NIBBLES), key=owners.__getitem__)
    codes, either = e.load(source, e.cast(0, uint8, NIBBLES)), functools.partial(same_width_op, e, "or")
    if masks:
        moved = (_move_bits(e, codes, [16 << k] * NIBBLES, mask) for k, mask in enumerate(masks))
        tops, sharing = functools.reduce(either, moved), NIBBLES // top_bytes
        e.store(to, functools.reduce(either, (e.shuffle(tops, by_owner[k::sharing]) for k in range(sharing))))
        codes = same_width_op(e, "and", codes, 15)
    low, high = e.shuffle(codes, order[: NIBBLES // 2]), e.shuffle(codes, order[NIBBLES // 2 :])
    e.store(e.advance(to, top_bytes), either(low, same_width_op(e, "shl", high, 4)))


@builtin
def unpack_codes(
    e: Emitter, to: Register, source: Register, bits: int, distance: int, high_first: bool
) -> None:
    order, (owners, masks) = _nibble_order(distance, high_first), _high_bit_layout(bits)
    top_bytes = NIBBLES * len(masks) // 8
    pairs = e.load(e.advance(source, top_bytes), e.cast(0, uint8, NIBBLES // 2))
    codes = e.shuffle(
        same_width_op(e, "and", pairs, 15),
        [order.index(k) for k in range(NIBBLES)],
        same_width_op(e, "lshr", pairs, 4),
    )
    for k, mask in enumerate(masks):
        tops = e.shuffle(e.load(source, e.cast(0, uint8, top_bytes)), owners)
        codes = same_width_op(e, "or", codes, _move_bits(e, tops, mask, [16 << k] * NIBBLES))
    e.store(to, codes)
