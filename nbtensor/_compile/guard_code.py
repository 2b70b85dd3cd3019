"""The generated Python source of the guards: one line for each check."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbtensor._base.diagnostics import Location
from nbtensor._compile.code_analysis import Origin
from nbtensor._compile.introspection import (
    MISSING,
    read_slot,
)
from nbtensor._compile.purity import (
    same,
)
from nbtensor._core.apply import node_of
from nbtensor._core.state import is_tracked


class CacheMiss(NamedTuple):
    """What a guard gives when it fails."""

    path: str
    location: Location | None
    of_layout: bool = False  # a tensor's, rather than a Python value


class GuardCode:
    def _start(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {
            "same": same,
            "is_tracked": is_tracked,
            "node_of": node_of,
            "slot": read_slot,
        }

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def check(self, differs: str, origin: Origin, of_layout: bool = False) -> None:
        miss = self.constant(CacheMiss(origin.path, origin.location, of_layout))
        self.lines.append(f"if {differs}: return {miss}")

    def _require(self, source: str, value: Any, origin: Origin) -> None:
        """That `source` is the very object."""
        if self.scope.get(source, MISSING) is not value:
            self.check(f"{source} is not {self.constant(value)}", origin)

    def _equal(self, source: str, value: Any, origin: Origin) -> None:
        kept = self.constant(value)
        self.check(f"(found := {source}) is not {kept} and not same(found, {kept})", origin)

    def _layout(self, variable: str, array: Any) -> str:
        dtype = self.constant(array.dtype)
        return (
            f"{variable}.shape != {array.shape} or {variable}.strides != {array.strides} or "
            f"({variable}.dtype is not {dtype} and {variable}.dtype != {dtype})"
        )
