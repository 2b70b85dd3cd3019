"""All that a call can see: its arguments, and what the function captures.

A trace may stand in for a call only if these look the same as they did. Their tensors are its inputs, so one
that has been replaced by another is read afresh too.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import itertools
import sys
import types
from collections.abc import Collection, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from nbtensor._core.state import is_tracked
from nbtensor._tensor import Tensor

Path: TypeAlias = tuple[Hashable, ...]

MOST_OBJECTS = 2000  # beyond which looking costs more than tracing
PLAIN = (bool, int, str, bytes, range, enum.Enum, np.dtype, type(None), type(...))
FIXED = (type, types.ModuleType, np.ufunc)
# Their functions capture nothing of the user's.
LIBRARIES = ("nbtensor.", "numpy", "math", "builtins", "_operator")
CHANGING = {"random", "time", "datetime", "secrets", "uuid"}  # modules that give a new value at each call


class Surroundings:
    """Python values at or under the paths to `ignore` are left out."""

    def __init__(self, roots: Any, ignore: Collection[Path]) -> None:
        self.tensors: list[Tensor] = []
        self.facts: dict[Path, Hashable] = {}
        self.tallies: list[Path] = []  # of the numbers and lists, in which a function may keep count
        self.is_clear = True  # of things whose changes cannot be seen, such as arrays and generators
        self._ignore, self._seen = ignore, dict[int, Path]()
        self._names = {"__call__", "forward"}  # of the attributes that the functions may read
        self._scopes: dict[Any, set[str]] = {}  # classes and modules, and the names read from each so far
        self._visit((), roots, False)
        while self.is_clear and self._visit_scopes():
            pass

    def _visit_scopes(self) -> bool:
        """Visit the methods and other attributes that are newly named, and say if there were any."""
        known = len(self._names), len(self._scopes)
        for scope, done in list(self._scopes.items()):
            for name in sorted((vars(scope).keys() & self._names) - done):
                done.add(name)
                value = vars(scope)[name]
                value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                if isinstance(value, _DATA) or (isinstance(scope, type) and callable(value)):
                    self._visit((scope, name), value, False)
        return known != (len(self._names), len(self._scopes))

    def _add_scope(self, scope: Any) -> None:
        for part in scope.__mro__[:-1] if isinstance(scope, type) else [scope]:
            home = part.__module__ if isinstance(part, type) else part.__name__
            self.is_clear &= CHANGING.isdisjoint(str(home).split("."))
            if str(home).partition(".")[0] not in _UNCHANGING:
                self._scopes.setdefault(part, set())

    def _visit(self, path: Path, value: Any, quiet: bool) -> None:
        quiet = quiet or path in self._ignore
        if not quiet and type(value) in (int, float, list):
            self.tallies.append(path)
        if isinstance(value, PLAIN + FIXED):
            self._note(path, (type(value), value), quiet)
            if isinstance(value, type | types.ModuleType):
                self._add_scope(value)
        elif isinstance(value, _BY_REPR):
            self._note(path, repr(value), quiet)
        elif id(value) in self._seen and not isinstance(value, tuple):
            self._note(path, self._seen[id(value)], quiet and not isinstance(value, Tensor))
        elif isinstance(value, Tensor):
            self._seen[id(value)] = path
            self.tensors.append(value)
            self.facts[path] = value.shape, value._data.strides, value.dtype, value.device, is_tracked(value)
        elif len(self.facts) + len(self._seen) > MOST_OBJECTS or len(path) > 50:
            self.is_clear = False
        else:
            self._seen[id(value)] = path
            parts = list(itertools.islice(self._parts(value), MOST_OBJECTS + 1))
            self.is_clear &= len(parts) <= MOST_OBJECTS
            self._note(path, (getattr(value, "__code__", None) or type(value), len(parts)), quiet)
            for key, part in parts if self.is_clear else ():
                self._visit((*path, key), part, quiet)

    def _note(self, path: Path, fact: Any, quiet: bool) -> None:
        if not quiet:
            self.facts[path] = fact

    def _parts(self, value: Any) -> Iterable[tuple[Hashable, Any]]:
        if isinstance(value, list | tuple):
            return enumerate(value)
        if isinstance(value, dict):
            self.is_clear &= all(isinstance(key, (*PLAIN, float, tuple)) for key in value)
            return value.items()
        if isinstance(value, types.FunctionType):
            return self._captured(value)
        if isinstance(value, types.MethodType):
            return enumerate((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return enumerate((value.func, value.args, value.keywords))
        if isinstance(value, types.BuiltinFunctionType) and str(value.__module__).startswith(LIBRARIES):
            self.is_clear &= value.__name__ not in ("next", "input", "open")
            self.is_clear &= CHANGING.isdisjoint(value.__module__.split("."))
            return [("name", value.__qualname__)]
        if hasattr(type(value), "_surroundings"):
            return value._surroundings()
        kind = type(value)
        plain = hasattr(value, "__dict__") and all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
        self.is_clear &= (plain and not hasattr(kind, "__slots__")) or kind is types.SimpleNamespace
        self.is_clear &= CHANGING.isdisjoint(str(getattr(value, "__module__", "")).split("."))
        self._add_scope(kind)
        return getattr(value, "__dict__", {}).items()

    def _captured(self, function: types.FunctionType) -> list[tuple[Hashable, Any]]:
        parts: list[tuple[Hashable, Any]] = []
        for k, cell in enumerate(function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it may not have been assigned yet
                parts.append((k, cell.cell_contents))
        if str(function.__globals__.get("__name__")).startswith(LIBRARIES[0]):
            return parts
        names, scope = _names_in(function.__code__), function.__globals__
        self.is_clear &= CHANGING.isdisjoint(names)
        self._names |= names - {"__init__"}
        parts += [(-1, function.__defaults__), (-2, function.__kwdefaults__)]
        return parts + [(name, scope[name]) for name in _globals_of(function.__code__) if name in scope]


_HEAP_TYPE = 1 << 9
_BY_REPR = (float, complex, slice, np.number, np.bool_)  # for which == says too little
_DATA = (*PLAIN, *_BY_REPR, Tensor, np.ndarray, list, tuple, dict)
_UNCHANGING = {"nbtensor", "numpy", *sys.stdlib_module_names} - {"__main__"}


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    inner = [
        name for part in code.co_consts if isinstance(part, types.CodeType) for name in _globals_of(part)
    ]
    return tuple(
        dict.fromkeys(
            [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"] + inner
        )
    )
