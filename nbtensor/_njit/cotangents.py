"""Arithmetic on cotangents in a reverse sweep: the library's own, or a quicker kind with plain products."""

from __future__ import annotations

from collections.abc import Sequence

import nbtensor as nbt
from nbtensor._njit.builder import Builder
from nbtensor._njit.formulas import Step
from nbtensor._njit.program import Block, Kind, Value, constant
from nbtensor._njit.rewriting import Rewriter

FEW = 4  # additions, which cost less to make than to guess whether they should be made


class Masked:
    """A zero cotangent wins over a slope that is not finite."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def add(self, x: Value, y: Value) -> Value:
        return x + y

    def step(self, step: Step, operands: Sequence[Value], is_cotangent: Sequence[bool]) -> Value:
        return self.b.step(step, operands)

    def joined(self, condition: Value, sides: list[Block]) -> Sequence[Value]:
        return self.b.joined(condition, sides)


class Unmasked(Masked):
    """It gives the same but for rounding, or else something that is not finite.

    A reverse loop waits on the path from one cotangent to the next, so that is kept short. A division is a
    product with the reciprocal, and a choice is one with 0 or 1. The slopes on the way are then multiplied
    and added among themselves, and the cotangent that they all scale comes in last.
    """

    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self._factors: dict[Value, tuple[Value, Value]] = {}  # a cotangent as an earlier one times a slope

    def _parts(self, g: Value) -> tuple[Value, Value]:
        return self._factors.get(g, (g, constant(1, g.dtype)))

    def _product(self, source: Value, slope: Value) -> Value:
        if (found := source * slope) is not source:
            self._factors[found] = source, slope
        return found

    def _scaled(self, g: Value, factor: Value) -> Value:
        source, slope = self._parts(g)
        return self._product(source, slope * factor)

    def add(self, x: Value, y: Value) -> Value:
        (source, first), (other, second) = self._parts(x), self._parts(y)
        return self._product(source, first + second) if source is other else x + y

    def step(self, step: Step, operands: Sequence[Value], is_cotangent: Sequence[bool]) -> Value:
        name, dtype = step.formula.name, step.dtype
        if name not in ("chain", "chain_either", "chain_over", "negative", "where"):
            return super().step(step, operands, is_cotangent)
        x, *rest = map(self.b.cast, operands, step.operand_dtypes)
        if name == "where":
            return self._chosen(x, *rest)
        if not is_cotangent[0] or any(is_cotangent[1:]):
            return super().step(step, operands, is_cotangent)
        if name == "negative":
            return self._scaled(x, constant(-1, dtype))
        return self._scaled(x, self.b.call(nbt.reciprocal, *rest) if name == "chain_over" else rest[0])

    def _chosen(self, condition: Value, x: Value, y: Value) -> Value:
        zero, share = constant(0, x.dtype), self.b.cast(condition, x.dtype)
        if x is y:
            return x
        weights = (x, share), (y, constant(1, x.dtype) - share)
        first, *second = (self._scaled(g, weight) for g, weight in weights if g is not zero)
        return self.add(first, *second) if second else first

    def joined(self, condition: Value, sides: list[Block]) -> Sequence[Value]:
        if not all(map(_only_adds, sides)):
            return super().joined(condition, sides)
        return [
            self._chosen(condition, *pair) for pair in zip(*map(Rewriter(self.b).block, sides), strict=True)
        ]


def _only_adds(block: Block) -> bool:
    """Or scales by constants."""
    return len(block.ops) <= FEW and all(
        op.kind is Kind.COMPUTE
        and (op.detail.name == "add" or (op.detail.name == "multiply" and op.inputs[1].constant is not None))
        for op in block.ops
    )
