"""The Open Compute Project's MXFP4: blocks of 32 4-bit floats, up to 6, whose scale is a power of two."""

from __future__ import annotations

import math

import numpy as np

from nbtensor._base.dtypes import uint8
from nbtensor._kernels.scalar.halves import from_float16
from nbtensor._kernels.scalar.quantize import small_float
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.intrinsics import from_bits, select, to_bits
from nbtensor._runtime.jit import Scalar, jitable


@jitable
def step(absmax: Scalar) -> Scalar:
    """Return `2 ** (floor(log2(absmax)) - 2)`, but no less than 2**-127."""
    exponent = (to_bits(absmax) >> 23) - 2
    return select(absmax < np.float32(math.inf), from_bits(absmax, max(exponent << 23, 1 << 22)), absmax)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return small_float(x / step, 2, 1, 6)


@jitable
def level(code: Scalar) -> Scalar:
    return from_float16(np.uint16((code & 8) << 12 | (code & 7) << 9)) * np.float32(2**14)


SCHEME = Scheme(
    "mxfp4", step, encode, level, bits=4, scale=uint8, block_size=32, pair_distance=16, gguf_type=39
)
