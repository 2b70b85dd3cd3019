"""A fused kernel before it has a target: scalar values over numbered axes, which become nested loops.

Sizes, strides and offsets are not part of its code, but for axes so short that they are unrolled.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType
from nbtensor._base.graphs import ordered
from nbtensor._kernels.scalar.cost import Cost, expression_cost
from nbtensor._kernels.scalar.program import Step

COSTLY_STEP = 12  # the cost of a division or a transcendental function, in cheap steps
ASSUMED_ITERATIONS = 8  # of a `Repeat`, whose real count is known only at run time


def is_transcendental(step: Step) -> bool:
    return expression_cost(step.expression).level is Cost.TRANSCENDENTAL


def cost_of(step: Step) -> int:
    """Estimate the time of a step, in cheap steps. A plain conversion is free."""
    if step.expression == "x":
        return 0
    cost = expression_cost(step.expression)
    return COSTLY_STEP if cost.divides or cost.level is Cost.TRANSCENDENTAL else 1


@dataclass(eq=False, slots=True)
class Memory:
    """A buffer of a compiled program, before it has an address."""

    nbytes: int
    device: str
    is_aligned: bool = True  # to a cache line
    constant: Any = None  # the array that it holds, if it is never written


class Place(NamedTuple):
    """The element of `memory` at `offset`, plus a stride for each step along an axis or by a picked index."""

    memory: Any
    offset: int
    strides: tuple[tuple[int, int], ...]
    picks: tuple[tuple[Value, int], ...] = ()

    def stride(self, axis: int | None) -> int:
        return next((stride for own, stride in self.strides if own == axis), 0)

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, _ in self.strides).union(*(value.axes for value, _ in self.picks))


@dataclass(eq=False)
class Value:
    """It varies along `axes`, among which is a negative number for each `Repeat` that it is within."""

    dtype: DType
    axes: frozenset[int]

    def sources(self) -> Sequence[Value]:
        return ()


@dataclass(eq=False)
class Literal(Value):
    number: str


@dataclass(eq=False)
class Load(Value):
    """With no memory, it is the element's position."""

    place: Place

    def sources(self) -> Sequence[Value]:
        return [value for value, _ in self.place.picks]


@dataclass(eq=False)
class Computed(Value):
    step: Step
    operands: tuple[Value, ...]

    def sources(self) -> Sequence[Value]:
        return self.operands


@dataclass(eq=False)
class Total(Value):
    """The "add", "multiply" or "max" of a term over more axes."""

    term: Value
    combine: str
    over: tuple[int, ...]

    def sources(self) -> Sequence[Value]:
        return [self.term]


@dataclass(eq=False)
class Repeat:
    """While the first of `carried` is true, they all take the values of `nexts`."""

    mark: int
    carried: list[Value]
    firsts: list[Value]
    nexts: list[Value]
    finals: dict[int, Value] = field(default_factory=dict)  # those that are used


@dataclass(eq=False)
class Final(Value):
    repeat: Repeat

    def sources(self) -> Sequence[Value]:
        return [*self.repeat.firsts, *self.repeat.nexts]


class Output(NamedTuple):
    """With `combine`, the value is folded over the axes that `place` lacks, or with picks, added there."""

    value: Value
    place: Place
    combine: str | None = None

    @property
    def is_folded(self) -> bool:
        return self.combine is not None and not self.place.picks


class Nest:
    """`space` are the loops that the outputs share, outermost first. Other axes belong to a `Total`.

    Neighbouring axes that every access crosses in even steps are merged: the inner one gets the length of
    both, and the outer is left with no size.
    """

    is_repeated = False  # by a loop around it
    is_in_place = True  # unless it is known that no output is in memory that it reads

    def __init__(self, sizes: dict[int, int], space: Sequence[int], outputs: Sequence[Output]) -> None:
        self.sizes, self.outputs = dict(sizes), list(outputs)
        roots = [x for out in outputs for x in (out.value, *(value for value, _ in out.place.picks))]
        self.values = ordered(roots, lambda value: value.sources())
        self.loads = [value for value in self.values if isinstance(value, Load)]
        self.space = self._merged(space)
        self.over = {x: self._merged(x.over) for x in self.values if isinstance(x, Total)}

    def _merged(self, axes: Sequence[int]) -> list[int]:
        places, kept = [x.place for x in (*self.loads, *self.outputs)], list[int]()  # type: ignore[attr-defined]
        for axis in axes:
            if kept and all(x.stride(kept[-1]) == x.stride(axis) * self.sizes[axis] for x in places):
                self.sizes[axis] *= self.sizes.pop(kept.pop())
            kept.append(axis)
        return kept

    def size_of(self, axes: Iterable[int]) -> int:
        return math.prod([self.sizes.get(axis, 1) for axis in axes])

    def work(self) -> int:
        """A guess at the time, in cheap steps on one element."""
        costs = [(x.axes, cost_of(x.step) if isinstance(x, Computed) else 2) for x in self.values]
        costs += [(frozenset(self.space), 2)] * len(self.outputs)
        return sum(
            cost * self.size_of(axes) * ASSUMED_ITERATIONS ** (min(axes, default=0) < 0)
            for axes, cost in costs
        )


class Launch(NamedTuple):
    """The body of a kernel, and the numbers that it reads as `words`.

    A word that is a memory stands for its address. `tasks` are the CPU's tasks, or a GPU's blocks.
    """

    source: str
    words: list[Any]
    tasks: int
    calls_blas: bool = False
    threads: int = 0  # the most that may share its tasks, if it has scratch memory for each
