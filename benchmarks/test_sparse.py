"""Products of a sparse matrix with a vector and with 16 columns, plain and transposed, against SciPy's."""

import functools

import numpy as np
import pytest
import scipy.sparse

import nbtensor as nbt
from nbtensor import sparse

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)

SIZE = 250_000


def banded(random, size):
    """The five-point stencil of a square grid."""
    side = round(size**0.5)
    return scipy.sparse.diags_array(
        list(random.normal(size=5)), offsets=[-side, -1, 0, 1, side], shape=(size, size), format="csr"
    )


def with_entries(random, size, rows, columns):
    indices = rows.astype(np.int32), columns.astype(np.int32)
    return scipy.sparse.csr_array((random.normal(size=len(rows)), indices), (size, size))


def uniform(random, size):
    return with_entries(random, size, *random.integers(size, size=(2, 10 * size)))


def power_law(random, size):
    """A few rows and columns hold most of the entries, as the hubs of a graph do."""
    ranks = (size * random.random((2, 10 * size)) ** 4).astype(int)
    return with_entries(random, size, *random.permutation(size)[ranks])


PATTERNS = {"banded": banded, "random": uniform, "power_law": power_law}


@functools.lru_cache(maxsize=1)
def matrix_of(pattern):
    return PATTERNS[pattern](np.random.default_rng(0), SIZE)


@pytest.mark.parametrize("library", ["scipy", "nbtensor"])
@pytest.mark.parametrize("side", ["A", "A.T"])
@pytest.mark.parametrize("shape", [(SIZE,), (SIZE, 16)], ids=["vector", "matrix"])
@pytest.mark.parametrize("pattern", PATTERNS, scope="module")
def test_product(benchmark, pattern, shape, side, library):
    matrix = matrix_of(pattern) if side == "A" else matrix_of(pattern).T
    x = np.random.default_rng(1).normal(size=shape)
    left, right = (matrix, x) if library == "scipy" else (sparse.asarray(matrix), nbt.asarray(x))
    benchmark.group = f"sparse {pattern}: {side} @ {shape}"
    np.testing.assert_allclose(benchmark(left.__matmul__, right), matrix @ x, atol=1e-10)
