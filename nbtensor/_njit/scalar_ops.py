"""The library's elementwise ops, as the arithmetic of compiled scalar code.

The passes of `njit` emit the ops that are imported by name here. The tables say which ops a user's `njit` or
`elementwise` function may call. They follow from the `Elementwise` records, so a new op needs no entry.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._ops import (
    angles,
    arithmetic,
    base_two,
    comparison,
    exponential,
    float_arithmetic,
    float_parts,
    hyperbolic,
    logic,
    rounding,
    selection,
    special,
    trigonometric,
)
from nbtensor._ops.arithmetic import abs, add, divide, multiply, negative, reciprocal, remainder, sqrt, square
from nbtensor._ops.comparison import equal, not_equal
from nbtensor._ops.elementwise import RECORDS
from nbtensor._ops.logic import bitwise_and, bitwise_invert, bitwise_or, bitwise_xor
from nbtensor._ops.selection import maximum, minimum, where

__all__ = [
    "BY_NAME", "ON_ANY", "ON_FLOATS", "OUR_NAMES", "abs", "add", "bitwise_and", "bitwise_invert",
    "bitwise_or", "bitwise_xor", "divide", "equal", "maximum", "minimum", "multiply", "negative", "not_equal",
    "reciprocal", "remainder", "sqrt", "square", "where",
]  # fmt: skip

# The modules that define public elementwise ops. A test fails if one is missing.
_FAMILIES = (
    angles, arithmetic, base_two, comparison, exponential, float_arithmetic, float_parts, hyperbolic, logic,
    rounding, selection, special, trigonometric,
)  # fmt: skip

BY_NAME: dict[str, Callable[..., Any]] = {
    name: function
    for family in _FAMILIES
    for name, function in vars(family).items()
    if getattr(function, "__module__", None) == family.__name__
}
"""The functions that those modules define."""

_PUBLIC_RECORDS = [RECORDS[name] for name in BY_NAME if name in RECORDS]

ON_FLOATS = {op.name for op in _PUBLIC_RECORDS if op.on_numbers == "float"}
"""The ops whose integer operands are converted to floats first."""

ON_ANY = {op.name for op in _PUBLIC_RECORDS if op.on_numbers == "any"}
"""The ops that keep integers as they are."""

OUR_NAMES = {op.ufunc.__name__: op.name for op in _PUBLIC_RECORDS if isinstance(op.ufunc, np.ufunc)}
"""Our name for each function of NumPy or `math` that may have another, such as "acos" for "arccos"."""
OUR_NAMES |= {"degrees": "rad2deg", "radians": "deg2rad", "rint": "round"}
