"""From the symbols of a region to a nest. Views and broadcasts vanish into which axis runs where."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

from nbtensor._base.graphs import ordered
from nbtensor._base.shapes import Shape
from nbtensor._fusion.symbols import Kind, Loop, Symbol
from nbtensor._kernels.scalar.nest import (
    FOLLOWERS,
    Computed,
    Final,
    Group,
    Load,
    Nest,
    Output,
    Repeat,
    Total,
    Value,
)
from nbtensor._kernels.scalar.program import Program, Step

Index: TypeAlias = tuple[int | None, ...]  # the nest's axis for each of a symbol's, or None for a size of 1
Use: TypeAlias = tuple[Symbol, Index]


def is_folded_last(symbol: Symbol) -> bool:
    """Whether, as an output, its terms are the kernel's space. Otherwise it is a loop within that."""
    return symbol.kind is Kind.FOLD and not symbol.is_blown_up


def space_of(output: Symbol) -> Shape:
    return output.inputs[0].shape if is_folded_last(output) else output.shape


def lowered(inputs: Sequence[Symbol], repeated: Sequence[Sequence[bool]], outputs: Sequence[Symbol]) -> Nest:
    """`repeated` says along which axes each input only repeats itself. The outputs have one space.

    A first try shows which axes merge. They are then numbered so that the code does not depend on how many
    did.
    """
    lengths = [*map(len, _Lowering(inputs, repeated).nest(outputs, None).space)]
    followers = itertools.count(FOLLOWERS)
    axes = [
        axis for k, length in enumerate(lengths) for axis in (k, *itertools.islice(followers, length - 1))
    ]
    return _Lowering(inputs, repeated).nest(outputs, axes)


class _Lowering:
    def __init__(self, inputs: Sequence[Symbol], repeated: Sequence[Sequence[bool]]) -> None:
        self.numbers, self.repeated = {x: k for k, x in enumerate(inputs)}, repeated
        self.sizes: dict[int, int] = {}
        self.terms: dict[Use, Index] = {}  # of each fold
        self.shared: dict[Any, Any] = {}  # what has been made, by all that it depends on
        self.marks = itertools.count(-1, -1)

    def nest(self, symbols: Sequence[Symbol], numbering: list[int] | None) -> Nest:
        shape = space_of(symbols[0])
        sizes = [size for size in shape if size > 1] or [1]
        axes = numbering or [*range(len(sizes))]
        self.sizes, numbers = dict(zip(axes, sizes, strict=True)), iter(axes)
        index = tuple(next(numbers) if size > 1 else None for size in shape)
        roots = [(x.inputs[0] if is_folded_last(x) else x, index) for x in symbols]
        values: dict[Use, Value] = {}
        for use in ordered(roots, self._sources):
            values[use] = self._value(*use, [values[source] for source in self._sources(use)])
        outputs = []
        for symbol, root in zip(symbols, roots, strict=True):
            fold, reduced, _ = symbol.detail if is_folded_last(symbol) else (None, (), None)
            kept = tuple(axis for axis in axes if axis not in [index[k] for k in reduced])
            value = self._through(fold.terms, values[root]) if fold else values[root]
            outputs.append(Output(value, kept, fold and fold.combine))
        loads = [value for value in self.shared.values() if isinstance(value, Load)]
        users = [*(load.axes for load in loads), *(out.kept for out in outputs)]
        space: list[Group] = [
            tuple(run) for _, run in itertools.groupby(axes, lambda j: [j in user for user in users])
        ]
        return Nest(self.sizes, space, loads, outputs, next(self.marks) < -1)

    def _axis(self, size: int) -> int | None:
        if size == 1:
            return None
        self.sizes[axis := sum(other < FOLLOWERS for other in self.sizes)] = size
        return axis

    def _sources(self, use: Use) -> list[Use]:
        symbol, index = use
        if symbol in self.numbers:
            return []
        if symbol.kind is Kind.VIEW:
            return [(symbol.inputs[0], tuple(None if k is None else index[k] for k in symbol.detail))]
        if symbol.kind is not Kind.FOLD:
            return [(x, _broadcast(index, x.shape)) for x in symbol.inputs]
        if use not in self.terms:
            (_, reduced, stay), sizes = symbol.detail, symbol.inputs[0].shape
            others = iter([axis for k, axis in enumerate(index) if not (stay and k in reduced)])
            self.terms[use] = tuple(
                self._axis(size) if k in reduced else next(others) for k, size in enumerate(sizes)
            )
        return [(symbol.inputs[0], self.terms[use])]

    def _value(self, symbol: Symbol, index: Index, sources: list[Value]) -> Value:
        if symbol in self.numbers:
            number = self.numbers[symbol]
            own = tuple(
                None if same else axis for axis, same in zip(index, self.repeated[number], strict=True)
            )
            axes = frozenset(axis for axis in own if axis is not None)
            return self.shared.setdefault((number, own), Load(symbol.dtype, axes, number, own))
        if symbol.kind is not Kind.FOLD:
            return self._elementwise(symbol, sources)
        fold, reduced, _ = symbol.detail
        term = self._through(fold.terms, sources[0])
        over = tuple(axis for k in reduced if (axis := self.terms[symbol, index][k]) is not None)
        return self._through(fold.finish, Total(term.dtype, term.axes - set(over), term, fold.combine, over))

    def _elementwise(self, symbol: Symbol, sources: Sequence[Value]) -> Value:
        if symbol.kind is Kind.VIEW:
            return sources[0]
        if symbol.kind is Kind.MAP:
            return self._step(symbol.detail, [sources[k] for k in symbol.detail.registers])
        loop, number = symbol.detail
        if (key := (loop, *sources)) not in self.shared:
            self.shared[key] = self._repeat(loop, sources)
        repeat = self.shared[key]
        return repeat.finals.setdefault(
            number, Final(symbol.dtype, repeat.carried[0].axes - {repeat.mark}, repeat)
        )

    def _repeat(self, loop: Loop, sources: Sequence[Value]) -> Repeat:
        mark, values = next(self.marks), dict(zip(loop.inputs, sources, strict=True))
        values |= {x: Value(x.dtype, _axes_of(sources) | {mark}) for x in loop.carried}
        for x in loop.body:
            values[x] = self._elementwise(x, [values[source] for source in x.inputs])
        carried, firsts, nexts = (
            [values[x] for x in part] for part in (loop.carried, loop.firsts, loop.nexts)
        )
        return Repeat(mark, carried, firsts, nexts)

    def _step(self, step: Step, operands: Sequence[Value]) -> Value:
        return self.shared.setdefault(
            (step, *operands), Computed(step.dtype, _axes_of(operands), step, tuple(operands))
        )

    def _through(self, program: Program, value: Value) -> Value:
        """A fold's terms or finish, whose parameter goes unused."""
        for step in program.steps:
            value = self._step(step, [value])
        return value


def _broadcast(index: Index, shape: Shape) -> Index:
    return tuple(
        None if size == 1 else axis
        for size, axis in zip(shape, index[len(index) - len(shape) :], strict=True)
    )


def _axes_of(values: Sequence[Value]) -> frozenset[int]:
    return frozenset().union(*(value.axes for value in values))
