"""Comparisons and tests, which give bool. Integers compare exactly, whatever their types."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.elementwise import Elementwise

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


def _comparison(name: str, symbol: str, ufunc: np.ufunc, compare: Callable[[Any, Any], Any]) -> Elementwise:
    return Elementwise(
        name,
        {"mixed": f"compare_mixed(x, y) {symbol} 0", "": f"x {symbol} y"},
        ufunc,
        takes_complex=symbol in ("==", "!="),
        cheap=True,
        operator=compare,
    )


def _compare(op: Elementwise, x: Any, y: Any, out: Tensor | None) -> Tensor:
    try:
        return op.binary(x, y, out)
    except OverflowError:  # a Python integer beyond the other dtype's range compares as infinity does
        if type(x) is int and type(y) is int:
            return op(x > y, x < y, out=out)
        if type(y) is int:
            return op(as_tensor(x, op.name), math.inf if y > 0 else -math.inf, out=out)
        return op(math.inf if x > 0 else -math.inf, as_tensor(y, op.name), out=out)


EQUAL = _comparison("equal", "==", np.equal, operator.eq)


def equal(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x == y`` for each element.

    Examples
    --------
    >>> nbt.equal([1, 2, 3], 2)
    Tensor([False,  True, False])
    """
    return _compare(EQUAL, x, y, out)


NOT_EQUAL = _comparison("not_equal", "!=", np.not_equal, operator.ne)


def not_equal(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x != y`` for each element.

    Examples
    --------
    >>> nbt.not_equal([1, 2, 3], 2)
    Tensor([ True, False,  True])
    """
    return _compare(NOT_EQUAL, x, y, out)


LESS = _comparison("less", "<", np.less, operator.lt)


def less(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x < y`` for each element.

    Examples
    --------
    >>> nbt.less([1, 2, 3], 2)
    Tensor([ True, False, False])
    """
    return _compare(LESS, x, y, out)


LESS_EQUAL = _comparison("less_equal", "<=", np.less_equal, operator.le)


def less_equal(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x <= y`` for each element.

    Examples
    --------
    >>> nbt.less_equal([1, 2, 3], 2)
    Tensor([ True,  True, False])
    """
    return _compare(LESS_EQUAL, x, y, out)


GREATER = _comparison("greater", ">", np.greater, operator.gt)


def greater(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x > y`` for each element.

    Examples
    --------
    >>> nbt.greater([1, 2, 3], 2)
    Tensor([False, False,  True])
    """
    return _compare(GREATER, x, y, out)


GREATER_EQUAL = _comparison("greater_equal", ">=", np.greater_equal, operator.ge)


def greater_equal(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x >= y`` for each element.

    Examples
    --------
    >>> nbt.greater_equal([1, 2, 3], 2)
    Tensor([False,  True,  True])
    """
    return _compare(GREATER_EQUAL, x, y, out)


_ISNAN = Elementwise("isnan", "x != x", np.isnan, takes_complex=True, cheap=True, on_numbers="float")


def isnan(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where `x` is NaN.

    Examples
    --------
    >>> nbt.isnan([1.0, nbt.inf, nbt.nan])
    Tensor([False, False,  True])
    """
    return _ISNAN.unary(x, out)


_ISINF = Elementwise(
    "isinf",
    {
        "f": "abs(x) == like(x, math.inf)",
        "c": "(abs(x.real) == math.inf) | (abs(x.imag) == math.inf)",
        "": "False",
    },
    np.isinf,
    cheap=True,
    on_numbers="float",
)


def isinf(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where `x` is infinite.

    Examples
    --------
    >>> nbt.isinf([1.0, nbt.inf, nbt.nan])
    Tensor([False,  True, False])
    """
    return _ISINF.unary(x, out)


_ISFINITE = Elementwise(
    "isfinite",
    {
        "f": "abs(x) < like(x, math.inf)",
        "c": "(abs(x.real) < math.inf) & (abs(x.imag) < math.inf)",
        "": "True",
    },
    np.isfinite,
    cheap=True,
    on_numbers="float",
)


def isfinite(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where `x` is neither infinite nor NaN.

    Examples
    --------
    >>> nbt.isfinite([1.0, nbt.inf, nbt.nan])
    Tensor([ True, False, False])
    """
    return _ISFINITE.unary(x, out)


def _close(x: Array, y: Array, rtol: Array, atol: Array) -> Array:
    is_near = np.abs(x - y) <= (atol + rtol * np.abs(y)).real
    return (x == y) | (is_near & np.isfinite(x) & np.isfinite(y))


_CLOSE = "(x == y) | (abs(x - y) <= {} * abs(y)) & (abs(x) < math.inf) & (abs(y) < math.inf)"
_ISCLOSE = Elementwise(
    "isclose",
    {"c": _CLOSE.format("w.real + z.real"), "": _CLOSE.format("w + z")},
    _close,
    signature=lambda *kinds: [dtypes.averaged(dtypes.promoted(*kinds[:2]))] * 4 + [dtypes.bool_],
)


def isclose(
    x: TensorLike, y: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return where ``abs(x - y) <= atol + rtol * abs(y)``. An infinity is close only to itself.

    Examples
    --------
    >>> nbt.isclose([1.0, 1.1, nbt.nan], [1.000001, 1.0, nbt.nan], equal_nan=True)
    Tensor([ True, False,  True])
    """
    close = _ISCLOSE(x, y, rtol, atol)
    if not equal_nan:
        return close
    return close | (isnan(x).to(close.device) & isnan(y).to(close.device))


def allclose(
    x: TensorLike, y: TensorLike, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Return whether all of `isclose` is true.

    Examples
    --------
    >>> nbt.allclose([1.0, 2.0], [1.0, 2.000001])
    True
    """
    return bool(isclose(x, y, rtol, atol, equal_nan).all())
