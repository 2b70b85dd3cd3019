"""From a graph to a list of steps over memories: which symbols share a kernel, and which writes are in place.

Symbols are taken in the order of the program. Each joins the latest kernel that has the same loops and reads
the same arrays, if all that it needs is ready by then. The caller's memory is written only after the last
step that can fail, but for small writes to a large tensor, which are undone if one does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import bool_
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._compile.lowering import Conflict, Lowering
from nbtensor._compile.storage import StoragePlan
from nbtensor._graph.builder import Builder, store
from nbtensor._graph.symbols import FUSED, Call, Kind, Symbol, ancestors, base_of, loop_of
from nbtensor._kernels.scalar.nest import Memory, Nest, Output, Place

MOST_OPS, MOST_OUTPUTS, MOST_LEAVES = 192, 12, 128  # in a kernel that others join
UNDO_COST = 4, 1024  # of saving what a write replaces, in elements copied: for each element, and in all


class Update(NamedTuple):
    """The input `symbol` ends up as `value`, within `window`."""

    symbol: Symbol
    window: Window
    value: Symbol


@dataclass(eq=False)
class Kernel:
    lowering: Lowering
    shape: Shape
    position: int
    outputs: list[Output] = field(default_factory=list)
    body: set[Symbol] = field(default_factory=set)
    leaves: set[Symbol] = field(default_factory=set)

    def nest(self) -> Nest:
        return Nest(self.lowering.sizes, self.lowering.space, self.outputs)


class Schedule:
    """`steps` are kernels, and the symbols of matrix products and of calls.

    For the body of a loop, the inputs have been `given` memories, which are not the caller's.
    """

    def __init__(
        self, graph: Builder, results: Sequence[Symbol], updates: Sequence[Update],
        given: dict[Symbol, Memory] | None = None,
    ) -> None:  # fmt: skip
        self.carried: dict[Symbol, list[Memory]] = {}  # by each loop
        self._given = given or {}
        self.steps: list[Kernel | Symbol] = []
        self.memories: dict[Symbol, Memory] = {}
        self.moved: dict[Memory, Memory] = {}  # those that take the place of an input
        self._inputs: set[Memory] = set()
        self._snapshots: dict[Symbol, Symbol] = {}
        self._graph, self._positions = graph, dict[Symbol, int]()
        self._latest: dict[tuple[Any, Shape], Kernel] = {}  # to have met a symbol, for each space
        chains = [link for update in updates for link in _chain(update)]
        self._chains, self._written = {link[1:] for link in chains}, {link[0] for link in chains}
        self.results = self._distinct(results)
        graph.name = "setitem"
        values = [x.value if x.value.kind not in _UNOWNED else graph.apart(x.value) for x in updates]
        updates = [update._replace(value=value) for update, value in zip(updates, values, strict=True)]
        self.symbols = ancestors([*self.results, *values, *graph.effects])
        for x in (x for x in self.symbols if x.scope is not None):
            raise x.scope.escape()  # type: ignore[union-attr]
        assert given is None or all(x in given for x in self.symbols if x.kind is Kind.INPUT)
        self._plan = StoragePlan(self.symbols, [*self.results, *values])
        fallible = [x.number for x in self.symbols if x.kind is Kind.CALL and x.detail.may_raise]
        self._safe_from = max(fallible, default=-1) if given is None else -1
        for x in _hoisted(self.symbols):
            if x in self._plan.stored:
                self._add(x)
        self._commit(updates)

    def _distinct(self, results: Sequence[Symbol]) -> list[Symbol]:
        """Each with memory of its own."""
        found: dict[Symbol, None] = {}
        self._graph.name = "copy"
        for x in results:
            shared = x in found or x.kind in _UNOWNED or x in self._written
            found[self._graph.apart(x) if shared else x] = None
        return list(found)

    def _add(self, x: Symbol) -> None:
        if x.kind is Kind.WRITE:
            return self._write(x)
        memory = self._given.get(x) or _memory_for(x)
        if x.kind is Kind.RESULT and x.inputs[0] in self.carried:
            memory = self.carried[x.inputs[0]][x.detail]
        elif (loop := loop_of(x)) is not None:
            self.carried[x] = [self._taken(first, x) for first in x.inputs[: len(loop.nexts)]]
        if x.kind in FUSED:
            self._fuse(x, memory)
        elif x.kind in (Kind.MATMUL, Kind.CALL):
            self._positions[x] = len(self.steps)
            self.steps.append(x)
        else:
            self._positions[x] = self._positions[x.inputs[0]] if x.inputs else -1
        self.memories[x] = memory
        if x.kind is Kind.INPUT:
            self._inputs.add(memory)
        return None

    def _kernel(self, shape: Shape) -> Kernel:
        kernel = Kernel(Lowering(_space(shape), self.memories), shape, len(self.steps))
        self.steps.append(kernel)
        return kernel

    def _fuse(self, x: Symbol, memory: Memory) -> None:
        shape, body, leaves = (
            (x.inputs[0] if x.kind is Kind.FOLD else x).shape,
            self._plan.body[x],
            self._plan.leaves[x],
        )
        space = _space(shape)
        met = [y for y in (*body, *leaves) if y.size > 1] if space else [x.device]
        ready = max([self._positions[leaf] for leaf in leaves], default=-1)
        candidates = [self._latest[y, space] for y in met if (y, space) in self._latest]
        kernel = max(candidates, key=lambda kernel: kernel.position, default=None)
        try:
            if kernel is None or kernel.position < ready or len(kernel.outputs) == MOST_OUTPUTS:
                raise Conflict
            if len(kernel.body | body) > MOST_OPS or len(kernel.leaves | leaves) > MOST_LEAVES:
                raise Conflict
            kernel.outputs.append(kernel.lowering.output(x, memory))
        except Conflict:
            kernel = self._kernel(shape)
            kernel.outputs.append(kernel.lowering.output(x, memory))
        kernel.body |= body
        kernel.leaves |= leaves
        self._positions[x] = kernel.position
        self._latest |= {(y, space): kernel for y in met}

    def _taken(self, base: Symbol, x: Symbol) -> Memory:
        """Memory with the values of `base`, for the write or loop `x` to change."""
        memory = self.memories[base]
        is_safe = x.number > self._safe_from
        is_ours = memory not in self._inputs or ((x, base) in self._chains and (is_safe or _is_small(x)))
        is_shared = x.kind is Kind.CALL and [*map(base_of, x.inputs)].count(base) > 1
        if base.kind is Kind.CONSTANT or not is_ours or is_shared or self._plan.last_read[base] > x.number:
            memory = Memory(memory.nbytes, memory.device)
            if base.kind is not Kind.EMPTY and base.size:
                self._copy(base, memory, Window.whole(base.shape))
        elif memory in self._inputs and not is_safe:
            self._prepare_undo(x)
        return memory

    def _prepare_undo(self, x: Symbol) -> None:
        """Save what the write `x` is about to replace in the caller's memory, and where."""
        (base, values, *indices), write, graph = x.inputs, x.detail, self._graph
        old = target = graph.new(Kind.VIEW, write.window.shape, x.dtype, x.device, [base], write.window)
        if indices:
            old = graph.new(Kind.GATHER, values.shape, x.dtype, x.device, [target, *indices], write.axis)
        restore = functools.partial(store, write._replace(adds=False), x.device)
        operands = [target, *map(self._snapshot, (old, *indices))]
        call = Call(restore, False, False, undoes=True)
        self.steps.append(graph.new(Kind.CALL, (), bool_, x.device, operands, call))

    def _snapshot(self, x: Symbol) -> Symbol:
        """A copy of `x`, which no other step reads or writes."""
        if x not in self._snapshots:
            own = self._snapshots[x] = self._graph.apart(x)
            self._copy(x, memory := _memory_for(own), Window.whole(x.shape))
            self.memories[own] = memory
        return self._snapshots[x]

    def _write(self, x: Symbol) -> None:
        base, *operands = x.inputs
        memory = self._taken(base, x)
        kernel = self._kernel(operands[0].shape)
        kernel.outputs.append(kernel.lowering.output(x, memory))
        if _is_hazard(kernel.nest()):  # so what it reads is computed first
            self.steps.pop()
            own = [self._graph.apart(operand) for operand in operands]
            for operand in own:
                self._plan.stored.add(operand)
                self._plan.add(operand)
                self._add(operand)
            kernel = self._kernel(operands[0].shape)
            staged = self._graph.new(x.kind, x.shape, x.dtype, x.device, [base, *own], x.detail)
            kernel.outputs.append(kernel.lowering.output(staged, memory))
        kernel.body |= self._plan.body[x]
        self.memories[x], self._positions[x] = memory, kernel.position

    def _copy(self, x: Symbol, memory: Memory, window: Window) -> None:
        kernel = self._kernel(x.shape)
        kernel.outputs.append(kernel.lowering.copied(x, memory, window))

    def _commit(self, updates: Sequence[Update]) -> None:
        """A kernel stores straight into an input if nothing can tell. Else a copy comes at the end."""
        nests = {step: step.nest() for step in self.steps if isinstance(step, Kernel)}
        last_reads = {memory: k for k, step in enumerate(self.steps) for memory in self._reads(step, nests)}
        fallible = [
            k
            for k, x in enumerate(self.steps)
            if isinstance(x, Symbol) and x.number <= self._safe_from and x.kind is Kind.CALL
        ]
        taken = {self.memories[x] for x in self.results}
        for symbol, window, value in updates:
            memory, own = (
                self.memories.setdefault(symbol, self._given.get(symbol) or _memory_for(symbol)),
                self.memories[value],
            )
            position = self._positions[value]
            if own is memory:
                continue
            if (
                value.kind in FUSED - {Kind.FOLD}
                and own not in taken
                and math.prod(window.shape) == symbol.size
            ):
                kernel: Any = self.steps[position]
                (place,) = (out.place for out in kernel.outputs if out.place.memory is own)
                reads = [x.place for x in nests[kernel].loads if x.place.memory is memory]
                is_late = position >= max([*fallible[-1:], last_reads.get(memory, 0)])
                if is_late and all(read[1:] == place[1:] for read in reads):
                    own.is_aligned, self.moved[own] = False, memory
                    taken.add(own)
                    continue
            # Not simplified, which could lead back to the input that is being overwritten.
            part = self._graph.shared(Kind.VIEW, window.shape, value.dtype, [value], window.plain())
            self._copy(part, memory, window)

    def _reads(self, step: Kernel | Symbol, nests: dict[Kernel, Nest]) -> list[Memory]:
        if isinstance(step, Kernel):
            return [load.place.memory for load in nests[step].loads]
        return [self.memories[base_of(x)] for x in step.inputs]


_UNOWNED = (Kind.INPUT, Kind.CONSTANT, Kind.VIEW)


def _space(shape: Shape) -> Shape:
    return tuple([size for size in shape if size > 1])


def _memory_for(x: Symbol) -> Memory:
    aligned = x.kind not in (Kind.INPUT, Kind.RESULT)
    constant = x.detail if x.kind is Kind.CONSTANT else None
    return Memory(x.size * x.dtype.itemsize, x.device if is_cuda(x.device) else CPU, aligned, constant)


def _chain(update: Update) -> list[tuple[Symbol, Symbol, Symbol]]:
    """The steps from an input to its last value, if all are writes or loops: each value, op and base."""
    links, x = [], update.value
    while x.kind is Kind.WRITE or (x.kind is Kind.RESULT and loop_of(x.inputs[0])):
        op, place = (x, 0) if x.kind is Kind.WRITE else (x.inputs[0], x.detail)
        links.append((x, op, op.inputs[place]))
        x = op.inputs[place]
    return links if x is update.symbol else []


def _is_small(x: Symbol) -> bool:
    """Whether it is a write that costs less to make undoable than its whole target does to copy."""
    each, fixed = UNDO_COST
    return x.kind is Kind.WRITE and each * x.inputs[1].size + fixed < x.size


def _is_hazard(nest: Nest) -> bool:
    """Whether it might read an element after writing it."""
    target = nest.outputs[0].place
    for load in nest.loads:
        if (place := load.place).memory is target.memory and (
            place.picks or place != target or load.dtype != nest.outputs[0].value.dtype
        ):
            (low, high), (first, last) = _ends(nest, place), _ends(nest, target)
            if (
                place.picks
                or target.picks
                or load.dtype != nest.outputs[0].value.dtype
                or (low <= last and first <= high)
            ):
                return True
    return False


def _ends(nest: Nest, place: Place) -> tuple[int, int]:
    return Window(
        place.offset, *zip(*[(nest.sizes.get(a, 1), n) for a, n in place.strides], (1, 0), strict=True)
    ).ends()


def _hoisted(symbols: list[Symbol]) -> list[Symbol]:
    """With the calls first that need nothing, such as random draws, so that kernels run in one stretch."""
    early: set[Symbol] = set()
    for x in symbols:
        if x.kind is Kind.CALL and (x.detail.has_effect or x.detail.may_raise):
            if x.inputs:
                break
            early.add(x)
    return sorted(symbols, key=lambda x: not (x in early or (x.kind is Kind.RESULT and x.inputs[0] in early)))
