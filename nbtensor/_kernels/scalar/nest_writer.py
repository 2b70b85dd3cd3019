"""Source code for the values of a loop nest. Each is computed once, hoisted as far out as possible.

On the CPU, one of the loops around a value may be vectorized. What varies along its axis is then a vector.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import DType
from nbtensor._base.graphs import topological_order
from nbtensor._kernels.scalar.nest import (
    Computed,
    Final,
    Literal,
    Load,
    Memory,
    Nest,
    NestValue,
    Output,
    Place,
    Repeat,
    Total,
)
from nbtensor._kernels.scalar.nest_calls import is_for_numpy, through_numpy
from nbtensor._kernels.scalar.program import in_memory, loaded, step_source, stored

UNROLLED = 4  # an axis up to this long is unrolled, as for the coordinates of points
# A loop body up to this long is written twice, for full vectors and for the remainder. That takes longer to
# compile, but masked accesses are slow when they miss the cache.
MAX_PEELED_LINES = 16


class LoopBody:
    """The body of a loop, and the variables for the values that it has computed."""

    def __init__(self, parent: LoopBody | None, axes: Sequence[int], vector_axis: int | None = None) -> None:
        self.parent = parent
        self.axes: frozenset[int] = frozenset(axes) | (parent.axes if parent else frozenset())
        self.vector_axis: int | None = parent.vector_axis if parent and vector_axis is None else vector_axis
        self.lines: list[str] = []
        self.known: dict[NestValue, str] = {}

    def home(self, value: NestValue) -> LoopBody:
        """Return the outermost body in which `value` can be computed."""
        block = self
        while block.parent is not None and value.axes <= block.parent.axes:
            block = block.parent
        return block

    def find(self, value: NestValue) -> str | None:
        """Return the variable for `value`, or None if it has not been computed yet."""
        return self.home(value).known.get(value)

    @contextlib.contextmanager
    def nested(
        self, head: str | None, axes: Sequence[int], vector_axis: int | None = None
    ) -> Iterator[LoopBody]:
        """Open an inner body. Lines hoisted out of it come before it. With no `head`, it is not a loop."""
        inner = LoopBody(self, axes, vector_axis)
        yield inner
        self.lines += inner.lines if head is None else [f"{head}:", *(f"    {line}" for line in inner.lines)]


def identity_source(combine: str, dtype: DType) -> str:
    """Return source for the value at which a reduction starts."""
    if combine == "max":
        return f"np.{dtype}({int(dtypes.limits(dtype)[0])})"
    return f"np.{dtype}({1 if combine == 'multiply' else 0})"


def combine_source(combine: str, dtype: DType, total: str, term: str) -> str:
    """Return source that combines a running `total` with one more `term`."""
    if combine == "max":
        return f"max({total}, {term})"
    return f"np.{dtype}({total} {'+' if combine == 'add' else '*'} {term})"


class Writer:
    """Writes a nest's values, while the caller writes its loops. `address` gives source for an address."""

    def __init__(self, nest: Nest, lanes: int, address: Callable[[Writer, Memory], str]) -> None:
        self.nest, self.lanes, self._address = nest, lanes, address
        self.is_on_host = not is_cuda(nest.outputs[0].place.memory.device)
        self.words: list[Any] = []
        self.head: list[str] = []
        self.overlapped: int | None = None  # an axis whose last vector overlaps the one before, to be full
        self._names: dict[Hashable, str] = {}
        self._numbers = itertools.count()
        merged_away = {axis for x in nest.values for axis in x.axes if axis >= 0 and axis not in nest.sizes}
        self.top = LoopBody(None, sorted(merged_away))

    def text(self) -> str:
        return "\n".join([*self.head, *self.top.lines])

    def name(self) -> str:
        """Return the name of a new variable."""
        return f"v{next(self._numbers)}"

    # Kernel arguments

    def word(self, word: Any) -> str:
        """Add an argument to the launch, and return source that reads it."""
        self.words.append(word)
        return f"words[{len(self.words) - 1}]"

    def parameter(self, name: str, number: int, key: Hashable = None) -> str:
        """Return the variable that holds `number`. Calls with the same `name` and `key` share it."""
        if (name, key) not in self._names:
            variable = self._names[name, key] = name if key is None else f"{name}_{len(self.words)}"
            self.head.append(f"{variable} = {self.word(number)}")
        return self._names[name, key]

    def size(self, axis: int) -> str:
        return self.parameter(f"n{axis}", self.nest.sizes[axis])

    def pointer(self, place: Place, dtype: DType) -> str:
        """Return the variable that points to the start of `place`."""
        if (key := (place.memory, place.offset, dtype)) not in self._names:
            address = f"{self._address(self, place.memory)} + {self.word(place.offset * dtype.itemsize)}"
            self._names[key] = f"p{len(self._names)}"
            self.head.append(f"{self._names[key]} = pointer({address}, np.{in_memory(dtype)})")
        return self._names[key]

    # Loops

    @contextlib.contextmanager
    def loop(
        self, block: LoopBody, axis: int, vectorized: bool, bounds: Sequence[str] = ()
    ) -> Iterator[LoopBody]:
        """Open a loop over `axis`, whole or within `bounds`, which are source for a start and a stop."""
        j, (start, stop) = f"j{axis}", bounds or ("0", self.size(axis))
        if vectorized and axis == self.overlapped:
            with block.nested(f"for k{axis} in range({start}, {stop}, {self.lanes})", [axis], axis) as inner:
                first = f"min(k{axis}, {self.size(axis)} - {self.lanes})"
                inner.lines.append(f"{j}, count{axis} = {first}, {self.lanes}")
                yield inner
        elif vectorized:
            yield (inner := LoopBody(block, [axis], axis))
            parts = [(start, stop, f"min({self.lanes}, {stop} - {j})")]
            if len(inner.lines) <= MAX_PEELED_LINES:
                block.lines.append(f"whole{axis} = {stop} - max({stop} - {start}, 0) % {self.lanes}")
                parts = [(start, f"whole{axis}", str(self.lanes)), (f"whole{axis}", stop, f"{stop} - {j}")]
            for first, last, count in parts:
                block.lines.append(f"for {j} in range({first}, {last}, {self.lanes}):")
                block.lines += [f"    {line}" for line in (f"count{axis} = {count}", *inner.lines)]
        else:
            with block.nested(f"for {j} in range({start}, {stop})", [axis]) as inner:
                yield inner

    def unrolled(self, block: LoopBody, axes: Sequence[int]) -> Iterator[tuple[LoopBody, dict[int, int]]]:
        """Yield a body for each element of `axes`, with its indices."""
        if not axes:
            yield block, {}
            return
        for k in range(self.nest.sizes[axes[0]]):
            with block.nested(None, axes[:1]) as outer:
                outer.lines.append(f"j{axes[0]} = {k}")
                for inner, indices in self.unrolled(outer, axes[1:]):
                    yield inner, {axes[0]: k} | indices

    def active(self, block: LoopBody) -> str:
        """Return source for the mask of the lanes that hold elements."""
        return f"first_lanes(count{block.vector_axis}, {self.lanes})"

    def accumulate(self, block: LoopBody, total: str, term: NestValue, combine: str, masked: bool) -> None:
        """Add `term` to an accumulator. `masked` skips inactive lanes, as a reduction across lanes needs."""
        more = combine_source(combine, term.dtype, total, self.source(term, block))
        block.lines.append(
            f"{total} = {f'select({self.active(block)}, {more}, {total})' if masked else more}"
        )

    # Memory

    def _offset(self, place: Place, block: LoopBody, each_lane: bool) -> str:
        """Return source for the offset of the first lane, or of each. Inactive lanes repeat the last."""
        terms = []
        for axis, stride in place.strides:
            if axis in self.nest.sizes:
                j = f"j{axis}"
                if each_lane and axis == block.vector_axis:
                    j = f"({j} + min(lane_numbers({self.lanes}), count{axis} - 1))"
                terms.append(j if stride == 1 else f"{j} * {self.parameter(f's{axis}', stride, stride)}")
        for value, stride in place.picks:
            scale = "" if stride == 1 else f" * {self.parameter('pitch', stride, stride)}"
            terms.append(self.source(value, block) + scale)
        return " + ".join(terms) or "0"

    def _access(self, place: Place, block: LoopBody) -> str:
        """Return how the lanes access memory: "broadcast", "contiguous" or "gathered"."""
        axis = block.vector_axis
        if axis not in place.axes:
            return "broadcast"
        if place.stride(axis) == 1 and not any(axis in x.axes for x, _ in place.picks):
            return "contiguous"
        return "gathered"

    def load(self, place: Place, dtype: DType, block: LoopBody) -> str:
        """Return source that reads `place`, as a scalar or a vector."""
        access = self._access(place, block)
        if place.memory is None:
            return f"{self.parameter('start', place.offset, place)} + {self._offset(place, block, True)}"
        p, offset = self.pointer(place, dtype), self._offset(place, block, access == "gathered")
        if access == "contiguous":
            return loaded(dtype, f"load_lanes({p}, {offset}, count{block.vector_axis}, {self.lanes})")
        return loaded(dtype, f"{p}[{offset}]" if access == "broadcast" else f"gather_lanes({p}, {offset})")

    def store(self, place: Place, dtype: DType, value: str, block: LoopBody, streamed: bool = False) -> str:
        """Return the statement that writes `value` to `place`. If `streamed`, the store is non-temporal."""
        access, count = self._access(place, block), f"count{block.vector_axis}"
        p, offset = self.pointer(place, dtype), self._offset(place, block, access == "gathered")
        if access == "broadcast":
            return f"{p}[{offset}] = {stored(dtype, value)}"
        verb = "stream" if streamed else "store"
        if access == "gathered":
            verb = "scatter"
        return f"{verb}_lanes({p}, {offset}, {count}, splat({stored(dtype, value)}, {self.lanes}))"

    # Values

    def source(self, value: NestValue, block: LoopBody) -> str:
        """Return the variable for `value`, after adding the lines that compute it."""

        def sources(value: NestValue) -> Sequence[NestValue]:
            return value.sources() if isinstance(value, Computed | Load) and not block.find(value) else ()

        for needed in topological_order([value], sources):
            if not block.find(needed):
                self._define(needed, block.home(needed))
        return block.home(value).known[value]

    def _define(self, value: NestValue, home: LoopBody) -> None:
        if isinstance(value, Final):
            return self._repeat(value.repeat, home)
        if isinstance(value, Literal):
            home.known[value] = f"np.{dtypes.computed(value.dtype)}({value.number})"
            return None
        name = self.name()
        if isinstance(value, Load):
            home.lines.append(f"{name} = {self.load(value.place, value.dtype, home)}")
        elif isinstance(value, Total):
            self._total(name, value, home)
        elif isinstance(value, Computed):
            self._computed(name, value, home)
        home.known[value] = name
        return None

    def _computed(self, name: str, value: Computed, home: LoopBody) -> None:
        operands, shortcut = [(self.source(x, home), x.dtype) for x in value.operands], value.step.shortcut
        if self.is_on_host and is_for_numpy(value.step):
            lanes = self.lanes if home.vector_axis in value.axes else 1
            lines, result = through_numpy(value.step, [x for x, _ in operands], lanes, name, self.word)
            home.lines += [*lines, f"{name} = {result}"]
            return
        exact = f"{name} = {step_source(value.step, operands, False)[0]}"
        if shortcut and shortcut.required and home.vector_axis in value.axes:
            fast, holds = step_source(value.step, operands, True)
            home.lines += [f"{name} = {fast}", f"if any_lane(not {holds}):", f"    {exact}"]
        else:
            home.lines.append(exact)

    def _total(self, result: str, value: Total, home: LoopBody) -> None:
        """Write the loops of a reduction, which leave its value in the variable `result`."""
        name, over = self.name(), self.nest.over[value]
        short = over[-1:] if self.nest.sizes[over[-1]] <= UNROLLED else []
        own_vectors = self.lanes > 1 and home.vector_axis is None and not short
        start = identity_source(value.combine, value.dtype)
        is_vector = own_vectors or home.vector_axis in value.axes
        home.lines.append(f"{name} = {f'splat({start}, {self.lanes})' if is_vector else start}")
        with contextlib.ExitStack() as loops:
            block = home
            for axis in over[: len(over) - len(short)]:
                block = loops.enter_context(self.loop(block, axis, own_vectors and axis == over[-1]))
            for inner, _ in self.unrolled(block, short):
                self.accumulate(inner, name, value.term, value.combine, own_vectors)
        home.lines.append(f"{result} = {f'fold_lanes({name}, {value.combine!r})' if own_vectors else name}")

    def _repeat(self, repeat: Repeat, home: LoopBody) -> None:
        """Write a while loop. A vector keeps iterating until its last lane is done."""
        used, is_vector = _live_carries(repeat), home.vector_axis in repeat.carried[0].axes
        names, firsts = [self.name() for _ in used], [self.source(repeat.firsts[k], home) for k in used]
        if is_vector:
            firsts = [
                f"{firsts[0]} & {self.active(home)}",
                *(f"splat({x}, {self.lanes})" for x in firsts[1:]),
            ]
        home.lines += [f"{name} = {first}" for name, first in zip(names, firsts, strict=True)]
        with home.nested(
            f"while {f'any_lane({names[0]})' if is_vector else names[0]}", [repeat.mark]
        ) as body:
            body.known |= {repeat.carried[k]: name for k, name in zip(used, names, strict=True)}
            nexts = [self.source(repeat.nexts[k], body) for k in used]
            if is_vector:
                nexts = [f"select({names[0]}, {new}, {old})" for new, old in zip(nexts, names, strict=True)]
            body.lines.append(f"{', '.join(names)} = {', '.join(nexts)}")
        home.known |= {
            repeat.finals[k]: name for k, name in zip(used, names, strict=True) if k in repeat.finals
        }


def _live_carries(repeat: Repeat) -> list[int]:
    """Return the positions of the carried values that the condition or a result depends on."""
    nexts = dict(zip(repeat.carried, repeat.nexts, strict=True))
    seen, pending = set(), [repeat.carried[k] for k in (0, *repeat.finals)]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += [nexts[value]] if value in nexts else value.sources()
    return [k for k, value in enumerate(repeat.carried) if value in seen]


def split_reduction(nest: Nest, out: Output, order: Sequence[int], segment: int) -> tuple[Output, Nest]:
    """Split a reduction in two: `out` redirected to scratch memory, and the nest that finishes it.

    The scratch has its axes in `order`, and holds a partial result for each index of the axis `segment`.
    """
    axes, strides, size = [segment, *(axis for axis in order if axis in out.place.axes)], {}, 1
    for axis in reversed(axes):
        strides[axis], size = size, size * nest.sizes[axis]
    dtype, memory = out.value.dtype, out.place.memory
    scratch = Place(Memory(size * dtype.itemsize, memory.device), 0, tuple(strides.items()))
    total = Total(
        dtype, frozenset(axes[1:]), Load(dtype, scratch.axes, scratch), str(out.combine), (segment,)
    )
    place = out.place._replace(strides=tuple(pair for pair in out.place.strides if pair[0] in axes))
    last = Nest({axis: nest.sizes[axis] for axis in axes}, axes[1:], [Output(total, place)])
    return out._replace(place=scratch), last
