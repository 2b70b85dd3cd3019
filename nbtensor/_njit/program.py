"""A program: typed scalar operations in nested blocks, in which each value is assigned once.

Arrays are gone by this stage. What is left of one is a pointer to a flat buffer, and index arithmetic.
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

ENDLESS = 1 << 62  # the count of a loop that only its condition ends

building: ContextVar[Any] = ContextVar("nbtensor_builder")  # the `Builder` that operators on values add to
_numbers = itertools.count()


class Kind(enum.Enum):
    """What an op does. Each comment gives its inputs, and after the semicolon, its detail."""

    COMPUTE = enum.auto()  # operands; a Formula
    INDEX = enum.auto()  # index, size; a Failure for one out of range, WRAP for no check, or CLAMP
    CHECK = enum.auto()  # whether to fail, and up to two integers for the message; a Failure
    LOAD = enum.auto()  # pointer, index; its `Ownership`s
    STORE = enum.auto()  # pointer, index, value; likewise
    ADD_TO = enum.auto()  # the same
    ALLOCATE = enum.auto()  # elements, and pointers to keep; a `Site`. A second output is for cotangents
    PRODUCT = enum.auto()  # c += a @ b: three sizes, then the pointer, offset and two strides of a, b and c
    IF = enum.auto()  # condition
    LOOP = enum.auto()  # the most iterations, and the first carried values; a `Schedule`
    LAUNCH = enum.auto()  # tasks, which run the block on any thread. Its parameters are task and thread
    WORK = enum.auto()  # how many iterations the pieces of a parallel loop have in all
    POINTER = enum.auto()  # address
    ADDRESS = enum.auto()  # pointer
    RESERVE = enum.auto()  # bytes of the stack, whose address it gives
    RUNTIME = enum.auto()  # integers; the name of a function in `_runtime.workspace`
    RECALL = enum.auto()  # nothing; a value of the forward sweep, while the reverse sweep is being planned


WRAP, CLAMP = "wrap", "clamp"
WRITES = (Kind.STORE, Kind.ADD_TO)


class Failure(NamedTuple):
    """An exception to raise. The braces in `message` take the operands of the check."""

    kind: type[BaseException]
    message: str
    place: str


class Ownership(NamedTuple):
    """An access whose index along one `axis` of an array is the counter of a parallel loop plus `offset`."""

    loop: int
    axis: tuple[int, ...]
    offset: int
    may_wrap: bool = False  # so a negative index could meet a positive one


PRIVATE = frozenset({Ownership(-1, (), 0)})  # of an access to memory that no other iteration can reach
SHARED = frozenset({Ownership(-2, (), 0)})  # of an addition that must be atomic


class Schedule(NamedTuple):
    """What is known of a loop's iterations."""

    is_independent: bool = False  # so they may run in any order
    parallel: int | None = None  # the number by which `Ownership`s name it, if each runs on any thread
    is_checkpointed: bool = False  # each is run again for the reverse sweep
    is_ours: bool = False  # it stands for one of NumPy's functions
    is_rare: bool = False  # so it is not worth unrolling


class Site:
    """A place in the program that allocates. The block that it made last time serves again, if it can."""


class Space:
    """Buffers that one pointer may stand for. Pointers of different spaces never meet the same memory."""

    def __init__(self, holds_cotangents: bool = False) -> None:
        self.holds_cotangents, self._merged = holds_cotangents, self

    @property
    def root(self) -> Space:
        while self._merged is not self._merged._merged:
            self._merged = self._merged._merged
        return self._merged

    def merge(self, other: Space) -> None:
        other.root._merged = self.root


def _operator(name: str, is_reflected: bool = False) -> Any:
    def method(self: Value, other: Any) -> Value:
        return building.get().arithmetic(name, *((other, self) if is_reflected else (self, other)))

    return method


class Value:
    """A number, or a pointer to numbers of `dtype`. Its operators add ops to the current builder."""

    __slots__ = ("_space", "block", "constant", "dtype", "is_natural", "name", "number", "op")

    def __init__(self, dtype: DType, block: Any, space: Space | None = None, name: str = "") -> None:
        self.dtype, self.block, self._space, self.name = dtype, block, space, name
        self.number, self.is_natural = next(_numbers), False  # a natural is an integer that is not negative
        self.op: Any = None
        self.constant: Any = None

    @property
    def space(self) -> Any:
        return self._space and self._space.root

    def like(self, block: Block) -> Value:
        return Value(self.dtype, block, self.space, self.name)

    def is_from(self, name: str) -> bool:
        return self.op is not None and self.op.kind is Kind.COMPUTE and self.op.detail.name == name

    def __bool__(self) -> bool:
        raise TypeError("this needs a constant, but gets a value that is known only when the function runs")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __floordiv__, __and__, __or__ = map(_operator, ("floor_divide", "bitwise_and", "bitwise_or"))
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))


def constant(number: Any, dtype: DType | None = None) -> Value:
    """Python's numbers are bool, int64 and float64. A value stays as it is."""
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
    value.is_natural = dtype.kind in "iu" and value.constant >= 0
    return value


ZERO, ONE, TRUE, FALSE = constant(0), constant(1), constant(True), constant(False)


@dataclass(eq=False, slots=True)
class Op:
    """A loop's block takes a counter and the carried values, and gives whether to go on and the next ones.

    The loop's outputs are how many iterations ran, and the last carried values.
    """

    kind: Kind
    inputs: list[Value]
    outputs: list[Value]
    detail: Any
    block: Block
    place: str  # the user's line
    blocks: list[Block] = field(default_factory=list)

    @property
    def is_counted(self) -> bool:
        return self.blocks[0].results[0] is TRUE

    @property
    def reads(self) -> list[Value]:
        """The pointers through which it does."""
        return self.inputs[:1] if self.kind is Kind.LOAD else self.inputs[3:8:4] * (self.kind is Kind.PRODUCT)

    @property
    def writes(self) -> list[Value]:
        return self.inputs[:1] if self.kind in WRITES else self.inputs[11:12] * (self.kind is Kind.PRODUCT)


class Block:
    def __init__(self, parent: Block | None = None, is_body: bool = False) -> None:
        self.parent, self.is_body = parent, is_body  # of a loop
        self.level: int = 0 if parent is None else parent.level + 1
        self.depth: int = 0 if parent is None else parent.depth + is_body  # in loops alone
        self.parameters: list[Value] = []
        self.ops: list[Op] = []
        self.results: list[Value] = []
        self.owner: Any = None  # the op that holds it
        self.known: dict[Any, Value] = {}  # what its pure ops give, by their inputs

    def walk(self) -> Iterator[Op]:
        """Each op, followed by those within it."""
        for op in self.ops:
            yield op
            for block in op.blocks:
                yield from block.walk()

    def outward(self) -> Iterator[Block]:
        block: Block | None = self
        while block is not None:
            yield block
            block = block.parent

    def holds(self, value: Value) -> bool:
        """Whether a value that is in scope here, or further in, is defined here or further in."""
        return value.block is not None and value.block.level >= self.level

    def free_values(self) -> list[Value]:
        """Those that it uses, and that are defined outside."""
        used = [x for op in self.walk() for x in (*op.inputs, *(y for b in op.blocks for y in b.results))]
        return [x for x in dict.fromkeys([*used, *self.results]) if x.block is not None and not self.holds(x)]


class Result(NamedTuple):
    """A buffer in C order, and its shape."""

    pointer: Value
    shape: tuple[Value, ...]


@dataclass(eq=False)
class Program:
    """It takes `buffers`, which hold so many elements as `sizes` say, and `numbers`."""

    body: Block
    buffers: list[Value] = field(default_factory=list)
    sizes: list[Value] = field(default_factory=list)
    numbers: list[Value] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def linear_form(value: Value) -> dict[Value, int]:
    """An int64 as a sum of multiples of other values. The constant term is a multiple of `ONE`."""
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
