"""Reductions, and the softmax family."""

import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import EVERY, FLOATS, Call, Row, in_float64, narrowest_float

BAD_AXES = [(AxisError, Call(np.ones((2, 3)), axis=2)), (TypeError, Call(np.ones((2, 3)), axis=1.0))]
REPEATED_AXIS = (ValueError, Call(np.ones((2, 3)), axis=(1, -1)))
EMPTY_AXIS = (ValueError, Call(np.ones((0, 4)), axis=0))


def one_axis_calls(make, **options):
    """Reduce over one axis or over all, with short and long slices that are contiguous or strided."""
    cases = [
        ((), None),
        ((150,), 0),
        ((5, 41), None),
        ((5, 41), 0),
        ((5, 41), -1),
        ((70, 3), 0),
        ((70, 3), 1),
        ((3, 4, 35), 1),
        ((0, 4), 1),
    ]
    return [Call(make(*shape), axis=axis, **options) for shape, axis in cases]


def axes_calls(make, **options):
    """The calls over one axis, and then tuples of axes."""
    several = [Call(make(3, 4, 35), axis=axes, **options) for axes in [(0, 2), (-1, 1), ()]]
    return [*one_axis_calls(make, **options), *several]


def reduction_calls(make, **options):
    """The calls that suit most reductions: every form of `axis`, and `keepdims`."""
    return [*axes_calls(make, **options), Call(make(3, 4, 5), axis=1, keepdims=True, **options)]


def argmax_calls(make):
    return [*one_axis_calls(make), Call(make(3, 700), axis=1, keepdims=True), Call(make(3, 4), keepdims=True)]


def sum_calls(make):
    return [
        *reduction_calls(make),
        Call(make(0, 4), axis=0),
        Call(make(3, 5), axis=0, dtype="complex128" if make.dtype.kind == "c" else "float64"),
    ]


def variance_calls(make):
    return [*reduction_calls(make), Call(make(4, 9), axis=1, correction=1), Call(make(9), ddof=2)]


def truth_calls(make):
    """Random numbers are seldom zero, so more calls have a zero in one place, and in all places but one."""
    is_odd_one = np.arange(5 * 41).reshape(5, 41) == 163
    patterns = [is_odd_one.astype(make.dtype), (~is_odd_one).astype(make.dtype)]
    return [*reduction_calls(make), *(Call(x, axis=axis) for x in patterns for axis in (None, 0, 1))]


def accumulated_in_float64(reference):
    """Wrap a sum or a product to accumulate float32 in float64. Other dtypes follow NumPy's rules."""

    def run(x, dtype=None, **options):
        if x.dtype == np.float32:
            return np.asarray(reference(x.astype(float), **options)).astype(dtype or x.dtype)
        return reference(x, dtype=dtype, **options)

    return run


def logsumexp(x, axis, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))


def log_softmax(x, axis):
    return x - logsumexp(x, axis, keepdims=True) if x.size else x


def masked_row(name, **options):
    """Return a row for the `where` option. The mask is a positional argument, so that it becomes a tensor."""

    def in_library(library):
        function = getattr(library, name)

        def reduced(x, mask):
            return function(x, 1, where=mask, **options)

        reduced.__name__ = f"masked_{name}"
        return reduced

    return Row(
        in_library(nbt),
        in_library(np),
        lambda make: [Call(make(3, 12), make.mask(12))],
        ("float64",),
        halves=False,
    )


DTYPES = (*FLOATS, "int8")
ROWS = [
    Row(
        nbt.sum,
        accumulated_in_float64(np.sum),
        sum_calls,
        (*EVERY, "complex128"),
        bad=[*BAD_AXES, REPEATED_AXIS],
    ),
    Row(nbt.prod, accumulated_in_float64(np.prod), sum_calls, DTYPES, domain=(0.7, 1.3), bad=BAD_AXES),
    Row(nbt.mean, in_float64(np.mean), reduction_calls, (*DTYPES, "bool"), bad=BAD_AXES),
    Row(nbt.var, in_float64(np.var), variance_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.std, in_float64(np.std), variance_calls, bad=BAD_AXES),
    Row(nbt.max, np.max, reduction_calls, EVERY, bad=[*BAD_AXES, EMPTY_AXIS]),
    Row(nbt.min, np.min, reduction_calls, EVERY, bad=[EMPTY_AXIS]),
    Row(
        nbt.argmax,
        np.argmax,
        argmax_calls,
        EVERY,
        order=0,
        bad=[EMPTY_AXIS, (TypeError, Call(np.ones((2, 2)), axis=(0, 1)))],
    ),
    Row(nbt.argmin, np.argmin, argmax_calls, (*FLOATS, "uint8"), order=0, bad=[EMPTY_AXIS]),
    Row(nbt.any, np.any, truth_calls, ("float32", "bool"), order=0, bad=BAD_AXES),
    Row(nbt.all, np.all, truth_calls, ("int8", "bool"), order=0, bad=BAD_AXES),
    Row(nbt.softmax, in_float64(softmax, narrowest_float), axes_calls, DTYPES, bad=BAD_AXES),
    Row(nbt.log_softmax, in_float64(log_softmax), axes_calls, bad=BAD_AXES),
    Row(nbt.logsumexp, in_float64(logsumexp), reduction_calls, bad=BAD_AXES),
    masked_row("sum", initial=2),
    masked_row("max", initial=0.5),
    masked_row("std", ddof=1),
]
