"""The augmented forward sweep of reverse mode: the user's program, plus what its reverse sweep will need.

It gains a shadow buffer for each active buffer, the partial derivatives of its active ops, and a load of each
element that is overwritten and must be restored. `stack` later adds the stores that save values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._njit import saving
from nbtensor._njit.analysis import varied
from nbtensor._njit.builder import ProgramBuilder
from nbtensor._njit.formulas import FormulaSteps, rule_of, steps_of
from nbtensor._njit.program import AliasSet, Block, LoopProgram, Op, Opcode, Value, constant
from nbtensor._njit.tangents import NoDerivative, Shadowing


class PartialDerivative(NamedTuple):
    """The derivative rule of an op for one `operand`, partially evaluated in the forward sweep.

    `registers` has the result of each step that does not depend on the cotangent, and None for the others.
    """

    operand: Value
    steps: FormulaSteps
    registers: list[Value | None]


class _WithShadows(Shadowing):
    """Copies a program, and adds a shadow for each active argument and allocation."""

    def begin(self, old: LoopProgram, new: LoopProgram) -> None:
        self.shadowed = [k for k, x in enumerate(old.buffers) if self.has_shadow(x)]
        new.buffers += [self.new_shadow(old.buffers[k], True) for k in self.shadowed]
        new.sizes += [new.sizes[k] for k in self.shadowed]

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.kind is Opcode.ALLOCATE and self.has_shadow(old := op.outputs[0]):
            pointer = old.like(self.b.block)
            self.b.emit(op.kind, inputs, [pointer, self.new_shadow(old, True)], op.detail)
            return [pointer]
        return super().op(op, inputs)


class AugmentedForward:
    """The forward sweep for the gradients of the buffers at `positions`.

    `shadows` maps each active pointer to its shadow. `shadowed` and `seeded` are as in `adjoint.Sweeps`.
    """

    def __init__(self, program: LoopProgram, positions: Sequence[int], masks: bool) -> None:
        self.masks = masks
        copy = _WithShadows({x for x in varied(program, positions) if isinstance(x, AliasSet)})
        self.program = copy.program(program)
        self.shadowed = copy.shadowed
        self.shadows = {copy.value(x): shadow for x, shadow in copy.shadows.items()}
        self.seeded = [k for k, x in enumerate(self.program.results) if x.pointer in self.shadows]
        self.active = varied(self.program, positions)
        self.partials: dict[Op, list[PartialDerivative]] = {}
        self.overwritten: dict[Op, Value] = {}  # the old element, for each write that is to be undone
        # The alias sets that are live after the reverse sweep.
        self.read = [self.shadows[self.program.buffers[k]].alias_set for k in positions]
        with ProgramBuilder(self.program.body) as self._builder:
            self._add_partials(self.program.body)

    def _add_partials(self, block: Block) -> None:
        with self._builder.refilling(block) as ops:
            for op in ops:
                for inner in op.blocks:
                    self._add_partials(inner)
                block.ops.append(op)
                if op.kind is Opcode.COMPUTE:
                    block.known[op.kind, op.detail, op.outputs[0].dtype, None, *op.inputs] = op.outputs[0]
                if op.kind is Opcode.COMPUTE and op.outputs[0] in self.active:
                    active_positions = [
                        k for k, x in enumerate(op.inputs) if x in self.active and op.detail.has_derivative(k)
                    ]
                    self.partials[op] = [self._partial(op, k) for k in active_positions]

    def _partial(self, op: Op, position: int) -> PartialDerivative:
        rule, needed = rule_of(op.detail, position, op.inputs, op.outputs[0])
        try:
            steps = steps_of(rule, tuple(x.dtype for x in (*op.outputs, *needed)))
        except TypeError as error:
            raise NoDerivative(error, op.location) from None
        registers: list[Any] = [None, *needed, *map(constant, steps.constants)]
        for step in steps.steps:
            operands = [registers[k] for k in step.registers]
            registers.append(None if None in operands else self._builder.step(step, operands))
        return PartialDerivative(op.inputs[position], steps, registers)

    def keep_overwritten(self, timeline: saving.Timeline, alias_sets: set[AliasSet]) -> None:
        """Load the old element before each destructive write to `alias_sets`, so that it can be undone."""
        self.read += alias_sets
        writes = {op for alias_set in alias_sets for op in timeline.destructive(alias_set)}
        b = self._builder
        for block in dict.fromkeys(op.block for op in self.program.body.walk() if op in writes):
            with b.refilling(block) as ops:
                for op in ops:
                    if op in writes:
                        self.overwritten[op] = b.single(
                            Opcode.LOAD, op.inputs[:2], op.inputs[0].dtype, op.detail
                        )
                    block.ops.append(op)
