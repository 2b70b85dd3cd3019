"""Integers from -7 to 7, or with an offset, from -8, in two's complement. A byte's low half is first."""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.scalar.quantize import nearest_code, step_for
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(peak: Scalar) -> Scalar:
    return step_for(peak, 7, 7)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return np.uint8(nearest_code(x / step, -7, 7) & 15)


@jitable
def level(code: Scalar) -> Scalar:
    return np.float32(np.int8((code ^ 8) - 8))


SCHEME = Scheme("int4", step, encode, level, bits=4, lowest=-8, integer_flip=8)
