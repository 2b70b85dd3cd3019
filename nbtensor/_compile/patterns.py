"""Generating each distinct kernel once. The steps of an unrolled loop differ only in where their arrays are.

So a kernel is lowered over placeholders for its operands, and each use puts its own addresses in their words.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._compile.footprints import Access
from nbtensor._compile.lowering import Lowering, literal_of
from nbtensor._core import targets
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import Launch, Memory, Nest, Place

Address: TypeAlias = tuple[Memory, int]  # with an offset in bytes

_VIEW, _WRITE, _CONSTANT = Kind.VIEW, Kind.WRITE, Kind.CONSTANT


class Usage(NamedTuple):
    """What the code of a kernel depends on besides its symbols. Most is known only once all is scheduled."""

    kept: tuple[bool, ...]  # which outputs something reads
    is_in_place: bool
    is_repeated: bool
    streamable: tuple[int, ...]  # for each output, the size of its memory if that is aligned and not read


class Code(NamedTuple):
    """Launches over placeholders. Each word for one is noted with the operand's number and a distance."""

    launches: list[tuple[Launch, list[tuple[int, int, int]]]]
    scratch: list[Memory]  # which are numbered after the operands
    source: str
    work: int

    def bound(self, operands: Sequence[Address]) -> list[Launch]:
        if self.scratch:
            operands = [*operands, *((Memory(x.nbytes, x.device), 0) for x in self.scratch)]
        found = []
        for launch, patches in self.launches:
            words = launch.words.copy()
            for k, number, distance in patches:
                words[k], offset = operands[number]
                words[k + 1] = offset + distance
            found.append(Launch(launch.source, words, *launch[2:]))
        return found


class Pattern:
    """It is made from its first use. `homes` numbers the operand of each output and of each stored input."""

    def __init__(
        self, space: Shape, outputs: Sequence[Symbol], homes: dict[Symbol, int], operands: Sequence[Address]
    ) -> None:
        self._space, self._outputs, self._offsets = space, outputs, [offset for _, offset in operands]
        self._placeholders = [Memory(0, memory.device) for memory, _ in operands]
        self._numbers = {memory: k for k, memory in enumerate(self._placeholders)}
        self._homes = {x: self._placeholders[k] for x, k in homes.items()}
        self.uses = 0
        self._codes: dict[Usage, Code] = {}
        self._nests: dict[tuple[bool, ...], Nest] = {}
        self._reads: dict[tuple[bool, ...], list[int]] = {}

    def _nest(self, kept: tuple[bool, ...]) -> Nest:
        if kept not in self._nests:
            lowering = Lowering(self._space, self._homes)
            outputs = [lowering.output(x, self._homes[x]) for x in self._outputs]
            outputs = [out for out, is_kept in zip(outputs, kept, strict=True) if is_kept]
            self._nests[kept], self._sizes = Nest(lowering.sizes, lowering.space, outputs), lowering.sizes
        return self._nests[kept]

    @functools.cached_property
    def accesses(self) -> list[tuple[Any, ...]]:
        """The store of its one output, and then the loads. Each has an operand's number for a memory."""
        nest = self._nest((True,))

        def access(place: Place, dtype: DType) -> tuple[Any, ...]:
            number, size = self._numbers[place.memory], dtype.itemsize
            loops = tuple([(axis, self._sizes[axis], stride * size) for axis, stride in place.strides])
            return number, place.offset * size - self._offsets[number], loops, dtype, bool(place.picks)

        loads = [access(x.place, x.dtype) for x in nest.loads if x.place.memory is not None]
        return [access(nest.outputs[0].place, nest.outputs[0].value.dtype), *loads]

    def reads(self, kept: tuple[bool, ...]) -> list[int]:
        """The operands that these outputs need."""
        if kept not in self._reads:
            memories = {x.place.memory for x in self._nest(kept).loads}
            self._reads[kept] = [k for memory, k in self._numbers.items() if memory in memories]
        return self._reads[kept]

    def code(self, usage: Usage) -> Code:
        if (code := self._codes.get(usage)) is None:
            code = self._codes[usage] = self._generated(usage)
        return code

    def _generated(self, usage: Usage) -> Code:
        nest = self._nest(usage.kept)
        del self._nests[usage.kept]  # which the target changes
        nest.is_in_place, nest.is_repeated = usage.is_in_place, usage.is_repeated
        for x, size in zip(self._outputs, usage.streamable, strict=True):
            self._homes[x].nbytes = size
        numbers, launches = dict(self._numbers), []
        for launch in targets.kernels_of(self._placeholders[0].device).nest.launches(nest):
            patches = []
            for k, word in enumerate(launch.words):
                if type(word) is Memory:
                    number = numbers.setdefault(word, len(numbers))
                    start = self._offsets[number] if word in self._numbers else 0
                    patches.append((k, number, launch.words[k + 1] - start))
            launches.append((launch, patches))
        source = "\n\n".join([launch.source for launch, _ in launches])
        return Code(launches, [*numbers][len(self._numbers) :], source, nest.work())


class Instance(NamedTuple):
    """A use of a pattern. It computes the symbols in `body` from the stored `leaves`."""

    pattern: Pattern
    operands: list[Address]
    body: list[Symbol]
    leaves: list[Symbol]

    def store(self) -> Access:
        number, offset, *rest = self.pattern.accesses[0]
        return Access(self.operands[number][0], self.operands[number][1] + offset, *rest)

    def loads(self, memory: Memory) -> list[Access]:
        """Those from `memory`."""
        return [
            Access(memory, self.operands[number][1] + offset, *rest)
            for number, offset, *rest in self.pattern.accesses[1:]
            if self.operands[number][0] is memory
        ]


class Patterns:
    """Of one schedule, whose stored symbols have `memories`."""

    def __init__(self, memories: Mapping[Symbol, Memory]) -> None:
        self._memories = memories
        self._known: dict[Hashable, Pattern] = {}
        self._literal_of = functools.cache(literal_of)

    def instance(self, space: Shape, outputs: Mapping[Symbol, Memory], is_exact: bool = False) -> Instance:
        """Each offset into a memory makes an operand of its own, unless it `is_exact`.

        That is for a kernel that computes a symbol at several shifts, which then reach the same elements.
        """
        memories, found, key = self._memories, [*outputs], list[Any]([space, is_exact])
        numbers = {x: k for k, x in enumerate(found)}
        operands: dict[Address, int] = {}
        homes, body, leaves = dict[Symbol, int](), list[Symbol](), list[Symbol]()
        for x, memory in outputs.items():
            offset = x.detail.window.offset if x.kind is _WRITE else 0
            key += memory.device, offset if is_exact else not offset
            homes[x] = operands.setdefault((memory, 0 if is_exact else offset * x.dtype.itemsize), len(homes))
        for x in found:  # which grows meanwhile
            kind, detail, sources = x.kind, x.detail, x.inputs
            base = sources[0] if kind is _VIEW else x
            if base in memories and base not in outputs:
                leaves.append(base)
                if base.kind is _CONSTANT and base.dtype == x.dtype and (literal := self._literal_of(base)):
                    key.append((x.shape, x.dtype, literal))
                    continue
                offset, strides = (detail.offset, detail.strides) if kind is _VIEW else (0, None)
                address = memories[base], 0 if is_exact else offset * x.dtype.itemsize
                homes[x] = operands.setdefault(address, len(operands))
                key.append((x.shape, x.dtype, homes[x], strides, is_exact and offset))
                continue
            if kind is not _VIEW:
                body.append(x)
            elif detail.offset and not is_exact:
                return self.instance(space, outputs, True)
            if kind is _WRITE:
                detail, sources = (detail.window[1:], detail[1:]), sources[1:]
            key.append((kind, x.shape, x.dtype, detail, x.name))
            for source in sources:
                if source not in numbers:
                    numbers[source] = len(found)
                    found.append(source)
                key.append(numbers[source])
        if (pattern := self._known.get(whole := tuple(key))) is None:
            pattern = self._known[whole] = Pattern(space, [*outputs], homes, [*operands])
        pattern.uses += 1
        return Instance(pattern, [*operands], body, leaves)
