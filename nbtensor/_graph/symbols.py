"""The graph, in SSA form: each symbol is one value with a shape and a dtype, and is defined once.

A write does not change a symbol, but makes a new one. The scheduler later decides which writes are in place.
"""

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
    """The operation that defines a symbol. Each comment says what the symbol's `detail` holds, if anything.

    Every kind but `VIEW` is dense, in C order.
    """

    INPUT = enum.auto()  # A caller's memory, from its lowest element to its highest, as a vector.
    PARAMETER = enum.auto()  # A parameter of a traced body, such as that of a loop.
    CONSTANT = enum.auto()  # The detail is its array, on the host.
    EMPTY = enum.auto()  # Uninitialized elements.
    IOTA = enum.auto()  # Each element is its own flat index.
    VIEW = enum.auto()  # A strided view of a dense symbol. The detail is a `Window`.
    MAP = enum.auto()  # An elementwise op on broadcast inputs. The detail is a `ScalarStep`.
    FOLD = enum.auto()  # A reduction. The detail is "add", "multiply" or "max", and the axes, which are kept.
    GATHER = enum.auto()  # Indexing by arrays of in-bounds indices. The detail is the first indexed axis.
    # One result of an elementwise loop. The detail is the loop's body and the result's number.
    LOOP = enum.auto()
    WRITE = enum.auto()  # A dense base with some elements replaced or added to. The detail is a `Write`.
    # A batched matrix product of operands with contiguous rows or columns, which may be half floats.
    MATMUL = enum.auto()
    CALL = enum.auto()  # A call of a library kernel, or of a `Loop`. The detail is a `Call`.
    RESULT = enum.auto()  # One result of a `CALL`. The detail is the result's number.

    __hash__ = object.__hash__  # Enum's own hash is written in Python, and so is slow


class Write(NamedTuple):
    """Where a `WRITE` puts its values. The symbol's inputs are the base, the values, and any indices."""

    window: Window
    axis: int  # the first axis of the window that the indices apply to
    adds: bool  # whether the values are added, as in a scatter-add


class Call(NamedTuple):
    """An opaque call. `function` is a `Loop`, or takes a real array for each input and returns new arrays."""

    function: Any
    has_effect: bool  # if so, it is never dropped, repeated or reordered
    may_raise: bool
    is_check: bool = False  # runs only if its first input is true, and then raises, given the others
    op: str = ""  # the name of the primitive whose `forward` it is
    stacks: bool = False  # whether it accepts leading batch axes; see `Primitive`
    batching: Any = None  # its batching rule; see `Primitive`
    is_unbatched: bool = False  # whether `vmap` had to put it in a loop over the examples
    is_undo: bool = False  # reverts a write, and runs only if a later step raises


@dataclass(eq=False)
class BodyScope:
    """The tracing of one body within the graph. Symbols that depend on its parameters cannot outlive it."""

    op: str
    depth: int
    start: int  # the symbols that are made within it have higher numbers
    effects: list[Symbol] = field(default_factory=list)
    is_closed: bool = False

    def escape(self) -> RuntimeError:
        """Return the error for a tracer that has leaked out of this body."""
        return RuntimeError(
            f"{self.op}: a tensor from within its function was used outside; return it instead"
        )


@dataclass(eq=False, frozen=True)
class Loop:
    """A while loop, which runs for as long as its first parameter is true.

    The first `len(nexts)` parameters are the carry, and take the values of `nexts` after each iteration. The
    others are loop invariants. A `CALL` of the loop has an input for each parameter, and a result for each
    carried one.
    """

    parameters: tuple[Symbol, ...]
    nexts: tuple[Symbol, ...]
    effects: tuple[Symbol, ...]

    @functools.cached_property
    def symbols(self) -> list[Symbol]:
        return ancestors([*self.nexts, *self.effects], set(self.parameters).__contains__)


class Equation(NamedTuple):
    """An op within an elementwise loop. `detail` is its `ScalarStep`, or the body of an inner loop."""

    primitive: Any
    options: dict[str, Any]
    registers: tuple[int, ...]
    detail: Any


@dataclass(eq=False, frozen=True)
class ScalarLoopBody:
    """The scalar while loop that a `LOOP` symbol runs for each element, as `nbt.elementwise` needs.

    While the first variable is true, the variables take the values in the registers `nexts`. The registers
    are the variables, then the loop's other inputs, then the results of each equation.
    """

    equations: tuple[Equation, ...]
    nexts: tuple[int, ...]


@dataclass(eq=False, init=False, slots=True)
class Symbol:
    """One value of the graph, and the operation that computes it from `inputs`."""

    kind: Kind
    shape: Shape
    dtype: DType
    device: str
    inputs: tuple[Symbol, ...]
    detail: Any  # depends on the kind; see `Kind`
    name: str  # of the user-level op that it comes from, for `explain` and for errors
    number: int  # increases in program order
    size: int = field(init=False)
    source_size: int = field(init=False)  # elements in the largest stored array that it is computed from
    scope: BodyScope | None = None  # the innermost body whose parameters it depends on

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


# These kinds can be computed inside a consumer's kernel, and so need no memory of their own.
FUSIBLE = frozenset({Kind.IOTA, Kind.MAP, Kind.FOLD, Kind.GATHER, Kind.LOOP})
_WITHOUT_MEMORY = FUSIBLE | {Kind.VIEW}
UNOWNED = (Kind.INPUT, Kind.CONSTANT, Kind.VIEW)  # kinds whose memory a program may not overwrite or return


def base_of(x: Symbol) -> Symbol:
    """Return the dense symbol that `x` views, or `x` itself if it is no view."""
    return x.inputs[0] if x.kind is Kind.VIEW else x


def window_of(x: Symbol) -> Window:
    """Return the window through which `x` reads the memory of `base_of(x)`."""
    return x.detail if x.kind is Kind.VIEW else Window.whole(x.shape)


def is_store_to(x: Symbol, window: Window) -> bool:
    """Whether `x` is a write to exactly this window, with no indices and no accumulation."""
    return x.kind is Kind.WRITE and len(x.inputs) == 2 and x.detail == (window, 0, False)


def loop_of(x: Symbol) -> Loop | None:
    """Return the loop that `x` calls, if it is a `CALL` of one. A `LOOP` symbol is not."""
    return x.detail.function if x.kind is Kind.CALL and isinstance(x.detail.function, Loop) else None


def changes_state(effect: Symbol) -> bool:
    """Whether an effectful call changes some state, as a random draw does, and is not only a check."""
    loop = loop_of(effect)
    return any(map(changes_state, loop.effects)) if loop else not effect.detail.is_check


def ancestors(roots: Iterable[Symbol], stop: Callable[[Symbol], bool] | None = None) -> list[Symbol]:
    """Return `roots` and all that they are computed from, in program order.

    A symbol for which `stop` is true is included, but its inputs are not followed.
    """
    found = list(seen := dict.fromkeys(roots))
    for symbol in found:  # a breadth-first search, so `found` grows meanwhile
        for source in () if stop and stop(symbol) else symbol.inputs:
            if source not in seen:
                seen[source] = None
                found.append(source)
    return sorted(found, key=operator.attrgetter("number"))


def listing(symbols: Sequence[Symbol], results: Sequence[Symbol]) -> str:
    """Return the graph as text, with a line for each symbol."""
    return "\n".join(_lines(symbols, results, {}, itertools.count(), "return"))


def _lines(
    symbols: Sequence[Symbol],
    results: Sequence[Symbol],
    names: dict[Symbol, str],
    numbers: Iterator[int],
    end: str,
) -> list[str]:
    """Return the lines of one graph or loop body. A loop's parameters print under their inputs' names."""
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
