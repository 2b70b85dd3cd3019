"""Bessel functions of a real argument. Their derivatives come from the neighbouring orders."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nbtensor._base.dtypes import float64
from nbtensor._core.primitive import Rule
from nbtensor._core.state import TensorLike
from nbtensor._kernels.scalar import bessel
from nbtensor._ops.arithmetic import sign
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import exp
from nbtensor._ops.selection import where
from nbtensor._ops.special import real_op, scipy_op, unimplemented_rule
from nbtensor._tensor import Tensor

SERIES_RADIUS = 0.1  # within this, five terms of the series of `j1(x) / x` are exact to rounding


def _series(x: Tensor, square_sign: int) -> Tensor:
    """Return `i1(x) / x` near 0, or `j1(x) / x` if `square_sign` is -1, as a series that is smooth at 0."""
    square = x * x * (square_sign / 4)
    return 0.5 + square * (1 / 4 + square * (1 / 24 + square * (1 / 288 + square * (1 / 5760))))


def _over_x(value: Tensor, x: Tensor, series: Tensor) -> Tensor:
    """Return `value / x`, or near 0, where its derivatives would cancel, its `series`."""
    return where(abs(x) < SERIES_RADIUS, series, value / x)


@functools.cache
def _expansion(kind: int, derivative: int) -> Elementwise:
    """Return the op (order, x) for a derivative of `kve` (`kind` 1) or `ive` (`kind` -1) at large x."""
    return real_op(
        "bessel_expansion",
        f"bessel_expansion(x, y, {kind}, {derivative})",
        _order_rule("kve" if kind > 0 else "ive"),
        lambda g, x, y: chain(g, _expansion(kind, derivative + 1)(x, y)),
    )


def _is_far(v: Any, x: Tensor) -> Tensor:
    """Return where `x` is large enough for Hankel's asymptotic expansion of order `v`."""
    return x > bessel.HANKEL_START + 0.5 * v * v


def _scaled_derivative(kind: int, v: Any, x: Tensor, difference: Tensor) -> Tensor:
    """Return the derivative of `kve` (`kind` 1) or `ive` (`kind` -1) at a positive `x`.

    `difference` is its closed form, which cancels for large `x`, where the asymptotic expansion takes over.
    """
    return where(_is_far(v, x), _expansion(kind, 1)(v, x), difference)


def _neighbours(function: Callable[..., Tensor], v: Tensor, x: Tensor, sign: int) -> Tensor:
    """Return half the sum or difference of orders `v - 1` and `v + 1`, which are taken in float64."""
    v = v.astype(float64, copy=False)
    return (function(v - 1, x) + sign * function(v + 1, x)) * 0.5


def _order_rule(name: str) -> Rule:
    return unimplemented_rule(f"{name}: there is no derivative with respect to the order v; detach() it")


_J0 = scipy_op("j0", lambda g, x: -chain(g, j1(x)))


def j0(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the first kind and order 0.

    Examples
    --------
    >>> nbt.special.j0([0.0, 1.0])
    Tensor([1.        , 0.76519769])
    """
    return _J0.unary(x, out)


_J1 = scipy_op("j1", lambda g, x, out: chain(g, j0(x) - _over_x(out, x, _series(x, -1))))


def j1(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the first kind and order 1.

    Examples
    --------
    >>> nbt.special.j1([0.0, 1.0])
    Tensor([0.        , 0.44005059])
    """
    return _J1.unary(x, out)


_Y0 = scipy_op("y0", lambda g, x: -chain(g, y1(x)))


def y0(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the second kind and order 0.

    Examples
    --------
    >>> nbt.special.y0([0.0, 1.0])
    Tensor([      -inf, 0.08825696])
    """
    return _Y0.unary(x, out)


_Y1 = scipy_op("y1", lambda g, x, out: chain(g, y0(x) - out / x))


def y1(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the second kind and order 1.

    Examples
    --------
    >>> nbt.special.y1([0.0, 1.0])
    Tensor([       -inf, -0.78121282])
    """
    return _Y1.unary(x, out)


_I0 = real_op("i0", "bessel_i(x, 0)", lambda g, x: chain(g, i1(x)))


def i0(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the first kind and order 0.

    Examples
    --------
    >>> nbt.special.i0([0.0, 1.0])
    Tensor([1.        , 1.26606588])
    """
    return _I0.unary(x, out)


_I1 = real_op("i1", "bessel_i(x, 1)", lambda g, x, out: chain(g, i0(x) - _over_x(out, x, _series(x, 1))))


def i1(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the first kind and order 1.

    Examples
    --------
    >>> nbt.special.i1([0.0, 1.0])
    Tensor([0.       , 0.5651591])
    """
    return _I1.unary(x, out)


def _i0e_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    return chain(g, sign(x) * _scaled_derivative(-1, 0.0, abs(x), i1e(abs(x)) - out))


_I0E = real_op("i0e", "scaled_bessel_i(x, 0)", _i0e_rule)


def i0e(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(-abs(x)) * i0(x)``, which does not overflow. Its gradient at 0 is 0.

    Examples
    --------
    >>> nbt.special.i0e([0.0, 1000.0])
    Tensor([1.        , 0.01261724])
    """
    return _I0E.unary(x, out)


def _i1e_rule(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    quotient = _over_x(out, x, _series(x, 1) * exp(-abs(x)))
    return chain(g, _scaled_derivative(-1, 1.0, abs(x), i0e(x) - quotient - abs(out)))


_I1E = real_op("i1e", "scaled_bessel_i(x, 1)", _i1e_rule)


def i1e(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(-abs(x)) * i1(x)``, which does not overflow.

    Examples
    --------
    >>> nbt.special.i1e([0.0, 1000.0])
    Tensor([0.        , 0.01261093])
    """
    return _I1E.unary(x, out)


_K0 = real_op("k0", "bessel_k(x, 0)", lambda g, x: -chain(g, k1(x)))


def k0(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the second kind and order 0.

    Examples
    --------
    >>> nbt.special.k0([0.0, 1.0])
    Tensor([       inf, 0.42102444])
    """
    return _K0.unary(x, out)


_K1 = real_op("k1", "bessel_k(x, 1)", lambda g, x, out: -chain(g, k0(x) + out / x))


def k1(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the second kind and order 1.

    Examples
    --------
    >>> nbt.special.k1([0.0, 1.0])
    Tensor([       inf, 0.60190723])
    """
    return _K1.unary(x, out)


_K0E = real_op(
    "k0e",
    "scaled_bessel_k(x, 0)",
    lambda g, x, out: chain(g, _scaled_derivative(1, 0.0, x, out - k1e(x))),
)


def k0e(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(x) * k0(x)``, which does not underflow.

    Examples
    --------
    >>> nbt.special.k0e([1.0, 1000.0])
    Tensor([1.14446308, 0.03962832])
    """
    return _K0E.unary(x, out)


_K1E = real_op(
    "k1e",
    "scaled_bessel_k(x, 1)",
    lambda g, x, out: chain(g, _scaled_derivative(1, 1.0, x, out * (1 - 1 / x) - k0e(x))),
)


def k1e(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(x) * k1(x)``, which does not underflow.

    Examples
    --------
    >>> nbt.special.k1e([1.0, 1000.0])
    Tensor([1.63615349, 0.03964813])
    """
    return _K1E.unary(x, out)


_JV = scipy_op("jv", _order_rule("jv"), lambda g, x, y: chain(g, _neighbours(jv, x, y, -1)))


def jv(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the first kind and order `v`. The order has no gradient.

    Examples
    --------
    >>> nbt.special.jv(2.5, [0.0, 1.0])
    Tensor([0.        , 0.04949681])
    """
    return _JV.binary(v, z, out)


_YV = scipy_op("yv", _order_rule("yv"), lambda g, x, y: chain(g, _neighbours(yv, x, y, -1)))


def yv(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the Bessel function of the second kind and order `v`. The order has no gradient.

    Examples
    --------
    >>> nbt.special.yv(2.5, [1.0, 2.0])
    Tensor([-2.87638786, -0.82822063])
    """
    return _YV.binary(v, z, out)


_IV = scipy_op("iv", _order_rule("iv"), lambda g, x, y: chain(g, _neighbours(iv, x, y, 1)))


def iv(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the first kind and order `v`. The order has no gradient.

    Examples
    --------
    >>> nbt.special.iv(2.5, [0.0, 1.0])
    Tensor([0.        , 0.05709891])
    """
    return _IV.binary(v, z, out)


def _ive_rule(g: Tensor, x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    difference = _neighbours(ive, x, y, 1) - sign(y) * out
    mirror = sign(y) * sign(out)  # a negative argument needs an integer order, so ive is even or odd
    return chain(g, where(_is_far(x, abs(y)), mirror * _expansion(-1, 1)(x, abs(y)), difference))


_IVE = scipy_op("ive", _order_rule("ive"), _ive_rule)


def ive(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(-abs(z)) * iv(v, z)``, which does not overflow.

    Examples
    --------
    >>> nbt.special.ive(2.5, [1.0, 1000.0])
    Tensor([0.02100551, 0.01257785])
    """
    return _IVE.binary(v, z, out)


_KV = scipy_op("kv", _order_rule("kv"), lambda g, x, y: chain(g, -_neighbours(kv, x, y, 1)))


def kv(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the modified Bessel function of the second kind and order `v`. The order has no gradient.

    Examples
    --------
    >>> nbt.special.kv(2.5, [1.0, 2.0])
    Tensor([3.22747953, 0.38979776])
    """
    return _KV.binary(v, z, out)


_KVE = scipy_op(
    "kve",
    _order_rule("kve"),
    lambda g, x, y, out: chain(g, _scaled_derivative(1, x, y, out - _neighbours(kve, x, y, 1))),
)


def kve(v: TensorLike, z: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``exp(z) * kv(v, z)``, which does not underflow.

    Examples
    --------
    >>> nbt.special.kve(2.5, [1.0, 1000.0])
    Tensor([8.77319896, 0.03975229])
    """
    return _KVE.binary(v, z, out)
