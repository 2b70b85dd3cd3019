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


def _call_c_library(u, v, out):
    """LLVM turns some of these powers into calls of other functions."""
    for i in range(len(u)):
        x, y = u[i], v[i]
        values = (
            np.tan(x), np.sin(x * 2**30), np.cos(x * 2**30), np.arcsin(x), np.arccos(x), np.arctan(x),
            np.arctan2(x, y), np.sinh(x), np.cosh(x), np.arcsinh(x), np.arccosh(y), np.arctanh(x),
            np.hypot(x, y), np.cbrt(x), np.log10(y), np.log2(y), math.erfc(x), math.lgamma(y), y % x,
            y**x, 2**x, 10**x, 2.0 ** (i % 4), np.floor(x), np.ceil(x), np.rint(x), np.trunc(y),
        )  # fmt: skip
        for k in range(len(values)):
            out[k, i] = values[k]


@check()
def c_library():
    """Windows has two C runtimes, whose last bits differ."""
    for dtype in (np.float32, np.float64):
        u, ours, expected = np.linspace(-0.9, 0.9, 200, dtype=dtype), *np.zeros((2, 27, 200), dtype)
        nbt.njit(_call_c_library)(u, 2 - u, ours)
        _call_c_library(u, 2 - u, expected)
        yield ours, expected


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
    # This loop is long enough to poll for signals, which reads the clock.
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
