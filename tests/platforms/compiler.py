"""Generated code: `fuse`, control flow, `elementwise` and `njit`, with their gradients."""

import math

import numpy as np
import scipy.special

import nbtensor as nbt
from nbtensor import Tensor
from tests.platforms.check import check, normal, wide, with_gradients


@check("nest")
def fused_training_step():
    @nbt.fuse(strict=True)
    def loss(x, w, b):
        return nbt.logsumexp(nbt.tanh(x @ w + b), axis=1).mean()

    def reference(x, w, b):
        return scipy.special.logsumexp(np.tanh(x @ w + b), 1).mean()

    yield from with_gradients(loss, reference, normal(128, 64), normal(64, 48) / 8, normal(48))


def _of_the_c_library(xp, u):
    rounded = xp.floor(u) + xp.ceil(u) + xp.round(u) + xp.trunc(u) + u % 0.3
    circular = xp.tan(u) + xp.sin(1e9 * u) + xp.cos(1e9 * u) + xp.asin(u) + xp.acos(u) + xp.atan2(u, 1 - u)
    hyperbolic = xp.sinh(u) + xp.cosh(u) + xp.asinh(u) + xp.acosh(2 + u) + xp.atanh(u) + xp.hypot(u, 1 - u)
    return rounded + circular + hyperbolic + abs(u) ** 1.7 + xp.cbrt(u) + xp.log10(2 + u) + xp.log2(2 + u)


@check()
def c_library():
    """Windows has two C runtimes, whose last bits differ."""
    fused = nbt.fuse(lambda u: _of_the_c_library(nbt, u), strict=True)
    for dtype in (np.float32, np.float64):
        u = np.linspace(-0.9, 0.9, 2000, dtype=dtype)
        yield fused(Tensor(u)), _of_the_c_library(np, u)


@check()
def control_flow():
    def recurrence(xs, w):
        return nbt.scan(lambda h, x: (nbt.tanh(h @ w + x), None), nbt.zeros(xs.shape[1:], xs.dtype), xs)[0]

    def unrolled(xs, w):
        h = np.zeros(xs.shape[1:])
        for x in xs:
            h = np.tanh(h @ w + x)
        return h

    yield from with_gradients(recurrence, unrolled, wide(normal(10, 8, 32)), wide(normal(32, 32)) / 8)
    # Long enough to look for signals, which reads the clock.
    count = nbt.while_loop(lambda n: n < 3_000_000, lambda n: nbt.sqrt(n * n) + 1, Tensor(0.0, nbt.float64))
    yield count, np.float64(3_000_000), 0


@check()
def elementwise_loops():
    @nbt.elementwise
    def kepler(mean, eccentricity):
        anomaly = mean
        for _ in range(40):
            anomaly = mean + eccentricity * nbt.sin(anomaly)
        return anomaly

    def reference(mean, eccentricity):
        anomaly = mean
        for _ in range(40):
            anomaly = mean + eccentricity * np.sin(anomaly)
        return anomaly

    yield from with_gradients(kepler, reference, wide(normal(3000)), np.linspace(0, 0.5, 3000))


def _smoothed(x, w):
    out = np.zeros_like(x)
    for i in nbt.prange(1, len(x) - 1):
        out[i] = math.exp(-(x[i] ** 2)) + math.sin(x[i - 1]) * x[i + 1]
    return out.reshape(-1, len(w)) @ w


@check("added_product")
def njit():
    yield from with_gradients(nbt.njit(_smoothed), _smoothed, wide(normal(4096)), wide(normal(64, 64)))
    try:
        nbt.njit(lambda x, i: x[i])(np.ones(3), 3)
    except IndexError:
        return
    raise AssertionError("an index out of bounds was not caught")
