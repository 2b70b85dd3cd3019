"""Python's arithmetic for `elementwise`, on tensors that stand for Python's numbers.

Integers are int64, and all floats have one dtype. An operation on plain Python values stays in Python.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, int64
from nbtensor._core.state import as_tensor
from nbtensor._frontend.messages import check_arguments, type_name
from nbtensor._njit.scalar_ops import BY_NAME, ON_ANY, ON_FLOATS, OUR_NAMES
from nbtensor._ops.arithmetic import POW, sqrt, square
from nbtensor._ops.exponential import log
from nbtensor._ops.rounding import trunc
from nbtensor._ops.selection import maximum, minimum, where
from nbtensor._ops.trigonometric import hypot
from nbtensor._tensor import Tensor

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Invert: operator.invert, ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Is: operator.is_, ast.IsNot: operator.is_not, ast.MatMult: operator.matmul,
}  # fmt: skip

_BUILTINS = (abs, bool, divmod, enumerate, float, int, len, max, min, pow, range, reversed, round, zip)
_DIFFER_ON_NUMPY_BOOLS = (operator.invert, operator.add, operator.mul)
# A constant integer exponent up to this is computed by repeated squaring, which is faster than `pow` but
# rounds at each step.
MAX_SQUARED_EXPONENT = 64


class Numbers:
    """The operators and functions of one traced call, whose floats have the dtype `real`.

    The method `_call_name` implements a function `name` that is more than the op of that name.
    """

    def __init__(self, real: DType, device: str) -> None:
        self.real, self.device = real, device
        self._nonnegative: set[Tensor] = set()  # integers that are known not to be negative
        self._numpy_scalars: set[Tensor] = set()  # their bools, unlike Python's, are not integers
        self._unbounded: dict[Tensor, Tensor] = {}  # the whole float behind an int64 that may overflow

    def is_nonnegative(self, value: Any) -> bool:
        return (
            value in self._nonnegative if isinstance(value, Tensor) else isinstance(value, int) and value >= 0
        )

    def note_nonnegative(self, value: Tensor) -> None:
        self._nonnegative.add(value)

    def dtype_of(self, *values: Any) -> DType:
        """Return the dtype that holds all of these values."""
        kinds = {value.dtype.kind if isinstance(value, Tensor) else _kind_of(value) for value in values}
        if kinds & {"f", "V"}:
            return self.real
        return bool_ if kinds == {"b"} else int64

    def tensor(self, value: Any, dtype: DType | None = None) -> Tensor:
        dtype = dtype or self.dtype_of(value)
        if dtype == self.real and isinstance(value, Tensor):
            value = self._unbounded.get(value, value)
        return as_tensor(value, "elementwise", self.device, dtype).astype(dtype, copy=False)

    def truth(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return bool(value)
        return value if value.dtype == bool_ else value != 0

    def negated(self, value: Any) -> Any:
        return ~self.truth(value) if isinstance(value, Tensor) else not value

    def both(self, a: Any, b: Any) -> Any:
        """Return the logical and of two conditions, each a tensor or a Python bool."""
        if not isinstance(a, Tensor):
            return a and b
        return a & b if isinstance(b, Tensor) else b and a

    def select(self, condition: Tensor, a: Any, b: Any) -> Any:
        if a is b or (type(a) is type(b) is not Tensor and isinstance(a, int | float) and repr(a) == repr(b)):
            return a
        if not isinstance(a, tuple) and not isinstance(b, tuple):
            return where(condition, *self._tensors((a, b), self.dtype_of(a, b)))
        if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
            raise TypeError(
                f"the branches give {value_count(a)} and {value_count(b)}; "
                "make them give the same number of values"
            )
        return tuple(map(functools.partial(self.select, condition), a, b))

    def operate(self, function: Callable[..., Any], *values: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in values):
            return function(*values)
        if function in (operator.is_, operator.is_not):
            if all(isinstance(x, Tensor | bool) and self.dtype_of(x) == bool_ for x in values):
                return (operator.eq if function is operator.is_ else operator.ne)(*values)
            return function(*values)
        if function is operator.matmul:
            raise TypeError(
                "`@` needs arrays, but this function works on single numbers; use `*`, or nbt.njit"
            )
        if function is operator.not_:
            return self.negated(*values)
        from_numpy = any(isinstance(x, Tensor) and x in self._numpy_scalars for x in values)
        if function in _DIFFER_ON_NUMPY_BOOLS and self.dtype_of(*values) == bool_:
            if from_numpy:
                return self._from_numpy(function(*self._tensors(values, bool_)))
            if function is operator.invert and any(x.dtype == bool_ for x in self._numpy_scalars):
                raise TypeError("`~` negates a NumPy bool, but makes a Python bool -1 or -2; write `not`")
        found = self._arithmetic(function, values)
        return self._from_numpy(found) if from_numpy else found

    def _from_numpy(self, value: Any) -> Any:
        """Mark `value` as standing for a NumPy scalar, and return it."""
        if isinstance(value, Tensor):
            self._numpy_scalars.add(value)
        return value

    def _arithmetic(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        divides = function is operator.truediv or (
            function is operator.pow and not self.is_nonnegative(values[1])
        )
        dtype = self.real if divides else self.dtype_of(*values)
        if dtype == bool_ and function not in (operator.and_, operator.or_, operator.xor):
            dtype = int64
        if function is operator.pow:
            return self._power(*values, dtype=dtype)
        found = function(*self._tensors(values, dtype))
        if function in (operator.add, operator.mul, operator.floordiv, operator.mod) and all(
            map(self.is_nonnegative, values)
        ):
            self.note_nonnegative(found)
        return found

    def call(self, function: Any, values: list[Any], options: dict[str, Any]) -> Any:
        """Call a function of `math`, NumPy, nbtensor or Python itself. Any other gives NotImplemented."""
        if options:
            return NotImplemented
        name = getattr(function, "__name__", "")
        from_math = getattr(math, name, None) is function
        our_reduction = name in ("max", "min") and getattr(function, "__module__", None) == "nbtensor"
        ours = our_reduction or BY_NAME.get(name) is function
        builtin = any(function is known for known in _BUILTINS)
        from_numpy = getattr(np, name, None) is function and not name.startswith("rand")
        if not (from_math or ours or builtin or from_numpy):
            return NotImplemented
        if not ours and (name in ("enumerate", "len", "reversed", "zip") or not _has_tensor(values)):
            found = function(*values)
            if isinstance(found, np.bool_):
                return self._from_numpy(self.tensor(bool(found)))
            return as_python(found)
        if function in (np.max, np.min) or (our_reduction and len(values) == 1):  # these propagate NaN
            if len(values) != 1:
                return NotImplemented
            given = values[0] if isinstance(values[0], tuple) else values
            extreme = maximum if name == "max" else minimum
            return self._from_numpy(functools.reduce(extreme, self._tensors(given, self.dtype_of(*given))))
        found = self._dispatch(OUR_NAMES.get(name, name), values, from_math, builtin)
        return found if from_math or builtin else self._from_numpy(found)

    def _dispatch(self, name: str, values: list[Any], from_math: bool, builtin: bool) -> Any:
        if name == "pow" and from_math:
            return self.operate(operator.pow, *self._tensors(values, self.real))
        if special := getattr(self, f"_call_{name}", None):
            check_arguments(name, special, values, {})
            return special(*values)
        if name not in ON_FLOATS | ON_ANY or (name == "round" and len(values) > 1):
            return NotImplemented
        dtype = self.real if name in ON_FLOATS else self.dtype_of(0, *values)  # the 0 makes bools integers
        found = BY_NAME[name](*(self.tensor(x, dtype) for x in values))
        returns_int = name in ("ceil", "floor", "round", "trunc") and (from_math or builtin)
        return self._as_integer(found) if returns_int else found

    def _as_integer(self, rounded: Tensor) -> Tensor:
        integer = self.tensor(rounded, int64)
        if rounded.dtype == self.real:
            self._unbounded[integer] = rounded
        return integer

    def _tensors(self, values: Any, dtype: DType) -> list[Tensor]:
        self.dtype_of(*values)  # raises for anything that is not a real number
        return [self.tensor(value, dtype) for value in values]

    def _power(self, base: Any, exponent: Any, *, dtype: DType) -> Any:
        if isinstance(exponent, Tensor) or not (
            exponent == 0.5 or (exponent % 1 == 0 and abs(exponent) <= MAX_SQUARED_EXPONENT)
        ):
            return POW(*self._tensors((base, exponent), dtype))
        if exponent == 0.5 or exponent < 0:
            base = self.tensor(base, self.real)
            return sqrt(base) if exponent > 0 else 1 / self._power(base, -exponent, dtype=self.real)
        if exponent <= 1:
            return self.tensor(base if exponent else 1, dtype)
        even_power = square(self._power(base, exponent // 2, dtype=dtype))
        return even_power * self.tensor(base, dtype) if exponent % 2 else even_power

    def _call_pow(self, x: Any, y: Any) -> Any:
        return self.operate(operator.pow, x, y)

    def _call_min(self, *values: Any) -> Any:
        return self._extreme(operator.lt, values)

    def _call_max(self, *values: Any) -> Any:
        return self._extreme(operator.gt, values)

    def _extreme(self, beats: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        """Return Python's `min` or `max`, in which a later value wins only if it `beats` the earlier ones."""
        given = values[0] if len(values) == 1 else values
        return functools.reduce(lambda a, b: self._select_or_pick(self.operate(beats, b, a), b, a), given)

    def _call_where(self, condition: Any, a: Any, b: Any) -> Any:
        return self._select_or_pick(self.truth(condition), a, b)

    def _select_or_pick(self, condition: Any, a: Any, b: Any) -> Any:
        if isinstance(condition, Tensor):
            return self.select(condition, a, b)
        return a if condition else b

    def _call_log(self, x: Any, base: Any = None) -> Any:
        found = log(self.tensor(x, self.real))
        return found if base is None else found / self._call_log(base)

    def _call_divmod(self, x: Any, y: Any) -> Any:
        return self.operate(operator.floordiv, x, y), self.operate(operator.mod, x, y)

    def _call_fabs(self, x: Any) -> Any:
        return abs(self.tensor(x, self.real))

    def _call_exp2(self, x: Any) -> Any:
        return self.operate(operator.pow, 2.0, x)

    def _call_float(self, x: Any) -> Any:
        return self.tensor(x, self.real)

    def _call_int(self, x: Any) -> Any:
        return self._as_integer(trunc(x) if x.dtype == self.real else x)

    def _call_hypot(self, *values: Any) -> Any:
        return functools.reduce(hypot, self._tensors(values if values[1:] else (*values, 0), self.real))

    def _call_bool(self, x: Any) -> Any:
        return self.truth(x)


def _kind_of(value: Any) -> str:
    if not isinstance(value, int | float):
        raise TypeError(f"a real number is needed here, not {type_name(value)}")
    if isinstance(value, bool):
        return "b"
    return "i" if isinstance(value, int) else "f"


def value_count(value: Any) -> str:
    """Describe a number or a tuple by its length, for an error message."""
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else "a single value"


def _has_tensor(values: Any) -> bool:
    return any(isinstance(x, Tensor) or (isinstance(x, tuple) and _has_tensor(x)) for x in values)


def as_python(value: Any) -> Any:
    """Convert NumPy's numbers to Python's, and sequences to tuples, at any depth."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | enumerate | zip | reversed) or type(value) is tuple:
        return tuple(map(as_python, value))
    return value
