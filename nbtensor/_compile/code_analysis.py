"""The names that the code behind a fused function reads, which decide what its guards must follow."""

from __future__ import annotations

import collections
import operator
import types
from typing import Any, NamedTuple

from nbtensor._base.diagnostics import Location
from nbtensor._compile.bytecode import (
    LoadSite,
    NameUsage,
    formats_attributes,
    is_percent_format,
    names_in,
    usage_of,
)
from nbtensor._compile.purity import FORMATTING, REFLECTION, is_library

_C_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
)


class Origin(NamedTuple):
    """How the guards reached a value, like a `Source` in `torch.compile`."""

    path: str  # as the user's code would spell it, such as "model.layers[0]"
    location: Location | None = None
    name: str | None = None  # the one name by which code can load the value, if there is one

    def to(self, suffix: str) -> Origin:
        return Origin(self.path + suffix, self.location)


class CodeAnalysis:
    """The union of the names that are used by all the code that the guards have reached. It only grows."""

    def __init__(self) -> None:
        self.usages: dict[int, NameUsage] = {}
        self.attributes, self.globals = set[str](), set[str]()
        self.library_attributes = set[str]()  # the attributes that the methods of library classes may read
        self.loads: dict[str, list[LoadSite]] = collections.defaultdict(list)
        self.scopes: dict[str, dict[str, Any]] = {}  # the globals of each file
        self.needed_getattrs: set[types.CodeType] = set()  # each `__getattr__` that a trace has relied on
        self._classes: set[type] = set()

    def __len__(self) -> int:
        """A measure that grows whenever the analysis does, so that `Guards` can find a fixed point."""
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

    def add_value(self, value: Any) -> None:
        """Note whether `value` lets code format objects or read attributes, though no bytecode says so.

        It may be a format string, an `attrgetter`, or a function such as `repr` under another name.
        """
        kind = type(value)
        if kind is operator.attrgetter:
            self.globals.add("getattr")
        elif issubclass(kind, _C_CALLABLES) or (
            (kind is type or kind is types.FunctionType) and is_library(value.__module__)
        ):
            if value.__name__ in REFLECTION or value.__name__ in FORMATTING:
                self.globals.add(value.__name__)
        elif not self.formats:
            if is_percent_format(value):
                self.globals.add("format")
        elif formats_attributes(value):
            self.globals.add("getattr")

    def add_library_class(self, kind: type) -> None:
        """Add the names that the methods and properties of `kind` use to `library_attributes`."""
        if kind not in self._classes:
            self._classes.add(kind)
            for value in vars(kind).values():
                function: Any = getattr(value, "fget", value)
                while isinstance(function, types.FunctionType):
                    self.library_attributes |= names_in(function.__code__)
                    function = getattr(function, "__wrapped__", None)

    @property
    def uses_reflection(self) -> bool:
        """Whether the code may read attributes that it does not name, as through `getattr`."""
        return not (REFLECTION.isdisjoint(self.globals) and REFLECTION.isdisjoint(self.attributes))

    @property
    def formats(self) -> bool:
        """Whether the code may call the `__repr__` or `__str__` of any object."""
        return not (FORMATTING.isdisjoint(self.globals) and FORMATTING.isdisjoint(self.attributes))

    def reads_whole_namespaces(self) -> bool:
        """Whether the code may format or compare a `SimpleNamespace`, which reads all of its attributes."""
        return self.formats or "SimpleNamespace" in self.globals or "SimpleNamespace" in self.attributes

    def attributes_taken_from(self, origin: Origin) -> set[str] | None:
        """Return the attributes that the code reads from a value, or None if it may use it otherwise."""
        names = {load.attribute for load in self.loads.get(origin.name or "", ())}
        return None if not names or None in names or names & REFLECTION else names  # type: ignore[return-value]

    def location_of(self, name: str) -> Location | None:
        load = next(iter(self.loads.get(name, ())), None)
        return load and Location(load.code.co_filename, load.line, self.scopes[load.code.co_filename])
