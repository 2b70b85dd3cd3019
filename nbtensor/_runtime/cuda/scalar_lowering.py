"""Numba's lowerings of the `intrinsics` that scalar maths uses, for the CUDA kernels that it compiles.

Each function takes Numba types, and returns a signature and a function that emits the code.
"""

from __future__ import annotations

import inspect
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors

from nbtensor._runtime.jit import Function

I1, I16, I32, I64 = map(ir.IntType, (1, 16, 32, 64))
HALF, SINGLE = ir.HalfType(), ir.FloatType()
WORD = types.int64


class Lowerings(dict[str, Function]):
    """The typing functions that a Numba target's `intrinsic` decorator takes, by the intrinsics' names."""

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
    """The value of a literal type.

    For any other, this raises the error on which Numba retries with literals.
    """
    if not isinstance(argument, types.Literal):
        raise errors.RequireLiteralValue("this argument must be a constant")
    return argument.literal_value


def external(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Declare and call the external function `name`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    signature = ir.FunctionType(a.type, [a.type] * 3)
    return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [a.type], signature), [a, b, c])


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
            entries = [builder.select(odd, entries[k + 1], entries[k]) for k in range(0, len(entries), 2)]
            bit *= 2
        return entries[0]

    return types.float32(table, types.int32), emit


@lowers
def round_integral(x: Any, mode: Any) -> Any:
    name = f"llvm.{constant(mode)}"
    return x(x, mode), lambda _, builder, x, mode: builder.call(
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
def multiply_high(a: Any, b: Any) -> Any:
    def emit(_: Any, builder: Any, a: Any, b: Any) -> Any:
        wide = ir.IntType(128)
        return builder.trunc(
            builder.lshr(builder.mul(builder.zext(a, wide), builder.zext(b, wide)), wide(64)), I64
        )

    return WORD(WORD, WORD), emit


@lowers
def address_of(p: Any) -> Any:
    return WORD(p), lambda _, builder, p: builder.ptrtoint(p, I64)


@lowers
def advance(p: Any, count: Any) -> Any:
    return p(p, WORD), lambda _, builder, p, count: builder.gep(p, [count])
