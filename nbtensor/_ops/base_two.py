"""Powers of two, and the mantissa and exponent of a float."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType, OperandType
from nbtensor._core.state import TensorLike, as_tensor
from nbtensor._ops.chain import chain
from nbtensor._ops.elementwise import Elementwise
from nbtensor._ops.exponential import sigmoid
from nbtensor._ops.signatures import real_floating, ufunc_signature

if TYPE_CHECKING:
    from nbtensor._tensor import Tensor

LN2 = math.log(2)

_EXP2 = Elementwise(
    "exp2", "like(x, 2) ** x", np.exp2, lambda g, out: chain(g, out * LN2), scalar_call=True, numpy_first=True
)


def exp2(x: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return 2 to the power of each element.

    Examples
    --------
    >>> nbt.exp2([-1.0, 10.0])
    Tensor([5.000e-01, 1.024e+03])
    """
    return _EXP2.unary(x, out)


_LOGADDEXP2 = Elementwise(
    "logaddexp2",
    f"select(x == y, x + like(x, 1), maximum(x, y) + log1p(like(x, 2) ** -abs(x - y)) * like(x, {1 / LN2}))",
    np.logaddexp2,
    lambda g, x, y: chain(g, sigmoid((x - y) * LN2)),
    lambda g, x, y: chain(g, sigmoid((y - x) * LN2)),
    scalar_call=True,
    numpy_first=True,
)


def logaddexp2(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``log2(2**x + 2**y)``, without overflow.

    Examples
    --------
    >>> nbt.logaddexp2([2000.0], [2000.0])
    Tensor([2001.])
    """
    return _LOGADDEXP2.binary(x, y, out)


def _ldexp_expression() -> str:
    """Return code for `x * 2**y` with three normal factors. The largest is last, so only it can round."""
    factors, rest = "", "y"
    for _ in range(3):
        part = f"minimum(maximum({rest}, for_width(x, (-126, -1022))), for_width(x, (127, 1023)))"
        factors = f" * from_bits(x, ({part} + for_width(x, (127, 1023))) << for_width(x, (23, 52))){factors}"
        rest = f"{rest} - {part}"
    return f"x{factors}"


def _ldexp_signature(number: OperandType, exponent: OperandType) -> list[DType]:
    dtype = ufunc_signature(np.ldexp, dtypes.float64 if isinstance(number, type) else number, exponent)[-1]
    return [dtype, dtypes.int64, dtype]


_LDEXP = Elementwise(
    "ldexp",
    _ldexp_expression(),
    np.ldexp,
    lambda g, y: ldexp(g, y),
    None,
    signature=_ldexp_signature,
    numpy_first=True,
)


def ldexp(x: TensorLike, y: TensorLike, /, *, out: Tensor | None = None) -> Tensor:
    """Return ``x * 2**y`` for integers `y`, even where the power alone would overflow.

    Examples
    --------
    >>> nbt.ldexp([0.75, 1.0], [2, -1])
    Tensor([3. , 0.5])
    """
    return _LDEXP.binary(x, y, out)


def _exponent_signature(kind: OperandType) -> list[DType]:
    """Compute in float64, where the subnormals of narrower floats are normal numbers."""
    real_floating(kind)
    return [dtypes.float64, dtypes.int32]


_EXPONENT = Elementwise(
    "frexp",
    "select((x == 0) | ~(abs(x) < math.inf), 0,"
    f" select(abs(x) < 1, (to_bits(abs(x) * {2.0**64}) >> 52) - 64, to_bits(abs(x)) >> 52) - 1022)",
    lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0),
    signature=_exponent_signature,
    numpy_first=True,
)


def frexp(x: TensorLike, /) -> tuple[Tensor, Tensor]:
    """Return the mantissa, of magnitude from 0.5 up to 1, and the exponent, from which `ldexp` makes `x`.

    Examples
    --------
    >>> nbt.frexp([3.0, 0.0])
    (Tensor([0.75, 0.  ]), Tensor([2, 0], dtype=int32))
    """
    exponent = _EXPONENT.unary(x := as_tensor(x, "frexp"))
    return ldexp(x, -exponent), exponent
