"""The names that the code behind a fused function reads, which decide what its guards must follow."""

from __future__ import annotations

import collections
import types
from typing import Any, NamedTuple

from nbtensor._base.diagnostics import Location
from nbtensor._compile.bytecode import LoadSite, NameUsage, names_in, usage_of
from nbtensor._compile.purity import FORMATTING, REFLECTION


class Origin(NamedTuple):
    """How a value was reached: as the program spells it, and the one name that can load it, if any."""

    path: str
    location: Location | None = None
    name: str | None = None

    def to(self, suffix: str) -> Origin:
        return Origin(self.path + suffix, self.location)


class CodeAnalysis:
    """What the code that has been reached may read."""

    def __init__(self) -> None:
        self.usages: dict[int, NameUsage] = {}
        self.attributes, self.globals = set[str](), set[str]()
        self.library_attributes = set[str]()  # the attributes that the methods of library classes may read
        self.loads: dict[str, list[LoadSite]] = collections.defaultdict(list)
        self.scopes: dict[str, dict[str, Any]] = {}  # by file
        self.needed_getattrs: set[types.CodeType] = set()  # each `__getattr__` that a trace has relied on
        self._classes: set[type] = set()

    def __len__(self) -> int:
        return len(self.usages) + len(self._classes) + len(self.globals)

    def add(self, function: types.FunctionType) -> NameUsage:
        usage = usage_of(function.__code__, function.__code__.co_filename)
        if id(usage) not in self.usages:
            self.usages[id(usage)], self.scopes[function.__code__.co_filename] = usage, function.__globals__
            self.attributes |= usage.attributes
            self.globals.update(usage.globals)
            for name, loads in usage.loads.items():
                self.loads[name] += loads
        return usage

    def add_library_class(self, kind: type) -> None:
        if kind not in self._classes:
            self._classes.add(kind)
            for value in vars(kind).values():
                function: Any = getattr(value, "fget", value)
                while isinstance(function, types.FunctionType):
                    self.library_attributes |= names_in(function.__code__)
                    function = getattr(function, "__wrapped__", None)

    @property
    def uses_reflection(self) -> bool:
        return not (REFLECTION.isdisjoint(self.globals) and REFLECTION.isdisjoint(self.attributes))

    @property
    def formats(self) -> bool:
        return not (FORMATTING.isdisjoint(self.globals) and FORMATTING.isdisjoint(self.attributes))

    def reads_whole_namespaces(self) -> bool:
        """A `SimpleNamespace` gives all its attributes to `repr`, and to a comparison with another."""
        return self.formats or "SimpleNamespace" in self.globals or "SimpleNamespace" in self.attributes

    def attributes_taken_from(self, origin: Origin) -> set[str] | None:
        """The attributes that are taken from a value. None if anything else may be done with it."""
        found = {load.attribute for load in self.loads.get(origin.name or "", ())}
        return None if not found or None in found or found & REFLECTION else found  # type: ignore[return-value]

    def location_of(self, name: str) -> Location | None:
        load = next(iter(self.loads.get(name, ())), None)
        return load and Location(load.code.co_filename, load.line, self.scopes[load.code.co_filename])
