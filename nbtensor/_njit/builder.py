"""Adding ops to a program. Constants are folded, repeats are shared, and invariants leave their loops."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor._base.dtypes import DType, bool_, int64
from nbtensor._base.quiet import quiet
from nbtensor._njit.formulas import CAST, Formula, Step, larger, smaller, steps_of
from nbtensor._njit.program import (
    CLAMP,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Block,
    Failure,
    Kind,
    Op,
    Schedule,
    Site,
    Space,
    Value,
    building,
    constant,
)

PLAIN, INDEPENDENT = Schedule(), Schedule(is_independent=True)
LARGEST_FACTOR = 1 << 20  # a product with more may be meant to overflow, as in a hash
_COMMUTATIVE = {"add", "multiply", "bitwise_and", "bitwise_or"}
_KEEP_NATURALS = {"add", "multiply", "floor_divide", "min", "remainder"}


class Builder:
    """Within `with builder:`, the operators of values add to it."""

    def __init__(self, block: Block | None = None) -> None:
        self.block, self.place = block or Block(), ""
        self.written: list[Value] = []  # the pointer of each write so far
        self._loads: dict[tuple[Value, Value], Value] = {}  # since the last write

    def __enter__(self) -> Builder:
        self._token = building.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        building.reset(self._token)

    @contextlib.contextmanager
    def within(self, block: Block) -> Iterator[None]:
        outer, self.block, self._loads = self.block, block, {}
        try:
            yield
        finally:
            self.block, self._loads = outer, {}

    @contextlib.contextmanager
    def refilling(self, block: Block) -> Iterator[list[Op]]:
        """Empty `block`, and give its ops, for a pass that puts them back among its own."""
        ops, block.ops, block.known = block.ops, [], {}
        with self.within(block):
            yield ops

    def emit(self, kind: Kind, inputs: Sequence[Any], outputs: Sequence[Value], detail: Any = None) -> Op:
        """The op goes where its outputs are defined."""
        block = outputs[0].block if outputs else self.block
        op = Op(kind, [*map(constant, inputs)], list(outputs), detail, block, self.place)
        for value in outputs:
            value.op = op
        block.ops.append(op)
        self.written += op.writes
        if op.writes or kind in (Kind.ALLOCATE, Kind.RUNTIME):
            self._loads = {}
        return op

    def single(self, kind: Kind, inputs: Sequence[Any], dtype: DType = int64, detail: Any = None) -> Value:
        return self.emit(kind, inputs, [Value(dtype, self.block)], detail).outputs[0]

    def pure(
        self,
        kind: Kind,
        inputs: Sequence[Value],
        dtype: DType,
        detail: Any = None,
        space: Space | None = None,
    ) -> Value:
        """Arithmetic on integers is so cheap that it leaves branches too."""
        key = kind, detail, dtype, space, *inputs
        if (found := self._known(key)) is None:
            block, leaves_branches = self.block, all(x.dtype.kind != "f" or x.space for x in inputs)
            while (block.is_body or leaves_branches) and block.parent and not any(map(block.holds, inputs)):
                block = block.parent
            found = block.known[key] = self.emit(kind, inputs, [Value(dtype, block, space)], detail).outputs[
                0
            ]
        return found

    def _known(self, key: Any) -> Value | None:
        return next((block.known[key] for block in self.block.outward() if key in block.known), None)

    # Arithmetic

    def compute(self, formula: Formula, operands: Sequence[Value], dtype: DType) -> Value:
        if formula.ufunc is not None and all(x.constant is not None for x in operands):
            return constant(quiet().run(formula.ufunc, *[np.array(x.constant) for x in operands]), dtype)
        if formula.name in _COMMUTATIVE and operands[0].constant is not None:
            operands = operands[::-1]
        if (found := self._simplified(formula.name, *operands)) is not None:
            return self.cast(found, dtype)
        found = self.pure(Kind.COMPUTE, operands, dtype, formula)
        if dtype == int64 and formula.name in (*_KEEP_NATURALS, "max"):
            found.is_natural = (any if formula.name == "max" else all)(x.is_natural for x in operands)
            if formula.name == "multiply" and (operands[1].constant or 0) > LARGEST_FACTOR:
                found.is_natural = False
        return found

    def _simplified(self, name: str, x: Value, *others: Value) -> Value | None:
        y, number = (others[0], others[0].constant) if others else (x, None)
        if name == "where":
            if x.constant is not None or y is others[1]:
                return y if x is TRUE else others[1]
            return x if others == (TRUE, FALSE) else None
        if name in ("chain", "chain_either") and x.constant is not None and x.constant in (0, 1):
            return y if x.constant else x
        if name in ("chain", "chain_over") and number is not None and number and math.isfinite(number):
            return self.call(nbt.multiply if name == "chain" else nbt.divide, x, y)
        if name in ("multiply", "divide", "floor_divide") and number == 1:
            return x if name != "floor_divide" or x.dtype == int64 else None
        if x.dtype == bool_ and name in ("bitwise_and", "bitwise_or") and number is not None:
            return x if bool(number) == (name == "bitwise_and") else y
        return self._on_integers(name, x, y, number) if x.dtype == int64 and others else None

    def _on_integers(self, name: str, x: Value, y: Value, number: Any) -> Value | None:
        if x is y and name in ("equal", "not_equal", "less", "greater", "min", "max", "subtract"):
            return x if name in ("min", "max") else ZERO if name == "subtract" else constant(name == "equal")
        if number is None:
            return None
        if name == "equal" and x.is_natural and number < 0:
            return FALSE
        if name == "subtract":
            return x + self.call(nbt.negative, y)
        if name == "add" and x.is_from("add") and x.op.inputs[1].constant is not None:
            return x.op.inputs[0] + (x.op.inputs[1] + y)
        if number == 0 and (name in ("add", "multiply") or (x.is_natural and name in ("less", "max"))):
            return {"multiply": ZERO, "less": FALSE}.get(name, x)
        return None

    def cast(self, x: Any, dtype: DType) -> Value:
        if (x := constant(x)).dtype == dtype:
            return x
        if x.constant is not None:
            return constant(x.constant, dtype)
        found = self.pure(Kind.COMPUTE, [x], dtype, CAST)
        found.is_natural = dtype == int64 and x.dtype.kind in "bu" and x.dtype.itemsize < 8
        return found

    def call(self, function: Callable[..., Any], *operands: Any) -> Value:
        """What a function of the library's elementwise ops gives."""
        registers = [*map(constant, operands)]
        constants, steps, result = steps_of(function, tuple(x.dtype for x in registers))
        registers += map(constant, constants)
        for step in steps:
            registers.append(self.step(step, [registers[k] for k in step.registers]))
        return registers[result]

    def step(self, step: Step, operands: Sequence[Value]) -> Value:
        if step.formula is CAST:
            return self.cast(operands[0], step.dtype)
        return self.compute(step.formula, [*map(self.cast, operands, step.operand_dtypes)], step.dtype)

    def arithmetic(self, name: str, x: Any, y: Any) -> Value:
        return self.call(getattr(nbt, name), x, y)

    def select(self, condition: Value, x: Any, y: Any) -> Value:
        return self.call(nbt.where, condition, x, y)

    def equal(self, x: Any, y: Any) -> Value:
        return self.call(nbt.equal, x, y)

    def differs(self, x: Any, y: Any) -> Value:
        return self.call(nbt.not_equal, x, y)

    def negated(self, x: Value) -> Value:
        return x.op.inputs[0] if x.is_from("bitwise_invert") else self.call(nbt.bitwise_invert, x)

    def least(self, x: Any, y: Any) -> Value:
        return self.call(smaller, x, y)

    def most(self, x: Any, y: Any) -> Value:
        return self.call(larger, x, y)

    # Memory

    def index(self, i: Value, size: Value, mode: Any) -> Value:
        """`i` as a position along an axis of `size`."""
        if i.constant is not None and i.constant < 0 and mode != CLAMP:
            if isinstance(mode, Failure):
                self.check(size + i < 0, mode, i, size)
            return size + i
        if i.block is not None and i.block.known.get("count") is size and i is i.block.parameters[0]:
            return i
        if mode == CLAMP and size is ONE:
            return ZERO
        if not isinstance(mode, Failure):
            return i if i.is_natural and mode != CLAMP else self.pure(Kind.INDEX, [i, size], int64, mode)
        if i.constant is not None and size.constant is not None and i.constant < size.constant:
            return i
        if (found := self._known(key := (Kind.INDEX, i, size))) is None:
            found = self.block.known[key] = self.single(Kind.INDEX, [i, size], int64, mode)
            found.is_natural = True
        return i if i.is_natural else found

    def check(self, fails: Value, failure: Failure, *operands: Any) -> None:
        if fails is not FALSE and self._known(key := (Kind.CHECK, fails)) is None:
            self.block.known[key] = fails
            self.emit(Kind.CHECK, [fails, *operands], [], failure)

    def load(self, pointer: Value, index: Value, owners: Any = frozenset()) -> Value:
        if (pointer, index) not in self._loads:
            self._loads[pointer, index] = self.single(Kind.LOAD, [pointer, index], pointer.dtype, owners)
        return self._loads[pointer, index]

    def store(self, pointer: Value, index: Value, value: Any, owners: Any = frozenset()) -> None:
        """One that adds to what is there becomes an addition, whose reverse is a plain read."""
        value, old = self.cast(value, pointer.dtype), self._loads.get((pointer, index))
        if value.is_from("add") and old in value.op.inputs and pointer.dtype != bool_:
            self.add_to(pointer, index, value.op.inputs[value.op.inputs[0] is old], owners)
        elif value.is_from("subtract") and old is value.op.inputs[0]:
            self.add_to(pointer, index, self.call(nbt.negative, value.op.inputs[1]), owners)
        else:
            self.emit(Kind.STORE, [pointer, index, value], [], owners)

    def add_to(self, pointer: Value, index: Value, value: Value, owners: Any = frozenset()) -> None:
        self.emit(Kind.ADD_TO, [pointer, index, self.cast(value, pointer.dtype)], [], owners)

    def allocate(self, size: Any, dtype: DType, space: Space | None = None) -> Value:
        return self.emit(Kind.ALLOCATE, [size], [Value(dtype, self.block, space or Space())], Site()).outputs[
            0
        ]

    def pointer(self, address: Value, dtype: DType, space: Space) -> Value:
        return self.pure(Kind.POINTER, [address], dtype, None, space)

    def address(self, pointer: Value) -> Value:
        return pointer if pointer.space is None else self.pure(Kind.ADDRESS, [pointer], int64)

    # Control

    def branch(self, condition: Value, *sides: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        if condition.constant is not None:
            return sides[not condition.constant]()
        blocks = [Block(self.block), Block(self.block)]
        for block, side in zip(blocks, sides, strict=True):
            with self.within(block):
                block.results = list(side())
        return self.joined(condition, blocks)

    def joined(self, condition: Value, blocks: list[Block]) -> list[Value]:
        """Add the branch that has these two blocks."""
        found, pairs, outputs = [], [], []
        for x, y in zip(*(block.results for block in blocks), strict=True):
            if x is y or not (x.space or y.space or blocks[0].holds(x) or blocks[1].holds(y)):
                is_negation = x is FALSE and y is TRUE
                found.append(
                    x if x is y else self.negated(condition) if is_negation else self.select(condition, x, y)
                )
                continue
            pairs.append((x, y))
            outputs.append(x.like(self.block))
            found.append(outputs[-1])
            if x.space:
                x.space.merge(y.space)
        blocks[0].results, blocks[1].results = [x for x, _ in pairs], [y for _, y in pairs]
        if outputs or any(block.ops for block in blocks):
            self.compound(Kind.IF, [condition], outputs, blocks)
        return found

    def compound(
        self,
        kind: Kind,
        inputs: Sequence[Value],
        outputs: list[Value],
        blocks: list[Block],
        detail: Any = None,
    ) -> None:
        op = self.emit(kind, inputs, outputs, detail)
        op.blocks, self._loads = blocks, {}
        for block in blocks:
            block.owner = op

    def repeat(
        self, count: Any, body: Callable[..., Any], firsts: Sequence[Any] = (), schedule: Schedule = PLAIN
    ) -> list[Value]:
        """The last carried values of a loop whose `body` takes the counter and those, and gives the next."""
        loop = Loop(self, constant(count), schedule)
        with self.within(loop.body):
            nexts = body(loop.counter, *[loop.carry(constant(x)) for x in firsts])
        return loop.close(TRUE, nexts or ())[1:]


class Loop:
    """A loop that is being built. Its count is never negative."""

    def __init__(self, b: Builder, count: Value, schedule: Schedule = PLAIN) -> None:
        self._builder, self._inputs, self.schedule = b, [count], schedule
        self.body = Block(b.block, True)
        self.counter = Value(int64, self.body, name="k")
        self.counter.is_natural, self.body.known["count"] = True, count
        self.body.parameters.append(self.counter)

    def carry(self, first: Value) -> Value:
        self._inputs.append(first)
        self.body.parameters.append(first.like(self.body))
        return self.body.parameters[-1]

    def close(self, goes_on: Value, nexts: Sequence[Value]) -> list[Value]:
        """Add it, and give how many iterations ran, and the last carried values."""
        b, body = self._builder, self.body
        body.results = [goes_on, *nexts]
        outputs = [x.like(b.block) for x in body.parameters]
        outputs[0].is_natural = True
        for x, y in zip(body.parameters[1:], nexts, strict=True):
            assert x.dtype == y.dtype, (x.dtype, y.dtype)
            if x.space:
                x.space.merge(y.space)
        b.compound(Kind.LOOP, self._inputs, outputs, [body], self.schedule)
        stays = [goes_on is TRUE, *(x is y for x, y in zip(body.parameters[1:], nexts, strict=True))]
        return [x if same else y for same, x, y in zip(stays, self._inputs, outputs, strict=True)]
