"""Generating the source that rebuilds a call's results: its tensors, and the containers that hold them.

In that source, `r<k>` is a result of the program, `t<k>` a tensor, and `o<k>` any other returned object.
"""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.windows import Window
from nbtensor._compile.guards import Guards
from nbtensor._compile.purity import is_immutable, is_transparent
from nbtensor._graph.abstract import Buffer, is_abstract
from nbtensor._graph.errors import NotReplayable
from nbtensor._graph.symbols import Symbol
from nbtensor._graph.trace import Trace
from nbtensor._tensor import Tensor

MAX_DEPTH = 50  # of nested containers; a deeper result, or one that contains itself, is not replayed


class ResultCode:
    """The `lines` that follow the call of the program, and the `symbols` that it must return for them.

    Call `expression_for` on each value that leaves the call, and then `make_tensors`.
    """

    def __init__(self, trace: Trace, guards: Guards) -> None:
        self._trace, self._guards, self._sources = trace, guards, trace.sources
        self.symbols: list[Symbol] = []
        self.lines: list[str] = []
        self.tensors: dict[Tensor, str] = {}  # the variable for each traced tensor that leaves the call
        self.needed: dict[str, Any] = {}  # the guards' variables that are used after them, and their values
        self._objects: dict[int, tuple[str, Any]] = {}  # other returned objects, by id, with their variables

    def variable(self, value: Any) -> str:
        """Return the variable for an object that existed before the call."""
        name = self._guards.variables.get(id(value)) or self._guards.constant(value)
        self.needed[name] = value
        return name

    def expression_for(self, value: Any, depth: int = 0) -> str:
        """Return source that rebuilds `value`. An object that appears twice is built once."""
        if isinstance(value, Tensor | tuple) or is_immutable(value):
            return self._constructor_for(value, depth)
        if id(value) not in self._objects:
            source = self._constructor_for(value, depth)
            self._objects[id(value)] = (name := f"o{len(self._objects)}"), value
            return f"({name} := {source})"
        return self._objects[id(value)][0]

    def _constructor_for(self, value: Any, depth: int) -> str:
        """Return source for `value` by its type, or raise NotReplayable."""
        kind, constant = type(value), self._guards.constant
        if is_immutable(value):
            return constant(value)
        if id(value) in self._guards.variables or (
            isinstance(value, Tensor) and not is_abstract(value._array)
        ):
            return self.variable(value)
        if kind is Tensor and vars(value).keys() <= {"_grad"}:
            return self.tensors.setdefault(value, f"t{len(self.tensors)}")
        if (
            kind is np.ndarray
            and not value.dtype.hasobject
            and not any(np.may_share_memory(value, x) for x in self._guards.arrays)
        ):
            return f"{constant(value.copy())}.copy()"
        if depth < MAX_DEPTH and not isinstance(value, Tensor):
            if kind in (tuple, list) or (isinstance(value, tuple) and hasattr(kind, "_make")):
                items = "".join(f"{self.expression_for(item, depth + 1)}, " for item in value)
                if kind is tuple:
                    return f"({items})"
                return f"[{items}]" if kind is list else f"{constant(kind)}._make(({items}))"
            if kind in (dict, collections.OrderedDict):
                pairs = ", ".join(
                    f"{self.expression_for(k, depth + 1)}: {self.expression_for(x, depth + 1)}"
                    for k, x in value.items()
                )
                return f"{{{pairs}}}" if kind is dict else f"{constant(kind)}({{{pairs}}})"
            if _is_record(kind):
                return (
                    f"rebuild_record({constant(kind)}, {self.expression_for(dict(vars(value)), depth + 1)})"
                )
        raise NotReplayable(
            f"it returns a {kind.__name__}; return tensors, alone or in tuples, lists and dicts"
        )

    def add_symbol(self, symbol: Symbol) -> str:
        """Make `symbol` a result of the program, and return its variable."""
        self.symbols.append(symbol)
        return f"r{len(self.symbols) - 1}"

    def is_external(self, buffer: Buffer) -> bool:
        """Whether the buffer is the caller's memory, rather than a NumPy array that the function made."""
        return buffer.source is not None and (
            id(buffer.source.owner) in self._guards.variables
            or buffer.source.owner is not buffer.source.array
        )

    def make_tensors(self) -> None:
        """Add the lines that build the returned tensors, which share memory just as the traced ones do."""
        groups: dict[Buffer, list[Tensor]] = collections.defaultdict(list)
        for x in self.tensors:
            groups[x._array.owner].append(x)  # type: ignore[attr-defined]
        for buffer, tensors in groups.items():
            array: Any = tensors[0]._array
            if self.is_external(buffer):
                self._views_of_input(buffer, tensors)
            elif (
                len(tensors) == 1 and array.size < buffer.value.size and not shapes.may_overlap_itself(array)
            ):
                self._tensor(
                    tensors[0],
                    self.add_symbol(self._trace.read(array)),
                    Window.whole(array.shape),
                    array.shape,
                )
            else:
                for base in [x._base for x in tensors if x._base is not None and len(tensors) > 1]:
                    if base not in self.tensors:
                        self.tensors[base] = f"t{len(self.tensors)}"
                        tensors.append(base)
                data, storage = self.add_symbol(buffer.value), "None"
                if len(tensors) > 1:
                    self.lines.append(f"{(storage := f'{data}_storage')} = Storage()")
                for x in sorted(tensors, key=lambda x: x._base is not None):
                    name = self.tensors[x._base] if x._base is not None and len(tensors) > 1 else "None"
                    shape = buffer.value.shape if x.dtype == buffer.value.dtype else None
                    self._tensor(x, data, x._array.window, shape, storage, name)  # type: ignore[attr-defined]

    def _views_of_input(self, buffer: Buffer, tensors: list[Tensor]) -> None:
        """Add the lines that build `tensors` as views of the caller's memory."""
        source: Any = buffer.source
        owner = self.variable(source.owner)
        is_array = source.owner is source.array
        for x in tensors:
            if (
                x._base is not None
                and x._base is not self._sources.stand_ins.get(id(source.owner))
                and x._node
            ):
                raise NotReplayable(
                    "it returns a view of a detached argument that requires gradients; return a copy"
                )
            base = (
                "None"
                if x._base is not self._sources.stand_ins.get(id(source.owner), x)
                else f"base_of({owner})"
            )
            data, storage = (
                (owner, "Storage(True)") if is_array else (f"{owner}._array", f"storage_of({owner})")
            )
            self._tensor(x, f"vector_of({data})", x._array.window, None, storage, base)  # type: ignore[attr-defined]

    def _tensor(
        self, x: Tensor, data: str, window: Window, shape: Any, storage: str = "None", base: str = "None"
    ) -> None:
        """Add the lines that build `x` as a view of the array `data`, which is the source of an expression.

        `shape` is that of `data`, or None if `x` cannot be made by reshaping it.
        """
        constant, name, writeable = self._guards.constant, self.tensors[x], x._array.flags.writeable
        if (
            shape is not None
            and writeable
            and not window.offset
            and window.is_dense
            and np.prod(shape) == x.size
        ):
            data = data if shape == x.shape else f"{data}.reshape({x.shape})"
        else:
            data = f"view_through({data}, {constant(window)}, {constant(x.dtype)}, {writeable})"
        self.lines += [
            f"{name} = new(Tensor); {name}._array = {data}; {name}._device = {constant(x._device)}",
            f"{name}._storage = {storage}; {name}._base = {base}; {name}._node = None",
            f"{name}._version = {0 if storage == 'None' else f'{name}._storage.version'}",
        ]


def _is_record(kind: type) -> bool:
    """Whether instances of `kind` are their attributes and nothing more, as those of a dataclass are."""
    is_namespace = kind.__module__ == "types" and kind.__name__ == "SimpleNamespace"
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return is_namespace or (
        bool(kind.__dictoffset__) and not slotted and is_transparent(kind, ()) and not issubclass(kind, type)
    )


def rebuild_record(kind: Any, attributes: dict[str, Any]) -> Any:
    instance = kind() if kind.__module__ == "types" else object.__new__(kind)
    vars(instance).update(attributes)
    return instance
