"""Functions of one array, which keep its dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor import Tensor
from nbtensor._base import dtypes
from nbtensor.compat.mxnet._state import operator, same_dtype


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> Any:
    def run(data: Tensor) -> Tensor:
        return function(data).astype(data.dtype, copy=False)

    run.__doc__ = f"Return {name} of each element, in the array's own dtype."
    return operator(run, name=name)


def _half_away(x: Tensor) -> Tensor:
    whole = nbt.trunc(x)
    return nbt.where(nbt.abs(x - whole) >= 0.5, whole + nbt.sign(x), whole)


def _half_down(x: Tensor) -> Tensor:
    whole = nbt.floor(x)
    return nbt.where(x - whole > 0.5, whole + 1, whole)


abs = _unary("abs", nbt.abs)
negative = _unary("negative", nbt.negative)
square = _unary("square", nbt.square)
relu = _unary("relu", nbt.relu)
floor = _unary("floor", nbt.floor)
ceil = _unary("ceil", nbt.ceil)
trunc = _unary("trunc", nbt.trunc)
fix = _unary("fix", nbt.trunc)
sqrt = _unary("sqrt", nbt.sqrt)
rsqrt = _unary("rsqrt", nbt.rsqrt)
cbrt = _unary("cbrt", nbt.cbrt)
reciprocal = _unary("reciprocal", nbt.reciprocal)
exp = _unary("exp", nbt.exp)
expm1 = _unary("expm1", nbt.expm1)
log = _unary("log", nbt.log)
log1p = _unary("log1p", nbt.log1p)
log2 = _unary("log2", nbt.log2)
log10 = _unary("log10", nbt.log10)
sin = _unary("sin", nbt.sin)
cos = _unary("cos", nbt.cos)
tan = _unary("tan", nbt.tan)
sinh = _unary("sinh", nbt.sinh)
cosh = _unary("cosh", nbt.cosh)
tanh = _unary("tanh", nbt.tanh)
sigmoid = _unary("sigmoid", nbt.sigmoid)
erf = _unary("erf", nbt.erf)
arcsin = _unary("arcsin", nbt.asin)
arccos = _unary("arccos", nbt.acos)
arctan = _unary("arctan", nbt.atan)
arcsinh = _unary("arcsinh", nbt.asinh)
arccosh = _unary("arccosh", nbt.acosh)
arctanh = _unary("arctanh", nbt.atanh)
gammaln = _unary("gammaln", nbt.lgamma)
rcbrt = _unary("rcbrt", lambda x: 1 / nbt.cbrt(x))
degrees = _unary("degrees", lambda x: x * (180 / math.pi))
radians = _unary("radians", lambda x: x * (math.pi / 180))
softsign = _unary("softsign", lambda x: x / (1 + nbt.abs(x)))
sign = _unary("sign", lambda x: nbt.where(x != x, 0, nbt.sign(x)))
round = _unary("round", _half_away)
rint = _unary("rint", _half_down)
logical_not = _unary("logical_not", nbt.logical_not)
isnan = _unary("isnan", nbt.isnan)
isinf = _unary("isinf", nbt.isinf)
isfinite = _unary("isfinite", nbt.isfinite)
zeros_like = _unary("zeros_like", nbt.zeros_like)
ones_like = _unary("ones_like", nbt.ones_like)
identity = _unary("identity", nbt.copy)
stop_gradient = _unary("stop_gradient", Tensor.detach)


@functools.partial(operator, casts=True)
def cast(data: Tensor, dtype: Any) -> Tensor:
    """Return a copy as `dtype`."""
    return data.astype(dtype)


@operator
def clip(data: Tensor, a_min: float, a_max: float) -> Tensor:
    """Return `data` clipped to the range from `a_min` to `a_max`."""
    return nbt.clip(*same_dtype("clip", data, a_min, a_max))


@operator
def softmax(data: Tensor, axis: int = -1, temperature: float | None = None) -> Tensor:
    """Return the softmax of ``data / temperature``."""
    return nbt.softmax(_divided_by_temperature(data, temperature), axis)


@operator
def log_softmax(data: Tensor, axis: int = -1, temperature: float | None = None) -> Tensor:
    """Return the logarithm of `softmax`."""
    return nbt.log_softmax(_divided_by_temperature(data, temperature), axis)


@operator
def softmin(data: Tensor, axis: int = -1, temperature: float | None = None) -> Tensor:
    """Return `softmax` of ``-data``."""
    return nbt.softmax(-_divided_by_temperature(data, temperature), axis)


def _divided_by_temperature(x: Tensor, temperature: float | None) -> Tensor:
    if not dtypes.is_float(x.dtype):
        raise TypeError(f"softmax: needs floats, not {x.dtype}")
    return x if temperature is None else x / float(temperature)
