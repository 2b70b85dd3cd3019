"""float8 with 2 bits of mantissa, up to 57,344: the upper byte of a float16."""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.scalar.halves import from_float16
from nbtensor._kernels.scalar.quantize import small_float, step_for
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(absmax: Scalar) -> Scalar:
    return step_for(absmax, 57344, 57344)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return small_float(x / step, 5, 2, 57344)


@jitable
def level(code: Scalar) -> Scalar:
    return from_float16(np.uint16(code << 8))


SCHEME = Scheme("fp8_e5m2", step, encode, level, bits=8)
