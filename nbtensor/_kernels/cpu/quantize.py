"""int8 codes with a scale, and perhaps an offset, for each group of elements.

Rows that fit the cache are measured and encoded by one fused kernel. Other groups take a reduction
and an elementwise pass.
"""

from __future__ import annotations

import functools

import numpy as np

from nbtensor._base import shapes
from nbtensor._base.dtypes import Array, DType, float32, int8
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cpu import elementwise, tuning
from nbtensor._kernels.cpu.move import fetch
from nbtensor._kernels.cpu.reduce import reduce
from nbtensor._kernels.cpu.rows import CHUNK, extreme_in, row_length
from nbtensor._kernels.scalar.fold import extreme_of
from nbtensor._kernels.scalar.program import Program, formula
from nbtensor._kernels.scalar.quantize import asymmetric_offset, asymmetric_scale, encode, symmetric_scale
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.intrinsics import address_of, advance, from_bits, to_bits
from nbtensor._runtime.jit import Function, Pointer
from nbtensor._runtime.kernel import kernel_family


def quantize(x: Array, axes: Shape, symmetric: bool, codes: Array) -> tuple[Array, Array | None]:
    """Fill `codes` from the float array `x`, and return the scales and offsets of the groups over `axes`.

    A group with a value that is not finite in float32 gets a scale that is not finite either.
    """
    shape = shapes.collapsed(x.shape, axes)
    if not x.size:
        return np.ones(shape, float32), None if symmetric else np.zeros(shape, float32)
    _prepare(x.dtype, symmetric)
    length = row_length(x, axes)
    if not (length and codes.flags.c_contiguous):
        return _in_passes(x, axes, symmetric, codes)
    scale = buffer_pool.empty(shape, float32)
    offset = scale if symmetric else buffer_pool.empty(shape, float32)
    tasks = tuning.task_count(x.size, scale.size)
    _quantize_rows(symmetric).run(tasks, x, codes, scale, offset, scale.size, length, tasks)
    return scale, None if symmetric else offset


def dequantize(codes: Array, scale: Array, offset: Array | None, out: Array) -> None:
    if offset is None:
        elementwise.evaluate(formula("x * y", (int8, float32), float32, float32), [codes, scale], out)
    else:
        program = formula("decode(x, y, z)", (int8, float32, float32), float32)
        elementwise.evaluate(program, [codes, scale, offset], out)


def _in_passes(x: Array, axes: Shape, symmetric: bool, codes: Array) -> tuple[Array, Array | None]:
    dtype = x.dtype
    if symmetric:
        peak = reduce(extreme_of(formula("abs(x)", (dtype,), dtype), True), [x], axes)
        scale = elementwise.evaluate(formula("symmetric_scale(x)", (dtype,), float32), [peak])
        elementwise.evaluate(formula("encode(x, y, like(y, 0))", (dtype, float32), int8), [x, scale], codes)
        return scale, None
    ends = [reduce(extreme_of(Program((dtype,)), largest), [x], axes) for largest in (False, True)]
    scale = elementwise.evaluate(formula("asymmetric_scale(x, y)", (dtype, dtype), float32), ends)
    offset = elementwise.evaluate(formula("asymmetric_offset(x, y)", (dtype, dtype), float32), ends)
    elementwise.evaluate(
        formula("encode(x, y, z)", (dtype, float32, float32), int8), [x, scale, offset], codes
    )
    return scale, offset


@functools.cache
def _prepare(dtype: DType, symmetric: bool) -> None:
    """Compile both paths at first use, so that no later shape causes a wait."""
    one, code = np.ones(1, dtype), np.ones(1, int8)
    scale, _ = _in_passes(one, (0,), symmetric, code)
    _quantize_rows(symmetric).run(0, one, code, scale, scale, 0, 0, 0)


@kernel_family
def _quantize_rows(symmetric: bool) -> Function:
    """The largest size in a row is found on its bits, which order as the sizes do, with NaN highest."""

    def run(
        task: int,
        x: Pointer,
        codes: Pointer,
        scales: Pointer,
        offsets: Pointer,
        rows: int,
        length: int,
        tasks: int,
    ) -> None:
        size = address_of(advance(x, 1)) - address_of(x)
        for r in range(rows * task // tasks, rows * (task + 1) // tasks):
            row, target = advance(x, r * length), advance(codes, r * length)
            if symmetric:
                peak = to_bits(abs(row[0]))
                for i in range(length):
                    peak = max(peak, to_bits(abs(row[i])))
                scale, offset = symmetric_scale(from_bits(row[0], peak)), np.float32(0)
            else:
                low, high = extreme_in(row, length, -1), extreme_in(row, length, 0)
                scale, offset = asymmetric_scale(low, high), asymmetric_offset(low, high)
                offsets[r] = offset
            scales[r] = scale
            for chunk in range((length + CHUNK - 1) // CHUNK):
                start, stop = chunk * CHUNK, min(length, chunk * CHUNK + CHUNK)
                fetch(address_of(advance(row, length + start)), (stop - start) * size)
                for i in range(start, stop):
                    target[i] = encode(row[i], scale, offset)

    return run
