"""The batching rules of `vmap`: rewriting a graph for one example into a graph for many.

There is a rule for each kind of symbol, and so none for any op. The batch axis always comes first.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, bool_, int64
from nbtensor._base.windows import Window
from nbtensor._core.targets import kernel_package, on_host
from nbtensor._graph import loops, products, writes
from nbtensor._graph.builder import Builder
from nbtensor._graph.symbols import Call, Kind, Loop, Symbol, ancestors, changes_state, loop_of
from nbtensor._kernels.scalar.fold import truth_of


class BatchedSymbol(NamedTuple):
    symbol: Symbol
    is_batched: bool


class Batcher:
    """Adds batched copies of symbols to `graph`, for a batch of `size` examples."""

    def __init__(self, graph: Builder, size: int) -> None:
        self.graph, self.size = graph, size

    def run(
        self,
        results: Sequence[Symbol],
        given: Mapping[Symbol, tuple[Symbol, bool]],
        effects: Sequence[Symbol],
    ) -> list[BatchedSymbol]:
        """Copy `results` and `effects` into the graph, as `Builder.inline` does, but for the whole batch.

        `given` maps each input to its replacement, and to whether that has the batch axis.
        """
        graph, name = self.graph, self.graph.name
        for effect in filter(changes_state, effects):
            raise NotImplementedError(
                f"vmap: {effect.name} has a side effect, which cannot be batched; "
                "draw random numbers outside, and pass them as an argument"
            )
        copies: dict[Symbol, Any] = {
            x: BatchedSymbol(a if is_batched else graph.copy(a), is_batched)
            for x, (a, is_batched) in given.items()
        }
        symbols = [x for x in ancestors([*results, *effects], given.__contains__) if x not in given]
        outputs = collections.defaultdict(list)
        for x in (x for x in symbols if x.kind is Kind.RESULT):
            outputs[x.inputs[0]].append(x)
        for x in symbols:
            inputs, graph.name = [copies[source] for source in x.inputs], x.name
            if x.kind is Kind.RESULT and type(inputs[0]) is dict:
                copies[x] = inputs[0][x.detail]
            elif not any(value.is_batched for value in inputs):
                copies[x] = BatchedSymbol(graph.rebuild(x, [value.symbol for value in inputs]), False)
            elif x.kind is Kind.CALL:
                copies[x] = self._call(x, inputs, outputs[x])
            elif not (x.size and self.size):
                copies[x] = BatchedSymbol(
                    graph.new(Kind.EMPTY, (self.size, *x.shape), x.dtype, x.device), True
                )
            else:
                copies[x] = BatchedSymbol(getattr(self, f"_{x.kind.name.lower()}")(x, *inputs), True)
        graph.name = name
        return [copies[x] for x in results]

    def with_batch_axis(self, value: BatchedSymbol) -> Symbol:
        """Return the symbol with a batch axis, broadcasting it if all examples share it."""
        x = value.symbol
        if not self.size or not x.size:
            return self.graph.new(Kind.EMPTY, (self.size, *x.shape[value.is_batched :]), x.dtype, x.device)
        return x if value.is_batched else self.graph.broadcast(x, (self.size, *x.shape))

    def _align(self, value: BatchedSymbol, rank: int) -> Symbol:
        """Insert axes after the batch axis, so that each example broadcasts against `rank` axes."""
        if not value.is_batched or (more := rank + 1 - len(value.symbol.shape)) <= 0:
            return value.symbol
        return self.graph.with_window(
            value.symbol,
            lambda w: Window(
                w.offset, (w.shape[0], *[1] * more, *w.shape[1:]), (w.strides[0], *[0] * more, *w.strides[1:])
            ),
        )

    def _moveaxis(self, x: Symbol, source: int, target: int) -> Symbol:
        return self.graph.with_window(
            x, lambda window: window.transposed(_moveaxis_order(len(x.shape), source, target))
        )

    def _example_indices(self, rank: int, device: str) -> Symbol:
        """Return `arange(size)`, shaped to broadcast against indices that have `rank` axes for an example."""
        return self._align(BatchedSymbol(self.graph.new(Kind.IOTA, (self.size,), int64, device), True), rank)

    # The rules, one for each kind of symbol, which `run` looks up by the kind's name

    def _view(self, x: Symbol, base: BatchedSymbol) -> Symbol:
        """If the batched base is itself a view, the two windows are composed, so nothing is copied."""
        window, source = x.detail, base.symbol
        pitch = x.inputs[0].size * source.dtype.itemsize // x.dtype.itemsize
        steps = (
            window.coordinates(x.inputs[0].shape)
            if source.kind is Kind.VIEW and x.dtype == source.dtype
            else None
        )
        if steps is None:
            return self.graph.view(
                source, Window(window.offset, (self.size, *x.shape), (pitch, *window.strides)), x.dtype
            )
        offset, _, (first, *strides) = source.detail
        start, *moves = (
            sum(a * b for a, b in zip(step, strides, strict=True)) for step in (steps[0], *steps[1])
        )
        return self.graph.view(
            source.inputs[0], Window(offset + start, (self.size, *x.shape), (first, *moves)), x.dtype
        )

    def _map(self, x: Symbol, *inputs: BatchedSymbol) -> Symbol:
        operands = [self._align(value, len(x.shape)) for value in inputs]
        return self.graph.interned(x.kind, (self.size, *x.shape), x.dtype, operands, x.detail)

    _loop = _map

    def _fold(self, x: Symbol, terms: BatchedSymbol) -> Symbol:
        detail = x.detail[0], tuple(axis + 1 for axis in x.detail[1])
        return self.graph.interned(x.kind, (self.size, *x.shape), x.dtype, [terms.symbol], detail)

    def _gather(self, x: Symbol, source: BatchedSymbol, *indices: BatchedSymbol) -> Symbol:
        axis, array = x.detail, source.symbol
        if not any(index.is_batched for index in indices):
            return self.graph.gather(array, axis + 1, [index.symbol for index in indices], True)
        rank = max(len(index.shape) for index in x.inputs[1:])
        batched_indices = [self._align(index, rank) for index in indices]
        if source.is_batched:
            array, batched_indices = (
                self._moveaxis(array, 0, axis),
                [self._example_indices(rank, x.device), *batched_indices],
            )
        return self._moveaxis(self.graph.gather(array, axis, batched_indices, True), axis, 0)

    def _write(
        self, x: Symbol, base: BatchedSymbol, values: BatchedSymbol, *indices: BatchedSymbol
    ) -> Symbol:
        (window, axis, adds), graph = x.detail, self.graph
        window = Window(window.offset, (self.size, *window.shape), (x.size, *window.strides))
        if base.symbol.kind is Kind.EMPTY:
            target = graph.new(Kind.EMPTY, (self.size, *x.shape), x.dtype, x.device)
        else:
            target = graph.copy(self.with_batch_axis(base))
        if not any(index.is_batched for index in indices):
            batched_indices = [index.symbol for index in indices]
            source = self.with_batch_axis(values)
            if indices:
                axis += 1
        else:
            rank = max(len(index.shape) for index in x.inputs[2:])
            batched_indices = [
                self._example_indices(rank, x.device),
                *(self._align(index, rank) for index in indices),
            ]
            window = window.transposed(_moveaxis_order(len(window.shape), 0, axis))
            source = self._moveaxis(self.with_batch_axis(values), 0, axis)
        written = writes.write(graph, target, window, source, axis, batched_indices, adds, True)
        return graph.view(written, Window.whole(target.shape))

    def _matmul(self, x: Symbol, left: BatchedSymbol, right: BatchedSymbol) -> Symbol:
        """If the examples share a matrix, they become the rows of a single product with it."""
        graph, shape, (a, b) = self.graph, (self.size, *x.shape), (left.symbol, right.symbol)
        if not right.is_batched and len(b.shape) == 2:
            rows = graph.view(a, Window.whole((a.size // a.shape[-1], a.shape[-1])))
            return graph.view(self._product(rows, b, x.dtype), Window.whole(shape))
        if not left.is_batched and len(x.shape) == 2 and x.shape[1] == 1:
            rows = graph.view(b, Window.whole(b.shape[:2]))
            return graph.view(self._product(rows, self._moveaxis(a, 0, 1), x.dtype), Window.whole(shape))
        return self._product(self._align(left, len(x.shape)), self._align(right, len(x.shape)), x.dtype)

    def _product(self, a: Symbol, b: Symbol, dtype: DType) -> Symbol:
        if (product := products.product(self.graph, a, b, dtype)) is not None:
            return product
        shape = (*shapes.broadcast("matmul", a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        function = functools.partial(kernel_package(a.device).matmul.matmul, dtype=dtype)
        call = Call(function, has_effect=False, may_raise=False, stacks=True)
        return self.graph.call(call, [a, b], [(shape, dtype)], a.device)[0]

    # Calls

    def _call(
        self, x: Symbol, inputs: list[BatchedSymbol], results: list[Symbol]
    ) -> dict[int, BatchedSymbol]:
        """Batch a call, and return those of its `results` that are in use, by their numbers.

        A call that has no batching rule is put in a loop over the examples.
        """
        graph, call, loop = self.graph, x.detail, loop_of(x)
        if not self.size:
            return {
                y.detail: BatchedSymbol(graph.new(Kind.EMPTY, (0, *y.shape), y.dtype, y.device), True)
                for y in results
            }
        if call.is_check:  # it fails if any example does
            symbols = [*map(self.with_batch_axis, inputs)]
            flag = graph.fold(truth_of(bool_, False), symbols[:1], tuple(range(len(symbols[0].shape))))
            graph.check(flag, functools.partial(_report_first, call.function), symbols)
            return {}
        if loop is not None and (carry := self._batched_loop(loop, inputs)) is not None:
            return dict(enumerate(carry))
        options, operands = getattr(call.function, "keywords", {}), None
        if call.stacks and all(source.size for source in x.inputs):
            rank = max(len(source.shape) for source in x.inputs)
            changes = {name: _shifted_axes(options[name]) for name in ("axis", "axes") if name in options}
            operands = [
                self._align(BatchedSymbol(self.with_batch_axis(value), True), rank) for value in inputs
            ]
        elif call.batching and (
            rule_result := call.batching(tuple(y.is_batched for y in inputs), self.size, **options)
        ):
            flags, changes = rule_result
            operands = [
                self.with_batch_axis(y) if flag else y.symbol for y, flag in zip(inputs, flags, strict=True)
            ]
        if operands is not None:
            batched_call = graph.new(
                Kind.CALL,
                (),
                bool_,
                x.device,
                operands,
                call._replace(function=functools.partial(call.function, **changes)),
            )
            return {
                y.detail: BatchedSymbol(
                    graph.new(y.kind, (self.size, *y.shape), y.dtype, y.device, [batched_call], y.detail),
                    True,
                )
                for y in results
            }

        def call_on_example(slices: list[Symbol]) -> list[Symbol]:
            operands = [slices.pop(0) if value.is_batched else value.symbol for value in inputs]
            rule_result = graph.rebuild(x, operands, call._replace(is_unbatched=True))
            return [graph.rebuild(y, [rule_result]) for y in results]

        graph.name = "vmap"
        stacks = loops.scan(
            graph,
            self.size,
            [],
            [value.symbol for value in inputs if value.is_batched],
            call_on_example,
            results,
        )
        return {y.detail: BatchedSymbol(stack, True) for y, stack in zip(results, stacks, strict=True)}

    def _batched_loop(self, loop: Loop, inputs: list[BatchedSymbol]) -> list[BatchedSymbol] | None:
        """Run one loop for the whole batch. Examples that finish early keep their carry, through a mask.

        Returns None if a mask is needed but the body has a call or an inner loop, which could raise or never
        end on a finished example.
        """
        graph, count = self.graph, len(loop.nexts)
        batched = [value.is_batched for value in inputs]
        # Find which carried values are batched, by iterating to a fixed point.
        while True:
            varying = {x for x, is_batched in zip(loop.parameters, batched, strict=True) if is_batched}
            for x in loop.symbols:
                if x not in loop.parameters and not varying.isdisjoint(x.inputs):
                    varying.add(x)
            grown = [
                is_batched or x in varying or batched[0]
                for is_batched, x in zip(batched, loop.nexts, strict=False)
            ]
            if grown == batched[:count]:
                break
            batched[:count] = grown
        is_masked = batched[0]
        if is_masked and any(x.kind in (Kind.CALL, Kind.LOOP) for x in loop.symbols):
            return None

        def with_condition(state: list[Symbol]) -> list[Symbol]:
            """Under a mask, put a new condition first: whether any example is still running."""
            if not is_masked:
                return state
            return [graph.view(graph.fold(truth_of(bool_, False), state[:1], (0,)), Window.whole(())), *state]

        def with_batch_axes(values: Sequence[BatchedSymbol]) -> list[Symbol]:
            return [
                self.with_batch_axis(x) if is_batched else x.symbol
                for x, is_batched in zip(values, batched[:count], strict=False)
            ]

        def step(state: list[Symbol]) -> list[Symbol]:
            state = state[is_masked:]
            values = [*map(BatchedSymbol, state, batched), *inputs[count:]]
            nexts = with_batch_axes(
                self.run(loop.nexts, dict(zip(loop.parameters, values, strict=True)), loop.effects)
            )
            for k, (new, old) in enumerate(zip(nexts, state, strict=True) if is_masked else ()):
                mask = self._align(BatchedSymbol(state[0], True), len(old.shape) - 1)
                nexts[k] = graph.map_expression("select(x, y, z)", old.dtype, mask, new, old)
            return with_condition(nexts)

        firsts = [
            graph.empty_like(x) if value.symbol.kind is Kind.EMPTY else x
            for x, value in zip(with_batch_axes(inputs), inputs, strict=False)
        ]
        is_once = loop.nexts[0].kind is Kind.CONSTANT
        carry = loops.repeat(graph, with_condition(firsts), step, "at most once" if is_once else "any number")
        return [*map(BatchedSymbol, carry[is_masked:], batched)]


def _moveaxis_order(rank: int, source: int, target: int) -> tuple[int, ...]:
    order = [axis for axis in range(rank) if axis != source]
    return (*order[:target], source, *order[target:])


def _shifted_axes(axes: Any) -> Any:
    """Renumber an op's `axis` or `axes` option for a new leading axis."""
    if isinstance(axes, Sequence):
        return tuple(map(_shifted_axes, axes))
    return axes + 1 if axes >= 0 else axes


def _report_first(report: Any, flags: Array, *operands: Array) -> None:
    """Raise a check's error for the first example that fails it."""
    example = int(on_host(flags).argmax())
    report(*[x[example, ...] for x in operands])
