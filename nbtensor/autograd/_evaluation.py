"""One recorded call of a function, and its VJP and JVP. Every transform starts from this."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.devices import is_cuda
from nbtensor._base.trees import leaves_of, mapped, matching, rebuilt
from nbtensor._core.apply import node_of, record
from nbtensor._core.grad_mode import gathering_writes, is_recording, recording, written_in_transform
from nbtensor._core.node import Node, ancestry
from nbtensor._core.observers import observers
from nbtensor._core.primitive import LINK
from nbtensor._core.state import as_tensor, is_tracked, storage_of
from nbtensor._core.tracing import tracing
from nbtensor._ops.conversion import convert
from nbtensor._ops.creation import ones_like, zeros_like
from nbtensor._ops.float_parts import conjugated
from nbtensor._reverse.walk import Walk
from nbtensor._tensor import Tensor
from nbtensor.autograd._sweep import is_sweep_faster, sweep

_PROBE = object()  # marks a dummy cotangent, whose value does not affect the tangents found through it


class Evaluation:
    """`f(*primals)`, and the derivatives of `f` at that point.

    `f` gets a stand-in for each primal, with a new node of its own. Nested transforms therefore never mistake
    one level's variable for another's, which is known as perturbation confusion.
    """

    def __init__(self, f: Callable[..., Any], primals: Sequence[Any], op: str, has_aux: bool = False) -> None:
        self.op, self._recording = op, is_recording()
        self._from_numpy = not any(isinstance(leaf, Tensor) for leaf in leaves_of(tuple(primals)))
        self.arguments = mapped(self._stand_in, tuple(primals))
        self.inputs: list[Tensor] = leaves_of(self.arguments)
        if not self.inputs:
            raise ValueError(f"{op}: there is no tensor or array to differentiate in {primals!r:.60}")
        written = weakref.WeakValueDictionary[int, Tensor]()
        with gathering_writes(written), recording(True):
            self._result = f(*self.arguments)
        if has_aux and not (isinstance(self._result, tuple | list) and len(self._result) == 2):
            raise TypeError(f"{op}: with has_aux, the function must return the pair (result, aux)")
        self._result, *aux = self._result if has_aux else [self._result]
        self.outputs: list[Tensor] = leaves_of(self._result)
        for out in self.outputs or [self._result]:
            if not isinstance(out, Tensor):
                raise TypeError(
                    f"{op}: the function must return tensors, not {type(out).__name__}; "
                    "float(), item() and numpy() drop the gradient"
                )
        self._sources, self._roots = [x._node for x in self.inputs], [node_of(out) for out in self.outputs]
        self._walk = _walk_between(self._roots, self._sources)
        self.tracked = self._is_tracked_outside(self._walk, self._roots)
        # This has one item with `has_aux`, and otherwise none.
        self.aux = [mapped(self._detach_aux, tree) for tree in aux]
        self._detach_written(list(written.values()))

    def _is_tracked_outside(self, walk: Walk, roots: Sequence[Node | None]) -> bool:
        """Whether an enclosing transform or backward pass may differentiate the values with these roots."""
        feeding = [*roots, *(parent for node in walk.edges for parent in node.parents)]
        outside = [node for node in feeding if node is not None and node not in walk.edges]
        return self._recording and bool(outside) and _leads_past(outside, _floor(self._sources))

    def _detach_aux(self, leaf: Any) -> Any:
        """Return a leaf of the auxiliary result, detached unless something outside may differentiate it."""
        if not isinstance(leaf, Tensor):
            return leaf
        roots = [node_of(leaf)]
        is_tracked = self._is_tracked_outside(_walk_between(roots, self._sources), roots)
        return self.returned(leaf if is_tracked else leaf.detach())

    def with_aux(self, result: Any) -> Any:
        return (result, *self.aux) if self.aux else result

    @functools.cached_property
    def has_hooks(self) -> bool:
        return any(node.hooks for node in self._walk.edges)

    @functools.cached_property
    def largest(self) -> int:
        """The number of elements in the largest value between the inputs and the outputs."""
        return max([1, *(math.prod(node.shape) for node in self._walk.edges)])

    @property
    def is_traceable(self) -> bool:
        """Whether the derivative passes need no graph, and run only the rules of single built-in ops."""
        return not self.tracked and all(x.is_leaf or x.primitive.replays for x in self._walk.edges)  # type: ignore[union-attr]

    def _detach_written(self, written: list[Tensor]) -> None:
        """Detach each written tensor that depends only on our stand-ins, or it would link calls together."""
        for x in written:
            nodes = ancestry([x._node] if x._node else [], _floor(self._sources))
            inside = {None, *(node for node in nodes if not node.is_leaf), *self._sources}
            if x._node in inside and all(parent in inside for node in nodes for parent in node.parents):
                x._node = None
                storage_of(x).version += 1  # so that its views update their nodes too
            elif (outer := written_in_transform()) is not None:
                outer[id(x)] = x

    def value(self) -> Any:
        """Return the function's result, detached unless something outside may differentiate it."""
        return self.over_outputs(
            [self.returned(out if self.tracked else out.detach()) for out in self.outputs]
        )

    def pull_back(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Return the gradient of each input: the VJP. A cotangent of None is zero."""
        seeds = [None if g is None else conjugated(g) for g in cotangents]
        return [
            *map(conjugated, self._backward_pass(self._walk, self._roots, seeds, self._sources, self.inputs))
        ]

    def push_forward(self, tangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Return the tangent of each output: the JVP. The tangents may share memory."""
        if self.has_hooks:
            raise NotImplementedError(
                f"{self.op}: the function registers a gradient hook, which forward mode cannot apply; "
                "remove the hook, or use vjp"
            )
        tracked = self._wants_graph(tangents)
        if tracing() is None and (observers() or not is_sweep_faster(self._walk)):
            walk, roots, probes = self._transposed
            return self._backward_pass(walk, roots, tangents, probes, self.outputs)
        with recording(tracked):
            tangent_of = sweep(self._walk, _seeds(self._sources, tangents))
        return [
            tangent_of[root] if root in tangent_of else zeros_like(out)
            for root, out in zip(self._roots, self.outputs, strict=True)
        ]

    def weights(self, given: Any, for_inputs: bool) -> list[Tensor]:
        """Convert and check the tree `given`: tangents if `for_inputs`, and otherwise cotangents."""
        what = f"{self.op}: the {'tangents' if for_inputs else 'cotangent'}"
        template, tensors = (self.arguments, self.inputs) if for_inputs else (self._result, self.outputs)
        weights = []
        for x, leaf in zip(tensors, matching(template, given, what), strict=True):
            weights.append(convert(leaf, x.dtype, x.device, None, False, self.op))
            if weights[-1].shape != x.shape:
                raise ValueError(f"{what} must have shape {x.shape}, not {weights[-1].shape}")
        return weights

    def over_inputs(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """Nest `leaves` as the primals are nested."""
        return rebuilt(self.arguments, leaves)

    def over_outputs(self, leaves: Sequence[Any]) -> Any:
        """Nest `leaves` as the result is nested."""
        return rebuilt(self._result, leaves)

    def returned(self, x: Tensor) -> Any:
        """Convert `x` for a caller who passed no tensors, unless it requires gradients or is on a GPU."""
        if not self._from_numpy or is_tracked(x) or is_cuda(x.device):
            return x
        array = x.numpy()
        return (array if array.flags.writeable else np.array(array))[()]

    def _stand_in(self, leaf: Any) -> Tensor:
        """Return a read-only view of a primal, with a node of its own."""
        x = as_tensor(leaf, self.op, dtype=dtypes.complex128 if type(leaf) is complex else dtypes.float64)
        if not dtypes.is_inexact(x.dtype):
            raise RuntimeError(
                f"{self.op}: an argument has dtype {x.dtype}, which has no gradients; "
                "cast it to a float dtype, or let the function capture it"
            )
        stand_in = x.detach()
        stand_in._array = stand_in._array.view()
        stand_in._array.flags.writeable = False  # the caller's graph would not see a write
        stand_in._node = (record(LINK, stand_in, [x], {}) if self._recording else None) or Node(stand_in)
        return stand_in

    @functools.cached_property
    def _transposed(self) -> tuple[Walk, list[Node | None], list[Node | None]]:
        """The graph of a backward pass from dummy cotangents, with its roots and the nodes of those dummies.

        A VJP is linear in its cotangents, so a backward pass over this graph computes the JVP.
        """
        pairs = zip(self.outputs, self._roots, strict=True)
        probes = [ones_like(out, requires_grad=True) if root else None for out, root in pairs]
        with recording(True):
            gradients = self._walk.run(_seeds(self._roots, probes), create_graph=True)
        roots = [node_of(gradients[source]) if source in gradients else None for source in self._sources]
        nodes = [None if probe is None else probe._node for probe in probes]
        for node in filter(None, nodes):
            node.options = _PROBE
        return _walk_between(roots, nodes), roots, nodes

    def _wants_graph(self, weights: Sequence[Tensor | None]) -> bool:
        return is_recording() and (self.tracked or any(w is not None and is_tracked(w) for w in weights))

    def _backward_pass(
        self,
        walk: Walk,
        roots: Sequence[Node | None],
        weights: Sequence[Tensor | None],
        targets: Sequence[Node | None],
        templates: Sequence[Tensor],
    ) -> list[Tensor]:
        """Run a backward pass to `targets`. One that it does not reach gets zeros like its template."""
        tracked = self._wants_graph(weights)
        gradients = walk.run(_seeds(roots, weights), create_graph=tracked, skip_zeros=not tracked)
        return [
            gradients[node] if node in gradients else zeros_like(x)
            for node, x in zip(targets, templates, strict=True)
        ]


def _walk_between(roots: Sequence[Node | None], targets: Sequence[Node | None]) -> Walk:
    wanted = {node for node in targets if node}
    return Walk(ancestry([root for root in roots if root], _floor(targets)), wanted)


def _leads_past(nodes: Sequence[Node], floor: int) -> bool:
    """Whether `nodes` lead to a node before number `floor`, or to one of the user's leaves."""
    return any(node.number < floor for node in nodes) or any(
        node.options is not _PROBE if node.is_leaf else any(x and x.number < floor for x in node.parents)
        for node in ancestry(nodes, floor)
    )


def _floor(nodes: Sequence[Node | None]) -> int:
    """Return the number of the oldest of `nodes`. No node before that can depend on them."""
    return min((node.number for node in nodes if node), default=0)


def _seeds(roots: Sequence[Node | None], weights: Sequence[Tensor | None]) -> dict[Node, Tensor]:
    """Pair each root with its weight, and sum the weights of a tensor that appears twice."""
    seeds: dict[Node, Tensor] = {}
    for root, weight in zip(roots, weights, strict=True):
        if root and weight is not None:
            seeds[root] = seeds[root] + weight if root in seeds else weight
    return seeds
