"""Merging variables where control flow joins, which is the job of phi nodes in other SSA forms.

A variable's template is its value with a `Slot` in place of each part that differs between the paths. Only
the slots become results of a branch, or carried values of a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType
from nbtensor._frontend.messages import type_name
from nbtensor._frontend.typed.arrays import ArrayView, number, tuple_like
from nbtensor._njit.builder import ProgramBuilder
from nbtensor._njit.program import FALSE, TRUE, ZERO, AliasSet, Value, constant

ANYTHING = object()  # the value of a variable on a path where no code can read it
_NUMBERS = (Value, bool, int, float, np.number, np.bool_)


@dataclass(frozen=True)
class Slot:
    dtype: DType
    is_pointer: bool = False


@dataclass(frozen=True)
class MaybeUnset:
    """A variable that may be unassigned. It has its `value` only if `is_set` holds at run time."""

    value: Any
    is_set: Any


@dataclass(frozen=True)
class Conflict:
    """A variable whose types on different paths cannot be unified. It is an error to read it."""

    kinds: str


UNSET = MaybeUnset(ANYTHING, FALSE)


def unified(a: Any, b: Any, is_inside: Callable[[Value], bool]) -> Any:
    """Return the template that covers `a` and `b`, where `a` may itself be a template.

    A value for which `is_inside` is true goes out of scope at the join, so it always needs a slot.
    """
    if a is b:
        return a
    if a is ANYTHING or b is ANYTHING:
        return _mapped(
            b if a is ANYTHING else a, lambda x: slot_for(x) if isinstance(x, Value) and is_inside(x) else x
        )
    if isinstance(a, MaybeUnset) or isinstance(b, MaybeUnset):
        a, b = (x if isinstance(x, MaybeUnset) else MaybeUnset(x, TRUE) for x in (a, b))
        return MaybeUnset(unified(a.value, b.value, is_inside), unified(a.is_set, b.is_set, is_inside))
    if isinstance(a, Conflict) or isinstance(b, Conflict):
        return a if isinstance(a, Conflict) else b
    if isinstance(a, (Slot, *_NUMBERS)) and isinstance(b, _NUMBERS):
        a, b = a if isinstance(a, Slot) else number(a), number(b)
        return a if a is b else Slot(np.promote_types(a.dtype, b.dtype), b.alias_set is not None)
    if (
        isinstance(a, ArrayView)
        and isinstance(b, ArrayView)
        and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape))
    ):
        parts: tuple[Any, Any, Any, Any] = unified(_parts(a), _parts(b), is_inside)
        return ArrayView(
            *parts, a.is_contiguous and b.is_contiguous, a.owners & b.owners, a.is_writable and b.is_writable
        )
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple_like(a, (unified(x, y, is_inside) for x, y in zip(a, b, strict=True)))
    if type(a) is type(b) and isinstance(a, str | np.dtype) and a == b:
        return a
    return Conflict(f"{_kind(a)} on one path and {_kind(b)} on another")


def slot_for(x: Value) -> Slot:
    return Slot(x.dtype, x.alias_set is not None)


def _kind(x: Any) -> str:
    if isinstance(x, ArrayView):
        return f"a {len(x.shape)}-d array of {x.dtype}"
    if isinstance(x, tuple):
        return f"a tuple of {len(x)}"
    if isinstance(x, (Slot, *_NUMBERS)):
        return "a number"
    return type_name(x)


def _parts(x: ArrayView) -> tuple[Any, ...]:
    return x.buffer, x.offset, x.shape, x.strides


def _mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(x, ArrayView):
        parts: tuple[Any, Any, Any, Any] = _mapped(_parts(x), change)
        return ArrayView(*parts, x.is_contiguous, x.owners, x.is_writable)
    if isinstance(x, MaybeUnset):
        value, is_set = _mapped((x.value, x.is_set), change)
        return value if is_set is TRUE else MaybeUnset(value, is_set)
    return tuple_like(x, (_mapped(y, change) for y in x)) if isinstance(x, tuple) else change(x)


def contents(b: ProgramBuilder, template: Any, x: Any) -> list[Value]:
    """Return the parts of `x` that fill the slots of `template`, cast to the slots' types."""
    if isinstance(template, Slot):
        if x is not ANYTHING:
            return [b.cast(number(x), template.dtype)]
        return [
            b.pointer(ZERO, template.dtype, AliasSet())
            if template.is_pointer
            else constant(0, template.dtype)
        ]
    if isinstance(template, MaybeUnset):
        if x is not ANYTHING:
            x = (x.value, x.is_set) if isinstance(x, MaybeUnset) else (x, TRUE)
        return contents(b, (template.value, template.is_set), x)
    if isinstance(template, ArrayView):
        return contents(b, _parts(template), x if x is ANYTHING else _parts(x))
    if isinstance(template, tuple):
        return [y for k, part in enumerate(template) for y in contents(b, part, x if x is ANYTHING else x[k])]
    return []


def filled(template: Any, values: Iterator[Value]) -> Any:
    """Return `template` with its slots replaced by `values`."""
    return _mapped(template, lambda x: next(values) if isinstance(x, Slot) else x)


def likely_template(x: Any) -> Any:
    """Guess the template of a variable that a loop assigns.

    A right guess saves a second pass over the body.
    """
    if isinstance(x, ArrayView):
        return replace(x, buffer=slot_for(x.buffer))  # type: ignore[arg-type]
    if isinstance(x, MaybeUnset):
        return MaybeUnset(likely_template(x.value), likely_template(x.is_set))
    return slot_for(number(x)) if isinstance(x, Value | bool | int | float) else x


def conflicts_in(x: Any) -> list[Conflict]:
    """Return `x` if it is a conflict, or the conflicts among its items if it is a tuple."""
    if isinstance(x, tuple):
        return [y for part in x for y in conflicts_in(part)]
    return [x] if isinstance(x, Conflict) else []
