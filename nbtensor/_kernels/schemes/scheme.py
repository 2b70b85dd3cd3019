"""What a scheme of quantization says, and the programs that follow from it."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from nbtensor._base.dtypes import DType, float32, uint8
from nbtensor._kernels.scalar.program import FUNCTIONS, Program, formula
from nbtensor._runtime.jit import Function


@dataclass(frozen=True, eq=False, repr=False)
class Scheme:
    """A value is `level(code)` times its group's scale, plus perhaps an offset. All of that is float32."""

    name: str
    step: Function  # the scale of a group, from its largest size
    encode: Function  # the code of a value, given that
    level: Function
    _: KW_ONLY
    bits: int  # 4, 5, 6 or 8
    code: DType = uint8
    scale: DType = float32  # as it is stored; uint8 holds an exponent of two
    block_size: int | None = None  # by default
    lowest: int = 0  # the least of the integer codes that go with an offset, if there can be one
    signed_peak: bool = False  # `step` takes the first value of the largest size, with its sign
    # If levels are integers: the bits to invert in a packed code to get its level + 2**(bits - 1).
    integer_flip: int | None = None
    gguf_type: int | None = None

    # The low 4 bits of two packed codes share a byte. They are `pair_distance` apart along the last axis, 1
    # or 16. Codes of 5 or 6 bits take 16, and each run of 32 starts with their top bits, as `top_place` says.
    pair_distance: int = 1
    high_first: bool = False
    padding: int = 0  # the code that fills the last bytes of a row

    def __post_init__(self) -> None:
        FUNCTIONS.update({f"{self.name}_{part}": getattr(self, part) for part in ("step", "encode", "level")})

    def __repr__(self) -> str:
        return self.name

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def fixed_blocks(self) -> bool:
        """Whether groups are always of `block_size` along the last axis, with scales that it measures."""
        return self.scale != float32

    @property
    def run(self) -> int:
        """How many codes are packed together. A row is padded to whole runs."""
        return 2 * self.pair_distance if self.packed else 1

    @property
    def top_bytes(self) -> int:
        """Those of a run that come before its nibbles."""
        return self.run * (self.bits % 4) // 8

    def bytes_for(self, length: int) -> int:
        """Of a row of codes."""
        return -(-length // self.run) * self.run * self.bits // 8

    def encoded(self, shifted: bool) -> str:
        """Source for the code of x, with the step y, and if `shifted`, the offset z."""
        if not shifted:
            return f"{self.name}_encode(x, y)"
        return (
            f"np.{self.code}(nearest_code((x - z) / y, {self.lowest}, {~self.lowest}) & {2**self.bits - 1})"
        )

    def decoded(self, shifted: bool, code: str = "x") -> str:
        """Source for the value of `code`, likewise."""
        level = f"{self.name}_level({code})"
        return f"shifted_value({level}, y, z)" if shifted else f"{level} * y"

    @functools.cached_property
    def to_scale(self) -> Program:
        """From a step to what is stored."""
        return formula("to_bits(x) >> 23" if self.scale == uint8 else "x", (float32,), self.scale)

    @functools.cached_property
    def from_scale(self) -> Program:
        return formula("from_exponent(x)" if self.scale == uint8 else "x", (self.scale,), float32)

    def step_program(self, shifted: bool) -> Program:
        """From the least and greatest values, or unless `shifted` the peak twice, and the clip."""
        expression = f"shifted_step(x, y, z, {self.lowest})" if shifted else f"{self.name}_step(x * z)"
        return formula(expression, (float32,) * 3, float32)

    @functools.cached_property
    def offset_program(self) -> Program:
        return formula(f"offset_for(x, y, z, {self.lowest})", (float32,) * 3, float32)


class CodedRows(NamedTuple):
    """Quantized rows of `length` values, whose groups are runs of `block`. All three arrays are contiguous.

    `scale` and `offset` have a row for each row of `codes`, or one for all.
    """

    scheme: Scheme
    codes: Any
    scale: Any
    offset: Any
    length: int
    block: int

    @property
    def scale_pitch(self) -> int:
        return self.scale.shape[1] * (len(self.scale) > 1)
