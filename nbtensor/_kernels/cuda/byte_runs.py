"""Integer products of a run of 32 codes with a run of an int8 vector, for `byte_dots` and `byte_tiles`.

A level is the signed integer that a code stands for. A narrow level is unpacked into the high bits of a byte,
so its sign bit is the byte's. It then needs no sign extension and no correction for its zero point, and one
shift of each sum removes the extra factor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._kernels.cuda.offsets import quotient
from nbtensor._kernels.scalar.program import in_memory, scalar_function
from nbtensor._kernels.schemes.scheme import CodedRows, Scheme
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES, dp4a, load, pick_bytes, registers
from nbtensor._runtime.hints import unrolled_range
from nbtensor._runtime.intrinsics import fma, pointer
from nbtensor._runtime.jit import Function, Scalar, jitable

RUN = 32  # values in a run
WORDS = RUN // 4  # 32-bit words in a run, at one byte for each value
ONES = 0x01010101  # multiplying a byte by this repeats it throughout a word
LONGEST_SUM = 1 << 17  # the most products of -128 and 127 whose sum fits an int32


class DotConfig(NamedTuple):
    """The compile-time options of a product.

    `shifted` says that the rows have offsets. Codes are loaded `width` bytes at a time. With `whole_rows`, a
    sum stays an integer to the end of its row. Otherwise the sum of each run is scaled to a float.
    """

    scheme: Scheme
    shifted: bool
    width: int
    whole_rows: bool

    @staticmethod
    def of(rows: CodedRows, steps: DeviceArray) -> DotConfig:
        shifted, one_group = rows.offset is not None, rows.block == rows.length and steps.shape[1] == 1
        width = math.gcd(VECTOR_BYTES, rows.scheme.bytes_for(RUN), rows.codes.shape[1], rows.codes.address)
        whole_rows = one_group and not shifted and rows.length <= LONGEST_SUM
        return DotConfig(rows.scheme, shifted, width if width >= 4 else 1, whole_rows)

    @property
    def zero(self) -> Scalar:
        """The initial value of an accumulator."""
        return np.int32(0) if self.whole_rows else np.float32(0)

    @property
    def stored_scale(self) -> type:
        return in_memory(self.scheme.scale).type

    @property
    def factor(self) -> Function:
        """The function that converts a stored scale to a float32."""
        return scalar_function(self.scheme.from_scale)


class RowAddresses(NamedTuple):
    """The kernel arguments that `coded.words_of` gives, by name."""

    codes: int
    scales: int
    offsets: int
    pitch: int
    scale_pitch: int
    reciprocal: int
    shift: int


def supports(rows: CodedRows) -> bool:
    """Whether these kernels take `rows`: the levels must be integers, and no run may span two scales."""
    return rows.scheme.integer_flip is not None and (rows.block == rows.length or rows.block % RUN == 0)


@jitable
def load_words(address: int, count: int) -> Sequence[Scalar]:
    """Load `count` 32-bit words from global memory, in 16-byte vectors."""
    words = registers(np.uint32, count)
    for k in unrolled_range(0, count, 4):
        load(words, k, address + 4 * k, 4)
    return [words[k] for k in range(count)]


@jitable
def load_codes(rows: RowAddresses, row: int, run: int, config: DotConfig) -> Sequence[Scalar]:
    """Load the words of a run.

    If the row ends within it, its last bytes repeat, and are multiplied by zeros.
    """
    scheme, width = config.scheme, config.width
    size, start = 4 * scheme.bits, rows.codes + row * rows.pitch
    last = np.uint32(min(rows.pitch - run * size, size) - width)
    words, may_end = registers(np.uint32, scheme.bits), scheme.run < RUN and not scheme.fixed_blocks
    for k in unrolled_range(0, size, width):
        address = start + run * size + (min(np.uint32(k), last) if may_end else k)
        if width == 1:
            words[k // 4] = (words[k // 4] if k % 4 else 0) | pointer(address, np.uint8)[0] << 8 * (k % 4)
        else:
            load(words, k // 4, address, width // 4)
    return [words[k] for k in range(scheme.bits)]


@jitable
def load_scales(rows: RowAddresses, row: int, run: int, config: DotConfig) -> tuple[Scalar, Scalar]:
    """The scale of a run, as it is stored, and its offset."""
    group = run if config.scheme.fixed_blocks else quotient(run * RUN, rows.reciprocal, rows.shift)
    group += row * rows.scale_pitch
    offset = pointer(rows.offsets, np.float32)[group] if config.shifted else np.float32(0)
    return pointer(rows.scales, config.stored_scale)[group], offset


@jitable
def _nibbles(word: Scalar, upper: int, bits: int) -> Scalar:
    """Move the low or `upper` nibble of each byte to the low 4 of that byte's top `bits`."""
    moved = word >> bits - 4 if upper else word << 8 - bits
    return np.uint32(moved & (15 << 8 - bits) * ONES)


@jitable
def _four_levels(codes: Sequence[Scalar], k: int, scheme: Scheme) -> Scalar:
    """Word `k` of the unpacked run: four levels in two's complement, each at the top of a byte."""
    bits = scheme.bits
    if bits == 8:
        return codes[k]
    flip = (scheme.integer_flip or 0) ^ 1 << bits - 1  # XOR with this gives two's complement
    if bits == 4:  # flip before unpacking, at one instruction for eight codes
        codes, flip = [np.uint32(codes[j] ^ flip * 0x11 * ONES) for j in range(4)], 0
    if scheme.pair_distance == 1:
        first, word = k % 2 * 2, codes[k // 2]
        even, odd = _nibbles(word, scheme.high_first, bits), _nibbles(word, not scheme.high_first, bits)
        four = pick_bytes(even, odd, (first, first + 4, first + 1, first + 5))
    else:
        four = _nibbles(codes[scheme.top_bytes // 4 + k % 4], k // 4 != scheme.high_first, bits)
    if bits == 5:  # the multiplication moves each of four bits to the top of a byte
        four |= (codes[0] >> 4 * k & 15) * 0x10204080 & 0x80 * ONES
    if bits == 6:
        four |= codes[k % 2] << 6 - k // 2 * 2 & 0xC0 * ONES
    return np.uint32(four ^ (flip << 8 - bits) * ONES)


@jitable
def unpack_levels(codes: Sequence[Scalar], config: DotConfig) -> Sequence[Scalar]:
    """The levels of a run, in order, each at the top of a byte."""
    return [_four_levels(codes, k, config.scheme) for k in range(WORDS)]


@jitable
def _dot(a: Sequence[Scalar], b: Sequence[Scalar], total: Scalar) -> Scalar:
    for k in unrolled_range(WORDS):
        total = dp4a(a[k], b[k], total)
    return total


@jitable
def _sum_to_float(total: Scalar, config: DotConfig) -> Scalar:
    """Convert an integer sum to float32, without the factor from levels being at the top of their bytes."""
    return np.float32(np.int32(total >> 8 - config.scheme.bits))


@jitable
def add_dot(
    total: Scalar, levels: Sequence[Scalar], scale: Scalar, offset: Scalar, line: Sequence[Scalar],
    step: Scalar, config: DotConfig,
) -> Scalar:  # fmt: skip
    """`total` plus the dot product of one run of a row with the matching run of a vector, `line`."""
    if config.whole_rows:
        return _dot(levels, line, total)
    if config.shifted:
        total = fma(np.float32(_dot([ONES for _ in range(WORDS)], line, 0)), offset * step, total)
    return fma(_sum_to_float(_dot(levels, line, 0), config), scale * step, total)


@jitable
def finish_sum(
    total: Scalar, rows: RowAddresses, row: int, steps: int, vector: int, config: DotConfig
) -> Scalar:
    """Convert the sum over a whole row to the float32 result."""
    if not config.whole_rows:
        return total
    scale = config.factor(load_scales(rows, row, 0, config)[0])
    return _sum_to_float(total, config) * (scale * pointer(steps, np.float32)[vector])


@jitable
def divmod32(block: int, size: int) -> tuple[int, int]:
    """`divmod` for a block index, in 32 bits, since a 64-bit division calls a subroutine on a GPU."""
    whole: Scalar = np.int64(np.uint32(block) // np.uint32(size))
    return whole, block - whole * size
