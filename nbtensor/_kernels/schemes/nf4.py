"""QLoRA's NormalFloat: 16 quantiles of the normal distribution, packed as bitsandbytes packs them."""

from __future__ import annotations

import itertools
import math

import numpy as np

from nbtensor._kernels.scalar.quantize import SMALLEST_NORMAL, step_for, times_inverse
from nbtensor._kernels.schemes.scheme import Scheme
from nbtensor._runtime.intrinsics import lookup, select
from nbtensor._runtime.jit import Scalar, jitable

LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def _threshold(low: float, high: float) -> float:
    """Return the largest float32 that is at least as near to `low` as to `high`."""
    middle = (low + high) / 2
    rounded = np.float32(middle)
    return float(rounded if float(rounded) <= middle else np.nextafter(rounded, np.float32(-1)))


THRESHOLDS = (*itertools.starmap(_threshold, itertools.pairwise(LEVELS)), math.inf)


@jitable
def step(absmax: Scalar) -> Scalar:
    return step_for(absmax, 1, 1)


@jitable
def encode(x: Scalar, step: Scalar) -> Scalar:
    """Find the nearest level by binary search. A tie goes to the lower level."""
    rescale = select(step < np.float32(SMALLEST_NORMAL), np.float32(2.0**64), 1)
    ratio = times_inverse(x * rescale, step * rescale)
    code = select(ratio > lookup(THRESHOLDS, 7), np.int32(8), 0)
    code = np.int32(code | select(ratio > lookup(THRESHOLDS, code | 3), np.int32(4), 0))
    code = np.int32(code | select(ratio > lookup(THRESHOLDS, code | 1), np.int32(2), 0))
    return np.uint8(code | (ratio > lookup(THRESHOLDS, code)))


@jitable
def level(code: Scalar) -> Scalar:
    return lookup(LEVELS, code)


SCHEME = Scheme("nf4", step, encode, level, bits=4, block_size=64, high_first=True, padding=7)
