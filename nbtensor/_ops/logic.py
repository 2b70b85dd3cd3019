"""Logical ops, for which anything but zero is true, and bitwise ops on integers and bools."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base.dtypes import DType, OperandType, bool_
from nbtensor._core.state import TensorLike
from nbtensor._ops.elementwise import Elementwise

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _boolean_signature(*kinds: OperandType) -> list[DType]:
    return [bool_] * (len(kinds) + 1)


_LOGICAL_AND = Elementwise("logical_and", "x & y", np.logical_and, signature=_boolean_signature, cheap=True)


def logical_and(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where both are true.

    Examples
    --------
    >>> nbt.logical_and([True, True, False], [True, False, False])
    Tensor([ True, False, False])
    """
    return _LOGICAL_AND.binary(x, y, out)


_LOGICAL_OR = Elementwise("logical_or", "x | y", np.logical_or, signature=_boolean_signature, cheap=True)


def logical_or(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where either is true.

    Examples
    --------
    >>> nbt.logical_or([True, True, False], [True, False, False])
    Tensor([ True,  True, False])
    """
    return _LOGICAL_OR.binary(x, y, out)


_LOGICAL_XOR = Elementwise("logical_xor", "x ^ y", np.logical_xor, signature=_boolean_signature, cheap=True)


def logical_xor(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where exactly one is true.

    Examples
    --------
    >>> nbt.logical_xor([True, True, False], [True, False, False])
    Tensor([False,  True, False])
    """
    return _LOGICAL_XOR.binary(x, y, out)


_LOGICAL_NOT = Elementwise("logical_not", "not x", np.logical_not, signature=_boolean_signature, cheap=True)


def logical_not(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where `x` is false.

    Examples
    --------
    >>> nbt.logical_not([0, 2])
    Tensor([ True, False])
    """
    return _LOGICAL_NOT.unary(x, out)


BITWISE_AND = Elementwise("bitwise_and", "x & y", np.bitwise_and, cheap=True, operator=operator.and_)


def bitwise_and(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x & y``.

    Examples
    --------
    >>> nbt.bitwise_and([12], 10)
    Tensor([8])
    """
    return BITWISE_AND.binary(x, y, out)


BITWISE_OR = Elementwise("bitwise_or", "x | y", np.bitwise_or, cheap=True, operator=operator.or_)


def bitwise_or(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x | y``.

    Examples
    --------
    >>> nbt.bitwise_or([12], 10)
    Tensor([14])
    """
    return BITWISE_OR.binary(x, y, out)


BITWISE_XOR = Elementwise("bitwise_xor", "x ^ y", np.bitwise_xor, cheap=True, operator=operator.xor)


def bitwise_xor(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x ^ y``.

    Examples
    --------
    >>> nbt.bitwise_xor([12], 10)
    Tensor([6])
    """
    return BITWISE_XOR.binary(x, y, out)


_BITWISE_INVERT = Elementwise(
    "bitwise_invert", {"b": "not x", "": "~x"}, np.invert, cheap=True, memory_bound=True
)


def bitwise_invert(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``~x``.

    Examples
    --------
    >>> nbt.bitwise_invert([0, 5])
    Tensor([-1, -6])
    """
    return _BITWISE_INVERT.unary(x, out)


BITWISE_LEFT_SHIFT = Elementwise(
    "bitwise_left_shift", "shift_left(x, y)", np.left_shift, cheap=True, operator=operator.lshift
)


def bitwise_left_shift(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x << y``. Shifting by the type's width or more gives 0.

    Examples
    --------
    >>> nbt.bitwise_left_shift(1, [3, 64])
    Tensor([8, 0])
    """
    return BITWISE_LEFT_SHIFT.binary(x, y, out)


BITWISE_RIGHT_SHIFT = Elementwise(
    "bitwise_right_shift", "shift_right(x, y)", np.right_shift, cheap=True, operator=operator.rshift
)


def bitwise_right_shift(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x >> y``, which keeps the sign.

    Examples
    --------
    >>> nbt.bitwise_right_shift([16, -16], 2)
    Tensor([ 4, -4])
    """
    return BITWISE_RIGHT_SHIFT.binary(x, y, out)
