"""GGUF's Q4_0: 32 integers from -8 to 7 and a float16, whose sign makes the peak -8."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import float16
from nbtensor._kernels.scalar.quantize import clamped, times_inverse
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(peak: Scalar) -> Scalar:
    return peak / np.float32(-8)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return np.uint8(np.int32(clamped(times_inverse(x, step) + np.float32(8.5), 0, 15)))


@jitable
def level(code: Scalar) -> Scalar:
    return np.float32(np.int8(code - 8))


SCHEME = Scheme(
    "q4_0",
    step,
    encode,
    level,
    bits=4,
    scale=float16,
    block_size=32,
    pair_distance=16,
    signed_peak=True,
    integer_flip=0,
    gguf_type=2,
)
