"""Reverse mode: a forward sweep that saves values, and a reverse sweep that takes the ops in reverse order.

Each buffer that has a derivative gets a twin for its cotangents, at the same indices, so views and aliases
need no care. The reverse of a read adds to the twin, and that of a write reads the twin and clears it.

The reverse sweep is generated twice. The first time shows which values of the forward sweep it needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from nbtensor._base.dtypes import float64, int64
from nbtensor._njit import saving
from nbtensor._njit.analysis import varied
from nbtensor._njit.builder import INDEPENDENT, Builder, Loop
from nbtensor._njit.cotangents import Masked, Unmasked
from nbtensor._njit.formulas import Steps, rule_of, steps_of, unordered_add
from nbtensor._njit.program import (
    ONE,
    TRUE,
    WRAP,
    WRITES,
    Block,
    Failure,
    Kind,
    Op,
    Program,
    Schedule,
    Space,
    Value,
    constant,
)
from nbtensor._njit.rewriting import Rewriter, pruned
from nbtensor._njit.stack import Cursor, Stack
from nbtensor._njit.tangents import NoDerivative, Twinning

Cotangents: TypeAlias = dict[Value, Value]


class Sweeps(NamedTuple):
    """Both take the program's buffers, then zeros like those at `twinned`, in which the gradients gather.

    The reverse sweep also takes a cotangent for each result at `seeded`.
    """

    forward: Program
    reverse: Program
    twinned: list[int]
    seeded: list[int]


class Slope(NamedTuple):
    """A rule, with the steps that need no cotangent taken in the forward sweep. The others are None."""

    operand: Value
    steps: Steps
    registers: list[Value | None]


def sweeps(program: Program, positions: Sequence[int], masks: bool) -> Sweeps:
    """For the gradients of the buffers at `positions`. `masks` chooses the arithmetic of `cotangents`."""
    forward = _Forward(program, positions, masks)
    timeline = saving.Timeline(forward.program)
    needs, restored = _Planning(forward).needs(timeline)
    if restored := restored | saving.worth_restoring(timeline, needs):
        forward.keep_overwritten(timeline, restored)
        timeline = saving.Timeline(forward.program)
        needs, _ = _Planning(forward).needs(timeline)
    plan = saving.plan(timeline, needs, restored)
    reverse = _Final(forward, Stack(forward.program, plan.saved), plan.reloaded).generated()
    return Sweeps(pruned(forward.program, None), reverse, forward.twinned, forward.seeded)


class _WithTwins(Twinning):
    def begin(self, old: Program, new: Program) -> None:
        self.twinned = [k for k, x in enumerate(old.buffers) if self.has_twin(x)]
        new.buffers += [self.new_twin(old.buffers[k], True) for k in self.twinned]
        new.sizes += [new.sizes[k] for k in self.twinned]

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op.kind is Kind.ALLOCATE and self.has_twin(old := op.outputs[0]):
            return self.b.emit(
                op.kind, inputs, [old.like(self.b.block), self.new_twin(old, True)], op.detail
            ).outputs[:1]
        return super().op(op, inputs)


class _Forward:
    def __init__(self, program: Program, positions: Sequence[int], masks: bool) -> None:
        self.masks = masks
        copy = _WithTwins({x for x in varied(program, positions) if isinstance(x, Space)})
        self.program = copy.program(program)
        self.twinned, self.twins = copy.twinned, {copy.value(x): twin for x, twin in copy.twins.items()}
        self.seeded = [k for k, x in enumerate(self.program.results) if x.pointer in self.twins]
        self.active = varied(self.program, positions)
        self.slopes: dict[Op, list[Slope]] = {}
        self.overwritten: dict[Op, Value] = {}  # what each write that is to be undone replaces
        self.read = [self.twins[self.program.buffers[k]].space for k in positions]  # after the reverse sweep
        with Builder(self.program.body) as self._builder:
            self._add_slopes(self.program.body)

    def _add_slopes(self, block: Block) -> None:
        with self._builder.refilling(block) as ops:
            for op in ops:
                for inner in op.blocks:
                    self._add_slopes(inner)
                block.ops.append(op)
                if op.kind is Kind.COMPUTE:
                    block.known[op.kind, op.detail, op.outputs[0].dtype, None, *op.inputs] = op.outputs[0]
                if op.kind is Kind.COMPUTE and op.outputs[0] in self.active:
                    moving = [
                        k for k, x in enumerate(op.inputs) if x in self.active and op.detail.has_slope(k)
                    ]
                    self.slopes[op] = [self._slope(op, k) for k in moving]

    def _slope(self, op: Op, position: int) -> Slope:
        rule, needed = rule_of(op.detail, position, op.inputs, op.outputs[0])
        try:
            steps = steps_of(rule, tuple(x.dtype for x in (*op.outputs, *needed)))
        except TypeError as error:
            raise NoDerivative(error, op.place) from None
        registers: list[Any] = [None, *needed, *map(constant, steps.constants)]
        for step in steps.steps:
            operands = [registers[k] for k in step.registers]
            registers.append(None if None in operands else self._builder.step(step, operands))
        return Slope(op.inputs[position], steps, registers)

    def keep_overwritten(self, timeline: saving.Timeline, spaces: set[Space]) -> None:
        self.read += spaces
        writes = {op for space in spaces for op in timeline.destructive(space)}
        b = self._builder
        for block in dict.fromkeys(op.block for op in self.program.body.walk() if op in writes):
            with b.refilling(block) as ops:
                for op in ops:
                    if op in writes:
                        self.overwritten[op] = b.single(
                            Kind.LOAD, op.inputs[:2], op.inputs[0].dtype, op.detail
                        )
                    block.ops.append(op)


class _Reverse:
    """Subclasses say where the forward sweep's values come from."""

    def __init__(self, forward: _Forward) -> None:
        self.forward, self.b = forward, Builder()
        self._arithmetic = (Masked if forward.masks else Unmasked)(self.b)
        self.mirrors: dict[Block, Block] = {}  # of the forward sweep's blocks
        self.positions: dict[Block, int] = {}  # of the op of each that is being reversed
        self.recalled: dict[Value, Value] = {}
        self.read = list(forward.read)

    def generated(self) -> Program:
        old, b = self.forward.program, self.b
        with b:
            copy = Rewriter(b, self.recalled)
            new = Program(
                b.block, [*map(copy.parameter, old.buffers)], [], [*map(copy.parameter, old.numbers)]
            )
            new.sizes = copy.hoisted(old.sizes)
            self.mirrors[old.body], self.positions[old.body] = b.block, len(old.body.ops)
            self._begin(old.body)
            for pointer, shape in (old.results[k] for k in self.forward.seeded):
                new.buffers.append(Value(pointer.dtype, b.block, Space(), "seed"))
                self._seed(
                    self._twin(pointer), new.buffers[-1], math.prod(map(self.recall, shape), start=ONE)
                )
            self._block(old.body, {})
        return pruned(new, self.read)

    def _seed(self, twin: Value, seed: Value, size: Value) -> None:
        self.b.repeat(size, lambda k: self.b.add_to(twin, k, self.b.load(seed, k)), (), INDEPENDENT)

    def recall(self, value: Value) -> Value:
        if value.block is None:
            return value
        if value not in self.recalled:
            with self.b.within(self.mirrors[value.block]):
                self.recalled[value] = self._fetched(value)
        return self.recalled[value]

    def _fetched(self, value: Value) -> Value:
        detail = value, self.positions[value.block]
        return self.b.emit(Kind.RECALL, [], [value.like(self.b.block)], detail).outputs[0]

    def _begin(self, body: Block) -> None:
        """Of the program."""

    def _begin_iteration(self, op: Op, loop: Loop, count: Value, iteration: Value) -> list[Value]:
        """It gives the next values of what it has had `loop` carry."""
        raise NotImplementedError

    def _twin(self, pointer: Value) -> Value:
        return self.recall(self.forward.twins[pointer])

    def _add(self, cotangents: Cotangents, value: Value, part: Value) -> None:
        if value in self.forward.active and not (part.constant is not None and part.constant == 0):
            part = self.b.cast(part, value.dtype)
            cotangents[value] = self._arithmetic.add(cotangents[value], part) if value in cotangents else part

    def _block(self, block: Block, cotangents: Cotangents) -> Cotangents:
        """Those of its parameters, and what it adds to those of the values outside it."""
        self.mirrors[block] = self.b.block
        for position, op in reversed([*enumerate(block.ops)]):
            self.positions[block], self.b.place = position, op.place
            if op in self.forward.slopes:
                self._compute(op, cotangents)
            elif op.kind is Kind.LOAD and op.outputs[0] in cotangents:
                place = self._twin(op.inputs[0]), self.recall(op.inputs[1])
                self.b.add_to(*place, cotangents.pop(op.outputs[0]), op.detail)
            elif op.kind in WRITES:
                self._write(op, cotangents)
            elif op.kind is Kind.PRODUCT:
                self._product(op)
            elif op.kind is Kind.IF:
                self._branch(op, cotangents)
            elif op.kind is Kind.LOOP:
                self._loop(op, cotangents)
            elif op.kind is Kind.WORK:
                self.b.emit(op.kind, [self.recall(op.inputs[0])], [])
        return cotangents

    def _compute(self, op: Op, cotangents: Cotangents) -> None:
        if (g := cotangents.pop(op.outputs[0], None)) is None:
            return
        for operand, (_, steps, result), taken in self.forward.slopes[op]:
            own = {0: g}
            for k, step in enumerate(steps, len(taken) - len(steps)):
                if taken[k] is None:
                    operands = [own[j] if j in own else self.recall(taken[j]) for j in step.registers]  # type: ignore[arg-type]
                    own[k] = self._arithmetic.step(step, operands, [j in own for j in step.registers])
            self._add(cotangents, operand, own[result])

    def _write(self, op: Op, cotangents: Cotangents) -> None:
        b, (pointer, index, value) = self.b, op.inputs
        if pointer in self.forward.twins:
            place = self._twin(pointer), self.recall(index)
            self._add(cotangents, value, b.load(*place, op.detail))
            if op.kind is Kind.STORE:
                b.emit(Kind.STORE, [*place, constant(0, value.dtype)], [], op.detail)
        if op in self.forward.overwritten:
            b.emit(
                Kind.STORE, [*map(self.recall, (pointer, index, self.forward.overwritten[op]))], [], op.detail
            )

    def _product(self, op: Op) -> None:
        def matrix(start: int, is_twin: bool, is_transposed: bool = False) -> list[Value]:
            pointer, offset, *strides = op.inputs[start : start + 4]
            layout = map(self.recall, (offset, *strides[:: -1 if is_transposed else 1]))
            return [self._twin(pointer) if is_twin else self.recall(pointer), *layout]

        m, n, k = map(self.recall, op.inputs[:3])
        if op.inputs[11] in self.forward.twins:
            if op.inputs[3] in self.forward.twins:
                self.b.emit(
                    op.kind, [m, k, n, *matrix(11, True), *matrix(7, False, True), *matrix(3, True)], [], op
                )
            if op.inputs[7] in self.forward.twins:
                self.b.emit(
                    op.kind, [k, n, m, *matrix(3, False, True), *matrix(11, True), *matrix(7, True)], [], op
                )

    def _branch(self, op: Op, cotangents: Cotangents) -> None:
        b, condition = self.b, self.recall(op.inputs[0])
        given = [cotangents.pop(x, None) for x in op.outputs]
        mirrors, sides = [Block(b.block), Block(b.block)], []
        for block, mirror in zip(op.blocks, mirrors, strict=True):
            with b.within(mirror):
                sides.append(self._block(block, self._seeded(block.results, given)))
        changed = [x for x in sides[0] | sides[1] if not op.blocks[0].holds(x)]
        for mirror, side in zip(mirrors, sides, strict=True):
            mirror.results = [side.get(x, constant(0, x.dtype)) for x in changed]
        for x, part in zip(changed, self._arithmetic.joined(condition, mirrors), strict=True):
            self._add(cotangents, x, part)

    def _seeded(self, values: Sequence[Value], given: Sequence[Value | None]) -> Cotangents:
        found: Cotangents = {}
        for value, g in zip(values, given, strict=True):
            if g is not None:
                self._add(found, value, g)
        return found

    def _loop(self, op: Op, cotangents: Cotangents) -> None:
        """What it adds to the cotangent of a value from outside is summed in float64."""
        b, (body,) = self.b, op.blocks
        count = self.recall(op.inputs[0] if op.is_counted else op.outputs[0])
        loop = Loop(b, count, Schedule(op.detail.is_independent, op.detail.parallel))
        moving = [k for k, x in enumerate(body.parameters) if x in self.forward.active]
        with b.within(loop.body):
            self.mirrors[body], self.positions[body] = loop.body, len(body.ops)
            iteration = loop.counter if op.detail.is_independent else count - 1 - loop.counter
            self.recalled[body.parameters[0]] = iteration
            nexts = self._begin_iteration(op, loop, count, iteration)
            given = [
                loop.carry(cotangents.pop(op.outputs[k], constant(0, op.outputs[k].dtype))) for k in moving
            ]
            found = self._block(body, self._seeded([body.results[k] for k in moving], given))
            nexts += [found.get(x, constant(0, x.dtype)) for x in (body.parameters[k] for k in moving)]
            outer = [x for x in found if not body.holds(x)]
            nexts += [
                b.call(unordered_add, loop.carry(constant(0.0)), b.cast(found[x], float64)) for x in outer
            ]
        targets = [*(op.inputs[k] for k in moving), *outer]
        for x, part in zip(reversed(targets), reversed(loop.close(TRUE, nexts)), strict=False):
            self._add(cotangents, x, part)


class _Planning(_Reverse):
    def needs(self, timeline: saving.Timeline) -> tuple[dict[Value, int], set[Space]]:
        """Each value with the position of its first use, and the spaces that products need put back."""
        ops = [*self.generated().body.walk()]
        needs = dict(op.detail for op in ops if op.kind is Kind.RECALL)
        products = [(op.detail, x.space) for op in ops if op.kind is Kind.PRODUCT for x in op.reads]
        return needs, {space for op, space in products if timeline.is_overwritten(op, space)}

    def _begin_iteration(self, op: Op, loop: Loop, count: Value, iteration: Value) -> list[Value]:
        if op.detail.is_checkpointed:
            needed = map(self.recall, (*op.blocks[0].free_values(), *op.blocks[0].parameters))
            self.b.emit(Kind.RUNTIME, [*needed], [])  # which stands for running the iteration again
        return []


class _Final(_Reverse):
    def __init__(self, forward: _Forward, stack: Stack, reloaded: set[Op]) -> None:
        super().__init__(forward)
        self._stack, self._reloaded, self._cursors = stack, reloaded, dict[Block, Cursor]()

    def _begin(self, body: Block) -> None:
        if body in self._stack.frames:
            self._cursors[body] = Cursor(self.b.single(Kind.RUNTIME, [], int64, "kept_frame"))

    def _begin_iteration(self, op: Op, loop: Loop, count: Value, iteration: Value) -> list[Value]:
        (body,), nexts = op.blocks, []
        if (frame := self._stack.frames.get(body)) is not None:
            address = self.recall(frame.address)
            if frame.link is None:
                self._cursors[body] = Cursor(address, count, iteration)
            else:
                self._cursors[body] = Cursor(loop.carry(address))
                nexts.append(frame.load(self.b, frame.link, self._cursors[body]))
        if op.detail.is_checkpointed:
            self._replay(body)
        return nexts

    def _replay(self, body: Block) -> None:
        """Run the iteration again, with all its allocations, so that they are where they were."""
        copy = _Replay(self)
        copy.ops(body.ops[self._stack.prologues[body] :])
        self.recalled |= {x: y for x, y in copy.values.items() if x.block is body}
        for op in body.walk():
            self.read += [x.space for x in (op.outputs[:1] if op.kind is Kind.ALLOCATE else op.writes)]

    def _fetched(self, value: Value) -> Value:
        """One that the plan lacks is not used in the end, and is pruned."""
        b, op, body = self.b, value.op, saving.frame_of(value.block)
        if (frame := self._stack.frames.get(body)) is not None and value in frame:
            return frame.load(b, value, self._cursors[body])
        if op is None or not (op in self._reloaded or saving.is_cheap(op)):
            return super()._fetched(value)
        inputs = [*map(self.recall, op.inputs)]
        if op.kind is Kind.INDEX and isinstance(op.detail, Failure):
            return b.index(inputs[0], inputs[1], WRAP)
        found = Rewriter(b).op(op, inputs)[0]
        found.name = found.name or (value.name if found.block else "")
        return found


class _Replay(Rewriter):
    def __init__(self, reverse: _Reverse) -> None:
        super().__init__(reverse.b)
        self._reverse = reverse

    def value(self, old: Value) -> Value:
        return self.values[old] if old in self.values else self._reverse.recall(old)
