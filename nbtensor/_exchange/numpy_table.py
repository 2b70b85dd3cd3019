"""Which of our functions serves each of NumPy's. A lambda has NumPy's parameters, where ours differ.

A call that does not fit what stands here is left to NumPy.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

# The module that gathers all the ops is above this one, and is complete before any tensor reaches NumPy.
nbt: Any = importlib.import_module("nbtensor")

_SAME_UFUNCS = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or
    bitwise_right_shift bitwise_xor cbrt ceil conj copysign cos cosh divide equal exp expm1 floor
    floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor matmul maximum minimum multiply negative
    nextafter not_equal positive pow reciprocal remainder sign signbit sin sinh sqrt square subtract tan
    tanh trunc vecdot
"""
_SAME_FUNCTIONS = """
    all allclose any argmax argmin argsort astype bincount broadcast_arrays broadcast_to concat copy
    count_nonzero cumprod cumsum cumulative_prod cumulative_sum diag diff dot empty_like expand_dims flip
    full_like imag interp isclose isin matrix_transpose max mean median meshgrid min moveaxis nanargmax
    nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanquantile nanstd nansum nanvar
    nonzero ones_like outer pad prod quantile real repeat reshape roll round searchsorted sort squeeze stack
    std sum swapaxes take take_along_axis tensordot tile transpose trapezoid tril triu unique_all
    unique_counts unique_inverse unique_values unstack var zeros_like
"""
_SAME_LINALG = """
    cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_transpose norm qr
    slogdet solve svdvals tensordot trace vecdot vector_norm
"""

SCIPY_UFUNCS = {name: getattr(nbt.special, name) for name in nbt.special.__all__}


def _in_percent(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, q, **rest: function(a, nbt.divide(q, 100), **rest)


def _on_two_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, offset=0, axis1=0, axis2=1: function(
        nbt.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset
    )


def _at_least(ndim: int, x: Any) -> Any:
    x = nbt.asarray(x)
    return x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x


def _hstack(tup: Any) -> Any:
    parts = [_at_least(1, x) for x in tup]
    return nbt.concat(parts, min(1, parts[0].ndim - 1))


TABLE: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): getattr(nbt, name) for name in (_SAME_UFUNCS + _SAME_FUNCTIONS).split()},
    **{getattr(np.linalg, name): getattr(nbt.linalg, name) for name in _SAME_LINALG.split()},
    **{getattr(np.fft, name): getattr(nbt.fft, name) for name in nbt.fft.__all__},
    np.amax: nbt.max,
    np.amin: nbt.min,
    np.append: lambda arr, values, axis=None: nbt.concat([arr, values], axis),
    np.atleast_1d: lambda a: _at_least(1, a),
    np.atleast_2d: lambda a: _at_least(2, a),
    np.clip: lambda a, a_min=None, a_max=None, **rest: nbt.clip(a, **{"min": a_min, "max": a_max, **rest}),
    np.column_stack: lambda tup: nbt.concat(
        [x if np.ndim(x) > 1 else nbt.reshape(x, (-1, 1)) for x in tup], 1
    ),
    np.cross: lambda a, b: nbt.linalg.cross(a, b),
    np.diagonal: _on_two_axes(nbt.linalg.diagonal),
    np.einsum: nbt.einsum,
    np.hstack: _hstack,
    np.linalg.pinv: lambda a, *, rtol=1e-15: nbt.linalg.pinv(a, rtol=rtol),
    np.ndim: lambda a: a.ndim,
    np.nanpercentile: _in_percent(nbt.nanquantile),
    np.percentile: _in_percent(nbt.quantile),
    np.linalg.outer: lambda x1, x2, /: nbt.outer(nbt.reshape(x1, len(x1)), nbt.reshape(x2, len(x2))),
    np.linalg.svd: lambda a, full_matrices=True, compute_uv=True: (
        nbt.linalg.svd(a, full_matrices) if compute_uv else nbt.linalg.svdvals(a)
    ),
    np.ravel: lambda a: nbt.reshape(a, -1, copy=not a._array.flags.c_contiguous),
    np.rint: nbt.round,
    np.result_type: nbt.result_type,
    np.shape: lambda a: a.shape,
    np.size: lambda a: a.size,
    np.split: lambda *arguments, **options: list(nbt.split(*arguments, **options)),
    np.trace: _on_two_axes(nbt.linalg.trace),
    np.vstack: lambda tup: nbt.concat([_at_least(2, x) for x in tup]),
    np.where: lambda condition, *choices: (
        nbt.where(condition, *choices) if choices else nbt.nonzero(condition)
    ),
}
