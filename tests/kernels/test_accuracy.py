"""Our own transcendental functions, over the whole range of each precision."""

import mpmath
import numpy as np
import pytest
import scipy.special

import nbtensor as nbt

FUNCTIONS = {
    "exp": (np.exp, mpmath.exp),
    "expm1": (np.expm1, mpmath.expm1),
    "log": (np.log, mpmath.log),
    "log1p": (np.log1p, mpmath.log1p),
    "tanh": (np.tanh, mpmath.tanh),
    "sigmoid": (scipy.special.expit, lambda x: 1 / (1 + mpmath.exp(-x))),
    "erf": (scipy.special.erf, mpmath.erf),
    "sin": (np.sin, mpmath.sin),
    "cos": (np.cos, mpmath.cos),
}
LIMIT = 3

pytestmark = [
    pytest.mark.parametrize("name", FUNCTIONS),
    pytest.mark.parametrize("path", ["small", "serial"], indirect=True),
]


def inputs(dtype, count):
    """Return random bit patterns, ordinary values, the edges of exp's range, and near multiples of pi / 2."""
    random = np.random.default_rng(0)
    patterns = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    edge = -np.log(float(np.finfo(dtype).smallest_subnormal))
    parts = [random.uniform(-reach, reach, count) for reach in (1, 8, edge)]
    parts += [random.integers(-600_000, 600_000, count) * (np.pi / 2), 1 + random.normal(size=count) * 1e-3]
    return np.concatenate([patterns[np.isfinite(patterns)], *parts], dtype=dtype)


def evaluate(name, x):
    return np.concatenate([getattr(nbt, name)(part).numpy() for part in np.array_split(x, len(x) // 2000)])


def test_float32_is_within_three_ulp(name, path):
    x = inputs(np.float32, 100_000)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name][0](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    ours, finite = evaluate(name, x), np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    assert (abs(ours[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= LIMIT


def test_float64_is_within_three_ulp(name, path):
    x = inputs(np.float64, 1000)
    with np.errstate(all="ignore"):
        rough = FUNCTIONS[name][0](x)
    ours, finite = evaluate(name, x), np.isfinite(rough)
    np.testing.assert_array_equal(ours[~finite], rough[~finite])
    with mpmath.workprec(100):
        for value, result in zip(x[finite].tolist(), ours[finite].tolist(), strict=True):
            saturates = abs(value) >= 1e4 and name not in ("log", "log1p", "sin", "cos")
            exact = FUNCTIONS[name][1](mpmath.mpf(np.sign(value) * 1e4 if saturates else value))
            assert abs(result - exact) <= LIMIT * mpmath.mpf(np.spacing(abs(float(exact)))), value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values(name, path, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name][0](x)
    ours = getattr(nbt, name)(x).numpy()
    np.testing.assert_array_equal(ours, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(ours[:2]), np.signbit(expected[:2]))
