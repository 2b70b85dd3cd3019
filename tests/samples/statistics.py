"""Reductions that skip NaN, quantiles, cumulative ops, differences and counts."""

import warnings

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.reductions import BAD_AXES, DTYPES, EMPTY_AXIS, accumulated_in_float64
from tests.samples.row import FLOATS, Call, Row, in_float64

METHODS = ("linear", "lower", "higher", "midpoint", "nearest")
BAD_QUANTILES = [
    (ValueError, Call(np.ones(3), 1.5)),
    (ValueError, Call(np.ones(3), np.nan)),
    (ValueError, Call(np.ones(3), 0.5, method="best")),
]


def without_warnings(reference):
    def run(*arguments, **options):
        with warnings.catch_warnings(action="ignore"):
            return reference(*arguments, **options)

    return run


def one_axis_calls(make, *arguments, **options):
    cases = [((150,), None), ((9, 41), None), ((9, 41), 0), ((9, 41), -1), ((3, 8, 35), 1)]
    return [Call(make(*shape), *arguments, axis=axis, **options) for shape, axis in cases]


def axes_calls(make, *arguments):
    return [*one_axis_calls(make, *arguments), Call(make(3, 4, 5), *arguments, axis=(0, 2), keepdims=True)]


def nan_calls(make):
    return axes_calls(make.with_nans)


def nanvar_calls(make):
    return [*nan_calls(make), Call(make.with_nans(4, 20), axis=1, correction=1)]


def quantile_calls(make):
    methods = [Call(make(3, 12), [0, 0.33, 1], axis=1, method=method) for method in METHODS]
    return [*axes_calls(make, 0.31), *methods]


def cumulative_calls(make):
    cases = [((0,), 0), ((150,), None), ((5, 41), 0), ((5, 41), -1), ((20, 3), 1), ((2, 3, 600), 1)]
    return [
        *(Call(make(*shape), axis=axis) for shape, axis in cases),
        Call(make(3, 4), axis=1, include_initial=True),
    ]


def diff_calls(make):
    return [
        Call(make(9)),
        Call(make(4, 5), 2, 0),
        Call(make(3), 5),
        Call(make(3, 4), 1, -1, make(3, 2), make()),
    ]


def trapezoid_calls(make):
    return [
        Call(make(9)),
        Call(make(4, 5), make(4), axis=0),
        Call(make(4, 5), make(4, 5)),
        Call(make(4, 5), dx=0.5),
    ]


def bincount_calls(make):
    labels = abs(make.indices(5, 40))
    return [Call(labels, make(40)), Call(labels, make(40), 9)]


def bincount(x, weights, minlength=0):
    return np.bincount(x, weights, minlength).astype(weights.dtype)


ROWS = [
    Row(nbt.nansum, accumulated_in_float64(np.nansum), nan_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.nanprod, accumulated_in_float64(np.nanprod), nan_calls, domain=(0.7, 1.3)),
    Row(nbt.nanmean, in_float64(without_warnings(np.nanmean)), nan_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.nanvar, in_float64(without_warnings(np.nanvar)), nanvar_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.nanstd, in_float64(without_warnings(np.nanstd)), nanvar_calls),
    Row(nbt.nanmax, without_warnings(np.nanmax), nan_calls, DTYPES, bad=[EMPTY_AXIS]),
    Row(nbt.nanmin, without_warnings(np.nanmin), nan_calls, bad=[EMPTY_AXIS]),
    Row(
        nbt.nanargmax,
        np.nanargmax,
        lambda make: one_axis_calls(make.with_nans),
        DTYPES,
        order=0,
        bad=[(ValueError, Call([np.nan]))],
    ),
    Row(
        nbt.nanargmin,
        np.nanargmin,
        lambda make: one_axis_calls(make.with_nans),
        FLOATS,
        order=0,
        bad=[EMPTY_AXIS],
    ),
    Row(nbt.median, in_float64(np.median), axes_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.nanmedian, in_float64(np.nanmedian), nan_calls),
    Row(nbt.quantile, in_float64(np.quantile), quantile_calls, DTYPES, bad=BAD_QUANTILES),
    Row(
        nbt.nanquantile,
        in_float64(np.nanquantile),
        lambda make: quantile_calls(make.with_nans),
        bad=BAD_QUANTILES,
    ),
    Row(
        nbt.cumulative_sum,
        accumulated_in_float64(np.cumulative_sum),
        cumulative_calls,
        (*DTYPES, "uint8", "bool", "complex128"),
        bad=[*BAD_AXES, (ValueError, Call(np.ones((2, 2))))],
    ),
    Row(
        nbt.cumulative_prod,
        accumulated_in_float64(np.cumulative_prod),
        cumulative_calls,
        DTYPES,
        domain=(0.7, 1.3),
        bad=BAD_AXES,
    ),
    Row(
        nbt.diff,
        np.diff,
        diff_calls,
        (*DTYPES, "bool"),
        bad=[(ValueError, Call([1], -1)), (AxisError, Call(1))],
    ),
    Row(nbt.trapezoid, np.trapezoid, trapezoid_calls, bad=[(ValueError, Call(np.ones(3), np.ones(2)))]),
    Row(
        nbt.cumsum,
        accumulated_in_float64(np.cumsum),
        lambda make: [Call(make(3, 4)), Call(make(3, 4), axis=1)],
        DTYPES,
    ),
    Row(nbt.cumprod, accumulated_in_float64(np.cumprod), lambda make: [Call(make(3, 4))], domain=(0.7, 1.3)),
    Row(
        nbt.nancumsum, accumulated_in_float64(np.nancumsum), lambda make: [Call(make.with_nans(3, 9), axis=1)]
    ),
    Row(
        nbt.nancumprod,
        accumulated_in_float64(np.nancumprod),
        lambda make: [Call(make.with_nans(3, 4))],
        domain=(0.7, 1.3),
    ),
    Row(nbt.count_nonzero, np.count_nonzero, axes_calls, ("int8", "bool"), order=0, bad=BAD_AXES),
    Row(
        nbt.bincount,
        bincount,
        bincount_calls,
        bad=[(ValueError, Call([-1])), (TypeError, Call([0.5])), (ValueError, Call([1], [1, 2]))],
    ),
    Row(nbt.bincount, np.bincount, lambda make: [Call(make(99) % 7)], ("uint8", "int64"), order=0),
]
