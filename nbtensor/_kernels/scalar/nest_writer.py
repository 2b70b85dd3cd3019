"""Source code for a nest. Each value is computed in the outermost loop that it can be, and once.

On the CPU one axis goes by strips of `count` elements. What varies along it is computed in short loops over
`i`, which vectorize, and waits in a buffer if another loop comes between. A `Repeat` then runs a whole strip
until its last element is done.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType
from nbtensor._base.graphs import ordered
from nbtensor._kernels.scalar.nest import Computed, Final, Group, Load, Nest, Repeat, Total, Value, is_costly
from nbtensor._kernels.scalar.program import in_memory, loaded, spelled

STRIP = 256  # more would spill the first-level cache, and keep finished elements waiting on a `Repeat`


class Block:
    """The body of a loop, and source for the values that it has computed."""

    def __init__(self, parent: Block | None = None, axes: Sequence[int] = ()) -> None:
        self.parent = parent
        self.axes: frozenset[int] = frozenset(axes) | (parent.axes if parent else frozenset())
        self.lines: list[str] = []
        self.known: dict[Value, str] = {}

    def home(self, value: Value) -> Block:
        block = self
        while block.parent is not None and value.axes <= block.parent.axes:
            block = block.parent
        return block

    def find(self, value: Value) -> str | None:
        return self.home(value).known.get(value)

    @contextlib.contextmanager
    def loop(self, head: str, axes: Sequence[int]) -> Iterator[Block]:
        """What is hoisted out of it meanwhile comes before it."""
        inner = Block(self, axes)
        yield inner
        self.lines += indented(head, inner.lines)


def indented(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head}:", *(f"    {line}" for line in lines)]


def start_of(combine: str, dtype: DType) -> int:
    return 0 if combine == "add" else int(dtypes.limits(dtype)[0])


def merged(combine: str, dtype: DType, total: str, term: str) -> str:
    return f"np.{dtype}({total} + {term})" if combine == "add" else f"max({total}, {term})"


def offset(layout: Sequence[Group]) -> str:
    """Into a dense array. The loop of a group counts j, up to n, under the number of its first axis."""
    source = ""
    for axis, *_ in layout:
        source = (
            f"({source}) * n{axis} + j{axis}"
            if "+" in source
            else f"{source} * n{axis} + j{axis}"
            if source
            else f"j{axis}"
        )
    return source or "0"


class Writer:
    """Array number k is the pointer `ak`. The caller writes the loops of the nest's space."""

    def __init__(self, nest: Nest, strips: Group = ()) -> None:
        self.nest, self.strips, self._numbers = nest, strips, itertools.count()
        self.declarations: list[str] = []

    def buffer(self, dtype: DType) -> str:
        name = f"b{next(self._numbers)}"
        self.declarations.append(f"{name} = on_stack(np.{in_memory(dtype)}, {STRIP})")
        return name

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def source(self, value: Value, block: Block) -> str:
        """For `value`, or for its element `i`, once the lines that it needs have been added."""

        def sources(value: Value) -> Sequence[Value]:
            plain = isinstance(value, Computed) and not self._in_strips(value) and not block.find(value)
            return value.operands if plain else ()  # type: ignore[attr-defined]

        for needed in ordered([value], sources):
            if not block.find(needed):
                self._define(needed, block.home(needed))
        return block.home(value).known[value]

    def each(
        self, block: Block, values: Sequence[Value], use: Callable[..., list[str]], before: Sequence[str] = ()
    ) -> None:
        """Add a loop over the strip, which ends with `use` of the values. With `before`, it may run twice."""

        def inline(value: Value) -> bool:
            if not isinstance(value, Computed) or not self._in_strips(value) or block.find(value):
                return False
            return block.home(value) is block or not is_costly(value.step)

        every = ordered(values, lambda value: value.operands if inline(value) else ())  # type: ignore[attr-defined]
        steps = [value for value in every if isinstance(value, Computed) and inline(value)]
        given = {value: self.source(value, block) for value in every if value not in steps}

        def loop(shortcuts: bool) -> list[str]:
            names, lines = dict(given), []
            for value in steps:
                expression, condition = spelled(
                    value.step, [(names[x], x.dtype) for x in value.operands], shortcuts
                )
                names[value] = self.name()
                lines += [f"{names[value]} = {expression}", *[f"valid &= {condition}"] * bool(condition)]
            return [*before, *indented("for i in range(count)", [*lines, *use(*(names[x] for x in values))])]

        if any(value.step.shortcut and value.step.shortcut.vital for value in steps):
            block.lines += ["valid = True", *loop(True), *indented("if not valid", loop(False))]
        else:
            block.lines += loop(False)

    def _in_strips(self, value: Value) -> bool:
        return bool(self.strips) and self.strips[0] in value.axes

    def _holder(self, value: Value) -> tuple[str, str]:
        """Source to assign to, and to read."""
        if not self._in_strips(value):
            return (name := self.name()), name
        place = f"{self.buffer(dtypes.computed(value.dtype))}[i]"
        return place, f"({place} != 0)" if value.dtype.kind == "b" else place

    def _assign(self, block: Block, places: Sequence[str], values: Sequence[Value], strips: bool) -> None:
        if strips:
            self.each(
                block, values, lambda *found: [f"{a} = {b}" for a, b in zip(places, found, strict=True)]
            )
        else:
            found = [self.source(value, block) for value in values]
            block.lines.append(f"{', '.join(places)} = {', '.join(found)}")

    def _define(self, value: Value, home: Block) -> None:
        if isinstance(value, Load):
            self._load(value, home)
        elif isinstance(value, Total):
            self._total(value, home)
        elif isinstance(value, Final):
            self._repeat(value.repeat, home)
        elif self._in_strips(value):
            place, read = self._holder(value)
            self._assign(home, [place], [value], True)
            home.known[value] = read
        else:
            assert isinstance(value, Computed)
            operands, home.known[value] = (
                [(self.source(x, home), x.dtype) for x in value.operands],
                self.name(),
            )
            home.lines.append(f"{home.known[value]} = {spelled(value.step, operands, False)[0]}")

    def _load(self, value: Load, home: Block) -> None:
        array, name = f"a{self.nest.loads.index(value)}", self.name()
        place = offset(self.nest.layout(value.index, self.strips))
        if self._in_strips(value):
            home.lines.append(f"{name} = advance({array}, {place})")
            home.known[value] = f"({loaded(value.dtype, f'{name}[i]')})"
        else:
            home.lines.append(f"{name} = {loaded(value.dtype, f'{array}[{place}]')}")
            home.known[value] = name

    def _total(self, value: Total, home: Block) -> None:
        """Terms are taken strictly in order, so every kernel that has this total finds the same bits."""
        (place, read), strips = self._holder(value), self._in_strips(value)
        first = f"{place} = np.{value.dtype}({start_of(value.combine, value.dtype)})"
        home.lines += indented("for i in range(count)", [first]) if strips else [first]
        with contextlib.ExitStack() as loops:
            block = home
            for axis in value.over:
                block.lines.append(f"j{axis} = -1")  # NVVM can hang on nested loops over a `range`
                block = loops.enter_context(block.loop(f"while j{axis} + 1 < n{axis}", [axis]))
                block.lines.append(f"j{axis} += 1")
            if not strips:
                term = self.source(value.term, block)
                block.lines.append(f"{place} = {merged(value.combine, value.dtype, place, term)}")
            else:
                if any(x.step.shortcut and x.step.shortcut.vital for x in _steps([value.term])):
                    self.source(value.term, block)  # since adding it must not be done twice
                self.each(
                    block,
                    [value.term],
                    lambda x: [f"{place} = {merged(value.combine, value.dtype, place, x)}"],
                )
        home.known[value] = read

    def _repeat(self, repeat: Repeat, home: Block) -> None:
        used, strips = _needed(repeat), self._in_strips(repeat.carried[0])
        places, reads = zip(*(self._holder(repeat.carried[k]) for k in used), strict=True)
        self._assign(home, places, [repeat.firsts[k] for k in used], strips)
        going, nexts = self.name() if strips else places[0], [repeat.nexts[k] for k in used]
        look = [f"{going} = False", *indented("for i in range(count)", [f"{going} |= {reads[0]}"])]
        home.lines += look * strips
        with home.loop(f"while {going}", [repeat.mark]) as body:
            body.known |= {repeat.carried[k]: read for k, read in zip(used, reads, strict=True)}
            if not strips:
                self._assign(body, places, nexts, False)
            else:
                spare = [self._holder(repeat.carried[k])[0] for k in used]
                self._assign(body, spare, nexts, True)
                moves = [f"{a} = select(active, {b}, {a})" for a, b in zip(places, spare, strict=True)]
                lines = [f"active = {reads[0]}", *moves, f"{going} |= {reads[0]}"]
                body.lines += [f"{going} = False", *indented("for i in range(count)", lines)]
        home.known |= {
            repeat.finals[k]: read for k, read in zip(used, reads, strict=True) if k in repeat.finals
        }


def _steps(values: Sequence[Value]) -> list[Computed]:
    return [x for x in ordered(values, lambda x: getattr(x, "operands", ())) if isinstance(x, Computed)]


def _needed(repeat: Repeat) -> list[int]:
    """Which of the carried values lead to the condition or to a result."""
    nexts = dict(zip(repeat.carried, repeat.nexts, strict=True))
    seen, pending = set(), [repeat.carried[k] for k in (0, *repeat.finals)]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            inner = [*value.repeat.firsts, *value.repeat.nexts] if isinstance(value, Final) else []
            pending += [nexts[value]] if value in nexts else getattr(value, "operands", inner)
    return [k for k, value in enumerate(repeat.carried) if value in seen]
