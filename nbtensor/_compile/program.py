"""A schedule as something to call: its kernels compiled, its buffers placed, and a function that runs them.

The kernels between two steps in Python are one call of the executor. Intermediates live in a frame that each
running call has to itself, and results are new arrays.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.disturbances import no_fork
from nbtensor._base.dtypes import Array, DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._compile.arena import ALIGNMENT, offsets_for
from nbtensor._compile.schedule import Kernel, Schedule, Update
from nbtensor._core import targets
from nbtensor._graph.abstract import Source, vector_of, viewed
from nbtensor._graph.builder import Builder
from nbtensor._graph.products import window_of
from nbtensor._graph.symbols import Kind, Symbol, base_of, listing
from nbtensor._kernels import cpu
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime import blas_threads, buffer_pool, executor


class Step(NamedTuple):
    """A fused kernel, with the shape that it loops over, or a lone op, with that of its result."""

    ops: tuple[str, ...]
    shape: tuple[int, ...]
    source: str | None
    in_python: bool = False

    def __str__(self) -> str:
        counts = {name: self.ops.count(name) for name in self.ops}
        ops = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
        if self.source:
            return f"fused over {self.shape}: {ops}"
        return f"{ops} to {self.shape}{', from Python' * self.in_python}"


class _Device(NamedTuple):
    """A launch, and where."""

    launch: Launch
    device: str


class Program:
    """`run` takes the arrays of the sources that `inputs` numbers, and gives a dense one for each result."""

    def __init__(
        self, graph: Builder, sources: Sequence[Source], results: Sequence[Symbol], updates: Sequence[Update]
    ) -> None:
        schedule = Schedule(graph, results, updates)
        self.inputs = [k for k, x in enumerate(sources) if x.symbol in schedule.memories]
        self._sources = [sources[k] for k in self.inputs]
        ops = [x.size for x in schedule.symbols if x.kind is not Kind.VIEW]
        self.elements_for_each_op = sum(ops) // max(1, len(ops))
        self.steps: list[Step] = []
        self._schedule, self._scope = schedule, dict(_SCOPE)
        self._homes: dict[Memory, tuple[str, int]] = {}  # the variable of an array, and the offset in bytes
        self._slots = {"frame": executor.FRAME_SLOT}
        self._results: dict[Symbol, list[Symbol]] = {}  # of each call
        for x in (x for x in schedule.symbols if x.kind is Kind.RESULT):
            self._results.setdefault(x.inputs[0], []).append(x)
        self.listing = functools.partial(listing, schedule.symbols, schedule.results)
        self.run = self._function(self._commands())
        del self._sources, self._schedule, self._results, self._homes

    def _commands(self) -> list[_Device | Symbol]:
        """What is never read is not stored, so this goes from the last step to the first."""
        schedule, found = self._schedule, list[_Device | Symbol]()
        memories = schedule.memories
        needed = {
            *schedule.moved,
            *(memories[x] for x in (*schedule.results, *(x.symbol for x in self._sources))),
        }
        for step in reversed(schedule.steps):
            if isinstance(step, Kernel):
                step.outputs = [out for out in step.outputs if out.place.memory in needed]
                if not step.outputs:
                    continue
                device, nest = step.outputs[0].place.memory.device, step.nest()
                needed.update(load.place.memory for load in nest.loads)
                launches = targets.kernels_of(device).nest.launches(nest)
                ops = [x.name for x in sorted(step.body, key=lambda x: x.number) if _is_shown(x)]
                self.steps.append(
                    Step(tuple(ops or ["copy"]), step.shape, "\n\n".join(x.source for x in launches))
                )
                found += [_Device(launch, device) for launch in reversed(launches)]
                continue
            needed.update(memories[base_of(x)] for x in step.inputs)
            if step.kind is Kind.MATMUL:
                operands = [(memories[base_of(x)], window_of(x)) for x in (*step.inputs, step)]
                found += [
                    _Device(launch, CPU) for launch in reversed(cpu.products.launches(operands, step.dtype))
                ]
                self.steps.append(Step((step.name,), step.shape, None))
            else:
                found.append(step)
                shape = next((x.shape for x in self._results.get(step, ())), ())
                self.steps += [Step((step.name,), shape, None, True)] * (not step.detail.flagged)
        self.steps.reverse()
        return found[::-1]

    def _used_by(self, command: _Device | Symbol) -> list[Memory]:
        if isinstance(command, _Device):
            return [word for word in command.launch.words if isinstance(word, Memory)]
        return [
            self._schedule.memories[base_of(x)] for x in (*command.inputs, *self._results.get(command, ()))
        ]

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _function(self, commands: list[_Device | Symbol]) -> Callable[..., tuple[Array, ...]]:
        schedule, homes = self._schedule, self._homes
        memories, uses = schedule.memories, [*map(self._used_by, commands)]
        for k, source in enumerate(self._sources):
            homes[memories[source.symbol]] = f"a{k}", -source.window.offset * source.symbol.dtype.itemsize
        homes |= {own: homes[memory] for own, memory in schedule.moved.items()}
        homes |= {memories[x]: (f"r{k}", 0) for k, x in enumerate(schedule.symbols) if x.kind is Kind.RESULT}
        lines = []
        for k, x in enumerate(schedule.results):
            if memories[x] not in homes:
                homes[memories[x]] = f"o{k}", 0
                lines.append(f"o{k} = {self._allocation(x.shape, x.dtype, x.device)}")
        self._place_constants({memory for used in uses for memory in used})
        first, last = self._place_intermediates(uses)
        kept = {homes[memories[x]][0] for x in schedule.results}
        last_uses = {homes[memory][0]: k for k, used in enumerate(uses) for memory in used}
        native: list[_Device | Symbol] = []
        for k, command in enumerate(commands):
            if command.device[1] != "u" and (isinstance(command, _Device) or command.detail.flagged):
                native.append(command)
                continue
            lines += self._native(native) + self._in_python(command)
            for spent in (*native, command):
                names = {homes[memory][0] for memory in self._used_by(spent)}
                lines += [
                    f"{name} = None" for name in names - kept if name[0] == "r" and last_uses[name] <= k
                ]
            native = []
        results = [
            self._array(x) if homes[memories[x]][0][0] == "r" else homes[memories[x]][0]
            for x in schedule.results
        ]
        lines = [
            *first,
            *lines,
            *self._native(native),
            *last,
            f"return ({''.join(f'{x}, ' for x in results)})",
        ]
        head = f"def run({', '.join(f'a{k}' for k in range(len(self._sources)))}):"
        exec(compile("\n    ".join([head, *lines]), "<fused program>", "exec"), self._scope)
        return self._scope.pop("run")

    # Memory

    def _allocation(self, shape: Shape, dtype: DType, device: str) -> str:
        if is_cuda(device):
            return f"empty_on({shape}, {self._constant(dtype)}, {device!r})"
        is_small = np.prod(shape) * dtype.itemsize < buffer_pool.POOLED_BYTES and cpu.tuning.cache_bytes()
        return f"{'small' if is_small else 'large'}({shape}, {self._constant(dtype)})"

    def _place_constants(self, used: set[Memory]) -> None:
        """Those of a device are in one array."""
        pools: dict[str, list[tuple[Memory, Array]]] = {}
        for x, memory in self._schedule.memories.items():
            if x.kind is Kind.CONSTANT and memory in used:
                pools.setdefault(memory.device, []).append((memory, x.detail))
        for device, constants in pools.items():
            name, parts, size = f"constants_{len(self._scope)}", [], 0
            for memory, array in constants:
                self._homes[memory] = name, size
                parts.append(array.tobytes() + bytes(-array.nbytes % 16))
                size += len(parts[-1])
            self._scope[name] = targets.placed(
                np.frombuffer(b"".join([*parts, bytes(16)]), uint8).copy(), device
            )

    def _place_intermediates(self, uses: list[list[Memory]]) -> tuple[list[str], list[str]]:
        """The lines that get the frames, and those that give them back."""
        loose = [[memory for memory in used if memory not in self._homes] for used in uses]
        slots = executor.FREE_SLOTS + len({name for name, _ in self._homes.values()})
        first, last = [], []
        for k, device in enumerate(dict.fromkeys([CPU, *(x.device for used in loose for x in used)])):
            name, start = (f"frame_{k}", 0) if k else ("frame", 8 * slots)
            offsets, size = offsets_for([[x for x in used if x.device == device] for used in loose], start)
            self._homes |= {memory: (name, offset) for memory, offset in offsets.items()}
            if k or size >= buffer_pool.POOLED_BYTES:
                first.append(f"{name} = {self._allocation((size,), uint8, device)}")
            else:
                self._scope["spare"] = []
                first += [
                    "try:",
                    "    frame = spare.pop()",
                    "except IndexError:",
                    f"    frame = aligned({size})",
                ]
                last.append("spare.append(frame)")
        return first, last

    def _array(self, x: Symbol) -> str:
        """Source for `x` as an array."""
        base, window = base_of(x), window_of(x)
        name, offset = self._homes[self._schedule.memories[base]]
        if name[0] == "a":
            source = self._sources[int(name[1:])]
            if (window.plain(), x.dtype) == (source.window.plain(), source.symbol.dtype):
                return name
            name, offset = f"vector_of({name})", 0
        window = window._replace(offset=window.offset + offset // x.dtype.itemsize)
        return f"viewed({name}, {self._constant(window)}, {self._constant(x.dtype)})"

    def _address(self, memory: Memory, offset: int = 0) -> list[int]:
        """As a slot, and an offset in bytes."""
        name, start = self._homes[memory]
        return [self._slots.setdefault(name, executor.FRAME_SLOT + len(self._slots)), start + offset]

    def _words(self, launch: Launch) -> list[int]:
        words = list(launch.words)
        for k, word in enumerate(words):
            if isinstance(word, Memory):
                words[k : k + 2] = (
                    self._address(word, words[k + 1])
                    if word.device == CPU
                    else (0, self._homes[word][1] + words[k + 1])
                )
        return words

    # Steps

    def _native(self, commands: list[_Device | Symbol]) -> list[str]:
        if not commands:
            return []
        table, reports = [], list[str]()
        for command in commands:
            if isinstance(command, _Device):
                launch = command.launch
                table.append(
                    executor.Command(cpu.nest.compiled(launch.source), self._words(launch), *launch[2:])
                )
            else:
                flag = self._schedule.memories[base_of(command.inputs[0])]
                table.append(executor.Command(0, self._address(flag)))
                reports += [f"    if failed == {len(reports) // 2 + 1}:", f"        {self._report(command)}"]
        names = [*dict.fromkeys(self._homes[x][0] for command in commands for x in self._used_by(command))]
        names = [name for name in names if name != "frame"]
        slots = [self._slots.setdefault(name, executor.FRAME_SLOT + len(self._slots)) for name in names]
        run, arrays = self._constant(executor.runner(slots, table)), "".join(f", {name}" for name in names)
        if any(command.calls_blas for command in table):
            call = f"with_blas({run}, frame{arrays})"
        else:
            call = f"{run}(frame, {'control()' if any(x.tasks > 1 for x in table) else 'SERIAL'}{arrays})"
        return [f"if failed := {call}:", *reports] if reports else [call]

    def _report(self, check: Symbol) -> str:
        arrays = ", ".join(map(self._array, check.inputs[1:]))
        return f"report({self._constant(check.detail.function)}, {arrays})"

    def _in_python(self, command: _Device | Symbol) -> list[str]:
        if isinstance(command, _Device):
            memories, launch = list(dict.fromkeys(self._used_by(command))), command.launch
            words = targets.placed(np.array([*self._words(launch), 0], int64), command.device)
            kernel, table = (
                targets.kernels_of(command.device).nest.compiled(launch.source, len(memories)),
                self._constant(words),
            )
            arrays = ", ".join([table, *(self._homes[memory][0] for memory in memories)])
            return [f"{self._constant(kernel)}.run({table}.gpu, {launch.tasks}, {arrays})"]
        if command.detail.flagged:
            return [f"if on_host({self._array(command.inputs[0])}).item():", f"    {self._report(command)}"]
        arrays = ", ".join(map(self._array, command.inputs))
        lines = [f"found = {self._constant(command.detail.function)}({arrays})"]
        for x in self._results.get(command, ()):
            name, kind = (
                self._homes[self._schedule.memories[x]][0],
                self._constant((x.name, x.shape, x.dtype)),
            )
            lines.append(f"{name} = conformed(found, {x.detail}, *{kind})")
        return [*lines, "found = None"]


def _is_shown(x: Symbol) -> bool:
    """A reduction is listed once, and conversions on the way to an op are not."""
    return bool(x.name) and (x.kind is not Kind.MAP or x.detail.expression != "x")


def _aligned(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :]


def _large(shape: Shape, dtype: DType) -> Array:
    """Aligned to a cache line, as the pool's blocks are."""
    if (size := int(np.prod(shape)) * dtype.itemsize) < buffer_pool.POOLED_BYTES:
        return _aligned(size)[:size].view(dtype).reshape(shape)
    return buffer_pool.empty(shape, dtype)


def _with_blas(run: Callable[..., int], frame: Array, *arrays: Array) -> int:
    with no_fork():
        return blas_threads.borrow(lambda threads: run(frame, executor.control(threads), *arrays))


def _report(function: Callable[..., Any], *arrays: Array) -> None:
    function(*arrays)
    raise RuntimeError("fuse: a tensor changed while it was being checked")


def _conformed(found: Any, number: int, name: str, shape: Shape, dtype: DType) -> Array:
    """A result of a call, which kernels will trust to be dense and of this type."""
    array = found[number] if isinstance(found, tuple | list) else found
    if (array.shape, array.dtype) != (shape, dtype):
        raise RuntimeError(f"fuse: {name} gave {array.dtype} of shape {array.shape}, not {dtype} of {shape}")
    return array if array.flags.c_contiguous and array.flags.writeable else targets.duplicate(array)


_SCOPE: dict[str, Any] = {
    "SERIAL": executor.SERIAL,
    "aligned": _aligned,
    "conformed": _conformed,
    "control": executor.control,
    "empty_on": targets.empty,
    "large": _large,
    "on_host": targets.on_host,
    "report": _report,
    "small": np.empty,
    "vector_of": vector_of,
    "viewed": viewed,
    "with_blas": _with_blas,
}
