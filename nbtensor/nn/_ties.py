"""Finding tied weights: each tensor of a module's state, with every attribute that holds it."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbtensor._base.diagnostics import NbtensorWarning, warn
from nbtensor._pytorch.hints import Hinted
from nbtensor._tensor import Tensor
from nbtensor.nn._parameter import Parameter, UninitializedParameter
from nbtensor.quant import QuantizedTensor

if TYPE_CHECKING:
    from nbtensor.nn._module import Module

NAMES_SHOWN = 4  # how many weights a message names before it only counts the rest


@dataclass(eq=False)
class StateEntry:
    """One tensor of the state dict. It has several names if it is tied."""

    value: Any
    names: list[str] = field(default_factory=list)
    places: list[tuple[Module, str]] = field(default_factory=list)  # each holder's module and attribute name
    float_holder: str | None = None  # the name of an attribute that holds it and needs floats

    @property
    def is_layer_weight(self) -> bool:
        return any(attribute in module._quantizable for module, attribute in self.places)

    @property
    def can_be_quantized(self) -> bool:
        """Whether a quantized tensor can replace the value everywhere that it is held."""
        is_weight = isinstance(self.value, Parameter) and self.float_holder is None
        return is_weight or isinstance(self.value, QuantizedTensor)

    def set(self, codes: QuantizedTensor) -> None:
        for module, attribute in self.places:
            setattr(module, attribute, codes)
        self.value = codes


def entries_of(root: Module) -> list[StateEntry]:
    """Return an entry for each distinct tensor, in the order of the state dict."""
    entries: dict[int, StateEntry] = {}
    float_holders: dict[int, str] = {}
    for path, module in root._tree(""):
        own = vars(module)
        for attribute in (name for name in module._saved_names() if own.get(name) is not None):
            entry = entries.setdefault(id(own[attribute]), StateEntry(own[attribute]))
            entry.names.append(dotted_name(path, attribute))
            entry.places.append((module, attribute))
        for attribute in (name for name in own if name not in module._quantizable):
            for x in tensors_in(own[attribute]):
                float_holders.setdefault(_memory_of(x), dotted_name(path, attribute))
    for entry in entries.values():
        if isinstance(entry.value, Tensor):
            entry.float_holder = float_holders.get(_memory_of(entry.value))
    return list(entries.values())


def warn_of_broken_ties(replaced: Mapping[StateEntry, weakref.ref[Any]], op: str, what: str) -> None:
    """Warn if another module still holds a replaced tensor.

    A module does not know its parent, so such a tie can be found only by searching the heap.
    """
    alive = {id(x): entry for entry, reference in replaced.items() if (x := reference()) is not None}
    modules = (x for x in (gc.get_objects() if alive else ()) if issubclass(type(x), Hinted))
    held = (x for module in modules for x in getattr(module, "__dict__", {}).values())
    if untied := {alive[id(x)]: None for x in held if id(x) in alive}:
        warn(
            f"{op}: a module outside this one shared {format_names([*untied])}, and still has {what}; "
            "call this on a module that contains both, to keep them tied",
            NbtensorWarning,
        )


def dotted_name(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def format_names(entries: Sequence[StateEntry]) -> str:
    names = ", ".join(repr(entry.names[0]) for entry in entries[:NAMES_SHOWN])
    return f"{names} and {len(entries) - NAMES_SHOWN} more" if len(entries) > NAMES_SHOWN else names


def error_attribute(weight: str) -> str:
    """Return the attribute that holds the error `quantize` measured for `weight`, until that is replaced."""
    return f"_{weight}_error"


def tensors_in(value: Any, in_objects: bool = False) -> Iterator[Tensor]:
    """Yield the tensors in possibly cyclic lists, tuples and dicts, and in attributes if `in_objects`."""
    stack, seen = [value], set[int]()
    while stack:
        if isinstance(value := stack.pop(), Tensor):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            stack += value.values() if isinstance(value, dict) else value
        elif in_objects and hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
            stack.append(vars(value))


def _memory_of(x: Tensor) -> int:
    """Return a key that is the same for a tensor and its views."""
    return id(x if isinstance(x, UninitializedParameter) else x._storage or x)
