"""A fused kernel before it has a target: scalar values over numbered axes, which become nested loops.

Sizes are not part of its code. Each array reaches the kernel dense, in the order of its `layout`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from nbtensor._base.dtypes import DType
from nbtensor._kernels.scalar.program import Step

Group: TypeAlias = tuple[int, ...]  # neighbouring axes that every array has or lacks together: one loop

FOLLOWERS = 1 << 20  # the axes of a group but its first are numbered from here, and the loops from 0

_COSTLY = re.compile(r"/|\*\*|exp|log|sin|cos|tan|sqrt|cbrt|erf|gamma|hypot|sigmoid|normal|divmod|power")


def is_costly(step: Step) -> bool:
    """Whether it takes longer to compute again than to read back."""
    return _COSTLY.search(step.expression) is not None


@dataclass(eq=False)
class Value:
    """It varies along `axes`, among which is a negative number for each `Repeat` that it is within."""

    dtype: DType
    axes: frozenset[int]


@dataclass(eq=False)
class Load(Value):
    source: int  # among the kernel's inputs
    index: tuple[int | None, ...]  # the axis that runs along each of its own


@dataclass(eq=False)
class Computed(Value):
    step: Step
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Total(Value):
    """The "add" or "max" of a term over more axes."""

    term: Value
    combine: str
    over: tuple[int, ...]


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


class Output(NamedTuple):
    """With `combine`, the value is folded over the nest's other axes, perhaps in several segments."""

    value: Value
    kept: tuple[int, ...]
    combine: str | None


class Nest(NamedTuple):
    """`space` are the loops that the outputs share, outermost first. Other axes belong to a `Total`."""

    sizes: dict[int, int]
    space: list[Group]
    loads: list[Load]
    outputs: list[Output]
    repeats: bool

    def size_of(self, group: Sequence[int]) -> int:
        return math.prod([self.sizes[axis] for axis in group])

    def loops(self) -> list[int]:
        """The length of each."""
        groups = {group[0]: group for group in self.space}
        return [self.size_of(groups.get(axis, (axis,))) for axis in sorted(self.sizes) if axis < FOLLOWERS]

    def layout(self, axes: Sequence[int | None], last: Group = ()) -> list[Group]:
        """The loops of an array that has these axes, in its own order, but for `last`."""
        groups = {axis: group for group in self.space for axis in group}
        own = dict.fromkeys(groups.get(axis, (axis,)) for axis in axes if axis is not None)
        return sorted(own, key=lambda group: group == last)

    def arranger(self, load: Load, last: Group = ()) -> tuple[tuple[Any, ...], list[int]]:
        """The key and then the order of axes that give its array that layout."""
        own = [axis for axis in load.index if axis is not None]
        key = (*(0 if axis is None else slice(None) for axis in load.index), ...)
        return key, [own.index(axis) for group in self.layout(own, last) for axis in group]
