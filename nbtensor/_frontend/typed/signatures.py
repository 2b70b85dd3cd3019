"""Turning the arguments of a call, and the objects that its function captures, into a program's parameters.

An `ArgumentType` describes all that the machine code depends on, and so keys the cache of translations. It is
one of `(ARRAY, dtype, ndim)`, `(NUMBER, dtype)`, `(TUPLE, template, class, *item_types)` and `(FIXED, value,
...)`. A FIXED value is a compile-time constant.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base.dtypes import bool_, float64, int64
from nbtensor._core.state import TensorState
from nbtensor._frontend.messages import type_name
from nbtensor._frontend.typed.arrays import ArrayBuilder, ArrayView, size_of, tuple_like
from nbtensor._frontend.typed.numpy_functions import supported_dtype
from nbtensor._njit.program import ZERO, AliasSet, LoopProgram, Value

ARRAY, NUMBER, TUPLE, FIXED = "array", "number", "tuple", "fixed"
ArgumentType: TypeAlias = tuple[Any, ...]

_NUMBERS = {int: (NUMBER, int64), float: (NUMBER, float64), bool: (NUMBER, bool_)}
_FIXED = (type(None), str, type, np.dtype)


class ByIdentity:
    """A wrapper that compares and hashes an object by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def type_of(x: Any, arrays: list[Any], numbers: list[Any], is_captured: bool = False) -> ArgumentType:
    """Return the type of `x`, and append its run-time data to `arrays` and `numbers`.

    A captured number is a compile-time constant.
    """
    kind = type(x)
    if kind is np.ndarray or isinstance(x, TensorState | np.ndarray):
        arrays.append(x)
        numbers += x.shape
        return ARRAY, x.dtype, x.ndim
    if isinstance(x, int | float) and kind not in _NUMBERS and not isinstance(x, np.generic):
        # A subclass of int or float, such as an enum.
        return type_of(int(x) if isinstance(x, int) else float(x), arrays, numbers, is_captured)
    if is_captured and isinstance(x, int | float | complex | np.number | np.bool_):
        return FIXED, x, kind, repr(x)
    if kind in _NUMBERS:
        numbers.append(x)
        return _NUMBERS[kind]
    if isinstance(x, np.number | np.bool_) and x.dtype.kind != "c":
        numbers.append(x.astype(int64).item() if x.dtype.kind == "u" else x.item())
        return NUMBER, x.dtype
    if kind is list and not is_captured and all(isinstance(y, int | float | np.number) for y in x):
        array = np.array(x)
        array.flags.writeable = False
        return type_of(array, arrays, numbers)
    if kind in (tuple, list) or (isinstance(x, tuple) and hasattr(x, "_make")):
        template = x._make([None] * len(x)) if hasattr(x, "_make") else None
        return TUPLE, template, type(template), *[type_of(y, arrays, numbers, is_captured) for y in x]
    if isinstance(x, _FIXED):
        return FIXED, x, kind
    if not (is_captured or callable(x) or isinstance(x, types.ModuleType)):
        raise TypeError(
            f"njit: an argument is {type_name(x)}; pass tensors, arrays, real numbers or tuples of them"
        )
    return FIXED, ByIdentity(x)


class Capture(NamedTuple):
    """A value that the function reads from outside. While `read` returns `last`, its type needs no check."""

    read: Callable[[], Any]
    kind: ArgumentType
    last: Any


class Parameters:
    """Declares the parameters of a program, and returns the symbolic values for them.

    `leaders` maps the position of each array that overlaps others to that of the first in its group. A
    group's arrays are views of one buffer. Its size and their offsets and strides are in `windows`, and are
    passed after all other scalars.
    """

    def __init__(self, arrays: ArrayBuilder, program: LoopProgram, leaders: dict[int, int]) -> None:
        self._arrays, self._program, self._leaders = arrays, program, leaders
        self.captures: list[Capture] = []
        self.given: list[Any] = []  # the symbolic array for each array argument
        self.names: list[str] = []  # the name of each array argument
        self.windows: list[Value] = []
        self._captured: dict[Hashable, Any] = {}

    def _number(self, dtype: np.dtype[Any], name: str, numbers: list[Value] | None = None) -> Value:
        x = Value(dtype, self._program.body, name=name)
        (self._program.numbers if numbers is None else numbers).append(x)
        return x

    def _sizes(self, name: str, count: int, numbers: list[Value] | None = None) -> tuple[Value, ...]:
        sizes = tuple(self._number(int64, f"{name}_size", numbers) for _ in range(count))
        for size in sizes:
            size.is_nonnegative = True
        return sizes

    def value_of(self, kind: ArgumentType, name: str) -> Any:
        if kind[0] == FIXED:
            return kind[1].value if isinstance(kind[1], ByIdentity) else kind[1]
        if kind[0] == TUPLE:
            return tuple_like(kind[1], [self.value_of(part, name) for part in kind[3:]])
        dtype = supported_dtype(kind[1])
        if kind[0] == NUMBER:
            return self._number(dtype, name)
        program, position, shape = self._program, len(self.given), self._sizes(name, kind[2])
        program.buffers.append(Value(dtype, program.body, AliasSet(), name))
        with self._arrays.b.within(program.body):
            if position in self._leaders:
                size, offset = self._sizes(name, 2, self.windows)
                strides = tuple(self._number(int64, f"{name}_stride", self.windows) for _ in shape)
                array = ArrayView(program.buffers[self._leaders[position]], offset, shape, strides, False)
            else:
                array, size = ArrayView.contiguous(program.buffers[-1], shape), size_of(shape)
            program.sizes.append(size)
            self.given.append(array)
            self.names.append(name)
            if shape:
                return array
            return self._arrays.b.load(array.buffer, array.offset if position in self._leaders else ZERO)

    def captured(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if key not in self._captured:
            kind = type_of(value := read(), [], [], True)
            last = value if kind[0] == FIXED else object()  # any other must be checked at each call
            self.captures.append(Capture(read, kind, last))
            name = key[-1] if isinstance(key, tuple) and isinstance(key[-1], str) else "captured"
            self._captured[key] = self.value_of(kind, name)
        return self._captured[key]


def captures_are_valid(captures: Sequence[Capture], arrays: list[Any], numbers: list[Any]) -> bool:
    """Return whether each capture still has its type, and append the captured arrays to `arrays`."""
    for read, kind, last in captures:
        if (value := read()) is not last and type_of(value, arrays, numbers, True) != kind:
            return False
    return True
