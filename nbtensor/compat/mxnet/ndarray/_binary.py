"""Functions of several arrays that have one dtype.

The result keeps that dtype, and a number is cast to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes
from nbtensor.compat.mxnet._state import operator, same_dtype


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor], broadcasts: bool = True) -> Any:
    def run(lhs: Any, rhs: Any) -> Tensor:
        x, y = same_dtype(name, lhs, rhs)
        if not broadcasts and x.shape != y.shape:
            raise ValueError(f"{name}: the shapes {x.shape} and {y.shape} must be equal")
        return function(x, y).astype(x.dtype, copy=False)

    run.__doc__ = f"Return {name} of each pair of elements, in their own dtype."
    return operator(run, name=name)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """Integer quotients are truncated toward zero."""
    if dtypes.is_float(x.dtype):
        return x / y
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0)))


def _power(x: Tensor, y: Tensor) -> Tensor:
    if dtypes.is_float(x.dtype):
        return x**y
    return nbt.where(y < 0, (x.astype(nbt.float64) ** y).astype(x.dtype), x ** y.clip(0))


add = broadcast_add = _binary("add", nbt.add)
subtract = broadcast_sub = _binary("subtract", nbt.subtract)
multiply = broadcast_mul = _binary("multiply", nbt.multiply)
divide = broadcast_div = _binary("divide", _divide)
modulo = broadcast_mod = _binary("modulo", lambda x, y: nbt.where(y == 0, 0, x % y))
power = broadcast_power = _binary("power", _power)
maximum = broadcast_maximum = _binary("maximum", lambda x, y: nbt.where((x >= y) | (x != x), x, y))
minimum = broadcast_minimum = _binary("minimum", lambda x, y: nbt.where((x <= y) | (x != x), x, y))
hypot = broadcast_hypot = _binary("hypot", nbt.hypot)
equal = broadcast_equal = _binary("equal", nbt.equal)
not_equal = broadcast_not_equal = _binary("not_equal", nbt.not_equal)
greater = broadcast_greater = _binary("greater", nbt.greater)
greater_equal = broadcast_greater_equal = _binary("greater_equal", nbt.greater_equal)
lesser = broadcast_lesser = _binary("lesser", nbt.less)
lesser_equal = broadcast_lesser_equal = _binary("lesser_equal", nbt.less_equal)
logical_and = broadcast_logical_and = _binary("logical_and", nbt.logical_and)
logical_or = broadcast_logical_or = _binary("logical_or", nbt.logical_or)
logical_xor = broadcast_logical_xor = _binary("logical_xor", nbt.logical_xor)
broadcast_plus, broadcast_minus, true_divide = add, subtract, divide
elemwise_add = _binary("elemwise_add", nbt.add, False)
elemwise_sub = _binary("elemwise_sub", nbt.subtract, False)
elemwise_mul = _binary("elemwise_mul", nbt.multiply, False)
elemwise_div = _binary("elemwise_div", _divide, False)


@operator
def add_n(*args: Tensor) -> Tensor:
    """Return the sum of arrays of one shape."""
    first, *rest = same_dtype("add_n", *args)
    if any(x.shape != first.shape for x in rest):
        raise ValueError(f"add_n: the shapes {[x.shape for x in args]} must be equal")
    return sum(rest, first)


ElementWiseSum = add_n


@operator
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return `x` where `condition` is not zero, and else `y`. A vector chooses whole rows."""
    x, y = same_dtype("where", x, y)
    if x.shape != y.shape or condition.shape not in (x.shape, x.shape[:1]):
        raise ValueError(
            "where: needs x and y of one shape, and a condition of that shape or of its first axis, "
            f"not x {x.shape}, y {y.shape} and condition {condition.shape}"
        )
    return nbt.where(condition.reshape(*condition.shape, *[1] * (x.ndim - condition.ndim)), x, y)


@operator
def dot(lhs: Tensor, rhs: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Contract the last axis of `lhs` with the first of `rhs`. A transposed operand uses its opposite end."""
    x, y = _floats("dot", lhs, rhs)
    return nbt.tensordot(x, y, ([0 if transpose_a else -1], [-1 if transpose_b else 0]))


@operator
def batch_dot(lhs: Tensor, rhs: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """Return the products of two stacks of matrices."""
    x, y = _floats("batch_dot", lhs, rhs)
    if x.ndim < 3 or x.shape[:-2] != y.shape[:-2]:
        raise ValueError(f"batch_dot: needs two stacks of equally many matrices, not {x.shape} and {y.shape}")
    return (x.mT if transpose_a else x) @ (y.mT if transpose_b else y)


def _floats(op: str, *values: Tensor) -> list[Tensor]:
    if not all(dtypes.is_float(x.dtype) for x in same_dtype(op, *values)):
        raise TypeError(f"{op}: needs floats, not {values[0].dtype}")
    return list(values)
