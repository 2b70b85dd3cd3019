"""A fused kernel as a target-independent loop nest: a graph of scalar values over numbered axes.

Sizes, strides and offsets are not part of its code, except for axes so short that they are unrolled.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType
from nbtensor._base.graphs import topological_order
from nbtensor._kernels.scalar.cost import Cost, expression_cost
from nbtensor._kernels.scalar.program import ScalarStep

COSTLY_STEP = 12  # the cost of a division or a transcendental function, in cheap steps
ASSUMED_ITERATIONS = 8  # of a `Repeat`, whose real count is known only at run time


def is_transcendental(step: ScalarStep) -> bool:
    return expression_cost(step.expression).level is Cost.TRANSCENDENTAL


def cost_of(step: ScalarStep) -> int:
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
    """An address: `offset` into `memory`, plus a stride for each axis and each gather index in `picks`."""

    memory: Any
    offset: int
    strides: tuple[tuple[int, int], ...]
    picks: tuple[tuple[NestValue, int], ...] = ()

    def stride(self, axis: int | None) -> int:
        return next((stride for own, stride in self.strides if own == axis), 0)

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, _ in self.strides).union(*(value.axes for value, _ in self.picks))


@dataclass(eq=False)
class NestValue:
    """A scalar that varies along `axes`. Each enclosing `Repeat` counts as an axis with a negative number."""

    dtype: DType
    axes: frozenset[int]

    def sources(self) -> Sequence[NestValue]:
        return ()


@dataclass(eq=False)
class Literal(NestValue):
    number: str  # as source code


@dataclass(eq=False)
class Load(NestValue):
    """The element at a place. If the place has no memory, the value is the element's position instead."""

    place: Place

    def sources(self) -> Sequence[NestValue]:
        return [value for value, _ in self.place.picks]


@dataclass(eq=False)
class Computed(NestValue):
    """The result of a scalar step on other values."""

    step: ScalarStep
    operands: tuple[NestValue, ...]

    def sources(self) -> Sequence[NestValue]:
        return self.operands


@dataclass(eq=False)
class Total(NestValue):
    """The reduction of `term` along the axes `over`. `combine` is "add", "multiply" or "max"."""

    term: NestValue
    combine: str
    over: tuple[int, ...]

    def sources(self) -> Sequence[NestValue]:
        return [self.term]


@dataclass(eq=False)
class Repeat:
    """A while loop. `carried` start as `firsts`, and become `nexts` while the first of them is true."""

    mark: int  # its negative number among the axes of the values in its body
    carried: list[NestValue]
    firsts: list[NestValue]
    nexts: list[NestValue]
    finals: dict[int, NestValue] = field(default_factory=dict)  # only those that are used


@dataclass(eq=False)
class Final(NestValue):
    """A carried value of a `Repeat`, after the loop has ended."""

    repeat: Repeat

    def sources(self) -> Sequence[NestValue]:
        return [*self.repeat.firsts, *self.repeat.nexts]


class Output(NamedTuple):
    """A store. With `combine`, it reduces over the axes that `place` lacks, or with picks, scatter-adds."""

    value: NestValue
    place: Place
    combine: str | None = None

    @property
    def is_folded(self) -> bool:
        """Whether the output is a reduction, and not a plain store or a scatter-add."""
        return self.combine is not None and not self.place.picks


class Nest:
    """A loop nest. `space` has the axes that the outputs share, outermost first. Others belong to a `Total`.

    Neighbouring axes are coalesced if every access is contiguous across them: the inner one gets the length
    of both, and the outer is left with no size.
    """

    is_repeated = False  # whether a loop around the kernel launches it many times
    is_in_place = True  # False once it is known that no output shares memory with a load

    def __init__(self, sizes: dict[int, int], space: Sequence[int], outputs: Sequence[Output]) -> None:
        self.sizes, self.outputs = dict(sizes), list(outputs)
        roots = [x for out in outputs for x in (out.value, *(value for value, _ in out.place.picks))]
        self.values = topological_order(roots, lambda value: value.sources())
        self.loads = [value for value in self.values if isinstance(value, Load)]
        self.space = self._coalesce(space)
        self.over = {x: self._coalesce(x.over) for x in self.values if isinstance(x, Total)}

    def _coalesce(self, axes: Sequence[int]) -> list[int]:
        places = [load.place for load in self.loads] + [out.place for out in self.outputs]
        kept: list[int] = []
        for axis in axes:
            if kept and all(x.stride(kept[-1]) == x.stride(axis) * self.sizes[axis] for x in places):
                self.sizes[axis] *= self.sizes.pop(kept.pop())
            kept.append(axis)
        return kept

    def size_of(self, axes: Iterable[int]) -> int:
        return math.prod([self.sizes.get(axis, 1) for axis in axes])

    def work(self) -> int:
        """Estimate the running time, in cheap steps on one element."""
        costs = [(x.axes, cost_of(x.step) if isinstance(x, Computed) else 2) for x in self.values]
        costs += [(frozenset(self.space), 2)] * len(self.outputs)
        total = 0
        for axes, cost in costs:
            is_in_repeat = min(axes, default=0) < 0
            total += cost * self.size_of(axes) * (ASSUMED_ITERATIONS if is_in_repeat else 1)
        return total


class Launch(NamedTuple):
    """The body of a kernel, and the integer arguments that it reads as `words`.

    A word that is a `Memory` stands for its address. `tasks` counts the CPU's tasks, or a GPU's blocks.
    """

    source: str
    words: list[Any]
    tasks: int
    calls_blas: bool = False
    threads: int = 0  # the limit on threads, if the kernel has scratch memory for each
