"""Which library code is pure, so that guards need not inspect it, and which values are immutable."""

from __future__ import annotations

import sys
import types
from typing import Any

import numpy as np

# For each mostly pure package, the names in it that read or change outside state.
_EXCEPTIONS = {
    "builtins": "__import__ breakpoint eval exec globals id input open",
    "contextlib": "suppress",  # it would miss the errors that a compiled program raises later
    "nbtensor": "compat distributed get_num_threads io load save set_num_threads to_shared",
    "numpy": "datetime64 fromfile fromregex genfromtxt get_printoptions geterr load loadtxt memmap npyio "
    "open_memmap rand randn random save savetxt savez savez_compressed",
    "scipy": "datasets io rand random random_array stats",
}
_PURE = {
    *_EXCEPTIONS, "_abc", "_bisect", "_collections", "_collections_abc", "_functools", "_heapq", "_operator",
    "_warnings", "abc", "argparse", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses",
    "enum", "fractions", "functools", "heapq", "itertools", "math", "ml_dtypes", "numbers", "operator", "re",
    "statistics", "string", "types", "typing", "warnings",
}  # fmt: skip
_LIBRARIES = {*_PURE, *sys.stdlib_module_names} - {"__main__"}

# With one of these, code may read any attribute of anything.
REFLECTION = {
    "__dict__", "__getattribute__", "__match_args__", "asdict", "astuple", "attrgetter", "delattr", "dir",
    "fields", "getattr", "hasattr", "methodcaller", "setattr", "vars",
}  # fmt: skip
# With one of these, code may call the `__repr__` or `__str__` of anything.
FORMATTING = {
    "__repr__", "__str__", "ascii", "format", "format_map", "repr", "safe_substitute", "str", "substitute",
    "vformat",
}  # fmt: skip
# These read every attribute of what they are given.
COPIERS = {("copy", "copy"), ("copy", "deepcopy"), ("copy", "replace"), ("dataclasses", "replace")}

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of CPython's `tp_flags`


def is_pure(module: object, name: str = "") -> bool:
    """Whether `name` in `module` depends only on its arguments. With no name, whether the module is pure."""
    package, *parts = str(module).split(".")
    if package == "nbtensor" and parts[:1] == ["_base"]:
        return True
    return package in _PURE and not {*parts, name} & set(_EXCEPTIONS.get(package, "").split())


def is_library(module: object) -> bool:
    """Whether `module` belongs to a package whose code the guards do not inspect, be it pure or not."""
    return str(module).partition(".")[0] in _LIBRARIES and not str(module).startswith("nbtensor.compat")


def is_transparent(kind: type, known: tuple[type, ...]) -> bool:
    """Whether all of an instance's state is in its attributes, apart from that of the `known` bases."""
    for base in kind.__mro__[:-1]:
        in_c = not base.__flags__ & _HEAP_TYPE or base.__flags__ & _IMMUTABLE_TYPE
        if (in_c or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)) and base not in known:
            return base.__basicsize__ == object.__basicsize__
    return True


# Values of these types are the same if they are equal.
_EXACT = (bool, int, str, bytes, range, type(None), type(...), type(NotImplemented))


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_immutable, value))
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    return (
        kind in _EXACT
        or kind in (float, complex)
        or (isinstance(value, np.dtype | np.generic) and kind is not np.void)
    )


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell two values apart. Unlike ==, it tells 1 from 1.0, and 0.0 from -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    if type(a) in _EXACT or isinstance(a, np.dtype):
        return bool(a == b)
    return is_immutable(b) and repr(a) == repr(b)
