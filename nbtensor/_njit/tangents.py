"""Forward mode, which builds the program that computes the tangents of another program's results.

That is an ordinary program, so it can be differentiated in turn. All higher derivatives come from it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from nbtensor._njit.analysis import varied
from nbtensor._njit.builder import INDEPENDENT, LoopBuilder
from nbtensor._njit.formulas import rule_of, unordered_add
from nbtensor._njit.program import (
    PRODUCT_A,
    PRODUCT_B,
    PRODUCT_C,
    WRITES,
    AliasSet,
    Block,
    LoopProgram,
    Op,
    Opcode,
    ResultBuffer,
    Value,
    constant,
)
from nbtensor._njit.rewriting import Rewriter, simplified


class NoDerivative(TypeError):
    """An op has no derivative that can be compiled. The message already shows the user's line."""

    def __init__(self, reason: object, location: str) -> None:
        super().__init__(
            f"njit: this line cannot be differentiated, because {reason}; "
            f"apply the op to tensors, outside the compiled function\n{location}"
        )

    def __reduce__(self) -> Any:
        return TypeError, self.args


class Shadowing(Rewriter):
    """A copier that gives each active value a shadow, which branches and loops pass along with it.

    A shadow holds tangents in forward mode, and cotangents in reverse mode. `shadows` is keyed by old values.
    """

    def __init__(self, active: set[Value | AliasSet]) -> None:
        super().__init__()
        self.active, self.shadows = active, dict[Value, Value]()
        self._alias_sets: dict[AliasSet, AliasSet] = {}

    def has_shadow(self, old: Value) -> bool:
        return (old.alias_set or old) in self.active

    def shadow(self, old: Value) -> Value:
        return self.shadows[old] if old in self.shadows else constant(0, old.dtype)

    def new_shadow(self, old: Value, holds_cotangents: bool = False) -> Value:
        """Create the shadow of the pointer `old`."""
        alias_set = self._alias_sets.setdefault(old.alias_set, AliasSet(holds_cotangents))
        self.shadows[old] = Value(old.dtype, self.b.block, alias_set, f"d_{old.name}")
        return self.shadows[old]

    def _shadows(self, olds: Iterable[Value], prototypes: Iterable[Value]) -> list[Value]:
        return [
            self.shadow(x)
            for x, prototype in zip(olds, prototypes, strict=True)
            if self.has_shadow(prototype)
        ]

    def _split(self, olds: list[Value], news: Sequence[Value]) -> Sequence[Value]:
        self.shadows |= zip(filter(self.has_shadow, olds), news[len(olds) :], strict=True)
        return news[: len(olds)]

    def branch(self, op: Op, condition: Value) -> Sequence[Value]:
        def side(block: Block) -> list[Value]:
            return self.block(block) + self._shadows(block.results, op.outputs)

        found = self.b.branch(condition, lambda: side(op.blocks[0]), lambda: side(op.blocks[1]))
        return self._split(op.outputs, found)

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        (old,), loop = op.blocks, LoopBuilder(self.b, inputs[0], op.detail)
        carried = old.parameters[1:]
        with self.b.within(loop.body):
            initials = inputs[1:] + self._shadows(op.inputs[1:], carried)
            self.values[old.parameters[0]] = loop.counter
            self.values |= zip(carried, self._split(carried, [*map(loop.carry, initials)]), strict=True)
            continues, *updates = self.block(old) + self._shadows(old.results[1:], carried)
        return self._split(op.outputs, loop.close(continues, updates))

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        # The null pointer of an unassigned array.
        if op.kind is Opcode.POINTER and self.has_shadow(op.outputs[0]):
            shadow = self.new_shadow(op.outputs[0])
            self.shadows[op.outputs[0]] = self.b.pointer(inputs[0], shadow.dtype, shadow.alias_set)
        return super().op(op, inputs)


def tangent_program(program: LoopProgram, positions: Sequence[int]) -> LoopProgram:
    """Return a program that also takes a tangent for each buffer at `positions`.

    Its results are the tangents of the float results of `program`.
    """
    rewriter = _Tangents(varied(program, positions), positions)
    found = rewriter.program(program)
    with rewriter.b:
        found.results = [
            ResultBuffer(
                rewriter.shadows[old.pointer] if old.pointer in rewriter.shadows else rewriter.zeros(new),
                new.shape,
            )
            for old, new in zip(program.results, found.results, strict=True)
            if old.pointer.dtype.kind == "f"
        ]
    return simplified(found)


class _Tangents(Shadowing):
    def __init__(self, active: set[Value | AliasSet], positions: Sequence[int]) -> None:
        super().__init__(active)
        self._positions = positions

    def begin(self, old: LoopProgram, new: LoopProgram) -> None:
        for k in self._positions:
            new.buffers.append(self.new_shadow(old.buffers[k]))
            new.sizes.append(new.sizes[k])
        for x, size in zip(old.buffers, new.sizes, strict=False):
            if self.has_shadow(x) and x not in self.shadows:
                self.shadows[x] = self.zeros(ResultBuffer(x, (size,)), self.new_shadow(x).alias_set)

    def zeros(self, prototype: ResultBuffer, alias_set: AliasSet | None = None) -> Value:
        size = math.prod(prototype.shape, start=constant(1))
        found = self.b.allocate(size, prototype.pointer.dtype, alias_set)
        self.b.repeat(size, lambda k: self.b.store(found, k, 0), (), INDEPENDENT)
        return found

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, kind, found = self.b, op.kind, super().op(op, inputs)
        if kind is Opcode.COMPUTE and self.has_shadow(op.outputs[0]):
            self.shadows[op.outputs[0]] = self._jvp(op, inputs, found[0])
        elif kind is Opcode.ALLOCATE and self.has_shadow(old := op.outputs[0]):
            self.shadows[old] = b.allocate(inputs[0], old.dtype, self.new_shadow(old).alias_set)
        elif kind is Opcode.LOAD and self.has_shadow(op.inputs[0]):
            self.shadows[op.outputs[0]] = b.load(self.shadow(op.inputs[0]), inputs[1], op.detail)
        elif kind in WRITES and self.has_shadow(op.inputs[0 if kind is Opcode.STORE else 2]):
            b.emit(kind, [self.shadow(op.inputs[0]), inputs[1], self.shadow(op.inputs[2])], [], op.detail)
        elif kind is Opcode.PRODUCT:
            for k in (PRODUCT_A, PRODUCT_B):
                if self.has_shadow(op.inputs[k]):
                    operands = list(inputs)
                    operands[k], operands[PRODUCT_C] = (
                        self.shadow(op.inputs[k]),
                        self.shadow(op.inputs[PRODUCT_C]),
                    )
                    b.emit(kind, operands, [])
        return found

    def _jvp(self, op: Op, inputs: list[Value], out: Value) -> Value:
        """Return the tangent of `out`.

        An elementwise op's Jacobian is diagonal, so its VJP rule is its JVP too.
        """
        b, parts = self.b, []
        for k, x in enumerate(op.inputs):
            if self.has_shadow(x) and op.detail.has_derivative(k):
                rule, needed = rule_of(op.detail, k, inputs, out)
                try:
                    part = b.call(rule, b.cast(self.shadow(x), out.dtype), *needed)
                except TypeError as error:
                    raise NoDerivative(error, op.location) from None
                parts.append(b.cast(part, out.dtype))
        if op.detail.primitive is unordered_add.primitive and len(parts) == 2:
            return b.call(unordered_add, *parts)
        return sum(parts[1:], parts[0])
