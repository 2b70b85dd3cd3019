"""The LLVM IR for the intrinsics, and for Python's built-in and `math` functions. Each takes the emitter."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import SIGNED, bool_, float16, float32, float64, int32, int64, uint16
from nbtensor._runtime import byte_intrinsics, hints, intrinsics, lanes
from nbtensor._runtime.direct.emitter import (
    Emitter,
    Register,
    dtype_of,
    lanes_of,
    suffix_of,
)

BUILTINS: dict[Any, Callable[..., Any]] = {}  # from what a kernel calls to the function that emits its IR

IN_LIBM = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erfc", "exp", "expm1",
    "hypot", "lgamma", "log", "log10", "log2", "pow", "sin", "sinh", "tan",
)  # fmt: skip


class NoVectorForm(Exception):
    """Raised for an operation with no vector form, so that the enclosing call is scalarized."""


def builtin(function: Callable[..., Any]) -> None:
    """Register `function` as the implementation of the intrinsic with the same name."""
    name, modules = function.__name__, (intrinsics, hints, lanes, byte_intrinsics)
    BUILTINS[next(getattr(module, name) for module in modules if hasattr(module, name))] = function


def _floats(e: Emitter, *values: Any) -> list[Register]:
    """Convert the operands of a `math` function to float64, unless all are float32."""
    kinds = {dtype_of(x) for x in values}
    if e.infers_types and len(values) > 1 and any(kind.kind != "f" and kind.itemsize < 4 for kind in kinds):
        raise TypeError(
            f"a function of two floats got {' and '.join(str(dtype_of(x)) for x in values)}; "
            "convert the narrow integer to a float first"
        )
    return e.cast_all(float32 if kinds == {float32} else float64, *values)


def _llvm(name: str, e: Emitter, *values: Register) -> Register:
    return e.call(f"llvm.{name}.{suffix_of(values[0])}", values[0], *values)


def libm(name: str, e: Emitter, *values: Any) -> Register:
    """Call the C function `name`, or its float32 variant, such as `sinf`."""
    if lanes_of(*values) > 1:
        raise NoVectorForm
    operands = _floats(e, *values)
    suffix = "f" if operands[0].dtype == float32 else ""
    return e.call(name + suffix, operands[0], *operands)


def _abs(e: Emitter, x: Any) -> Register:
    x = e.cast(x, dtype_of(x))
    if x.dtype.kind == "f":
        return _llvm("fabs", e, x)
    return e.select(e.compare(">=", x, e.cast(0, x.dtype)), x, e.negative(x))


def _min_or_max(operator: str, e: Emitter, a: Any, b: Any, *others: Any) -> Register:
    a, b = e.cast_all(np.promote_types(dtype_of(a), dtype_of(b)), a, b)
    result = e.select(e.compare(operator, b, a), b, a)
    return _min_or_max(operator, e, result, *others) if others else result


BUILTINS |= {getattr(math, name): functools.partial(libm, name) for name in IN_LIBM}
BUILTINS |= {
    abs: _abs,
    complex: Emitter.complex,
    len: lambda _, items: len(items),
    min: functools.partial(_min_or_max, "<"),
    max: functools.partial(_min_or_max, ">"),
    math.sqrt: lambda e, x: _llvm("sqrt", e, *_floats(e, x)),
    math.copysign: lambda e, x, y: _llvm("copysign", e, *_floats(e, x, y)),
}

# Numbers


@builtin
def like(e: Emitter, x: Any, value: Any) -> Any:
    return e.cast(value, dtype_of(x))


@builtin
def for_width(e: Emitter, x: Any, pair: tuple[Any, Any]) -> Any:
    return pair[dtype_of(x).itemsize > 4]


@builtin
def select(e: Emitter, condition: Any, a: Any, b: Any) -> Any:
    return e.select(condition, a, b)


@builtin
def fma(e: Emitter, a: Any, b: Any, c: Any) -> Any:
    return _llvm("fmuladd", e, *e.cast_all(dtype_of(a), a, b, c))


@builtin
def polynomial(e: Emitter, x: Register, coefficients: tuple[float, ...]) -> Any:
    *rest, last = coefficients
    total = e.cast(last, x.dtype)
    for term in reversed(rest):
        total = BUILTINS[intrinsics.fma](e, total, x, term)
    return total


def _estrin_polynomial(e: Emitter, x: Register, coefficients: tuple[float, ...]) -> Any:
    """Evaluate by Estrin's scheme, which has a short dependency chain.

    The last step is Horner's, for accuracy.
    """
    step, power = functools.partial(BUILTINS[intrinsics.fma], e), x
    first, *terms = (e.cast(term, x.dtype) for term in coefficients)
    while len(terms) > 1:
        pairs = [step(high, power, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], e.binary("*", power, power)
    return step(terms[0], x, first) if terms else first


def _in_any_order(instruction: str, e: Emitter, x: Any, y: Any) -> Any:
    x, y = e.cast_all(dtype_of(x), x, y)
    return e.emit(f"{instruction} {x}, {y.name}", x.dtype, x.lanes)


BUILTINS[intrinsics.add_in_any_order] = functools.partial(_in_any_order, "fadd reassoc")
BUILTINS[intrinsics.multiply_in_any_order] = functools.partial(_in_any_order, "fmul reassoc")

# Overrides for functions that are marked `scalar_code`.
FOR_SCALARS: dict[Any, Callable[..., Any]] = {
    intrinsics.polynomial: _estrin_polynomial,  # scalar code is often bound by latency
    intrinsics.add_in_any_order: functools.partial(_in_any_order, "fadd reassoc nsz"),
}


@builtin
def lookup(e: Emitter, table: tuple[float, ...], index: Any) -> Any:
    entries, bit = [e.cast(entry, float32) for entry in table], 1
    while len(entries) > 1:
        odd = e.cast(e.cast(e.binary("&", index, bit), int32), bool_)  # in lanes as wide as the entries'
        entries = [e.select(odd, b, a) for a, b in zip(entries[::2], entries[1::2], strict=True)]
        bit *= 2
    return entries[0]


@builtin
def round_integral(e: Emitter, x: Register, mode: str) -> Any:
    return _llvm(mode, e, x)


@builtin
def fmod(e: Emitter, x: Register, y: Any) -> Any:
    return libm("fmod", e, x, e.cast(y, x.dtype))


@builtin
def to_bits(e: Emitter, x: Register) -> Any:
    return e.bitcast(x, SIGNED[x.dtype.itemsize])


@builtin
def from_bits(e: Emitter, x: Any, bits: Any) -> Any:
    return e.bitcast(e.cast(bits, SIGNED[dtype_of(x).itemsize]), dtype_of(x))


@builtin
def bit_width(e: Emitter, x: Any) -> Any:
    return 8 * dtype_of(x).itemsize


@builtin
def is_single(e: Emitter, x: Any) -> Any:
    return dtype_of(x) == float32


@builtin
def converts_halves(e: Emitter) -> Any:
    return "+f16c" in e.features or e.is_arm


@builtin
def widen_half(e: Emitter, bits: Register) -> Any:
    return e.cast(e.bitcast(e.cast(bits, uint16), float16), float32)


@builtin
def narrow_half(e: Emitter, x: Register) -> Any:
    return e.bitcast(e.cast(x, float16), uint16)


@builtin
def converts_bfloat16(e: Emitter) -> Any:
    return False


@builtin
def bit_length(e: Emitter, n: Any) -> Any:
    return e.binary("-", 64, _llvm("ctlz", e, e.cast(n, int64), e.cast(False, bool_)))


@builtin
def multiply_high(e: Emitter, a: Any, b: Any) -> Any:
    left, right = (e.emit(f"zext {e.cast(x, int64)} to i128", int64).name for x in (a, b))
    product = e.emit(f"mul i128 {left}, {right}", int64)
    return e.emit(f"trunc i128 {e.emit(f'lshr i128 {product.name}, 64', int64).name} to i64", int64)


# Memory and threads


@builtin
def pointer(e: Emitter, address: Any, scalar_type: Any) -> Any:
    return e.emit(f"inttoptr {e.cast(address, int64)} to ptr", np.dtype(scalar_type), is_pointer=True)


@builtin
def on_stack(e: Emitter, scalar_type: Any, count: int) -> Any:
    return e.on_stack(Register("", np.dtype(scalar_type)), count)


@builtin
def address_of(e: Emitter, p: Register) -> Any:
    return e.emit(f"ptrtoint {p} to i64", int64)


@builtin
def advance(e: Emitter, p: Register, count: Any) -> Any:
    return e.advance(p, count)


@builtin
def prefetch(e: Emitter, address: Any) -> None:
    for_reading, into_every_level, as_data = (e.cast(flag, int32) for flag in (0, 3, 1))
    target = BUILTINS[intrinsics.pointer](e, address, int64)
    e.call("llvm.prefetch.p0", None, target, for_reading, into_every_level, as_data)


@builtin
def call(e: Emitter, address: Any, *arguments: Any) -> Any:
    target = BUILTINS[intrinsics.pointer](e, address, int64)
    return e.emit(f"call i64 {target.name}({', '.join(str(e.cast(x, int64)) for x in arguments)})", int64)


@builtin
def atomic_load(e: Emitter, p: Register, i: Any) -> Any:
    return e.emit(f"load atomic i64, {e.advance(p, i)} seq_cst, align 8", int64)


@builtin
def atomic_swap(e: Emitter, p: Register, i: Any, value: Any) -> Any:
    return e.emit(f"atomicrmw xchg {e.advance(p, i)}, {e.cast(value, int64)} seq_cst", int64)


@builtin
def atomic_add(e: Emitter, p: Register, i: Any, value: Any) -> Any:
    return e.emit(f"atomicrmw add {e.advance(p, i)}, {e.cast(value, int64)} seq_cst", int64)


@builtin
def fence(e: Emitter) -> None:
    if e.triple.startswith("x86"):  # there, an IR fence does not order non-temporal stores
        e.call("llvm.x86.sse.sfence", None)
    else:
        e.lines.append("fence seq_cst")


@builtin
def pause(e: Emitter) -> None:
    if e.triple.startswith("x86"):
        e.call("llvm.x86.sse2.pause", None)
    elif e.is_arm:  # `yield` does nothing on a core with one hardware thread, and `isb` waits as `pause` does
        e.call("llvm.aarch64.isb", None, e.cast(15, int32))  # 15 is `sy`, its only defined option


# Hints


@builtin
def in_space(e: Emitter, p: Register, space: int) -> Any:
    return dataclasses.replace(p, space=space)


@builtin
def unlikely(e: Emitter, condition: Any) -> Any:
    return e.call("llvm.expect.i1", no := e.cast(False, bool_), e.cast(condition, bool_), no)


@builtin
def extreme(e: Emitter, x: Any, y: Any, which: str) -> Any:
    return _llvm(which, e, *e.cast_all(dtype_of(x), x, y))
