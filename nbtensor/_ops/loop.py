"""What an elementwise op works out once for each combination of dtypes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import Program

MOST_NUMBERS = 64  # that are kept for one operand, so that the literals of a loop are converted once

# On NumPy's scalars each operator gives the same, at a fifth of the ufunc's cost.
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt, np.less_equal: operator.le,
    np.greater: operator.gt, np.greater_equal: operator.ge,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift,
}  # fmt: skip
_BOUND_BY_MEMORY = {*_OPERATORS, np.negative, np.absolute, np.square, np.invert}


class Loop:
    """An op for certain dtypes: as a scalar program, and if NumPy gives the same, as a NumPy call.

    Unless it `compiles`, `ufunc` serves every size. If it `is_closed`, it is an operator whose result has the
    dtype of its first operand, and so can take its place.
    """

    __slots__ = (
        "compiles", "fused", "is_closed", "name", "numbers", "on_scalars", "options", "patience",
        "program", "ufunc", "unmasked",
    )  # fmt: skip

    def __init__(self, name: str, program: Program, ufunc: Any, unmasked: Any, compiles: bool) -> None:
        self.name, self.program, self.ufunc, self.compiles = name, program, ufunc, compiles
        self.unmasked = unmasked
        self.on_scalars: Any = _OPERATORS.get(ufunc)
        self.is_closed = compiles and ufunc in _OPERATORS and program.dtype == program.inputs[0]
        self.patience = (
            tuning.patience(program.steps[0].operand_dtypes[0]) if ufunc in _BOUND_BY_MEMORY else 1
        )
        self.options = {"loop": self}  # of a node
        self.numbers: list[dict[Any, Array]] = [{} for _ in program.inputs]
        self.fused: dict[Any, Any] = {}  # what `fused_rules` has made of its rules, by position

    def number(self, position: int, value: Any) -> Array:
        """A Python or NumPy number as the 0-d array for that operand. Nothing may write to it."""
        kept = self.numbers[position]
        if (array := kept.get(value)) is not None:
            return array
        dtype = self.program.inputs[position]
        try:
            array = quiet().run(np.array, value, dtype)
        except OverflowError:
            message = f"{self.name}: {value} does not fit {dtype}; convert the tensor with astype"
            raise OverflowError(message) from None
        if type(value) is int or (value and dtype.kind != "c"):  # as a key, -0.0 would be taken for 0.0
            if len(kept) >= MOST_NUMBERS:
                kept.clear()
            kept[value] = array
        return array

    def compute(self, kernels: Any, *arrays: Array) -> Array:
        return kernels.elementwise.compute(self.program, self.ufunc, arrays, self.effort(arrays))

    def effort(self, arrays: Sequence[Array]) -> int:
        """The size that decides whether NumPy runs it on these. It is -1 if there is no kernel."""
        if not self.compiles:
            return -1
        shape: Shape = ()
        for array in arrays:
            if (own := array.shape) and own != shape:
                if shape:
                    return math.prod(shapes.broadcast(self.name, *[a.shape for a in arrays]))
                shape = own
        for array in arrays:
            if not array.flags.c_contiguous:
                return math.prod(shape)
        return math.prod(shape) // self.patience
