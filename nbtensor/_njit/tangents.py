"""Forward mode: the program that computes the tangents of another's results.

It is an ordinary program, so it has derivatives in turn. Those give every higher order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nbtensor._njit.analysis import varied
from nbtensor._njit.builder import INDEPENDENT, Loop
from nbtensor._njit.formulas import rule_of, unordered_add
from nbtensor._njit.program import WRITES, Block, Kind, Op, Program, Result, Space, Value, constant
from nbtensor._njit.rewriting import Rewriter, simplified


class NoDerivative(TypeError):
    """It already names the user's line."""

    def __init__(self, reason: object, place: str) -> None:
        super().__init__(f"njit: this cannot be differentiated, as {reason}\n{place}")

    def __reduce__(self) -> Any:
        return TypeError, self.args


class Twinning(Rewriter):
    """A copy in which some values have a twin, which branches and loops pass along with them.

    `self.twins` is keyed by the old values.
    """

    def __init__(self, active: set[Value | Space]) -> None:
        super().__init__()
        self.active, self.twins = active, dict[Value, Value]()
        self._spaces: dict[Space, Space] = {}

    def has_twin(self, old: Value) -> bool:
        return (old.space or old) in self.active

    def twin(self, old: Value) -> Value:
        return self.twins[old] if old in self.twins else constant(0, old.dtype)

    def new_twin(self, old: Value, holds_cotangents: bool = False) -> Value:
        """Of a pointer."""
        space = self._spaces.setdefault(old.space, Space(holds_cotangents))
        self.twins[old] = Value(old.dtype, self.b.block, space, f"d_{old.name}")
        return self.twins[old]

    def _twins(self, olds: Iterable[Value], models: Iterable[Value]) -> list[Value]:
        return [self.twin(x) for x, model in zip(olds, models, strict=True) if self.has_twin(model)]

    def _split(self, olds: list[Value], news: Sequence[Value]) -> Sequence[Value]:
        self.twins |= zip(filter(self.has_twin, olds), news[len(olds) :], strict=True)
        return news[: len(olds)]

    def branch(self, op: Op, condition: Value) -> Sequence[Value]:
        def side(block: Block) -> list[Value]:
            return self.block(block) + self._twins(block.results, op.outputs)

        found = self.b.branch(condition, lambda: side(op.blocks[0]), lambda: side(op.blocks[1]))
        return self._split(op.outputs, found)

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        (old,), loop = op.blocks, Loop(self.b, inputs[0], op.detail)
        carried = old.parameters[1:]
        with self.b.within(loop.body):
            firsts = inputs[1:] + self._twins(op.inputs[1:], carried)
            self.values[old.parameters[0]] = loop.counter
            self.values |= zip(carried, self._split(carried, [*map(loop.carry, firsts)]), strict=True)
            goes_on, *nexts = self.block(old) + self._twins(old.results[1:], carried)
        return self._split(op.outputs, loop.close(goes_on, nexts))

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.kind is Kind.POINTER and self.has_twin(op.outputs[0]):  # that of an array not yet assigned
            twin = self.new_twin(op.outputs[0])
            self.twins[op.outputs[0]] = self.b.pointer(inputs[0], twin.dtype, twin.space)
        return super().op(op, inputs)


def tangent_program(program: Program, positions: Sequence[int]) -> Program:
    """It also takes a tangent for each buffer at `positions`, and gives one for each result of floats."""
    rewriter = _Tangents(varied(program, positions), positions)
    found = rewriter.program(program)
    with rewriter.b:
        found.results = [
            Result(
                rewriter.twins[old.pointer] if old.pointer in rewriter.twins else rewriter.zeros(new),
                new.shape,
            )
            for old, new in zip(program.results, found.results, strict=True)
            if old.pointer.dtype.kind == "f"
        ]
    return simplified(found)


class _Tangents(Twinning):
    def __init__(self, active: set[Value | Space], positions: Sequence[int]) -> None:
        super().__init__(active)
        self._positions = positions

    def begin(self, old: Program, new: Program) -> None:
        for k in self._positions:
            new.buffers.append(self.new_twin(old.buffers[k]))
            new.sizes.append(new.sizes[k])
        for x, size in zip(old.buffers, new.sizes, strict=False):
            if self.has_twin(x) and x not in self.twins:
                self.twins[x] = self.zeros(Result(x, (size,)), self.new_twin(x).space)

    def zeros(self, model: Result, space: Space | None = None) -> Value:
        size = constant(1)
        for length in model.shape:
            size = size * length
        found = self.b.allocate(size, model.pointer.dtype, space)
        self.b.repeat(size, lambda k: self.b.store(found, k, 0), (), INDEPENDENT)
        return found

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, kind, found = self.b, op.kind, super().op(op, inputs)
        if kind is Kind.COMPUTE and self.has_twin(op.outputs[0]):
            self.twins[op.outputs[0]] = self._pushed(op, inputs, found[0])
        elif kind is Kind.ALLOCATE and self.has_twin(old := op.outputs[0]):
            self.twins[old] = b.allocate(inputs[0], old.dtype, self.new_twin(old).space)
        elif kind is Kind.LOAD and self.has_twin(op.inputs[0]):
            self.twins[op.outputs[0]] = b.load(self.twin(op.inputs[0]), inputs[1], op.detail)
        elif kind in WRITES and self.has_twin(op.inputs[0 if kind is Kind.STORE else 2]):
            b.emit(kind, [self.twin(op.inputs[0]), inputs[1], self.twin(op.inputs[2])], [], op.detail)
        elif kind is Kind.PRODUCT:
            for k in (k for k in (3, 7) if self.has_twin(op.inputs[k])):
                b.emit(
                    kind, [self.twin(op.inputs[j]) if j in (k, 11) else x for j, x in enumerate(inputs)], []
                )
        return found

    def _pushed(self, op: Op, inputs: list[Value], out: Value) -> Value:
        """An elementwise rule serves a tangent as it does a cotangent."""
        b, parts = self.b, []
        for k, x in enumerate(op.inputs):
            if self.has_twin(x) and op.detail.has_slope(k):
                rule, needed = rule_of(op.detail, k, inputs, out)
                try:
                    part = b.call(rule, b.cast(self.twin(x), out.dtype), *needed)
                except TypeError as error:
                    raise NoDerivative(error, op.place) from None
                parts.append(b.cast(part, out.dtype))
        if op.detail.primitive is unordered_add.primitive and len(parts) == 2:
            return b.call(unordered_add, *parts)
        return sum(parts[1:], parts[0])
