"""int8 codes with a scale, and perhaps an offset, for each group of elements."""

from __future__ import annotations

import functools

from nbtensor._base import shapes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, float32, float64, int8, int32
from nbtensor._base.shapes import Shape
from nbtensor._kernels.cuda import elementwise, rows
from nbtensor._kernels.cuda.rows import Recipe, Stage
from nbtensor._kernels.scalar.fold import (
    Fold,
    extreme_of,
)
from nbtensor._kernels.scalar.program import formula


def quantize(
    x: DeviceArray, axes: Shape, symmetric: bool, codes: DeviceArray
) -> tuple[DeviceArray, DeviceArray | None]:
    """Fill `codes` from the real array `x`, and return the scales and offsets of the groups over `axes`.

    A group with a value that is not finite in float32 gets a scale that is not finite either.
    """
    if not x.size:
        scale, offset = (
            elementwise.filled(x.gpu, shapes.collapsed(x.shape, axes), v, float32) for v in (1, 0)
        )
        return scale, None if symmetric else offset
    found = rows.run(_symmetric(x.dtype) if symmetric else _asymmetric(x.dtype), [x], axes, codes)
    return found[0], None if symmetric else found[1]


def dequantize(codes: DeviceArray, scale: DeviceArray, offset: DeviceArray | None, out: DeviceArray) -> None:
    if offset is None:
        elementwise.evaluate(formula("x * y", (int8, float32), float32, float32), [codes, scale], out)
    else:
        program = formula("decode(x, y, z)", (int8, float32, float32), float32)
        elementwise.evaluate(program, [codes, scale, offset], out)


@functools.cache
def _symmetric(dtype: DType) -> Recipe:
    """Sizes order as their bits do, with NaN highest."""
    sizes = formula("to_bits(x) & 0x7FFFFFFF", (dtype,), int32, float32)
    scale = formula("symmetric_scale(from_bits(np.float32(0), x))", (int32, float64), float32)
    codes = formula("encode(x, y, like(y, 0))", (dtype, float32), int8, float32)
    return Recipe((Stage(Fold(sizes, "max", scale), (0,)),), Stage(codes, (0, 1)), (1,))


@functools.cache
def _asymmetric(dtype: DType) -> Recipe:
    values, ends = formula("x", (dtype,), float32, float32), (float32, float32)
    stages = (
        Stage(extreme_of(values, False), (0,)),
        Stage(extreme_of(values, True), (0,)),
        Stage(formula("asymmetric_scale(x, y)", ends, float32), (1, 2)),
        Stage(formula("asymmetric_offset(x, y)", ends, float32), (1, 2)),
    )
    return Recipe(stages, Stage(formula("encode(x, y, z)", (dtype, *ends), int8, float32), (0, 3, 4)), (3, 4))
