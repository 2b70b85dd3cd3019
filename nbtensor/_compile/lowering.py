"""Lowering a fusion group to the scalar values of a loop nest.

Views, broadcasts and gathers become index arithmetic. `_kernels/*/nest.py` then writes the nest as source.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeAlias

from nbtensor._base.dtypes import DType, int64
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._graph.builder import MAX_CONSTANT_FOLDED
from nbtensor._graph.symbols import Kind, ScalarLoopBody, Symbol
from nbtensor._kernels.scalar.nest import (
    Computed,
    Final,
    Literal,
    Load,
    Memory,
    NestValue,
    Output,
    Place,
    Repeat,
    Total,
)
from nbtensor._kernels.scalar.program import ScalarStep

# An affine index along one axis: a constant, and multiples of the nest's axes or of computed values.
AffineIndex: TypeAlias = tuple[int, tuple[tuple[Any, int], ...]]
Index: TypeAlias = tuple[AffineIndex, ...]
# Lowers one symbol without recursion: it yields each operand, and is sent that operand's value.
SymbolLowering: TypeAlias = Generator[tuple[Symbol, Index], Any, NestValue]

ZERO: AffineIndex = (0, ())
# These numbers are written into the code. Others are loaded, so that one compiled kernel serves any value.
LITERALS = (0, 1, -1, 2, 0.5)


class Lowering:
    """Lowers symbols that share the loops over `space`. Those that have `memories` are loaded from there.

    A view may have a memory of its own. An output may read an earlier one only at the element being stored.
    """

    def __init__(self, space: Shape, memories: Mapping[Symbol, Memory]) -> None:
        self.sizes, self.space, self._memories = dict(enumerate(space)), range(len(space)), memories
        # Every value so far, by its operands, so that equal ones are shared.
        self._values: dict[Any, Any] = {}
        self._output_values: dict[Memory, NestValue] = {}  # the value that this kernel stores in each output
        self._marks = itertools.count(-1, -1)  # a pseudo-axis for each while loop, for its variables

    def output(self, x: Symbol, memory: Memory) -> Output:
        """Return the output that computes `x` and stores it in `memory`."""
        if x.kind is Kind.WRITE:
            return self._write_output(x, memory)
        source = x.inputs[0] if x.kind is Kind.FOLD else x
        index = self._whole(source.shape)
        value = self._value(source, index, is_root=source is x)
        place = _place(memory, Window.whole(x.shape), _broadcast(index, x.shape))
        self._output_values[memory] = value
        return Output(value, place, x.detail[0] if x.kind is Kind.FOLD else None)

    def _write_output(self, x: Symbol, memory: Memory) -> Output:
        (window, axis, adds), (_, values, *indices) = x.detail, x.inputs
        index = self._whole(values.shape)
        stop = len(index) - (len(window.shape) - axis - len(indices))
        picks = [(0, ((self._value(k, _broadcast(index[axis:stop], k.shape)), 1),)) for k in indices]
        place = _place(memory, window, (*index[:axis], *picks, *index[stop:]), keeps_picks=True)
        # An axis along which the indices are constant must still run in order, so it is marked as indexed.
        steady = (
            sorted({own for _, terms in index[axis:stop] for own, _ in terms} - place.axes) if picks else []
        )
        counters = [(self._load(Place(None, 0, ((own, 1),)), int64), 0) for own in steady]
        place = place._replace(picks=(*place.picks, *counters))
        return Output(self._value(values, index), place, "add" if adds else None)

    def _whole(self, shape: Shape) -> Index:
        """Return the index that visits all of `shape`, with a loop for each axis whose size is not 1."""
        axes = iter(self.space)
        return tuple(ZERO if size == 1 else (0, ((next(axes), 1),)) for size in shape)

    def _value(self, x: Symbol, index: Index, is_root: bool = False) -> NestValue:
        """Return the scalar value of `x` at `index`. A stack of generators avoids deep recursion."""
        pending, value = [((x, index), self._define(x, index, is_root))], None
        while pending:
            try:
                use = pending[-1][1].send(value)
            except StopIteration as end:
                value = self._values[pending.pop()[0]] = end.value
                continue
            if (value := None if use[0] in self._memories else self._values.get(use)) is None:
                pending.append((use, self._define(*use, False)))
        return value  # type: ignore[return-value]

    def _define(self, x: Symbol, index: Index, is_root: bool) -> SymbolLowering:
        base, window = (x.inputs[0], x.detail) if x.kind is Kind.VIEW else (x, Window.whole(x.shape))
        if base.kind is Kind.CONSTANT and base.dtype == x.dtype and (literal := literal_of(base)):
            return self._values.setdefault((x.dtype, literal), Literal(x.dtype, frozenset(), literal))
        if not is_root and (memory := self._memories.get(x) or self._memories.get(base)):
            return self._output_values.get(memory) or self._load(_place(memory, window, index), x.dtype)
        if x.kind is Kind.VIEW:
            # This view has coordinates, since `StoragePlan` stores the base of any that has none.
            start, steps = window.coordinates(base.shape) or ((), ())
            moved = [_sum(start[k], index, [step[k] for step in steps]) for k in range(len(start))]
            return (yield base, tuple(moved))
        if x.kind is Kind.IOTA:
            return self._load(_place(None, window, index), int64)
        if x.kind is Kind.FOLD:
            return (yield from self._total(x, index))
        if x.kind is Kind.GATHER:
            (source, *indices), axis, picks = x.inputs, x.detail, []
            stop = len(index) - (len(source.shape) - axis - len(indices))
            for k in indices:
                picks.append((0, (((yield k, _broadcast(index[axis:stop], k.shape)), 1),)))
            return (yield source, _broadcast((*index[:axis], *picks, *index[stop:]), source.shape))
        operands = []
        for source in x.inputs:
            operands.append((yield source, _broadcast(index, source.shape)))
        if x.kind is Kind.MAP:
            return self._step(x.detail, operands)
        return self._final(x.detail[0], operands, x.detail[1])

    def _load(self, place: Place, dtype: DType) -> NestValue:
        return self._values.setdefault((place, dtype), Load(dtype, place.axes, place))

    def _total(self, x: Symbol, index: Index) -> SymbolLowering:
        """Lower a reduction to an inner loop over new axes."""
        terms, over = list(index), []
        for axis in x.detail[1]:
            if (size := x.inputs[0].shape[axis]) > 1:
                over.append(new := len(self.sizes))
                self.sizes[new], terms[axis] = size, (0, ((new, 1),))
        term = yield x.inputs[0], tuple(terms)
        return Total(x.dtype, term.axes.difference(over), term, x.detail[0], tuple(over))

    def _step(self, step: ScalarStep, operands: Sequence[NestValue]) -> NestValue:
        arguments = tuple([operands[k] for k in step.registers])
        if step.expression == "x" and step.operand_dtypes == (step.dtype,) == (arguments[0].dtype,):
            return arguments[0]
        return self._values.setdefault(
            (step, *arguments), Computed(step.dtype, _axes_of(arguments), step, arguments)
        )

    def _final(self, body: ScalarLoopBody, operands: Sequence[NestValue], number: int) -> NestValue:
        """Return the final value of variable `number` in an elementwise while loop."""
        if (key := (body, *operands)) not in self._values:
            mark, count = next(self._marks), len(body.nexts)
            carried = [NestValue(x.dtype, _axes_of(operands) | {mark}) for x in operands[:count]]
            registers = [*carried, *operands[count:]]
            for equation in body.equations:
                arguments = [registers[k] for k in equation.registers]
                if isinstance(inner := equation.detail, ScalarLoopBody):
                    registers += [self._final(inner, arguments, k) for k in range(len(inner.nexts))]
                else:
                    registers.append(self._step(inner, arguments))
            self._values[key] = Repeat(
                mark, carried, list(operands[:count]), [registers[k] for k in body.nexts]
            )
        repeat = self._values[key]
        first = repeat.carried[number]
        return repeat.finals.setdefault(number, Final(first.dtype, first.axes - {repeat.mark}, repeat))


def is_literal(number: complex) -> bool:
    return type(number) is not complex and number in LITERALS and repr(number) != "-0.0"


def literal_of(constant: Symbol) -> str | None:
    """Return source for a constant whose elements all equal one of `LITERALS`, or else None."""
    if not 0 < constant.size <= MAX_CONSTANT_FOLDED:
        return None
    data, number = constant.detail.tobytes(), constant.detail.item(0)
    is_uniform = is_literal(number) and data == data[: constant.dtype.itemsize] * constant.size
    return str(number) if is_uniform else None


def _sum(start: int, index: Sequence[AffineIndex], factors: Sequence[int]) -> AffineIndex:
    """Return the affine index `start + sum(index[k] * factors[k])`."""
    terms: dict[Any, int] = {}
    for (constant, summands), factor in zip(index, factors, strict=True):
        if factor:
            start += constant * factor
            for term, count in summands:
                terms[term] = terms.get(term, 0) + count * factor
    return start, tuple(pair for pair in terms.items() if pair[1])


def _place(
    memory: Memory | None, window: Window, index: Sequence[AffineIndex], keeps_picks: bool = False
) -> Place:
    """Return where `index` falls in `memory`. `keeps_picks` keeps computed indices whose stride is 0."""
    offset, terms = _sum(window.offset, index, window.strides)
    strides = sorted(pair for pair in terms if type(pair[0]) is int)
    picks = {term: 0 for _, own in index for term, _ in own if type(term) is not int} if keeps_picks else {}
    picks |= {term: stride for term, stride in terms if type(term) is not int}
    return Place(memory, offset, tuple(strides), tuple(picks.items()))


def _broadcast(index: Sequence[AffineIndex], shape: Shape) -> Index:
    """Return the index into an operand of `shape`, which is broadcast to the shape that `index` is for."""
    if len(index) == len(shape) and 1 not in shape:
        return tuple(index)
    return tuple(
        [
            ZERO if size == 1 else position
            for size, position in zip(shape, index[len(index) - len(shape) :], strict=True)
        ]
    )


def _axes_of(values: Sequence[NestValue]) -> frozenset[int]:
    return frozenset().union(*[value.axes for value in values])
