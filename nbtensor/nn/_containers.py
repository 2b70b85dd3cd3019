"""Modules that hold other modules or parameters, by position or by name."""

from __future__ import annotations

import itertools
import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Generic, Self, TypeVar

from nbtensor._tensor import Tensor
from nbtensor.nn._module import Module
from nbtensor.nn._parameter import Parameter

ItemT = TypeVar("ItemT")


def _items_of(container: _Container[Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(container).items() if isinstance(value, container._kind)}


class _Container(Module, Generic[ItemT]):
    """A module whose items are its attributes of type `_kind`, in the order they were set."""

    _kind: ClassVar[type] = Module

    def __len__(self) -> int:
        return len(_items_of(self))

    def _set_item(self, name: str, item: Any) -> None:
        if self._kind is Parameter and isinstance(item, Tensor) and not isinstance(item, Parameter):
            item = Parameter(item)
        if not isinstance(item, self._kind):
            raise TypeError(
                f"{type(self).__name__}: each item must be a {self._kind.__name__}, not {item!r:.60}"
            )
        self._add(name, item, self._kind)


class _ListContainer(_Container[ItemT]):
    def append(self, module: ItemT) -> Self:
        """Add an item at the end."""
        index = next(k for k in itertools.count(len(self)) if str(k) not in vars(self))
        self._set_item(str(index), module)
        return self

    def extend(self, modules: Iterable[ItemT]) -> Self:
        """Add items at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, items: Iterable[ItemT]) -> Self:
        return self.extend(items)

    def __iter__(self) -> Iterator[ItemT]:
        return iter(_items_of(self).values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name_at(index))
        part: dict[str, Any] = dict(list(_items_of(self).items())[index])
        if isinstance(self, Sequential):
            return Sequential(part)
        return (ModuleList if self._kind is Module else ParameterList)(part.values())

    def __setitem__(self, index: int, item: ItemT) -> None:
        self._set_item(self._name_at(index), item)

    def _name_at(self, index: int) -> str:
        names = list(_items_of(self))
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(f"index {index} is out of range for {len(names)} {self._kind.__name__.lower()}s")
        return names[index]


class _DictContainer(_Container[ItemT]):
    def keys(self) -> KeysView[str]:
        """Return a snapshot of the keys."""
        return _items_of(self).keys()

    def values(self) -> ValuesView[ItemT]:
        """Return a snapshot of the values."""
        return _items_of(self).values()

    def items(self) -> ItemsView[str, ItemT]:
        """Return a snapshot of the (key, value) pairs."""
        return _items_of(self).items()

    def update(self, items: Mapping[str, ItemT] | Iterable[tuple[str, ItemT]], /) -> None:
        """Add or replace items, from a mapping or from (key, value) pairs."""
        for name, item in dict(items).items():
            self[name] = item

    def pop(self, key: str) -> ItemT:
        """Remove an item, and return it."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Remove all items."""
        for name in self:
            delattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(_items_of(self))

    def __contains__(self, key: str) -> bool:
        return isinstance(vars(self).get(key), self._kind)

    def __getitem__(self, key: str) -> ItemT:
        if key not in self:
            raise KeyError(key)
        return vars(self)[key]

    def __setitem__(self, key: str, item: ItemT) -> None:
        self._set_item(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)


class ModuleList(_ListContainer[Module]):
    """A list of modules that are registered as submodules.

    Examples
    --------
    >>> list(nbt.nn.ModuleList([nbt.nn.Linear(2, 2, bias=False) for _ in range(2)]).state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def insert(self, index: int, module: Module) -> None:
        """Insert a module before `index`, and renumber the modules after it."""
        modules = list(self)
        modules.insert(index, module)
        self.append(module)
        for k, each in enumerate(modules):
            self[k] = each


class ParameterList(_ListContainer[Tensor]):
    """A list of registered parameters.

    A tensor that is not a `Parameter` is copied into one.

    Examples
    --------
    >>> nbt.nn.ParameterList([nbt.ones(2)])[0]
    Parameter([1., 1.], requires_grad=True)
    """

    _kind = Parameter

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)


class Sequential(_ListContainer[Module]):
    """A chain of modules, each applied to the output of the one before.

    Pass the modules in order, or pass one dict to give them names.

    Examples
    --------
    >>> nbt.nn.Sequential(nbt.nn.Linear(4, 2), nbt.nn.ReLU())
    Sequential(
      (0): Linear(in_features=4, out_features=2, bias=True)
      (1): ReLU(inplace=False)
    )
    """

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        for name, module in modules[0].items() if named else enumerate(modules):
            self._set_item(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleDict(_DictContainer[Module]):
    """A dict of modules that are registered as submodules.

    The modules are also attributes, so a key cannot be the name of a method.

    Examples
    --------
    >>> heads = nbt.nn.ModuleDict({"age": nbt.nn.Linear(4, 1, bias=False)})
    >>> heads["age"] is heads.age, list(heads.state_dict())
    (True, ['age.weight'])
    """

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})


class ParameterDict(_DictContainer[Tensor]):
    """A dict of registered parameters.

    A tensor that is not a `Parameter` is copied into one. As in PyTorch, the items of a plain dict are added
    in sorted order of their keys.

    Examples
    --------
    >>> list(nbt.nn.ParameterDict({"gain": nbt.ones(2)}).named_parameters())
    [('gain', Parameter([1., 1.], requires_grad=True))]
    """

    _kind = Parameter

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        self.update(parameters or {})

    def update(self, items: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]], /) -> None:
        """Add or replace items. A plain dict is sorted by key, so optimizer state lines up with PyTorch's."""
        super().update(sorted(items.items()) if type(items) is dict else items)
