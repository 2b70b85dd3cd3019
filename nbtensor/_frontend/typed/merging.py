"""Variables where control flow meets: what stays the same, and what a branch or a loop has to hand on.

A model is a value with a `Slot` in place of each part that differs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType
from nbtensor._frontend.typed.arrays import Array, number, rebuilt
from nbtensor._njit.builder import Builder
from nbtensor._njit.program import FALSE, TRUE, ZERO, Space, Value, constant

ANYTHING = object()  # the value on a path where it cannot be read
_NUMBERS = (Value, bool, int, float, np.number, np.bool_)


@dataclass(frozen=True)
class Slot:
    dtype: DType
    is_pointer: bool = False


@dataclass(frozen=True)
class Maybe:
    """A variable that has its value only if it `is_set`."""

    value: Any
    is_set: Any


@dataclass(frozen=True)
class Conflict:
    """A variable with different kinds of value on different paths. It is an error to read it."""

    kinds: str


UNSET = Maybe(ANYTHING, FALSE)


def joined(a: Any, b: Any, is_inside: Callable[[Value], bool]) -> Any:
    """The model that holds both. `a` may be a model. A value that `is_inside` cannot be used as it is."""
    if a is b:
        return a
    if a is ANYTHING or b is ANYTHING:
        return _mapped(
            b if a is ANYTHING else a, lambda x: slot_for(x) if isinstance(x, Value) and is_inside(x) else x
        )
    if isinstance(a, Maybe) or isinstance(b, Maybe):
        a, b = (x if isinstance(x, Maybe) else Maybe(x, TRUE) for x in (a, b))
        return Maybe(joined(a.value, b.value, is_inside), joined(a.is_set, b.is_set, is_inside))
    if isinstance(a, Conflict) or isinstance(b, Conflict):
        return a if isinstance(a, Conflict) else b
    if isinstance(a, (Slot, *_NUMBERS)) and isinstance(b, _NUMBERS):
        a, b = a if isinstance(a, Slot) else number(a), number(b)
        return a if a is b else Slot(np.promote_types(a.dtype, b.dtype), b.space is not None)
    if isinstance(a, Array) and isinstance(b, Array) and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)):
        parts: tuple[Any, Any, Any, Any] = joined(_parts(a), _parts(b), is_inside)
        return Array(*parts, a.is_dense and b.is_dense, a.owners & b.owners, a.is_writable and b.is_writable)
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return rebuilt(a, (joined(x, y, is_inside) for x, y in zip(a, b, strict=True)))
    if type(a) is type(b) and isinstance(a, str | np.dtype) and a == b:
        return a
    return Conflict(f"{_kind(a)} on one path and {_kind(b)} on another")


def slot_for(x: Value) -> Slot:
    return Slot(x.dtype, x.space is not None)


def _kind(x: Any) -> str:
    if isinstance(x, Array):
        return f"a {len(x.shape)}-d array of {x.dtype}"
    if isinstance(x, tuple):
        return f"a tuple of {len(x)}"
    return (
        "a number" if isinstance(x, (Slot, *_NUMBERS)) else "None" if x is None else f"a {type(x).__name__}"
    )


def _parts(x: Array) -> tuple[Any, ...]:
    return x.buffer, x.offset, x.shape, x.strides


def _mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(x, Array):
        parts: tuple[Any, Any, Any, Any] = _mapped(_parts(x), change)
        return Array(*parts, x.is_dense, x.owners, x.is_writable)
    if isinstance(x, Maybe):
        value, is_set = _mapped((x.value, x.is_set), change)
        return value if is_set is TRUE else Maybe(value, is_set)
    return rebuilt(x, (_mapped(y, change) for y in x)) if isinstance(x, tuple) else change(x)


def contents(b: Builder, model: Any, x: Any) -> list[Value]:
    """What `x` has for each slot."""
    if isinstance(model, Slot):
        if x is not ANYTHING:
            return [b.cast(number(x), model.dtype)]
        return [b.pointer(ZERO, model.dtype, Space()) if model.is_pointer else constant(0, model.dtype)]
    if isinstance(model, Maybe):
        pair = x if x is ANYTHING else (x.value, x.is_set) if isinstance(x, Maybe) else (x, TRUE)
        return contents(b, (model.value, model.is_set), pair)
    if isinstance(model, Array):
        return contents(b, _parts(model), x if x is ANYTHING else _parts(x))
    if isinstance(model, tuple):
        return [y for k, part in enumerate(model) for y in contents(b, part, x if x is ANYTHING else x[k])]
    return []


def filled(model: Any, values: Iterator[Value]) -> Any:
    return _mapped(model, lambda x: next(values) if isinstance(x, Slot) else x)
