"""Reverse mode: a forward sweep that saves values, and a reverse sweep that visits the ops in reverse order.

Each active buffer has a shadow buffer for its cotangents, as in Enzyme. A shadow has the same indices as its
buffer, so views and aliases need no special handling. The reverse of a load adds to the shadow, and the
reverse of a store loads from the shadow and then zeroes it.

`augmented` builds the forward sweep. The reverse sweep is generated here, twice. A planning pass finds which
forward values it needs, `saving` chooses which of those to save and which to recompute, and the final pass
fetches them accordingly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from nbtensor._base.dtypes import float64, int64
from nbtensor._njit import saving
from nbtensor._njit.augmented import AugmentedForward
from nbtensor._njit.builder import INDEPENDENT, LoopBuilder, ProgramBuilder
from nbtensor._njit.cotangents import MaskedArithmetic, PlainArithmetic
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import (
    ONE,
    PRODUCT_A,
    PRODUCT_B,
    PRODUCT_C,
    TRUE,
    WRAP,
    WRITES,
    AliasSet,
    Block,
    Failure,
    LoopInfo,
    LoopProgram,
    Op,
    Opcode,
    Value,
    constant,
)
from nbtensor._njit.rewriting import Rewriter, pruned
from nbtensor._njit.stack import FrameCursor, Stack

ValueCotangents: TypeAlias = dict[Value, Value]  # the cotangent of each forward value that has one


class Sweeps(NamedTuple):
    """The two programs of a gradient.

    Both take the original buffers, followed by a zeroed shadow for each buffer at `shadowed`. The gradients
    accumulate in those shadows. The reverse sweep also takes a cotangent for each result at `seeded`.
    """

    forward: LoopProgram
    reverse: LoopProgram
    shadowed: list[int]
    seeded: list[int]


def sweeps(program: LoopProgram, positions: Sequence[int], masks: bool) -> Sweeps:
    """Return the sweeps that compute the gradients of the buffers at `positions`.

    With `masks`, a zero cotangent masks a non-finite partial derivative. See `cotangents`.
    """
    forward = AugmentedForward(program, positions, masks)
    timeline = saving.Timeline(forward.program)
    needs, restored = _PlanningPass(forward).needs(timeline)
    if restored := restored | saving.worth_restoring(timeline, needs):
        forward.keep_overwritten(timeline, restored)
        timeline = saving.Timeline(forward.program)
        needs, _ = _PlanningPass(forward).needs(timeline)
    plan = saving.plan(timeline, needs, restored)
    reverse = _FinalPass(forward, Stack(forward.program, plan.saved), plan.reloaded).generate()
    return Sweeps(pruned(forward.program, None), reverse, forward.shadowed, forward.seeded)


class _ReversePass:
    """Generates the reverse sweep. A subclass decides how values of the forward sweep are fetched."""

    def __init__(self, forward: AugmentedForward) -> None:
        self.forward, self.b = forward, ProgramBuilder()
        self._arithmetic = (MaskedArithmetic if forward.masks else PlainArithmetic)(self.b)
        self.reverse_blocks: dict[Block, Block] = {}  # the reverse block of each forward block
        self.positions: dict[Block, int] = {}  # for each forward block, the position of the op being reversed
        self.recalled: dict[Value, Value] = {}
        self.read = list(forward.read)

    def generate(self) -> LoopProgram:
        old, b = self.forward.program, self.b
        with b:
            copy = Rewriter(b, self.recalled)
            new = LoopProgram(
                b.block, [*map(copy.parameter, old.buffers)], [], [*map(copy.parameter, old.numbers)]
            )
            new.sizes = copy.hoisted(old.sizes)
            self.reverse_blocks[old.body], self.positions[old.body] = b.block, len(old.body.ops)
            self._begin(old.body)
            for pointer, shape in (old.results[k] for k in self.forward.seeded):
                new.buffers.append(Value(pointer.dtype, b.block, AliasSet(), "seed"))
                self._seed(
                    self._shadow(pointer), new.buffers[-1], math.prod(map(self.recall, shape), start=ONE)
                )
            self._block(old.body, {})
        return pruned(new, self.read)

    def _seed(self, shadow: Value, seed: Value, size: Value) -> None:
        self.b.repeat(size, lambda k: self.b.add_to(shadow, k, self.b.load(seed, k)), (), INDEPENDENT)

    def recall(self, value: Value) -> Value:
        """Return the reverse sweep's copy of a forward value."""
        if value.block is None:
            return value
        if value not in self.recalled:
            with self.b.within(self.reverse_blocks[value.block]):
                self.recalled[value] = self._fetch(value)
        return self.recalled[value]

    def _fetch(self, value: Value) -> Value:
        detail = value, self.positions[value.block]
        return self.b.emit(Opcode.RECALL, [], [value.like(self.b.block)], detail).outputs[0]

    def _begin(self, body: Block) -> None:
        """Do nothing. A subclass may emit the prologue of the reverse sweep here."""

    def _begin_iteration(self, op: Op, loop: LoopBuilder, count: Value, iteration: Value) -> list[Value]:
        """Emit a reverse iteration's prologue. Return an update for each value that it makes `loop` carry."""
        raise NotImplementedError

    def _shadow(self, pointer: Value) -> Value:
        return self.recall(self.forward.shadows[pointer])

    def _add(self, cotangents: ValueCotangents, value: Value, term: Value) -> None:
        if value in self.forward.active and not (term.constant is not None and term.constant == 0):
            term = self.b.cast(term, value.dtype)
            cotangents[value] = self._arithmetic.add(cotangents[value], term) if value in cotangents else term

    def _block(self, block: Block, cotangents: ValueCotangents) -> ValueCotangents:
        """Emit the reverse of `block`.

        Return the cotangents of its parameters and of the outer values it uses.
        """
        self.reverse_blocks[block] = self.b.block
        for position, op in reversed([*enumerate(block.ops)]):
            self.positions[block], self.b.location = position, op.location
            if op in self.forward.partials:
                self._compute(op, cotangents)
            elif op.kind is Opcode.LOAD and op.outputs[0] in cotangents:
                element = self._shadow(op.inputs[0]), self.recall(op.inputs[1])
                self.b.add_to(*element, cotangents.pop(op.outputs[0]), op.detail)
            elif op.kind in WRITES:
                self._write(op, cotangents)
            elif op.kind is Opcode.PRODUCT:
                self._product(op)
            elif op.kind is Opcode.IF:
                self._branch(op, cotangents)
            elif op.kind is Opcode.LOOP:
                self._loop(op, cotangents)
            elif op.kind is Opcode.WORK:
                self.b.emit(op.kind, [self.recall(op.inputs[0])], [])
        return cotangents

    def _compute(self, op: Op, cotangents: ValueCotangents) -> None:
        if (g := cotangents.pop(op.outputs[0], None)) is None:
            return
        for operand, (_, steps, result), registers in self.forward.partials[op]:
            own = {0: g}
            for k, step in enumerate(steps, len(registers) - len(steps)):
                if registers[k] is None:
                    operands = [own[j] if j in own else self.recall(registers[j]) for j in step.registers]  # type: ignore[arg-type]
                    own[k] = self._arithmetic.step(step, operands, [j in own for j in step.registers])
            self._add(cotangents, operand, own[result])

    def _write(self, op: Op, cotangents: ValueCotangents) -> None:
        b, (pointer, index, value) = self.b, op.inputs
        if pointer in self.forward.shadows:
            element = self._shadow(pointer), self.recall(index)
            self._add(cotangents, value, b.load(*element, op.detail))
            if op.kind is Opcode.STORE:
                b.emit(Opcode.STORE, [*element, constant(0, value.dtype)], [], op.detail)
        if op in self.forward.overwritten:
            b.emit(
                Opcode.STORE,
                [*map(self.recall, (pointer, index, self.forward.overwritten[op]))],
                [],
                op.detail,
            )

    def _product(self, op: Op) -> None:
        def matrix(start: int, is_shadow: bool = False, is_transposed: bool = False) -> list[Value]:
            pointer, offset, *strides = op.inputs[start : start + 4]
            layout = map(self.recall, (offset, *strides[:: -1 if is_transposed else 1]))
            return [self._shadow(pointer) if is_shadow else self.recall(pointer), *layout]

        m, n, k = map(self.recall, op.inputs[:3])
        if op.inputs[PRODUCT_C] not in self.forward.shadows:
            return
        if op.inputs[PRODUCT_A] in self.forward.shadows:  # d_a += d_c @ b.T
            factors = [*matrix(PRODUCT_C, is_shadow=True), *matrix(PRODUCT_B, is_transposed=True)]
            self.b.emit(op.kind, [m, k, n, *factors, *matrix(PRODUCT_A, is_shadow=True)], [], op)
        if op.inputs[PRODUCT_B] in self.forward.shadows:  # d_b += a.T @ d_c
            factors = [*matrix(PRODUCT_A, is_transposed=True), *matrix(PRODUCT_C, is_shadow=True)]
            self.b.emit(op.kind, [k, n, m, *factors, *matrix(PRODUCT_B, is_shadow=True)], [], op)

    def _branch(self, op: Op, cotangents: ValueCotangents) -> None:
        b, condition = self.b, self.recall(op.inputs[0])
        given = [cotangents.pop(x, None) for x in op.outputs]
        reverse_blocks, sides = [Block(b.block), Block(b.block)], []
        for block, reverse_block in zip(op.blocks, reverse_blocks, strict=True):
            with b.within(reverse_block):
                sides.append(self._block(block, self._result_cotangents(block.results, given)))
        changed = [x for x in sides[0] | sides[1] if not op.blocks[0].holds(x)]
        for reverse_block, side in zip(reverse_blocks, sides, strict=True):
            reverse_block.results = [side.get(x, constant(0, x.dtype)) for x in changed]
        for x, term in zip(changed, self._arithmetic.emit_if(condition, reverse_blocks), strict=True):
            self._add(cotangents, x, term)

    def _result_cotangents(self, values: Sequence[Value], given: Sequence[Value | None]) -> ValueCotangents:
        found: ValueCotangents = {}
        for value, g in zip(values, given, strict=True):
            if g is not None:
                self._add(found, value, g)
        return found

    def _loop(self, op: Op, cotangents: ValueCotangents) -> None:
        """Emit the reverse of a loop.

        The cotangent of a value from outside the loop accumulates in float64.
        """
        b, (body,) = self.b, op.blocks
        count = self.recall(op.inputs[0] if op.is_counted else op.outputs[0])
        loop = LoopBuilder(b, count, LoopInfo(op.detail.is_independent, op.detail.parallel))
        active_positions = [k for k, x in enumerate(body.parameters) if x in self.forward.active]
        with b.within(loop.body):
            self.reverse_blocks[body], self.positions[body] = loop.body, len(body.ops)
            iteration = loop.counter if op.detail.is_independent else count - 1 - loop.counter
            self.recalled[body.parameters[0]] = iteration
            updates = self._begin_iteration(op, loop, count, iteration)
            given = [
                loop.carry(cotangents.pop(op.outputs[k], constant(0, op.outputs[k].dtype)))
                for k in active_positions
            ]
            found = self._block(
                body, self._result_cotangents([body.results[k] for k in active_positions], given)
            )
            updates += [
                found.get(x, constant(0, x.dtype)) for x in (body.parameters[k] for k in active_positions)
            ]
            outer = [x for x in found if not body.holds(x)]
            updates += [
                b.call(unordered_add, loop.carry(constant(0.0)), b.cast(found[x], float64)) for x in outer
            ]
        targets = [*(op.inputs[k] for k in active_positions), *outer]
        for x, term in zip(reversed(targets), reversed(loop.close(TRUE, updates)), strict=False):
            self._add(cotangents, x, term)


class _PlanningPass(_ReversePass):
    """A dry run of the reverse sweep, in which each forward value is a RECALL placeholder."""

    def needs(self, timeline: saving.Timeline) -> tuple[dict[Value, int], set[AliasSet]]:
        """Return the forward values that the reverse sweep needs, and the alias sets that it must restore.

        Each value comes with the position of the last op whose reverse uses it. An alias set must be
        restored if a matrix product reads it and it is overwritten later.
        """
        ops = [*self.generate().body.walk()]
        needs = dict(op.detail for op in ops if op.kind is Opcode.RECALL)
        products = [(op.detail, x.alias_set) for op in ops if op.kind is Opcode.PRODUCT for x in op.reads]
        return needs, {alias_set for op, alias_set in products if timeline.is_overwritten(op, alias_set)}

    def _begin_iteration(self, op: Op, loop: LoopBuilder, count: Value, iteration: Value) -> list[Value]:
        if op.detail.is_checkpointed:
            needed = map(self.recall, (*op.blocks[0].free_values(), *op.blocks[0].parameters))
            self.b.emit(Opcode.RUNTIME, [*needed], [])  # a stand-in for recomputing the iteration
        return []


class _FinalPass(_ReversePass):
    """The real reverse sweep, which loads saved values from the stack and recomputes the others."""

    def __init__(self, forward: AugmentedForward, stack: Stack, reloaded: set[Op]) -> None:
        super().__init__(forward)
        self._stack, self._reloaded, self._cursors = stack, reloaded, dict[Block, FrameCursor]()

    def _begin(self, body: Block) -> None:
        if body in self._stack.frames:
            self._cursors[body] = FrameCursor(self.b.single(Opcode.RUNTIME, [], int64, "kept_frame"))

    def _begin_iteration(self, op: Op, loop: LoopBuilder, count: Value, iteration: Value) -> list[Value]:
        (body,), updates = op.blocks, []
        if (frame := self._stack.frames.get(body)) is not None:
            address = self.recall(frame.address)
            if frame.link is None:
                self._cursors[body] = FrameCursor(address, count, iteration)
            else:
                self._cursors[body] = FrameCursor(loop.carry(address))
                updates.append(frame.load(self.b, frame.link, self._cursors[body]))
        if op.detail.is_checkpointed:
            self._replay(body)
        return updates

    def _replay(self, body: Block) -> None:
        """Recompute a checkpointed iteration.

        All its allocations are kept, so arrays get the same addresses.
        """
        copy = _Replay(self)
        copy.ops(body.ops[self._stack.prologues[body] :])
        self.recalled |= {x: y for x, y in copy.values.items() if x.block is body}
        for op in body.walk():
            self.read += [x.alias_set for x in (op.outputs[:1] if op.kind is Opcode.ALLOCATE else op.writes)]

    def _fetch(self, value: Value) -> Value:
        """Load or recompute `value`. One that the plan omits is dead, so its placeholder is pruned later."""
        b, op, body = self.b, value.op, saving.enclosing_body(value.block)
        if (frame := self._stack.frames.get(body)) is not None and value in frame:
            return frame.load(b, value, self._cursors[body])
        if op is None or not (op in self._reloaded or saving.is_cheap(op)):
            return super()._fetch(value)
        inputs = [*map(self.recall, op.inputs)]
        if op.kind is Opcode.INDEX and isinstance(op.detail, Failure):
            return b.index(inputs[0], inputs[1], WRAP)
        found = Rewriter(b).op(op, inputs)[0]
        found.name = found.name or (value.name if found.block else "")
        return found


class _Replay(Rewriter):
    """Copies forward ops into the reverse sweep, and recalls the values that they use from outside."""

    def __init__(self, reverse: _ReversePass) -> None:
        super().__init__(reverse.b)
        self._reverse = reverse

    def value(self, old: Value) -> Value:
        return self.values[old] if old in self.values else self._reverse.recall(old)
