"""The LLVM IR for the intrinsics in `byte_lanes`, which documents them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, float32, int8, int16, int32, int64, uint8, uint16
from nbtensor._runtime import byte_lanes
from nbtensor._runtime.byte_intrinsics import NIBBLES, top_place
from nbtensor._runtime.direct.emitter import Emitter, Register, type_of

BYTE_BUILTINS: dict[Any, Callable[..., Any]] = {}


def _builtin(function: Callable[..., Any]) -> None:
    BYTE_BUILTINS[getattr(byte_lanes, function.__name__)] = function


def constant_vector(values: Sequence[int], dtype: DType) -> Register:
    return Register(f"<{', '.join(f'{type_of(dtype)} {x}' for x in values)}>", dtype, len(values))


def same_width_op(e: Emitter, name: str, a: Register, b: Any) -> Register:
    """Emit the instruction `name` in the type of `a`, where `Emitter.binary` would widen to 64 bits."""
    return e.emit(f"{name} {a}, {e.cast(b, a.dtype, a.lanes).name}", a.dtype, a.lanes)


def _reinterpret(e: Emitter, x: Register, dtype: DType) -> Register:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return e.emit(f"bitcast {x} to {type_of(dtype, lanes)}", dtype, lanes)


def _load(e: Emitter, address: Any, count: int) -> Register:
    start = e.emit(f"inttoptr {e.cast(address, int64)} to ptr", uint8, is_pointer=True)
    return e.load(start, e.cast(0, uint8, count))


def _shift_words(e: Emitter, name: str, x: Register, counts: Sequence[int]) -> Register:
    """Shift each 32-bit word of `x` by its own count. x86 has no such shift for single bytes."""
    return _reinterpret(
        e, same_width_op(e, name, _reinterpret(e, x, int32), constant_vector(counts, int32)), uint8
    )


def _nibbles(e: Emitter, pairs: Register, distance: int, high_first: bool) -> Register:
    """Unpack pairs of 4-bit codes into one byte each, in order."""
    if distance == 1:
        wide = e.cast(pairs, uint16)
        low, high = (
            (same_width_op(e, "lshr", wide, 4), same_width_op(e, "shl", wide, 8))
            if high_first
            else (wide, same_width_op(e, "shl", wide, 4))
        )
        return same_width_op(e, "and", _reinterpret(e, same_width_op(e, "or", low, high), uint8), 15)
    counts = [4 * (half != high_first) for half in (0, 1) for _ in range(4)]
    return same_width_op(
        e, "and", _shift_words(e, "lshr", e.shuffle(pairs, [*range(NIBBLES // 2)] * 2), counts), 15
    )


def _high_bits(e: Emitter, address: Any, bits: int) -> Register:
    """The bits of each code above its low four, shifted into position."""
    owners, shifts = zip(*(top_place(j, bits) for j in range(NIBBLES)), strict=True)
    size = max(owners) + 1
    repeated = e.shuffle(_load(e, address, size), [*range(size)] * (NIBBLES // size))
    if bits == 6:  # four codes in a row have the same shift
        return same_width_op(
            e, "shl", same_width_op(e, "and", _shift_words(e, "lshr", repeated, shifts[::4]), 3), 4
        )
    masks = constant_vector([1 << shift for shift in shifts], uint8)
    is_set = e.compare("==", same_width_op(e, "and", e.shuffle(repeated, owners), masks), masks)
    return e.select(is_set, e.cast(16, uint8), 0)


@_builtin
def load_codes(e: Emitter, address: Any, bits: int, distance: int, high_first: bool) -> Any:
    pairs = _load(e, e.binary("+", address, NIBBLES * (bits - 4) // 8), NIBBLES // 2)
    low = _nibbles(e, pairs, distance, high_first)
    return low if bits == 4 else same_width_op(e, "or", low, _high_bits(e, address, bits))


@_builtin
def some_lanes(e: Emitter, x: Register, first: int, width: int) -> Any:
    return x if width == x.lanes else e.shuffle(x, range(first, first + width))


@_builtin
def view_lanes(e: Emitter, x: Register, scalar_type: Any) -> Any:
    return _reinterpret(e, x, np.dtype(scalar_type))


@_builtin
def shuffle_pair(e: Emitter, a: Register, b: Register, lanes: tuple[int, ...]) -> Any:
    return e.shuffle(a, lanes, b)


def _concatenate(e: Emitter, low: Register, high: Register) -> Register:
    return e.shuffle(low, range(2 * low.lanes), high)


def _has_vnni(e: Emitter) -> bool:
    return {"+avx512vnni", "+avx512vl"} <= {*e.features} or (
        "+avxvnni" in e.features and "+avx512bw" not in e.features
    )


def _add_quads(e: Emitter, total: Register, unsigned: Register, signed: Register) -> Register:
    lanes = total.lanes
    if lanes > (16 if "+avx512bw" in e.features else 4 if e.is_arm else 8):
        halves = (
            [e.shuffle(x, range(k * x.lanes // 2, (k + 1) * x.lanes // 2)) for x in (total, unsigned, signed)]
            for k in range(2)
        )
        return _concatenate(e, *(_add_quads(e, *half) for half in halves))
    if e.is_arm:
        return _add_signed_quads(e, total, e.cast(unsigned, int8), signed)
    if _has_vnni(e):
        return e.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total, total, unsigned, signed)
    if "+avx2" in e.features:
        names = (
            ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
            if lanes == 8
            else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        )
        ones = e.cast(1, int16, 2 * lanes)
        pairs = e.call(f"llvm.x86.{names[0]}", ones, unsigned, signed)
        return same_width_op(e, "add", total, e.call(f"llvm.x86.{names[1]}", total, pairs, ones))
    products = same_width_op(e, "mul", e.cast(unsigned, int16), signed)
    for k in range(4):
        total = same_width_op(e, "add", total, e.shuffle(products, range(k, 4 * lanes, 4)))
    return total


def _add_signed_quads(e: Emitter, total: Register, a: Register, b: Register) -> Register:
    """`add_quads` on one Arm register.

    `usdot` would take unsigned bytes, but is no faster, and much rarer.
    """
    if "+dotprod" in e.features:
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, a, b)
    products = same_width_op(e, "mul", e.cast(a, int16), b)
    low, high = (e.shuffle(products, range(k, k + 8)) for k in (0, 8))
    pairs = e.call("llvm.aarch64.neon.addp.v8i16", low, low, high)  # only two of -128 * -128 would overflow
    return same_width_op(e, "add", total, e.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", total, pairs))


BYTE_BUILTINS[byte_lanes.add_quads] = _add_quads


@_builtin
def multiplies_signed(e: Emitter) -> Any:
    return e.is_arm


@_builtin
def dot_quads(e: Emitter, a: Register, b: Register) -> Any:
    if a.dtype == int8 and "+avx2" in e.features:  # the first factor must be unsigned: move its sign to `b`
        a, b = (e.call("llvm.x86.avx2.psign.b", x, x, a) for x in (a, b))
    return _add_quads(e, e.cast(0, int32, a.lanes // 4), a, b)


@_builtin
def saturates(e: Emitter) -> Any:
    return "+avx2" in e.features and not _has_vnni(e)


@_builtin
def crowded_pairs(e: Emitter, signed: Register) -> Any:
    pairs = _reinterpret(e, signed, int16)
    sums = same_width_op(
        e,
        "add",
        same_width_op(e, "ashr", pairs, 8),
        same_width_op(e, "ashr", same_width_op(e, "shl", pairs, 8), 8),
    )
    beyond = e.compare(">", _reinterpret(e, same_width_op(e, "add", sums, 128), uint16), e.cast(256, uint16))
    return BYTE_BUILTINS[byte_lanes.lane_bits](e, beyond)


@_builtin
def lane_bits(e: Emitter, mask: Register) -> Any:
    bits = e.emit(f"bitcast {mask} to i{mask.lanes}", int64)
    return bits if mask.lanes == 64 else e.emit(f"zext i{mask.lanes} {bits.name} to i64", int64)


@_builtin
def lowest_bit(e: Emitter, n: Register) -> Any:
    return e.call("llvm.cttz.i64", n, n, e.cast(True, bool_))


@_builtin
def shuffles_bytes(e: Emitter) -> Any:
    return "+avx2" in e.features or e.is_arm


@_builtin
def permutes_floats(e: Emitter) -> Any:
    return "+avx512f" in e.features


@_builtin
def look_up_nibbles(e: Emitter, table: Register, address: Any, distance: int, high_first: bool) -> Any:
    if "+avx512f" not in e.features:
        return _look_up_by_shuffles(
            e, table, _nibbles(e, _load(e, address, NIBBLES // 2), distance, high_first)
        )
    if distance == 1:  # the permutation reads only the low four bits of each lane
        pairs = (e.cast(_load(e, e.binary("+", address, k), 8), int64) for k in (0, 8))
        both = (
            (same_width_op(e, "lshr", x, 4 * high_first), same_width_op(e, "shl", x, 28 + 4 * high_first))
            for x in pairs
        )
        halves = [_reinterpret(e, same_width_op(e, "or", *pair), int32) for pair in both]
    else:
        wide = e.cast(_load(e, address, NIBBLES // 2), int32)
        halves = [same_width_op(e, "lshr", wide, 4 * (half != high_first)) for half in (0, 1)]
    return _concatenate(e, *(e.call("llvm.x86.avx512.permvar.sf.512", table, table, x) for x in halves))


def _look_up_by_shuffles(e: Emitter, table: Register, codes: Register) -> Register:
    """Look up floats with one byte shuffle for each of their four bytes, and then interleave the results.

    A byte that is 0 throughout the table needs no shuffle. Interleaving works within 128-bit halves, so on
    x86 the codes are first distributed to the halves in groups of four.
    """
    if not e.is_arm:
        codes = _reinterpret(e, e.shuffle(_reinterpret(e, codes, int32), (0, 2, 4, 6, 1, 3, 5, 7)), uint8)
    elif codes.lanes > 16:
        return _concatenate(
            e, *(_look_up_by_shuffles(e, table, e.shuffle(codes, range(k, k + 16))) for k in (0, 16))
        )
    instruction, planes = "llvm.aarch64.neon.tbl1.v16i8" if e.is_arm else "llvm.x86.avx2.pshuf.b", []
    for k in range(4):
        plane = e.shuffle(_reinterpret(e, table, uint8), [*range(k, 64, 4)] * (codes.lanes // 16))
        is_used = e.call(f"llvm.vector.reduce.or.v{codes.lanes}i8", e.cast(0, uint8), plane)
        planes.append(e.select(is_used, e.call(instruction, codes, plane, codes), 0))
    lows, highs = (_interleave(e, planes[k], planes[k + 1], uint16) for k in (0, 2))
    return _concatenate(
        e, *(_concatenate(e, *_interleave(e, *x, float32)) for x in zip(lows, highs, strict=True))
    )


def _interleave(e: Emitter, low: Register, high: Register, dtype: DType) -> list[Register]:
    """Interleave two registers into two of the wider `dtype`, as x86's unpack-low and unpack-high do."""
    count, half = low.lanes, 8 // low.dtype.itemsize
    orders = (
        [k + side for k in range(count) if k // half % 2 == which for side in (0, count)] for which in (0, 1)
    )
    return [_reinterpret(e, e.shuffle(low, order, high), dtype) for order in orders]
