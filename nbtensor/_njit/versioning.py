"""Loop versioning: each innermost loop gets a fast version, which runs if a test finds its indices in bounds.

The fast version has no bounds checks and no negative indices, so LLVM can vectorize it. It also regroups
additions to shadow buffers. Those to a single element accumulate in a register. Those of a stencil to
neighbouring elements are delayed in registers until the last term is known, so that each element is updated
once: the scatter becomes a gather.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._base.dtypes import int64, uint64
from nbtensor._njit.builder import LoopBuilder
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import (
    ENDLESS,
    ONE,
    ZERO,
    Block,
    LoopProgram,
    Op,
    Opcode,
    Value,
    constant,
    linear_form,
)
from nbtensor._njit.rewriting import Rewriter, is_innermost, pruned

MAX_DELAY = 4  # in iterations, each of which costs a delayed addition one more register


def versioned(program: LoopProgram) -> LoopProgram:
    return pruned(_Versioning().program(program), None)


class _Versioning(Rewriter):
    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, (body,), count = self.b, op.blocks, inputs[0]
        if not is_innermost(op) or (count.is_from("where") and constant(ENDLESS) in count.op.inputs):
            return super().loop(op, inputs)
        indices, accumulated = linear_indices(body), _accumulated(body) if op.is_counted else {}
        if not indices and not accumulated:
            return super().loop(op, inputs)
        tests = [count > 0]
        for counter in (ZERO, count - 1):
            ends = _AtOneIteration(self, {body.parameters[0]: counter})
            tests += [self._in_bounds(*map(ends.value, x.inputs)) for x in indices]
        pairs = [(x, y) for x, others in accumulated.items() for y in others]
        tests += [b.not_equal(*map(b.address, self.each(pair))) for pair in pairs]
        return b.branch(
            functools.reduce(operator.and_, dict.fromkeys(tests)),
            lambda: _FastVersion(self, indices, set(accumulated)).copy(op, inputs),
            lambda: self.copied(op, inputs, LoopBuilder(b, count, op.detail._replace(is_cold=True))),
        )

    def _in_bounds(self, i: Value, size: Value) -> Value:
        return self.b.cast(i, uint64) < self.b.cast(size, uint64)


class _AtOneIteration(Rewriter):
    """Evaluates affine functions of the counter outside the loop, assuming that all indices are in bounds."""

    def __init__(self, outer: Rewriter, values: dict[Value, Value]) -> None:
        super().__init__(outer.b, values)
        self._outer, self._body = outer, next(iter(values)).block

    def value(self, old: Value) -> Value:
        if not self._body.holds(old):
            return self._outer.value(old)
        if old not in self.values:
            inputs = self.each(old.op.inputs)
            self.values[old] = inputs[0] if old.op.kind is Opcode.INDEX else self.op(old.op, inputs)[0]
        return self.values[old]


def linear_indices(body: Block) -> list[Op]:
    """Return the INDEX ops that every iteration runs, and whose index is affine in the loop's counter."""
    degrees, found = {body.parameters[0]: 1}, []
    for op in body.ops:
        own = [degrees.get(x, 2) if body.holds(x) else 0 for x in op.inputs]
        if op.kind is Opcode.INDEX and own[0] < 2 and not own[1]:
            found.append(op)
            degrees[op.outputs[0]] = own[0]
        elif op.kind is Opcode.COMPUTE and op.outputs[0].dtype == int64:
            join: Any = {"add": max, "subtract": max, "negative": max, "multiply": sum}.get(op.detail.name)
            degrees[op.outputs[0]] = join(own) if join else 2
    return found


def _accumulated(body: Block) -> dict[Value, list[Value]]:
    """Return the shadow buffers that are only added to, each with the other pointers that may alias it."""
    ops = [*body.walk()]
    if any(op.kind is Opcode.PRODUCT for op in ops):
        return {}
    others = [*dict.fromkeys(op.inputs[0] for op in ops if op.kind in (Opcode.LOAD, Opcode.STORE))]
    added = [
        op.inputs[0]
        for op in body.ops
        if op.kind is Opcode.ADD_TO and op.inputs[0].alias_set.holds_cotangents
    ]
    found = {x: [y for y in others if y.alias_set is x.alias_set] for x in added}
    return {x: own for x, own in found.items() if x not in own and not any(map(body.holds, (x, *own)))}


class Addition(NamedTuple):
    lead: int  # how many iterations earlier it reaches an element than an index with no offset does
    position: Value
    value: Value


class _FastVersion(Rewriter):
    """Builds the fast version of one loop."""

    def __init__(self, outer: Rewriter, indices: list[Op], accumulated: set[Value]) -> None:
        super().__init__(outer.b, outer.values)
        self._indices, self._accumulated = set(indices), accumulated
        self._additions: dict[tuple[Any, ...], list[Addition]] = collections.defaultdict(list)
        self._updates: list[Value] = []
        # What to add after the loop: a pointer, an index, an offset, and the position of a loop output.
        self._remainders: list[tuple[Value, Value, int, int]] = []

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op in self._indices:
            return inputs[:1]
        if op.kind is Opcode.ADD_TO and op.inputs[0] in self._accumulated and self.b.block is self._loop.body:
            terms = linear_form(inputs[1])
            offset, step = terms.pop(ONE, 0), terms.pop(self._loop.counter, 0)
            if abs(step) <= 1 and not any(map(self._loop.body.holds, terms)):
                key = inputs[0], step, frozenset(terms.items()), None if step else offset
                self._additions[key].append(Addition(offset * step, *inputs[1:]))
                return []
        return super().op(op, inputs)

    def copy(self, op: Op, inputs: list[Value]) -> list[Value]:
        b, (old,), last = self.b, op.blocks, inputs[0] - 1
        loop = self._loop = LoopBuilder(b, inputs[0], op.detail)
        with b.within(loop.body):
            self.values |= zip(old.parameters, [loop.counter, *map(loop.carry, inputs[1:])], strict=True)
            continues, *self._updates = self.block(old)
            for (pointer, step, *_), additions in self._additions.items():
                for group in _neighbours(additions):
                    self._add(pointer, step, group)
        found, at_end = (
            loop.close(continues, self._updates),
            _AtOneIteration(Rewriter(b), {loop.counter: last}),
        )
        for pointer, index, beyond, output in self._remainders:
            b.add_to(pointer, at_end.value(index) + beyond, found[output])
        return found[: len(inputs)]

    def _add(self, pointer: Value, step: int, group: list[Addition]) -> None:
        b, (min_lead, index, _), zero, terms = self.b, group[0], constant(0, pointer.dtype), []
        for lead, _, value in group:
            for left in range(lead - min_lead, 0, -1):  # the remaining delay, in iterations
                self._updates.append(value)
                self._remainders.append((pointer, index, left * step, len(self._updates)))
                value = self._loop.carry(zero)
            terms.append(value)
        if step:
            b.add_to(pointer, index, sum(terms[1:], terms[0]))
        else:
            self._updates.append(b.call(unordered_add, self._loop.carry(zero), sum(terms[1:], terms[0])))
            self._remainders.append((pointer, index, 0, len(self._updates)))


def _neighbours(additions: list[Addition]) -> list[list[Addition]]:
    """Group the additions whose leads are close. Each group starts with its smallest lead."""
    groups: list[list[Addition]] = []
    for addition in sorted(additions, key=lambda addition: addition.lead):
        if not groups or addition.lead - groups[-1][0].lead > MAX_DELAY:
            groups.append([])
        groups[-1].append(addition)
    return groups
