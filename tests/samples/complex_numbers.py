"""The ops that have code or rules of their own for complex numbers."""

import numpy as np

import nbtensor as nbt
from tests.samples.row import Call, Row

UNARY = """
    abs acos acosh asin asinh atan atanh cos cosh exp expm1 log log10 log1p log2 negative reciprocal sign sin
    sinh sqrt square tan tanh
"""


def row(name, calls, reference=None, **options):
    reference = reference or getattr(np, name)
    return Row(getattr(nbt, name), reference, calls, ("complex128",), halves=False, **options)


def one(make):
    return [Call(make(19))]


def two(make):
    return [Call(make(3, 9), make(9))]


def mixed(make):
    return [*two(make), Call(make(9).real.copy(), make(9)), Call(make(9), -2)]


def along(make):
    return [Call(make(3, 9), 1), Call(make(5, 2))]


ROWS = [
    *(row(name, one) for name in UNARY.split()),
    *(row(name, one, order=0) for name in ("isfinite", "isinf", "isnan")),
    row("rsqrt", one, lambda x: x**-0.5),
    row("subtract", two),
    row("equal", two, order=0),
    *(row(name, mixed) for name in ("multiply", "divide", "pow")),
    row("where", lambda make: [Call(make.mask(9), make(9), make(9).real.copy())]),
    *(row(name, along) for name in ("sum", "mean", "prod", "var", "std")),
    row("cumulative_prod", lambda make: [Call(make(5))]),
    Row(nbt.angle, np.angle, lambda make: [*one(make), Call(make(3), True)], ("float64", "complex128")),
]
