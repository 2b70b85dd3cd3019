"""int4, int5 and int6: two's complement integers. The most negative one is used only with an offset."""

from __future__ import annotations

import numpy as np

from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.quantize import nearest_code, step_for
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


def _scheme(bits: int, pair_distance: int) -> Scheme:
    sign, mask = 1 << bits - 1, (1 << bits) - 1
    top = sign - 1

    @costs(Cost.TRIVIAL)
    @jitable
    def step(absmax: Scalar) -> Scalar:
        return step_for(absmax, top, top)

    @costs(Cost.TRIVIAL)
    @jitable
    def encode(x: Scalar, step: Scalar) -> Scalar:
        return np.uint8(nearest_code(x / step, -top, top) & mask)

    @costs(Cost.TRIVIAL)
    @jitable
    def level(code: Scalar) -> Scalar:
        return np.float32(np.int8((code ^ sign) - sign))

    return Scheme(
        f"int{bits}",
        step,
        encode,
        level,
        bits=bits,
        lowest=-sign,
        integer_flip=sign,
        pair_distance=pair_distance,
    )


INT4, INT5, INT6 = _scheme(4, pair_distance=1), _scheme(5, pair_distance=16), _scheme(6, pair_distance=16)
