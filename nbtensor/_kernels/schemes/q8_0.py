"""GGUF's Q8_0: blocks of 32 integers with a float16 scale. Codes use the scale before it is rounded."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import float16, int8
from nbtensor._kernels.scalar.quantize import clamped, times_inverse
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(absmax: Scalar) -> Scalar:
    return absmax / np.float32(127)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    """Round ties away from zero. The constant is the largest float32 below 0.5."""
    ratio = clamped(times_inverse(x, step), -127, 127)
    return np.int8(np.int32(ratio + math.copysign(np.float32(0.49999997), ratio)))


@jitable
def level(code: Scalar) -> Scalar:
    return np.float32(code)


SCHEME = Scheme(
    "q8_0", step, encode, level, bits=8, code=int8, scale=float16, block_size=32, integer_flip=0, gguf_type=8
)
