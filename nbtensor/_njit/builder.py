"""Emitting IR, with constant folding, common subexpression elimination and loop-invariant code motion."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, int64
from nbtensor._base.quiet import quiet
from nbtensor._njit import scalar_ops
from nbtensor._njit.formulas import CAST, Formula, FormulaStep, larger, smaller, steps_of
from nbtensor._njit.program import (
    CLAMP,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    AliasSet,
    AllocationSite,
    Block,
    Failure,
    LoopInfo,
    Op,
    Opcode,
    Value,
    building,
    constant,
)

PLAIN, INDEPENDENT = LoopInfo(), LoopInfo(is_independent=True)
# A product with a larger constant may be meant to overflow, as in a hash, so its sign counts as unknown.
MAX_FACTOR = 1 << 20
_COMMUTATIVE = {"add", "multiply", "bitwise_and", "bitwise_or"}
_PRESERVE_NONNEGATIVE = {"add", "multiply", "floor_divide", "min", "remainder"}


class ProgramBuilder:
    """Appends ops to `block`. Within `with builder:`, the operators of `Value` emit through this builder."""

    def __init__(self, block: Block | None = None) -> None:
        self.block, self.location = block or Block(), ""
        self.written: list[Value] = []  # the pointer of each write so far
        # The loads since the last write, by pointer and index.
        self._loads: dict[tuple[Value, Value], Value] = {}

    def __enter__(self) -> ProgramBuilder:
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
        """Empty `block` and yield its old ops, for a pass that appends them again with new ops in between."""
        ops, block.ops, block.known = block.ops, [], {}
        with self.within(block):
            yield ops

    def emit(self, kind: Opcode, inputs: Sequence[Any], outputs: Sequence[Value], detail: Any = None) -> Op:
        """Append an op to the block that defines its outputs, or to the current block if it has none."""
        block = outputs[0].block if outputs else self.block
        op = Op(kind, [*map(constant, inputs)], list(outputs), detail, block, self.location)
        for value in outputs:
            value.op = op
        block.ops.append(op)
        self.written += op.writes
        if op.writes or kind in (Opcode.ALLOCATE, Opcode.RUNTIME):
            self._loads = {}
        return op

    def single(self, kind: Opcode, inputs: Sequence[Any], dtype: DType = int64, detail: Any = None) -> Value:
        """Emit an op that has one output, and return that output."""
        return self.emit(kind, inputs, [Value(dtype, self.block)], detail).outputs[0]

    def pure(
        self,
        kind: Opcode,
        inputs: Sequence[Value],
        dtype: DType,
        detail: Any = None,
        alias_set: AliasSet | None = None,
    ) -> Value:
        """Emit an op that has no side effects, or reuse an identical one that is in scope.

        The op is hoisted out of each loop that it does not depend on. An op on integers or pointers is so
        cheap that it is hoisted out of branches too.
        """
        key = kind, detail, dtype, alias_set, *inputs
        if (found := self._known(key)) is None:
            block, leaves_branches = self.block, all(x.dtype.kind != "f" or x.alias_set for x in inputs)
            while (block.is_body or leaves_branches) and block.parent and not any(map(block.holds, inputs)):
                block = block.parent
            found = block.known[key] = Value(dtype, block, alias_set)
            self.emit(kind, inputs, [found], detail)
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
        found = self.pure(Opcode.COMPUTE, operands, dtype, formula)
        if dtype == int64 and formula.name in (*_PRESERVE_NONNEGATIVE, "max"):
            found.is_nonnegative = (any if formula.name == "max" else all)(x.is_nonnegative for x in operands)
            if formula.name == "multiply" and (operands[1].constant or 0) > MAX_FACTOR:
                found.is_nonnegative = False
        return found

    def _simplified(self, name: str, x: Value, *others: Value) -> Value | None:
        """Return a simpler value that equals the op `name` on these operands, or None if there is none."""
        y, number = (others[0], others[0].constant) if others else (x, None)
        if name == "where":
            if x.constant is not None or y is others[1]:
                return y if x is TRUE else others[1]
            return x if others == (TRUE, FALSE) else None
        if name in ("chain", "chain_either") and x.constant is not None and x.constant in (0, 1):
            return y if x.constant else x
        if name in ("chain", "chain_over") and number is not None and number and math.isfinite(number):
            return self.call(scalar_ops.multiply if name == "chain" else scalar_ops.divide, x, y)
        if name in ("multiply", "divide", "floor_divide") and number == 1:
            return x if name != "floor_divide" or x.dtype == int64 else None
        if x.dtype == bool_ and name in ("bitwise_and", "bitwise_or") and number is not None:
            return x if bool(number) == (name == "bitwise_and") else y
        return self._on_integers(name, x, y, number) if x.dtype == int64 and others else None

    def _on_integers(self, name: str, x: Value, y: Value, number: Any) -> Value | None:
        if x is y and name in ("equal", "not_equal", "less", "greater", "min", "max", "subtract"):
            if name in ("min", "max"):
                return x
            return ZERO if name == "subtract" else constant(name == "equal")
        if number is None:
            return None
        if name == "equal" and x.is_nonnegative and number < 0:
            return FALSE
        if name == "subtract":
            return x + self.call(scalar_ops.negative, y)
        if name == "add" and x.is_from("add") and x.op.inputs[1].constant is not None:
            return x.op.inputs[0] + (x.op.inputs[1] + y)
        if number == 0 and (name in ("add", "multiply") or (x.is_nonnegative and name in ("less", "max"))):
            return {"multiply": ZERO, "less": FALSE}.get(name, x)
        return None

    def cast(self, x: Any, dtype: DType) -> Value:
        if (x := constant(x)).dtype == dtype:
            return x
        if x.constant is not None:
            return constant(x.constant, dtype)
        found = self.pure(Opcode.COMPUTE, [x], dtype, CAST)
        found.is_nonnegative = dtype == int64 and x.dtype.kind in "bu" and x.dtype.itemsize < 8
        return found

    def call(self, function: Callable[..., Any], *operands: Any) -> Value:
        """Emit the ops that `function` applies to `operands`, which must all be elementwise ops."""
        registers = [*map(constant, operands)]
        constants, steps, result = steps_of(function, tuple(x.dtype for x in registers))
        registers += map(constant, constants)
        for step in steps:
            registers.append(self.step(step, [registers[k] for k in step.registers]))
        return registers[result]

    def step(self, step: FormulaStep, operands: Sequence[Value]) -> Value:
        if step.formula is CAST:
            return self.cast(operands[0], step.dtype)
        return self.compute(step.formula, [*map(self.cast, operands, step.operand_dtypes)], step.dtype)

    def arithmetic(self, name: str, x: Any, y: Any) -> Value:
        return self.call(scalar_ops.BY_NAME[name], x, y)

    def select(self, condition: Value, x: Any, y: Any) -> Value:
        return self.call(scalar_ops.where, condition, x, y)

    def equal(self, x: Any, y: Any) -> Value:
        return self.call(scalar_ops.equal, x, y)

    def not_equal(self, x: Any, y: Any) -> Value:
        return self.call(scalar_ops.not_equal, x, y)

    def negated(self, x: Value) -> Value:
        return x.op.inputs[0] if x.is_from("bitwise_invert") else self.call(scalar_ops.bitwise_invert, x)

    def minimum(self, x: Any, y: Any) -> Value:
        return self.call(smaller, x, y)

    def maximum(self, x: Any, y: Any) -> Value:
        return self.call(larger, x, y)

    # Memory

    def index(self, i: Value, size: Value, mode: Any) -> Value:
        """Return `i` as a position along an axis of `size`. `mode` is a `Failure`, `WRAP` or `CLAMP`."""
        if i.constant is not None and i.constant < 0 and mode != CLAMP:
            if isinstance(mode, Failure):
                self.check(size + i < 0, mode, i, size)
            return size + i
        if i.block is not None and i.block.known.get("count") is size and i is i.block.parameters[0]:
            return i
        if mode == CLAMP and size is ONE:
            return ZERO
        if not isinstance(mode, Failure):
            return (
                i if i.is_nonnegative and mode != CLAMP else self.pure(Opcode.INDEX, [i, size], int64, mode)
            )
        if i.constant is not None and size.constant is not None and i.constant < size.constant:
            return i
        if (found := self._known(key := (Opcode.INDEX, i, size))) is None:
            found = self.block.known[key] = self.single(Opcode.INDEX, [i, size], int64, mode)
            found.is_nonnegative = True
        return i if i.is_nonnegative else found

    def check(self, fails: Value, failure: Failure, *operands: Any) -> None:
        if fails is not FALSE and self._known(key := (Opcode.CHECK, fails)) is None:
            self.block.known[key] = fails
            self.emit(Opcode.CHECK, [fails, *operands], [], failure)

    def load(self, pointer: Value, index: Value, owners: Any = frozenset()) -> Value:
        if (pointer, index) not in self._loads:
            self._loads[pointer, index] = self.single(Opcode.LOAD, [pointer, index], pointer.dtype, owners)
        return self._loads[pointer, index]

    def store(self, pointer: Value, index: Value, value: Any, owners: Any = frozenset()) -> None:
        """Emit a store.

        One that adds to the element's old value becomes ADD_TO, whose reverse is a plain load.
        """
        value, old = self.cast(value, pointer.dtype), self._loads.get((pointer, index))
        if value.is_from("add") and old in value.op.inputs and pointer.dtype != bool_:
            self.add_to(pointer, index, value.op.inputs[value.op.inputs[0] is old], owners)
        elif value.is_from("subtract") and old is value.op.inputs[0]:
            self.add_to(pointer, index, self.call(scalar_ops.negative, value.op.inputs[1]), owners)
        else:
            self.emit(Opcode.STORE, [pointer, index, value], [], owners)

    def add_to(self, pointer: Value, index: Value, value: Value, owners: Any = frozenset()) -> None:
        self.emit(Opcode.ADD_TO, [pointer, index, self.cast(value, pointer.dtype)], [], owners)

    def allocate(self, size: Any, dtype: DType, alias_set: AliasSet | None = None) -> Value:
        pointer = Value(dtype, self.block, alias_set or AliasSet())
        self.emit(Opcode.ALLOCATE, [size], [pointer], AllocationSite())
        return pointer

    def pointer(self, address: Value, dtype: DType, alias_set: AliasSet) -> Value:
        return self.pure(Opcode.POINTER, [address], dtype, None, alias_set)

    def address(self, pointer: Value) -> Value:
        """Return a pointer as an integer. A number is returned unchanged."""
        return pointer if pointer.alias_set is None else self.pure(Opcode.ADDRESS, [pointer], int64)

    # Control

    def branch(self, condition: Value, *sides: Callable[[], Sequence[Value]]) -> Sequence[Value]:
        """Emit an `if`. Each of the two `sides` emits its own ops, and returns its results."""
        if condition.constant is not None:
            return sides[not condition.constant]()
        blocks = [Block(self.block), Block(self.block)]
        for block, side in zip(blocks, sides, strict=True):
            with self.within(block):
                block.results = list(side())
        return self.emit_if(condition, blocks)

    def emit_if(self, condition: Value, blocks: list[Block]) -> list[Value]:
        """Emit an `if` over two finished blocks, and return its results.

        Where both sides give a number that is defined outside them, the result becomes a select.
        """
        found, pairs, outputs = [], [], []
        for x, y in zip(*(block.results for block in blocks), strict=True):
            if x is y:
                found.append(x)
                continue
            if not (x.alias_set or y.alias_set or blocks[0].holds(x) or blocks[1].holds(y)):
                is_negation = x is FALSE and y is TRUE
                found.append(self.negated(condition) if is_negation else self.select(condition, x, y))
                continue
            pairs.append((x, y))
            outputs.append(x.like(self.block))
            found.append(outputs[-1])
            if x.alias_set:
                x.alias_set.merge(y.alias_set)
        blocks[0].results, blocks[1].results = [x for x, _ in pairs], [y for _, y in pairs]
        if outputs or any(block.ops for block in blocks):
            self.compound(Opcode.IF, [condition], outputs, blocks)
        return found

    def compound(
        self,
        kind: Opcode,
        inputs: Sequence[Value],
        outputs: list[Value],
        blocks: list[Block],
        detail: Any = None,
    ) -> None:
        """Emit an op that holds `blocks`."""
        op = self.emit(kind, inputs, outputs, detail)
        op.blocks, self._loads = blocks, {}
        for block in blocks:
            block.owner = op

    def repeat(
        self, count: Any, body: Callable[..., Any], initials: Sequence[Any] = (), info: LoopInfo = PLAIN
    ) -> list[Value]:
        """Emit a counted loop, and return its final carried values.

        `body(counter, *carried)` emits one iteration, and returns the updated carried values.
        """
        loop = LoopBuilder(self, constant(count), info)
        with self.within(loop.body):
            updates = body(loop.counter, *[loop.carry(constant(x)) for x in initials])
        return loop.close(TRUE, updates or ())[1:]


class LoopBuilder:
    """A loop under construction: emit into `body`, and then call `close`. `count` must not be negative."""

    def __init__(self, b: ProgramBuilder, count: Value, info: LoopInfo = PLAIN) -> None:
        self._builder, self._inputs, self.info = b, [count], info
        self.body = Block(b.block, True)
        self.counter = Value(int64, self.body, name="k")
        self.counter.is_nonnegative, self.body.known["count"] = True, count
        self.body.parameters.append(self.counter)

    def carry(self, first: Value) -> Value:
        """Add a loop-carried value that starts as `first`, and return the body's parameter for it."""
        self._inputs.append(first)
        self.body.parameters.append(first.like(self.body))
        return self.body.parameters[-1]

    def close(self, continues: Value, updates: Sequence[Value]) -> list[Value]:
        """Emit the loop, and return its actual trip count, followed by the final carried values."""
        b, body = self._builder, self.body
        body.results = [continues, *updates]
        outputs = [x.like(b.block) for x in body.parameters]
        outputs[0].is_nonnegative = True
        for x, y in zip(body.parameters[1:], updates, strict=True):
            assert x.dtype == y.dtype, (x.dtype, y.dtype)
            if x.alias_set:
                x.alias_set.merge(y.alias_set)
        b.compound(Opcode.LOOP, self._inputs, outputs, [body], self.info)
        stays = [continues is TRUE, *(x is y for x, y in zip(body.parameters[1:], updates, strict=True))]
        return [x if same else y for same, x, y in zip(stays, self._inputs, outputs, strict=True)]
