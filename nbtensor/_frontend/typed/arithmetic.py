"""Operators and elementwise functions, with Numba's type promotion.

Between scalars, integers widen to 64 bits, and a float32 with an int64 gives float64. In a ufunc, and so
whenever an operand is an array, integers do not widen floats. Python's floats are always float64.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base.dtypes import DType, bool_, float64, int64, uint64
from nbtensor._frontend.numbers import MAX_SQUARED_EXPONENT
from nbtensor._frontend.typed.arrays import ARRAYS, ArrayBuilder, dtype_of, number
from nbtensor._njit import scalar_ops
from nbtensor._njit.program import Value, constant
from nbtensor._ops.arithmetic import POW

# The op behind each of Python's operators.
_COMPARISONS: dict[Any, str] = {
    operator.eq: "equal", operator.ne: "not_equal", operator.lt: "less", operator.le: "less_equal",
    operator.gt: "greater", operator.ge: "greater_equal",
}  # fmt: skip
_OPERATORS: dict[Any, str] = _COMPARISONS | {
    operator.add: "add", operator.sub: "subtract", operator.mul: "multiply", operator.truediv: "divide",
    operator.floordiv: "floor_divide", operator.mod: "remainder", operator.pow: "pow",
    operator.lshift: "bitwise_left_shift", operator.rshift: "bitwise_right_shift",
    operator.and_: "bitwise_and", operator.or_: "bitwise_or", operator.xor: "bitwise_xor",
    operator.neg: "negative", operator.pos: "positive", operator.invert: "bitwise_invert",
}  # fmt: skip

_LOGICAL = {name for name in scalar_ops.BY_NAME if name.startswith("logical_")}
# The names that are written out here are those of ops that `njit` supports and `elementwise` does not.
_ON_FLOATS = {*scalar_ops.ON_FLOATS, "float_power", "signbit"}
_KNOWN = {
    *_OPERATORS.values(),
    *_ON_FLOATS,
    *scalar_ops.ON_ANY,
    *_LOGICAL,
    "fmax",
    "fmin",
    "fmod",
    "reciprocal",
}


def ufunc_name(name: str) -> str | None:
    """Return nbtensor's name for a function of NumPy or `math`, or None if `njit` does not support it."""
    name = "positive" if name == "conjugate" else scalar_ops.OUR_NAMES.get(name, name)  # all numbers are real
    return name if name in _KNOWN else None


def common_type(*values: Any) -> DType:
    """Return the dtype to which a ufunc promotes these operands."""
    dtypes = [*map(dtype_of, values)]
    return np.result_type(*([x for x in dtypes if x.kind == "f"] or dtypes))


def widened(*values: Any) -> DType:
    """Return the dtype to which an operator promotes these scalars."""
    dtypes = [*map(dtype_of, values)]
    if any(x.kind == "f" for x in dtypes):
        return np.result_type(*dtypes)
    return uint64 if all(x.kind == "u" for x in dtypes) else int64


class Arithmetic:
    """Emits operators and ufuncs: at once on scalars, and as lazy expressions on arrays."""

    def __init__(self, arrays: ArrayBuilder) -> None:
        self.arrays, self.b = arrays, arrays.b

    def operate(self, function: Callable[..., Any], *values: Any) -> Any:
        name = _OPERATORS[function]
        if any(isinstance(x, ARRAYS) for x in values):
            return self.ufunc(name, *values)
        operands, dtype = [*map(number, values)], widened(*values)
        if name.startswith("bitwise") and "shift" not in name and common_type(*values) == bool_:
            dtype = bool_
        elif "shift" in name and dtype.kind != "f":
            dtype = widened(values[0])
        elif name == "pow" and operands[0].dtype.kind == "f" and operands[1].dtype.kind != "f":
            dtype = operands[0].dtype
        elif name == "divide" and dtype.kind != "f":
            dtype = float64
        elif name in ("floor_divide", "remainder") and dtype.kind != "f":
            if dtype == int64 and any(x.dtype == uint64 for x in operands):  # neither type holds both
                dtype = uint64 if all(x.is_nonnegative or x.dtype.kind == "u" for x in operands) else float64
            failure = self.arrays.failure(ZeroDivisionError, "an integer is divided by zero")
            self.b.check(self.b.equal(operands[1], 0), failure)
        return self._scalar(name, dtype, *operands)

    def ufunc(self, name: str, *values: Any) -> Any:
        dtype = common_type(*values)
        if name == "reciprocal" and dtype.kind != "f":
            raise TypeError(f"np.reciprocal needs floats here, not {dtype}; write 1 / x")
        if name == "float_power" or (name in _ON_FLOATS and dtype.kind != "f"):
            dtype = float64
        return self.arrays.mapped(functools.partial(self._scalar, name, dtype), *values)

    def _scalar(self, name: str, dtype: DType, *values: Value) -> Value:
        b = self.b
        if name in ("pow", "float_power"):
            return self._power(dtype, *values)
        if name in _COMPARISONS.values() and {x.dtype for x in values} == {int64, uint64}:
            return b.call(scalar_ops.BY_NAME[name], *values)
        x, *rest = [b.cast(y, bool_ if name in _LOGICAL else dtype) for y in values]
        if name in ("rad2deg", "deg2rad") and not rest:  # with more operands, the op itself raises
            return x * constant(180 / math.pi if name == "rad2deg" else math.pi / 180, dtype)
        if name == "exp2" and not rest:
            return self._power(dtype, constant(2.0), x)
        if name in ("fmax", "fmin"):
            return b.select(
                b.not_equal(x, x), rest[0], (b.maximum if name == "fmax" else b.minimum)(x, *rest)
            )
        if name == "fmod" and dtype.kind == "i":  # the most negative integer has no absolute value
            floored = b.call(scalar_ops.remainder, x, *rest)
            is_opposite = b.not_equal(floored, 0) & b.not_equal(x < 0, floored < 0)
            return b.select(is_opposite, floored - rest[0], floored)
        if name == "fmod":
            size = b.call(scalar_ops.remainder, b.call(scalar_ops.abs, x), b.call(scalar_ops.abs, *rest))
            return b.select(x < 0, b.call(scalar_ops.negative, size), size)
        return b.call(scalar_ops.BY_NAME["abs" if name == "fabs" else name], x, *rest)

    def _power(self, dtype: DType, base: Value, exponent: Value) -> Value:
        """Emit a power. A small constant exponent uses repeated squaring, and 0.5 a square root."""
        b, known = self.b, exponent.constant
        if known is not None and known < 0 and dtype.kind != "f":
            dtype = float64
        if dtype == bool_:
            dtype = int64
        base = b.cast(base, dtype)
        if known is not None and abs(known) <= MAX_SQUARED_EXPONENT and 2 * known % 1 == 0:
            if known < 0:
                return b.call(scalar_ops.reciprocal, self._power(dtype, base, constant(-known)))
            if known <= 1 and known != 0.5:
                return base if known else constant(1, dtype)
            if known % 1 == 0:
                square = b.call(scalar_ops.square, self._power(dtype, base, constant(known // 2)))
                return square * base if known % 2 else square
            if known == 0.5:
                return b.call(scalar_ops.sqrt, base)
        if dtype.kind != "f":
            self.arrays.require(
                exponent >= 0, "an integer cannot be raised to a negative power; convert it with float()"
            )
        return b.call(POW, base, b.cast(exponent, dtype))
