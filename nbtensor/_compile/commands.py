"""Turning a schedule into a flat list of commands: launches, checks, jumps, and calls of Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base.devices import CPU, is_cuda
from nbtensor._base.diagnostics import PerformanceWarning, warn
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._compile import scalar_loops
from nbtensor._compile.epilogue import Epilogue, epilogue_of
from nbtensor._compile.fusion_group import FusionGroup
from nbtensor._compile.patterns import KernelInstance, KernelPattern, Specialization
from nbtensor._compile.schedule import InputUpdate, Schedule
from nbtensor._core.observers import Observer, observed_by
from nbtensor._graph import loops
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import Call, Kind, Loop, Symbol, base_of, loop_of, window_of
from nbtensor._kernels import cpu, cuda
from nbtensor._kernels.scalar.nest import Launch, Memory

UNROLLED_USES = 8  # a kernel that is used this often is taken to be in an unrolled loop
COMMAND_WORK = 64  # the fixed cost of a command, in units of one cheap op on one element


class Step(NamedTuple):
    """One line of `explain`: a fused kernel, or an op that runs alone.

    `shape` is what the kernel loops over, or that of the op's result. The steps of a loop's body follow the
    loop's own, each with a greater `depth`.
    """

    ops: tuple[str, ...]
    shape: tuple[int, ...]
    source: str | None
    in_python: bool = False
    depth: int = 0
    loop: str = ""  # if the step is a loop, the op that made it, such as "scan"

    def __str__(self) -> str:
        counts, margin = {name: self.ops.count(name) for name in self.ops}, "    " * self.depth
        ops = ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
        if self.loop:
            return f"{margin}{self.loop}, as scalar code: {ops}" if self.source else f"{margin}{self.loop}:"
        if self.source:
            return f"{margin}fused over {self.shape}: {ops}"
        return f"{margin}{ops} to {self.shape}{', from Python' if self.in_python else ''}"


class ArrayOperand(NamedTuple):
    memory: Memory
    window: Window
    dtype: DType


class NativeCall(NamedTuple):
    """A kernel launch on `device`. `work` estimates its cost, if that is known."""

    launch: Launch
    device: str
    work: int | None = None

    def memories(self) -> list[Memory]:
        return [word for word in self.launch.words if type(word) is Memory]


class PythonCall(NamedTuple):
    """A call of a Python function, which allocates its own results."""

    function: Callable[..., Any]
    operands: Sequence[ArrayOperand]
    results: dict[int, ArrayOperand]
    name: str
    device: str = CPU

    def memories(self) -> list[Memory]:
        return [x.memory for x in (*self.operands, *self.results.values())]


class Check(NamedTuple):
    """A call that Python makes only if the byte in `flag`, on the host, is set.

    The call raises an error. Or, if it has `results`, it computes them in place of the next `skips` commands.
    """

    flag: Memory
    function: Callable[..., Any]
    operands: Sequence[ArrayOperand]
    results: dict[int, ArrayOperand] | None = None
    skips: int = 0
    device: str = CPU

    def memories(self) -> list[Memory]:
        return [self.flag, *(x.memory for x in (*self.operands, *(self.results or {}).values()))]


class Jump(NamedTuple):
    """A conditional jump: forward past a loop if the byte in `flag` is clear, or back to its start if set.

    The memories in `holds` stay alive throughout the loop.
    """

    flag: Memory
    distance: int  # from the next command
    holds: Sequence[Memory]
    work: int = 0
    device: str = CPU

    def memories(self) -> list[Memory]:
        return [self.flag, *self.holds]


class Undo(NamedTuple):
    """A call that Python makes only if a later command raises."""

    function: Callable[..., Any]
    operands: Sequence[ArrayOperand]
    device: str = CPU

    def memories(self) -> list[Memory]:
        return [x.memory for x in self.operands]


# These name memories, where the executor's commands have addresses. `program` translates them.
SymbolicCommand: TypeAlias = NativeCall | PythonCall | Check | Jump | Undo


def operand_of(x: Symbol, memories: Mapping[Symbol, Memory]) -> ArrayOperand:
    return ArrayOperand(memories[base_of(x)], window_of(x), x.dtype)


class CommandList:
    """The `commands` for a schedule whose inputs are in `inputs`, and its `steps` for `explain`."""

    def __init__(self, schedule: Schedule, inputs: Sequence[Memory]) -> None:
        self.steps: list[Step] = []
        # Recorded GPU kernels read these memories by vectors, so they must be aligned.
        self.aligned: set[Memory] = set()
        self._moved: dict[Memory, Memory] = {}
        self._step_cache: dict[tuple[KernelPattern, Specialization, Shape], Step] = {}
        self.commands = self._commands_for(schedule, inputs, 0)
        self.steps.reverse()

    def resolve(self, memory: Memory) -> Memory:
        """Return the input memory that `memory` has been moved into, or else `memory` itself."""
        while memory in self._moved:
            memory = self._moved[memory]
        return memory

    def resolve_all(self, memories: list[Memory]) -> list[Memory]:
        return memories if self._moved.keys().isdisjoint(memories) else [*map(self.resolve, memories)]

    def _commands_for(
        self, schedule: Schedule, inputs: Sequence[Memory], depth: int
    ) -> list[SymbolicCommand]:
        """Return the commands for `schedule`. This goes backward, so that unread outputs are never stored."""
        memories, commands = schedule.memories, list[SymbolicCommand]()
        needed = {*schedule.moved, *inputs, *(memories[x] for x in schedule.results)}
        results: dict[Symbol, dict[int, ArrayOperand]] = {}
        for x in (x for x in schedule.symbols if x.kind is Kind.RESULT):
            results.setdefault(x.inputs[0], {})[x.detail] = operand_of(x, memories)
        self._moved |= schedule.moved
        steps = list(schedule.steps)
        while steps:
            if isinstance(step := steps.pop(), FusionGroup):
                if steps and (epilogue := self._epilogue(step, steps[-1], memories, needed)):
                    commands += self._product(steps.pop(), epilogue, memories, needed, depth)[::-1]
                elif not needed.isdisjoint(step.outputs.values()):
                    commands += self._fused_kernel(step, schedule.instance(step), needed, depth)[::-1]
                continue
            if step.kind is Kind.MATMUL:
                commands += self._product(step, Epilogue(), memories, needed, depth)[::-1]
                continue
            operands = [operand_of(x, memories) for x in step.inputs]
            if (loop := loop_of(step)) is not None:
                parameters = [*schedule.carried[step], *(x.memory for x in operands[len(loop.nexts) :])]
                needed.update(parameters)
                commands += self._loop(step, loop, parameters, depth)[::-1]
                continue
            needed.update(x.memory for x in operands)
            if step.detail.is_undo:
                commands.append(Undo(step.detail.function, operands))
            elif step.detail.is_check:
                commands += _on_host(Check(operands[0].memory, step.detail.function, operands[1:]))[::-1]
            else:
                commands += self._call(step, operands, results.get(step, {}), depth)[::-1]
        return commands[::-1]

    def _epilogue(
        self,
        kernel: FusionGroup,
        before: FusionGroup | Symbol,
        memories: Mapping[Symbol, Memory],
        needed: set[Memory],
    ) -> Epilogue | None:
        """Return `kernel` as an epilogue of the step `before` it, or None.

        That step must be a product that only `kernel` reads, and the result must not be moved into an input.
        """
        if isinstance(before, FusionGroup) or before.kind is not Kind.MATMUL or memories[before] in needed:
            return None
        kept = [self.resolve(memory) for memory in kernel.outputs.values() if memory in needed]
        epilogue = epilogue_of(kernel, before) if len(kept) == 1 else None
        return epilogue if epilogue and kept[0] is memories.get(epilogue.ops[-1]) else None

    def _product(
        self, x: Any, epilogue: Epilogue, memories: Mapping[Symbol, Memory], needed: set[Memory], depth: int
    ) -> list[SymbolicCommand]:
        """Return the commands for the `MATMUL` symbol `x`, as a call of the library's kernel."""

        def multiply(a: Array, b: Array, bias: Array | None = None) -> Array:
            row = None if bias is None else bias.reshape(-1)
            return cpu.matmul.matmul(a, b, x.dtype, row, epilogue.activation)

        operands = [operand_of(y, memories) for y in (*x.inputs, epilogue.bias) if y is not None]
        needed.update(y.memory for y in operands)
        result = ArrayOperand(memories[(x, *epilogue.ops)[-1]], Window.whole(x.shape), x.dtype)
        call = dataclasses.replace(
            x, kind=Kind.CALL, detail=Call(multiply, has_effect=False, may_raise=False)
        )
        return self._call(call, operands, {0: result}, depth, _op_names(epilogue.ops))

    def _fused_kernel(
        self, kernel: FusionGroup, instance: KernelInstance, needed: set[Memory], depth: int
    ) -> list[SymbolicCommand]:
        """Return the launches of a fused kernel, and add the memories that it reads to `needed`."""
        pattern, operands, outputs = instance.pattern, instance.operands, kernel.outputs.values()
        kept = tuple([memory in needed for memory in outputs])
        read = [operands[k][0] for k in pattern.reads(kept)]
        places = self.resolve_all(read)
        specialization = Specialization(
            kept,
            any(memory in needed and self.resolve(memory) in places for memory in outputs),
            depth > 0 or pattern.uses >= UNROLLED_USES,
            tuple([cpu.nest.is_streamable(x) and x not in places for x in outputs]),
        )
        needed.update(read)
        code, device = pattern.code(specialization), operands[0][0].device
        if (step := self._step_cache.get(key := (pattern, specialization, kernel.shape))) is None:
            step = Step(_op_names(instance.body) or ("copy",), kernel.shape, code.source, depth=depth)
            self._step_cache[key] = step
        self.steps.append(step)
        launches = code.bind(operands, instance.length)
        if is_cuda(device):
            return [NativeCall(cuda.commands.fused(x, device), device) for x in launches]
        return [NativeCall(x, device, code.work) for x in launches]

    def _call(
        self,
        call: Symbol,
        operands: list[ArrayOperand],
        results: dict[int, ArrayOperand],
        depth: int,
        then: tuple[str, ...] = (),
    ) -> list[SymbolicCommand]:
        """Return the commands for an opaque call. `then` names the ops of its epilogue.

        The function runs once on placeholder arrays, and the launches that it makes are recorded. If it has
        an effect, spans devices or reads values, it stays a call of Python.
        """
        function = call.detail.function
        device = call.device if is_cuda(call.device) else CPU
        steps = None
        if not call.detail.has_effect and all(x.device == call.device for x in call.inputs):
            recorder = cuda.commands.recorder_for(device) if is_cuda(device) else cpu.commands.HostRecorder()
            wanted = {k: (x.memory, x.window.shape, x.dtype) for k, x in results.items()}
            # An observer keeps ops off the fast paths that would hand the placeholders to NumPy.
            with observed_by(Observer()):
                steps = recorder.record(function, operands, wanted)
        shape = next((x.window.shape for x in results.values()), ())
        self.steps.append(Step((call.name, *then), shape, None, steps is None, depth))
        if steps is None and not depth:
            return [PythonCall(function, operands, results, call.name)]
        if steps is None:
            if call.detail.is_unbatched:
                warn(f"vmap: {call.name} is called from Python for each example", PerformanceWarning)
            # Within a loop, only a check can return to Python, so this one always fails.
            return [Check(Memory(1, CPU, constant=np.array(True)), function, operands, results)]
        if is_cuda(device):
            self.aligned.update(x.memory for x in operands)
        commands: list[SymbolicCommand] = []
        for step in reversed(steps):  # a memory among them is the flag for a rare case, which Python handles
            if isinstance(step, Memory):
                commands[:0] = _on_host(Check(step, function, operands, results, len(commands)))
            else:
                commands.insert(0, NativeCall(step, device))
        return commands

    def _loop(self, call: Symbol, loop: Loop, memories: list[Memory], depth: int) -> list[SymbolicCommand]:
        """Return the commands for a loop whose parameters have `memories`.

        A loop over tiny arrays is one kernel of scalar code. Any other is its scheduled body between two
        jumps.
        """
        if (scalar := scalar_loops.kernel_for(loop, memories)) is not None:
            device, launch = memories[0].device, scalar.launch
            self.steps.append(Step(_op_names(scalar.symbols), (), launch.source, depth=depth, loop=call.name))
            checks = [
                Check(
                    flag,
                    report,
                    [ArrayOperand(memory, Window.whole(x.shape), x.dtype) for memory, x in operands],
                )
                for flag, report, operands in scalar.checks
            ]
            first = NativeCall(cuda.commands.fused(launch, device) if is_cuda(device) else launch, device)
            return [first, *(command for check in checks for command in _on_host(check))]
        inputs = [Builder().new(Kind.INPUT, x.shape, x.dtype, x.device) for x in loop.parameters]
        graph, nexts = loops.body_of(loop, inputs)
        pairs = [(x, value) for x, value in zip(inputs, nexts, strict=False) if value is not x and x.size]
        updates = [InputUpdate(x, Window.whole(x.shape), value) for x, value in pairs]
        body = self._commands_for(
            Schedule(graph, [], updates, dict(zip(inputs, memories, strict=True))), memories, depth + 1
        )
        self.steps.append(Step((), (), None, depth=depth, loop=call.name))
        body += _on_host(Jump(memories[0], 0, memories, sum(map(_work_of, body))))
        body[-1] = body[-1]._replace(distance=-len(body))  # type: ignore[call-arg]
        return [*_on_host(Jump(memories[0], len(body), memories)), *body]


def _work_of(command: SymbolicCommand) -> int:
    """Estimate a command's cost, so that a loop seldom polls for signals, which takes a system call."""
    if isinstance(command, NativeCall) and command.work is not None:
        return COMMAND_WORK + command.work
    if isinstance(command, Jump):
        return COMMAND_WORK
    return COMMAND_WORK + sum(x.nbytes for x in command.memories()) // 8


def _on_host(command: Check | Jump) -> list[SymbolicCommand]:
    """Return `command`, preceded by a copy of its flag to the host if the flag is on a GPU."""
    if not is_cuda(command.flag.device):
        return [command]
    copy = Memory(1, CPU)
    return [
        NativeCall(cuda.commands.read_byte(command.flag, copy), command.flag.device),
        command._replace(flag=copy),
    ]


def _op_names(symbols: Any) -> tuple[str, ...]:
    """Return the ops to show in `explain`, in program order, without constants, views and conversions."""
    named = [x for x in symbols if x.name and x.kind not in (Kind.CONSTANT, Kind.VIEW)]
    ops = [x for x in named if x.kind is not Kind.MAP or x.detail.expression != "x"]
    return tuple(x.name for x in sorted(ops, key=lambda x: x.number))
