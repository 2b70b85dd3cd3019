"""The LLVM behind `intrinsics`, which says what each does. All of it is portable IR.

Each function takes Numba types, and returns the result's type and a function that emits the code.
"""

from __future__ import annotations

import inspect
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, errors

from nbtensor._runtime.jit import Function

I1, I16, I32, I64 = map(ir.IntType, (1, 16, 32, 64))
HALF, SINGLE = ir.HalfType(), ir.FloatType()
WORD = types.int64


class Lowerings(dict[str, Function]):
    """By name, what a target's `intrinsic` decorator takes."""

    def add(self, define: Function) -> None:
        """Register `define`, which returns a signature and `emit(context, builder, *arguments)`."""

        def typer(_: Any, *argument_types: Any) -> Any:
            signature, emit = define(*argument_types)
            return signature, lambda context, builder, _, values: emit(context, builder, *values)

        declared = inspect.signature(define)
        first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        typer.__signature__ = declared.replace(parameters=[first, *declared.parameters.values()])  # type: ignore[attr-defined]
        typer.__name__ = define.__name__
        self[define.__name__] = typer


LOWERINGS = Lowerings()
lowers = LOWERINGS.add


def constant(argument: Any) -> Any:
    """The value of a literal. Numba answers the error by trying again with literal types."""
    if not isinstance(argument, types.Literal):
        raise errors.RequireLiteralValue("this argument must be a constant")
    return argument.literal_value


def external(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call the function of this name, which is defined elsewhere."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [a.type], signature), [a, b, c])


def _vector_at(builder: Any, p: Any, element: Any, count: int) -> Any:
    return builder.bitcast(p, ir.VectorType(element, count).as_pointer())


@lowers
def like(x: Any, value: Any) -> Any:
    return x(x, value), lambda context, builder, _, v: context.cast(builder, v, value, x)


@lowers
def for_width(x: Any, pair: Any) -> Any:
    which = int(x.bitwidth > 32)
    return pair[which](x, pair), lambda _, builder, x, pair: builder.extract_value(pair, which)


@lowers
def select(condition: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, flag: Any, first: Any, second: Any) -> Any:
        return builder.select(flag, first, context.cast(builder, second, b, a))

    return a(types.boolean, a, b), emit


@lowers
def fma(a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda _, builder, *values: _multiply_add(builder, *values)


@lowers
def polynomial(x: Any, coefficients: Any) -> Any:
    def emit(context: Any, builder: Any, value: Any, packed: Any) -> Any:
        terms = [context.cast(builder, c, types.float64, x) for c in cgutils.unpack_tuple(builder, packed)]
        total = terms.pop()
        for term in reversed(terms):
            total = _multiply_add(builder, total, value, term)
        return total

    return x(x, coefficients), emit


@lowers
def lookup(table: Any, index: Any) -> Any:
    def emit(_: Any, builder: Any, table: Any, index: Any) -> Any:
        entries, bit = [builder.fptrunc(entry, SINGLE) for entry in cgutils.unpack_tuple(builder, table)], 1
        while len(entries) > 1:
            odd = builder.icmp_signed("!=", builder.and_(index, I32(bit)), I32(0))
            entries, bit = (
                [builder.select(odd, entries[k + 1], entries[k]) for k in range(0, len(entries), 2)],
                2 * bit,
            )
        return entries[0]

    return types.float32(table, types.int32), emit


@lowers
def add_in_any_order(a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, a, b: builder.fadd(a, b, flags=["reassoc"])


@lowers
def multiply_in_any_order(a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, a, b: builder.fmul(a, b, flags=["reassoc"])


@lowers
def whole(x: Any, way: Any) -> Any:
    name = f"llvm.{constant(way)}"
    return x(x, way), lambda _, builder, x, way: builder.call(
        builder.module.declare_intrinsic(name, [x.type]), [x]
    )


@lowers
def fmod(x: Any, y: Any) -> Any:
    return x(x, x), lambda _, builder, x, y: builder.frem(x, y)


@lowers
def to_bits(x: Any) -> Any:
    bits = types.Integer.from_bitwidth(x.bitwidth)
    return bits(x), lambda _, builder, value: builder.bitcast(value, ir.IntType(x.bitwidth))


@lowers
def from_bits(x: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, model: Any, value: Any) -> Any:
        narrowed = context.cast(builder, value, bits, types.Integer.from_bitwidth(x.bitwidth))
        return builder.bitcast(narrowed, model.type)

    return x(x, bits), emit


@lowers
def bit_width(x: Any) -> Any:
    return WORD(x), lambda *_: I64(x.bitwidth)


@lowers
def is_single(x: Any) -> Any:
    return types.boolean(x), lambda *_: I1(x == types.float32)


def _has_halves(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


@lowers
def converts_halves() -> Any:
    return types.boolean(), lambda context, _: I1(_has_halves(context))


@lowers
def widen_half(bits: Any) -> Any:
    def emit(context: Any, builder: Any, bits: Any) -> Any:
        return builder.fpext(builder.bitcast(bits, HALF), SINGLE) if _has_halves(context) else SINGLE(0)

    return types.float32(types.uint16), emit


@lowers
def narrow_half(x: Any) -> Any:
    def emit(context: Any, builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.fptrunc(x, HALF), I16) if _has_halves(context) else I16(0)

    return types.uint16(types.float32), emit


@lowers
def converts_bfloat16() -> Any:
    return types.boolean(), lambda *_: I1(False)


@lowers
def narrow_bfloat16(x: Any) -> Any:
    return types.uint16(types.float32), lambda *_: I16(0)


@lowers
def bit_length(n: Any) -> Any:
    return WORD(types.uint64), lambda _, builder, n: builder.sub(I64(64), builder.ctlz(n, I1(0)))


@lowers
def multiply_high(a: Any, b: Any) -> Any:
    def emit(_: Any, builder: Any, a: Any, b: Any) -> Any:
        wide = ir.IntType(128)
        return builder.trunc(
            builder.lshr(builder.mul(builder.zext(a, wide), builder.zext(b, wide)), wide(64)), I64
        )

    return WORD(WORD, WORD), emit


@lowers
def pointer(address: Any, scalar_type: Any) -> Any:
    result = types.CPointer(scalar_type.instance_type)

    def emit(context: Any, builder: Any, address: Any, _: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(result))

    return result(WORD, scalar_type), emit


@lowers
def on_stack(scalar_type: Any, count: Any) -> Any:
    kind, length = scalar_type.instance_type, constant(count)

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(context.get_data_type(kind), length)
        array.align = 64
        return array

    return types.CPointer(kind)(scalar_type, count), emit


@lowers
def address_of(p: Any) -> Any:
    return WORD(p), lambda _, builder, p: builder.ptrtoint(p, I64)


@lowers
def advance(p: Any, count: Any) -> Any:
    return p(p, WORD), lambda _, builder, p, count: builder.gep(p, [count])


@lowers
def prefetch(address: Any) -> Any:
    def emit(_: Any, builder: Any, address: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for_reading, into_every_level, as_data = I32(0), I32(3), I32(1)
        target = builder.inttoptr(address, cgutils.voidptr_t)
        builder.call(function, [target, for_reading, into_every_level, as_data])

    return types.void(WORD), emit


@lowers
def stream_line(target: Any, source: Any) -> Any:
    def emit(_: Any, builder: Any, target: Any, source: Any) -> None:
        line = ir.VectorType(I64, 8).as_pointer()
        value = builder.load(builder.inttoptr(source, line), align=1)
        store = builder.store(value, builder.inttoptr(target, line), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return types.void(WORD, WORD), emit


@lowers
def transpose_block(target: Any, target_pitch: Any, source: Any, source_pitch: Any) -> Any:
    def emit(context: Any, builder: Any, to: Any, to_pitch: Any, origin: Any, pitch: Any) -> None:
        def row(p: Any, pitch: Any, i: int) -> Any:
            start = builder.gep(p, [builder.mul(pitch, I64(i))])
            return _vector_at(builder, start, context.get_data_type(source.dtype), 4)

        def shuffle(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, 4), lanes))

        rows = [builder.load(row(origin, pitch, i), align=1) for i in range(4)]
        for _ in range(2):  # interleaving the halves twice is a transpose
            halves = ([0, 4, 1, 5], [2, 6, 3, 7])
            rows = [shuffle(rows[i], rows[i + 2], lanes) for i in range(2) for lanes in halves]
        for i, values in enumerate(rows):
            builder.store(values, row(to, to_pitch, i), align=1)

    return types.void(target, WORD, source, WORD), emit


@lowers
def multiply_by_tables(
    out: Any,
    pitch: Any,
    a: Any,
    a_rows: Any,
    a_steps: Any,
    b: Any,
    b_steps: Any,
    depth: Any,
    rows: Any,
    lines: Any,
) -> Any:
    height, width, lanes = constant(rows), constant(lines), 512 // out.dtype.bitwidth

    def emit(context: Any, builder: Any, *values: Any) -> None:
        to, pitch, left, left_rows, left_steps, right, right_steps, depth = values[:8]
        vector = ir.VectorType(context.get_data_type(out.dtype), lanes)
        together = (
            width if "+avx512f" in context.codegen().magic_tuple()[2] else 1
        )  # lines that fit the registers

        def read(kind: Any, start: Any, offset: Any) -> Any:
            return builder.load(builder.inttoptr(builder.add(start, offset), kind.as_pointer()), align=1)

        starts = [builder.add(left, builder.load(builder.gep(left_rows, [I64(r)]))) for r in range(height)]
        for first in range(0, width, together):
            columns = range(first, first + together)
            sums = {
                (r, c): cgutils.alloca_once_value(builder, vector(None))
                for r in range(height)
                for c in columns
            }
            with cgutils.for_range(builder, depth) as loop:
                across, down = (
                    builder.load(builder.gep(steps, [loop.index])) for steps in (left_steps, right_steps)
                )
                factors = {c: read(vector, builder.add(right, down), I64(64 * c)) for c in columns}
                for (r, c), total in sums.items():
                    weight = builder.insert_element(
                        vector(None), read(vector.element, starts[r], across), I32(0)
                    )
                    spread = builder.shuffle_vector(weight, weight, ir.VectorType(I32, lanes)(None))
                    terms, name = (spread, factors[c], builder.load(total)), f"v{lanes}f{out.dtype.bitwidth}"
                    builder.store(external(builder, f"llvm.fmuladd.{name}", vector, *terms), total)
            for (r, c), total in sums.items():
                place = builder.gep(to, [builder.add(builder.mul(pitch, I64(r)), I64(c * lanes))])
                target = builder.bitcast(place, vector.as_pointer())
                builder.store(
                    builder.fadd(builder.load(total), builder.load(target, align=1)), target, align=1
                )

    return types.void(out, WORD, WORD, a_rows, a_steps, WORD, b_steps, WORD, rows, lines), emit


@lowers
def call(address: Any, *arguments: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any, packed: Any) -> None:
        values = cgutils.unpack_tuple(builder, packed, len(arguments))
        words = [context.cast(builder, v, kind, WORD) for v, kind in zip(values, arguments, strict=True)]
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(words))
        builder.call(builder.inttoptr(address, signature.as_pointer()), words)

    return types.void(WORD, types.StarArgTuple.from_types(arguments)), emit


@lowers
def atomic_load(p: Any, i: Any) -> Any:
    def emit(_: Any, builder: Any, p: Any, i: Any) -> Any:
        return builder.load_atomic(builder.gep(p, [i]), "seq_cst", 8)

    return WORD(p, WORD), emit


def _atomic_update(operation: str) -> Function:
    return lambda _, builder, p, i, value: builder.atomic_rmw(
        operation, builder.gep(p, [i]), value, "seq_cst"
    )


@lowers
def atomic_swap(p: Any, i: Any, value: Any) -> Any:
    return WORD(p, WORD, WORD), _atomic_update("xchg")


@lowers
def atomic_add(p: Any, i: Any, value: Any) -> Any:
    return WORD(p, WORD, WORD), _atomic_update("add")


def _x86_instruction(builder: Any, name: str) -> bool:
    """Emit it, if this is such a processor."""
    if is_x86 := binding.get_process_triple().startswith("x86"):
        signature = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), [])
    return is_x86


@lowers
def fence() -> Any:
    def emit(_: Any, builder: Any) -> None:
        if not _x86_instruction(builder, "sse.sfence"):  # there, IR fences skip streamed stores
            builder.fence("seq_cst")

    return types.void(), emit


@lowers
def pause() -> Any:
    def emit(_: Any, builder: Any) -> None:
        _x86_instruction(builder, "sse2.pause")

    return types.void(), emit
