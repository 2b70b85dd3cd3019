"""Making a graph callable: compiling its kernels, placing its buffers, and generating a function to run them.

All the kernels between two calls of Python are one call of the native executor. Intermediates live in a
frame, a block of memory that each running call has to itself. Results are new arrays.

In the generated source, `a<k>` is an input, `o<k>` a result, `r<k>` an array that a Python call returned, and
`c<k>` a constant.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.dtypes import Array, DType, uint8
from nbtensor._base.shapes import Shape
from nbtensor._compile.arena import ALIGNMENT, GPU_ALIGNMENT, plan_offsets
from nbtensor._compile.commands import (
    ArrayOperand,
    Check,
    CommandList,
    Jump,
    NativeCall,
    PythonCall,
    SymbolicCommand,
    Undo,
    operand_of,
)
from nbtensor._compile.program_scope import SCOPE
from nbtensor._compile.schedule import InputUpdate, Schedule
from nbtensor._core import targets
from nbtensor._graph import loops
from nbtensor._graph.abstract import InputSource
from nbtensor._graph.builder import Builder
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import Kind, Symbol, listing
from nbtensor._kernels import cpu
from nbtensor._kernels.scalar.nest import Launch, Memory
from nbtensor._runtime import buffer_pool, executor
from nbtensor._runtime.cuda.discovery import gpu_for
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES


def sources_and_updates(trace: TraceState) -> tuple[list[InputSource], list[InputUpdate]]:
    """Return the inputs of a trace, and its writes to them, as `CompiledProgram` takes them."""
    pairs = [(buffer.source, buffer.value) for buffer in trace.sources.buffers.values() if buffer.source]
    updates = [InputUpdate(x.symbol, x.window, value) for x, value in pairs if x.is_written]
    return [x for x, _ in pairs], updates


class CompiledProgram:
    """A compiled graph. `run` takes an array for each of the `sources` whose position is in `inputs`.

    It performs the `updates` on those arrays, and returns a dense array for each of the `results`.
    """

    def __init__(
        self,
        graph: Builder,
        sources: Sequence[InputSource],
        results: Sequence[Symbol],
        updates: Sequence[InputUpdate],
    ) -> None:
        graph, roots = loops.prune(graph, [*results, *(x.value for x in updates)])
        updates = [x._replace(value=value) for x, value in zip(updates, roots[len(results) :], strict=True)]
        schedule = Schedule(graph, roots[: len(results)], updates)
        self.inputs = [k for k, x in enumerate(sources) if x.symbol in schedule.memories]
        self._sources = [sources[k] for k in self.inputs]
        sizes = [x.size for x in schedule.symbols if x.kind is not Kind.VIEW]
        self.elements_per_op = sum(sizes) // max(1, len(sizes))
        self._schedule, self._scope = schedule, dict(SCOPE)
        # For each memory, the variable of the array that holds it, and its offset there in bytes.
        self._locations: dict[Memory, tuple[str, int]] = {}
        self._slots = {"frame": executor.FRAME_SLOT}  # where the executor finds the address of each variable
        self._written = {schedule.memories[x.symbol] for x in updates}
        self._commands = CommandList(schedule, [schedule.memories[x.symbol] for x in self._sources])
        self.steps = self._commands.steps
        self.listing = functools.partial(listing, schedule.symbols, schedule.results)
        self._undos: list[Undo] = []
        # How many undos precede each command that may raise, by the command's id.
        self._undo_counts: dict[int, int] = {}
        self._uses: dict[int, list[Memory]] = {}  # the memories of each command, by its id
        self._addresses: dict[Memory, tuple[int, int]] = {}
        for command in self._commands.commands:
            self._uses[id(command)] = self._commands.resolve_all(command.memories())
            if isinstance(command, Undo):
                self._undos.append(command)
            elif not isinstance(command, NativeCall):
                self._undo_counts[id(command)] = len(self._undos)
        self.run = self._function([x for x in self._commands.commands if not isinstance(x, Undo)])
        del self._sources, self._schedule, self._commands, self._locations, self._written
        del self._undos, self._undo_counts, self._uses, self._addresses

    def _used_by(self, command: SymbolicCommand) -> list[Memory]:
        return self._uses[id(command)]

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _function(self, commands: list[SymbolicCommand]) -> Callable[..., tuple[Array, ...]]:
        """Generate and compile the source of `run`."""
        schedule, locations = self._schedule, self._locations
        memories, uses = schedule.memories, [*map(self._used_by, commands)]
        uses.append([memory for undo in self._undos for memory in self._used_by(undo)])
        for k, source in enumerate(self._sources):
            locations[memories[source.symbol]] = f"a{k}", -source.window.offset * source.symbol.dtype.itemsize
        made = [x.memory for step in commands if isinstance(step, PythonCall) for x in step.results.values()]
        locations |= {memory: (f"r{k}", 0) for k, memory in enumerate(made)}
        lines = []
        for k, x in enumerate(schedule.results):
            if memories[x] not in locations:
                locations[memories[x]] = f"o{k}", 0
                lines.append(f"o{k} = {self._allocation(x.shape, x.dtype, x.device)}")
        self._place_constants(dict.fromkeys(itertools.chain(*uses)))
        first, last = self._place_intermediates(uses)
        copies_in, copies_out = self._realignment()
        kept = {locations[memories[x]][0] for x in schedule.results}
        last_uses = {
            locations[memory][0]: k for k, used in enumerate(uses if made else ()) for memory in used
        }
        native: list[SymbolicCommand] = []
        for k, command in enumerate(commands):
            if not isinstance(command, PythonCall):
                native.append(command)
                continue
            lines += self._native(native) + self._with_undo(command, self._in_python(command))
            # Free the results of Python calls after their last uses.
            for finished in (*native, command):
                names = {locations[memory][0] for memory in self._used_by(finished)}
                lines += [
                    f"{name} = None" for name in names - kept if name[0] == "r" and last_uses[name] <= k
                ]
            native = []
        results = [
            self._array(operand_of(x, memories))
            if locations[memories[x]][0][0] == "r"
            else locations[memories[x]][0]
            for x in schedule.results
        ]
        lines = [
            *copies_in,
            *first,
            *self._undo_function(),
            *lines,
            *self._native(native),
            *copies_out,
            *last,
            f"return ({''.join(f'{x}, ' for x in results)})",
        ]
        head = f"def run({', '.join(f'a{k}' for k in range(len(self._sources)))}):"
        exec(compile("\n    ".join([head, *lines]), "<fused program>", "exec"), self._scope)
        return self._scope.pop("run")

    # Memory

    def _realignment(self) -> tuple[list[str], list[str]]:
        """Return the lines that replace each misaligned GPU input with a copy, and that copy it back."""
        first, last = [], []
        aligned = {*map(self._commands.resolve, self._commands.aligned)}
        for k, source in enumerate(self._sources):
            if (memory := self._schedule.memories[source.symbol]) in aligned:
                window = self._constant(source.window)
                first += [
                    f"if (given{k} := a{k}).address + {self._locations[memory][1]} & {VECTOR_BYTES - 1}:",
                    f"    a{k} = view_through(duplicate(vector_of(a{k})), {window}, a{k}.dtype)",
                ]
                if memory in self._written:
                    last += [f"if a{k} is not given{k}:", f"    cuda.elementwise.assign(given{k}, a{k})"]
        return first, last

    def _allocation(self, shape: Shape, dtype: DType, device: str) -> str:
        """Return source that allocates an array."""
        if is_cuda(device):
            return f"empty_on({shape}, {self._constant(dtype)}, {device!r})"
        is_small = np.prod(shape) * dtype.itemsize < buffer_pool.POOLED_BYTES and cpu.tuning.cache_bytes()
        return f"{'small' if is_small else 'large'}({shape}, {self._constant(dtype)})"

    def _place_constants(self, used: Iterable[Memory]) -> None:
        """Pack the constants of each device into one array."""
        pools: dict[str, list[tuple[Memory, Array]]] = {}
        for memory in used:
            if memory.constant is not None:
                pools.setdefault(memory.device, []).append((memory, memory.constant))
        for device, constants in pools.items():
            name, parts, size = f"constants_{len(self._scope)}", [], 0
            for memory, array in constants:
                self._locations[memory] = name, size
                parts.append(array.tobytes() + bytes(-array.nbytes % 16))
                size += len(parts[-1])
            self._scope[name] = targets.placed(
                np.frombuffer(b"".join([*parts, bytes(16)]), uint8).copy(), device
            )

    def _place_intermediates(self, uses: list[list[Memory]]) -> tuple[list[str], list[str]]:
        """Plan a frame for each device, and return the lines that acquire and that release the frames."""
        unplaced = [[memory for memory in used if memory not in self._locations] for used in uses]
        devices = dict.fromkeys([CPU, *(x.device for used in unplaced for x in used)])
        slots = executor.FREE_SLOTS + len({name for name, _ in self._locations.values()}) + len(devices)
        first, last = [], []
        for k, device in enumerate(devices):
            name, start = (f"frame_{k}", 0) if k else ("frame", 8 * slots)
            offsets, size = plan_offsets(
                [[x for x in used if x.device == device] for used in unplaced],
                start,
                GPU_ALIGNMENT if k else ALIGNMENT,
            )
            self._locations |= {memory: (name, offset) for memory, offset in offsets.items()}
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

    def _array(self, x: ArrayOperand) -> str:
        """Return source for `x` as an array."""
        window, (name, offset) = x.window, self._locations[self._commands.resolve(x.memory)]
        if name[0] == "a":
            source = self._sources[int(name[1:])]
            if (window.plain(), x.dtype) == (source.window.plain(), source.symbol.dtype):
                return name
            name, offset = f"vector_of({name})", 0
        window = window._replace(offset=window.offset + offset // x.dtype.itemsize)
        return f"view_through({name}, {self._constant(window)}, {self._constant(x.dtype)})"

    def _address(self, memory: Memory) -> tuple[int, int]:
        """Return the address of `memory` as an executor's slot, and an offset in bytes."""
        name, start = self._locations[self._commands.resolve(memory)]
        self._addresses[memory] = address = self._slot(name), start
        return address

    def _slot(self, name: str) -> int:
        return self._slots.setdefault(name, executor.FRAME_SLOT + len(self._slots))

    def _words(self, launch: Launch) -> list[int]:
        """Return the launch's argument words, with each memory replaced by its slot and offset."""
        words = list(launch.words)
        for k, word in enumerate(words):
            if type(word) is int:
                continue
            if type(word) is Memory:
                words[k], start = self._addresses.get(word) or self._address(word)
                words[k + 1] += start
            elif isinstance(word, DeviceArray):  # a constant, which lives as long as the program
                words[k] = self._scope[self._constant(word)].address
        return words

    # Steps

    def _native(self, commands: list[SymbolicCommand]) -> list[str]:
        """Return the lines that run `commands`: one executor call, and another at each change of GPU."""
        lines, start, device = list[str](), 0, CPU
        for k, command in enumerate(commands):
            if command.device != device and is_cuda(command.device):
                if is_cuda(device):
                    jumps = [x for x in commands[:k] if isinstance(x, Jump)]
                    if sum(-1 if x.distance < 0 else 1 for x in jumps):  # a loop has begun, and not ended
                        raise NotImplementedError(
                            f"a compiled loop cannot work on both {device} and {command.device}; "
                            "move its tensors to one GPU"
                        )
                    lines, start = lines + self._execution(commands[start:k], device), k
                device = command.device
        return lines + self._execution(commands[start:], device) if commands else []

    def _execution(self, commands: list[SymbolicCommand], device: str) -> list[str]:
        """Return the lines for one call of the executor.

        The executor returns the number of a check that fails. Python then handles that check, and resumes
        after it.
        """
        table, handlers, resumptions = [], list[str](), {}
        for number, command in enumerate(commands, 1):
            if isinstance(command, NativeCall):
                function, words = cpu.nest.compiled(command.launch.source), self._words(command.launch)
                table.append(executor.Command(function, words, *command.launch[2:]))
            elif isinstance(command, Jump):
                kind = executor.JUMP_IF if command.distance < 0 else executor.JUMP_UNLESS
                words = [*self._address(command.flag), number + command.distance, command.work]
                table.append(executor.Command(kind, words))
            elif isinstance(command, Check):
                table.append(executor.Command(executor.CHECK, self._address(command.flag)))
                handler = self._with_undo(command, [self._check_handler(command)])
                handlers += [f"    if failed == {number}:", *(f"        {line}" for line in handler)]
                resumptions[number] = number + command.skips
        used = dict.fromkeys(itertools.chain(*map(self._used_by, commands)))
        on_gpu = {self._locations[x][0]: is_cuda(x.device) for x in used}
        on_gpu.pop("frame", None)
        # A negative slot is passed an address, and any other an array.
        slots = [self._slot(name) * (-1 if on_gpu[name] else 1) for name in on_gpu]
        arrays = [f"{name}.address" if on_gpu[name] else name for name in on_gpu]
        runner = functools.cache(lambda failed: executor.runner(slots, table, resumptions.get(failed, 0)))

        def call(run: str) -> str:
            if any(command.calls_blas for command in table):
                parts = ["with_blas", run, "frame", *arrays]
            else:
                parts = [run, "frame", "control()" if any(x.tasks > 1 for x in table) else "SERIAL", *arrays]
            parts = [self._constant(gpu_for(device).execute), *parts] if is_cuda(device) else parts
            return f"{parts[0]}({', '.join(parts[1:])})"

        first = call(self._constant(runner(0)))
        if not handlers:
            return [first]
        rest = call(f"{self._constant(runner)}(failed)")
        return [f"failed = {first}", "while failed:", *handlers, f"    failed = {rest}"]

    def _call(self, command: Check | Undo) -> str:
        """Return source for the command's function and then its arguments, separated by commas."""
        return ", ".join([self._constant(command.function), *map(self._array, command.operands)])

    def _undo_function(self) -> list[str]:
        calls = "".join(f"({self._call(undo)}), " for undo in self._undos)
        return [f"undo = lambda count: call_in_reverse([{calls}][:count])"] if calls else []

    def _with_undo(self, command: SymbolicCommand, lines: list[str]) -> list[str]:
        """Wrap the `lines` of `command` so that an error reverts the writes to the caller's memory."""
        if not (count := self._undo_counts[id(command)]):
            return lines
        return [
            "try:",
            *(f"    {x}" for x in lines),
            "except BaseException:",
            f"    undo({count})",
            "    raise",
        ]

    def _check_handler(self, check: Check) -> str:
        call = self._call(check)
        if check.results is None:
            return f"report({call})"
        return f"redo({{{', '.join(f'{k}: {self._array(x)}' for k, x in check.results.items())}}}, {call})"

    def _in_python(self, command: PythonCall) -> list[str]:
        """Return the lines that call the command's function, and give each of its results a variable."""
        lines = [
            f"found = {self._constant(command.function)}({', '.join(map(self._array, command.operands))})"
        ]
        for k, x in command.results.items():
            kind = self._constant((command.name, x.window.shape, x.dtype))
            lines.append(f"{self._locations[x.memory][0]} = checked_result(found, {k}, *{kind})")
        return [*lines, "found = None"]
