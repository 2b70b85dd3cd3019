"""Integers from -127 to 127, or with an offset, from -128."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import int8
from nbtensor._kernels.scalar.cost import Cost, costs
from nbtensor._kernels.scalar.quantize import nearest_code, step_for
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.jit import Scalar, jitable


@costs(Cost.TRIVIAL)
@jitable
def step(absmax: Scalar) -> Scalar:
    return step_for(absmax, 127, 127)


@costs(Cost.TRIVIAL)
@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    return nearest_code(x / step, -127, 127)


@costs(Cost.TRIVIAL)
@jitable
def level(code: Scalar) -> Scalar:
    return np.float32(code)


SCHEME = Scheme("int8", step, encode, level, bits=8, code=int8, lowest=-128, integer_flip=0)
