"""Generating each distinct kernel only once, however often a program uses it.

The iterations of an unrolled loop differ only in their addresses. A kernel is therefore lowered over
placeholder memories, and each use patches its own addresses into the launch's argument words.

In a triangular loop the length differs too. A one-dimensional CPU kernel is therefore planned for the longest
length in a bucket, and each use patches in its own.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._compile.footprints import AccessLoops, MemoryAccess
from nbtensor._compile.lowering import Lowering, literal_of
from nbtensor._core import targets
from nbtensor._graph.symbols import Kind, Symbol
from nbtensor._kernels.scalar.nest import Launch, Memory, Nest, Place

Address: TypeAlias = tuple[Memory, int]  # with an offset in bytes

# Shorter loops get specialized code, and longer ones are divided among threads by their exact length.
BUCKETED_LENGTHS = range(33, 1 << 15)

_VIEW, _WRITE, _CONSTANT, _FOLD = Kind.VIEW, Kind.WRITE, Kind.CONSTANT, Kind.FOLD


class BucketLength(int):
    """The longest length in a bucket. Its type marks the argument words that each use replaces.

    A bucket never straddles a power of two, and so its lengths are all on one side of any vector width.
    """

    @staticmethod
    def of(length: int) -> BucketLength:
        low_bits = (1 << (length.bit_length() - 3)) - 1  # all but the three highest
        return BucketLength(length | low_bits)


class Specialization(NamedTuple):
    """What a kernel's code depends on besides its symbols. Most of it is known only after scheduling."""

    kept: tuple[bool, ...]  # which outputs are read later, and so must be stored
    is_in_place: bool
    is_repeated: bool  # whether it runs in a loop
    streamable: tuple[bool, ...]  # which outputs may use non-temporal stores


class KernelCode(NamedTuple):
    """A kernel's launches over placeholders, which `bind` fills in for one use.

    Each launch comes with the positions of its length words, and with a patch for each address: the word's
    position, the operand's number, and an offset in bytes from that operand.
    """

    launches: list[tuple[Launch, list[int], list[tuple[int, int, int]]]]
    scratch: list[Memory]  # numbered after the operands
    source: str
    work: int

    def bind(self, operands: Sequence[Address], length: int) -> list[Launch]:
        if self.scratch:
            operands = [*operands, *((Memory(x.nbytes, x.device), 0) for x in self.scratch)]
        launches = []
        for launch, lengths, patches in self.launches:
            words = launch.words.copy()
            for k in lengths:
                words[k] = length
            for k, number, distance in patches:
                words[k], offset = operands[number]
                words[k + 1] = offset + distance
            launches.append(Launch(launch.source, words, *launch[2:]))
        return launches


class KernelPattern:
    """A kernel over placeholder memories, built from its first use.

    `operand_of_symbol` gives the operand's number for each output and each stored input.
    """

    def __init__(
        self,
        space: Shape,
        outputs: Sequence[Symbol],
        operand_of_symbol: dict[Symbol, int],
        operands: Sequence[Address],
    ) -> None:
        self._space, self._outputs, self._offsets = space, outputs, [offset for _, offset in operands]
        self._placeholders = [Memory(0, memory.device) for memory, _ in operands]
        self._numbers = {memory: k for k, memory in enumerate(self._placeholders)}
        self._placeholder_of = {x: self._placeholders[k] for x, k in operand_of_symbol.items()}
        self.uses = 0
        self._codes: dict[Specialization, KernelCode] = {}
        self._nests: dict[tuple[bool, ...], Nest] = {}
        self._reads: dict[tuple[bool, ...], list[int]] = {}

    def _nest(self, kept: tuple[bool, ...]) -> Nest:
        if kept not in self._nests:
            lowering = Lowering(self._space, self._placeholder_of)
            outputs = [lowering.output(x, self._placeholder_of[x]) for x in self._outputs]
            outputs = [out for out, is_kept in zip(outputs, kept, strict=True) if is_kept]
            self._nests[kept], self._sizes = Nest(lowering.sizes, lowering.space, outputs), lowering.sizes
        return self._nests[kept]

    @functools.cached_property
    def accesses(self) -> list[tuple[Any, ...]]:
        """The store of the pattern's one output, and then its loads, with operand numbers for memories."""
        nest = self._nest((True,))

        def access(place: Place, dtype: DType) -> tuple[Any, ...]:
            number, size = self._numbers[place.memory], dtype.itemsize
            loops = tuple([(axis, self._sizes[axis], stride * size) for axis, stride in place.strides])
            return number, place.offset * size - self._offsets[number], loops, dtype, bool(place.picks)

        loads = [access(x.place, x.dtype) for x in nest.loads if x.place.memory is not None]
        return [access(nest.outputs[0].place, nest.outputs[0].value.dtype), *loads]

    def reads(self, kept: tuple[bool, ...]) -> list[int]:
        """Return the numbers of the operands that the `kept` outputs load."""
        if kept not in self._reads:
            memories = {x.place.memory for x in self._nest(kept).loads}
            self._reads[kept] = [k for memory, k in self._numbers.items() if memory in memories]
        return self._reads[kept]

    def code(self, specialization: Specialization) -> KernelCode:
        if (code := self._codes.get(specialization)) is None:
            code = self._codes[specialization] = self._generate(specialization)
        return code

    def _generate(self, specialization: Specialization) -> KernelCode:
        nest = self._nest(specialization.kept)
        del self._nests[specialization.kept]  # the target changes the nest, so it cannot be reused
        nest.is_in_place, nest.is_repeated = specialization.is_in_place, specialization.is_repeated
        for x, is_streamable in zip(self._outputs, specialization.streamable, strict=True):
            # The target decides on non-temporal stores by the size of the memory.
            self._placeholder_of[x].nbytes = sys.maxsize if is_streamable else 0
        numbers, launches = dict(self._numbers), []
        for launch in targets.kernel_package(self._placeholders[0].device).nest.launches(nest):
            patches = []
            for k, word in enumerate(launch.words):
                if type(word) is Memory:
                    number = numbers.setdefault(word, len(numbers))
                    start = self._offsets[number] if word in self._numbers else 0
                    patches.append((k, number, launch.words[k + 1] - start))
            lengths = [k for k, word in enumerate(launch.words) if type(word) is BucketLength]
            launches.append((launch, lengths, patches))
        source = "\n\n".join([launch.source for launch, *_ in launches])
        return KernelCode(launches, [*numbers][len(self._numbers) :], source, nest.work())


class KernelInstance(NamedTuple):
    """One use of a pattern, which computes the symbols in `body` from the stored `leaves`."""

    pattern: KernelPattern
    operands: list[Address]
    body: list[Symbol]
    leaves: list[Symbol]
    length: int  # of its loop, if the pattern is for a bucket of lengths, and otherwise 0

    def store(self) -> MemoryAccess:
        return self._access(*self.pattern.accesses[0])

    def loads(self, memory: Memory) -> list[MemoryAccess]:
        """Return its loads from `memory`."""
        return [self._access(*x) for x in self.pattern.accesses[1:] if self.operands[x[0]][0] is memory]

    def is_hazard(self) -> bool:
        """Whether the kernel might load an element after another iteration has overwritten it."""
        target = self.store()
        return any(
            not x.is_same_element_as(target) and x.may_overlap(target) for x in self.loads(target.memory)
        )

    def _access(
        self, number: int, distance: int, loops: AccessLoops, dtype: DType, is_indexed: bool
    ) -> MemoryAccess:
        if self.length:
            loops = tuple([(axis, size if axis else self.length, stride) for axis, size, stride in loops])
        memory, offset = self.operands[number]
        return MemoryAccess(memory, offset + distance, loops, dtype, is_indexed)


class PatternCache:
    """The patterns of one schedule, whose stored symbols have `memories`, by their structure."""

    def __init__(self, memories: Mapping[Symbol, Memory]) -> None:
        self._memories = memories
        self._known: dict[Hashable, KernelPattern] = {}
        self._literal_of = functools.cache(literal_of)

    def instance(
        self, space: Shape, outputs: Mapping[Symbol, Memory], is_exact: bool = False
    ) -> KernelInstance:
        """Return the instance that computes `outputs` in loops over `space`, from a known pattern if any.

        Each distinct offset into a memory is normally an operand of its own, so that offsets do not affect
        the match. With `is_exact`, offsets are part of the pattern. A kernel that computes a symbol at
        several shifts needs that, since those shifts reach the same elements.
        """
        memories, symbols, length = self._memories, [*outputs], 0
        if len(space) == 1 and space[0] in BUCKETED_LENGTHS and not is_cuda(symbols[0].device):
            length = space[0]
        planned = (BucketLength.of(length),) if length else space
        key: list[Any] = [planned, is_exact]
        numbers = {x: k for k, x in enumerate(symbols)}
        operands: dict[Address, int] = {}
        operand_of_symbol, body, leaves = dict[Symbol, int](), list[Symbol](), list[Symbol]()
        for x, memory in outputs.items():
            offset = x.detail.window.offset if x.kind is _WRITE else 0
            key += memory.device, offset if is_exact else not offset
            operand_of_symbol[x] = operands.setdefault(
                (memory, 0 if is_exact else offset * x.dtype.itemsize), len(operand_of_symbol)
            )
        for x in symbols:  # a breadth-first search, so `found` grows meanwhile
            kind, shape, detail, sources = x.kind, x.shape, x.detail, x.inputs
            if length and x.size == length:
                shape = _mask_length(length, shape)
            base = sources[0] if kind is _VIEW else x
            if base in memories and base not in outputs:
                leaves.append(base)
                if base.kind is _CONSTANT and base.dtype == x.dtype and (literal := self._literal_of(base)):
                    key.append((shape, x.dtype, literal))
                    continue
                offset, strides = (detail.offset, detail.strides) if kind is _VIEW else (0, None)
                address = memories[base], 0 if is_exact else offset * x.dtype.itemsize
                operand_of_symbol[x] = operands.setdefault(address, len(operands))
                key.append((shape, x.dtype, operand_of_symbol[x], strides, is_exact and offset))
                continue
            if kind is not _VIEW:
                body.append(x)
            elif detail.offset and not is_exact:
                return self.instance(space, outputs, True)
            if kind is _WRITE:
                shape, detail, sources = (), (detail.window.strides, detail[1:]), sources[1:]
            elif kind is _VIEW:
                detail = detail.offset, detail.strides
            elif kind is _FOLD and x not in outputs:  # an inner reduction has its own loops, of exact lengths
                detail = detail, sources[0].shape
            key.append((kind, shape, x.dtype, detail, x.name))
            for source in sources:
                if source not in numbers:
                    numbers[source] = len(symbols)
                    symbols.append(source)
                key.append(numbers[source])
        if (pattern := self._known.get(whole := tuple(key))) is None:
            pattern = self._known[whole] = KernelPattern(planned, [*outputs], operand_of_symbol, [*operands])
        pattern.uses += 1
        return KernelInstance(pattern, [*operands], body, leaves, length)


def _mask_length(length: int, shape: Shape) -> Shape:
    """Return `shape` with -1 for `length`, so that all the lengths of a bucket have the same key."""
    return tuple([-1 if size == length else size for size in shape])
