"""Compiling a loop over tiny arrays to one kernel of scalar code, in which each element is a variable.

This is scalar replacement: the body's ops are fully unrolled, so an iteration costs no launch. A tiny value
is held here as a NumPy object array of variable names.

Larger arrays, such as the stacks of a scan, stay in memory. The loop may read parts of them, and write to
parts of those that it carries. Any other loop raises `Unsuited`, and gets a kernel for each step of its body.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.devices import is_cuda
from nbtensor._base.dtypes import Array, DType, bool_
from nbtensor._base.shapes import Shape
from nbtensor._base.windows import Window
from nbtensor._compile import small_matrices
from nbtensor._compile.lowering import is_literal
from nbtensor._compile.statements import Statements
from nbtensor._graph.symbols import Kind, Loop, Symbol, base_of, loop_of
from nbtensor._kernels.scalar.nest import Launch, Memory, is_transcendental
from nbtensor._kernels.scalar.nest_calls import is_for_numpy, through_numpy
from nbtensor._kernels.scalar.nest_writer import combine_source
from nbtensor._kernels.scalar.program import ScalarStep, in_memory, loaded, step_source, stored
from nbtensor._runtime import executor

MAX_ELEMENTS = 64  # in an unrolled value; enough for the terms of a product of 4 by 4 matrices
MAX_TRANSCENDENTAL_ELEMENTS = 8  # in one op such as `exp`, beyond which a vectorized kernel is faster
MAX_STATEMENTS = 20_000  # compile time grows faster than their number


class Unsuited(Exception):
    """The loop cannot be compiled as scalar code."""


class ScalarLoop(NamedTuple):
    """A loop's kernel. Each check has a flag, a function that raises, and the operands saved for it."""

    launch: Launch
    checks: list[tuple[Memory, Callable[..., Any], list[tuple[Memory, Symbol]]]]
    symbols: list[Symbol]


class _InMemory(NamedTuple):
    """An array that stays in memory, and the variable that points to it."""

    pointer: str
    window: Window
    dtype: DType


def kernel_for(loop: Loop, memories: Sequence[Memory]) -> ScalarLoop | None:
    """Return the scalar kernel for a loop whose parameters have `memories`, or None if it is unsuited."""
    try:
        return _ScalarLoopWriter(memories[0].device).kernel(loop, memories)
    except Unsuited:
        return None


class _ScalarLoopWriter:
    """Writes one kernel: its `head` of pointers, its `code`, and the argument `words` that those read.

    The value of a symbol is an object array of variable names, or an `_InMemory`. In the code, `running`
    turns false at a failed check or a signal, which ends every loop.
    """

    def __init__(self, device: str) -> None:
        self.device, self.code = device, Statements()
        self.words: list[Any] = []
        self.head: list[str] = []
        self.checks: list[Any] = []
        self.symbols: list[Symbol] = []

    def kernel(self, loop: Loop, memories: Sequence[Memory]) -> ScalarLoop:
        given = [
            self._add_pointer(memory, x.shape, x.dtype)
            for memory, x in zip(memories, loop.parameters, strict=True)
        ]
        for place, last in zip(given, self._loop(loop, given), strict=False):
            if type(last) is not _InMemory:
                self._store(place, last)
        lines = [*self.head, "running = True", *self.code.lines()]
        if is_cuda(self.device):
            lines = ["if thread_index() == 0:", *(f"    {line}" for line in lines)]
        else:
            work = f"slots[{executor.WORK_SLOT}]"
            lines = [f"work = {work}", *lines, f"{work} = work"]
        return ScalarLoop(Launch("\n".join(lines), self.words, 1), self.checks, self.symbols)

    # Memory

    def _add_pointer(self, memory: Memory, shape: Shape, dtype: DType) -> _InMemory:
        if memory.device != self.device:
            raise Unsuited
        k, self.words = len(self.words), [*self.words, memory, 0]
        start = f"words[{k}]" if is_cuda(self.device) else f"slots[words[{k}]]"
        self.head.append(f"p{k} = pointer({start} + words[{k + 1}], np.{in_memory(dtype)})")
        return _InMemory(f"p{k}", Window.whole(shape), dtype)

    def _allocate(self, x: Symbol, constant: Array | None = None) -> _InMemory:
        memory = Memory(x.size * x.dtype.itemsize, self.device, False, constant)
        return self._add_pointer(memory, x.shape, x.dtype)

    def _spill(self, x: Symbol, values: Array) -> _InMemory:
        self._store(place := self._allocate(x), values)
        return place

    def _elements(self, value: Any) -> Array:
        """Return the variable for each element of `value`, loading them if it is in memory."""
        if type(value) is not _InMemory:
            return value
        if math.prod(value.window.shape) > MAX_ELEMENTS:
            raise Unsuited
        return _each(lambda at: self._load(value, at), _positions(value.window))

    def _load(self, place: _InMemory, position: object) -> str:
        return self.code.value(loaded(place.dtype, f"{place.pointer}[{position}]"), is_pure=False)

    def _store(self, place: _InMemory, values: Array) -> None:
        for position, value in zip(_positions(place.window).flat, values.flat, strict=True):
            self.code.effect(f"{place.pointer}[{position}] = {stored(place.dtype, value)}")

    # Loops

    def _loop(self, loop: Loop, given: Sequence[Any]) -> list[Any]:
        """Write a while loop, and return its final carry. Carried arrays in memory are updated in place."""
        code, count = self.code, len(loop.nexts)
        symbols = [x for x in loop.symbols if x not in loop.parameters]
        indexed = {x.inputs[0] for x in symbols if x.kind is Kind.WRITE and len(x.inputs) > 2}
        values: dict[Symbol, Any] = {}
        for k, (x, value) in enumerate(zip(loop.parameters, given, strict=True)):
            if type(value) is _InMemory and (x.size > MAX_ELEMENTS or (k < count and x in indexed)):
                values[x] = value
            else:
                values[x] = (
                    _each(code.variable, self._elements(value)) if k < count else self._elements(value)
                )
        carried = [values[x] for x in loop.parameters[:count]]
        last_uses: dict[Symbol, float] = collections.defaultdict(int)
        for x in symbols:
            last_uses |= {base_of(source): x.number for source in x.inputs}
        last_uses |= dict.fromkeys(loop.nexts, math.inf)
        self.symbols += symbols
        with code.block(f"while {carried[0].item()} & running") as size:
            owned = {value.pointer for value in carried if type(value) is _InMemory}
            for x in symbols:
                inputs = [values[source] for source in x.inputs]
                inner = loop_of(x)
                # A loop overwrites the inputs that it carries, and a write its base.
                overwritten = len(inner.nexts) if inner else int(x.kind is Kind.WRITE)
                for k, source in enumerate(x.inputs[:overwritten]):
                    if type(inputs[k]) is _InMemory:  # it is about to be updated in place, if that is safe
                        is_free = (
                            last_uses[source] == x.number and [*map(base_of, x.inputs)].count(source) == 1
                        )
                        if not (is_free and (inputs[k].pointer in owned or source.kind is Kind.EMPTY)):
                            inputs[k] = self._elements(inputs[k])
                        else:
                            owned.add(inputs[k].pointer)
                if len(code) > MAX_STATEMENTS:
                    raise Unsuited
                values[x] = self._loop(inner, inputs) if inner else self._value(x, inputs)
                if x.kind is Kind.VIEW and x.size <= MAX_ELEMENTS:
                    values[x] = self._elements(values[x])
            self._advance(carried, [values[x] for x in loop.nexts])
            if not is_cuda(self.device):
                self._poll(size())
        return carried

    def _advance(self, carried: Sequence[Any], nexts: Sequence[Any]) -> None:
        pairs: list[tuple[str, str]] = []
        for old, new in zip(carried, nexts, strict=True):
            if type(old) is not _InMemory:
                pairs += zip(old.flat, self._elements(new).flat, strict=True)
            elif type(new) is not _InMemory or new.pointer != old.pointer:
                raise Unsuited
        self.code.assign(pairs)

    def _poll(self, work: int) -> None:
        """Write the countdown that lets signal handlers run now and then, so that Ctrl-C stops the loop."""
        self.code.effect(f"work -= {work + 1}")
        with self.code.block("if work < 0"):
            self.code.effect(f"call(pointer(slots[{executor.PLAN_SLOT}], np.int64)[{executor.POLL}], frame)")
            self.code.effect(f"work = slots[{executor.WORK_SLOT}]")
            self.code.effect(f"running &= slots[{executor.STATUS_SLOT}] == 0")

    # Symbols

    def _value(self, x: Symbol, inputs: list[Any]) -> Any:
        if x.kind is Kind.RESULT:
            return inputs[0][x.detail]
        if x.kind is Kind.CALL:
            return self._call(x, [*map(self._elements, inputs)])
        if x.kind is Kind.VIEW:
            if x.dtype != x.inputs[0].dtype:
                raise Unsuited
            if type(inputs[0]) is _InMemory:
                return inputs[0]._replace(window=x.detail)
            if x.size <= MAX_ELEMENTS:
                return _take(inputs[0], _positions(x.detail))
            return self._spill(x.inputs[0], inputs[0])._replace(window=x.detail)
        if x.kind is Kind.CONSTANT:
            return self._constant(x)
        if x.kind is Kind.EMPTY:
            return (
                self._allocate(x)
                if x.size > MAX_ELEMENTS
                else np.full(x.shape, self.code.literal(0, x.dtype), object)
            )
        if x.kind is Kind.WRITE:
            return self._write(x, inputs[0], *map(self._elements, inputs[1:]))
        if x.size <= MAX_ELEMENTS and x.kind is Kind.IOTA:
            return _each(lambda k: self.code.literal(k, x.dtype), _positions(Window.whole(x.shape)))
        if x.size <= MAX_ELEMENTS and x.kind is Kind.GATHER:
            return self._gather(x, inputs[0], [*map(self._elements, inputs[1:])])
        is_costly = x.kind is Kind.MAP and is_transcendental(x.detail)
        if x.size > (MAX_TRANSCENDENTAL_ELEMENTS if is_costly else MAX_ELEMENTS):
            raise Unsuited
        return self._arithmetic(x, [*map(self._elements, inputs)])

    def _constant(self, x: Symbol) -> Any:
        """Load a constant's numbers from memory, except `LITERALS`, so that the code serves any values."""
        place = self._allocate(x, x.detail)
        if x.size > MAX_ELEMENTS:
            return place

        def element(position: int) -> str:
            number = x.detail.flat[position].item()
            if is_literal(number):
                return self.code.literal(number, x.dtype)
            return self.code.invariant(loaded(x.dtype, f"{place.pointer}[{position}]"))

        return _each(element, _positions(place.window))

    def _arithmetic(self, x: Symbol, inputs: list[Array]) -> Array:
        if x.kind is Kind.MAP:
            registers, kinds = x.detail.registers, [x.inputs[k].dtype for k in x.detail.registers]
            return _each(
                lambda *own: self._step(x.detail, own, kinds),
                *[np.broadcast_to(inputs[k], x.shape) for k in registers],
            )
        if x.kind is not Kind.FOLD:
            raise Unsuited
        combine, axes = x.detail
        rows = np.moveaxis(inputs[0], axes, range(len(axes))).reshape(-1, *x.shape)
        join = functools.partial(_each, lambda a, b: self.code.value(combine_source(combine, x.dtype, a, b)))
        return functools.reduce(join, [rows[k, ...] for k in range(len(rows))])

    def _step(self, step: ScalarStep, operands: Sequence[str], kinds: Sequence[DType]) -> str:
        if is_cuda(self.device) or not is_for_numpy(step):
            return self.code.value(step_source(step, [*zip(operands, kinds, strict=True)], False)[0])
        lines, result = through_numpy(step, operands, 1, f"call{len(self.code)}", self._word)
        for line in lines:
            self.code.effect(line)
        return self.code.value(result, is_pure=False)

    def _word(self, number: int) -> str:
        self.words.append(number)
        return f"words[{len(self.words) - 1}]"

    def _places(self, window: Window, axis: int, indices: Sequence[Array]) -> Array:
        """Return source for the position of each element that `indices` select."""
        stop, shape = axis + len(indices), np.broadcast_shapes(*(index.shape for index in indices))
        steps = window.strides[axis:stop]
        picks = _each(
            lambda *own: self.code.value(
                " + ".join(f"{k} * {step}" for k, step in zip(own, steps, strict=True))
            ),
            *indices,
        )
        fixed = Window(
            window.offset,
            (*window.shape[:axis], *shape, *window.shape[stop:]),
            (*window.strides[:axis], *[0] * len(shape), *window.strides[stop:]),
        )
        trailing = picks.reshape(shape + (1,) * (len(window.shape) - stop))
        return _each(lambda pick, at: f"{pick} + {at}", trailing, _positions(fixed))

    def _gather(self, x: Symbol, source: Any, indices: Sequence[Array]) -> Array:
        if type(source) is _InMemory:
            return _each(lambda at: self._load(source, at), self._places(source.window, x.detail, indices))
        return self._gather(x, self._spill(x.inputs[0], source), indices)

    def _write(self, x: Symbol, base: Any, values: Array, *indices: Array) -> Any:
        window, axis, adds = x.detail
        if type(base) is not _InMemory and indices:
            return self._elements(self._write(x, self._spill(x, base), values, *indices))
        places = self._places(window, axis, indices) if indices else _positions(window)
        out: Any = base if type(base) is _InMemory else base.copy()
        for place, value in zip(places.flat, values.flat, strict=True):
            if adds:
                old = self._load(base, place) if out is base else out.flat[place]
                value = self.code.value(combine_source("add", x.dtype, old, value))
            if out is base:
                self.code.effect(f"{base.pointer}[{place}] = {stored(x.dtype, value)}")
            else:
                out.flat[place] = value
        return out

    def _call(self, x: Symbol, inputs: list[Array]) -> Any:
        if x.detail.is_check:
            return self._check(inputs[0].item(), x.detail.function, x.inputs[1:], inputs[1:])
        is_real = all(source.dtype.kind != "c" for source in x.inputs)
        if not is_real or (unrolled := small_matrices.unroll(self.code, x, inputs)) is None:
            raise Unsuited
        results, failure = unrolled
        if failure is not None:
            self._check(
                failure, functools.partial(small_matrices.report, x.name, x.detail.function), x.inputs, inputs
            )
        return results

    def _check(self, flag: str, report: Any, symbols: Sequence[Symbol], operands: Sequence[Array]) -> None:
        """Write a check that saves its operands for Python to report, and ends the loop."""
        memories = [Memory(x.size * x.dtype.itemsize, self.device, False) for x in symbols]
        self.checks.append((failed := Memory(1, self.device), report, [*zip(memories, symbols, strict=True)]))
        mark = self._add_pointer(failed, (), bool_)
        self.head.append(f"{mark.pointer}[0] = 0")
        with self.code.block(f"if {flag} & running"):
            for memory, x, values in zip(memories, symbols, operands, strict=True):
                self._store(self._add_pointer(memory, x.shape, x.dtype), values)
            self.code.effect(f"{mark.pointer}[0], running = 1, False")


def _each(function: Callable[..., str], *arrays: Any) -> Array:
    """Apply `function` to the elements of the broadcast `arrays`, and return an object array."""
    out = np.empty(np.broadcast_shapes(*(array.shape for array in arrays)), object)
    out.flat[:] = [
        function(*own) for own in zip(*(np.broadcast_to(a, out.shape).flat for a in arrays), strict=True)
    ]
    return out


def _take(elements: Array, positions: Array) -> Array:
    return elements.reshape(-1)[positions.reshape(-1)].reshape(positions.shape)


@functools.lru_cache(maxsize=1024)
def _positions(window: Window) -> Array:
    """Return the offset in memory of each element of `window`."""
    lines = np.indices(window.shape, sparse=True)
    return np.asarray(
        window.offset + sum(line * step for line, step in zip(lines, window.strides, strict=True))
    )
