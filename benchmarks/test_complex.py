"""Complex ops and Fourier transforms beside NumPy, SciPy and PyTorch, and a gradient beside JAX."""

import importlib
import operator
import os

import numpy as np
import pytest
import scipy.fft

import nbtensor as nbt
from benchmarks.timing import timed

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)

ROWS = {  # the function, and the shape of its argument
    "square": ("square", (1000, 1000)),
    "abs": ("abs", (1000, 1000)),
    "exp": ("exp", (1000, 1000)),
    "sum": ("sum", (1000, 1000)),
    "fft2_256": ("fft.fft2", (256, 256)),
    "fft2_1024": ("fft.fft2", (1024, 1024)),
    "fft_1000_lines_of_1000": ("fft.fft", (1000, 1000)),
    "fft_20000_lines_of_16": ("fft.fft", (20_000, 16)),
    "irfft2_512": ("fft.irfft2", (512, 257)),
}


@pytest.mark.parametrize("library", ["nbtensor", "numpy", "torch"])
@pytest.mark.parametrize("name", ROWS)
def test_op(benchmark, name, library):
    """SciPy's transforms, on every core, stand in for NumPy's."""
    (path, shape), module = ROWS[name], pytest.importorskip(library)
    z = np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]
    home = importlib.import_module("scipy") if module is np and "fft" in path else module
    with scipy.fft.set_workers(os.cpu_count()):
        result = timed(benchmark, f"complex {name}", operator.attrgetter(path)(home), module.asarray(z))
    expected = operator.attrgetter(path)(np)(z)
    assert np.linalg.norm(np.array(result.tolist()) - expected) <= 1e-12 * np.linalg.norm(expected)


def phase_retrieval_loss(xp):
    return lambda phase, magnitudes: xp.sum(
        (xp.abs(xp.fft.fft2(xp.exp(1j * phase), norm="ortho")) - magnitudes) ** 2
    )


IMAGES = np.random.default_rng(0).random((2, 256, 256)) * [[[6]], [[1]]]


def test_phase_gradient(benchmark):
    gradient = nbt.grad(phase_retrieval_loss(nbt))
    result = timed(benchmark, "complex phase_gradient", nbt.fuse(gradient), *map(nbt.Tensor, IMAGES))
    np.testing.assert_allclose(result, gradient(*IMAGES), atol=1e-10)


def test_phase_gradient_by_jax(benchmark):
    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        gradient, given = jax.jit(jax.grad(phase_retrieval_loss(jax.numpy))), [*map(jax.numpy.array, IMAGES)]
        result = timed(benchmark, "complex phase_gradient", lambda: gradient(*given).block_until_ready())
    np.testing.assert_allclose(result, nbt.grad(phase_retrieval_loss(nbt))(*IMAGES), atol=1e-10)
