"""Modules that hold others in order."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from nbtensor.nn._module import Module


class _Series(Module):
    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        self._named(str(next(k for k in itertools.count(len(self)) if str(k) not in vars(self))), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        for module in list(modules):
            self.append(module)
        return self

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        return self.extend(modules)

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[Module]:
        return iter([getattr(self, name) for name in self._names()])

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name_at(index))
        part = {name: getattr(self, name) for name in self._names()[index]}
        return Sequential(part) if isinstance(self, Sequential) else ModuleList(part.values())

    def __setitem__(self, index: int, module: Module) -> None:
        self._named(self._name_at(index), module)

    def _names(self) -> list[str]:
        return [name for name, value in vars(self).items() if isinstance(value, Module)]

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} modules")
        return self._names()[index]

    def _named(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: holds modules, not {module!r:.60}")
        self.add_module(name, module)


class ModuleList(_Series):
    """A list whose modules its owner finds.

    Examples
    --------
    >>> list(nbt.nn.ModuleList([nbt.nn.Linear(2, 2, bias=False) for _ in range(2)]).state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())


class Sequential(_Series):
    """Modules that each take the result of the last. One dict gives them names.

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
            self._named(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input
