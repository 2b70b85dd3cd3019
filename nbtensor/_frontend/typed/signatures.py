"""From the arguments of a call, and the objects that its function reaches, to the parameters of a program.

A kind is what the machine code depends on. It is a tuple that starts with one of the names below.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor._base.dtypes import bool_, float64, int64
from nbtensor._core.state import TensorState
from nbtensor._frontend.typed.arrays import Array, Arrays, rebuilt, size_of
from nbtensor._frontend.typed.numpy_functions import supported_dtype
from nbtensor._njit.program import ZERO, Program, Space, Value

ARRAY, NUMBER, TUPLE, FIXED = "array", "number", "tuple", "fixed"
Kind: TypeAlias = tuple[Any, ...]

_NUMBERS = {int: (NUMBER, int64), float: (NUMBER, float64), bool: (NUMBER, bool_)}
_FIXED = (type(None), str, type, np.dtype)


class Same:
    """An object that is equal to itself alone, whatever its own `==` says."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def kind_of(x: Any, arrays: list[Any], numbers: list[Any], is_captured: bool = False) -> Kind:
    """It adds what the program is to get to `arrays` and `numbers`. A captured number is a constant."""
    kind = type(x)
    if kind is np.ndarray or isinstance(x, TensorState | np.ndarray):
        arrays.append(x)
        numbers += x.shape
        return ARRAY, x.dtype, x.ndim
    if isinstance(x, int | float) and kind not in _NUMBERS and not isinstance(x, np.generic):  # as of an enum
        return kind_of(int(x) if isinstance(x, int) else float(x), arrays, numbers, is_captured)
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
        return kind_of(array, arrays, numbers)
    if kind in (tuple, list) or (isinstance(x, tuple) and hasattr(x, "_make")):
        model = x._make([None] * len(x)) if hasattr(x, "_make") else None
        return TUPLE, model, type(model), *[kind_of(y, arrays, numbers, is_captured) for y in x]
    if isinstance(x, _FIXED):
        return FIXED, x, kind
    if not (is_captured or callable(x) or isinstance(x, types.ModuleType)):
        raise TypeError(
            f"njit: an argument is a {kind.__name__}; pass tensors, arrays, real numbers or tuples of them"
        )
    return FIXED, Same(x)


class Capture(NamedTuple):
    """Something that the function reads from outside. If it is still `last`, it need not be looked into."""

    read: Callable[[], Any]
    kind: Kind
    last: Any


class Parameters:
    """`leaders` says, for each array that overlaps others, the position of the first of them.

    Those are windows onto one buffer. Its size, and their offsets and strides, follow all other numbers.
    """

    def __init__(self, arrays: Arrays, program: Program, leaders: dict[int, int]) -> None:
        self._arrays, self._program, self._leaders = arrays, program, leaders
        self.captures: list[Capture] = []
        self.given: list[Any] = []  # what stands for each array
        self.names: list[str] = []  # of the same
        self.windows: list[Value] = []
        self._captured: dict[Hashable, Any] = {}

    def _number(self, dtype: np.dtype[Any], name: str, numbers: list[Value] | None = None) -> Value:
        (self._program.numbers if numbers is None else numbers).append(
            x := Value(dtype, self._program.body, name=name)
        )
        return x

    def _sizes(self, name: str, count: int, numbers: list[Value] | None = None) -> tuple[Value, ...]:
        sizes = tuple(self._number(int64, f"{name}_size", numbers) for _ in range(count))
        for size in sizes:
            size.is_natural = True
        return sizes

    def value_of(self, kind: Kind, name: str) -> Any:
        if kind[0] == FIXED:
            return kind[1].value if isinstance(kind[1], Same) else kind[1]
        if kind[0] == TUPLE:
            return rebuilt(kind[1], [self.value_of(part, name) for part in kind[3:]])
        dtype = supported_dtype(kind[1])
        if kind[0] == NUMBER:
            return self._number(dtype, name)
        program, position, shape = self._program, len(self.given), self._sizes(name, kind[2])
        program.buffers.append(Value(dtype, program.body, Space(), name))
        with self._arrays.b.within(program.body):
            if position in self._leaders:
                size, offset = self._sizes(name, 2, self.windows)
                strides = tuple(self._number(int64, f"{name}_stride", self.windows) for _ in shape)
                array = Array(program.buffers[self._leaders[position]], offset, shape, strides, False)
            else:
                array, size = Array.dense(program.buffers[-1], shape), size_of(shape)
            program.sizes.append(size)
            self.given.append(array)
            self.names.append(name)
            return (
                array
                if shape
                else self._arrays.b.load(array.buffer, array.offset if position in self._leaders else ZERO)
            )

    def captured(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if key not in self._captured:
            kind = kind_of(value := read(), [], [], True)
            self.captures.append(Capture(read, kind, value if kind[0] == FIXED else Same))
            name = key[-1] if isinstance(key, tuple) and isinstance(key[-1], str) else "captured"
            self._captured[key] = self.value_of(kind, name)
        return self._captured[key]


def still_hold(captures: Sequence[Capture], arrays: list[Any], numbers: list[Any]) -> bool:
    """Whether each is of the kind that it was. It adds the arrays among them to those of the call."""
    for read, kind, last in captures:
        if (value := read()) is not last and kind_of(value, arrays, numbers, True) != kind:
            return False
    return True
