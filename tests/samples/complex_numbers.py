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


def unary_calls(make):
    return [Call(make(19))]


def non_finite_calls(make):
    """Every pairing of a finite, an infinite and a NaN part."""
    parts = (1.5, np.inf, -np.inf, np.nan)
    return [*unary_calls(make), Call(np.array([complex(a, b) for a in parts for b in parts], make.dtype))]


def equality_calls(make):
    """Rounded values, so that some pairs are equal, and others are equal in only one part."""
    return [*binary_calls(make), Call(make(131).round(), make(131).round())]


def binary_calls(make):
    return [Call(make(3, 9), make(9))]


def mixed_calls(make):
    """Complex operands, and then a real array or a Python number beside a complex one."""
    return [*binary_calls(make), Call(make(9).real.copy(), make(9)), Call(make(9), -2)]


def reduction_calls(make):
    return [Call(make(3, 9), 1), Call(make(5, 2))]


ROWS = [
    *(row(name, unary_calls) for name in UNARY.split()),
    *(row(name, non_finite_calls, order=0) for name in ("isfinite", "isinf", "isnan")),
    row("rsqrt", unary_calls, lambda x: x**-0.5),
    row("subtract", binary_calls),
    row("equal", equality_calls, order=0),
    *(row(name, mixed_calls) for name in ("multiply", "divide", "pow")),
    row("where", lambda make: [Call(make.mask(9), make(9), make(9).real.copy())]),
    *(row(name, reduction_calls) for name in ("sum", "mean", "prod", "var", "std")),
    row("cumulative_prod", lambda make: [Call(make(5))]),
    Row(
        nbt.angle, np.angle, lambda make: [*unary_calls(make), Call(make(3), True)], ("float64", "complex128")
    ),
]
