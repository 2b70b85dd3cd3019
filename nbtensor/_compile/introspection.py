"""Facts about Python's object model, which tell the guards where an object keeps its state."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from typing import Any

import numpy as np

MISSING = object()  # the value of an unset slot or an empty cell

SEQUENCES = (list, tuple, set, frozenset, collections.deque)
CONTAINERS = (*SEQUENCES, dict, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace)
# Instances of these types are guarded by identity alone.
IMPLEMENTED_IN_C = (
    types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType,
    types.MemberDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType,
    np.ufunc, operator.itemgetter, operator.attrgetter, enum.Enum,
)  # fmt: skip
# These types only wrap other objects, in these attributes.
WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_IGNORED_METHODS = {"__del__", "__init_subclass__", "__getstate__", "__setstate__", "__annotate_func__"}
_INTERNALS = {"_abc_impl", "_member_type_", "_value_repr_"}  # `abc` and `enum` set these, from the bases
TEXT_METHODS = {"__repr__", "__str__"}


CELL_CONTENTS = vars(types.CellType)["cell_contents"]


def read_slot(descriptor: Any, owner: Any) -> Any:
    """Return the value in a slot or a cell, or `MISSING`, without running any of the user's code."""
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):
        return MISSING


def slots_of(kind: type) -> list[tuple[str, Any]]:
    """Return the name and the descriptor of each slot of `kind`, including inherited ones."""
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        pair for base in bases for pair in vars(base).items() if type(pair[1]) is types.MemberDescriptorType
    ]


def is_nbtensor_object(value: Any) -> bool:
    return any(str(base.__module__).startswith("nbtensor.") for base in type(value).__mro__)


def may_be_used(name: str, value: Any, is_made: bool, is_named: Any) -> bool:
    """Whether a class's attribute may be used. Python calls special methods without the code naming them.

    `is_made` says that the code may construct the class, and `is_named` that it names the attribute.
    """
    if not (name.startswith("__") and name.endswith("__")):
        return bool(is_named) and name not in _INTERNALS and type(value).__name__ != "_tuplegetter"
    if name in _CONSTRUCTORS:
        return is_made
    # A dataclass's methods are generated from a string.
    generated = getattr(getattr(value, "__code__", None), "co_filename", "") == "<string>"
    return (
        callable(value)
        and name not in _IGNORED_METHODS
        and not (generated and name in ("__setattr__", "__delattr__"))
    )
