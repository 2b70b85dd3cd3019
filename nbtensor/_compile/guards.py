"""Finding everything that a call can read, and guarding it, so that a later call can reuse the trace.

The search starts from the arguments and the function. It follows the globals, closure cells and attributes
that the bytecode of any function on the way names. Tensors and arrays are checked only for their layouts, and
become the inputs of the program. An object whose state cannot be inspected makes the trace uncacheable.

A library class can say what to guard in its place, with a `_guarded(taken, reflects)` method. If it also sets
`_has_state`, as generators and optimizers do, it is an "owner", whose state each replay advances. An owner's
`_containers()` are the lists and dicts that hold that state.
"""

from __future__ import annotations

import builtins
import collections
import enum
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array
from nbtensor._compile.code_analysis import CodeAnalysis, Origin
from nbtensor._compile.guard_code import GuardCode
from nbtensor._compile.introspection import (
    CELL_CONTENTS,
    CONTAINERS,
    IMPLEMENTED_IN_C,
    MISSING,
    SEQUENCES,
    TEXT_METHODS,
    WRAPPERS,
    is_nbtensor_object,
    may_be_used,
    read_slot,
    slots_of,
)
from nbtensor._compile.purity import (
    COPIERS,
    is_immutable,
    is_library,
    is_pure,
    is_transparent,
)
from nbtensor._core.state import is_tracked
from nbtensor._graph.abstract import is_abstract
from nbtensor._graph.errors import Obstacle
from nbtensor._tensor import Tensor

MAX_CHECKS = 50_000  # lines of guards, beyond which the function runs eagerly


class Guards(GuardCode):
    """The guards of one call, which the constructor finds by visiting every object that the call can read."""

    def __init__(
        self, function: Any, arguments: Sequence[Any], options: dict[str, Any], analysis: CodeAnalysis
    ) -> None:
        self.analysis = analysis
        size = -1
        # Visiting more code may reveal more attributes of objects that were already visited, so this repeats
        # to a fixed point.
        while size != len(analysis):
            size = len(analysis)
            self._start()
            self._arguments(function, arguments, options)
            self.visit(self.constant(function), function, Origin(getattr(function, "__name__", "function")))
        for owner in [x for x in self._alive if id(x) in self.owners and hasattr(x, "_containers")]:
            # If the function also reads the owner's containers directly, its updates cannot be deferred.
            if not self._reached.isdisjoint(map(id, owner._containers())):
                self.owners.remove(id(owner))

    def _start(self) -> None:
        super()._start()
        self.variables: dict[int, str] = {}  # by the id of the object
        self.tensors: list[Tensor] = []
        self.arrays: list[Array] = []
        # Every path to each array, by its id.
        self.origins: dict[int, list[Origin]] = collections.defaultdict(list)
        # The ids of the objects whose state a replay may advance, such as generators.
        self.owners: set[int] = set()
        # Lists that the function only appends to, with their lengths. Their items are not guarded.
        self.logs: list[tuple[Any, int, Origin]] = []
        self.assumed_getattrs: set[types.CodeType] = set()  # each `__getattr__` that is assumed not to run
        self.obstacle: Obstacle | None = None
        self.escaped: Origin | None = None  # the path to an abstract tensor that the function stored, if any
        # Each visited module's id, and the names that were followed in it.
        self._modules: set[tuple[object, ...]] = set()
        self._members: set[int] = set()  # the ids of the visited members of enums
        self._alive: list[Any] = []  # the visited objects, so that their ids stay unique
        self._namespace: Any = None  # the last `SimpleNamespace` that is used as a whole
        self._reached: set[int] = set()  # the ids of the visited dicts and lists
        self._classes: dict[type, bool] = {}  # each visited class, and whether its constructors were too

    def _arguments(self, function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> None:
        code = getattr(function, "__code__", None)
        names = getattr(code, "co_varnames", ())[: getattr(code, "co_argcount", 0)]
        different = f"tuple(options) != {tuple(options)!r}" if options else "options"
        self.check(f"len(arguments) != {len(arguments)} or {different}", Origin("the list of arguments"))
        for k, value in enumerate(arguments):
            self.visit(f"arguments[{k}]", value, Origin(names[k] if k < len(names) else f"argument {k}"))
        for name, value in options.items():
            self.visit(f"options[{name!r}]", value, Origin(name))

    def _refuse(
        self, origin: Origin, what: str, remedy: str = "compute it outside, and pass the result as a tensor"
    ) -> None:
        """Record that the value at `origin` cannot be guarded, because it is `what`."""
        reason = f"`{origin.path}` is {what}, so it may behave differently at each call; {remedy}"
        self.obstacle = self.obstacle or Obstacle(reason, origin.location)

    # Values

    def visit(self, source: str, value: Any, origin: Origin) -> None:
        """Guard `value`, which the expression `source` fetches, and all that can be read from it."""
        kind = type(value)
        if self.obstacle is not None:
            return None
        self.analysis.add_value(value)
        if is_immutable(value) or value is MISSING:
            return self._equal(source, value, origin)
        if issubclass(kind, types.ModuleType):
            self._require(source, value, origin)
            return self._module(value, origin)
        if issubclass(kind, type):
            self._require(source, value, origin)
            return self._class(value, origin, self.analysis.attributes_taken_from(origin) is None)
        if issubclass(kind, enum.Enum):
            self._enum_member(value, origin)
        if self._is_trusted(value, origin):
            return self._require(source, value, origin)
        if issubclass(kind, dict | list):
            self._reached.add(id(value))
        if kind in (list, collections.deque) and self.analysis.attributes_taken_from(origin) == {"append"}:
            return self.logs.append((value, len(value), origin))
        if (
            kind is dict
            and (keys := self.analysis.attributes_taken_from(origin))
            and all(key[0] == "[" for key in keys)
        ):
            self.check(f"type({(variable := f'v{len(self.lines)}')} := {source}) is not dict", origin)
            return self._entries(variable, value, sorted(key[1:-1] for key in keys), origin, True)
        if issubclass(kind, np.ndarray):
            self.origins[id(value)].append(origin)
        if id(value) in self.owners and self._declared_state(value, origin) is None:
            self._refuse(origin, "both read and advanced by the function", "read it outside")
        if id(value) in self.variables:
            return self.check(f"{source} is not {self.variables[id(value)]}", origin)
        if len(self.lines) > MAX_CHECKS:
            return self._refuse(origin, "one of too many objects to check", "pass only what is needed")
        variable = self.variables[id(value)] = source if source in self.scope else f"v{len(self.lines)}"
        self._alive.append(value)
        if variable != source:
            self.check(f"type({variable} := {source}) is not {self.constant(kind)}", origin)
        return self._object(variable, value, origin)

    def _object(self, variable: str, value: Any, origin: Origin) -> None:
        """Guard the contents of `value`, whose type has been guarded and which is bound to `variable`."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensor(variable, value, origin)
        elif kind in (np.ndarray, np.memmap) and value.dtype.kind not in "OT":
            self.arrays.append(value)
            differs = self._layout(variable, value)
            if value.flags.aligned:
                differs += f" or not {variable}.flags.aligned"
            self.check(differs, origin, of_layout=True)
        elif kind is types.FunctionType:
            self._function(variable, value, origin)
        elif kind is types.BuiltinFunctionType:  # a bound method, whose object may be anything
            self._equal(f"{variable}.__name__", value.__name__, origin)
            self.visit(f"{variable}.__self__", value.__self__, origin)
        elif kind in WRAPPERS:
            for name in WRAPPERS[kind]:
                self.visit(f"{variable}.{name}", getattr(value, name), origin._replace(name=None))
        elif str(kind.__module__).startswith("numba.") and hasattr(value, "py_func"):
            self.visit(f"{variable}.py_func", value.py_func, origin)
        elif is_transparent(kind, CONTAINERS) and (
            is_pure(kind.__module__) or not is_library(kind.__module__)
        ):
            self._items(variable, value, origin)
            self._instance(variable, value, origin)
        else:
            self._refuse(
                origin, f"a {str(kind.__module__).removeprefix('_')}.{kind.__name__}".replace("builtins.", "")
            )

    def _is_trusted(self, value: Any, origin: Origin) -> bool:
        """Whether `value` is library code or an unchanging library object, and needs only an identity check.

        An impure library function, such as `time.time`, is also refused here.
        """
        kind = type(value)
        if kind is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType | type | None):
                return False
            module_name = value.__module__ or getattr(value.__self__, "__module__", None)
        elif kind is types.FunctionType:
            if value.__closure__ or not is_library(module_name := value.__globals__.get("__name__")):
                return False
        elif kind.__name__ == "_ArrayFunctionDispatcher" or (
            kind.__name__ == "_lru_cache_wrapper" and is_library(value.__module__)
        ):
            module_name = value.__module__
        elif kind is np.ufunc and value.__name__.endswith("(vectorized)"):  # from `frompyfunc`
            return False
        else:
            private = str(kind.__module__).startswith("nbtensor._") and not issubclass(kind, Tensor | tuple)
            return issubclass(kind, IMPLEMENTED_IN_C) or (private and not hasattr(kind, "_guarded"))
        if not is_pure(module_name, value.__name__):
            self._refuse(origin, f"{module_name}.{value.__name__}".removeprefix("builtins."))
        if (module_name, value.__name__) in COPIERS:
            self.analysis.globals.add("vars")
        return True

    def _tensor(self, variable: str, x: Tensor, origin: Origin) -> None:
        """Guard a tensor's layout, device and attributes, and whether it requires gradients."""
        if is_abstract(x._array):
            self.escaped = self.escaped or origin
            return
        self.tensors.append(x)
        self.lines.append(f"{variable}_array = {variable}._array")
        tracked = f"{variable}._node is not None or ({variable}._base is not None and is_tracked({variable}))"
        if is_tracked(x):
            tracked = f"{variable}._node is None and not is_tracked({variable})"
        layout = self._layout(f"{variable}_array", x._array)
        self.check(
            f"{layout} or {variable}._device is not {self.constant(x._device)} or {tracked}", origin, True
        )
        self._class(type(x), origin, False)
        attributes = {name: value for name, value in vars(x).items() if name != "_grad"}
        if self.analysis.uses_reflection:
            self.check(
                f"vars({variable}).keys() - {{'_grad'}} != {self.constant(frozenset(attributes))}", origin
            )
        self._entries(f"vars({variable})", attributes, self._readable(attributes), origin)

    def _items(self, variable: str, value: Any, origin: Origin) -> None:
        """Guard a container's items by its built-in base's methods, as a subclass's may do anything."""
        base = next((base for base in type(value).__mro__ if base in CONTAINERS), None)
        if base in (None, types.SimpleNamespace):
            return
        kind = self.constant(base)
        if base not in SEQUENCES:
            keys = tuple(base.keys(value))  # type: ignore[union-attr]
            self._sequence(f"tuple({kind}.keys({variable}))", keys, origin.to(".keys()"), range(len(keys)))
            self._sequence(f"tuple({kind}.values({variable}))", tuple(base.values(value)), origin, keys)  # type: ignore[union-attr]
            if base is collections.defaultdict:
                self.visit(f"{variable}.default_factory", value.default_factory, origin)
        else:
            exact = type(value) is base and base in (list, tuple)
            items = tuple(base.__iter__(value))
            self._sequence(
                variable if exact else f"tuple({kind}.__iter__({variable}))", items, origin, range(len(items))
            )

    def _sequence(self, source: str, items: tuple[Any, ...], origin: Origin, keys: Iterable[Any]) -> None:
        """Guard the length and the `items` of a list or a tuple. `keys` name the items in messages."""
        if len(items) > 8 and is_immutable(items):  # one comparison is shorter than a line for each
            self.analysis.add_value(items)
            return self._equal(f"tuple({source})", items, origin)
        variable = f"v{len(self.lines)}"
        self.check(f"len({variable} := {source}) != {len(items)}", origin)
        for k, (key, item) in enumerate(zip(keys, items, strict=True)):
            self.visit(
                f"{variable}[{k}]", item, origin.to(f"[{key!r:.30}]" if is_immutable(key) else "[...]")
            )
        return None

    # Attributes

    def _readable(self, names: Iterable[str]) -> list[str]:
        """Return those of the attribute `names` that the code reached so far may read."""
        analysis = self.analysis
        return [
            name
            for name in names
            if analysis.uses_reflection or name in analysis.attributes or name in analysis.library_attributes
        ]

    def _entries(
        self, source: str, scope: Any, names: Iterable[str], origin: Origin, by_key: bool = False
    ) -> None:
        """Guard the entries with these `names` in the dict `scope`. One that is missing must stay so.

        The user's code reads them as attributes, or with `by_key`, as items.
        """
        analysis = self.analysis
        for name in names:
            load_name = f"[{name}]" if by_key else name
            has_one_name = by_key or not (analysis.uses_reflection or name in analysis.library_attributes)
            path = f"{origin.path}[{name!r}]" if by_key else f"{origin.path}.{name}"
            entry = Origin(
                path, analysis.location_of(load_name) or origin.location, load_name if has_one_name else None
            )
            if name == "__getattr__" and self._is_assumed_unused(scope.get(name)):
                self._require(f"{source}[{name!r}]", scope[name], entry)
            elif name in scope:
                self.visit(f"{source}[{name!r}]", scope[name], entry)
            else:
                self.check(f"{name!r} in {source}", entry)

    def _is_assumed_unused(self, getattr_function: Any) -> bool:
        """Whether to skip the code of a `__getattr__`, on the assumption that it will not run.

        One that imports lazily runs only once for each name. The trace watches for a call, and is not cached
        if one comes.
        """
        if (
            type(getattr_function) is not types.FunctionType
            or getattr_function.__code__ in self.analysis.needed_getattrs
        ):
            return False
        if sys.gettrace() is None or sys.getprofile() is None:  # watching needs one of the two hooks
            self.assumed_getattrs.add(getattr_function.__code__)
        return getattr_function.__code__ in self.assumed_getattrs

    def _declared_state(self, value: Any, origin: Origin) -> Any:
        """Return what a library object's `_guarded` method says to guard in its place, or None.

        The method is told which attributes the function may read, and whether it uses reflection.
        """
        analysis, method = self.analysis, getattr(type(value), "_guarded", None)
        return method and method(
            value, analysis.attributes_taken_from(origin) or analysis.attributes, analysis.uses_reflection
        )

    def _instance(self, variable: str, value: Any, origin: Origin) -> None:
        """Guard an object's class, and then its declared state, or else its slots and its `__dict__`."""
        kind = type(value)
        self._class(kind, origin, False)
        if (parts := self._declared_state(value, origin)) is not None:
            if getattr(kind, "_has_state", False):
                self.owners.add(id(value))
                self._require(variable, value, origin)
            elif callable(value):  # a fused function
                self._attributes(variable, value, origin, [name for name in vars(value) if name[0] == "_"])
            return self.visit(f"{variable}._guarded((), False)", parts, origin._replace(name=None))
        reads_all = is_library(kind.__module__) and kind is not types.SimpleNamespace
        if isinstance(value, types.SimpleNamespace) and self.analysis.attributes_taken_from(origin) is None:
            if (first := self._namespace) is not None and first is not value:  # so the two may be compared
                self.analysis.globals.add("SimpleNamespace")
            reads_all, self._namespace = self.analysis.reads_whole_namespaces(), value
        for name, slot in slots_of(kind):
            if reads_all or self._readable([name]):
                self.visit(
                    f"slot({self.constant(slot)}, {variable})", read_slot(slot, value), origin.to(f".{name}")
                )
        if kind.__dictoffset__:
            attributes, scope = object.__getattribute__(value, "__dict__"), f"v{len(self.lines)}"
            self.check(f"tuple({scope} := {variable}.__dict__) != {tuple(attributes)!r}", origin)
            # A module finds its parameters and children through `vars`, so they are read without being named.
            is_module = is_nbtensor_object(value)
            implicit = [
                name for name, x in attributes.items() if reads_all or (is_module and is_nbtensor_object(x))
            ]
            self._entries(scope, attributes, dict.fromkeys([*implicit, *self._readable(attributes)]), origin)
        return None

    def _enum_member(self, member: enum.Enum, origin: Origin) -> None:
        """Guard a member's class, the attributes that the user gave it, and its value if that can change."""
        if id(member) in self._members:
            return
        self._members.add(id(member))
        self._class(type(member), origin, False)
        attributes, scope = vars(member), self.constant(vars(member))
        self.check(f"len({scope}) != {len(attributes)}", origin)
        names = [name for name in self._readable(attributes) if not name[0] == name[-1] == "_"]
        if not (self.analysis.attributes.isdisjoint(("value", "_value_")) or is_immutable(member._value_)):
            names.append("_value_")
        self._entries(scope, attributes, names, origin)

    def _class(self, kind: type, origin: Origin, is_called: bool) -> None:
        """Guard the attributes of `kind` and its bases. Constructors count only if the class `is_called`."""
        analysis = self.analysis
        is_called = is_called or "type" in analysis.globals or "__class__" in analysis.attributes
        if self._classes.get(kind) in (True, is_called):
            return
        self._classes[kind] = is_called
        if is_called and not is_library(type(kind).__module__):
            self._class(type(kind), origin, False)
        if is_library(kind.__module__) and not is_pure(kind.__module__, kind.__name__) and is_called:
            self._refuse(origin, f"{kind.__module__}.{kind.__name__}")
        for base in kind.__mro__[:-1]:
            if is_library(base.__module__):
                analysis.add_library_class(base)
            elif not is_transparent(base, CONTAINERS) and not issubclass(base, BaseException | enum.Enum):
                self._refuse(origin, f"{str(base.__module__).removeprefix('_')}.{base.__name__}")
            else:
                attributes, scope = vars(base), self.constant(vars(base))
                self.check(f"len({scope}) != {len(attributes)}", origin)
                may_construct = is_called or any(
                    isinstance(attributes[name], classmethod) for name in self._readable(attributes)
                )
                names = [
                    name
                    for name in attributes
                    if may_be_used(name, attributes[name], may_construct, self._readable([name]))
                ]
                names = [name for name in names if name not in TEXT_METHODS or analysis.formats]
                self._entries(scope, attributes, names, Origin(base.__name__, origin.location))

    def _module(self, module: types.ModuleType, origin: Origin) -> None:
        """Guard the names that the code reads from a user's module. A library's need only be pure."""
        analysis, namespace, module_name = self.analysis, vars(module), module.__name__
        taken = analysis.attributes_taken_from(origin)
        if is_library(module_name):
            if not is_pure(module_name):
                self._refuse(origin, module_name)
            for name in sorted(analysis.attributes if taken is None else taken):
                inner = Origin(f"{origin.path}.{name}", analysis.location_of(name) or origin.location, name)
                if not is_pure(module_name, name):
                    self._refuse(inner, f"{module_name}.{name}")
                elif (module_name, name) in COPIERS:
                    analysis.globals.add("vars")
                elif isinstance(part := namespace.get(name), types.ModuleType) and part.__name__.startswith(
                    f"{module_name}."
                ):
                    self._module(part, inner)
            return
        names = taken or {name for name in self._readable(namespace) if not name.startswith("__")}
        if (key := (id(module), *sorted(names))) not in self._modules:
            self._modules.add(key)
            if taken is None and analysis.uses_reflection:
                self.check(f"len({self.constant(namespace)}) != {len(namespace)}", origin)
            self._entries(
                self.constant(namespace),
                namespace,
                sorted(names | {"__getattr__"} & namespace.keys()),
                origin,
            )

    def _attributes(self, variable: str, function: Any, origin: Origin, private: Iterable[str] = ()) -> None:
        """Guard the attributes that the user's code has set on a function."""
        attributes = vars(function)
        if self.analysis.uses_reflection:
            self.check(f"tuple({variable}.__dict__) != {tuple(attributes)!r}", origin)
        names = [name for name in self._readable(attributes) if name not in ("__wrapped__", *private)]
        self._entries(f"{variable}.__dict__", attributes, names, origin)

    def _function(self, variable: str, function: types.FunctionType, origin: Origin) -> None:
        """Guard a function's code, cells, defaults and globals.

        Its identity is not guarded, so a new closure of the same code passes if what it captures does.
        """
        analysis, code, scope = self.analysis, function.__code__, function.__globals__
        in_library = is_library(scope.get("__name__"))
        usage = None if in_library else analysis.add(function)
        self._require(f"{variable}.__code__", code, origin)
        if variable not in self.scope:
            self._require(f"{variable}.__globals__", scope, origin)

        def origin_of(name: str) -> Origin:
            return (
                origin._replace(name=None) if in_library else Origin(name, analysis.location_of(name), name)
            )

        for k, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            source = self.constant(cell) if variable in self.scope else f"{variable}.__closure__[{k}]"
            if name == "__class__":
                self._class(cell.cell_contents, origin, False)
            elif (value := read_slot(CELL_CONTENTS, cell)) is MISSING:
                self._equal(f"slot({self.constant(CELL_CONTENTS)}, {source})", value, origin_of(name))
            else:
                self.visit(f"{source}.cell_contents", value, origin_of(name))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.visit(f"{variable}.{name}", getattr(function, name), origin.to(f".{name}"))
        if usage is None:
            return
        self._attributes(variable, function, origin)
        source = self.constant(scope)
        for name in usage.globals:
            if name in scope:
                self.visit(f"{source}[{name!r}]", scope[name], origin_of(name))
            else:
                self.check(f"{name!r} in {source}", origin_of(name))
                if not is_pure("builtins", name):
                    self._refuse(origin_of(name), name)
                elif isinstance(value := getattr(builtins, name, None), types.FunctionType):
                    self.visit(self.constant(value), value, origin_of(name))
        for name in usage.imports:
            if (module := sys.modules.get(name)) is None:
                what = f"a module that {origin.path} imports for the first time"
                self._refuse(Origin(name, origin.location), what, "import it outside")
            else:
                self._module(module, Origin(name, origin.location))
                self._module(sys.modules[name.partition(".")[0]], Origin(name, origin.location))
