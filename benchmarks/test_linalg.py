"""Solvers beside SciPy's, and the gradient of a Gaussian process beside JAX's. All are in float64."""

import time

import numpy as np
import pytest
import scipy.linalg

import nbtensor as nbt
from benchmarks.calls import SETTLING_SECONDS

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def dominant(*shape):
    return normal(*shape) + shape[-1] * np.eye(shape[-1])


def bands(count, size):
    return normal(count, size) + 4 * count * (np.arange(count) == count // 2)[:, None]


ROWS = {  # a function of a namespace and arrays, and a function that makes those
    "triangular_500_by_500": (
        lambda L, a, b: L.solve_triangular(a, b),
        lambda: (dominant(500, 500), normal(500, 500)),
    ),
    "triangular_2000_by_1": (
        lambda L, a, b: L.solve_triangular(a, b),
        lambda: (dominant(2000, 2000), normal(2000)),
    ),
    "triangular_10_by_1": (lambda L, a, b: L.solve_triangular(a, b), lambda: (dominant(10, 10), normal(10))),
    "cho_factor_500": (lambda L, a: np.diagonal(L.cho_factor(a)[0]), lambda: (dominant(500, 500),)),
    "lu_factor_500": (lambda L, a: L.lu_factor(a)[0], lambda: (normal(500, 500),)),
    "tridiagonal_1e6": (
        lambda L, a, b: L.solve_banded((1, 1), a, b),
        lambda: (bands(3, 10**6), normal(10**6)),
    ),
    "five_bands_1e5": (
        lambda L, a, b: L.solve_banded((2, 2), a, b),
        lambda: (bands(5, 10**5), normal(10**5)),
    ),
    "lstsq_10000_by_50": (lambda L, a, b: L.lstsq(a, b)[0], lambda: (normal(10_000, 50), normal(10_000))),
    "expm_300": (lambda L, a: L.expm(a), lambda: (normal(300, 300) / 20,)),
    "expm_1000_of_4": (lambda L, a: L.expm(a), lambda: (normal(1000, 4, 4),)),
}


def timed(benchmark, name, *call):
    benchmark.group = f"linalg {name}"
    time.sleep(SETTLING_SECONDS)
    return benchmark(*call)


@pytest.mark.parametrize("library", ["scipy", "nbtensor"])
@pytest.mark.parametrize("name", ROWS)
def test_solver(benchmark, name, library):
    function, make = ROWS[name]
    arrays = make()
    expected = function(scipy.linalg, *arrays)
    given = (scipy.linalg, *arrays) if library == "scipy" else (nbt.linalg, *map(nbt.Tensor, arrays))
    found = np.asarray(timed(benchmark, name, function, *given))
    assert np.linalg.norm(found - expected) <= 1e-9 * np.linalg.norm(expected)


def evidence(xp, linalg):
    def loss(scales, x, y):
        distances = xp.sum(((x[:, None] - x) * scales) ** 2, axis=2)
        root = xp.linalg.cholesky(xp.exp(-0.5 * distances) + 0.1 * xp.eye(len(x)))
        white = linalg.solve_triangular(root, y, lower=True)
        return 0.5 * white @ white + xp.sum(xp.log(xp.diag(root)))

    return loss


PROCESS = np.ones(3), normal(500, 3), normal(500)


def test_gaussian_process_gradient(benchmark):
    slope = nbt.grad(evidence(nbt, nbt.linalg))
    found = timed(benchmark, "gaussian_process_gradient", nbt.fuse(slope), *map(nbt.Tensor, PROCESS))
    np.testing.assert_allclose(found, slope(*PROCESS), 1e-8)


def test_gaussian_process_gradient_by_jax(benchmark):
    jax, linalg = pytest.importorskip("jax"), pytest.importorskip("jax.scipy.linalg")
    with jax.enable_x64():
        slope, given = jax.jit(jax.grad(evidence(jax.numpy, linalg))), [*map(jax.numpy.array, PROCESS)]
        found = timed(benchmark, "gaussian_process_gradient", lambda: slope(*given).block_until_ready())
    np.testing.assert_allclose(found, nbt.grad(evidence(nbt, nbt.linalg))(*PROCESS), 1e-8)
