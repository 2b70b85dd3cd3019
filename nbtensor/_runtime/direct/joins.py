"""Control-flow joins, where the variables of several paths become LLVM's phi nodes.

A "model" describes the type of a merged value. It is that value, with an unnamed register in place of each
number that depends on the path taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nbtensor._runtime.direct.emitter import Emitter, Register, dtype_of, lanes_of

Variables: TypeAlias = dict[str, Any]

_NUMBERS = (Register, int, float, complex, np.number, np.bool_)


class _Mismatch(Exception):
    """No one type holds both values."""


def model_of(value: Any) -> Any:
    return _map_leaves(_placeholder, value)


def cast_to_model(e: Emitter, value: Any, model: Any) -> Any:
    """`value`, converted to the types of `model`."""
    return _map_leaves(lambda m, x: e.cast(x, m.dtype, m.lanes) if _is_placeholder(m) else x, model, value)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def merge_models(first: Variables, second: Variables, promotes: bool) -> Variables:
    """The models that cover both sets of variables.

    A variable is left out if either set lacks it, or if its two values share no type. With `promotes`, two
    dtypes give their common type, as in Numba. Otherwise they give the first.
    """

    def common(a: Any, b: Any) -> Any:
        if a is b or (type(a) is type(b) and isinstance(a, (int, str)) and a == b):
            return a
        a, b = _placeholder(a), _placeholder(b)
        if not (isinstance(a, Register) and isinstance(b, Register)):
            raise _Mismatch
        if (a.is_pointer or b.is_pointer) and (a.is_pointer, a.dtype) != (b.is_pointer, b.dtype):
            raise _Mismatch
        dtype = np.promote_types(a.dtype, b.dtype) if promotes else a.dtype
        return Register("", dtype, lanes_of(a, b), a.is_pointer, a.space if a.space == b.space else None)

    models = {}
    for name, value in first.items():
        if name in second:
            try:
                models[name] = value if value is second[name] else _map_leaves(common, value, second[name])
            except _Mismatch:
                continue
    return models


class Join:
    """A basic block with several predecessors. Their jumps are written once the merged types are known."""

    def __init__(self, e: Emitter) -> None:
        self.e = e
        self.edges: list[tuple[int, Variables, str]] = []  # each jump's line number, variables and loop hints

    def jump(self, variables: Variables, hints: str = "") -> None:
        """End the current basic block with a jump here, and start an unreachable one."""
        self.edges.append((len(self.e.lines), dict(variables), hints))
        self.e.lines += ["", f"{self.e.label()}:"]

    def close(self, promotes: bool) -> Variables | None:
        """Continue in this block, after its last `jump`.

        Return its variables, or None if it is unreachable.
        """
        if not self.edges:
            return None
        (line, models, _), *others = self.edges
        if not others and line == len(self.e.lines) - 2:
            del self.e.lines[line:]
            return models
        for _, variables, _ in others:
            models = merge_models(models, variables, promotes)
        variables = self.enter(models)
        self.seal()
        return variables

    def enter(self, models: Variables) -> Variables:
        """Continue in this block, as for a loop's header. More jumps may be added until `seal`."""
        e, self._label = self.e, self.e.label()
        e.lines += ["unreachable", f"{self._label}:", ""]
        self._line = len(e.lines) - 1
        self._models = {name: x for name, x in models.items() if any(map(_is_placeholder, leaves(x)))}
        self._phis = _map_leaves(
            lambda x: replace(x, name=f"%{e.label()}") if _is_placeholder(x) else x,
            tuple(self._models.values()),
        )
        return models | dict(zip(self._models, self._phis, strict=True))

    def seal(self) -> None:
        """Write the deferred jumps with their conversions, and this block's phi nodes."""
        e, lines, models = self.e, self.e.lines, tuple(self._models.values())
        columns = []
        for line, variables, hints in self.edges:
            e.lines = []
            values = cast_to_model(e, tuple(variables[name] for name in self._models), models)
            e.jump(origin := e.label(), origin)
            e.jump(self._label, hints=hints)
            lines[line] = "\n".join(e.lines[:-1])
            columns.append([(x, origin) for x in leaves(values)])
        e.lines = lines
        lines[self._line] = "\n".join(
            f"{phi.name} = phi {phi.type} {', '.join(f'[{x.name}, %{origin}]' for x, origin in sources)}"
            for model, phi, *sources in zip(leaves(models), leaves(self._phis), *columns, strict=True)
            if _is_placeholder(model)
        )


def _is_placeholder(x: Any) -> bool:
    return isinstance(x, Register) and not x.name


def _placeholder(x: Any) -> Any:
    if isinstance(x, Register):
        return Register("", x.dtype, x.lanes, x.is_pointer, x.space)
    return Register("", dtype_of(x)) if isinstance(x, _NUMBERS) else x


def _map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding leaves of nested tuples."""
    if not isinstance(first, tuple):
        return function(first, *others)
    if not all(isinstance(other, tuple) and len(other) == len(first) for other in others):
        raise _Mismatch
    items = (_map_leaves(function, *parts) for parts in zip(first, *others, strict=True))
    return tuple(items) if type(first) is tuple else type(first)(*items)
