"""The gradient of a compiled call that is differentiated from outside, as in `grad(fuse(f))`.

This is the counterpart of AOTAutograd in `torch.compile`:

1. After the trace, `CompiledBackward` keeps the recorded nodes as a `Tape`, and chooses the residuals: the
   values that would be costly to recompute. The forward program returns them along with its results.
2. At each call, `attach` makes the results one node in the caller's autograd graph, which saves the
   residuals.
3. When a backward pass reaches that node, `gradients` calls `_pull_back`, which is itself a fused function.
   Its first call traces a backward pass over the tape, and recomputes the other saved values from the
   residuals. Later calls replay that program.

A gradient of that gradient repeats these steps on the backward program, so any order works.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.windows import Window
from nbtensor._compile.tape import Tape, nodes_between
from nbtensor._core.apply import attach_results
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.node import Node
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import storage_of, wrap
from nbtensor._core.storage import Saved
from nbtensor._core.targets import placed
from nbtensor._core.tracing import tracing
from nbtensor._graph.errors import NotReplayable
from nbtensor._graph.symbols import FUSIBLE, Kind, Symbol, ancestors
from nbtensor._graph.trace import Trace
from nbtensor._tensor import Tensor

# Up to this many results of the same inputs are split into independent groups. Each group compiles a backward
# program of its own, so more results than this stay together.
MAX_SEPARATE_RESULTS = 8
MAX_REPEATS = 8  # how many of the groups' backward programs may repeat a node, on average


class CompiledBackward:
    """The backward pass for one group of a compiled call's results, whose nodes are `roots`.

    `links` are the nodes at which it stops: those of inputs, or of other results. `compiled` wraps a function
    so that it is traced and cached. It is `fuse.Traced`, which this module cannot import.
    """

    def __init__(
        self, trace: Trace, roots: Sequence[Node], links: Sequence[Node], compiled: Callable[..., Any]
    ) -> None:
        self._tape = tape = Tape(trace, roots, links, trace.first_node)
        sources = {
            buffer.source.symbol: buffer.source for buffer in trace.sources.buffers.values() if buffer.source
        }

        def is_residual(x: Symbol) -> bool:
            """Inputs, writes, products, calls and reductions are saved. Other ops are recomputed."""
            if x.kind is Kind.VIEW:  # copied if its input has gaps, which other tensors may write to
                return x.inputs[0] in sources and x.inputs[0].size > sources[x.inputs[0]].array.size
            return x.kind not in (Kind.CONSTANT, Kind.EMPTY, *FUSIBLE) or (
                x.kind is Kind.FOLD and not x.is_expanded
            )

        self.residuals = [x for x in ancestors(tape.symbols, is_residual) if is_residual(x)]
        self.custom = tape.custom
        self._backward = compiled(self._pull_back)

    def attach(
        self, results: Sequence[Tensor], parents: list[Node | None], residuals: Sequence[Tensor]
    ) -> None:
        """Give the `results` of one call a single autograd node, which saves the `residuals`."""
        node = Node(results[0], _CALL, parents, {"derivative": self, "parents": parents})
        node.rules = _CALL.rules[:1] * len(parents)
        if residuals:
            node.saved = {"inputs": [Saved(x._array, storage_of(x), None, node.number) for x in residuals]}
        else:
            node.options["inputs"], node.rules = [], _UNSAVED * len(parents)
        attach_results(node, results)

    def gradients(
        self,
        cotangents: list[Tensor | None],
        residuals: list[Tensor],
        positions: tuple[int, ...],
        parents: list[Node],
    ) -> list[Tensor]:
        """The node's rule: return the gradients of the `parents` at `positions`."""
        if (trace := tracing()) is not None:
            trace.abandon(
                "it differentiates past its arguments, into another fused call; detach() those arguments"
            )
        links = [self._placeholder_for(parent) for parent in parents] if is_recording() else None
        return self._backward(cotangents, residuals, links, tuple(positions), self.custom)

    @staticmethod
    def _placeholder_for(node: Node) -> Tensor:
        """Return a tensor with this node and almost no memory, which links a higher-order graph to it."""
        x = wrap(np.broadcast_to(placed(np.zeros((), node.dtype), node.device), node.shape), node.device)
        x._node = node
        return x

    def _pull_back(
        self,
        cotangents: list[Tensor | None],
        residuals: list[Tensor],
        links: list[Tensor] | None,
        positions: tuple[int, ...],
        custom: tuple[Any, ...],  # unused, but as an argument, what the user's rules read is guarded
    ) -> list[Tensor]:
        """Trace the backward pass. This runs only under a trace, on a cache miss of `_backward`."""
        trace: Any = tracing()
        graph = trace.graph
        given = {
            symbol: graph.view(trace.symbol_of(x), Window.whole(symbol.shape))
            for x, symbol in zip(residuals, self.residuals, strict=True)
        }
        tensors = None if links is None else [*map(trace.lifted, links)]
        return self._tape.pull_back(trace, given, tensors, cotangents, positions)


def independent_groups(
    tensors: list[Tensor], roots: dict[Tensor, Node], links: frozenset[Node], trace: Trace
) -> list[list[Tensor]]:
    """Split results into groups that share no node, since one's backward must not free what another saved."""
    if len(tensors) > MAX_SEPARATE_RESULTS:
        return [tensors]
    parts: list[tuple[list[Tensor], set[Node]]] = []
    for x in tensors:
        members, nodes = [x], set(nodes_between([roots[x]], links, trace.first_node))
        for others, theirs in parts:
            if not nodes.isdisjoint(theirs):
                members, nodes = others + members, nodes | theirs
        parts = [*(part for part in parts if nodes.isdisjoint(part[1])), (members, nodes)]
    return [members for members, _ in parts]


def require_separable(parts: Sequence[Sequence[Node]]) -> None:
    """Raise unless the groups of results, whose nodes are `parts`, can be differentiated separately.

    A node that is in several groups gets its cotangent in pieces. That is right only for a linear rule, which
    a user's may not be, and it repeats work.
    """
    counts = collections.Counter(node for part in parts for node in part)
    if any(count > 1 and node.primitive and node.primitive.custom for node, count in counts.items()):
        raise NotReplayable(
            "several of its results come from one custom_vjp call; return that call's result too"
        )
    if counts.total() > MAX_REPEATS * len(counts):
        raise NotReplayable(
            "the gradients of its many results would repeat work; stack them, or detach() some"
        )


# The op of a compiled call's node. `_UNSAVED` has its rule for a call with no residuals.
_CALL = Primitive(
    "a compiled function or loop",
    lambda _, *inputs: None,
    lambda g, inputs, positions, derivative, parents: derivative.gradients(g, inputs, positions, parents),
    replays=False,
)
_UNSAVED = [rule and rule._replace(saves=()) for rule in _CALL.rules]
