"""What the intrinsics, and the functions of Python and `math`, are in LLVM IR. Each takes the emitter."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import SIGNED, bool_, float16, float32, float64, int32, int64, uint16
from nbtensor._runtime import hints, intrinsics, lanes
from nbtensor._runtime.direct.emitter import (
    Emitter,
    Register,
    as_floats,
    dtype_of,
    lanes_of,
    suffix_of,
)

BUILTINS: dict[Any, Callable[..., Any]] = {}

IN_LIBM = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erfc", "exp", "expm1",
    "hypot", "lgamma", "log", "log10", "log2", "pow", "sin", "sinh", "tan",
)  # fmt: skip


class Divergent(Exception):
    """This cannot be done to a vector, so the call that it is in must go lane by lane."""


def _builtin(function: Callable[..., Any]) -> None:
    name = function.__name__
    BUILTINS[getattr(intrinsics, name, None) or getattr(hints, name, None) or getattr(lanes, name)] = function


def _floats(e: Emitter, *values: Any) -> list[Register]:
    kinds = {dtype_of(x) for x in values}
    return e.alike(float32 if kinds == {float32} else float64, *values)


def _llvm(name: str, e: Emitter, *values: Register) -> Register:
    return e.call(f"llvm.{name}.{suffix_of(values[0])}", values[0], *values)


def libm(name: str, e: Emitter, *values: Any) -> Register:
    """Call the C function for doubles, or its twin for floats."""
    if lanes_of(*values) > 1:
        raise Divergent
    operands = _floats(e, *values)
    return e.call(name + "f" * (operands[0].dtype == float32), operands[0], *operands)


def _abs(e: Emitter, x: Any) -> Register:
    x = e.cast(x, dtype_of(x))
    if x.dtype.kind == "f":
        return _llvm("fabs", e, x)
    return e.select(e.compare(">=", x, e.cast(0, x.dtype)), x, e.negative(x))


def _extreme(operator: str, e: Emitter, a: Any, b: Any) -> Register:
    a, b = e.alike(np.promote_types(dtype_of(a), dtype_of(b)), a, b)
    return e.select(e.compare(operator, b, a), b, a)


BUILTINS |= {getattr(math, name): functools.partial(libm, name) for name in IN_LIBM}
BUILTINS |= {
    abs: _abs,
    complex: Emitter.complex,
    len: lambda _, items: len(items),
    min: functools.partial(_extreme, "<"),
    max: functools.partial(_extreme, ">"),
    math.sqrt: lambda e, x: _llvm("sqrt", e, *_floats(e, x)),
    math.copysign: lambda e, x, y: _llvm("copysign", e, *_floats(e, x, y)),
}

# Numbers


@_builtin
def like(e: Emitter, x: Any, value: Any) -> Any:
    return e.cast(value, dtype_of(x))


@_builtin
def for_width(e: Emitter, x: Any, pair: tuple[Any, Any]) -> Any:
    return pair[dtype_of(x).itemsize > 4]


@_builtin
def select(e: Emitter, condition: Any, a: Any, b: Any) -> Any:
    return e.select(condition, a, b)


@_builtin
def fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    return _llvm("fmuladd", e, *e.alike(dtype_of(a), a, b, c))


@_builtin
def polynomial(e: Emitter, x: Register, coefficients: tuple[float, ...]) -> Any:
    *rest, last = coefficients
    total = e.cast(last, x.dtype)
    for term in reversed(rest):
        total = BUILTINS[intrinsics.fma](e, total, x, term)
    return total


def _shallow_polynomial(e: Emitter, x: Register, coefficients: tuple[float, ...]) -> Any:
    """By Estrin's scheme, whose steps do not wait for each other. The last is Horner's, for its accuracy."""
    step, power = functools.partial(BUILTINS[intrinsics.fma], e), x
    first, *terms = (e.cast(term, x.dtype) for term in coefficients)
    while len(terms) > 1:
        pairs = [step(high, power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], e.binary("*", power, power)
    return step(terms[0], x, first) if terms else first


FOR_SCALARS = {intrinsics.polynomial: _shallow_polynomial}  # where one result often leads to the next


@_builtin
def lookup(e: Emitter, table: tuple[float, ...], index: Any) -> Any:
    entries, bit = [e.cast(entry, float32) for entry in table], 1
    while len(entries) > 1:
        odd = e.cast(e.binary("&", index, bit), bool_)
        entries, bit = (
            [e.select(odd, b, a) for a, b in zip(entries[::2], entries[1::2], strict=True)],
            2 * bit,
        )
    return entries[0]


@_builtin
def whole(e: Emitter, x: Register, way: str) -> Any:
    return _llvm(way, e, x)


@_builtin
def fmod(e: Emitter, x: Register, y: Any) -> Any:
    return libm("fmod", e, x, e.cast(y, x.dtype))


@_builtin
def to_bits(e: Emitter, x: Register) -> Any:
    return e.bitcast(x, SIGNED[x.dtype.itemsize])


@_builtin
def from_bits(e: Emitter, x: Any, bits: Any) -> Any:
    return e.bitcast(e.cast(bits, SIGNED[dtype_of(x).itemsize]), dtype_of(x))


@_builtin
def bit_width(e: Emitter, x: Any) -> Any:
    return 8 * dtype_of(x).itemsize


@_builtin
def is_single(e: Emitter, x: Any) -> Any:
    return dtype_of(x) == float32


@_builtin
def converts_halves(e: Emitter) -> Any:
    return "+f16c" in e.features or e.triple.startswith(("aarch64", "arm64"))


@_builtin
def widen_half(e: Emitter, bits: Register) -> Any:
    return e.cast(e.bitcast(e.cast(bits, uint16), float16), float32)


@_builtin
def narrow_half(e: Emitter, x: Register) -> Any:
    return e.bitcast(e.cast(x, float16), uint16)


@_builtin
def converts_bfloat16(e: Emitter) -> Any:
    return False


@_builtin
def multiply_high(e: Emitter, a: Any, b: Any) -> Any:
    left, right = (e.emit(f"zext {e.cast(x, int64)} to i128", int64).name for x in (a, b))
    product = e.emit(f"mul i128 {left}, {right}", int64)
    return e.emit(f"trunc i128 {e.emit(f'lshr i128 {product.name}, 64', int64).name} to i64", int64)


# Memory and threads


@_builtin
def pointer(e: Emitter, address: Any, scalar_type: Any) -> Any:
    return e.emit(f"inttoptr {e.cast(address, int64)} to ptr", np.dtype(scalar_type), is_pointer=True)


@_builtin
def on_stack(e: Emitter, scalar_type: Any, count: int) -> Any:
    return e.on_stack(Register("", np.dtype(scalar_type)), count)


@_builtin
def address_of(e: Emitter, p: Register) -> Any:
    return e.emit(f"ptrtoint {p} to i64", int64)


@_builtin
def advance(e: Emitter, p: Register, count: Any) -> Any:
    return e.advance(p, count)


@_builtin
def prefetch(e: Emitter, address: Any) -> None:
    for_reading, into_every_level, as_data = (e.cast(flag, int32) for flag in (0, 3, 1))
    target = BUILTINS[intrinsics.pointer](e, address, int64)
    e.call("llvm.prefetch.p0", None, target, for_reading, into_every_level, as_data)


@_builtin
def call(e: Emitter, address: Any, *arguments: Any) -> Any:
    target = BUILTINS[intrinsics.pointer](e, address, int64)
    return e.emit(f"call i64 {target.name}({', '.join(str(e.cast(x, int64)) for x in arguments)})", int64)


@_builtin
def atomic_load(e: Emitter, p: Register, i: Any) -> Any:
    return e.emit(f"load atomic i64, {e.advance(p, i)} seq_cst, align 8", int64)


@_builtin
def atomic_swap(e: Emitter, p: Register, i: Any, value: Any) -> Any:
    return e.emit(f"atomicrmw xchg {e.advance(p, i)}, {e.cast(value, int64)} seq_cst", int64)


@_builtin
def atomic_add(e: Emitter, p: Register, i: Any, value: Any) -> Any:
    return e.emit(f"atomicrmw add {e.advance(p, i)}, {e.cast(value, int64)} seq_cst", int64)


@_builtin
def fence(e: Emitter) -> None:
    if e.triple.startswith("x86"):  # there, IR fences skip streamed stores
        e.call("llvm.x86.sse.sfence", None)
    else:
        e.lines.append("fence seq_cst")


@_builtin
def pause(e: Emitter) -> None:
    if e.triple.startswith("x86"):
        e.call("llvm.x86.sse2.pause", None)


# Hints


@_builtin
def in_space(e: Emitter, p: Register, space: int) -> Any:
    return dataclasses.replace(p, space=space)


@_builtin
def rarely(e: Emitter, condition: Any) -> Any:
    return e.call("llvm.expect.i1", no := e.cast(False, bool_), e.cast(condition, bool_), no)


@_builtin
def add_in_any_order(e: Emitter, x: Any, y: Any) -> Any:
    x, y = e.alike(dtype_of(x), x, y)
    return e.emit(f"fadd reassoc nsz {x}, {y.name}", x.dtype)


@_builtin
def extreme(e: Emitter, x: Any, y: Any, which: str) -> Any:
    return _llvm(which, e, *e.alike(dtype_of(x), x, y))


# Vectors


@_builtin
def spread(e: Emitter, x: Any, width: int) -> Any:
    return e.cast(x, dtype_of(x), width)


@_builtin
def lane_numbers(e: Emitter, width: int) -> Any:
    return Register(f"<{', '.join(f'i64 {k}' for k in range(width))}>", int64, width)


@_builtin
def first_lanes(e: Emitter, count: Any, width: int) -> Any:
    numbers = e.cast(BUILTINS[lanes.lane_numbers](e, width), int32)
    return e.compare("<", numbers, e.cast(count, int32))


@_builtin
def any_lane(e: Emitter, mask: Any) -> Any:
    mask = e.cast(mask, bool_)
    return mask if mask.lanes == 1 else e.call(f"llvm.vector.reduce.or.{suffix_of(mask)}", _one(mask), mask)


@_builtin
def fold_lanes(e: Emitter, x: Register, combine: str) -> Any:
    while x.lanes > 1:
        half = x.lanes // 2
        low, high = (e.picked(x, range(start, start + half)) for start in (0, half))
        found = (
            _extreme(">", e, low, high) if combine == "max" else e.binary("+*"[combine != "add"], low, high)
        )
        x = e.cast(found, x.dtype)
    return x


@_builtin
def sums_of_four(e: Emitter, vectors: tuple[Register, ...]) -> Any:
    count = vectors[0].lanes
    evens = [start + k for start in range(0, count, 4) for k in (0, 2, count, count + 2)]

    def paired(a: Register, b: Register) -> Register:
        return e.binary("+", e.picked(a, evens, b), e.picked(a, [k + 1 for k in evens], b))

    x = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := x.lanes // 2) >= 4:
        x = e.binary("+", e.picked(x, range(half)), e.picked(x, range(half, 2 * half)))
    return x


@_builtin
def transposed_lanes(e: Emitter, rows: tuple[Register, ...]) -> Any:
    """Each step swaps the off-diagonal quarters of squares that are half as wide as the last step's."""
    count = side = len(rows)
    while side := side // 2:
        low = [k + (count - side) * bool(k & side) for k in range(count)]
        rows = tuple(
            e.picked(rows[r & ~side], [k + (r & side) for k in low], rows[r | side]) for r in range(count)
        )
    return rows


@_builtin
def load_lanes(e: Emitter, p: Register, offset: Any, count: Any, width: int) -> Any:
    if p.dtype.kind == "c":
        parts = BUILTINS[lanes.load_lanes](e, *_run_of_parts(e, p, offset, count), 2 * width)
        return Register(parts.name, p.dtype, width)
    source, zeros = e.advance(p, offset), e.cast(0, p.dtype, width)
    place = e.on_stack(zeros)

    def masked() -> None:
        name, mask = f"llvm.masked.load.{suffix_of(zeros)}.p0", BUILTINS[lanes.first_lanes](e, count, width)
        e.store(place, e.call(name, zeros, source, _alignment(e, p), mask, zeros))

    part = masked if _has_masks(e, p) else _copying(e, count, place, source)
    _either(e, count, zeros, lambda: e.store(place, e.load(source, zeros)), part, _are_masks_free(e))
    return e.load(place, zeros)


@_builtin
def store_lanes(e: Emitter, p: Register, offset: Any, count: Any, x: Register) -> None:
    if p.dtype.kind == "c":
        return BUILTINS[lanes.store_lanes](
            e, *_run_of_parts(e, p, offset, count), as_floats(e.cast(x, p.dtype))
        )
    target, x = e.advance(p, offset), e.cast(x, p.dtype)

    def masked() -> None:
        mask = BUILTINS[lanes.first_lanes](e, count, x.lanes)
        e.call(f"llvm.masked.store.{suffix_of(x)}.p0", None, x, target, _alignment(e, p), mask)

    part = masked if _has_masks(e, p) else _spilling(e, count, target, x)
    return _either(e, count, x, lambda: e.store(target, x), part, _are_masks_free(e))


@_builtin
def stream_lanes(e: Emitter, p: Register, offset: Any, count: Any, x: Register) -> None:
    target, x = e.advance(p, offset), e.cast(x, p.dtype)
    streamed = f"store {x}, {target}, align {min(64, x.lanes * x.dtype.itemsize)}, !nontemporal !0"
    _either(e, count, x, lambda: e.lines.append(streamed), _spilling(e, count, target, x))


@_builtin
def gather_lanes(e: Emitter, p: Register, offsets: Register) -> Any:
    if p.dtype.kind == "c":
        pieces = [
            as_floats(e.load(e.advance(p, e.picked(offsets, [k])), _one(p))) for k in range(offsets.lanes)
        ]
        while len(pieces) > 1:
            pieces = [
                e.picked(a, range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return Register(pieces[0].name, p.dtype, offsets.lanes)
    found = Register("poison", p.dtype, offsets.lanes)
    for k in range(offsets.lanes):  # the processor's own gathers are slower, since their security fixes
        element = e.load(e.advance(p, e.picked(offsets, [k])), _one(found))
        found = e.emit(f"insertelement {found}, {element}, i32 {k}", p.dtype, offsets.lanes)
    return found


@_builtin
def scatter_lanes(e: Emitter, p: Register, offsets: Register, count: Any, x: Register) -> None:
    parts = [e.cast(part, dtype) for part, dtype in ((offsets, int64), (x, p.dtype))]
    if count == x.lanes:
        floats, each = (as_floats(parts[1]), 2) if p.dtype.kind == "c" else (parts[1], 1)
        for lane in range(count):
            own = e.picked(floats, range(each * lane, each * lane + each))
            e.store(e.advance(p, e.picked(parts[0], [lane])), own)
        return
    places = [e.on_stack(part) for part in parts]
    for place, part in zip(places, parts, strict=True):
        e.store(place, part)
    with e.counting(count) as k:
        offset, value = (e.load(e.advance(place, k), _one(place)) for place in places)
        e.store(e.advance(p, offset), value)


def _one(x: Register) -> Register:
    return Register("poison", x.dtype)


def _run_of_parts(e: Emitter, p: Register, offset: Any, count: Any) -> tuple[Register, int, Any]:
    """The pointer, offset and count of the floats in a run of complex numbers."""
    doubled = e.binary("*", count, 2) if isinstance(count, Register) else 2 * count
    return as_floats(e.advance(p, offset)), 0, doubled


def _has_masks(e: Emitter, p: Register) -> bool:
    return "+avx512bw" in e.features or ("+avx2" in e.features and p.dtype.itemsize >= 4)


def _alignment(e: Emitter, p: Register) -> Register:
    return e.cast(p.dtype.itemsize, int32)


def _are_masks_free(e: Emitter) -> bool:
    """Before AVX-512, AMD's masked stores take dozens of cycles, and on the first Zen its loads do too."""
    return "+avx512bw" in e.features


def _either(
    e: Emitter, count: Any, model: Register, whole: Callable[[], None], part: Callable[[], None],
    is_part_free: bool = False,
) -> None:  # fmt: skip
    """Do `whole` if `count` fills a vector like `model`, and else `part`, which would serve for both."""
    if count == model.lanes:
        return whole()
    if is_part_free:
        return part()
    partial, end = e.label(), e.label()
    e.branch(e.compare("==", count, model.lanes), partial)
    whole()
    e.jump(end, partial)
    part()
    return e.jump(end, end)


def _copying(e: Emitter, count: Any, target: Register, source: Register) -> Callable[[], None]:
    def copy() -> None:
        size = e.binary("*", count, target.dtype.itemsize)
        e.call("llvm.memcpy.p0.p0.i64", None, target, source, size, e.cast(False, bool_))

    return copy


def _spilling(e: Emitter, count: Any, target: Register, x: Register) -> Callable[[], None]:
    def copy() -> None:
        e.store(place := e.on_stack(x), x)
        _copying(e, count, target, place)()

    return copy
