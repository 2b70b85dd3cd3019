"""The library's elementwise ops, which are also the arithmetic of a program.

They come from their own modules, because importing the top package from here would be circular.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbtensor import _ops
from nbtensor._ops.arithmetic import abs, add, divide, multiply, negative, reciprocal, remainder, sqrt, square
from nbtensor._ops.comparison import equal, not_equal
from nbtensor._ops.logic import bitwise_and, bitwise_invert, bitwise_or, bitwise_xor
from nbtensor._ops.selection import maximum, minimum, where

__all__ = [
    "BY_NAME", "abs", "add", "bitwise_and", "bitwise_invert", "bitwise_or", "bitwise_xor", "divide", "equal",
    "maximum", "minimum", "multiply", "negative", "not_equal", "reciprocal", "remainder", "sqrt", "square",
    "where",
]  # fmt: skip

# What the modules of `_ops` define. Each module that has a public op was loaded with the top package.
BY_NAME: dict[str, Callable[..., Any]] = {
    name: function
    for module in list(vars(_ops).values())
    if isinstance(module, ModuleType)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__
}
