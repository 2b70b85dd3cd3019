"""A quick version of each innermost loop, which runs if a test before it shows that its indices fit.

With no checks and no negative indices left, LLVM can turn it into vectors. Additions to cotangents are also
regrouped there. Those to one element become a sum in a register. Those of a stencil to neighbouring elements
wait in registers until the last is known, so each element is updated once: the scatter becomes a gather.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._base.dtypes import int64, uint64
from nbtensor._njit.builder import Loop
from nbtensor._njit.formulas import unordered_add
from nbtensor._njit.program import ENDLESS, ONE, ZERO, Block, Kind, Op, Program, Value, constant, linear_form
from nbtensor._njit.rewriting import Rewriter, is_innermost, pruned

LONGEST_WAIT = 4  # iterations


def versioned(program: Program) -> Program:
    return pruned(_Versioning().program(program), None)


class _Versioning(Rewriter):
    def loop(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        b, (body,), count = self.b, op.blocks, inputs[0]
        if not is_innermost(op) or (count.is_from("where") and constant(ENDLESS) in count.op.inputs):
            return super().loop(op, inputs)
        indices, gathered = linear_indices(body), _gathered(body) if op.is_counted else {}
        if not indices and not gathered:
            return super().loop(op, inputs)
        tests = [count > 0]
        for counter in (ZERO, count - 1):
            ends = _AtOneIteration(self, {body.parameters[0]: counter})
            tests += [self._fits(*map(ends.value, x.inputs)) for x in indices]
        pairs = [(x, y) for x, others in gathered.items() for y in others]
        tests += [b.differs(*map(b.address, self.each(pair))) for pair in pairs]
        return b.branch(
            functools.reduce(operator.and_, dict.fromkeys(tests)),
            lambda: _Quick(self, indices, set(gathered)).copy(op, inputs),
            lambda: self.copied(op, inputs, Loop(b, count, op.detail._replace(is_rare=True))),
        )

    def _fits(self, i: Value, size: Value) -> Value:
        return self.b.cast(i, uint64) < self.b.cast(size, uint64)


class _AtOneIteration(Rewriter):
    """Computes a linear function of the counter before the loop, for indices that turn out to fit."""

    def __init__(self, outer: Rewriter, values: dict[Value, Value]) -> None:
        super().__init__(outer.b, values)
        self._outer, self._body = outer, next(iter(values)).block

    def value(self, old: Value) -> Value:
        if not self._body.holds(old):
            return self._outer.value(old)
        if old not in self.values:
            inputs = self.each(old.op.inputs)
            self.values[old] = inputs[0] if old.op.kind is Kind.INDEX else self.op(old.op, inputs)[0]
        return self.values[old]


def linear_indices(body: Block) -> list[Op]:
    """Those that every iteration takes, and that move in even steps or not at all."""
    degrees, found = {body.parameters[0]: 1}, []
    for op in body.ops:
        own = [degrees.get(x, 2) if body.holds(x) else 0 for x in op.inputs]
        if op.kind is Kind.INDEX and own[0] < 2 and not own[1]:
            found.append(op)
            degrees[op.outputs[0]] = own[0]
        elif op.kind is Kind.COMPUTE and op.outputs[0].dtype == int64:
            join: Any = {"add": max, "subtract": max, "negative": max, "multiply": sum}.get(op.detail.name)
            degrees[op.outputs[0]] = join(own) if join else 2
    return found


def _gathered(body: Block) -> dict[Value, list[Value]]:
    """The buffers of cotangents that are only added to, each with the other pointers that may be the same."""
    ops = [*body.walk()]
    if any(op.kind is Kind.PRODUCT for op in ops):
        return {}
    others = [*dict.fromkeys(op.inputs[0] for op in ops if op.kind in (Kind.LOAD, Kind.STORE))]
    added = [
        op.inputs[0] for op in body.ops if op.kind is Kind.ADD_TO and op.inputs[0].space.holds_cotangents
    ]
    found = {x: [y for y in others if y.space is x.space] for x in added}
    return {x: own for x, own in found.items() if x not in own and not any(map(body.holds, (x, *own)))}


class Addition(NamedTuple):
    lead: int  # the iterations by which it is ahead of one with no constant in its index
    position: Value
    value: Value


class _Quick(Rewriter):
    def __init__(self, outer: Rewriter, indices: list[Op], gathered: set[Value]) -> None:
        super().__init__(outer.b, outer.values)
        self._indices, self._gathered = set(indices), gathered
        self._additions: dict[tuple[Any, ...], list[Addition]] = collections.defaultdict(list)
        self._nexts: list[Value] = []
        self._remainders: list[
            tuple[Value, Value, int, int]
        ] = []  # pointer, index, steps on, and loop output

    def op(self, op: Op, inputs: list[Value]) -> Sequence[Value]:
        if op in self._indices:
            return inputs[:1]
        if op.kind is Kind.ADD_TO and op.inputs[0] in self._gathered and self.b.block is self._loop.body:
            terms = linear_form(inputs[1])
            offset, step = terms.pop(ONE, 0), terms.pop(self._loop.counter, 0)
            if abs(step) <= 1 and not any(map(self._loop.body.holds, terms)):
                key = inputs[0], step, frozenset(terms.items()), None if step else offset
                self._additions[key].append(Addition(offset * step, *inputs[1:]))
                return []
        return super().op(op, inputs)

    def copy(self, op: Op, inputs: list[Value]) -> list[Value]:
        b, (old,), last = self.b, op.blocks, inputs[0] - 1
        loop = self._loop = Loop(b, inputs[0], op.detail)
        with b.within(loop.body):
            self.values |= zip(old.parameters, [loop.counter, *map(loop.carry, inputs[1:])], strict=True)
            goes_on, *self._nexts = self.block(old)
            for (pointer, step, *_), additions in self._additions.items():
                for group in _neighbours(additions):
                    self._add(pointer, step, group)
        found, at_end = loop.close(goes_on, self._nexts), _AtOneIteration(Rewriter(b), {loop.counter: last})
        for pointer, index, beyond, output in self._remainders:
            b.add_to(pointer, at_end.value(index) + beyond, found[output])
        return found[: len(inputs)]

    def _add(self, pointer: Value, step: int, group: list[Addition]) -> None:
        b, (least, index, _), zero, terms = self.b, group[0], constant(0, pointer.dtype), []
        for lead, _, value in group:
            for left in range(lead - least, 0, -1):  # the iterations that it still has to wait
                self._nexts.append(value)
                self._remainders.append((pointer, index, left * step, len(self._nexts)))
                value = self._loop.carry(zero)
            terms.append(value)
        if step:
            b.add_to(pointer, index, sum(terms[1:], terms[0]))
        else:
            self._nexts.append(b.call(unordered_add, self._loop.carry(zero), sum(terms[1:], terms[0])))
            self._remainders.append((pointer, index, 0, len(self._nexts)))


def _neighbours(additions: list[Addition]) -> list[list[Addition]]:
    """Each group starts with the one that is most behind."""
    groups: list[list[Addition]] = []
    for addition in sorted(additions, key=lambda addition: addition.lead):
        if not groups or addition.lead - groups[-1][0].lead > LONGEST_WAIT:
            groups.append([])
        groups[-1].append(addition)
    return groups
