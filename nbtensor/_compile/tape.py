"""The autograd nodes that a trace recorded, kept so that they can be instantiated in any later trace.

A backward pass over copies of the nodes uses the same rules as eager mode, to any order. The values that the
nodes saved are kept as symbols. Each may be passed in as a residual or recomputed, and the gradient is the
same either way.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nbtensor._base.dtypes import bool_
from nbtensor._core.apply import record
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node, ancestry, next_number
from nbtensor._core.primitive import LINK
from nbtensor._core.state import wrap
from nbtensor._core.storage import Saved, Storage
from nbtensor._graph.abstract import AbstractArray
from nbtensor._graph.symbols import Symbol
from nbtensor._graph.trace import Trace
from nbtensor._ops.creation import zeros
from nbtensor._reverse.walk import Walk
from nbtensor._tensor import Tensor
from nbtensor.autograd._sweep import sweep


class _SavedSymbol(NamedTuple):
    """A node's saved value. `node` is the position in the tape of the value's own node, if it has one."""

    symbol: Symbol | None  # None if it has been overwritten
    node: int | None


class Tape:
    """The nodes on the paths from `links` to `roots`, among those that are numbered `floor` or higher.

    `links` are the nodes of the inputs, and `roots` those of the results. Parents are kept as positions, with
    the links first, so that the tape refers to no particular call.
    """

    def __init__(self, trace: Trace, roots: Sequence[Node | None], links: Sequence[Node], floor: int) -> None:
        numbers: dict[Node | None, int] = {node: k for k, node in enumerate(links)}
        self._links = [(node.shape, node.dtype, node.device) for node in links]
        self._nodes: list[Any] = []
        self.symbols: dict[Symbol, None] = {}  # the saved values, as an ordered set

        def frozen(saved: Saved) -> _SavedSymbol:
            if saved.overwritten:
                return _SavedSymbol(None, None)
            assert isinstance(saved.array, AbstractArray)
            self.symbols[symbol := trace.read(saved.array)] = None
            return _SavedSymbol(symbol, numbers.get(saved.node))

        for node in nodes_between([root for root in roots if root], links, floor):
            if any(parent in numbers for parent in node.parents):
                if node.hooks:
                    trace.mark_uncacheable(
                        "it puts a hook on a tensor whose gradient is taken outside; add the hook outside"
                    )
                numbers[node] = len(numbers)
                self._nodes.append(clone := copy.copy(node))
                clone.parents = [numbers.get(parent) for parent in node.parents]  # type: ignore[misc]
                clone.saved = node.saved and _map_saved(node.saved, frozen)
        self._roots = [numbers.get(root) for root in roots]
        self.custom = tuple(x for node in self._nodes for x in node.primitive.custom)

    def reached(self, links: Collection[int]) -> list[bool]:
        """Return, for each root, whether it depends on any of the links at these positions."""
        reached = set(links)
        for number, node in enumerate(self._nodes, len(self._links)):
            if not reached.isdisjoint(node.parents):
                reached.add(number)
        return [root in reached for root in self._roots]

    def instantiate(
        self, trace: Trace, values: Sequence[Symbol], links: Sequence[Node | None]
    ) -> list[Node | None]:
        """Copy the nodes onto new `links`, with `values` in place of `symbols`, and return the new roots."""
        nodes, value_of = list(links), dict(zip(self.symbols, values, strict=True))

        def restored(frozen: _SavedSymbol) -> Saved:
            symbol = frozen.symbol
            array = trace.empty((), bool_, "cpu") if symbol is None else trace.view_for(value_of[symbol])
            saved = Saved(array, Storage(), None if frozen.node is None else nodes[frozen.node], None)
            saved.overwritten = symbol is None
            return saved

        for frozen in self._nodes:
            parents = [None if k is None else nodes[k] for k in frozen.parents]
            nodes.append(node := copy.copy(frozen) if any(parents) else None)
            if node is not None:
                node.number, node.parents = next_number(), parents
                node.saved = frozen.saved and _map_saved(frozen.saved, restored)
        return [None if root is None else nodes[root] for root in self._roots]

    def pull_back(
        self,
        trace: Trace,
        given: dict[Symbol, Symbol],
        links: Sequence[Tensor] | None,
        cotangents: Sequence[Tensor | None],
        positions: Sequence[int],
        starts: Mapping[int, Tensor] = {},
    ) -> list[Tensor]:
        """Trace a backward pass, and return the gradients of the links at `positions`.

        The saved values are recomputed from the symbols that are `given`. A link's gradient is added to its
        entry in `starts`, if it has one. With tensors for the `links`, the gradients can be differentiated
        again.
        """
        # The copied nodes have abstract saved values, so the ordinary backward pass adds its ops to the
        # trace.
        nodes, roots = self._instantiate_links(trace, given, links)
        seeds = {nodes[k]: start for k, start in starts.items()}
        for root, g in zip(roots, cotangents, strict=False):
            if root is not None and g is not None:
                seeds[root] = seeds[root] + g if root in seeds else g
        targets = [nodes[k] for k in positions]
        walk = Walk(ancestry([*seeds], nodes[0].number if nodes else 0), set(targets))
        totals = walk.run(seeds, create_graph=is_recording())
        return [totals[x] if x in totals else zeros(x.shape, x.dtype, device=x.device) for x in targets]

    def push_forward(
        self,
        trace: Trace,
        given: dict[Symbol, Symbol],
        links: Sequence[Tensor] | None,
        tangents: Mapping[int, Tensor],
    ) -> list[Tensor | None]:
        """Trace forward mode, and return each root's tangent. `given` and `links` are as for `pull_back`."""
        nodes, roots = self._instantiate_links(trace, given, links)
        seeds = {nodes[k]: x for k, x in tangents.items()}
        walk = Walk(ancestry([root for root in roots if root], nodes[0].number if nodes else 0), seeds)
        tangent_of = sweep(walk, dict(seeds))
        return [None if root is None else tangent_of.get(root) for root in roots]

    def _instantiate_links(
        self, trace: Trace, given: dict[Symbol, Symbol], links: Sequence[Tensor] | None
    ) -> tuple[list[Node], list[Node | None]]:
        """Instantiate the tape in `trace`. Returns a new node for each link, and the new roots."""
        nodes = []
        for k, (shape, dtype, device) in enumerate(self._links):
            x = wrap(trace.empty(shape, dtype, device), device)
            nodes.append((record(LINK, x, [links[k]], {}) if links else None) or Node(x))
        return nodes, self.instantiate(trace, trace.graph.inline([*self.symbols], given), nodes)


def nodes_between(roots: Sequence[Node], links: Collection[Node], floor: int) -> list[Node]:
    """Return `roots` and their ancestors from number `floor` on, parents first, stopping at `links`."""
    found = [root for root in dict.fromkeys(roots) if root not in links]
    seen = {None, *found, *links}
    for node in found:  # a breadth-first search, so `found` grows meanwhile
        for parent in node.parents:
            if parent is not None and parent not in seen and parent.number >= floor:
                seen.add(parent)
                found.append(parent)
    return sorted(found, key=lambda node: node.number)


def _map_saved(saved: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: [*map(change, x)] if type(x) is list else change(x) for name, x in saved.items()}
