"""Matrix products in the shapes of a network's layers, with float32 or bfloat16 weights, beside NumPy's."""

import numpy as np
import pytest

import nbtensor as nbt

pytestmark = pytest.mark.benchmark(max_time=0.3, min_rounds=5, warmup=True, warmup_iterations=3)

# The sizes m, k and n of (m, k) @ (k, n), and the order of each operand in memory.
PRODUCTS = {
    "layer": (2048, 128, 512, "CF"),
    "input_gradient": (2048, 512, 128, "CC"),
    "weight_gradient": (512, 2048, 128, "FC"),
    "square": (1024, 1024, 1024, "CC"),
    "few_columns": (2000, 2000, 8, "CC"),
    "few_rows": (8, 2000, 2000, "CC"),
    "one_token": (1, 576, 49152, "CF"),
}


@pytest.mark.parametrize("library", ["nbtensor", "nbtensor.bfloat16", "numpy"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(benchmark, name, library):
    """NumPy comes last, since its BLAS leaves threads spinning."""
    rows, depth, columns, orders = PRODUCTS[name]
    random = np.random.default_rng(0)
    a, b = (
        random.integers(-4, 5, shape).astype(np.float32, order)
        for shape, order in zip([(rows, depth), (depth, columns)], orders, strict=True)
    )
    right = b.astype(nbt.bfloat16) if library == "nbtensor.bfloat16" else b
    left, right = (a, b) if library == "numpy" else (nbt.asarray(a), nbt.asarray(right))
    benchmark.group = f"product: {name}"
    np.testing.assert_array_equal(benchmark(left.__matmul__, right)[-1], np.einsum("k,kj", a[-1], b))
