"""Building the text of one LLVM function, with arithmetic on typed SSA values.

Types follow Numba: integers widen to 64 bits in arithmetic, and Python's numbers are int64 and float64.
Complex numbers are vectors of interleaved real and imaginary parts, as in memory. LLVM cancels the shuffles
between consecutive ops.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtensor._base.dtypes import (
    DType,
    bool_,
    complex128,
    float32,
    float64,
    int32,
    int64,
    real_of,
    uint8,
    uint16,
    uint64,
)

_FLOATS = {2: "half", 4: "float", 8: "double"}
_ON_FLOATS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_ON_INTEGERS = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "<<": "shl"}
_PREDICATES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


@dataclass(slots=True, unsafe_hash=True)  # immutable, but `frozen` triples the cost of making one
class Register:
    """An SSA value: a scalar, a vector of several `lanes`, or with `is_pointer`, a pointer to `dtype`.

    Pointers with different numbers for their `space` never alias.
    """

    name: str
    dtype: DType
    lanes: int = 1
    is_pointer: bool = False
    space: int | None = None

    @property
    def type(self) -> str:
        return "ptr" if self.is_pointer else type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(dtype: DType, lanes: int = 1) -> str:
    """The LLVM type of a scalar of `dtype`, or of a vector of `lanes` of them."""
    if dtype.kind == "c":
        return type_of(real_of(dtype), 2 * lanes)
    bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
    element = _FLOATS[dtype.itemsize] if dtype.kind == "f" else f"i{bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix_of(x: Register) -> str:
    """How the name of an LLVM intrinsic spells the type of `x`."""
    element = f"f{8 * x.dtype.itemsize}" if x.dtype.kind == "f" else type_of(x.dtype)
    return element if x.lanes == 1 else f"v{x.lanes}{element}"


def dtype_of(x: Any) -> DType:
    if isinstance(x, Register | np.generic):
        return x.dtype
    return {bool: bool_, float: float64, complex: complex128}.get(type(x), int64)


def as_floats(z: Register) -> Register:
    """View a complex value or pointer as one of twice as many floats."""
    return replace(z, dtype=real_of(z.dtype), lanes=z.lanes if z.is_pointer else 2 * z.lanes)


def lanes_of(*values: Any) -> int:
    return max(x.lanes if isinstance(x, Register) else 1 for x in values)


class Emitter:
    """Collects the instructions of a function. Operands are registers or Python numbers.

    `features` are the processor's, as LLVM lists them, and `builtins` implement the intrinsics for this
    target. With `infers_types`, the code has Numba's semantics: variables are promoted where paths meet,
    signed integers are assumed not to overflow, and no division traps.

    A parameter named `model` is a register that is used only for its type.
    """

    def __init__(
        self,
        triple: str,
        features: str,
        builtins: Mapping[Any, Callable[..., Any]],
        infers_types: bool = False,
    ) -> None:
        self.triple, self.features, self.builtins, self.infers_types = (
            triple,
            features.split(","),
            builtins,
            infers_types,
        )
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}  # of functions and global variables, by name
        self.shared_bytes = 0  # that a CUDA kernel has declared
        self._stack: list[str] = []
        self._numbers = itertools.count()

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def module(self, symbol: str, parameters: list[Register], result: str) -> str:
        """The text of the whole module, in which the function is named `symbol`."""
        head = f"define {result} @{symbol}({', '.join(map(str, parameters))}) nounwind {{"
        # Non-temporal stores refer to the metadata node !0.
        lines = [head, *self._stack, *self.lines, "}", *self.declarations.values(), "!0 = !{i32 1}"]
        return "\n".join([f'target triple = "{self.triple}"', *lines])

    def emit(self, instruction: str, dtype: DType, lanes: int = 1, is_pointer: bool = False) -> Register:
        """Append an instruction, and return the register that holds its result."""
        name = f"%r{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Register(name, dtype, lanes, is_pointer)

    def call(self, name: str, model: Register | None, *operands: Register, flags: str = "") -> Any:
        """Declare and call an external function. It returns the type of `model`, or void for None."""
        result = "void" if model is None else model.type
        self.declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in operands)})"
        instruction = f"call {flags} {result} @{name}({', '.join(map(str, operands))})"
        if model is None:
            return self.lines.append(instruction)
        return self.emit(instruction, model.dtype, model.lanes)

    # Memory and control

    def on_stack(self, model: Register, count: int = 1) -> Register:
        """Allocate stack space for `count` values of the type of `model`, and return its address."""
        name = f"%s{next(self._numbers)}"
        instruction = f"{name} = alloca {model.type}"
        if count > 1:
            instruction += f", i64 {count}, align 64" if self.infers_types else f", i64 {count}"
        self._stack.append(instruction)
        return Register(name, model.dtype, 1, True)

    def store(self, place: Register, value: Register) -> None:
        self.lines.append(f"store {value}, {place}{self._access(place, value)}")

    def load(self, place: Register, model: Register) -> Register:
        name = self.emit(f"load {model.type}, {place}{self._access(place, model)}", model.dtype).name
        return Register(name, model.dtype, model.lanes, model.is_pointer, model.space)

    def read(self, p: Register, index: Any) -> Register:
        """`p[index]`. A bool is a byte in memory."""
        stored = self.load(self.advance(p, index), self.cast(0, uint8 if p.dtype == bool_ else p.dtype))
        return self.cast(stored, p.dtype)

    def write(self, p: Register, index: Any, value: Any) -> None:
        value = self.cast(value, p.dtype)
        self.store(self.advance(p, index), self.cast(value, uint8) if p.dtype == bool_ else value)

    def _access(self, place: Register, model: Register) -> str:
        """The alignment and alias metadata of a load or store.

        Each space is a distinct type for LLVM's TBAA.
        """
        alignment = f", align {8 if model.is_pointer else real_of(model.dtype).itemsize}"
        if place.space is None:
            return alignment
        kind = self._metadata(f'!{{!"{place.space}", !{{!"spaces"}}, i64 0}}')
        return f"{alignment}, !tbaa {self._metadata(f'!{{{kind}, {kind}, i64 0}}')}"

    def _metadata(self, node: str) -> str:
        if node not in self.declarations:
            self.declarations[node] = f"!{next(self._numbers) + 1} = {node}"
        return self.declarations[node].partition(" ")[0]

    def advance(self, p: Register, count: Any) -> Register:
        steps = self.cast(count, int64)
        text = f"getelementptr {'' if p.space is None else 'inbounds '}{type_of(p.dtype)}, {p}, {steps}"
        return Register(self.emit(text, p.dtype).name, p.dtype, steps.lanes, True, p.space)

    def label(self) -> str:
        """A new unique name, as for a basic block."""
        return f"b{next(self._numbers)}"

    def jump(self, target: str, then: str | None = None, hints: str = "") -> None:
        """Jump to `target`, and start the basic block named `then`, or by default an unreachable one.

        With `hints`, this is the back edge of a loop, and they are its metadata.
        """
        hint = ""
        if hints:
            loop = f"!{next(self._numbers) + 1}"
            self.declarations[loop] = f"{loop} = distinct !{{{loop}, {hints}}}"
            hint = f", !llvm.loop {loop}"
        self.lines += [f"br label %{target}{hint}", f"{then or self.label()}:"]

    def start(self, label: str) -> None:
        """End the current basic block, which must be unreachable, and start the one named `label`."""
        self.lines += ["unreachable", f"{label}:"]

    def branch(self, condition: Register, otherwise: str) -> None:
        """Continue in a new basic block if `condition` holds, and else jump to `otherwise`."""
        then = self.label()
        self.lines += [f"br {condition}, label %{then}, label %{otherwise}", f"{then}:"]

    @contextlib.contextmanager
    def counted_loop(self, count: int) -> Iterator[Register]:
        """Emit a loop from 0 to `count` around the body of the `with`, which gets the counter."""
        place, top, end = self.on_stack(zero := self.cast(0, int64)), self.label(), self.label()
        self.store(place, zero)
        self.jump(top, top)
        self.branch(self.compare("<", counter := self.load(place, zero), count), end)
        yield counter
        self.store(place, self.binary("+", counter, 1))
        self.jump(top, end)

    # Vectors and complex numbers

    def shuffle(self, x: Register, lanes: Sequence[int], rest: Register | None = None) -> Register:
        """Select the given `lanes` from `x`, or from the concatenation of `x` and `rest`."""
        if len(lanes) == 1:
            return self.emit(f"extractelement {x}, i32 {lanes[0]}", x.dtype)
        order = f"{type_of(int32, len(lanes))} <{', '.join(f'i32 {k}' for k in lanes)}>"
        return self.emit(f"shufflevector {x}, {rest or f'{x.type} poison'}, {order}", x.dtype, len(lanes))

    def parts(self, z: Register) -> tuple[Register, Register]:
        """The real and imaginary parts of `z`."""
        both = as_floats(z)
        return self.shuffle(both, range(0, both.lanes, 2)), self.shuffle(both, range(1, both.lanes, 2))

    def complex(self, real: Any, imaginary: Any) -> Register:
        dtype = np.result_type(dtype_of(real), dtype_of(imaginary), 1j)
        a, b = self.cast_all(real_of(dtype), real, imaginary)
        if a.lanes > 1:
            both = self.shuffle(a, [k + half for k in range(a.lanes) for half in (0, a.lanes)], b)
            return Register(both.name, dtype, a.lanes)
        first = self.emit(f"insertelement {type_of(dtype)} poison, {a}, i32 0", dtype)
        return self.emit(f"insertelement {first}, {b}, i32 1", dtype)

    # Arithmetic

    def cast(self, x: Any, dtype: DType, lanes: int = 1) -> Register:
        """Convert `x` to `dtype`, and broadcast it to `lanes` lanes if it is a scalar."""
        if "c" in (dtype.kind, dtype_of(x).kind):
            return self._cast_complex(x, dtype, lanes)
        if not isinstance(x, Register):
            return Register(_literal(x, dtype, lanes), dtype, lanes)
        x = self._convert(x, dtype)
        if x.lanes >= lanes:
            return x
        first = self.emit(f"insertelement {type_of(dtype, lanes)} poison, {x}, i32 0", dtype, lanes)
        text = f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.emit(text, dtype, lanes)

    def _cast_complex(self, x: Any, dtype: DType, lanes: int) -> Register:
        if not isinstance(x, Register):
            parts = x.real, x.imag
        elif x.dtype == dtype and x.lanes >= lanes:
            return x
        else:
            parts = self.parts(x) if x.dtype.kind == "c" else (x, 0)
        real, imaginary = (self.cast(part, real_of(dtype), lanes) for part in parts)
        if dtype.kind == "c":
            return self.complex(real, imaginary)
        return self.binary("|", real, imaginary) if dtype == bool_ else real

    def _convert(self, x: Register, dtype: DType) -> Register:
        source, target = x.dtype.kind, dtype.kind
        if x.dtype == dtype or (source in "iu" and target in "iu" and x.dtype.itemsize == dtype.itemsize):
            return Register(x.name, dtype, x.lanes, x.is_pointer, x.space)
        if target == "b":
            return self.compare("!=", x, self.cast(0, x.dtype))
        if source == "f":
            resized = "fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc"
            name = {"f": resized, "i": "fptosi"}.get(target, "fptoui")
        elif target == "f":
            name = "sitofp" if source == "i" else "uitofp"
        elif dtype.itemsize < x.dtype.itemsize:
            name = "trunc"
        else:
            name = "sext" if source == "i" else "zext"
        result = self.emit(f"{name} {x} to {type_of(dtype, x.lanes)}", dtype, x.lanes)
        # A float that does not fit gives poison, which would void the bounds check of an index made from it.
        return self.emit(f"freeze {result}", dtype, x.lanes) if name.startswith("fpto") else result

    def bitcast(self, x: Register, dtype: DType) -> Register:
        return self.emit(f"bitcast {x} to {type_of(dtype, x.lanes)}", dtype, x.lanes)

    def cast_all(self, dtype: DType, *values: Any) -> list[Register]:
        """Convert all `values` to `dtype`, and broadcast them to a common number of lanes."""
        return [self.cast(x, dtype, lanes_of(*values)) for x in values]

    def select(self, condition: Any, a: Any, b: Any) -> Register:
        """`a if condition else b` for each lane, in the type of `a`."""
        dtype, lanes = dtype_of(a), lanes_of(condition, a, b)
        first, second = self.cast(a, dtype, lanes), self.cast(b, dtype, lanes)
        if dtype.kind == "c":
            pairs = zip(self.parts(first), self.parts(second), strict=True)
            return self.complex(*(self.select(condition, *pair) for pair in pairs))
        text = f"select {self.cast(condition, bool_)}, {first}, {second}"
        return self.emit(text, dtype, lanes, first.is_pointer)

    def compare(self, operator: str, a: Any, b: Any) -> Register:
        a, b = self.cast_all(dtype := np.promote_types(dtype_of(a), dtype_of(b)), a, b)
        predicate = _PREDICATES[operator]
        if dtype.kind == "f":
            test = f"fcmp {'u' if operator == '!=' else 'o'}{predicate}"
        elif operator in ("==", "!="):
            test = f"icmp {predicate}"
        else:
            test = f"icmp {'s' if dtype.kind == 'i' else 'u'}{predicate}"
        return self.emit(f"{test} {a}, {b.name}", bool_, a.lanes)

    def binary(self, operator: str, a: Any, b: Any) -> Register:
        dtype = _result_type(operator, dtype_of(a), dtype_of(b))
        if self.infers_types and dtype == float32 and uint16 in (dtype_of(a), dtype_of(b)):
            dtype = float64  # the one pair on which Numba and NumPy differ
        if operator in ("//", "%") and dtype.kind != "f":
            return self._integer_divide(operator, dtype, a, b)
        a, b = self.cast_all(dtype, a, b)
        if dtype.kind == "f":
            name = _ON_FLOATS[operator]
        else:
            name = ("ashr" if dtype.kind == "i" else "lshr") if operator == ">>" else _ON_INTEGERS[operator]
            if self.infers_types and dtype.kind == "i" and operator in "+-*":
                name += " nsw"
        return self.emit(f"{name} {a}, {b.name}", dtype, a.lanes)

    def _integer_divide(self, operator: str, dtype: DType, a: Any, b: Any) -> Register:
        if type(b) is int and b > 0 and b.bit_count() == 1:
            a = self.cast(a, dtype)
            if operator == "%":
                return self.binary("&", a, self.cast(b - 1, dtype))
            return self.binary(">>", a, b.bit_length() - 1)
        may_trap = self.infers_types and (isinstance(b, Register) or b in (0, -1))
        a, b = self.cast_all(dtype, a, b)
        if may_trap:  # a division that would trap gives 0 instead
            traps = self.compare("==", b, self.cast(0, dtype))
            if dtype.kind == "i":
                overflows = self.binary("&", self.compare("==", a, -(2**63)), self.compare("==", b, -1))
                traps = self.binary("|", traps, overflows)
            a, b = self.select(traps, self.cast(0, dtype), a), self.select(traps, self.cast(1, dtype), b)
        if dtype.kind == "i":
            quotient, remainder = self._floor_divmod(a, b)
            return remainder if operator == "%" else quotient
        return self.emit(f"{'urem' if operator == '%' else 'udiv'} {a}, {b.name}", dtype, a.lanes)

    def _floor_divmod(self, a: Register, b: Register) -> tuple[Register, Register]:
        """Python's `divmod`, from LLVM's division, which truncates toward zero."""
        quotient, rest = (self.emit(f"{name} {a}, {b.name}", int64, a.lanes) for name in ("sdiv", "srem"))
        needs_adjusting = self.binary(
            "&", self.compare("!=", rest, 0), self.compare("<", self.binary("^", rest, b), 0)
        )
        return self.binary("-", quotient, needs_adjusting), self.select(
            needs_adjusting, self.binary("+", rest, b), rest
        )

    def negative(self, x: Register) -> Register:
        if x.dtype.kind == "f":
            return self.emit(f"fneg {x}", x.dtype, x.lanes)
        return self.binary("-", self.cast(0, x.dtype), x)

    def invert(self, x: Register) -> Register:
        return self.binary("^", x, self.cast(-1, x.dtype))


def _result_type(operator: str, a: DType, b: DType) -> DType:
    if "f" in (a.kind, b.kind):
        return np.promote_types(a, b)
    if operator == "/":
        return float64
    if a.kind == b.kind == "b" and operator in "&|^":
        return bool_
    unsigned = a.kind == "u" and (b.kind == "u" or operator in ("<<", ">>"))
    return uint64 if unsigned else int64


def _literal(value: Any, dtype: DType, lanes: int) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", dtype.type(value)).hex()
    elif dtype.kind == "b":
        text = "true" if value else "false"
    else:
        half = 1 << 8 * dtype.itemsize - 1
        text = str((int(value) + half) % (2 * half) - half)
    return text if lanes == 1 else f"splat ({type_of(dtype)} {text})"
