"""A node of the graph: one recorded op, with edges to the nodes of its inputs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nbtensor._core.primitive import Primitive
from nbtensor._core.state import alias, storage_of
from nbtensor._core.storage import Saved

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

_numbers = itertools.count()


class Node:
    """Nodes hold arrays and other nodes, but no tensor strongly, so a graph has no cycles.

    A node's `number` is above those of its parents. A leaf has no primitive.
    """

    __slots__ = (
        "device",
        "dtype",
        "number",
        "options",
        "parents",
        "primitive",
        "saved",
        "shape",
        "shapes",
        "tensor",
    )

    def __init__(
        self,
        tensor: Tensor,
        primitive: Primitive | None = None,
        inputs: Sequence[Tensor] = (),
        parents: Sequence[Node | None] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        self.number, self.tensor = next(_numbers), weakref.ref(tensor)
        self.shape, self.dtype, self.device = tensor._data.shape, tensor._data.dtype, tensor._device
        self.primitive, self.parents, self.options = primitive, parents, options or {}
        self.shapes = [x._data.shape for x in inputs]
        self.saved: dict[str, Saved | list[Saved]] | None = {}
        for position, parent in enumerate(parents):
            if parent is not None:
                self._save_for(position, tensor, inputs)

    @property
    def is_leaf(self) -> bool:
        return self.primitive is None

    def check(self, position: int) -> None:
        """Raise unless the rule for the input at `position` still has what it needs."""
        assert self.primitive is not None
        op = self.primitive.name
        for name in self.primitive.needs[self.primitive.slot(position)]:
            if name != "out" and name not in self.primitive.places:
                continue
            if self.saved is None:
                raise RuntimeError(
                    f"the gradient of {op} needs values that an earlier backward freed; "
                    "pass retain_graph=True to that one"
                )
            saved = self.saved[name]
            if not all(part.is_intact() for part in (saved if isinstance(saved, list) else [saved])):
                what = "its result" if name == "out" else f"its input {name}"
                raise RuntimeError(
                    f"the gradient of {op} needs {what}, which has been overwritten since; "
                    "write to a copy instead"
                )

    def pull_back(self, position: int, gradient: Tensor) -> Tensor:
        """The gradient of the input at `position`, as its rule leaves it."""
        assert self.primitive is not None
        slot = self.primitive.slot(position)
        rule = self.primitive.rules[slot]
        assert rule is not None
        return rule(gradient, *[self._argument(name, position) for name in self.primitive.needs[slot]])

    def _save_for(self, position: int, out: Tensor, inputs: Sequence[Tensor]) -> None:
        assert self.primitive is not None and self.saved is not None
        for name in self.primitive.needs[self.primitive.slot(position)]:
            place = self.primitive.places.get(name)
            if name in self.saved:
                continue
            if name == "out":
                self.saved[name] = Saved(out._data, storage_of(out), None)
            elif isinstance(place, slice):
                pairs = zip(inputs[place], self.parents[place], strict=True)
                self.saved[name] = [Saved(x._data, storage_of(x), parent) for x, parent in pairs]
            elif place is not None:
                self.saved[name] = Saved(inputs[place]._data, storage_of(inputs[place]), self.parents[place])

    def _argument(self, name: str, position: int) -> Any:
        saved = (self.saved or {}).get(name)
        if saved is None:
            return self.shapes if name == "shapes" else position if name == "position" else self.options[name]
        if isinstance(saved, list):
            return [self._restored(part, part.node) for part in saved]
        return self._restored(saved, self if name == "out" else saved.node)

    def _restored(self, saved: Saved, node: Node | None) -> Tensor:
        tensor = alias(saved.array, saved.storage, self.device)
        tensor._node = node
        return tensor
