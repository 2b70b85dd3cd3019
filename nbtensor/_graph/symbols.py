"""The graph: each symbol is one value, defined once, with a shape and a dtype. Writes make new values."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window


class Kind(enum.Enum):
    """Each has its own `detail`. All but a view are dense, in C order."""

    INPUT = enum.auto()  # the memory of an argument from its lowest element to its highest, as a vector
    PARAMETER = enum.auto()  # of a function within the graph, such as the body of a loop
    CONSTANT = enum.auto()  # with its array, on the host
    EMPTY = enum.auto()  # whose elements are not set
    IOTA = enum.auto()  # the position of each element
    VIEW = enum.auto()  # of a dense symbol, through a `Window`
    MAP = enum.auto()  # a scalar `Step` over broadcast inputs
    FOLD = enum.auto()  # "add", "multiply" or "max", and the axes, which stay with size 1
    GATHER = enum.auto()  # the first axis that its indices, which are within range, pick from
    LOOP = enum.auto()  # a scalar loop over broadcast inputs: its `LoopBody`, and which variable this is
    WRITE = enum.auto()  # a dense symbol, with values put where its `Write` and its indices say
    MATMUL = enum.auto()
    CALL = enum.auto()  # a `Call` of the library, or of a `Loop`
    RESULT = enum.auto()  # of a call, by number

    __hash__ = object.__hash__  # that of an enum is written in Python


class Write(NamedTuple):
    window: Any
    axis: int  # of the window, from which the indices pick
    adds: bool


class Call(NamedTuple):
    """`function` is a `Loop`, or takes an array for each input. With `is_check`, the first must be true."""

    function: Any
    has_effect: bool  # so it is never dropped, repeated or reordered
    may_raise: bool
    is_check: bool = False
    op: str = ""  # the name of the primitive whose `forward` it is
    stacks: bool = False  # as for a `Primitive`
    batching: Any = None  # likewise
    is_unbatched: bool = False  # so `vmap` has put it into a loop over the examples
    is_undo: bool = False  # a write, and so is made only if a later step raises


@dataclass(eq=False)
class BodyScope:
    """The tracing of a function within the graph. What depends on its parameters cannot outlive it."""

    op: str
    depth: int
    start: int  # the symbols that it makes have higher numbers
    effects: list[Symbol] = field(default_factory=list)
    is_closed: bool = False

    def escape(self) -> RuntimeError:
        return RuntimeError(
            f"{self.op}: a tensor from within its function was used outside; return it instead"
        )


@dataclass(eq=False, frozen=True)
class Loop:
    """While the first of `parameters` is true, as many of them as there are `nexts` take those values.

    The others stay as they are. A call of it has an input for each, and a result for each that changes.
    """

    parameters: tuple[Symbol, ...]
    nexts: tuple[Symbol, ...]
    effects: tuple[Symbol, ...]

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        return ancestors([*self.nexts, *self.effects], set(self.parameters).__contains__)


class Equation(NamedTuple):
    """An op within a loop. `detail` is its scalar `Step`, or the body of an inner loop."""

    primitive: Any
    options: dict[str, Any]
    registers: tuple[int, ...]
    detail: Any


@dataclass(eq=False, frozen=True)
class LoopBody:
    """While the first variable is true, they all take the values in the registers `nexts`.

    The registers are the variables, then the loop's other inputs, then the results of each equation.
    """

    equations: tuple[Equation, ...]
    nexts: tuple[int, ...]


@dataclass(eq=False, init=False, slots=True)
class Symbol:
    kind: Kind
    shape: Shape
    dtype: DType
    device: str
    inputs: tuple[Symbol, ...]
    detail: Any
    name: str  # of the op that it comes from
    number: int  # which rises in the order of the program
    size: int = field(init=False)
    source_size: int = field(
        init=False
    )  # the elements of the largest array in memory that it is computed from
    scope: BodyScope | None = None  # the innermost that it depends on

    def __init__(
        self, kind: Kind, shape: Shape, dtype: DType, device: str, inputs: tuple[Symbol, ...], detail: Any,
        name: str, number: int, scope: BodyScope | None = None,
    ) -> None:  # fmt: skip
        source_size = 0 if inputs else 1
        for x in inputs:
            if x.source_size > source_size:
                source_size = x.source_size
            if x.scope is not None and (scope is None or x.scope.depth > scope.depth):
                scope = x.scope
        self.kind, self.shape, self.dtype = kind, shape, dtype
        self.device, self.inputs, self.detail = device, inputs, detail
        self.name, self.number, self.scope = name, number, scope
        self.size = size = math.prod(shape)
        self.source_size = source_size if kind in _WITHOUT_MEMORY else size

    @property
    def is_expanded(self) -> bool:
        """Whether broadcasting has made it larger than any array that it comes from."""
        return self.size > self.source_size > 1


FUSIBLE = frozenset({Kind.IOTA, Kind.MAP, Kind.FOLD, Kind.GATHER, Kind.LOOP})  # which need no memory
_WITHOUT_MEMORY = FUSIBLE | {Kind.VIEW}
UNOWNED = (Kind.INPUT, Kind.CONSTANT, Kind.VIEW)  # kinds whose memory a program may not overwrite or return


def base_of(x: Symbol) -> Symbol:
    return x.inputs[0] if x.kind is Kind.VIEW else x


def window_of(x: Symbol) -> Window:
    """Return the window through which `x` reads the memory of `base_of(x)`."""
    return x.detail if x.kind is Kind.VIEW else Window.whole(x.shape)


def loop_of(x: Symbol) -> Loop | None:
    return x.detail.function if x.kind is Kind.CALL and isinstance(x.detail.function, Loop) else None


def changes_state(effect: Symbol) -> bool:
    """Whether this call changes something, as a random draw does, and is no mere check."""
    loop = loop_of(effect)
    return any(map(changes_state, loop.effects)) if loop else not effect.detail.is_check


def ancestors(roots: Iterable[Symbol], stop: Callable[[Symbol], bool] | None = None) -> list[Symbol]:
    """`roots` and what they are computed from, but nothing behind where to `stop`, in the program's order."""
    found = list(seen := dict.fromkeys(roots))
    for symbol in found:  # which grows meanwhile
        for source in () if stop and stop(symbol) else symbol.inputs:
            if source not in seen:
                seen[source] = None
                found.append(source)
    return sorted(found, key=operator.attrgetter("number"))


def listing(symbols: Sequence[Symbol], results: Sequence[Symbol]) -> str:
    """The graph as text, with a line for each symbol."""
    return "\n".join(_lines(symbols, results, {}, itertools.count(), "return"))


def _lines(
    symbols: Sequence[Symbol],
    results: Sequence[Symbol],
    names: dict[Symbol, str],
    numbers: Iterator[int],
    end: str,
) -> list[str]:
    """Within a loop, each parameter has the name of its first value."""
    lines = []
    for x in (x for x in symbols if x not in names):
        names[x] = f"%{next(numbers)}"
        parts = [names[source] for source in x.inputs]
        if x.kind is Kind.CONSTANT and x.size == 1:
            parts.append(str(x.detail.reshape(())))
        elif x.kind in (Kind.VIEW, Kind.WRITE):
            window = x.detail if x.kind is Kind.VIEW else x.detail.window
            parts += [f"offset={window.offset}", f"strides={window.strides}"]
        elif x.kind is Kind.FOLD:
            parts += [x.detail[0], f"axes={x.detail[1]}"]
        head = "" if x.kind is Kind.CALL else f": {_type(x.dtype)}{list(x.shape)}"
        op = x.kind.name.lower()
        if x.kind in (Kind.MAP, Kind.CALL):
            op += f"[{x.name}]"
        lines.append(f"{names[x]}{head} = {op}({', '.join(parts)})")
        if (loop := loop_of(x)) is not None:
            own = dict(zip(loop.parameters, parts, strict=True))
            lines += [f"    {line}" for line in _lines(loop.symbols, loop.nexts, own, numbers, "next")]
    return [*lines, f"{end} {', '.join(names[x] for x in results)}".rstrip()]


def _type(dtype: DType) -> str:
    return "bool" if dtype == dtypes.bool_ else dtype.name
