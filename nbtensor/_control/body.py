"""A function that is traced once, within a trace, and can then be added to any graph or differentiated."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from nbtensor._base.dtypes import DType
from nbtensor._base.shapes import Shape
from nbtensor._compile.tape import Tape, nodes_between
from nbtensor._control.entry import traced_once
from nbtensor._core.apply import node_of, record
from nbtensor._core.grad_mode import gathering_writes, is_recording
from nbtensor._core.node import Node, next_number
from nbtensor._core.primitive import LINK, Primitive
from nbtensor._core.state import is_tracked, wrap
from nbtensor._core.tracing import tracing
from nbtensor._graph import loops
from nbtensor._graph.symbols import Kind, Symbol, ancestors, loop_of
from nbtensor._graph.trace import Trace
from nbtensor._ops.creation import zeros, zeros_like
from nbtensor._tensor import Tensor


class ParameterSpec(NamedTuple):
    """The type of one parameter of a body, and whether it requires gradients and may be written."""

    shape: Shape
    dtype: DType
    device: str
    is_tracked: bool
    is_writeable: bool = False

    @staticmethod
    def like(x: Tensor, skipped: int = 0) -> ParameterSpec:
        """Return the spec of `x` without its first `skipped` axes."""
        return ParameterSpec(x.shape[skipped:], x.dtype, x.device, is_tracked(x))


class Body:
    """The graph and the autograd tape of `function`, closure-converted so that all it reads is an input.

    Its inputs are its parameters, and then the tensors from `captured`. Those are the values that it reads
    from outside, followed by a placeholder for each outer autograd node that its gradient flows to. A "place"
    is a position among these inputs.
    """

    def __init__(
        self, op: str, parameters: Sequence[ParameterSpec],
        function: Callable[[list[Tensor]], Sequence[Tensor]], runs: loops.TripCount,
    ) -> None:  # fmt: skip
        trace: Any = tracing()
        with trace.graph.scoped(op) as scope, gathering_writes({}), named(""):
            symbols = [trace.graph.parameter(*x[:3]) for x in parameters]
            tensors = [_tensor_for(trace, symbol, x) for symbol, x in zip(symbols, parameters, strict=True)]
            parameter_places, floor = {x._node: k for k, x in enumerate(tensors) if x._node}, next_number()
            results = [*map(trace.lifted, function(list(tensors)))]
            self.results = [*map(trace.symbol_of, results)]
            roots = [node_of(x) if is_recording() else None for x in results]
            outer = [node for node in _links(roots, floor) if node not in parameter_places]
            self._tape = Tape(trace, roots, [*parameter_places, *outer], floor)
        self.effects, self.custom = scope.effects, self._tape.custom
        values = loops.captured_by(scope, [*self.results, *self.effects, *self._tape.symbols], runs)
        self.symbols = [*symbols, *values]  # of all the inputs but the placeholders
        # The place of each of the tape's links.
        self._linked = [*parameter_places.values(), *range(len(self.symbols), len(self.symbols) + len(outer))]
        self._captured = values, outer

    def captured(self) -> list[Tensor]:
        """Return the inputs that follow the parameters. Call this once, in the trace that made the body."""
        trace: Any = tracing()
        values, nodes = vars(self).pop("_captured")
        placeholders = [wrap(trace.empty(x.shape, x.dtype, x.device), x.device) for x in nodes]
        for x, node in zip(placeholders, nodes, strict=True):
            x._node = node
        return [*map(trace.tensor_for, values), *placeholders]

    def residuals(
        self, is_expensive: Callable[[Symbol], bool], may_serve: Callable[[Symbol], bool] = lambda _: False
    ) -> list[Symbol]:
        """Return the symbols to save for the gradient, rather than recompute.

        These are the results of effects, such as random draws, and the needed values for which `is_expensive`
        is true. Forward values for which `may_serve` is true are added, in case a rule repeats part of its
        op.
        """
        given = set(self.symbols)

        def is_kept(x: Symbol) -> bool:
            return x not in given and (
                (x.kind is Kind.RESULT and x.inputs[0].detail.has_effect) or is_expensive(x)
            )

        needed = filter(is_kept, ancestors(self._tape.symbols, lambda x: x in given or is_kept(x)))
        others = (x for x in ancestors(self.results, given.__contains__) if x not in given and may_serve(x))
        return list(dict.fromkeys([*needed, *others]))

    def reached(self, inputs: Collection[int]) -> list[bool]:
        """Return, for each result, whether it is differentiable with respect to an input at these places."""
        return self._tape.reached([k for k, place in enumerate(self._linked) if place in inputs])

    def inline(self, inputs: Sequence[Symbol], more: Sequence[Symbol] = ()) -> list[Symbol]:
        """Add the body to the current graph on `inputs`, and return its results and `more` symbols."""
        graph = tracing().graph
        given = dict(zip(self.symbols, map(graph.copy, inputs), strict=False))
        return graph.inline([*self.results, *more], given, self.effects)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Inline the body and its autograd nodes, as if the function had been called on `inputs`."""
        trace: Any = tracing()
        symbols = self.inline([*map(trace.symbol_of, inputs)], [*self._tape.symbols])
        results = [*map(trace.tensor_for, symbols[: len(self.results)])]
        if is_recording():
            links = [node_of(inputs[place]) for place in self._linked]
            for x, root in zip(
                results, self._tape.instantiate(trace, symbols[len(results) :], links), strict=True
            ):
                x._node = root
        return results

    def pull_back(
        self,
        inputs: Sequence[Tensor],
        residuals: Mapping[Symbol, Tensor],
        cotangents: Sequence[Tensor | None],
        places: Sequence[int],
        starts: Mapping[int, Tensor] = {},
    ) -> list[Tensor]:
        """Return the gradients of the inputs at `places`, each added to its entry in `starts`, if any."""
        numbers = {place: k for k, place in enumerate(self._linked)}
        positions, firsts = [numbers[place] for place in places], {numbers[k]: x for k, x in starts.items()}
        return self._tape.pull_back(*self._tape_arguments(inputs, residuals), cotangents, positions, firsts)

    def push_forward(
        self, inputs: Sequence[Tensor], residuals: Mapping[Symbol, Tensor], tangents: Mapping[int, Tensor]
    ) -> list[Tensor]:
        """Return the tangents of the results, given the `tangents` of some inputs by their places."""
        seeds = {k: tangents[place] for k, place in enumerate(self._linked) if place in tangents}
        outputs = self._tape.push_forward(*self._tape_arguments(inputs, residuals), seeds)
        return [
            zeros(x.shape, x.dtype, device=x.device) if tangent is None else tangent
            for x, tangent in zip(self.results, outputs, strict=True)
        ]

    def _tape_arguments(
        self, inputs: Sequence[Tensor], residuals: Mapping[Symbol, Tensor]
    ) -> tuple[Trace, dict[Symbol, Symbol], list[Tensor] | None]:
        """Return the first three arguments of the tape's `pull_back` and `push_forward`."""
        trace: Any = tracing()
        pairs = [*zip(self.symbols, inputs, strict=False), *residuals.items()]
        given = {symbol: trace.graph.copy(trace.symbol_of(x)) for symbol, x in pairs}
        trace.graph.register_residuals(residuals, given)
        return trace, given, [inputs[place] for place in self._linked] if is_recording() else None


class Derivatives(Protocol):
    """The reverse and forward rules of a control-flow op. `saved` are its node's tensors, inputs first."""

    custom: tuple[Any, ...]  # the user's `custom_vjp` rules within it; see `Primitive`

    def pull_back(
        self, g: list[Tensor | None], saved: list[Tensor], positions: Sequence[int]
    ) -> dict[int, Tensor]:
        """Return the gradients of the inputs at `positions`. One that is left out is zero."""

    def push_forward(self, tangents: dict[int, Tensor], saved: list[Tensor]) -> list[Tensor | None]:
        """Return the tangent of each result."""


def is_expensive(x: Symbol) -> bool:
    """Whether `x` comes from a product or a library call, so that saving it beats recomputing it.

    The results of loops are recomputed.
    """
    return x.kind is Kind.MATMUL or (x.kind is Kind.RESULT and not loop_of(x.inputs[0]))


@contextlib.contextmanager
def named(op: str) -> Iterator[None]:
    """Attribute the symbols that are made within the block to `op`."""
    graph = tracing().graph
    outer, graph.name = graph.name, op
    try:
        yield
    finally:
        graph.name = outer


def attach(op: str, results: Sequence[Tensor | None], inputs: Sequence[Tensor], rules: Derivatives) -> None:
    """Record one autograd node for `results`, which saves `inputs` and is differentiated by `rules`.

    A result of None has no gradient. The rules start a trace of their own if this one has been abandoned.
    """

    def gradients(g: list[Tensor | None], inputs: list[Tensor], positions: Sequence[int]) -> list[Tensor]:
        by_position = traced_once(lambda: rules.pull_back(g, inputs, positions))
        return [by_position[k] if k in by_position else zeros_like(inputs[k]) for k in positions]

    def tangents(given: dict[int, Tensor], named: Callable[[str], Any]) -> list[Tensor | None]:
        inputs = named("inputs")
        return traced_once(lambda: rules.push_forward(given, inputs))

    trace: Any = tracing()
    given = [x for x in results if x is not None]
    if not (given and is_recording()):
        return
    primitive = Primitive(
        op, lambda _, *inputs: None, gradients, replays=False, results=..., tangent=tangents
    )
    primitive.custom = rules.custom
    # The node saves copies, so the caller may write to the inputs.
    copies = [trace.tensor_for(trace.symbol_of(x)) for x in inputs]
    for copy, x in zip(copies, inputs, strict=True):
        copy._node = node_of(trace.lifted(x))
    if (node := record(primitive, given, copies, {})) is not None:
        for k, result in enumerate(results):
            if result is not None:
                result._node = node.result_node(result, k, len(results))


def tracked_places(tensors: Sequence[Tensor]) -> set[int]:
    """Return the positions of the tensors that require gradients, or none under `no_grad`."""
    return {k for k, x in enumerate(tensors) if is_tracked(x)} if is_recording() else set()


def _tensor_for(trace: Trace, symbol: Symbol, parameter: ParameterSpec) -> Tensor:
    x = trace.tensor_for(symbol)
    x._array.flags.writeable = parameter.is_writeable
    if parameter.is_tracked and is_recording() and x.dtype.kind in "fVc":
        x._node = Node(x, LINK, [None], {})  # not a leaf, so that it may be written
        x._node.rules = LINK.rules
    return x


def _links(roots: Sequence[Node | None], floor: int) -> list[Node]:
    """Return the nodes from before number `floor` that `roots` lead to.

    For such a node with several results, the nodes of its individual results are returned instead.
    """
    inner = nodes_between([root for root in roots if root and root.number >= floor], (), floor)
    result_nodes = [node for node in inner if node.is_result and node.parents[0].number < floor]  # type: ignore[union-attr]
    ends = [*roots, *(parent for node in inner if node not in result_nodes for parent in node.parents)]
    return [*dict.fromkeys(node for node in ends if node and node.number < floor), *result_nodes]
