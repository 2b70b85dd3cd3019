"""A program with its machine code and its derivatives, each made at first need. Arrays in, arrays out."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.devices import is_cuda
from nbtensor._base.disturbances import undisturbed
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._core.targets import kernels_for
from nbtensor._njit import analysis
from nbtensor._njit.adjoint import sweeps
from nbtensor._njit.batching import batched_program
from nbtensor._njit.checkpoints import can_be_cut, in_segments
from nbtensor._njit.executable import Executable
from nbtensor._njit.memory import Located, Memory, NoRoom, OverBudget
from nbtensor._njit.program import Program
from nbtensor._njit.rewriting import pinned
from nbtensor._njit.tangents import tangent_program
from nbtensor._runtime import buffer_pool, native, progress

Positions = tuple[int, ...]
FIRST_ROOM = 1 << 20  # bytes for the local arrays and saved values of a GPU's threads


class Gradient(NamedTuple):
    code: Executable
    twinned: list[int]
    seeded: list[int]


class Tape(NamedTuple):
    """A forward sweep that has run. Its reverse sweep uses it up."""

    positions: Positions
    gradient: Gradient
    memory: Memory
    given: Sequence[Array]
    buffers: list[Array]
    numbers: Sequence[Any]
    located: list[Located]

    def results(self) -> list[Array]:
        return self.memory.results(self.located, self.buffers, False)

    def gradients(self, seeds: dict[int, Array], positions: Positions) -> list[Array]:
        """From the cotangents that are not zero, by the number of the result."""
        zeros = self.memory.zeros
        dense = [
            _dense(seeds[k]) if k in seeds else zeros(*self.located[k][1:]) for k in self.gradient.seeded
        ]
        self.memory.run("reverse", [*self.buffers, *dense], self.numbers)
        return [self.buffers[len(self.given) + self.gradient.twinned.index(k)] for k in positions]


def _once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Passes change the spaces that programs share, so one thread works at a time."""

    @functools.wraps(method)
    def cached(self: Routine, *key: Hashable) -> Any:
        if (found := self.made.get((method, key))) is None:
            with undisturbed(), native.compiling, progress.reported():
                found = self.made.setdefault((method, key), method(self, *key))
        return found

    return cached


class Routine:
    def __init__(self, program: Program, device: str, budget: int) -> None:
        self.program, self.device, self.budget = program, device, budget
        self.written = analysis.written(program)
        self.made: dict[Hashable, Any] = {}
        self._on_gpu, self._room = is_cuda(device), FIRST_ROOM
        self._last_stacks: dict[
            Any, int
        ] = {}  # the bytes that the last call saved, by the sizes of its arrays
        self._over_budget: Any = None  # the last numbers for which it needed checkpoints

    @_once
    def plain(self) -> Executable:
        return Executable({"forward": pinned(self.program)}, self._on_gpu)

    @_once
    def gradient(self, positions: Positions, is_cut: bool, masks: bool) -> Gradient:
        program = pinned(self.program)
        forward, reverse, twinned, seeded = sweeps(
            in_segments(program) if is_cut else program, positions, masks
        )
        return Gradient(Executable({"forward": forward, "reverse": reverse}, self._on_gpu), twinned, seeded)

    @_once
    def tangent(self, positions: Positions) -> Routine:
        return Routine(tangent_program(self.program, positions), self.device, self.budget)

    @_once
    def batched(self, flags: tuple[bool, ...]) -> Routine:
        return Routine(batched_program(self.program, flags, self._on_gpu), self.device, self.budget)

    @_once
    def varied_results(self, positions: Positions) -> list[bool]:
        varied = analysis.varied(self.program, positions)
        return [x.pointer.space in varied for x in self.program.results]

    @functools.cached_property
    def _limit(self) -> float:
        return self.budget if can_be_cut(self.program) else math.inf

    def run_in_place(self, arrays: Sequence[Array], numbers: Sequence[Any], wanted: int) -> list[Array]:
        """The first few results, on dense arrays of the host."""
        memory = Memory(self.plain())
        return memory.results(memory.run("forward", arrays, numbers)[:wanted], arrays, True)

    def run(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> list[Array]:
        memory, buffers, located = self._forward(self.plain(), arrays, numbers, None, False)
        return memory.results(located, buffers, True)

    def recorded(
        self, arrays: Sequence[Array], numbers: Sequence[Any], positions: Positions, masks: bool = False
    ) -> Tape:
        is_cut, masks = self._over_budget == numbers, masks or self._on_gpu
        gradient = self.gradient(positions, is_cut, masks)
        try:
            memory, buffers, located = self._forward(gradient.code, arrays, numbers, gradient.twinned, is_cut)
        except OverBudget:
            memory = None
        if memory is None:
            gradient, self._over_budget = self.gradient(positions, True, masks), numbers
            memory, buffers, located = self._forward(gradient.code, arrays, numbers, gradient.twinned, True)
        return Tape(positions, gradient, memory, arrays, buffers, numbers, located)

    def gradients(
        self,
        arrays: Sequence[Array],
        numbers: Sequence[Any],
        seeds: dict[int, Array],
        wanted: Positions,
        tapes: list[Tape],
    ) -> tuple[list[Array], int]:
        """With the bytes that were saved. It uses up any tape in `tapes` that still serves.

        The quick reverse sweep goes first, and the masked one follows if a gradient is not finite.
        """
        for masks in (False, True):
            try:
                tape: Any = tapes.pop()
            except IndexError:
                tape = None
            if (
                tape is None
                or not {*wanted} <= {*tape.positions}
                or not all(map(_is_unchanged, tape.given, arrays))
            ):
                tape = None  # first, so that its memory serves the new one
                tape = self.recorded(arrays, numbers, wanted, masks)
            found = tape.gradients(seeds, wanted)
            if self._on_gpu or all(math.isfinite(quiet().run(np.add.reduce, x, None)) for x in found):
                break
        return found, tape.memory.stack_bytes

    def _forward(
        self,
        code: Executable,
        arrays: Sequence[Array],
        numbers: Sequence[Any],
        twinned: list[int] | None,
        is_cut: bool,
    ) -> tuple[Any, list[Array], list[Located]]:
        """It works on copies of the arrays that it writes."""
        sizes = tuple(x.size for x in arrays)
        while True:
            buffers = [_copy(x) if k in self.written else _dense(x) for k, x in enumerate(arrays)]
            written = [buffers[k] for k in self.written]
            if self._on_gpu:
                from nbtensor._njit.gpu_memory import GpuMemory

                memory: Memory = GpuMemory(code, self.device, self._room, twinned is not None, written)
            else:
                memory = Memory(code, math.inf if twinned is None else self._limit, is_cut, written)
            memory.expected = self._last_stacks.get(sizes, 0)
            buffers += [memory.zeros(arrays[k].shape, arrays[k].dtype) for k in twinned or ()]
            try:
                located = memory.run("forward", buffers, numbers)
                self._last_stacks = {sizes: memory.stack_bytes} if twinned else self._last_stacks
                return memory, buffers, located
            except NoRoom as error:
                self._room = max(4 * self._room, 2 * error.args[0])


def _is_unchanged(read: Array, saved: Array) -> bool:
    """The tape points into the arrays that it read. The graph may have had to move them, or copy them."""
    return read is saved or (type(read) is np.ndarray and read.tobytes() == saved.tobytes())


def _copy(x: Array) -> Array:
    if type(x) is not np.ndarray:
        return kernels_for(x.device).elementwise.copy(x)
    out = buffer_pool.empty(x.shape, x.dtype)
    out[...] = x
    return out


def _dense(x: Array) -> Array:
    return x if x.flags.c_contiguous else _copy(x)
