"""Scheduling a graph: which symbols share a kernel, the order of the steps, and which writes are in place.

Fusion is greedy, in program order. A stored symbol joins the latest kernel that has the same loops and
touches some of the same arrays, if all its inputs are ready by then. A write has a kernel of its own.

The caller's memory is written only after the last step that can raise. The exception is a small write to a
large tensor, which is made in place and undone if a later step raises.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import bool_
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._compile.footprints import border_of
from nbtensor._compile.fusion_group import FusionGroup
from nbtensor._compile.overwrites import sequence_writes
from nbtensor._compile.patterns import KernelInstance, PatternCache
from nbtensor._compile.storage import StoragePlan
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import FUSIBLE, UNOWNED, Call, Kind, Symbol, Write, ancestors, base_of, loop_of
from nbtensor._graph.writes import store
from nbtensor._kernels.scalar.nest import Memory

# The cost of saving what a write replaces, in elements copied: for each element, and for each write.
UNDO_COST = 4, 1024
# From this size on, on the CPU and on a GPU, a write pays for the extra steps that copy only its border.
MIN_DOUBLE_BUFFERED = 1 << 11, 1 << 20
MIN_COVERED = 0.6  # the share of its base that such a write must cover, or the whole base is copied


class InputUpdate(NamedTuple):
    """A write to the caller's memory: within `window`, the input `symbol` ends up as `value`."""

    symbol: Symbol
    window: Window
    value: Symbol


class Schedule:
    """The `steps` of a graph, and the `memories` of its stored symbols.

    A step is a `FusionGroup`, or the symbol of a matrix product or of a call. For the body of a loop, `given`
    has the memories of the inputs, which are not the caller's.
    """

    def __init__(
        self, graph: Builder, results: Sequence[Symbol], updates: Sequence[InputUpdate],
        given: dict[Symbol, Memory] | None = None,
    ) -> None:  # fmt: skip
        self.carried: dict[Symbol, list[Memory]] = {}  # the memories of each loop's carry
        self._given = given or {}
        self.steps: list[FusionGroup | Symbol] = []
        self.memories: dict[Symbol, Memory] = {}
        self.moved: dict[Memory, Memory] = {}  # outputs that are stored straight into an input's memory
        self._inputs: set[Memory] = set()
        self._snapshots: dict[Symbol, Symbol] = {}
        self._undo_costs: dict[Memory, int] = collections.defaultdict(int)
        self._graph, self._positions = graph, dict[Symbol, int]()
        self._first_writes: dict[Memory, int] = {}  # the position of the step that first writes each memory
        self._patterns = PatternCache(self.memories)
        # The latest kernel that touches each symbol, for each iteration space.
        self._latest: dict[tuple[Any, Shape], FusionGroup] = {}
        symbols = ancestors([*results, *(update.value for update in updates), *graph.effects])
        for x in symbols:
            if x.scope is not None:
                raise x.scope.escape()
        assert given is None or all(x in given for x in symbols if x.kind is Kind.INPUT)
        self.symbols, changed = sequence_writes(symbols)
        updates = [x._replace(value=changed.get(x.value, x.value)) for x in updates]
        # Each write or loop on the way from an input to its update, with the base that it changes.
        self._chains: set[tuple[Symbol, Symbol]] = set()
        self._input_of: dict[Symbol, Symbol] = {}  # the input whose memory each symbol may be in
        for update in updates:
            for value, op, base in _chain(update):
                self._chains.add((op, base))
                self._input_of[value] = update.symbol
        self.results = self._unshare_results([changed.get(x, x) for x in results])
        updates = [*map(self._unshare_update, updates)]
        self._finals = {update.value for update in updates}
        self._plan = StoragePlan(self.symbols, [*self.results, *self._finals])
        fallible = [x.number for x in self.symbols if x.kind is Kind.CALL and x.detail.may_raise]
        self._safe_from = max(fallible, default=-1) if given is None else -1  # no later symbol can raise
        graph.name, stored = "", self._plan.stored
        for x in _hoist_calls([x for x in self.symbols if x in stored]):
            self._add(x)
        self._commit(updates)

    def instance(self, kernel: FusionGroup) -> KernelInstance:
        """Return the instance that computes all the outputs of `kernel` together."""
        if len(kernel.instances) == 1:
            return kernel.instances[0]
        return self._patterns.instance(_space(kernel.shape), kernel.outputs)

    def _fresh_copy(self, x: Symbol, name: str) -> Symbol:
        self._graph.name = name
        self.symbols.append(copy := self._graph.fresh_copy(x))
        return copy

    def _unshare_update(self, update: InputUpdate) -> InputUpdate:
        """Return `update`, with its value copied if that could be in the memory of another input."""
        x = update.value
        is_shared = x.kind in UNOWNED or self._input_of.get(x, update.symbol) is not update.symbol
        return update._replace(value=self._fresh_copy(x, "setitem")) if is_shared else update

    def _unshare_results(self, results: Sequence[Symbol]) -> list[Symbol]:
        """Return `results`, with a copy for each one that would not have memory of its own."""
        distinct: dict[Symbol, None] = {}
        for x in results:
            shared = x in distinct or x.kind in UNOWNED or x in self._input_of
            distinct[self._fresh_copy(x, "copy") if shared else x] = None
        return list(distinct)

    def _add(self, x: Symbol) -> None:
        """Give the stored symbol `x` its memory, and add the step that computes it."""
        if x.kind is Kind.WRITE:
            return self._write(x)
        memory = self._given.get(x) or _memory_for(x)
        if x.kind is Kind.RESULT and x.inputs[0] in self.carried:
            memory = self.carried[x.inputs[0]][x.detail]
        elif (loop := loop_of(x)) is not None:
            self.carried[x] = [
                self.memories[first] if self._may_change(first, x) else self._duplicate(first)
                for first in x.inputs[: len(loop.nexts)]
            ]
        if x.kind in FUSIBLE:
            self._fuse(x, memory)
        elif x.kind in (Kind.MATMUL, Kind.CALL):
            self._positions[x] = len(self.steps)
            self.steps.append(x)
        else:
            self._positions[x] = self._positions[x.inputs[0]] if x.inputs else -1
        self.memories[x] = memory
        if x.kind is not Kind.EMPTY:
            self._first_writes.setdefault(memory, self._positions[x])
        if x.kind is Kind.INPUT:
            self._inputs.add(memory)
        return None

    def _kernel(
        self, shape: Shape, x: Symbol, memory: Memory, instance: KernelInstance | None = None
    ) -> FusionGroup:
        instance = instance or self._patterns.instance(_space(shape), {x: memory})
        kernel = FusionGroup(
            shape, len(self.steps), {x: memory}, [instance], set(instance.body), set(instance.leaves)
        )
        self._first_writes.setdefault(memory, kernel.position)
        self.steps.append(kernel)
        return kernel

    def _fuse(self, x: Symbol, memory: Memory) -> None:
        """Add `x` to the latest kernel that shares its loops and some symbol, or else start a new kernel."""
        shape = (x.inputs[0] if x.kind is Kind.FOLD else x).shape
        instance = self._patterns.instance(space := _space(shape), {x: memory})
        keys = (
            [(y, space) for y in (*instance.body, *instance.leaves) if y.size > 1]
            if space
            else [(x.device, space)]
        )
        ready = max([self._positions[leaf] for leaf in instance.leaves], default=-1)
        candidates = [self._latest[key] for key in keys if key in self._latest]
        kernel = max(candidates, key=lambda kernel: kernel.position, default=None)
        if kernel is None or kernel.position < ready or not kernel.can_join(instance):
            kernel = self._kernel(shape, x, memory, instance)
        else:
            kernel.join(x, memory, instance)
        self._positions[x] = kernel.position
        self._latest |= dict.fromkeys(keys, kernel)

    def _may_change(self, base: Symbol, x: Symbol) -> bool:
        """Whether the write or loop `x` may take over the memory of `base`."""
        memory = self.memories[base]
        if base.kind is Kind.CONSTANT or self._plan.last_read[base] > x.number:
            return False
        if x.kind is Kind.CALL and [*map(base_of, x.inputs)].count(base) > 1:
            return False
        if memory not in self._inputs:
            return True
        if (x, base) not in self._chains or x.number > self._safe_from:
            return (x, base) in self._chains
        # Many small writes may cost more to make undoable than a copy there and back does.
        return x.kind is Kind.WRITE and _undo_cost(x) < x.size and self._undo_costs[memory] < 2 * x.size

    def _duplicate(self, base: Symbol, parts: Sequence[Window] | None = None) -> Memory:
        """Return new memory with a copy of `base`, or only of the windows in `parts`."""
        memory = Memory(self.memories[base].nbytes, self.memories[base].device)
        if base.kind is not Kind.EMPTY and base.size:
            for window in [Window.whole(base.shape)] if parts is None else parts:
                self._copy(self._view(base, window), memory, window)
        return memory

    def _view(self, x: Symbol, window: Window) -> Symbol:
        """Make a view without the builder's rewrites, which could lead back to overwritten values."""
        return self._graph.new(Kind.VIEW, window.shape, x.dtype, x.device, [x], window)

    def _prepare_undo(self, x: Symbol) -> None:
        """Save what the write `x` is about to replace in the caller's memory, and where."""
        (base, values, *indices), write, graph = x.inputs, x.detail, self._graph
        self._undo_costs[self.memories[base]] += _undo_cost(x)
        old = target = self._view(base, write.window)
        if indices:
            old = graph.new(Kind.GATHER, values.shape, x.dtype, x.device, [target, *indices], write.axis)
        restore = functools.partial(store, write._replace(adds=False), x.device)
        operands = [target, *map(self._snapshot, (old, *indices))]
        call = Call(restore, has_effect=False, may_raise=False, is_undo=True)
        self.steps.append(graph.new(Kind.CALL, (), bool_, x.device, operands, call))

    def _snapshot(self, x: Symbol) -> Symbol:
        """Return a copy of `x` that no other step reads or writes."""
        if x not in self._snapshots:
            copy = self._snapshots[x] = self._graph.fresh_copy(x)
            self._copy(x, memory := _memory_for(copy), Window.whole(x.shape))
            self.memories[copy] = memory
        return self._snapshots[x]

    def _write(self, x: Symbol) -> None:
        """Schedule a write: in place if that is safe, and otherwise into a copy of its base."""
        base, *operands = x.inputs
        memory, shape, instance = self.memories[base], operands[0].shape, None
        is_in_place = self._may_change(base, x)
        if is_in_place:
            instance = self._patterns.instance(_space(shape), {x: memory})
        is_hazard = (
            instance is not None and operands[0].size > 1 and base in instance.leaves and instance.is_hazard()
        )
        ends_here = x in self._finals and memory in self._inputs
        if is_hazard and not ends_here and _border(x) is not None:
            is_in_place = is_hazard = False  # double buffering, in which only the border is copied
        if not is_in_place:
            memory, instance = self._duplicate(base, _border(x)), None
        elif memory in self._inputs and x.number <= self._safe_from:
            self._prepare_undo(x)
        written = x
        if is_hazard:  # stage its operands, so that it reads nothing that it has overwritten
            staged = [*map(self._graph.fresh_copy, operands)]
            for operand in staged:
                self._add(operand)
            written = Symbol(x.kind, x.shape, x.dtype, x.device, (base, *staged), x.detail, x.name, x.number)
            instance = None
        self._positions[x] = self._kernel(shape, written, memory, instance).position
        self.memories[x] = memory

    def _copy(self, x: Symbol, memory: Memory, window: Window) -> None:
        """Add a kernel that copies `x` into this window of `memory`."""
        blank = self._graph.new(Kind.EMPTY, (memory.nbytes // x.dtype.itemsize,), x.dtype, x.device)
        write = self._graph.new(
            Kind.WRITE, blank.shape, x.dtype, x.device, [blank, x], Write(window, 0, False)
        )
        self._kernel(x.shape, write, memory)

    def _commit(self, updates: Sequence[InputUpdate]) -> None:
        """Get each update into its input's memory.

        The kernel that computes it stores there directly, if no later step can raise or needs the old values.
        Otherwise a copy is added at the end.
        """
        last_reads, last_fallible = dict[Memory, int](), 0
        for k, step in enumerate(self.steps if updates else ()):
            for x in step.leaves if isinstance(step, FusionGroup) else map(base_of, step.inputs):
                last_reads[self.memories[x]] = k
            if isinstance(step, Symbol) and step.kind is Kind.CALL and step.number <= self._safe_from:
                last_fallible = k
        taken = {self.memories[x] for x in self.results}
        for symbol, window, value in updates:
            memory = self.memories.setdefault(symbol, self._given.get(symbol) or _memory_for(symbol))
            if (value_memory := self.memories[value]) is memory:
                continue
            first_write = self._first_writes.get(value_memory, -1)
            if (
                value_memory not in taken
                and math.prod(window.shape) == symbol.size
                and first_write >= max(last_fallible, last_reads.get(memory, 0))
                and isinstance(first := self.steps[first_write], FusionGroup)
                and first.may_redirect(value_memory, memory)
            ):
                value_memory.is_aligned, self.moved[value_memory] = False, memory
                taken.add(value_memory)
            else:
                self._copy(self._view(value, window.plain()), memory, window)


def _space(shape: Shape) -> Shape:
    """Return the iteration space for `shape`, which has no axes of size 1."""
    return tuple([size for size in shape if size > 1])


def _memory_for(x: Symbol) -> Memory:
    aligned = x.kind not in (Kind.INPUT, Kind.RESULT)
    constant = x.detail if x.kind is Kind.CONSTANT else None
    return Memory(x.size * x.dtype.itemsize, x.device if is_cuda(x.device) else CPU, aligned, constant)


def _chain(update: InputUpdate) -> list[tuple[Symbol, Symbol, Symbol]]:
    """Return the value, op and base of each step from an input to its update, if all are writes or loops."""
    links, x = [], update.value
    while x.kind is Kind.WRITE or (x.kind is Kind.RESULT and loop_of(x.inputs[0])):
        op, place = (x, 0) if x.kind is Kind.WRITE else (x.inputs[0], x.detail)
        links.append((x, op, op.inputs[place]))
        x = op.inputs[place]
    return links if x is update.symbol else []


def _undo_cost(write: Symbol) -> int:
    each, fixed = UNDO_COST
    return each * write.inputs[1].size + fixed


def _border(write: Symbol) -> list[Window] | None:
    """Return the windows of its base that `write` leaves, if they are small enough to copy alone."""
    size = write.inputs[1].size
    if (
        len(write.inputs) > 2
        or write.detail.adds
        or size < max(MIN_DOUBLE_BUFFERED[is_cuda(write.device)], write.size * MIN_COVERED)
    ):
        return None
    return border_of(write.detail.window, write.size)


def _hoist_calls(symbols: list[Symbol]) -> list[Symbol]:
    """Move calls with no inputs, such as random draws, first, so that the kernels run in one stretch."""
    early: set[Symbol] = set()
    for x in symbols:
        if x.kind is Kind.CALL and (x.detail.has_effect or x.detail.may_raise):
            if x.inputs:
                break
            early.add(x)
    if not early:
        return symbols
    return sorted(symbols, key=lambda x: not (x in early or (x.kind is Kind.RESULT and x.inputs[0] in early)))
