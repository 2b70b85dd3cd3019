"""Running the graph of an unfinished trace, when it is abandoned or Python needs a value from it.

Such a graph runs only once. A long one is therefore interpreted, symbol by symbol on the eager kernels, since
compiling it would never pay.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from nbtensor._base.dtypes import Array, float64
from nbtensor._base.windows import Window
from nbtensor._compile.program import CompiledProgram, sources_and_updates
from nbtensor._core import targets
from nbtensor._core.state import storage_of
from nbtensor._graph.abstract import InputSource, view_through
from nbtensor._graph.builder import Builder
from nbtensor._graph.state import TraceState
from nbtensor._graph.symbols import UNOWNED, Kind, Symbol, ancestors, loop_of
from nbtensor._graph.writes import store
from nbtensor._kernels.scalar import program as scalar
from nbtensor._kernels.scalar.fold import Fold

# Longer graphs are interpreted. Scheduling this many symbols can take as long as loading the eager kernels.
MAX_COMPILED_SYMBOLS = 10_000
LARGEST_BROADCAST = 1 << 24  # elements; a larger broadcast must be fused, so that it is never stored


def run_so_far(trace: TraceState, symbols: list[Symbol], with_effects: bool) -> list[Array]:
    """Return real arrays for `symbols`. With `with_effects`, also perform the trace's writes and effects."""
    if trace.graph.size <= MAX_COMPILED_SYMBOLS:
        return compile_and_run(trace, symbols, with_effects)
    buffers = {x.source: x for x in trace.sources.buffers.values() if x.source}
    written = [source for source in buffers if source.is_written and with_effects]
    results = [*symbols, *(buffers[source].value for source in written)]
    needed = ancestors([*results, *(trace.graph.effects if with_effects else ())])
    if len(needed) <= MAX_COMPILED_SYMBOLS or any(
        x.size > LARGEST_BROADCAST and x.is_expanded and x.kind is not Kind.VIEW for x in needed
    ):
        return compile_and_run(trace, symbols, with_effects)
    given = {x.symbol: x.vector if x.snapshot is None else x.snapshot for x in buffers}
    arrays = _Interpreter(needed, results, given).run()
    for source, vector in zip(written, arrays[len(symbols) :], strict=True):
        storage_of(source.owner).before_write(source.array, True, None)  # type: ignore[arg-type]
        values = view_through(vector, source.window, source.array.dtype)
        targets.kernel_package(source.symbol.device).elementwise.assign(source.array, values)
    return arrays[: len(symbols)]


def compile_and_run(trace: TraceState, symbols: list[Symbol], with_effects: bool) -> list[Array]:
    """Do as `run_so_far` does, with a compiled program."""
    sources, updates = sources_and_updates(trace)
    program = CompiledProgram(
        trace.graph if with_effects else Builder(), sources, symbols, updates if with_effects else []
    )
    for source in (source for source in sources if source.is_written and with_effects):
        storage_of(source.owner).before_write(source.array, True, None)  # type: ignore[arg-type]
    return list(program.run(*[sources[k].as_first_read() for k in program.inputs]))


class _Interpreter:
    """Evaluates symbols in order. An array is freed at its last use, or reused if that is a write to it."""

    def __init__(
        self, symbols: Sequence[Symbol], results: Sequence[Symbol], given: dict[Symbol, Array]
    ) -> None:
        self._results, self._arrays = results, dict[Symbol, Any](given)
        self._steps: list[tuple[Symbol, Sequence[Symbol]]] = []
        self._uses = collections.Counter(results)  # how many uses of each symbol are still to come
        self._views: dict[Symbol, set[Symbol]] = {}  # the views that will still read each symbol's memory
        latest: dict[Any, Symbol] = {}
        for x in symbols:
            inputs = x.inputs
            if x.kind is Kind.VIEW:
                self._views.setdefault(inputs[0], set()).add(x)
            elif x.kind is not Kind.INPUT:
                if x.kind is Kind.WRITE and len(inputs) == 2 and not x.detail.adds:
                    # The graph bypasses an earlier store to this window. Following it avoids a copy.
                    key = inputs[0], x.detail
                    inputs, latest[key] = (latest.get(key, inputs[0]), inputs[1]), x
                self._steps.append((x, inputs))
                for source in inputs:
                    self._uses[source] += 1

    def run(self) -> list[Array]:
        """Return the results, each dense and in memory of its own."""
        for x, inputs in self._steps:
            if x.kind is Kind.WRITE:
                self._arrays[x] = target = self._take_writable(inputs[0])
                store(
                    x.detail,
                    x.device,
                    view_through(target, x.detail.window, x.dtype),
                    *map(self._array, inputs[1:]),
                )
                inputs = inputs[1:]
            else:
                self._arrays[x] = _value(x, [*map(self._array, inputs)])
            for source in inputs:
                self._release(source)
        return [self._take_writable(x) for x in self._results]

    def _array(self, x: Symbol) -> Array:
        array = self._arrays.get(x)
        return view_through(self._arrays[x.inputs[0]], x.detail, x.dtype) if array is None else array

    def _release(self, x: Symbol) -> None:
        self._uses[x] -= 1
        if self._uses[x]:
            return
        if x not in self._arrays:
            self._views[x.inputs[0]].remove(x)
            x = x.inputs[0]
        if not (self._uses[x] or self._views.get(x)):
            del self._arrays[x]

    def _take_writable(self, x: Symbol) -> Array:
        """Consume one use of `x`, and return its values in memory that may be written.

        That is the memory of `x` itself if nothing else needs it, or only small views, which are copied out.
        """
        array, views = self._array(x), self._views.get(x, ())
        copy = targets.kernel_package(x.device).elementwise.copy
        if x.kind in UNOWNED or self._uses[x] > 1 or sum(view.size for view in views) > x.size:
            array = copy(array)
        else:
            for view in self._views.pop(x, ()):
                self._arrays[view] = copy(self._array(view))
        self._release(x)
        return array


def _value(x: Symbol, arrays: list[Any]) -> Any:
    """Compute `x` from the `arrays` of its inputs. For a call, return a list of its results."""
    kind, kernels = x.kind, targets.kernel_package(x.device)
    if kind is Kind.MAP:
        program = scalar.Program(tuple([source.dtype for source in x.inputs]), (x.detail,))
        return _dense(kernels.elementwise.evaluate(program, arrays), x)
    if kind is Kind.FOLD:
        finish = scalar.formula("x", (x.dtype, float64), x.dtype)
        fold = Fold(scalar.Program((x.dtype,)), x.detail[0], finish)
        return _dense(kernels.reduce.reduce(fold, arrays, x.detail[1]), x)
    if kind is Kind.GATHER:
        return _dense(kernels.index.gather(arrays[0], x.detail, arrays[1:]), x)
    if kind is Kind.MATMUL:
        return _dense(kernels.matmul.matmul(*arrays, x.dtype), x)
    if kind is Kind.CONSTANT:
        return targets.placed(x.detail, x.device)
    if kind is Kind.EMPTY:
        return targets.empty(x.shape, x.dtype, x.device)
    if kind is Kind.IOTA:
        return targets.arange(x.size, x.device).reshape(x.shape)
    if kind is Kind.RESULT:
        return _dense(arrays[0][x.detail], x)
    if kind is Kind.LOOP or loop_of(x):
        return _run_compiled_loop(x, arrays)
    if not x.detail.is_check:
        results = x.detail.function(*arrays)
        return results if isinstance(results, tuple | list) else [results]
    if targets.on_host(arrays[0]):
        x.detail.function(*arrays[1:])
    return []


def _dense(array: Array, x: Symbol) -> Array:
    """Return `array`, the value of `x`, in contiguous memory that can be written."""
    if array.flags.c_contiguous and array.flags.writeable:
        return array
    return targets.kernel_package(x.device).elementwise.copy(array)


def _run_compiled_loop(x: Symbol, arrays: Sequence[Array]) -> Any:
    """Run a loop as a compiled program of its own, since loops have no eager kernel."""
    graph, sources = Builder(), []
    for source, array in zip(x.inputs, arrays, strict=True):
        array = targets.kernel_package(source.device).elementwise.contiguous(array)
        symbol = graph.new(Kind.INPUT, source.shape, source.dtype, source.device)
        sources.append(InputSource(array, array, Window.whole(source.shape), symbol, (0, 0)))
    results = [copy := graph.rebuild(x, [source.symbol for source in sources])]
    if (loop := loop_of(x)) is not None:
        results = [
            graph.new(Kind.RESULT, y.shape, y.dtype, y.device, [copy], k) for k, y in enumerate(loop.nexts)
        ]
    program = CompiledProgram(graph, sources, results, [])
    outputs = program.run(*[sources[k].array for k in program.inputs])
    return outputs if loop else outputs[0]
