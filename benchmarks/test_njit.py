"""Each function of loops under Numba and nbtensor, and its gradient under nbtensor and JAX."""

import functools

import numba
import numpy as np
import pytest

import nbtensor as nbt
from benchmarks.njit import ROWS

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=5, warmup=True, warmup_iterations=3)


@functools.lru_cache(maxsize=1)
def prepare(name):
    """Return the row, followed by our value and gradient, with which the others must agree."""
    loops, in_jax, inputs = ROWS[name](np.random.default_rng(0))
    return loops, in_jax, inputs, nbt.value_and_grad(nbt.njit(loops))(*inputs)


def timed(benchmark, name, column, *call):
    benchmark.group = f"njit {name}"
    benchmark.extra_info |= {"njit": name, "column": column}
    return benchmark(*call)


@pytest.mark.parametrize("library", [numba, nbt], ids=["numba", "nbtensor"])
@pytest.mark.parametrize("name", ROWS, scope="module")
def test_value(benchmark, name, library):
    loops, _, inputs, (value, _) = prepare(name)
    result = timed(benchmark, name, library.__name__, library.njit(loops), *inputs)
    assert result == pytest.approx(value, 1e-10)


@pytest.mark.parametrize("name", ROWS, scope="module")
def test_gradient(benchmark, name):
    loops, _, inputs, (_, gradient) = prepare(name)
    result = timed(benchmark, name, "gradient", nbt.value_and_grad(nbt.njit(loops)), *map(nbt.Tensor, inputs))
    assert np.array_equal(result[1].numpy(), gradient)


@pytest.mark.parametrize("name", ROWS, scope="module")
def test_gradient_by_jax(benchmark, name):
    jax = pytest.importorskip("jax")
    _, in_jax, inputs, (_, gradient) = prepare(name)
    with jax.enable_x64():
        compiled, given = jax.jit(jax.value_and_grad(in_jax)), [*map(jax.numpy.array, inputs)]
        result = timed(benchmark, name, "jax", lambda: jax.block_until_ready(compiled(*given)))
        assert np.linalg.norm(np.asarray(result[1]) - gradient) <= 1e-9 * np.linalg.norm(gradient)
