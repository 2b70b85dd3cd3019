"""The parts of a number: its sign, its neighbouring floats, and its real and imaginary parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, OperandType
from nbtensor._core.apply import apply
from nbtensor._core.primitive import Primitive
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.arithmetic import sign
from nbtensor._ops.chain import chain, flat
from nbtensor._ops.creation import zeros_like
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.selection import where
from nbtensor._ops.signatures import common, floating, real_floating

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor


_SIGNBIT = Elementwise("signbit", "to_bits(x) < 0", np.signbit)


def signbit(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return where the sign bit is set, as it is for -0.0.

    Examples
    --------
    >>> nbt.signbit([-1.0, -0.0, 0.0])
    Tensor([ True,  True, False])
    """
    return _SIGNBIT.unary(x, out)


_COPYSIGN = Elementwise(
    "copysign",
    "math.copysign(x, y)",
    np.copysign,
    lambda g, x, out: chain(g, sign(x) * sign(out)),
    flat,
    cheap=True,
)


def copysign(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the magnitude of `x` with the sign of `y`.

    Examples
    --------
    >>> nbt.copysign([1.0, -2.0], -0.0)
    Tensor([-1., -2.])
    """
    return _COPYSIGN.binary(x, y, out)


_NEXTAFTER = Elementwise("nextafter", None, np.nextafter, lambda g: g, flat, widens=False)


def nextafter(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the float next to `x` in the direction of `y`.

    Examples
    --------
    >>> nbt.nextafter(0.0, [1.0, -1.0])
    Tensor([ 5.e-324, -5.e-324])
    """
    return _NEXTAFTER(x, y, out=out)


_CONJ = Elementwise(
    "conj",
    {"c": "complex(x.real, -x.imag)", "": "x"},
    lambda x: np.conjugate(x).astype(x.dtype, copy=False),
    lambda g: conj(g),
    signature=common,
)


def conj(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return the complex conjugate.

    Examples
    --------
    >>> nbt.conj([1 + 2j])
    Tensor([1.-2.j])
    """
    return _CONJ.unary(x, out)


def conjugated(x: Tensor) -> Tensor:
    """Return `conj(x)`, or `x` itself with no copy if it is real."""
    return conj(x) if x.dtype.kind == "c" else x


def _complex_from_parts(x: Array, y: Array) -> Array:
    out = np.empty(np.broadcast_shapes(x.shape, y.shape), np.result_type(x, 1j))
    out.real, out.imag = x, y
    return out


def _complex_signature(*kinds: OperandType) -> list[DType]:
    dtype = dtypes.computed(real_floating(*kinds)[0])
    return [dtype, dtype, np.result_type(dtype, 1j)]


# `x + 1j * y`, except that an infinite `y` makes no NaN.
from_parts = Elementwise(
    "complex",
    "complex(x, y)",
    _complex_from_parts,
    lambda g: g,
    lambda g: g * 1j,
    signature=_complex_signature,
).binary


def _angle_signature(kind: OperandType) -> list[DType]:
    return [dtype := floating(kind)[0], dtypes.real_of(dtype)]


_ANGLE = Elementwise(
    "angle",
    {"c": "math.atan2(x.imag, x.real)", "": "math.atan2(like(x, 0), x)"},
    np.angle,
    lambda g, x: chain(g, where(x == 0, 0, -1j / x)) if x.dtype.kind == "c" else flat(g),
    signature=_angle_signature,
    on_numbers="never",
    numpy_first=True,
)


def angle(x: TensorLike, /, deg: bool = False) -> Tensor:
    """Return the angle from the positive real axis, in radians or with `deg` in degrees.

    The gradient at 0 is 0.

    Examples
    --------
    >>> nbt.angle([1j, -1, 1 - 1j], deg=True)
    Tensor([ 90., 180., -45.])
    """
    return _ANGLE.unary(x) * (180 / np.pi) if deg else _ANGLE.unary(x)


_REAL = Primitive("real", lambda _, x: x.real, lambda g: g, view=True)
_IMAG = Primitive("imag", lambda _, x: x.imag, lambda g: g * -1j, view=True)


def real(x: TensorLike, /) -> Tensor:
    """Return a view of the real part.

    Examples
    --------
    >>> nbt.real([1 + 2j])
    Tensor([1.])
    """
    return apply(_REAL, as_tensor(x, "real"))


def imag(x: TensorLike, /) -> Tensor:
    """Return a view of the imaginary part, or zeros for a real tensor.

    Examples
    --------
    >>> nbt.imag([1 + 2j])
    Tensor([2.])
    """
    x = as_tensor(x, "imag")
    return apply(_IMAG, x) if x.dtype.kind == "c" else zeros_like(x)
