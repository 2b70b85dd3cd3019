"""Writing a program as Python source, for `_runtime/direct` to compile and for users to read.

The source determines the machine code completely, so it is also the key in the disk cache.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from nbtensor._base.dtypes import bool_, float64, int64
from nbtensor._kernels.scalar.program import in_memory, renamed
from nbtensor._njit.program import (
    CLAMP,
    PRIVATE,
    SHARED,
    AllocationSite,
    Block,
    Failure,
    LoopProgram,
    Op,
    Opcode,
    Value,
)
from nbtensor._runtime import workspace

GPU_BLOCK = 128  # threads in a thread block
CALLEE_WORDS = 3  # per entry of the callee table, since a matrix product also needs two BLAS functions


class SharedTables:
    """The numbering that a call's sweeps and tasks share: checks, callees, alias sets and allocations."""

    def __init__(self) -> None:
        self.failures: dict[Failure, int] = {}
        self.tasks: list[str] = []  # the source of each task
        # Offsets in the callee table. A task is keyed by its source, and a matrix product by its dtype.
        self.callees: dict[str, int] = {}
        self.alias_sets: dict[Any, int] = {}
        self.sites: dict[AllocationSite, int] = {}  # the offset of each site's blocks in a context
        self.context_words = workspace.BLOCKS
        self.has_contexts = False  # whether the chunks of parallel loops allocate, and so need contexts

    def callee(self, name: str) -> int:
        return self.callees.setdefault(name, CALLEE_WORDS * len(self.callees))


def generate_source(program: LoopProgram, name: str, tables: SharedTables, on_gpu: bool) -> str:
    """Return the source of the function `name(state, words, callees)`.

    `words` holds the buffers' addresses and the scalars, followed by room for each result's address and
    shape.
    """
    writer = _FunctionWriter(tables, on_gpu, False)
    writer.line("state, words = record(state), record(words)")
    writer.line("own = advance(state, OWN)")
    given = [*program.buffers, *program.numbers]
    writer.unpack(given, "words")
    writer.block(program.body)
    for k, x in enumerate((x for pointer, shape in program.results for x in (pointer, *shape)), len(given)):
        writer.line(f"words[{k}] = {writer.word(x)}")
    return writer.function(f"{name}(state, words, callees)")


class _FunctionWriter:
    """Writes one function. Each opcode is handled by the method of the same name.

    `on_gpu` says where the buffers are, and `is_task` whether the function is a task or a GPU kernel.
    """

    def __init__(self, tables: SharedTables, on_gpu: bool, is_task: bool) -> None:
        self._tables, self._on_gpu, self._is_task = tables, on_gpu, is_task
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._bytes: set[Value] = set()  # bools that generated code stored, whose bytes are therefore 0 or 1
        self._indent = 1

    def function(self, signature: str) -> str:
        return "\n".join([f"def {signature}:", *self._lines])

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    @contextlib.contextmanager
    def _nested(self, head: str) -> Iterator[None]:
        self.line(head)
        self._indent, start = self._indent + 1, len(self._lines)
        yield
        if len(self._lines) == start:
            self.line("pass")
        self._indent -= 1

    def _return_if(self, fails: str, *lines: str) -> None:
        """Write a test that runs `lines` and returns if `fails` is true."""
        with self._nested(f"if unlikely({fails}):"):
            for text in (*lines, "return"):
                self.line(text)

    # Values

    def name(self, x: Value) -> str:
        if x.constant is not None:
            return _literal(x)
        if x not in self._names:
            stem = x.name if x.name.isidentifier() and x.name != "d_" else "v"
            self._names[x] = f"{stem}_{len(self._names)}"
        return self._names[x]

    def _names_of(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def _typed(self, x: Value) -> str:
        """Return the name of `x`, with a dtype for a constant, as the scalar maths functions need."""
        text = self.name(x)
        return f"np.{x.dtype.type.__name__}({text})" if x.constant is not None and "np." not in text else text

    def _pointer_at(self, address: str, prototype: Value) -> str:
        alias_set = self._tables.alias_sets.setdefault(prototype.alias_set, len(self._tables.alias_sets) + 1)
        return f"in_space(pointer({address}, np.{in_memory(prototype.dtype).name}), {alias_set})"

    def word(self, x: Value) -> str:
        """Return the expression for `x` as a 64-bit word, which `unpack` turns back."""
        if x.alias_set:
            return f"address_of({self.name(x)})"
        return f"to_bits(np.float64({self.name(x)}))" if x.dtype.kind == "f" else self.name(x)

    def unpack(self, values: Sequence[Value], words: str, start: int = 0) -> None:
        for k, x in enumerate(values, start):
            word = f"{words}[{k}]" if words else f"word{k}"
            if x.alias_set:
                word = self._pointer_at(word, x)
            elif x.dtype != int64:
                word = f"from_bits(0.0, {word})" if x.dtype.kind == "f" else word
                word = f"np.{x.dtype.type.__name__}({word})"
            self.line(f"{self.name(x)} = {word}")

    def _assign(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        if pairs := [(x, y) for x, y in zip(targets, sources, strict=True) if x != y]:
            self.line(" = ".join(", ".join(side) for side in zip(*pairs, strict=True)))

    # Ops

    def block(self, block: Block) -> None:
        for op in block.ops:
            found = getattr(self, f"_{op.kind.name.lower()}")(op, *map(self.name, op.inputs))
            if found is not None:
                self.line(f"{self.name(op.outputs[0])} = {found}")

    def _compute(self, op: Op, *names: str) -> str:
        formula, dtype, (first, *_) = op.detail, op.outputs[0].dtype, op.inputs
        if formula.name == "cast" and first.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 8:
            return f"np.{dtype.name}(np.int64({names[0]}))"
        if formula.name == "cast" and first in self._bytes:  # converting the bool would compile to a branch
            return f"np.{dtype.name}({names[0]}_byte)"
        operator = re.fullmatch(r"x (\S+) y", formula.expression)
        operands = names if operator else map(self._typed, op.inputs)
        text = renamed(formula.expression, dict(zip("xyz", operands, strict=False)))
        if dtype.kind == "f":
            has_type = formula.name != "cast"
        else:  # other integers widen
            has_type = bool(operator and (dtype == int64 or (dtype == bool_ and operator[1] not in "+*")))
        return text if has_type else f"np.{dtype.type.__name__}({text})"

    def _index(self, op: Op, i: str, size: str) -> str | None:
        if op.detail == CLAMP:
            return f"min({i}, {size} - 1)"
        if not isinstance(op.detail, Failure):
            return f"select({i} < 0, np.int64({i} + {size}), {i})"
        out, failure = self.name(op.outputs[0]), self._failure(op.detail, i, size)
        self.line(f"{out} = {i}")
        if op.inputs[0].is_nonnegative:
            self._return_if(f"np.uint64({i}) >= np.uint64({size})", failure)
            return None
        with self._nested(f"if unlikely(np.uint64({i}) >= np.uint64({size})):"):
            self.line(f"{out} += {size}")
            self._return_if(f"np.uint64({out}) >= np.uint64({size})", failure)
        return None

    def _failure(self, failure: Failure, first: str = "0", second: str = "0") -> str:
        number = self._tables.failures.setdefault(failure, len(self._tables.failures) + 1)
        return f"fail(state, {number}, {first}, {second})"

    def _check(self, op: Op, fails: str, *operands: str) -> None:
        self._return_if(fails, self._failure(op.detail, *operands))

    def _element(self, op: Op, is_read: bool) -> str:
        """Return the expression for an element. Host code reaches a GPU's elements through a staging word."""
        pointer, index = map(self.name, op.inputs[:2])
        if not self._on_gpu or self._is_task:
            return f"{pointer}[{index}]"
        if is_read:
            self._move("READ", op)
        return f"pointer(address_of(advance(state, ANSWER)), np.{in_memory(op.inputs[0].dtype).name})[0]"

    def _move(self, request: str, op: Op) -> None:
        """In host code whose buffers are on a GPU, transfer an element to or from the staging word."""
        if self._on_gpu and not self._is_task:
            address = f"address_of(advance({self._names_of(op.inputs[:2])}))"
            self.line(f"ask(state, {request}, {address}, {op.inputs[0].dtype.itemsize})")
            self._return_if("state[STATUS] != 0")

    def _load(self, op: Op, *_: str) -> str:
        (out,), element = op.outputs, self._element(op, True)
        if out.dtype == bool_ and op.detail == PRIVATE:
            self._bytes.add(out)
            self.line(f"{self.name(out)}_byte = {element}")
            element = f"{self.name(out)}_byte"
        return f"{element} != 0" if out.dtype == bool_ else element

    def _store(self, op: Op, _: str, __: str, value: str) -> None:
        self.line(f"{self._element(op, False)} = {value}")
        self._move("WRITE", op)

    def _add_to(self, op: Op, pointer: str, index: str, value: str) -> None:
        if op.detail == SHARED:
            return self.line(f"fetch_add({pointer}, {index}, {value})")
        self.line(f"{self._element(op, True)} += {value}")
        return self._move("WRITE", op)

    def _pointer(self, op: Op, address: str) -> str:
        return self._pointer_at(address, op.outputs[0])

    def _address(self, op: Op, pointer: str) -> str:
        return f"address_of({pointer})"

    def _reserve(self, op: Op, size: str) -> None:
        self.line(f"{self.name(op.outputs[0])} = take(state, own, STACK, {size})")
        self._return_if(f"{self.name(op.outputs[0])} == 0")

    def _allocate(self, op: Op, count: str, *live: str) -> None:
        """Write an allocation. In a loop it skips the blocks that the `live` pointers still refer to."""
        tables, out = self._tables, self.name(op.outputs[0])
        self.line(f"{out}_bytes = {count} * {op.outputs[0].dtype.itemsize}")
        if op.detail not in tables.sites:
            tables.sites[op.detail] = tables.context_words
            tables.context_words += workspace.BLOCK_WORDS * (len(live) + 1)
        self.line(f"{out}_block = advance(own, {tables.sites[op.detail]})")
        if live:
            is_live = " | ".join(f"({out}_block[ADDRESS] == address_of({x}))" for x in live)
            with self._nested(f"while ({is_live}) & ({out}_block[ADDRESS] != 0):"):
                self.line(f"{out}_block = advance({out}_block, BLOCK_WORDS)")
        with self._nested(f"if unlikely({out}_bytes >= {out}_block[CAPACITY]):"):
            self._return_if(f"not grow(state, own, {out}_block, {out}_bytes, {len(op.outputs) > 1})")
        for x, field in zip(op.outputs, ("ADDRESS", "TWIN"), strict=False):
            self.line(f"{self.name(x)} = {self._pointer_at(f'{out}_block[{field}]', x)}")

    def _runtime(self, op: Op, *names: str) -> None:
        if op.detail == "context":
            if _allocates(op.block):
                self.line(f"own = context(state, {names[0]})")
            return
        self.line(f"{self.name(op.outputs[0])} = {op.detail}({', '.join(['state', *names])})")
        if op.detail.endswith("segment"):
            self._return_if("state[STATUS] != 0")

    def _product(self, op: Op, *names: str) -> None:
        first = self._tables.callee(op.inputs[3].dtype.name)
        matrices = [
            f"address_of(advance({p}, {offset})), {down}, {across}"
            for p, offset, down, across in zip(*[iter(names[3:])] * 4, strict=True)
        ]
        functions = [f"record(callees)[{first + k}]" for k in range(CALLEE_WORDS)]
        self.line(f"call({', '.join([*functions, *names[:3], *matrices])})")

    def _if(self, op: Op, condition: str) -> None:
        targets = [*map(self.name, op.outputs)]
        self._assign(
            targets, [self._pointer_at("0", x) if x.alias_set else _literal(x, 0) for x in op.outputs]
        )
        for head, block in zip((f"if {condition}:", "else:"), op.blocks, strict=True):
            if block.ops or targets or head != "else:":
                with self._nested(head):
                    self.block(block)
                    self._assign(targets, [*map(self.name, block.results)])

    def _loop(self, op: Op, count: str, *initials: str) -> None:
        (body,), trip_count = op.blocks, self.name(op.outputs[0])
        counter, *carried = map(self.name, body.parameters)
        self._assign([trip_count, *carried], [count if op.is_counted else "0", *initials])
        with self._nested(f"for {counter} in {'rare_range' if op.detail.is_cold else 'range'}({count}):"):
            self.block(body)
            continues, *updates = map(self.name, body.results)
            if op.is_counted:
                self._assign(carried, updates)
            else:
                self._assign(
                    [trip_count, f"{trip_count}_continues", *carried], [f"{counter} + 1", continues, *updates]
                )
                with self._nested(f"if not {trip_count}_continues:"):
                    self.line("break")
        self._names |= zip(op.outputs[1:], carried, strict=True)

    def _launch(self, op: Op, tasks: str) -> None:
        (body,), tables = op.blocks, self._tables
        shared, task = body.free_values(), _FunctionWriter(self._tables, self._on_gpu, True)
        number, thread = map(task.name, body.parameters)
        tables.has_contexts |= _allocates(body)
        if self._on_gpu:
            task.line(f"{number} = block_index() * {GPU_BLOCK} + thread_index()")
            task._return_if(f"{number} >= word1")
            task.line("state, own = record(word0), on_stack(np.int64, CONTEXT_WORDS)")
            with task._nested("for k in range(CONTEXT_WORDS):"):
                task.line("own[k] = 0")
            signature = f"kernel({', '.join(f'word{k}' for k in range(len(shared) + 2))})"
        else:
            task.line("shared = record(shared)")
            task.line("state = record(shared[0])")
            signature = f"task(shared, {number}, {thread})"
        task.unpack(shared, "" if self._on_gpu else "shared", 2)
        task.block(body)
        tables.tasks.append(task.function(signature).replace("CONTEXT_WORDS", str(tables.context_words)))
        words = f"shared_{len(tables.tasks)}"
        self.line(f"{words} = on_stack(np.int64, {len(shared) + 2})")
        for k, word in enumerate(["address_of(state)", tasks, *map(self.word, shared)]):
            self.line(f"{words}[{k}] = {word}")
        if self._on_gpu:
            self.line(f"ask(state, LAUNCH, {len(tables.tasks) - 1}, address_of({words}))")
        else:
            self.line(f"launch(state, record(callees)[{tables.callee(tables.tasks[-1])}], {words}, {tasks})")
        self._return_if("state[STATUS] != 0")

    def _recall(self, op: Op) -> None:
        raise AssertionError(f"the reverse sweep lacks a value of the forward sweep\n{op.location}")


def _allocates(block: Block) -> bool:
    return any(op.kind in (Opcode.ALLOCATE, Opcode.RESERVE) for op in block.walk())


def _literal(x: Value, number: Any = None) -> str:
    number = x.dtype.type(x.constant if number is None else number).item()
    text = repr(number)
    if not math.isfinite(number):
        text = text.replace("inf", "math.inf").replace("nan", "math.nan")
    if x.dtype in (bool_, int64, float64):
        return f"({text})" if text[0] == "-" else text
    return f"np.{x.dtype.name}({text})"
