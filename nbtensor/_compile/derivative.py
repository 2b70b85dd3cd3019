"""The gradient of a compiled call, for a graph outside it.

While the function was traced, autograd recorded its nodes as ever. They are kept here as a template. The
backward pass is a function that makes the nodes again and walks them, and it is itself traced and compiled.
So it has the very rules of the plain function, to any order.

The forward program hands over what would be costly to compute again. The backward program computes the rest.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.windows import Window
from nbtensor._core.apply import record, split
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node, ancestry, next_number
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import storage_of, wrap
from nbtensor._core.storage import Saved, Storage
from nbtensor._core.targets import placed
from nbtensor._core.tracing import tracing
from nbtensor._graph.abstract import AbstractArray
from nbtensor._graph.symbols import FUSED, Kind, Symbol, ancestors
from nbtensor._graph.trace import Trace, Unrepeatable
from nbtensor._ops.creation import zeros
from nbtensor._tensor import Tensor
from nbtensor._walk import Walk

MOST_APART = 8  # results from the same tensors, up to which unrelated ones get gradients of their own
MOST_REPEATS = 8  # of the average node, among the gradients of the results


class _Frozen(NamedTuple):
    """A saved value. `node` is the number of one in the template."""

    symbol: Symbol | None  # None if it has been overwritten
    node: int | None


class Derivative:
    """Of the results whose nodes are `roots`, by the `links`: the earlier nodes that they lead to."""

    def __init__(
        self, trace: Trace, roots: Sequence[Node], links: Sequence[Node], compiled: Callable[..., Any]
    ) -> None:
        numbers = {node: k for k, node in enumerate(links)}
        self._links = [(node.shape, node.dtype, node.device) for node in links]
        self._nodes: list[Any] = []
        self._symbols: dict[Symbol, None] = {}
        for node in between(roots, links, trace):
            if any(parent in numbers for parent in node.parents):
                if node.hooks:
                    trace.mark_uncacheable("it puts a hook on a tensor whose gradient is taken outside")
                numbers[node] = len(numbers)
                self._nodes.append(frozen := copy.copy(node))
                frozen.parents = [numbers.get(parent) for parent in node.parents]  # type: ignore[arg-type, misc]
                frozen.saved = node.saved and _each(
                    node.saved, lambda saved: self._frozen(saved, trace, numbers)
                )
        self._roots = [numbers.get(root) for root in roots]
        spans = {
            buffer.source.symbol: buffer.source for buffer in trace.sources.buffers.values() if buffer.source
        }

        def is_kept(x: Symbol) -> bool:
            if x.kind is Kind.VIEW:  # of an input with gaps, which other tensors may fill
                return x.inputs[0] in spans and x.inputs[0].size > spans[x.inputs[0]].array.size
            return x.kind not in (Kind.CONSTANT, Kind.EMPTY, *FUSED) or (
                x.kind is Kind.FOLD and not x.is_expanded
            )

        self.residuals = [x for x in ancestors(self._symbols, is_kept) if is_kept(x)]
        self.custom = tuple(x for node in self._nodes for x in node.primitive.custom)
        self._backward = compiled(self._pull_back)

    def _frozen(self, saved: Saved, trace: Trace, numbers: dict[Node, int]) -> _Frozen:
        if saved.overwritten:
            return _Frozen(None, None)
        assert isinstance(saved.array, AbstractArray)
        self._symbols[symbol := trace.read(saved.array)] = None
        return _Frozen(symbol, numbers.get(saved.node))

    def attach(
        self, results: Sequence[Tensor], parents: list[Node | None], residuals: Sequence[Tensor]
    ) -> None:
        """Make the results of a call one node of the graph."""
        node = Node(results[0], _CALL, parents, {"derivative": self, "parents": parents})
        node.rules = _CALL.rules[:1] * len(parents)
        if residuals:
            node.saved = {"inputs": [Saved(x._array, storage_of(x), None, node.number) for x in residuals]}
        else:
            node.options["inputs"], node.rules = [], _UNSAVED * len(parents)
        split(node, results)

    def gradients(
        self,
        cotangents: list[Tensor | None],
        residuals: list[Tensor],
        positions: tuple[int, ...],
        parents: list[Node],
    ) -> list[Tensor]:
        if (trace := tracing()) is not None:
            trace.abandon("it differentiates past its arguments, through another fused call")
        links = [self._standing_for(parent) for parent in parents] if is_recording() else None
        return self._backward(cotangents, residuals, links, tuple(positions), self.custom)

    @staticmethod
    def _standing_for(node: Node) -> Tensor:
        """A tensor with this node, and no memory to speak of."""
        x = wrap(np.broadcast_to(placed(np.zeros((), node.dtype), node.device), node.shape), node.device)
        x._node = node
        return x

    def _pull_back(
        self,
        cotangents: list[Tensor | None],
        residuals: list[Tensor],
        links: list[Tensor] | None,
        positions: tuple[int, ...],
        custom: tuple[Any, ...],  # so that what the user's rules read is guarded
    ) -> list[Tensor]:
        trace: Any = tracing()
        graph, nodes = trace.graph, list[Any]()
        given = [
            graph.view(trace.symbol_of(x), Window.whole(own.shape))
            for x, own in zip(residuals, self.residuals, strict=True)
        ]
        found = graph.inlined([*self._symbols], dict(zip(self.residuals, given, strict=True)))
        values, graph.name = dict(zip(self._symbols, found, strict=True)), ""
        for k, (shape, dtype, device) in enumerate(self._links):
            x = wrap(trace.empty(shape, dtype, device), device)
            nodes.append(Node(x) if links is None else record(_LINK, x, [trace.lifted(links[k])], {}))

        def thawed(frozen: _Frozen) -> Saved:
            array = (
                trace.empty((), np.dtype(bool), "cpu")
                if frozen.symbol is None
                else trace.viewing(values[frozen.symbol])
            )
            saved = Saved(array, Storage(), None if frozen.node is None else nodes[frozen.node], None)
            saved.overwritten = frozen.symbol is None
            return saved

        for frozen in self._nodes:
            nodes.append(node := copy.copy(frozen))
            node.number, node.parents = (
                next_number(),
                [None if k is None else nodes[k] for k in frozen.parents],
            )
            node.saved = frozen.saved and _each(frozen.saved, thawed)
        seeds: dict[Node, Tensor] = {}
        for root, g in zip(self._roots, cotangents, strict=False):
            if root is not None and g is not None:
                seeds[nodes[root]] = seeds[nodes[root]] + g if nodes[root] in seeds else g
        targets = [nodes[k] for k in positions]
        totals = Walk(ancestry([*seeds], nodes[0].number), set(targets)).run(
            seeds, create_graph=is_recording()
        )
        return [totals[x] if x in totals else zeros(x.shape, x.dtype, device=x.device) for x in targets]


def between(roots: Sequence[Node], links: Collection[Node], trace: Trace) -> list[Node]:
    """The nodes that the trace has made on the way from `links` to `roots`, with parents first."""
    found = [root for root in dict.fromkeys(roots) if root not in links]
    seen = {None, *found, *links}
    for node in found:  # which grows meanwhile
        for parent in node.parents:
            if parent is not None and parent not in seen and parent.number >= trace.first_node:
                seen.add(parent)
                found.append(parent)
    return sorted(found, key=lambda node: node.number)


def unrelated(
    tensors: list[Tensor], roots: dict[Tensor, Node], links: frozenset[Node], trace: Trace
) -> list[list[Tensor]]:
    """In sets that share no node, since a backward from one must not free what another has saved."""
    if len(tensors) > MOST_APART:
        return [tensors]
    parts: list[tuple[list[Tensor], set[Node]]] = []
    for x in tensors:
        members, nodes = [x], set(between([roots[x]], links, trace))
        for others, theirs in parts:
            if not nodes.isdisjoint(theirs):
                members, nodes = others + members, nodes | theirs
        parts = [*(part for part in parts if nodes.isdisjoint(part[1])), (members, nodes)]
    return [members for members, _ in parts]


def require_separable(parts: Sequence[Sequence[Node]]) -> None:
    """A node in several parts gets its gradient in pieces. That takes a linear rule, and time."""
    counts = collections.Counter(node for part in parts for node in part)
    if any(count > 1 and node.primitive and node.primitive.custom for node, count in counts.items()):
        raise Unrepeatable(
            "several of its results come from one custom_vjp call; return that call's result too"
        )
    if counts.total() > MOST_REPEATS * len(counts):
        raise Unrepeatable(
            "the gradients of its many results would repeat work; stack them, or detach() some"
        )


def _each(saved: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: [*map(change, x)] if type(x) is list else change(x) for name, x in saved.items()}


_LINK = Primitive("argument", lambda _, x: x, lambda g: g)
_CALL = Primitive(
    "a fused function",
    lambda _, *inputs: None,
    lambda g, inputs, positions, derivative, parents: derivative.gradients(g, inputs, positions, parents),
    replays=False,
)
_UNSAVED = [rule and rule._replace(saves=()) for rule in _CALL.rules]
