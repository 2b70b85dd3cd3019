"""Replacing the markers from `_runtime/jit.py` with the objects that one of Numba's targets can compile."""

from __future__ import annotations

import dis
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

from numba.np.numpy_support import as_dtype

from nbtensor._runtime.jit import ByKind, Function, Intrinsic, Jitable


@dataclass
class Linker:
    """Links functions for one Numba target. `jit` and `overload` are its decorators, with their options."""

    intrinsics: dict[str, Any]
    jit: Callable[[Function], Any]
    overload: Callable[[Function], Any]
    _cache: dict[Any, Any] = field(default_factory=dict)

    def link(self, function: Any) -> Function:
        """A copy of `function` that sees Numba's own objects in place of the markers."""
        code, scope = function.__code__, function.__globals__
        used = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        names = {name: self._resolve(scope[name]) for name in (*used, "__name__") if name in scope}
        cells = tuple(CellType(self._resolve(cell.cell_contents)) for cell in function.__closure__ or ())
        return FunctionType(code, names, function.__name__, function.__defaults__, cells)

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Intrinsic):
            return self.intrinsics[value.name]
        if not isinstance(value, Jitable | ByKind):
            return value
        if value not in self._cache:
            made = (
                self.jit(self.link(value.function))
                if isinstance(value, Jitable)
                else self._overload_by_kind(value)
            )
            self._cache[value] = made
        return self._cache[value]

    def _overload_by_kind(self, marker: Any) -> Function:
        def chosen(*arguments: Any) -> None: ...

        def choose(*types: Any) -> Function:
            return self.link(marker.versions[as_dtype(types[0]).kind].function)

        self.overload(chosen)(choose)
        return chosen
