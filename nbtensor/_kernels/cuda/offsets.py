"""Computing the offsets of elements in arrays of any rank and strides.

The layout is not compiled in. It is a table in global memory, which all threads read through the cache.
Indices have 64 bits throughout, and are divided by multiplying with a reciprocal, since a GPU has no
instruction for integer division.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import int64
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.layout import Axis
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.intrinsics import registers
from nbtensor._runtime.intrinsics import advance, multiply_high, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable


def table_for(gpu: Gpu, axes: Sequence[Axis], operands: int) -> DeviceArray:
    """The layout table for `axes`, outermost first.

    It omits the outermost size, so many shapes share a table.
    """
    outermost, *rest = axes or [Axis(1, (0,) * operands)]
    fields = [field for axis in reversed(rest) for field in (axis.size, *divisor(axis.size), *axis.strides)]
    return words_on(gpu, (len(rest), *outermost.strides, *fields))


@tuning.planner
def words_on(gpu: Gpu, words: tuple[int, ...]) -> DeviceArray:
    """Upload a table of integers. It is cached, so kernels must not write to it."""
    return gpu.upload(np.array(words, int64))


def divisor(size: int) -> tuple[int, int]:
    """What `quotient` needs to divide by `size`: its reciprocal, rounded up to 64 bits, and the exponent."""
    shift = tuning.ceil_log2(size)
    return tuning.ceil_div(1 << 63 + shift, max(size, 1)) - (1 << 64), shift


@jitable
def quotient(index: int, reciprocal: int, shift: int) -> int:
    """`index // size` for a nonnegative index, given `divisor(size)`."""
    return multiply_high(index << 1, reciprocal) >> shift


@functools.cache
def locator(operands: int, count: int) -> Function:
    """The function that finds elements `first`, `first + step` and so on, clamped to `last`.

    It leaves the offset of element `u` of operand `k` in `offsets[u * operands + k]`.
    """

    @jitable
    def locate(address: int, first: int, step: int, last: int, offsets: Pointer) -> None:
        table, rest = pointer(address, np.int64), registers(np.int64, count)
        for u in range(count):
            rest[u] = min(first + u * step, last)
            for k in range(operands):
                offsets[u * operands + k] = 0
        for axis in range(table[0]):
            fields = advance(table, 1 + operands + axis * (3 + operands))
            for u in range(count):
                outer = quotient(rest[u], fields[1], fields[2])
                index, rest[u] = rest[u] - outer * fields[0], outer
                for k in range(operands):
                    offsets[u * operands + k] += index * fields[3 + k]
        for u in range(count):
            for k in range(operands):
                offsets[u * operands + k] += rest[u] * table[1 + k]

    return locate
