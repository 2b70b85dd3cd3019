"""float8 with 3 bits of mantissa, up to 448. It has no infinity."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._kernels.scalar.halves import from_float16
from nbtensor._kernels.scalar.quantize import small_float, step_for
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.intrinsics import select
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(absmax: Scalar) -> Scalar:
    return step_for(absmax, 448, 448)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return small_float(x / step, 4, 3, 448)


@jitable
def level(code: Scalar) -> Scalar:
    value = from_float16(np.uint16((code & 0x80) << 8 | (code & 0x7F) << 7)) * np.float32(2**8)
    return select(code & 0x7F == 0x7F, np.float32(math.nan), value)


SCHEME = Scheme("fp8_e4m3", step, encode, level, bits=8)
