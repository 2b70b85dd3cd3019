"""The record that defines a quantization scheme, and the scalar programs that are derived from it."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType, float32, uint8
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._kernels.scalar.scope import FUNCTIONS
from nbtensor._runtime.jit import Function


@dataclass(frozen=True, eq=False, repr=False)
class Scheme:
    """A value is `level(code)` times its group's scale, plus an optional offset, all in float32.

    A group's step is its scale as a float32, before it is rounded for storage. `shifted` means that groups
    have offsets, as in asymmetric quantization.
    """

    name: str
    step: Function  # maps a group's largest magnitude to its step
    encode: Function  # maps a value and its group's step to a code
    level: Function  # maps a code to its value at a scale of 1
    _: KW_ONLY
    bits: int  # 4, 5, 6 or 8
    code: DType = uint8  # the stored dtype of a code
    scale: DType = float32  # the stored dtype; uint8 holds a base-2 exponent
    block_size: int | None = None  # the default group size
    lowest: int = 0  # the lowest integer code when there is an offset, or 0 if the scheme allows none
    signed_peak: bool = False  # `step` takes the first value of largest magnitude, with its sign
    # For integer levels, the mask to XOR with a packed code to get its level + 2**(bits - 1). Otherwise None.
    integer_flip: int | None = None
    gguf_type: int | None = None

    # The low 4 bits of two packed codes share a byte. The two are `pair_distance` apart along the last axis,
    # which is 1 or 16. Codes of 5 or 6 bits use 16, and each run of 32 starts with their top bits, in the
    # order that `top_place` defines.
    pair_distance: int = 1
    high_first: bool = False  # whether the first code of a pair takes the high nibble
    padding: int = 0  # the code that pads a row to whole runs

    def __post_init__(self) -> None:
        FUNCTIONS.update({f"{self.name}_{part}": getattr(self, part) for part in ("step", "encode", "level")})

    def __repr__(self) -> str:
        return self.name

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def fixed_blocks(self) -> bool:
        """Whether groups are always `block_size` long on the last axis, with scales from the data."""
        return self.scale != float32

    @property
    def run(self) -> int:
        """How many codes are packed together. A row is padded to whole runs."""
        return 2 * self.pair_distance if self.packed else 1

    @property
    def top_bytes(self) -> int:
        """The number of bytes at the start of a run that hold its codes' top bits, before the nibbles."""
        return self.run * (self.bits % 4) // 8

    def bytes_for(self, length: int) -> int:
        """Return the size in bytes of a row of `length` codes."""
        return -(-length // self.run) * self.run * self.bits // 8

    def encoded(self, shifted: bool) -> str:
        """Return source for the code of the value x, given the step y and, if `shifted`, the offset z."""
        if not shifted:
            return f"{self.name}_encode(x, y)"
        return (
            f"np.{self.code}(nearest_code((x - z) / y, {self.lowest}, {~self.lowest}) & {2**self.bits - 1})"
        )

    def decoded(self, shifted: bool, code: str = "x") -> str:
        """Return source for the value of `code`, given the scale y and, if `shifted`, the offset z."""
        level = f"{self.name}_level({code})"
        return f"shifted_value({level}, y, z)" if shifted else f"{level} * y"

    @functools.cached_property
    def to_scale(self) -> Program:
        """The program that converts a step to a stored scale."""
        return formula("to_bits(x) >> 23" if self.scale == uint8 else "x", (float32,), self.scale)

    @functools.cached_property
    def from_scale(self) -> Program:
        """The program that converts a stored scale to float32."""
        return formula("from_exponent(x)" if self.scale == uint8 else "x", (self.scale,), float32)

    def step_program(self, shifted: bool) -> Program:
        """Return the program that computes a group's step from its minimum, its maximum and the clip ratio.

        Unless `shifted`, both of the first two inputs are the group's largest magnitude.
        """
        expression = f"shifted_step(x, y, z, {self.lowest})" if shifted else f"{self.name}_step(x * z)"
        return formula(expression, (float32,) * 3, float32)

    @functools.cached_property
    def offset_program(self) -> Program:
        """The program that computes a group's offset from the inputs of `step_program`."""
        return formula(f"offset_for(x, y, z, {self.lowest})", (float32,) * 3, float32)


class CodedRows(NamedTuple):
    """Quantized rows of `length` values, in groups of `block`. All three arrays are contiguous.

    `scale` and `offset` have a row for each row of `codes`, or one row for all.
    """

    scheme: Scheme
    codes: Any
    scale: Any
    offset: Any
    length: int
    block: int

    @property
    def scale_pitch(self) -> int:
        """The elements from one row of `scale` to the next, which is 0 if all rows share one."""
        return self.scale.shape[1] * (len(self.scale) > 1)
