"""Ops that have not run yet. Symbols hold no values, so kernels and traces can keep them."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.graphs import ordered
from nbtensor._base.shapes import Shape
from nbtensor._core.primitive import Primitive


class Kind(enum.Enum):
    """Each has its own `detail`."""

    LEAF = enum.auto()  # a tensor that exists
    MAP = enum.auto()  # an elementwise op, with its `Step`
    FOLD = enum.auto()  # a reduction, with its `Fold`, its axes, and whether they stay
    VIEW = enum.auto()  # for each axis of the input, the one that it becomes, or None for a size of 1
    CARRIED = enum.auto()  # a variable of a loop, at the start of a turn
    FINAL = enum.auto()  # such a variable after the last turn: the `Loop`, and its number


@dataclass(eq=False, slots=True)
class Symbol:
    kind: Kind
    shape: Shape
    dtype: DType
    device: str
    inputs: tuple[Symbol, ...] = ()
    detail: Any = None
    primitive: Primitive | None = None
    options: dict[str, Any] = field(default_factory=dict)
    records: bool = True  # whether gradients pass through it
    room: int = 1  # the elements of the largest tensor that it comes from
    within: frozenset[object] = frozenset()  # the loops whose variables it depends on

    def __post_init__(self) -> None:
        for source in self.inputs:
            self.room, self.within = max(self.room, source.room), self.within | source.within

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_blown_up(self) -> bool:
        """Whether broadcasting has made it larger than anything that it comes from."""
        return self.size > self.room

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else "loop" if self.kind is Kind.FINAL else ""

    def carriers(self) -> list[int]:
        """The positions of the inputs that its gradient reaches."""
        if not (self.records and dtypes.is_float(self.dtype)):
            return []
        rules = self.primitive.rules if self.primitive else None
        return [
            k for k, x in enumerate(self.inputs) if dtypes.is_float(x.dtype) and (rules is None or rules[k])
        ]


@dataclass(eq=False)
class Loop:
    """For each element, while the first of `carried` is true, they all take the values of `nexts`."""

    token: object  # which is `within` the carried symbols
    carried: list[Symbol]
    firsts: list[Symbol]
    nexts: list[Symbol]

    @functools.cached_property
    def _symbols(self) -> list[Symbol]:
        return ordered(self.nexts, lambda x: x.inputs if self.token in x.within else ())

    @functools.cached_property
    def body(self) -> list[Symbol]:
        return [x for x in self._symbols if self.token in x.within and x.kind is not Kind.CARRIED]

    @functools.cached_property
    def inputs(self) -> tuple[Symbol, ...]:
        """The first values, and what the body takes from outside."""
        return tuple(dict.fromkeys([*self.firsts, *(x for x in self._symbols if self.token not in x.within)]))

    @functools.cached_property
    def structure(self) -> Hashable:
        return structure_of([*self.inputs, *self.carried], self.body, [*self.firsts, *self.nexts])

    def finals(self, records: bool) -> list[Symbol]:
        return [
            Symbol(Kind.FINAL, x.shape, x.dtype, x.device, self.inputs, (self, k), records=records)
            for k, x in enumerate(self.carried)
        ]


def structure_of(given: Sequence[Symbol], computed: Sequence[Symbol], results: Sequence[Symbol]) -> Hashable:
    """What is equal for graphs that compute the same."""
    numbers: dict[object, int] = {x: k for k, x in enumerate([*given, *computed])}

    def detail(x: Symbol) -> Hashable:
        if x.kind is not Kind.FINAL:
            return x.detail
        return x.detail[0].structure, numbers.setdefault(x.detail[0], len(numbers)), x.detail[1]

    steps = [
        (x.primitive, detail(x), x.shape, x.records, x.room, *map(numbers.get, x.inputs)) for x in computed
    ]
    return *[(x.shape, x.dtype, x.device) for x in given], *steps, *map(numbers.get, results)


def reached(output: Symbol, given: Collection[Symbol]) -> list[Symbol]:
    """What the gradient of `output` reaches, as far back as those `given`, with inputs first."""
    return ordered([output], lambda x: () if x in given else [x.inputs[k] for k in x.carriers()])
