"""The copier of programs, on which every pass builds, and dead code elimination."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nbtensor._base.dtypes import int64
from nbtensor._njit.builder import LoopBuilder, ProgramBuilder
from nbtensor._njit.program import (
    ZERO,
    AliasSet,
    Block,
    Failure,
    LoopProgram,
    Op,
    Opcode,
    ResultBuffer,
    Value,
    linear_form,
)


class Rewriter:
    """Copies ops through a builder, which simplifies them. A pass overrides `op`, `branch` or `loop`.

    `values` maps each old value to its replacement.
    """

    def __init__(self, b: ProgramBuilder | None = None, values: dict[Value, Value] | None = None) -> None:
        self.b, self.values = b or ProgramBuilder(), {} if values is None else values

    def program(self, old: LoopProgram) -> LoopProgram:
        new = LoopProgram(self.b.block)
        with self.b:
            new.buffers = [*map(self.parameter, old.buffers)]
            new.numbers = [*map(self.parameter, old.numbers)]
            new.sizes = self.hoisted(old.sizes)
            self.begin(old, new)
            self.block(old.body)
            new.results = [
                ResultBuffer(self.value(x.pointer), tuple(self.each(x.shape))) for x in old.results
            ]
        return new

    def parameter(self, old: Value) -> Value:
        new = self.values[old] = old.like(self.b.block)
        new.is_nonnegative = old.is_nonnegative
        return new

    def begin(self, old: LoopProgram, new: LoopProgram) -> None:
        """Do nothing. A pass overrides this to add parameters before the body is copied."""

    def value(self, old: Value) -> Value:
        return self.values.get(old, old)

    def each(self, olds: Iterable[Value]) -> list[Value]:
        return [*map(self.value, olds)]

    def hoisted(self, olds: Iterable[Value]) -> list[Value]:
        """Copy values ahead of the body. They must be computed from the parameters by arithmetic alone."""
        return [self.value(x) if x.op is None else self.op(x.op, self.hoisted(x.op.inputs))[0] for x in olds]

    def block(self, old: Block) -> list[Value]:
        self.ops(old.ops)
        return self.each(old.results)

    def ops(self, olds: Sequence[Op]) -> None:
        outer = self.b.location
        for op in olds:
            self.b.location = op.location
            for old, new in zip(op.outputs, self.op(op, self.each(op.inputs)), strict=True):
                self.values[old] = new
                if new.block and not new.name:
                    new.name = old.name
        self.b.location = outer

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, kind = self.b, op.kind
        if kind is Opcode.COMPUTE:
            if op.detail.name == "cast":
                return [b.cast(inputs[0], op.outputs[0].dtype)]
            return [b.compute(op.detail, inputs, op.outputs[0].dtype)]
        if kind is Opcode.INDEX:
            return [b.index(inputs[0], inputs[1], op.detail)]
        if kind is Opcode.LOAD:
            return [b.load(inputs[0], inputs[1], op.detail)]
        if kind is Opcode.CHECK:
            b.check(inputs[0], op.detail, *inputs[1:])
            return []
        if kind is Opcode.IF:
            return self.branch(op, inputs[0])
        if kind is Opcode.LOOP:
            return self.loop(op, inputs)
        if kind in (Opcode.POINTER, Opcode.ADDRESS):
            return [b.pure(kind, inputs, op.outputs[0].dtype, None, op.outputs[0].alias_set)]
        if kind is Opcode.LAUNCH:
            with b.within(body := Block(b.block, True)):
                body.parameters = [*map(self.parameter, op.blocks[0].parameters)]
                self.block(op.blocks[0])
            b.compound(kind, inputs, [], [body], op.detail)
            return []
        return b.emit(kind, inputs, [x.like(b.block) for x in op.outputs], op.detail).outputs

    def branch(self, op: Op, condition: Value) -> Sequence[Value]:
        return self.b.branch(condition, lambda: self.block(op.blocks[0]), lambda: self.block(op.blocks[1]))

    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        return self.copied(op, inputs, LoopBuilder(self.b, inputs[0], op.detail))

    def copied(self, op: Op, inputs: list[Value], loop: LoopBuilder) -> list[Value]:
        """Copy a loop into `loop`.

        Invariants and induction variables are computed instead of being carried.
        """
        (old,) = op.blocks
        steps = [self._step(old, x, y) for x, y in zip(old.parameters[1:], old.results[1:], strict=True)]

        def after(count: Value, first: Value, step: Value) -> Value:
            return first if step is ZERO else first + count * step

        with self.b.within(loop.body):
            self.values[old.parameters[0]] = loop.counter
            for x, first, step in zip(old.parameters[1:], inputs[1:], steps, strict=True):
                self.values[x] = loop.carry(first) if step is None else after(loop.counter, first, step)
                self.values[x].name = self.values[x].name or (x.name if step is None else "")
            continues, *updates = self.block(old)
        count, *finals = loop.close(
            continues, [x for x, step in zip(updates, steps, strict=True) if step is None]
        )
        pairs = zip(inputs[1:], steps, strict=True)
        return [count, *(finals.pop(0) if step is None else after(count, x, step) for x, step in pairs)]

    def _step(self, body: Block, carried: Value, following: Value) -> Value | None:
        """Return the loop-invariant amount by which `carried` grows in each iteration, or None."""
        if carried is following:
            return ZERO
        if carried.dtype != int64 or carried.alias_set or body.owner.detail.parallel is not None:
            return None
        terms = linear_form(following)
        if terms.pop(carried, 0) != 1 or any(map(body.holds, terms)):
            return None
        return sum((self.value(x) * factor for x, factor in terms.items()), ZERO)


def simplified(program: LoopProgram) -> LoopProgram:
    """Return a simplified copy. The second round works on the inner loops that the first has simplified."""
    for _ in range(2):
        program = Rewriter().program(pruned(program))
    return pruned(program)


def with_live_pointers(program: LoopProgram) -> LoopProgram:
    """Return a copy in which each allocation lists the loop-carried pointers that may point to its memory.

    At run time, the allocation reuses only a block that none of those pointers refers to.
    """
    program = Rewriter().program(program)
    for op in program.body.walk():
        if op.kind is Opcode.ALLOCATE:
            carried = [x for block in op.block.outward() for x in block.parameters]
            op.inputs += [x for x in carried if x.alias_set is op.outputs[0].alias_set]
    return program


def pruned(program: LoopProgram, read: Iterable[AliasSet] | None = ()) -> LoopProgram:
    """Eliminate dead code in place. Results, checks and the alias sets in `read` are live.

    With `read=None`, every write is live.
    """
    liveness = _Liveness(program, read)
    liveness.sweep(program.body)
    return program


class _Liveness:
    def __init__(self, program: LoopProgram, read: Iterable[AliasSet] | None) -> None:
        self._live: set[Any] = set()
        self._writers: dict[AliasSet, list[Op]] = {}
        pending: list[Any] = [*program.sizes, *(read or ())]
        for pointer, shape in program.results:
            pending += pointer, pointer.alias_set, *shape
        for op in program.body.walk():
            targets = op.outputs[:1] if op.kind is Opcode.ALLOCATE else op.writes
            if targets and read is not None:
                self._writers.setdefault(targets[0].alias_set, []).append(op)
            elif targets or isinstance(op.detail, Failure) or op.kind is Opcode.RUNTIME:
                pending.append(op)
        while pending:
            if (x := pending.pop()) not in self._live:
                self._live.add(x)
                pending += self._needs(x)

    def _needs(self, x: Value | Op | AliasSet) -> list[Any]:
        if isinstance(x, AliasSet):
            return self._writers.get(x, [])
        if isinstance(x, Op):
            own = [*x.inputs, *(pointer.alias_set for pointer in x.reads)]
            if x.kind is Opcode.LOOP:
                (body,) = x.blocks
                own = [x.inputs[0], body.results[0], *(op for op in body.ops if op.kind is Opcode.WORK)]
            return own if x.block.owner is None else [*own, x.block.owner]
        op = x.op or (x.block and x.block.owner)
        if op is None or op.kind not in (Opcode.IF, Opcode.LOOP):
            return [] if op is None else [op]
        k = (op.outputs if x.op else x.block.parameters).index(x)
        return [op, *(block.results[k] for block in op.blocks), op.inputs[k if op.kind is Opcode.LOOP else 0]]

    def sweep(self, block: Block) -> None:
        live = self._live
        block.ops = [op for op in block.ops if op in live]
        block.known = {key: x for key, x in block.known.items() if key == "count"}
        for op in block.ops:
            if op.kind is Opcode.IF:
                kept = [k for k, x in enumerate(op.outputs) if x in live]
            elif op.kind is Opcode.LOOP:
                (body,) = op.blocks
                kept = [
                    k for k, x in enumerate(op.outputs) if not k or x in live or body.parameters[k] in live
                ]
                op.inputs, body.parameters = (
                    [part[k] for k in kept] for part in (op.inputs, body.parameters)
                )
            for inner in op.blocks:
                if op.kind is not Opcode.LAUNCH:
                    inner.results = [inner.results[k] for k in kept]
                self.sweep(inner)
            if op.kind in (Opcode.IF, Opcode.LOOP):
                op.outputs = [op.outputs[k] for k in kept]


def is_innermost(loop: Op) -> bool:
    return not any(op.kind in (Opcode.LOOP, Opcode.LAUNCH) for op in loop.blocks[0].walk())
