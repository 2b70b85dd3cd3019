"""Solvers beside SciPy's, and the gradient of a Gaussian process beside JAX's. All are in float64."""

import numpy as np
import pytest
import scipy.linalg

import nbtensor as nbt
from benchmarks.timing import timed

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def diagonally_dominant(*shape):
    return normal(*shape) + shape[-1] * np.eye(shape[-1])


def bands(count, size):
    return normal(count, size) + 4 * count * (np.arange(count) == count // 2)[:, None]


ROWS = {  # a function of a `linalg` module and arrays, and a function that makes the arrays
    "triangular_500_by_500": (
        lambda L, a, b: L.solve_triangular(a, b),
        lambda: (diagonally_dominant(500, 500), normal(500, 500)),
    ),
    "triangular_2000_by_1": (
        lambda L, a, b: L.solve_triangular(a, b),
        lambda: (diagonally_dominant(2000, 2000), normal(2000)),
    ),
    "triangular_10_by_1": (
        lambda L, a, b: L.solve_triangular(a, b),
        lambda: (diagonally_dominant(10, 10), normal(10)),
    ),
    "cho_factor_500": (
        lambda L, a: np.diagonal(L.cho_factor(a)[0]),
        lambda: (diagonally_dominant(500, 500),),
    ),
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


@pytest.mark.parametrize("library", ["scipy", "nbtensor"])
@pytest.mark.parametrize("name", ROWS)
def test_solver(benchmark, name, library):
    function, make = ROWS[name]
    arrays = make()
    expected = function(scipy.linalg, *arrays)
    given = (scipy.linalg, *arrays) if library == "scipy" else (nbt.linalg, *map(nbt.Tensor, arrays))
    result = np.asarray(timed(benchmark, f"linalg {name}", function, *given))
    assert np.linalg.norm(result - expected) <= 1e-9 * np.linalg.norm(expected)


def negative_log_likelihood(xp, linalg):
    def loss(scales, x, y):
        distances = xp.sum(((x[:, None] - x) * scales) ** 2, axis=2)
        factor = xp.linalg.cholesky(xp.exp(-0.5 * distances) + 0.1 * xp.eye(len(x)))
        whitened = linalg.solve_triangular(factor, y, lower=True)
        return 0.5 * whitened @ whitened + xp.sum(xp.log(xp.diag(factor)))

    return loss


PROCESS_INPUTS = np.ones(3), normal(500, 3), normal(500)


def test_gaussian_process_gradient(benchmark):
    gradient = nbt.grad(negative_log_likelihood(nbt, nbt.linalg))
    result = timed(
        benchmark, "linalg gaussian_process_gradient", nbt.fuse(gradient), *map(nbt.Tensor, PROCESS_INPUTS)
    )
    np.testing.assert_allclose(result, gradient(*PROCESS_INPUTS), 1e-8)


def test_gaussian_process_gradient_by_jax(benchmark):
    jax, linalg = pytest.importorskip("jax"), pytest.importorskip("jax.scipy.linalg")
    with jax.enable_x64():
        gradient, given = (
            jax.jit(jax.grad(negative_log_likelihood(jax.numpy, linalg))),
            [*map(jax.numpy.array, PROCESS_INPUTS)],
        )
        result = timed(
            benchmark, "linalg gaussian_process_gradient", lambda: gradient(*given).block_until_ready()
        )
    np.testing.assert_allclose(
        result, nbt.grad(negative_log_likelihood(nbt, nbt.linalg))(*PROCESS_INPUTS), 1e-8
    )
