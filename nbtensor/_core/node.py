"""A node of the autograd graph, like PyTorch's `grad_fn`: an op, with edges to the nodes of its inputs."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

from nbtensor._core.primitive import Primitive, ResultCotangent
from nbtensor._core.state import alias
from nbtensor._core.storage import Saved

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

next_number = itertools.count().__next__
_number_of = operator.attrgetter("number")
_NOTHING: Any = types.MappingProxyType({})


class Node:
    """Nodes hold arrays and other nodes, but no tensor strongly, so a graph has no cycles.

    A node's `number` is above those of its parents, so sorting by it gives a topological order.
    A leaf has no primitive.
    """

    __slots__ = (
        "device",
        "dtype",
        "hooks",
        "number",
        "options",
        "origin",
        "parents",
        "primitive",
        "rules",
        "saved",
        "shape",
        "shapes",
        "tensor",
    )

    rules: list[Any]  # the `Derivative` of each input, or None
    shapes: list[tuple[int, ...]]  # of the inputs, set only if a rule needs them

    def __init__(
        self,
        tensor: Tensor,
        primitive: Primitive | None = None,
        parents: Sequence[Node | None] = (),
        options: Any = None,
    ) -> None:
        data = tensor._array
        self.number, self.tensor = next_number(), ref(tensor)
        self.shape, self.dtype, self.device = data.shape, data.dtype, tensor._device
        self.primitive, self.parents, self.options = primitive, parents, options
        self.saved: dict[str, Any] | None = _NOTHING  # by name, a `Saved` or a list of them; None once freed
        self.hooks: dict[object, Callable[[Tensor], Any]] | None = None
        self.origin: str | None = None  # the user's line, if `detect_anomaly` saw it

    def result_node(self, result: Tensor, position: int, total: int) -> Node:
        """A node for the result at `position`, among the `total` results of this node's op."""
        node = Node(result, _result_selector(self.name), [self], {"position": position, "total": total})
        node.rules = _result_selector(self.name).rules
        return node

    @property
    def is_leaf(self) -> bool:
        return self.primitive is None

    @property
    def is_result(self) -> bool:
        return self.primitive is not None and self.primitive is _result_selector(self.primitive.name)

    @property
    def name(self) -> str:
        return "leaf" if self.primitive is None else self.primitive.name

    def lineage(self, floor: int) -> set[int]:
        """The numbers of this node and its ancestors, from `floor` on."""
        return {node.number for node in ancestry([self], floor)}

    def check(self, positions: Sequence[int], postponed: list[Saved] | None = None) -> None:
        """Raise unless the rules for the inputs at `positions` can run. See `Saved.is_intact`."""
        for position in positions:
            for name, place in self.rules[position].saves:
                if self.saved is None:
                    raise RuntimeError(
                        f"the gradient of {self.name} needs values that an earlier backward freed; "
                        "pass retain_graph=True to that one, "
                        "or detach() a tensor that is reused from an earlier step"
                    )
                saved = self.saved[name]
                values = saved if type(saved) is list else [saved]
                if not all(value.is_intact(postponed) for value in values):
                    raise RuntimeError(
                        f"the gradient of {self.name} needs {_describe(name, place)}, which has been "
                        "overwritten since; write to a copy instead"
                    )

    def pull_back(
        self,
        positions: Sequence[int],
        g: Tensor,
        tracked: bool,
        cache: dict[Any, Any],
        may_overwrite: bool = False,
    ) -> list[Any]:
        """Run the rules on the cotangent `g`, and return the cotangents of the inputs at `positions`.

        With `tracked`, saved values keep their nodes, so that the results can be differentiated again.
        `cache` lasts for one backward pass, and holds the values that checkpoints have recomputed.
        """
        results = []
        for position in positions:
            rule, needs, _ = self.rules[position]
            arguments = []
            for name in needs:
                arguments.append(
                    may_overwrite
                    if name == "may_overwrite"
                    else self.argument(name, positions, tracked, cache)
                )
            if "positions" in needs:
                return rule(g, *arguments)
            results.append(rule(g, *arguments))
        return results

    def argument(self, name: str, positions: Sequence[int], tracked: bool, cache: dict[Any, Any]) -> Any:
        """The value of a rule's parameter `name`."""
        saved = self.saved.get(name) if self.saved else None
        if saved is None:
            if name == "shapes":
                return self.shapes
            return positions if name == "positions" else self.options[name]
        if type(saved) is list:
            return [self._restored(part, part.node if tracked else None, cache) for part in saved]
        primitive: Any = self.primitive
        if not tracked:
            return self._restored(saved, None, cache)
        if primitive.results is ... or name not in primitive.results:
            return self._restored(saved, self if name == "out" else saved.node, cache)
        position = primitive.results.index(name)
        result = self._restored(saved, None if position else self, cache)
        if not primitive.auxiliary:
            result._node = self.result_node(result, position, len(primitive.results))
        return result

    def _restored(self, saved: Saved, node: Node | None, cache: dict[Any, Any]) -> Tensor:
        tensor = alias(saved.load(cache), saved.storage, self.device)
        tensor._node = node
        return tensor


def _describe(name: str, place: int | slice | None) -> str:
    """A saved value, as an error message names it."""
    if isinstance(place, slice):
        return "an input"
    return "its result" if place is None or place < 0 else f"its input {name}"


@functools.cache
def _result_selector(name: str) -> Primitive:
    """The op that selects one of the results of the op `name`."""
    return Primitive(
        name, lambda _, x: None, lambda g, position, total: ResultCotangent(g, position, total), replays=False
    )


def ancestry(roots: Sequence[Node], floor: int = 0) -> list[Node]:
    """`roots`, and their ancestors from number `floor` on, in topological order."""
    seen, pending = {None, *roots}, list(dict.fromkeys(roots))
    for node in pending:  # the loop appends to it
        for parent in node.parents:
            if parent not in seen and parent.number >= floor:  # type: ignore[union-attr]
                seen.add(parent)
                pending.append(parent)  # type: ignore[arg-type]
    return sorted(pending, key=_number_of)
