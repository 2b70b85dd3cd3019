import numpy as np
from numpy.exceptions import AxisError

import nbtensor as nbt
from tests.samples.row import EVERY, FLOATS, Call, Row, in_float64, narrowest_float

BAD_AXES = [(AxisError, Call(np.ones((2, 3)), axis=2)), (TypeError, Call(np.ones((2, 3)), axis=1.0))]
REPEATED = (ValueError, Call(np.ones((2, 3)), axis=(1, -1)))
NOTHING = (ValueError, Call(np.ones((0, 4)), axis=0))


def one_axis(make, **options):
    cases = [
        ((), None),
        ((150,), 0),
        ((5, 41), None),
        ((5, 41), 0),
        ((5, 41), -1),
        ((70, 3), 0),
        ((70, 3), 1),
    ]
    calls = [
        Call(make(*shape), axis=axis, **options) for shape, axis in [*cases, ((3, 4, 35), 1), ((0, 4), 1)]
    ]
    return calls


def any_axes(make, **options):
    several = [Call(make(3, 4, 35), axis=axes, **options) for axes in [(0, 2), (-1, 1), ()]]
    return [*one_axis(make, **options), *several]


def kept(make, **options):
    return [*any_axes(make, **options), Call(make(3, 4, 5), axis=1, keepdims=True, **options)]


def positions(make):
    return [*one_axis(make), Call(make(3, 700), axis=1, keepdims=True), Call(make(3, 4), keepdims=True)]


def totals(make):
    return [
        *kept(make),
        Call(make(0, 4), axis=0),
        Call(make(3, 5), axis=0, dtype="complex128" if make.dtype.kind == "c" else "float64"),
    ]


def moments(make):
    return [*kept(make), Call(make(4, 9), axis=1, correction=1), Call(make(9), ddof=2)]


def widened(reference):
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


def masked(name, **options):
    """A row for `where`, with the mask as an operand, so that it is a tensor too."""

    def over(module):
        function = getattr(module, name)

        def reduced(x, mask):
            return function(x, 1, where=mask, **options)

        reduced.__name__ = f"masked_{name}"
        return reduced

    return Row(
        over(nbt), over(np), lambda make: [Call(make(3, 12), make.mask(12))], ("float64",), halves=False
    )


SOME = (*FLOATS, "int8")
ROWS = [
    Row(nbt.sum, widened(np.sum), totals, (*EVERY, "complex128"), bad=[*BAD_AXES, REPEATED]),
    Row(nbt.prod, widened(np.prod), totals, SOME, domain=(0.7, 1.3), bad=BAD_AXES),
    Row(nbt.mean, in_float64(np.mean), kept, (*SOME, "bool"), bad=BAD_AXES),
    Row(nbt.var, in_float64(np.var), moments, SOME, bad=BAD_AXES),
    Row(nbt.std, in_float64(np.std), moments, bad=BAD_AXES),
    Row(nbt.max, np.max, kept, EVERY, bad=[*BAD_AXES, NOTHING]),
    Row(nbt.min, np.min, kept, EVERY, bad=[NOTHING]),
    Row(
        nbt.argmax, np.argmax, positions, EVERY, 0, [NOTHING, (TypeError, Call(np.ones((2, 2)), axis=(0, 1)))]
    ),
    Row(nbt.argmin, np.argmin, positions, (*FLOATS, "uint8"), 0, [NOTHING]),
    Row(nbt.any, np.any, kept, ("float32", "bool"), 0, BAD_AXES),
    Row(nbt.all, np.all, kept, ("int8", "bool"), 0, BAD_AXES),
    Row(nbt.softmax, in_float64(softmax, narrowest_float), any_axes, SOME, bad=BAD_AXES),
    Row(nbt.log_softmax, in_float64(log_softmax), any_axes, bad=BAD_AXES),
    Row(nbt.logsumexp, in_float64(logsumexp), kept, bad=BAD_AXES),
    masked("sum", initial=2),
    masked("max", initial=0.5),
    masked("std", ddof=1),
]
