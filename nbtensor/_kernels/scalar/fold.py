"""A single reduction pass, as scalar programs from which each target generates its loops."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import SIGNED, DType, bool_, float64, int8
from nbtensor._kernels.scalar.program import Program, formula


class Fold(NamedTuple):
    """A map, a reduction and a final step: `finish(combine(terms(*inputs)), parameter)`.

    The parameter is a float64 that is given at launch. "max" and "argmax" take signed integers, so floats are
    first mapped to integer keys in the same order. On a GPU "max" takes floats too, but may then miss a NaN.
    "argmax" gives a position, and has no `finish`.
    """

    terms: Program
    combine: Literal["add", "multiply", "max", "argmax"]
    finish: Program | None = None


def accumulator(dtype: DType) -> DType:
    """Return the dtype in which sums of `dtype` are accumulated: 64 bits for each real component."""
    return np.promote_types(dtypes.computed(dtype), float64) if dtype.kind in "fVc" else dtypes.summed(dtype)


@functools.cache
def totalling(source: DType, dtype: DType, combine: Literal["add", "multiply"]) -> Fold:
    """Return the fold for the sum or product of `source` elements, each first cast to `dtype`."""
    wide = accumulator(dtype)
    return Fold(formula("x", (source,), wide, dtype), combine, formula("x", (wide, float64), dtype))


@functools.cache
def summing(terms: Program, finish: str, dtype: DType) -> Fold:
    """Return the fold that sums `terms`. In the expression `finish`, x is that sum and y the parameter."""
    return Fold(terms, "add", formula(finish, (terms.dtype, float64), dtype))


@functools.cache
def extreme_of(terms: Program, largest: bool) -> Fold:
    """Return the fold for the maximum or minimum of `terms`, which is NaN if any term is."""
    dtype, number = terms.dtype, dtypes.computed(terms.dtype)
    flip = 0 if largest else -1  # flipping the keys' bits reverses their order
    keys = terms.then(f"exact_key(x, {flip})", SIGNED[number.itemsize])
    return Fold(
        keys, "max", formula(f"from_key(np.{number.name}(0), x, {flip})", (keys.dtype, float64), dtype)
    )


@functools.cache
def position_of(dtype: DType, largest: bool) -> Fold:
    """Return the fold for argmax or argmin. The first NaN wins, and otherwise the first extremum."""
    return Fold(_keys("sort_key(x, {})", dtype, largest), "argmax")


@functools.cache
def extreme_number(dtype: DType, largest: bool) -> Fold:
    """Return the fold for the maximum or minimum of the floats that are not NaN."""
    keys, number = _keys("number_key(x, {})", dtype, largest), dtypes.computed(dtype)
    finish = f"from_key(np.{number}(0), x, {0 if largest else -1})"
    return Fold(keys, "max", formula(finish, (keys.dtype, float64), dtype))


@functools.cache
def position_of_number(dtype: DType, largest: bool) -> Fold:
    """Return the fold for nanargmax or nanargmin. The two zeros tie, and the first of a tie wins."""
    return Fold(_keys("number_key(x + like(x, 0), {})", dtype, largest), "argmax")


@functools.cache
def truth_of(dtype: DType, every: bool) -> Fold:
    """Return the fold for `any`, or with `every`, for `all`."""
    test = "x == like(x, 0)" if every else "x != like(x, 0)"
    return Fold(formula(test, (dtype,), int8), "max", formula(test, (int8, float64), bool_))


def _keys(expression: str, dtype: DType, largest: bool) -> Program:
    """Return the program for integer keys. `expression` has `{}` in place of the `flip` of `keys.py`."""
    return formula(expression.format(0 if largest else -1), (dtype,), SIGNED[dtypes.computed(dtype).itemsize])


@functools.cache
def out_of_range(terms: Program, floor: float = -1) -> Fold:
    """Return the fold that flags whether any float term is NaN, infinite or at most `floor` in magnitude."""
    test = "(abs(x) < like(x, math.inf))"
    if floor >= 0:
        test += f" & (abs(x) > like(x, {floor!r}))"
    return extreme_of(terms.then(f"not ({test})", dtypes.int32), True)
