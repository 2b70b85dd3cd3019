"""Building scalar source a statement at a time, with common subexpression and dead code elimination."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType

_VALUE = re.compile(r"\bv\d+")


class Statements:
    """Lines of source. A value, `v<n>`, is assigned once. A variable, `c<n>`, may be reassigned in a loop."""

    def __init__(self) -> None:
        # The invariants, and then the rest. Each has an indentation depth, the value that it sets, and text.
        self._first: list[tuple[int, str | None, str]] = []
        self._rest: list[tuple[int, str | None, str]] = []
        self._known: collections.ChainMap[str, str] = collections.ChainMap()
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._rest)

    def literal(self, number: object, dtype: DType) -> str:
        return self.invariant(f"np.{dtypes.computed(dtype)}({number})")

    def invariant(self, expression: str) -> str:
        """Return a value that is computed once, ahead of all the other statements."""
        known = self._known.maps[-1]
        if expression not in known:
            known[expression] = name = f"v{next(self._numbers)}"
            self._first.append((0, name, expression))
        return known[expression]

    def value(self, expression: str, is_pure: bool = True) -> str:
        """Return the name of a value for `expression`. A pure one reuses an equal value that is in scope."""
        if not (is_pure and (name := self._known.get(expression))):
            self._known[expression] = name = f"v{next(self._numbers)}"
            self._add(name, expression)
        return name

    def variable(self, first: str) -> str:
        self.effect(f"{(name := f'c{next(self._numbers)}')} = {first}")
        return name

    def assign(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Give variables their new values, all at once."""
        if changed := [pair for pair in pairs if pair[0] != pair[1]]:
            self.effect(
                " = ".join("".join(f"{name}, " for name in side) for side in zip(*changed, strict=True))
            )

    def effect(self, statement: str) -> None:
        self._add(None, statement)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[Callable[[], int]]:
        """Indent the statements of the block under `head`. Yields a function that counts them."""
        self.effect(f"{head}:")
        self._known, start = self._known.new_child(), len(self)
        yield lambda: len(self) - start
        self.effect("None")  # so that the block is never empty
        self._known = self._known.parents

    def _add(self, name: str | None, text: str) -> None:
        self._rest.append((len(self._known.maps) - 1, name, text))

    def lines(self) -> list[str]:
        """Return the source, without the values that nothing uses."""
        needed, lines = set[str | None]([None]), []
        for depth, name, text in reversed(self._first + self._rest):
            if name in needed:
                needed.update(_VALUE.findall(text))
                lines.append("    " * depth + (text if name is None else f"{name} = {text}"))
        return lines[::-1]
