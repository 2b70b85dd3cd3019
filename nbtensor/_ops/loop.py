"""What an elementwise op resolves once for each combination of operand dtypes."""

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

MAX_CACHED_NUMBERS = 64  # for each operand, so that the literals in a user's loop are converted only once


class ElementwiseLoop:
    """An op specialized to its operands' dtypes, like one of a NumPy ufunc's typed loops.

    It holds the op as a scalar `program`, and as a NumPy `ufunc` if that gives the same values. If `compiles`
    is false, the ufunc serves every size. `can_run_in_place` holds for an operator whose result has the dtype
    of its first operand.
    """

    __slots__ = (
        "can_run_in_place", "compiles", "fused", "name", "numbers", "numpy_cutoff_factor", "on_scalars", "op",
        "options", "program", "ufunc", "unmasked",
    )  # fmt: skip

    def __init__(self, op: Elementwise, program: Program, ufunc: Any, unmasked: Any, compiles: bool) -> None:
        self.op, self.name, self.program, self.compiles = op, op.name, program, compiles
        self.ufunc, self.unmasked = ufunc, unmasked
        is_direct = ufunc is op.ufunc  # rather than a wrapper that converts the operands first
        self.on_scalars: Any = op.operator if is_direct else None
        self.can_run_in_place = (
            compiles and self.on_scalars is not None and program.dtype == program.inputs[0]
        )
        self.numpy_cutoff_factor = 1
        if is_direct and op.memory_bound:
            self.numpy_cutoff_factor = tuning.numpy_cutoff_factor(program.steps[0].operand_dtypes[0])
        self.options = {"loop": self}  # the options of every autograd node that this loop records
        self.numbers: list[dict[Any, Array]] = [{} for _ in program.inputs]
        self.fused: dict[Any, Any] = {}  # the cache of `fused_rules`, by operand position

    def number(self, position: int, value: Any) -> Array:
        """Return a Python or NumPy number as a shared 0-d array for that operand. Never write to it."""
        cached = self.numbers[position]
        if (array := cached.get(value)) is not None:
            return array
        dtype = self.program.inputs[position]
        try:
            array = quiet().run(np.array, value, dtype)
        except OverflowError:
            message = f"{self.name}: {value} does not fit {dtype}; convert the tensor with astype"
            raise OverflowError(message) from None
        if type(value) is int or (value and dtype.kind != "c"):  # as a key, -0.0 would be taken for 0.0
            if len(cached) >= MAX_CACHED_NUMBERS:
                cached.clear()
            cached[value] = array
        return array

    def compute(self, kernels: Any, *arrays: Array) -> Array:
        return kernels.elementwise.compute(self.program, self.ufunc, arrays, self.effective_size(arrays))

    def effective_size(self, arrays: Sequence[Array]) -> int:
        """Return the size to compare with the cutoff below which NumPy runs, or -1 if it always runs."""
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
