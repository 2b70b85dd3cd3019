"""The error message for values that cannot be quantized."""

from __future__ import annotations

import numpy as np

from nbtensor._base.dtypes import float32
from nbtensor._ops.comparison import isfinite
from nbtensor._tensor import Tensor


def describe_bad_value(x: Tensor, scheme: str) -> str:
    """Describe which value of `x` cannot be quantized, and why."""
    values = x.astype(float32, copy=False)
    finite = isfinite(values)
    place, need = finite.argmin(), "finite as a float32"
    if finite.all():
        place, need = abs(values).argmax(), f"smaller, as {scheme} keeps its scales in float16"
    where = tuple(map(int, np.unravel_index(int(place), x.shape)))
    return f"the value at {where} is {x[where].item()}, and must be {need}"
