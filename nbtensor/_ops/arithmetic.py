"""Broadcasting arithmetic. Integers wrap, floats follow IEEE 754, and nothing warns."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._core.apply import check, raiser
from nbtensor._core.grad_mode import is_recording
from nbtensor._core.state import TensorLike, TensorState, as_tensor, is_tracked
from nbtensor._ops.chain import chain, chain_over, flat
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import log
from nbtensor._ops.selection import where
from nbtensor._ops.signatures import floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


ADD = Elementwise(
    "add", "x + y", np.add, lambda g: g, lambda g: g, takes_complex=True, cheap=True, operator=operator.add
)


def add(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x + y``.

    Examples
    --------
    >>> nbt.add([[1], [2]], [10, 20])
    Tensor([[11, 21],
            [12, 22]])
    """
    return ADD.binary(x, y, out)


SUBTRACT = Elementwise(
    "subtract",
    "x - y",
    np.subtract,
    lambda g: g,
    lambda g: -g,
    takes_complex=True,
    cheap=True,
    operator=operator.sub,
)


def subtract(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x - y``.

    Examples
    --------
    >>> nbt.subtract([5, 7], 2)
    Tensor([3, 5])
    """
    return SUBTRACT.binary(x, y, out)


MULTIPLY = Elementwise(
    "multiply",
    "x * y",
    np.multiply,
    lambda g, y: chain(g, y),
    lambda g, x: chain(g, x),
    takes_complex=True,
    cheap=True,
    operator=operator.mul,
)


def multiply(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x * y``.

    Examples
    --------
    >>> nbt.multiply([1, 2], 1.5)
    Tensor([1.5, 3. ])
    """
    return MULTIPLY.binary(x, y, out)


DIVIDE = Elementwise(
    "divide",
    "x / y",
    np.divide,
    lambda g, y: chain_over(g, y),
    lambda g, y, out: -chain(g, out / y),
    takes_complex=True,
    cheap=True,
    operator=operator.truediv,
    on_numbers="never",
)


def divide(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x / y``, as floats.

    Examples
    --------
    >>> nbt.divide([1, 3], [2, 0])
    Tensor([0.5, inf])
    """
    return DIVIDE.binary(x, y, out)


FLOOR_DIVIDE = Elementwise("floor_divide", "floor_divmod(x, y)[0]", np.floor_divide, flat, flat, cheap=True)


def floor_divide(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x // y``, rounded down. Integer division by zero gives 0.

    Examples
    --------
    >>> nbt.floor_divide([7, -7, 7], [2, 2, 0])
    Tensor([ 3, -4,  0])
    """
    return FLOOR_DIVIDE.binary(x, y, out)


REMAINDER = Elementwise(
    "remainder",
    "floor_divmod(x, y)[1]",
    np.remainder,
    lambda g: g,
    lambda g, x, y: -chain(g, x // y),
    cheap=True,
)


def remainder(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x % y``, which has the sign of `y`.

    Examples
    --------
    >>> nbt.remainder([7, -7], 3)
    Tensor([1, 2])
    """
    return REMAINDER.binary(x, y, out)


def _exponent_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """At base 0 the derivative is 0 for exponents from 0 up. Taking log(1) keeps higher orders finite."""
    base = where((x == 0) & (abs(out) <= 1), 1, x.astype(g.dtype))
    return chain(g, chain(out, log(base)))


POW = Elementwise(
    "pow",
    {"f": "x**y", "c": "complex_pow(x, y)", "": "integer_power(x, y)"},
    np.power,
    lambda g, x, y: chain(g, chain(y, x ** (y.astype(g.dtype) - 1))),
    _exponent_rule,
    scalar_call=True,
)


def pow(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x ** y``. An integer to a negative integer power raises ValueError.

    Examples
    --------
    >>> nbt.pow([2, 3], 3)
    Tensor([ 8, 27])
    """
    base = x if isinstance(x, TensorState) or type(x) in dtypes.WEAK else as_tensor(x, "pow")
    if isinstance(base, TensorState) and base.dtype.kind in "fVc":
        is_common = out is None and type(y) in (int, float) and y in _POWERS
        return _POWERS[y](base) if is_common else POW.binary(x, y, out)
    (base, exponent), loop = POW.bind((base, y))
    if loop.program.dtype.kind == "i" and exponent.size:
        message = "pow: integers cannot be raised to negative integer powers; convert to a float type"
        check((exponent.min() if exponent.ndim else exponent) < 0, raiser(ValueError, message))
    return POW(x, y, out=out)


_NEGATIVE = Elementwise(
    "negative", "-x", np.negative, lambda g: -g, takes_complex=True, cheap=True, memory_bound=True
)


def negative(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``-x``.

    Examples
    --------
    >>> nbt.negative([1, -2])
    Tensor([-1,  2])
    """
    return _NEGATIVE.unary(x, out)


_POSITIVE = Elementwise("positive", "x", np.positive, lambda g: g, takes_complex=True)


def positive(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``+x``, a copy.

    Examples
    --------
    >>> nbt.positive([1, -2])
    Tensor([ 1, -2])
    """
    return _POSITIVE.unary(x, out)


_ABS = Elementwise(
    "abs",
    {"b u": "x", "": "abs(x)"},
    np.absolute,
    lambda g, x: chain(g, sign(x.conj() if x.dtype.kind == "c" else x)),
    takes_complex=True,
    cheap=True,
    memory_bound=True,
    on_numbers="any",
)


def abs(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the absolute value of each element. The gradient at 0 is 0.

    Examples
    --------
    >>> nbt.abs([-1.5, 2.0])
    Tensor([1.5, 2. ])
    """
    return _ABS.unary(x, out)


_SIGN = Elementwise(
    "sign",
    {"u": "x != 0", "c": "complex_sign(x)", "": "sign(x)"},
    np.sign,
    flat,
    cheap=True,
    on_numbers="any",
)


def sign(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return -1, 0 or 1 by the sign of each element, and NaN for NaN. A complex one gives ``x / abs(x)``.

    Examples
    --------
    >>> nbt.sign([-3.0, 0.0, 2.0])
    Tensor([-1.,  0.,  1.])
    """
    if isinstance(x, TensorState) and x.dtype.kind == "c" and is_recording() and is_tracked(x):
        magnitude = abs(x)  # sign is not holomorphic, so the op's own rule cannot give this derivative
        return where((magnitude > 0) & (magnitude < np.inf), x / magnitude, _SIGN(x), out=out)
    return _SIGN.unary(x, out)


_SQUARE = Elementwise(
    "square",
    "x * x",
    np.square,
    lambda g, x: chain(g, x + x),
    takes_complex=True,
    cheap=True,
    memory_bound=True,
    on_numbers="any",
)


def square(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x * x``.

    Examples
    --------
    >>> nbt.square([-3, 4])
    Tensor([ 9, 16])
    """
    return _SQUARE.unary(x, out)


_SQRT = Elementwise(
    "sqrt",
    {"c": "complex_sqrt(x)", "": "math.sqrt(x)"},
    np.sqrt,
    lambda g, out: chain_over(g, out + out),
    cheap=True,
)


def sqrt(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the square root, which is NaN for negative numbers.

    Examples
    --------
    >>> nbt.sqrt([4.0, 9.0])
    Tensor([2., 3.])
    """
    return _SQRT.unary(x, out)


_RSQRT = Elementwise(
    "rsqrt",
    {"c": "like(x, 1) / complex_sqrt(x)", "": "like(x, 1) / math.sqrt(x)"},
    lambda x: 1 / np.sqrt(x),
    lambda g, x, out: -chain(g, out / x / 2),
    signature=floating,
)


def rsqrt(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``1 / sqrt(x)``.

    Examples
    --------
    >>> nbt.rsqrt([4.0, 0.0])
    Tensor([0.5, inf])
    """
    return _RSQRT.unary(x, out)


_CBRT = Elementwise(
    "cbrt", "cbrt(x)", np.cbrt, lambda g, out: chain_over(g, 3 * out * out), unvectorized="math.cbrt(x)"
)


def cbrt(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the real cube root, which has the sign of `x`.

    Examples
    --------
    >>> nbt.cbrt([27.0, -8.0])
    Tensor([ 3., -2.])
    """
    return _CBRT.unary(x, out)


_RECIPROCAL = Elementwise(
    "reciprocal",
    "like(x, 1) / x",
    lambda x: 1 / x,
    lambda g, out: -chain(g, out * out),
    signature=floating,
    takes_complex=True,
    cheap=True,
    on_numbers="never",
)


def reciprocal(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``1 / x``. Unlike in NumPy, integers give floats.

    Examples
    --------
    >>> nbt.reciprocal([2, 4])
    Tensor([0.5 , 0.25])
    """
    return _RECIPROCAL.unary(x, out)


# Common exponents, which have faster ops than the general power.
_POWERS: dict[object, Callable[[TensorLike], Tensor]] = {
    1: positive,
    2: square,
    3: lambda x: square(x) * x,
    0.5: sqrt,
    -1: reciprocal,
}
