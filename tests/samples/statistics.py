import warnings

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.reductions import BAD_AXES, NOTHING, SOME, widened
from tests.samples.row import FLOATS, Call, Row, in_float64

METHODS = ("linear", "lower", "higher", "midpoint", "nearest")
BAD_QUANTILES = [
    (ValueError, Call(np.ones(3), 1.5)),
    (ValueError, Call(np.ones(3), np.nan)),
    (ValueError, Call(np.ones(3), 0.5, method="best")),
]


def silent(reference):
    def run(*arguments, **options):
        with warnings.catch_warnings(action="ignore"):
            return reference(*arguments, **options)

    return run


def lines(values, *arguments, **options):
    cases = [((150,), None), ((9, 41), None), ((9, 41), 0), ((9, 41), -1), ((3, 8, 35), 1)]
    return [Call(values(*shape), *arguments, axis=axis, **options) for shape, axis in cases]


def slices(values, *arguments):
    return [*lines(values, *arguments), Call(values(3, 4, 5), *arguments, axis=(0, 2), keepdims=True)]


def gappy(make):
    return slices(make.gappy)


def spreads(make):
    return [*gappy(make), Call(make.gappy(4, 20), axis=1, correction=1)]


def quantiles(values):
    methods = [Call(values(3, 12), [0, 0.33, 1], axis=1, method=method) for method in METHODS]
    return [*slices(values, 0.31), *methods]


def running(make):
    cases = [((0,), 0), ((150,), None), ((5, 41), 0), ((5, 41), -1), ((20, 3), 1), ((2, 3, 600), 1)]
    return [
        *(Call(make(*shape), axis=axis) for shape, axis in cases),
        Call(make(3, 4), axis=1, include_initial=True),
    ]


def differences(make):
    return [
        Call(make(9)),
        Call(make(4, 5), 2, 0),
        Call(make(3), 5),
        Call(make(3, 4), 1, -1, make(3, 2), make()),
    ]


def integrals(make):
    return [
        Call(make(9)),
        Call(make(4, 5), make(4), axis=0),
        Call(make(4, 5), make(4, 5)),
        Call(make(4, 5), dx=0.5),
    ]


def histograms(make):
    labels = abs(make.indices(5, 40))
    return [Call(labels, make(40)), Call(labels, make(40), 9)]


def bincount(x, weights, minlength=0):
    return np.bincount(x, weights, minlength).astype(weights.dtype)


ROWS = [
    Row(nbt.nansum, widened(np.nansum), gappy, SOME, bad=BAD_AXES),
    Row(nbt.nanprod, widened(np.nanprod), gappy, domain=(0.7, 1.3)),
    Row(nbt.nanmean, in_float64(silent(np.nanmean)), gappy, SOME, bad=BAD_AXES),
    Row(nbt.nanvar, in_float64(silent(np.nanvar)), spreads, SOME, bad=BAD_AXES),
    Row(nbt.nanstd, in_float64(silent(np.nanstd)), spreads),
    Row(nbt.nanmax, silent(np.nanmax), gappy, SOME, bad=[NOTHING]),
    Row(nbt.nanmin, silent(np.nanmin), gappy, bad=[NOTHING]),
    Row(nbt.nanargmax, np.nanargmax, lambda make: lines(make.gappy), SOME, 0, [(ValueError, Call([np.nan]))]),
    Row(nbt.nanargmin, np.nanargmin, lambda make: lines(make.gappy), FLOATS, 0, [NOTHING]),
    Row(nbt.median, in_float64(np.median), slices, SOME, bad=BAD_AXES),
    Row(nbt.nanmedian, in_float64(np.nanmedian), gappy),
    Row(nbt.quantile, in_float64(np.quantile), quantiles, SOME, bad=BAD_QUANTILES),
    Row(nbt.nanquantile, in_float64(np.nanquantile), lambda make: quantiles(make.gappy), bad=BAD_QUANTILES),
    Row(
        nbt.cumulative_sum,
        widened(np.cumulative_sum),
        running,
        (*SOME, "uint8", "bool", "complex128"),
        bad=[*BAD_AXES, (ValueError, Call(np.ones((2, 2))))],
    ),
    Row(nbt.cumulative_prod, widened(np.cumulative_prod), running, SOME, domain=(0.7, 1.3), bad=BAD_AXES),
    Row(
        nbt.diff,
        np.diff,
        differences,
        (*SOME, "bool"),
        bad=[(ValueError, Call([1], -1)), (AxisError, Call(1))],
    ),
    Row(nbt.trapezoid, np.trapezoid, integrals, bad=[(ValueError, Call(np.ones(3), np.ones(2)))]),
    Row(nbt.cumsum, widened(np.cumsum), lambda make: [Call(make(3, 4)), Call(make(3, 4), axis=1)], SOME),
    Row(nbt.cumprod, widened(np.cumprod), lambda make: [Call(make(3, 4))], domain=(0.7, 1.3)),
    Row(nbt.nancumsum, widened(np.nancumsum), lambda make: [Call(make.gappy(3, 9), axis=1)]),
    Row(nbt.nancumprod, widened(np.nancumprod), lambda make: [Call(make.gappy(3, 4))], domain=(0.7, 1.3)),
    Row(nbt.count_nonzero, np.count_nonzero, slices, ("int8", "bool"), 0, BAD_AXES),
    Row(
        nbt.bincount,
        bincount,
        histograms,
        bad=[(ValueError, Call([-1])), (TypeError, Call([0.5])), (ValueError, Call([1], [1, 2]))],
    ),
    Row(nbt.bincount, np.bincount, lambda make: [Call(make(99) % 7)], ("uint8", "int64"), 0),
]
