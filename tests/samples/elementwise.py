"""Elementwise ops. Most need one line: `float_unary` if the result is a float, or `unary` or `binary`."""

import numpy as np
import scipy.special

import nbtensor as nbt
from tests.samples.row import (
    EVERY,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    Call,
    Row,
    in_float64,
    narrowest_float,
)

POSITIVE, UNIT = (0.2, 3), (-0.9, 0.9)
BITS = (*INTEGERS, "bool")
SPECIAL_VALUES = [0.0, -0.0, 1.5, -1.5, np.inf, -np.inf, np.nan]
MISMATCH = (ValueError, Call(np.ones(2, int), np.ones(3, int)))
ON_COMPLEX = (TypeError, Call(1j))
ON_FLOATS = (TypeError, Call(np.ones(2), np.ones(2)))


def unary_calls(make):
    """A scalar, an empty array, a length that leaves a partial SIMD vector, and several axes."""
    return [Call(make(*shape)) for shape in [(), (0, 3), (131,), (3, 4, 5)]]


def binary_calls(make):
    """Pairs of shapes that broadcast, and a Python number on either side."""
    pairs = [((), ()), ((0, 3), (3,)), ((131,), (131,)), ((3, 1, 70), (4, 1)), ((40, 3), (3,))]
    scalars = [Call(make(9), 3), Call(2, make(9))] if make.dtype.kind != "b" else []
    return [*(Call(make(*a), make(*b)) for a, b in pairs), *scalars]


def unary(function, reference, dtypes=FLOATS, **options):
    """Return the row of a unary op whose result has the dtype that `reference` gives."""
    return Row(function, reference, unary_calls, dtypes, **options)


def float_unary(function, reference, dtypes=FLOATS, **options):
    """Return the row of a unary op that gives floats. Its `reference` computes in float64, and is rounded."""
    return unary(function, in_float64(reference, narrowest_float), dtypes, **options)


def binary(function, reference, dtypes=FLOATS, bad=(), **options):
    """Return the row of a binary op, which must also refuse shapes that do not broadcast."""
    return Row(function, reference, binary_calls, dtypes, bad=(MISMATCH, *bad), **options)


def comparison(function, reference, dtypes=FLOATS):
    """Random floats are never equal or zero, so one more call has rounded values, and NaN."""

    def calls(make):
        x, y = (make.with_nans(131) for _ in range(2))
        return [*binary_calls(make), Call(_rounded(x), _rounded(y))]

    return Row(function, reference, calls, dtypes, order=0, bad=[MISMATCH])


def predicate(function, reference, dtypes=FLOATS):
    """Random floats are finite and nonzero, so one more call has the special values."""

    def calls(make):
        if make.dtype.kind not in "fV":
            return unary_calls(make)
        return [*unary_calls(make), Call(np.resize(SPECIAL_VALUES, 131).astype(make.dtype))]

    return Row(function, reference, calls, dtypes, order=0)


def _rounded(x):
    return x if x.dtype.kind in "biu" else np.rint(x)


def pow_calls(make):
    exponents = (0, 1, 2, 0.5, -1, 1.7) if make.dtype.kind == "f" else (0, 2)
    return [*binary_calls(make), *(Call(make(9), y) for y in exponents)]


def where_calls(make):
    return [
        Call(make.mask(3, 1), make(3, 70), make(70)),
        Call(make.mask(9), make(9), 1),
        Call(True, make(2), make(2)),
    ]


def clip_calls(make):
    return [
        Call(make(3, 70), make(70), make(3, 1)),
        Call(make(9), 0, 1),
        Call(make(9), max=1),
        Call(make(9), min=1),
    ]


def floats_only(ufunc):
    """Wrap a rounding function so that it returns integers as they are."""
    return lambda x: ufunc(x) if x.dtype.kind == "f" else x


ROWS = [
    binary(nbt.add, np.add, EVERY, bad=[(OverflowError, Call(np.ones(2, np.uint8), 300))]),
    binary(nbt.subtract, np.subtract, NUMBERS, bad=[(TypeError, Call(np.ones(2, bool), np.ones(2, bool)))]),
    binary(nbt.multiply, np.multiply, (*EVERY, "complex64")),
    binary(nbt.divide, np.divide, (*FLOATS, "int64"), domain=POSITIVE),
    binary(nbt.floor_divide, np.floor_divide, NUMBERS),
    binary(nbt.remainder, np.remainder, NUMBERS),
    Row(nbt.pow, np.power, pow_calls, NUMBERS, domain=POSITIVE, bad=[(ValueError, Call(np.arange(3), -1))]),
    unary(nbt.negative, np.negative, NUMBERS, bad=[(TypeError, Call(np.ones(2, bool)))]),
    unary(nbt.positive, np.positive, ("float64",)),
    unary(nbt.abs, np.abs, EVERY),
    unary(nbt.sign, np.sign, NUMBERS),
    unary(nbt.square, np.square, (*FLOATS, "int8")),
    float_unary(nbt.sqrt, np.sqrt, (*FLOATS, "uint8"), domain=POSITIVE),
    float_unary(nbt.reciprocal, np.reciprocal, (*FLOATS, "int64"), domain=POSITIVE),
    unary(nbt.floor, floats_only(np.floor), (*FLOATS, "int8")),
    unary(nbt.ceil, floats_only(np.ceil)),
    unary(nbt.trunc, floats_only(np.trunc)),
    unary(nbt.round, floats_only(np.rint)),
    float_unary(nbt.exp, np.exp, (*FLOATS, "int8", "int64"), bad=[(TypeError, Call("one"))]),
    float_unary(nbt.expm1, np.expm1),
    float_unary(nbt.log, np.log, domain=POSITIVE),
    float_unary(nbt.log1p, np.log1p, domain=POSITIVE),
    float_unary(nbt.log2, np.log2, domain=POSITIVE),
    float_unary(nbt.log10, np.log10, domain=POSITIVE),
    binary(nbt.logaddexp, np.logaddexp),
    float_unary(nbt.sigmoid, scipy.special.expit),
    float_unary(nbt.tanh, np.tanh),
    float_unary(nbt.sinh, np.sinh),
    float_unary(nbt.cosh, np.cosh),
    float_unary(nbt.erf, scipy.special.erf),
    float_unary(nbt.sin, np.sin),
    float_unary(nbt.cos, np.cos),
    float_unary(nbt.tan, np.tan, domain=UNIT),
    float_unary(nbt.asin, np.arcsin, domain=UNIT),
    float_unary(nbt.acos, np.arccos, domain=UNIT),
    float_unary(nbt.atan, np.arctan),
    binary(nbt.atan2, np.arctan2),
    binary(nbt.hypot, np.hypot),
    float_unary(nbt.asinh, np.arcsinh),
    float_unary(nbt.acosh, np.arccosh, domain=(1.2, 4)),
    float_unary(nbt.atanh, np.arctanh, domain=UNIT),
    float_unary(nbt.cbrt, np.cbrt),
    float_unary(nbt.rsqrt, lambda x: x**-0.5, domain=POSITIVE),
    float_unary(nbt.softplus, lambda x: np.logaddexp(x, 0), bad=[ON_COMPLEX]),
    float_unary(nbt.erfc, scipy.special.erfc, bad=[ON_COMPLEX]),
    float_unary(nbt.lgamma, scipy.special.gammaln, domain=POSITIVE),
    float_unary(nbt.digamma, scipy.special.psi, domain=POSITIVE, bad=[ON_COMPLEX]),
    predicate(nbt.signbit, np.signbit),
    binary(nbt.copysign, np.copysign),
    binary(nbt.nextafter, np.nextafter, (*FLOATS, "float16"), halves=False),
    unary(nbt.conj, np.conj, INEXACT),
    unary(nbt.real, np.real, INEXACT),
    unary(nbt.imag, np.imag, ("complex128",)),
    unary(nbt.imag, np.imag, order=0),
    comparison(nbt.isclose, np.isclose, (*INEXACT, "int8")),
    Row(
        nbt.allclose,
        np.allclose,
        lambda make: [Call(x := make(9), x + gap, 0, 0.1) for gap in (0.05, 0.2)],
        order=0,
    ),
    comparison(nbt.equal, np.equal, EVERY),
    comparison(nbt.not_equal, np.not_equal),
    comparison(nbt.less, np.less, EVERY),
    comparison(nbt.less_equal, np.less_equal),
    comparison(nbt.greater, np.greater),
    comparison(nbt.greater_equal, np.greater_equal),
    predicate(nbt.isnan, np.isnan, (*FLOATS, "int8")),
    predicate(nbt.isinf, np.isinf, (*FLOATS, "int8")),
    predicate(nbt.isfinite, np.isfinite, (*FLOATS, "int8")),
    comparison(nbt.logical_and, np.logical_and, ("bool", "float32", "int8")),
    binary(nbt.logical_or, np.logical_or, ("bool",), order=0),
    binary(nbt.logical_xor, np.logical_xor, ("bool",), order=0),
    predicate(nbt.logical_not, np.logical_not, ("bool", "float32")),
    binary(nbt.bitwise_and, np.bitwise_and, BITS, order=0, bad=[ON_FLOATS]),
    binary(nbt.bitwise_or, np.bitwise_or, ("int8", "bool"), order=0),
    binary(nbt.bitwise_xor, np.bitwise_xor, ("uint8", "bool"), order=0),
    unary(nbt.bitwise_invert, np.invert, BITS, order=0),
    binary(nbt.bitwise_left_shift, np.left_shift, INTEGERS, order=0, bad=[ON_FLOATS]),
    binary(nbt.bitwise_right_shift, np.right_shift, INTEGERS, order=0),
    binary(nbt.maximum, np.maximum, EVERY),
    binary(nbt.minimum, np.minimum, (*FLOATS, "uint8")),
    unary(nbt.relu, lambda x: np.maximum(x, 0), (*FLOATS, "int8")),
    Row(
        nbt.where,
        np.where,
        where_calls,
        (*FLOATS, "int8"),
        bad=[(ValueError, Call(np.ones(2), np.ones(3), 0))],
    ),
    Row(nbt.clip, np.clip, clip_calls, (*FLOATS, "uint8"), bad=[(ValueError, Call(np.ones(2), np.ones(3)))]),
]
