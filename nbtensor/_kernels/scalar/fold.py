"""What a reduction computes, from which each target generates its loops."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import SIGNED, DType, bool_, float64, int8
from nbtensor._kernels.scalar.program import Program, formula


class Fold(NamedTuple):
    """The results of `terms`, combined, and then passed through `finish` with a float64 parameter.

    "max" and "argmax" take signed integers; on a GPU "max" takes floats too, and may miss a NaN.
    "argmax" gives a position, and has no `finish`.
    """

    terms: Program
    combine: Literal["add", "multiply", "max", "argmax"]
    finish: Program | None = None


def accumulator(dtype: DType) -> DType:
    return np.promote_types(dtypes.computed(dtype), float64) if dtype.kind in "fVc" else dtypes.summed(dtype)


@functools.cache
def totalling(source: DType, dtype: DType, combine: Literal["add", "multiply"]) -> Fold:
    wide = accumulator(dtype)
    return Fold(formula("x", (source,), wide, dtype), combine, formula("x", (wide, float64), dtype))


@functools.cache
def summing(terms: Program, finish: str, dtype: DType) -> Fold:
    """The sum of `terms`, given as x to `finish`. The parameter is y."""
    return Fold(terms, "add", formula(finish, (terms.dtype, float64), dtype))


@functools.cache
def extreme_of(terms: Program, largest: bool) -> Fold:
    """The greatest or least of `terms`, or NaN if any is."""
    dtype, flip, number = terms.dtype, 0 if largest else -1, dtypes.computed(terms.dtype)
    keys = terms.then(f"exact_key(x, {flip})", SIGNED[number.itemsize])
    return Fold(
        keys, "max", formula(f"from_key(np.{number.name}(0), x, {flip})", (keys.dtype, float64), dtype)
    )


@functools.cache
def position_of(dtype: DType, largest: bool) -> Fold:
    """Of the first NaN, and else of the first extreme."""
    return Fold(_keys("sort_key(x, {})", dtype, largest), "argmax")


@functools.cache
def extreme_number(dtype: DType, largest: bool) -> Fold:
    """The greatest or least of the floats that are not NaN."""
    keys, number = _keys("number_key(x, {})", dtype, largest), dtypes.computed(dtype)
    finish = f"from_key(np.{number}(0), x, {0 if largest else -1})"
    return Fold(keys, "max", formula(finish, (keys.dtype, float64), dtype))


@functools.cache
def position_of_number(dtype: DType, largest: bool) -> Fold:
    """Of the first `extreme_number`. The two zeros tie."""
    return Fold(_keys("number_key(x + like(x, 0), {})", dtype, largest), "argmax")


@functools.cache
def truth_of(dtype: DType, every: bool) -> Fold:
    """Whether any element is true, or every one."""
    test = "x == like(x, 0)" if every else "x != like(x, 0)"
    return Fold(formula(test, (dtype,), int8), "max", formula(test, (int8, float64), bool_))


def _keys(expression: str, dtype: DType, largest: bool) -> Program:
    return formula(expression.format(0 if largest else -1), (dtype,), SIGNED[dtypes.computed(dtype).itemsize])


@functools.cache
def out_of_range(terms: Program, floor: float = -1) -> Fold:
    """1 if any of the float `terms` is NaN, infinite, or at most `floor` in size, and else 0."""
    test = "(abs(x) < like(x, math.inf))" + f" & (abs(x) > like(x, {floor!r}))" * (floor >= 0)
    return extreme_of(terms.then(f"not ({test})", dtypes.int32), True)
