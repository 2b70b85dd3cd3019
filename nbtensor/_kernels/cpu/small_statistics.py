"""Reductions by NumPy's loops, for arrays that are too small for a kernel, and for complex ones.

Each function works out everything that depends on the dtype and the axes, and returns a reducer: a function
of the array, to be run under `quiet`. A reducer makes as few calls as it can, since they dominate its cost.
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
_sum: Any = np.add.reduce  # options are quicker to pass by position, which NumPy's stubs refuse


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
def mean(source: DType, axes: Shape, keepdims: bool) -> Reducer:
    dtype = dtypes.averaged(source)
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
        degrees_of_freedom = count - correction if count > correction else 0.0
        result = _sum(deviations, axes, None, None, keepdims) / degrees_of_freedom
        return asarray(np.sqrt(result) if root else result, dtype)

    return reducer


@_cached
def extreme(source: DType, axes: Shape, keepdims: bool, largest: bool) -> Reducer:
    reduce: Any = (np.maximum if largest else np.minimum).reduce
    if dtypes.is_half(source):
        return lambda x: asarray(reduce(x.astype(float32), axes, None, None, keepdims), source)
    return lambda x: asarray(reduce(x, axes, None, None, keepdims))


@_cached
def argmax(source: DType, axes: Shape, keepdims: bool, largest: bool) -> Reducer:
    """Return a reducer for argmax, or argmin unless `largest`, over one axis or all of them."""
    find: Any = np.ndarray.argmax if largest else np.ndarray.argmin
    axis = axes[0] if len(axes) == 1 else None
    if dtypes.is_half(source):
        return lambda x: asarray(find(x.astype(float32), axis, keepdims=keepdims), np.int64)
    return lambda x: asarray(find(x, axis, keepdims=keepdims), np.int64)


@_cached
def truth(source: DType, axes: Shape, keepdims: bool, every: bool) -> Reducer:
    reduce: Any = (np.logical_and if every else np.logical_or).reduce
    return lambda x: asarray(reduce(x, axes, dtypes.bool_, None, keepdims))


@_cached
def nansum(source: DType, axes: Shape, keepdims: bool) -> Reducer:
    return lambda x: asarray(np.nansum(x.astype(float64), axes, keepdims=keepdims), source)


@_cached
def nanmean(source: DType, axes: Shape, keepdims: bool) -> Reducer:
    def reducer(x: Array) -> Array:
        counts = _sum(~np.isnan(x), axes, None, None, keepdims)
        return asarray(np.nansum(x.astype(float64), axes, keepdims=keepdims) / counts, source)

    return reducer


@_cached
def nanvar(source: DType, axes: Shape, keepdims: bool, correction: float, root: bool) -> Reducer:
    def reducer(x: Array) -> Array:
        wide, present = x.astype(float64), ~np.isnan(x)
        counts = _sum(present, axes, None, None, True)
        deviations = wide - np.nansum(wide, axes, keepdims=True) / counts
        squares = np.sum(np.square(deviations), axes, keepdims=True, where=present)
        result = squares / np.where(counts > correction, counts - correction, np.nan)
        result = asarray(np.sqrt(result) if root else result, source)
        return result if keepdims else result.squeeze(axes)

    return reducer


@_cached
def nanmax(source: DType, axes: Shape, keepdims: bool, largest: bool) -> Reducer:
    """Return a reducer for nanmax, or nanmin unless `largest`."""
    reduce: Any = (np.fmax if largest else np.fmin).reduce
    working = dtypes.computed(source)
    return lambda x: asarray(reduce(x.astype(working, copy=False), axes, None, None, keepdims), source)
