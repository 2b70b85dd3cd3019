"""`statistics` by NumPy's loops, for arrays that are too small for a kernel, and for complex ones.

Each function settles all that depends on the dtype and the axes, and gives a function of the array, to be
run under `quiet`. That makes as few calls as it can, since they are most of the cost.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy import asarray

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, DType, float32, float64
from nbtensor._base.shapes import Shape
from nbtensor._kernels.scalar.fold import accumulator

Reducer: TypeAlias = Callable[[Array], Array]

_cached = functools.lru_cache(maxsize=1024)
_sum: Any = np.add.reduce  # the stubs refuse its options by position, which is quicker


@_cached
def total(
    source: DType, axes: Shape, keepdims: bool, dtype: DType, combine: Literal["add", "multiply"] = "add"
) -> Reducer:
    reduce: Any = (np.add if combine == "add" else np.multiply).reduce
    wide = accumulator(dtype)
    if not np.can_cast(source, dtype):
        return lambda x: asarray(reduce(x.astype(dtype), axes, wide, None, keepdims)).astype(dtype)
    if wide == dtype:
        return lambda x: asarray(reduce(x, axes, wide, None, keepdims))
    return lambda x: asarray(reduce(x, axes, wide, None, keepdims)).astype(dtype)


@_cached
def mean(source: DType, axes: Shape, keepdims: bool, dtype: DType) -> Reducer:
    wide = accumulator(dtype)

    def reducer(x: Array) -> Array:
        totals = _sum(x, axes, wide, None, keepdims)
        return asarray(totals / (x.size / (totals.size or 1)), dtype)

    return reducer


@_cached
def variance(source: DType, axes: Shape, keepdims: bool, correction: float, root: bool) -> Reducer:
    dtype = dtypes.averaged(source)

    def reducer(x: Array) -> Array:
        deviations = x.astype(float64)
        totals = _sum(deviations, axes, None, None, len(axes) < x.ndim)
        count = x.size / (totals.size or 1)
        deviations -= totals / count
        deviations *= deviations
        result = _sum(deviations, axes, None, None, keepdims) / (
            count - correction if count > correction else 0.0
        )
        return asarray(np.sqrt(result) if root else result, dtype)

    return reducer


@_cached
def extreme(source: DType, axes: Shape, keepdims: bool, largest: bool) -> Reducer:
    reduce: Any = (np.maximum if largest else np.minimum).reduce
    if dtypes.is_half(source):
        return lambda x: asarray(reduce(x.astype(float32), axes, None, None, keepdims), source)
    return lambda x: asarray(reduce(x, axes, None, None, keepdims))


@_cached
def position_of_extreme(source: DType, axes: Shape, keepdims: bool, largest: bool) -> Reducer:
    """Over one axis or all of them."""
    find: Any = np.ndarray.argmax if largest else np.ndarray.argmin
    axis = axes[0] if len(axes) == 1 else None
    if dtypes.is_half(source):
        return lambda x: asarray(find(x.astype(float32), axis, keepdims=keepdims), np.int64)
    return lambda x: asarray(find(x, axis, keepdims=keepdims), np.int64)


@_cached
def truth(source: DType, axes: Shape, keepdims: bool, every: bool) -> Reducer:
    reduce: Any = (np.logical_and if every else np.logical_or).reduce
    return lambda x: asarray(reduce(x, axes, dtypes.bool_, None, keepdims))
