"""The recipes of normalization layers: `(x - mean) / sqrt(variance + eps) * weight + bias`.

Means and variances are float64, and so is each value until it has been scaled. Without `centred`, as in RMS
norm, the mean is 0. Every fold takes the size of a group as its parameter.
"""

from __future__ import annotations

import functools

from nbtensor._base.dtypes import DType, float64
from nbtensor._kernels.scalar.fold import Fold, summing
from nbtensor._kernels.scalar.program import Program, formula, named_formula
from nbtensor._kernels.scalar.recipe import Recipe, Stage

# The numbers of these among a recipe's operands. Only the gradient has the last two.
X, EPS, MEAN, VARIANCE, INVERSE, SHIFT, SLOPE = 0, 3, 4, 5, 6, 7, 8
STANDARD = "like(x, (x - mean) * inverse)"  # the standardized value
INVERSE_OF = formula("1 / math.sqrt(x + y)", (float64, float64), float64)


def affine(dtype: DType) -> Program:
    """Return the program for the result, from x, the mean, the inverse deviation, the weight and the bias."""
    return _formula_with_moments(f"{STANDARD} * weight + bias", dtype, dtype, weight=dtype, bias=dtype)


@functools.cache
def forward(dtype: DType, centred: bool) -> Recipe:
    """Return the recipe whose inputs are x, the weight, the bias and eps. It keeps mean and variance."""
    return Recipe(_moments(dtype, centred), Stage(affine(dtype), (X, MEAN, INVERSE, 1, 2)), (MEAN, VARIANCE))


@functools.cache
def backward(dtype: DType, centred: bool, measured: bool) -> Recipe:
    """Return the recipe for the gradient of x.

    Its inputs are x, the cotangent, the weight and eps. If `measured`, the mean and the variance follow, and
    otherwise it recomputes them.
    """
    operands, others = (X, MEAN, INVERSE, 1, 2), {"g": dtype, "weight": dtype}
    shift = _mean_of(_formula_with_moments("g * weight" if centred else "0", float64, dtype, **others))
    slope = _mean_of(_formula_with_moments(f"g * weight * {STANDARD}", float64, dtype, **others))
    last = f"(g * weight - like(x, shift) - {STANDARD} * like(x, slope)) * like(x, inverse)"
    moments = _moments(dtype, centred)[2 if measured else 0 :]
    gradient = _formula_with_moments(last, dtype, dtype, **others, shift=float64, slope=float64)
    stages = *moments, Stage(shift, operands), Stage(slope, operands)
    return Recipe(stages, Stage(gradient, (*operands, SHIFT, SLOPE)))


def weight_gradient(dtype: DType) -> Fold:
    """Return the fold for the weight's gradient, from x, the mean, the inverse deviation and `g`."""
    return summing(_formula_with_moments(f"g * {STANDARD}", float64, dtype, g=dtype), "x", dtype)


def _moments(dtype: DType, centred: bool) -> tuple[Stage, ...]:
    """Return the stages that give the mean, the variance and the inverse deviation."""
    return (
        Stage(_mean_of(formula("x" if centred else "0", (dtype,), float64)), (X,)),
        Stage(_mean_of(formula("(x - y) * (x - y)", (dtype, float64), float64)), (X, MEAN)),
        Stage(INVERSE_OF, (VARIANCE, EPS)),
    )


def _mean_of(terms: Program) -> Fold:
    return summing(terms, "x / y", float64)


def _formula_with_moments(expression: str, dtype: DType, source: DType, **others: DType) -> Program:
    """Return the program of an expression in `x`, `mean`, `inverse` and the `others`."""
    return named_formula(expression, dtype, x=source, mean=float64, inverse=float64, **others)
