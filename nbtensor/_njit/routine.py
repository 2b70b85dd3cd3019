"""A program that runs on arrays, with its machine code and derivatives, each built on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.critical_sections import uninterrupted
from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._core.targets import kernels_for
from nbtensor._njit import analysis
from nbtensor._njit.adjoint import sweeps
from nbtensor._njit.batching import batched_program
from nbtensor._njit.checkpoints import can_checkpoint, in_segments
from nbtensor._njit.executable import Executable
from nbtensor._njit.memory import ArenaFull, CallMemory, Located, OverBudget
from nbtensor._njit.program import LoopProgram
from nbtensor._njit.rewriting import with_live_pointers
from nbtensor._njit.tangents import tangent_program
from nbtensor._runtime import buffer_pool, native, progress

Positions = tuple[int, ...]
INITIAL_GPU_ARENA = 1 << 20  # bytes for the local arrays and saved values of a GPU's threads, at first


class CompiledGradient(NamedTuple):
    """The compiled sweeps of a gradient. `shadowed` and `seeded` are as in `adjoint.Sweeps`."""

    code: Executable
    shadowed: list[int]
    seeded: list[int]


class ForwardSweep(NamedTuple):
    """A forward sweep that has run, with its saved values. The reverse sweep consumes it."""

    positions: Positions
    gradient: CompiledGradient
    memory: CallMemory
    given: Sequence[Array]
    buffers: list[Array]
    numbers: Sequence[Any]
    located: list[Located]

    def results(self) -> list[Array]:
        return self.memory.results(self.located, self.buffers, False)

    def gradients(self, seeds: dict[int, Array], positions: Positions) -> list[Array]:
        """Run the reverse sweep. `seeds` maps the positions of results to their nonzero cotangents."""
        zeros = self.memory.zeros
        cotangents = [
            _contiguous(seeds[k]) if k in seeds else zeros(*self.located[k][1:]) for k in self.gradient.seeded
        ]
        self.memory.run("reverse", [*self.buffers, *cotangents], self.numbers)
        return [self.buffers[len(self.given) + self.gradient.shadowed.index(k)] for k in positions]


def _memoized(method: Callable[..., Any]) -> Callable[..., Any]:
    """Memoize a method under the compiler's lock, since passes mutate the alias sets that programs share."""

    @functools.wraps(method)
    def cached(self: Routine, *key: Hashable) -> Any:
        if (found := self.cache.get((method, key))) is None:
            with uninterrupted(), native.compiling, progress.reported():
                found = self.cache.setdefault((method, key), method(self, *key))
        return found

    return cached


class Routine:
    """A program for one `device`. `budget` is the number of bytes that a call may save for its gradient."""

    def __init__(self, program: LoopProgram, device: str, budget: int) -> None:
        self.program, self.device, self.budget = program, device, budget
        self.written = analysis.written(program)
        self.cache: dict[Hashable, Any] = {}
        self._on_gpu, self._arena_bytes = is_cuda(device), INITIAL_GPU_ARENA
        self._last_stacks: dict[Any, int] = {}  # the bytes that the last call saved, by its arrays' sizes
        self._over_budget: Any = None  # the scalar arguments of the last call that needed checkpoints

    @_memoized
    def primal(self) -> Executable:
        """Return the code of the program itself, which saves nothing for a gradient."""
        return Executable({"forward": with_live_pointers(self.program)}, self._on_gpu)

    @_memoized
    def gradient(self, positions: Positions, is_checkpointed: bool, masks: bool) -> CompiledGradient:
        program = with_live_pointers(self.program)
        forward, reverse, shadowed, seeded = sweeps(
            in_segments(program) if is_checkpointed else program, positions, masks
        )
        return CompiledGradient(
            Executable({"forward": forward, "reverse": reverse}, self._on_gpu), shadowed, seeded
        )

    @_memoized
    def tangent(self, positions: Positions) -> Routine:
        return Routine(tangent_program(self.program, positions), self.device, self.budget)

    @_memoized
    def batched(self, flags: tuple[bool, ...]) -> Routine:
        return Routine(batched_program(self.program, flags, self._on_gpu), self.device, self.budget)

    @_memoized
    def varied_results(self, positions: Positions) -> list[bool]:
        varied = analysis.varied(self.program, positions)
        return [x.pointer.alias_set in varied for x in self.program.results]

    @functools.cached_property
    def _limit(self) -> float:
        return self.budget if can_checkpoint(self.program) else math.inf

    def run_in_place(self, arrays: Sequence[Array], numbers: Sequence[Any], wanted: int) -> list[Array]:
        """Run directly on C-contiguous host arrays, and return the first `wanted` results."""
        memory = CallMemory(self.primal())
        return memory.results(memory.run("forward", arrays, numbers)[:wanted], arrays, True)

    def run(self, arrays: Sequence[Array], numbers: Sequence[Any]) -> list[Array]:
        memory, buffers, located = self._forward(self.primal(), arrays, numbers, None, False)
        return memory.results(located, buffers, True)

    def run_forward_sweep(
        self, arrays: Sequence[Array], numbers: Sequence[Any], positions: Positions, masks: bool = False
    ) -> ForwardSweep:
        """Run the forward sweep of a gradient. One that exceeds the budget runs again with checkpoints."""
        is_checkpointed, masks = self._over_budget == numbers, masks or self._on_gpu
        gradient = self.gradient(positions, is_checkpointed, masks)
        try:
            memory, buffers, located = self._forward(
                gradient.code, arrays, numbers, gradient.shadowed, is_checkpointed
            )
        except OverBudget:
            memory = None
        if memory is None:
            gradient, self._over_budget = self.gradient(positions, True, masks), numbers
            memory, buffers, located = self._forward(gradient.code, arrays, numbers, gradient.shadowed, True)
        return ForwardSweep(positions, gradient, memory, arrays, buffers, numbers, located)

    def gradients(
        self,
        arrays: Sequence[Array],
        numbers: Sequence[Any],
        seeds: dict[int, Array],
        wanted: Positions,
        kept_sweeps: list[ForwardSweep],
    ) -> tuple[list[Array], int]:
        """Return the gradients at `wanted` and the size of the stack.

        A forward sweep in `kept_sweeps` is consumed, and is run again if it is missing or stale. The reverse
        sweep first runs with plain multiplication. If a gradient is not finite, both sweeps run again with
        zero masking.
        """
        for masks in (False, True):
            try:
                sweep: Any = kept_sweeps.pop()
            except IndexError:
                sweep = None
            if (
                sweep is None
                or not {*wanted} <= {*sweep.positions}
                or not all(map(_is_unchanged, sweep.given, arrays))
            ):
                sweep = None  # free the old sweep first, so that the new one can reuse its memory
                sweep = self.run_forward_sweep(arrays, numbers, wanted, masks)
            found = sweep.gradients(seeds, wanted)
            if self._on_gpu or all(math.isfinite(quiet().run(np.add.reduce, x, None)) for x in found):
                break
        return found, sweep.memory.stack_bytes

    def _forward(
        self,
        code: Executable,
        arrays: Sequence[Array],
        numbers: Sequence[Any],
        shadowed: list[int] | None,
        is_checkpointed: bool,
    ) -> tuple[Any, list[Array], list[Located]]:
        """Run the forward program of `code`. Arguments that it writes to are copied first."""
        sizes = tuple(x.size for x in arrays)
        while True:
            buffers = [_copy(x) if k in self.written else _contiguous(x) for k, x in enumerate(arrays)]
            written = [buffers[k] for k in self.written]
            if self._on_gpu:
                from nbtensor._njit.gpu_memory import GpuMemory

                memory: CallMemory = GpuMemory(
                    code, self.device, self._arena_bytes, shadowed is not None, written
                )
            else:
                memory = CallMemory(
                    code, math.inf if shadowed is None else self._limit, is_checkpointed, written
                )
            memory.expected = self._last_stacks.get(sizes, 0)
            buffers += [memory.zeros(arrays[k].shape, arrays[k].dtype) for k in shadowed or ()]
            try:
                located = memory.run("forward", buffers, numbers)
                if shadowed:
                    self._last_stacks = {sizes: memory.stack_bytes}
                return memory, buffers, located
            except ArenaFull as error:
                self._arena_bytes = max(4 * self._arena_bytes, 2 * error.args[0])


def _is_unchanged(read: Array, saved: Array) -> bool:
    """Return whether the array that a sweep points into equals autograd's saved one, which may be a copy."""
    return read is saved or (type(read) is np.ndarray and read.tobytes() == saved.tobytes())


def _copy(x: Array) -> Array:
    if type(x) is not np.ndarray:
        return kernels_for(x.device).elementwise.copy(x)
    out = buffer_pool.empty(x.shape, x.dtype)
    out[...] = x
    return out


def _contiguous(x: Array) -> Array:
    return x if x.flags.c_contiguous else _copy(x)
