"""A function and data that several files of tests share."""

import math

import numpy as np

import nbtensor as nbt

RANDOM = np.random.default_rng(3)
X, Y = RANDOM.normal(size=(2, 6))


def plain_smooth(x, rate):
    """An exponential average."""
    out, level = np.empty_like(x), 0.0
    for i in range(len(x)):
        level += rate * (math.sin(x[i]) - level)
        out[i] = level
    return out


smooth = nbt.njit(plain_smooth)


def assert_same(found, expected):
    if isinstance(expected, tuple | list):
        for x, y in zip(found, expected, strict=True):
            assert_same(x, y)
    else:
        np.testing.assert_allclose(
            nbt.asarray(found).detach().numpy(), nbt.asarray(expected).detach().numpy(), atol=1e-13
        )
