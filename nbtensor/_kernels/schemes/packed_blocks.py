"""GGUF's Q4_0 and Q5_0, and a 6-bit analogue: blocks of 32 integers with a float16 scale.

The scale is signed, so that the value of largest magnitude maps to the lowest level, which has no positive
counterpart.
"""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import float16
from nbtensor._kernels.scalar.quantize import clamped, times_inverse
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


def _scheme(bits: int, gguf_type: int | None) -> Scheme:
    zero_code, last_code = 1 << bits - 1, (1 << bits) - 1

    @jitable
    def step(extreme: Scalar) -> Scalar:
        return extreme / np.float32(-zero_code)

    @jitable
    def encode(x: Scalar, step: Scalar) -> Scalar:
        return np.uint8(np.int32(clamped(times_inverse(x, step) + np.float32(zero_code + 0.5), 0, last_code)))

    @jitable
    def level(code: Scalar) -> Scalar:
        return np.float32(np.int8(code - zero_code))

    return Scheme(
        f"q{bits}_0",
        step,
        encode,
        level,
        bits=bits,
        scale=float16,
        block_size=32,
        pair_distance=16,
        signed_peak=True,
        integer_flip=0,
        gguf_type=gguf_type,
    )


Q4_0, Q5_0, Q6_0 = _scheme(4, gguf_type=2), _scheme(5, gguf_type=6), _scheme(6, gguf_type=None)
