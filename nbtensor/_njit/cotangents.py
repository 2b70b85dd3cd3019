"""Arithmetic on cotangents in the reverse sweep: one kind that masks zeros, and a faster plain kind."""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._njit import scalar_ops
from nbtensor._njit.builder import ProgramBuilder
from nbtensor._njit.formulas import FormulaStep
from nbtensor._njit.program import Block, Opcode, Value, constant
from nbtensor._njit.rewriting import Rewriter

# A branch with up to this many additions becomes branchless, which costs less than a misprediction.
MAX_BRANCHLESS_OPS = 4


class MaskedArithmetic:
    """The library's chain rule, in which a zero cotangent times a non-finite partial derivative is zero."""

    def __init__(self, b: ProgramBuilder) -> None:
        self.b = b

    def add(self, x: Value, y: Value) -> Value:
        return x + y

    def step(self, step: FormulaStep, operands: Sequence[Value], is_cotangent: Sequence[bool]) -> Value:
        return self.b.step(step, operands)

    def emit_if(self, condition: Value, sides: list[Block]) -> Sequence[Value]:
        return self.b.emit_if(condition, sides)


class PlainArithmetic(MaskedArithmetic):
    """The chain rule with plain multiplication. A result is the masked one up to rounding, or is not finite.

    The latency of a reverse loop is that of its chain of cotangents, so this keeps the chain short. A
    division becomes a product with the reciprocal, and a select becomes a product with 0 or 1. Products are
    reassociated, so that the partial derivatives are combined first and the cotangent is multiplied in last.
    """

    def __init__(self, b: ProgramBuilder) -> None:
        super().__init__(b)
        # Each cotangent as the product of an earlier cotangent and a factor.
        self._factors: dict[Value, tuple[Value, Value]] = {}

    def _parts(self, g: Value) -> tuple[Value, Value]:
        return self._factors.get(g, (g, constant(1, g.dtype)))

    def _product(self, source: Value, partial: Value) -> Value:
        if (found := source * partial) is not source:
            self._factors[found] = source, partial
        return found

    def _scaled(self, g: Value, factor: Value) -> Value:
        source, partial = self._parts(g)
        return self._product(source, partial * factor)

    def add(self, x: Value, y: Value) -> Value:
        (source, first), (other, second) = self._parts(x), self._parts(y)
        return self._product(source, first + second) if source is other else x + y

    def step(self, step: FormulaStep, operands: Sequence[Value], is_cotangent: Sequence[bool]) -> Value:
        name, dtype = step.formula.name, step.dtype
        if name not in ("chain", "chain_either", "chain_over", "negative", "where"):
            return super().step(step, operands, is_cotangent)
        x, *rest = map(self.b.cast, operands, step.operand_dtypes)
        if name == "where":
            return self._selected(x, *rest)
        if not is_cotangent[0] or any(is_cotangent[1:]):
            return super().step(step, operands, is_cotangent)
        if name == "negative":
            return self._scaled(x, constant(-1, dtype))
        return self._scaled(x, self.b.call(scalar_ops.reciprocal, *rest) if name == "chain_over" else rest[0])

    def _selected(self, condition: Value, x: Value, y: Value) -> Value:
        zero, weight_of_x = constant(0, x.dtype), self.b.cast(condition, x.dtype)
        if x is y:
            return x
        weights = (x, weight_of_x), (y, constant(1, x.dtype) - weight_of_x)
        first, *second = (self._scaled(g, weight) for g, weight in weights if g is not zero)
        return self.add(first, *second) if second else first

    def emit_if(self, condition: Value, sides: list[Block]) -> Sequence[Value]:
        if not all(map(_only_adds, sides)):
            return super().emit_if(condition, sides)
        return [
            self._selected(condition, *pair) for pair in zip(*map(Rewriter(self.b).block, sides), strict=True)
        ]


def _only_adds(block: Block) -> bool:
    """Return whether `block` has only a few additions and multiplications by constants."""
    return len(block.ops) <= MAX_BRANCHLESS_OPS and all(
        op.kind is Opcode.COMPUTE
        and (op.detail.name == "add" or (op.detail.name == "multiply" and op.inputs[1].constant is not None))
        for op in block.ops
    )
