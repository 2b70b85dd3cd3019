"""The tensors of a module's state, each with every place that holds it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbtensor._tensor import Tensor
from nbtensor.nn._parameter import Parameter, UninitializedParameter
from nbtensor.quant import QuantizedTensor

if TYPE_CHECKING:
    from nbtensor.nn._module import Module


@dataclass(eq=False)
class Entry:
    """One tensor of the state dict. It has several names if it is tied."""

    value: Any
    names: list[str] = field(default_factory=list)
    places: list[tuple[Module, str]] = field(default_factory=list)  # a module and its attribute, by name
    float_holder: str | None = None  # the name of something that holds it and cannot hold codes

    @property
    def is_layer_weight(self) -> bool:
        return any(attribute in module._quantizable for module, attribute in self.places)

    @property
    def takes_codes(self) -> bool:
        """Whether a quantized tensor can take its place, and leave nothing holding the old values."""
        is_weight = isinstance(self.value, Parameter) and self.float_holder is None
        return is_weight or isinstance(self.value, QuantizedTensor)

    def set(self, codes: QuantizedTensor) -> None:
        for module, attribute in self.places:
            setattr(module, attribute, codes)
        self.value = codes


def entries_of(root: Module) -> list[Entry]:
    """In the order of the state dict."""
    entries: dict[int, Entry] = {}
    float_holders: dict[int, str] = {}
    for path, module in root._tree(""):
        own = vars(module)
        for attribute in (name for name in module._saved_names() if own.get(name) is not None):
            entry = entries.setdefault(id(own[attribute]), Entry(own[attribute]))
            entry.names.append(joined(path, attribute))
            entry.places.append((module, attribute))
        for attribute in (name for name in own if name not in module._quantizable):
            for x in _tensors_in(own[attribute]):
                float_holders.setdefault(_memory_of(x), joined(path, attribute))
    for entry in entries.values():
        if isinstance(entry.value, Tensor):
            entry.float_holder = float_holders.get(_memory_of(entry.value))
    return list(entries.values())


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _tensors_in(value: Any) -> list[Tensor]:
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return [x for x in items if isinstance(x, Tensor)]


def _memory_of(x: Tensor) -> int:
    """A key that a tensor shares with its views."""
    return id(x if isinstance(x, UninitializedParameter) else x._storage or x)
