"""The LLVM IR for the intrinsics in `lanes`, which documents them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtensor._base.dtypes import bool_, int32, int64
from nbtensor._runtime import lanes
from nbtensor._runtime.direct.builtins import BUILTINS, builtin
from nbtensor._runtime.direct.emitter import Emitter, Register, as_floats, dtype_of, suffix_of


@builtin
def splat(e: Emitter, x: Any, width: int) -> Any:
    return e.cast(x, dtype_of(x), width)


@builtin
def lane_numbers(e: Emitter, width: int) -> Any:
    return Register(f"<{', '.join(f'i64 {k}' for k in range(width))}>", int64, width)


@builtin
def first_lanes(e: Emitter, count: Any, width: int) -> Any:
    numbers = e.cast(BUILTINS[lanes.lane_numbers](e, width), int32)
    return e.compare("<", numbers, e.cast(count, int32))


@builtin
def any_lane(e: Emitter, mask: Any) -> Any:
    mask = e.cast(mask, bool_)
    return (
        mask
        if mask.lanes == 1
        else e.call(f"llvm.vector.reduce.or.{suffix_of(mask)}", _scalar_model(mask), mask)
    )


@builtin
def fold_lanes(e: Emitter, x: Register, combine: str) -> Any:
    while x.lanes > 1:
        half = x.lanes // 2
        low, high = (e.shuffle(x, range(start, start + half)) for start in (0, half))
        if combine == "max":
            result = BUILTINS[max](e, low, high)
        else:
            result = e.binary("+" if combine == "add" else "*", low, high)
        x = e.cast(result, x.dtype)
    return x


@builtin
def sums_of_four(e: Emitter, vectors: tuple[Register, ...]) -> Any:
    count = vectors[0].lanes
    evens = [start + k for start in range(0, count, 4) for k in (0, 2, count, count + 2)]

    def add_pairs(a: Register, b: Register) -> Register:
        return e.binary("+", e.shuffle(a, evens, b), e.shuffle(a, [k + 1 for k in evens], b))

    x = add_pairs(add_pairs(*vectors[:2]), add_pairs(*vectors[2:]))
    while (half := x.lanes // 2) >= 4:
        x = e.binary("+", e.shuffle(x, range(half)), e.shuffle(x, range(half, 2 * half)))
    return x


@builtin
def transposed_lanes(e: Emitter, rows: tuple[Register, ...]) -> Any:
    """A recursive block transpose: each step swaps off-diagonal blocks half as wide as the last's."""
    count = side = len(rows)
    while side := side // 2:
        low = [k + (count - side) * bool(k & side) for k in range(count)]
        rows = tuple(
            e.shuffle(rows[r & ~side], [k + (r & side) for k in low], rows[r | side]) for r in range(count)
        )
    return rows


@builtin
def picked_lanes(e: Emitter, vectors: tuple[Register, ...], numbers: tuple[int, ...]) -> Any:
    width = vectors[0].lanes
    result = e.shuffle(vectors[0], [n % width for n in numbers])
    for k, x in enumerate(vectors[1:], 1):
        result = e.shuffle(
            result, [width + n % width if n // width == k else i for i, n in enumerate(numbers)], x
        )
    return result


@builtin
def scheduling_barrier(e: Emitter, x: Register) -> Any:
    if not e.is_arm:
        return x
    if x.lanes * x.dtype.itemsize > 16:
        half = x.lanes // 2
        low, high = (
            BUILTINS[lanes.scheduling_barrier](e, e.shuffle(x, range(k, k + half))) for k in (0, half)
        )
        return e.shuffle(low, range(x.lanes), high)
    return e.emit(f'call {x.type} asm sideeffect "", "=w,0,~{{memory}}"({x})', x.dtype, x.lanes)


@builtin
def load_lanes(e: Emitter, p: Register, offset: Any, count: Any, width: int) -> Any:
    if p.dtype.kind == "c":
        parts = BUILTINS[lanes.load_lanes](e, *_run_of_parts(e, p, offset, count), 2 * width)
        return Register(parts.name, p.dtype, width)
    source, zeros = e.advance(p, offset), e.cast(0, p.dtype, width)
    place = e.on_stack(zeros)

    def masked() -> None:
        name, mask = f"llvm.masked.load.{suffix_of(zeros)}.p0", BUILTINS[lanes.first_lanes](e, count, width)
        e.store(place, e.call(name, zeros, source, _alignment(e, p), mask, zeros))

    part = masked if _has_masks(e, p) else _partial_copy(e, count, place, source)
    _full_or_partial(e, count, zeros, lambda: e.store(place, e.load(source, zeros)), part, _are_masks_free(e))
    return e.load(place, zeros)


@builtin
def store_lanes(e: Emitter, p: Register, offset: Any, count: Any, x: Register) -> None:
    if p.dtype.kind == "c":
        return BUILTINS[lanes.store_lanes](
            e, *_run_of_parts(e, p, offset, count), as_floats(e.cast(x, p.dtype))
        )
    target, x = e.advance(p, offset), e.cast(x, p.dtype)

    def masked() -> None:
        mask = BUILTINS[lanes.first_lanes](e, count, x.lanes)
        e.call(f"llvm.masked.store.{suffix_of(x)}.p0", None, x, target, _alignment(e, p), mask)

    part = masked if _has_masks(e, p) else _partial_store(e, count, target, x)
    return _full_or_partial(e, count, x, lambda: e.store(target, x), part, _are_masks_free(e))


@builtin
def stream_lanes(e: Emitter, p: Register, offset: Any, count: Any, x: Register) -> None:
    target, x = e.advance(p, offset), e.cast(x, p.dtype)
    streamed = f"store {x}, {target}, align {min(64, x.lanes * x.dtype.itemsize)}, !nontemporal !0"
    _full_or_partial(e, count, x, lambda: e.lines.append(streamed), _partial_store(e, count, target, x))


@builtin
def gather_lanes(e: Emitter, p: Register, offsets: Register) -> Any:
    if p.dtype.kind == "c":
        pieces = [
            as_floats(e.load(e.advance(p, e.shuffle(offsets, [k])), _scalar_model(p)))
            for k in range(offsets.lanes)
        ]
        while len(pieces) > 1:
            pieces = [
                e.shuffle(a, range(2 * a.lanes), b) for a, b in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return Register(pieces[0].name, p.dtype, offsets.lanes)
    result = Register("poison", p.dtype, offsets.lanes)
    for k in range(offsets.lanes):  # hardware gathers are slower, since their security fixes
        element = e.load(e.advance(p, e.shuffle(offsets, [k])), _scalar_model(result))
        result = e.emit(f"insertelement {result}, {element}, i32 {k}", p.dtype, offsets.lanes)
    return result


@builtin
def scatter_lanes(e: Emitter, p: Register, offsets: Register, count: Any, x: Register) -> None:
    parts = [e.cast(part, dtype) for part, dtype in ((offsets, int64), (x, p.dtype))]
    if count == x.lanes:
        floats, each = (as_floats(parts[1]), 2) if p.dtype.kind == "c" else (parts[1], 1)
        for lane in range(count):
            own = e.shuffle(floats, range(each * lane, each * lane + each))
            e.store(e.advance(p, e.shuffle(parts[0], [lane])), own)
        return
    places = [e.on_stack(part) for part in parts]
    for place, part in zip(places, parts, strict=True):
        e.store(place, part)
    with e.counted_loop(count) as k:
        offset, value = (e.load(e.advance(place, k), _scalar_model(place)) for place in places)
        e.store(e.advance(p, offset), value)


def _scalar_model(x: Register) -> Register:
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
    """Whether masked moves cost no extra. Before AVX-512, AMD's masked stores take dozens of cycles.

    On the first Zen, its masked loads do too.
    """
    return "+avx512bw" in e.features


def _full_or_partial(
    e: Emitter, count: Any, model: Register, full: Callable[[], None], part: Callable[[], None],
    is_part_free: bool = False,
) -> None:  # fmt: skip
    """Emit `full` if `count` fills a vector like `model`, and else `part`, which is right for any count."""
    if count == model.lanes:
        return full()
    if is_part_free:
        return part()
    partial, end = e.label(), e.label()
    e.branch(e.compare("==", count, model.lanes), partial)
    full()
    e.jump(end, partial)
    part()
    return e.jump(end, end)


def _partial_copy(e: Emitter, count: Any, target: Register, source: Register) -> Callable[[], None]:
    """Return a function that emits a `memcpy` of `count` elements, in place of a masked move."""

    def copy() -> None:
        size = e.binary("*", count, target.dtype.itemsize)
        e.call("llvm.memcpy.p0.p0.i64", None, target, source, size, e.cast(False, bool_))

    return copy


def _partial_store(e: Emitter, count: Any, target: Register, x: Register) -> Callable[[], None]:
    """Return a function that emits a store of the first `count` lanes of `x`, by way of the stack."""

    def copy() -> None:
        e.store(place := e.on_stack(x), x)
        _partial_copy(e, count, target, place)()

    return copy
