"""The IR of `njit`: typed scalar ops in SSA form, within nested loops and branches.

As in MLIR's `scf` dialect, a loop or a branch is an op that holds blocks, and values enter and leave those as
parameters and results. The IR has no arrays, only pointers to flat buffers and index arithmetic.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import DType, bool_, float64, int64

ENDLESS = 1 << 62  # the trip count of a `while` loop, which only its condition ends

# The builder to which the operators of `Value` emit.
building: ContextVar[Any] = ContextVar("nbtensor_builder")
_numbers = itertools.count()


class Opcode(enum.Enum):
    """What an op does. Each comment lists the op's inputs and then, after a semicolon, its `detail`."""

    COMPUTE = enum.auto()  # operands; a Formula
    INDEX = enum.auto()  # index, size; the Failure to raise if out of bounds, or WRAP, or CLAMP
    CHECK = enum.auto()  # whether to fail, and up to two integers for the message; a Failure
    LOAD = enum.auto()  # pointer, index; a set of `Ownership`s
    STORE = enum.auto()  # pointer, index, value; a set of `Ownership`s
    ADD_TO = enum.auto()  # as for STORE, but it adds the value to the element
    ALLOCATE = enum.auto()  # size, then live pointers; an AllocationSite. A second output is a shadow
    PRODUCT = enum.auto()  # c += a @ b: m, n, k, then a pointer, an offset and two strides for a, b and c
    IF = enum.auto()  # condition
    LOOP = enum.auto()  # maximum trip count, then the initial carried values; a LoopInfo
    LAUNCH = enum.auto()  # number of tasks. The block's parameters are the task and the thread
    WORK = enum.auto()  # total trip count of a parallel loop over all its chunks, as a cost hint
    POINTER = enum.auto()  # address
    ADDRESS = enum.auto()  # pointer
    RESERVE = enum.auto()  # number of bytes to reserve on the stack. The output is their address
    RUNTIME = enum.auto()  # integers; the name of a function in `_runtime.workspace`
    RECALL = enum.auto()  # none; the forward value for which this is a placeholder during planning


# Unchecked indexing: WRAP counts a negative index from the end, and CLAMP broadcasts an axis of size 1.
WRAP, CLAMP = "wrap", "clamp"
WRITES = (Opcode.STORE, Opcode.ADD_TO)
PRODUCT_A, PRODUCT_B, PRODUCT_C = 3, 7, 11  # the positions of the pointers among the inputs of a PRODUCT


class Failure(NamedTuple):
    """The exception that a failed check raises. `message` is formatted with the operands of the check."""

    kind: type[BaseException]
    message: str
    location: str


class Ownership(NamedTuple):
    """A tag on a memory access: its index along `axis` is the counter of the parallel `loop` plus `offset`.

    Accesses with equal tags touch different elements in different iterations. `axis` is an opaque key that
    identifies the array's layout, the axis, and the rest of the index expression.
    """

    loop: int
    axis: tuple[int, ...]
    offset: int
    may_wrap: bool = False  # the index may be negative, and so may collide with a positive one


PRIVATE = frozenset({Ownership(-1, (), 0)})  # tags an access to memory that no other iteration can reach
SHARED = frozenset({Ownership(-2, (), 0)})  # tags an addition that must be atomic


class LoopInfo(NamedTuple):
    """What is known about a loop's iterations."""

    is_independent: bool = False  # the iterations may run in any order
    parallel: int | None = None  # for a parallel loop, the id by which `Ownership`s refer to it
    is_checkpointed: bool = False  # the reverse sweep recomputes each iteration
    is_library_code: bool = False  # the loop implements a NumPy function, and is not the user's
    is_cold: bool = False  # the loop seldom runs, so it is not worth unrolling


class AllocationSite:
    """The identity of one allocation in the program. At run time it reuses its last block where it can."""


class AliasSet:
    """A set of buffers that may alias, as a node of a union-find. Pointers of different sets never alias."""

    def __init__(self, holds_cotangents: bool = False) -> None:
        self.holds_cotangents, self._merged = holds_cotangents, self

    @property
    def root(self) -> AliasSet:
        while self._merged is not self._merged._merged:
            self._merged = self._merged._merged
        return self._merged

    def merge(self, other: AliasSet) -> None:
        other.root._merged = self.root


def _operator(name: str, is_reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        return building.get().arithmetic(name, *((other, self) if is_reflected else (self, other)))

    return method


class Value:
    """An SSA value: a number or, if it has an alias set, a pointer to numbers of `dtype`.

    `block` is where it is defined, which is None for a constant. `op` is the op that defines it, which is
    None for a constant or a parameter. Python's operators on a value emit ops to the current builder.
    """

    __slots__ = ("_alias_set", "block", "constant", "dtype", "is_nonnegative", "name", "number", "op")

    def __init__(self, dtype: DType, block: Any, alias_set: AliasSet | None = None, name: str = "") -> None:
        self.dtype, self.block, self._alias_set, self.name = dtype, block, alias_set, name
        self.number = next(_numbers)  # unique, and increasing in order of creation
        self.is_nonnegative = False  # whether it is an integer that is known to be >= 0
        self.op: Any = None
        self.constant: Any = None

    @property
    def alias_set(self) -> Any:
        return self._alias_set and self._alias_set.root

    def like(self, block: Block) -> Value:
        """Return a new value of the same type, alias set and name, which is defined in `block`."""
        return Value(self.dtype, block, self.alias_set, self.name)

    def is_from(self, name: str) -> bool:
        """Return whether this is the result of the elementwise op `name`."""
        return self.op is not None and self.op.kind is Opcode.COMPUTE and self.op.detail.name == name

    def __bool__(self) -> bool:
        raise TypeError(
            "a constant is needed here, but this value is known only when the function runs; "
            "write a literal, or use a global or a closure variable"
        )

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __floordiv__, __and__, __or__ = map(_operator, ("floor_divide", "bitwise_and", "bitwise_or"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))


def constant(number: Any, dtype: DType | None = None) -> Value:
    """Return the interned constant for `number`, or `number` itself if it is a `Value`.

    Python's numbers default to bool, int64 and float64.
    """
    if isinstance(number, Value):
        return number
    if dtype is None:
        dtype = {bool: bool_, int: int64, float: float64}.get(type(number)) or number.dtype
    with np.errstate(all="ignore"):
        return _constant(dtype, np.array(number).astype(dtype).tobytes())


@functools.cache
def _constant(dtype: DType, data: bytes) -> Value:
    value = Value(dtype, None)
    value.constant = np.frombuffer(data, dtype)[0]
    value.is_nonnegative = dtype.kind in "iu" and value.constant >= 0
    return value


ZERO, ONE, TRUE, FALSE = constant(0), constant(1), constant(True), constant(False)


@dataclass(eq=False, slots=True)
class Op:
    """One instruction. `block` contains it, and `blocks` are a branch's two sides, or a loop's body.

    A loop's body has the parameters `(counter, *carried)` and the results `(continues, *carried)`. The loop's
    inputs are `(maximum trip count, *carried)`, and its outputs are `(actual trip count, *carried)`.
    """

    kind: Opcode
    inputs: list[Value]
    outputs: list[Value]
    detail: Any
    block: Block
    location: str  # the user's source line, for error messages
    blocks: list[Block] = field(default_factory=list)

    @property
    def is_counted(self) -> bool:
        """Whether this loop never exits early, so that its trip count is known on entry."""
        return self.blocks[0].results[0] is TRUE

    @property
    def reads(self) -> list[Value]:
        """The pointers that this op reads through."""
        if self.kind is Opcode.PRODUCT:
            return [self.inputs[PRODUCT_A], self.inputs[PRODUCT_B]]
        return self.inputs[:1] if self.kind is Opcode.LOAD else []

    @property
    def writes(self) -> list[Value]:
        """The pointers that this op writes through."""
        if self.kind is Opcode.PRODUCT:
            return [self.inputs[PRODUCT_C]]
        return self.inputs[:1] if self.kind in WRITES else []


class Block:
    """A sequence of ops: the whole program, one side of a branch or, if `is_body`, the body of a loop."""

    def __init__(self, parent: Block | None = None, is_body: bool = False) -> None:
        self.parent, self.is_body = parent, is_body
        self.level: int = 0 if parent is None else parent.level + 1  # the number of enclosing blocks
        self.depth: int = 0 if parent is None else parent.depth + is_body  # the number of enclosing loops
        self.parameters: list[Value] = []
        self.ops: list[Op] = []
        self.results: list[Value] = []
        self.owner: Any = None  # the op that holds it
        self.known: dict[Any, Value] = {}  # the results of its pure ops, for common subexpression elimination

    def walk(self) -> Iterator[Op]:
        """Yield each op, followed by the ops that are nested in it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def outward(self) -> Iterator[Block]:
        """Yield this block, and then each enclosing block."""
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent

    def holds(self, value: Value) -> bool:
        """Return whether `value` is defined in this block or a nested one. It must be in scope there."""
        return value.block is not None and value.block.level >= self.level

    def free_values(self) -> list[Value]:
        """Return the values that this block uses but that are defined outside it, leaving out constants."""
        used = [x for op in self.walk() for x in (*op.inputs, *(y for b in op.blocks for y in b.results))]
        return [x for x in dict.fromkeys([*used, *self.results]) if x.block is not None and not self.holds(x)]


class ResultBuffer(NamedTuple):
    """A result of a program: a C-contiguous buffer and its shape."""

    pointer: Value
    shape: tuple[Value, ...]


@dataclass(eq=False)
class LoopProgram:
    """A function of `buffers` and of the scalars `numbers`. `sizes` has each buffer's number of elements."""

    body: Block
    buffers: list[Value] = field(default_factory=list)
    sizes: list[Value] = field(default_factory=list)
    numbers: list[Value] = field(default_factory=list)
    results: list[ResultBuffer] = field(default_factory=list)


def linear_form(value: Value) -> dict[Value, int]:
    """Return an int64 value as an affine expression, `{term: coefficient}`. The constant term is `ONE`."""
    if value.constant is not None:
        return {ONE: int(value.constant)} if value.constant else {}
    if value.is_from("add") or value.is_from("subtract"):
        weights = [1, 1 if value.is_from("add") else -1]
    elif value.is_from("multiply") and value.op.inputs[1].constant is not None:
        weights = [int(value.op.inputs[1].constant)]
    else:
        return {value: 1}
    total: dict[Value, int] = {}
    for weight, operand in zip(weights, value.op.inputs, strict=False):
        for term, factor in linear_form(operand).items():
            total[term] = total.get(term, 0) + weight * factor
    return {term: factor for term, factor in total.items() if factor}
