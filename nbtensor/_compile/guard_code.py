"""The generated Python source of the guards: one line for each check."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbtensor._base.diagnostics import Location
from nbtensor._compile.code_analysis import Origin
from nbtensor._compile.introspection import MISSING, read_slot
from nbtensor._compile.purity import same
from nbtensor._core.apply import node_of
from nbtensor._core.state import is_tracked


class CacheMiss(NamedTuple):
    """What a failed guard returns: the expression whose value changed, and where the user's code reads it."""

    path: str
    location: Location | None
    of_layout: bool = False  # whether a layout or mode changed, rather than a Python value


class GuardCode:
    """The `lines` of source that check a call, and the `scope` of globals in which they run.

    The lines bind a variable `v<n>` to each object on the way, and return a `CacheMiss` at the first
    difference. The expected values are constants `c<n>` in the scope.
    """

    def _start(self) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {
            "same": same,
            "is_tracked": is_tracked,
            "node_of": node_of,
            "slot": read_slot,
        }

    def constant(self, value: Any) -> str:
        """Put `value` in the scope, and return its name there."""
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def check(self, differs: str, origin: Origin, of_layout: bool = False) -> None:
        """Add a guard that fails if the expression `differs` is true."""
        miss = self.constant(CacheMiss(origin.path, origin.location, of_layout))
        self.lines.append(f"if {differs}: return {miss}")

    def _require(self, source: str, value: Any, origin: Origin) -> None:
        """Guard that the expression `source` gives this very object."""
        if self.scope.get(source, MISSING) is not value:
            self.check(f"{source} is not {self.constant(value)}", origin)

    def _equal(self, source: str, value: Any, origin: Origin) -> None:
        """Guard that the expression `source` gives the same immutable value."""
        kept = self.constant(value)
        self.check(f"(found := {source}) is not {kept} and not same(found, {kept})", origin)

    def _layout(self, variable: str, array: Any) -> str:
        """Return an expression that is true if `variable` differs from `array` in shape, strides or dtype."""
        dtype = self.constant(array.dtype)
        return (
            f"{variable}.shape != {array.shape} or {variable}.strides != {array.strides} or "
            f"({variable}.dtype is not {dtype} and {variable}.dtype != {dtype})"
        )
