"""What an elementwise op works out once for each combination of dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import Program

if TYPE_CHECKING:
    from nbtensor._ops.elementwise import Elementwise

MOST_NUMBERS = 64  # that are kept for one operand, so that the literals of a loop are converted once


class Loop:
    """An op for certain dtypes: as a scalar program, and if NumPy gives the same, as a NumPy call.

    Unless it `compiles`, `ufunc` serves every size. If it `is_closed`, it is an operator whose result has the
    dtype of its first operand, and so can take its place.
    """

    __slots__ = (
        "compiles", "fused", "is_closed", "name", "numbers", "numpy_cutoff_factor", "on_scalars", "op",
        "options", "program", "ufunc", "unmasked",
    )  # fmt: skip

    def __init__(self, op: Elementwise, program: Program, ufunc: Any, unmasked: Any, compiles: bool) -> None:
        self.op, self.name, self.program, self.compiles = op, op.name, program, compiles
        self.ufunc, self.unmasked = ufunc, unmasked
        is_direct = ufunc is op.ufunc  # rather than a wrapper that converts the operands first
        self.on_scalars: Any = op.operator if is_direct else None
        self.is_closed = compiles and self.on_scalars is not None and program.dtype == program.inputs[0]
        self.numpy_cutoff_factor = 1
        if is_direct and op.memory_bound:
            self.numpy_cutoff_factor = tuning.patience(program.steps[0].operand_dtypes[0])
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
        return math.prod(shape) // self.numpy_cutoff_factor
