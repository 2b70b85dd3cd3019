"""Reductions, row kernels and scans, over teams of every size and over segments."""

import functools

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn.functional import cross_entropy
from tests.cuda.checks import (
    assert_agrees,
    assert_as_on_cpu,
    dense,
    fetched,
    sample,
    shifted,
    spaced,
    transposed,
)

pytestmark = pytest.mark.gpu

SHAPES = [
    ((300_001,), None),
    ((400_000,), None),
    ((3000, 12), 1),
    ((300, 200), 1),
    ((40, 1001), 1),
    ((3, 40_000), 1),
    ((3000, 12), 0),
    ((20_000, 3), 0),
    ((700, 200), 0),
    ((5, 8001), 0),
    ((30, 50, 40), 1),
    ((30, 50, 40), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("layout", [dense, transposed, spaced])
def test_sums_and_extremes(shape, axis, layout):
    x = sample("float32", *shape)
    assert_as_on_cpu(lambda x: x.sum(axis), x, ulps=1, layout=layout)
    assert_as_on_cpu(lambda x: x.max(axis), x, layout=layout)
    if not isinstance(axis, tuple):
        assert_as_on_cpu(lambda x: x.argmax(axis), x.round(), layout=layout)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float64"])
@pytest.mark.parametrize("axis", [None, 0])
def test_other_dtypes(dtype, axis):
    x = sample(dtype, 2100, 64)
    assert_as_on_cpu(lambda x: x.sum(axis), x, ulps=1000 if dtype == "float64" else 1)
    assert_as_on_cpu(lambda x: x.argmin(axis), x)


def test_the_first_nan_wins_across_segments():
    x = sample("float32", 400_000)
    x[[250_000, 390_000]] = np.nan
    assert dense(x).argmax().item() == 250_000
    assert np.isnan(dense(x).max().item())
    assert_as_on_cpu(lambda x: (nbt.nanargmax(x), nbt.nanmean(x), nbt.nanstd(x)), x, ulps=2)


def test_a_float32_sum_is_accurate_and_deterministic():
    x = dense(np.full((300_000, 2), 0.1, np.float32))
    assert_agrees(x.sum(0), np.full(2, np.float32(0.1).item() * 300_000, np.float32))
    noise = dense(sample("float64", 400_000))
    assert len({noise.sum().item() for _ in range(3)}) == 1


def test_products_survive_any_grouping_of_their_factors():
    x = np.tile([2.0**600, 2.0**-600], 40_000)
    assert dense(x).prod().item() == 1
    assert_agrees(dense(x).cumprod(), np.cumprod(x))
    doubling = np.r_[0, np.full(40_000, 2.0)]
    assert_agrees(dense(doubling).cumprod(), np.zeros(40_001))
    assert dense(np.array([5e-324, 2.0**1000, 3])).prod().item() == 3 * 2.0**-74


@pytest.mark.parametrize(
    "shape",
    [
        (3000, 12),
        (333, 100),
        (70, 512),
        (33, 1001),
        (9, 4096),
        (5, 8000),
        (3, 16384),
        (4, 16388),
        (3, 50_257),
        (2, 70_000),
    ],
)
def test_softmax_and_its_gradient_over_rows_of_every_length(shape):
    a, weights = 4 * sample("float32", *shape), sample("float32", *shape, seed=1)
    x = dense(a).requires_grad_()
    probabilities = nbt.softmax(x)
    assert_agrees(probabilities, nbt.softmax(a), ulps=16, scale=0)
    p = fetched(probabilities).astype(np.float64)
    exact = p * (weights - (p * weights).sum(1, keepdims=True))
    (grad,) = probabilities.gradient(x, gradient=weights)
    assert (np.abs(fetched(grad) - exact) <= 2**-21 * p * np.abs(weights).max()).all()


@pytest.mark.parametrize("length", [1001, 4096, 50_257])
def test_the_address_of_rows_changes_no_bit(length):
    x = 4 * sample("float32", 2 + 40_000 // length, length)
    assert_agrees(nbt.softmax(shifted(x)), fetched(nbt.softmax(dense(x))))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_the_online_softmax_survives_hard_rows(dtype):
    """Eight rows of an odd length start at every place in a vector."""
    x = sample("float32", 8, 33_001)
    x[0, :30_000] = x[1] = -np.inf
    x[2], x[3, -1], x[4, 17_000], x[5, 0] = np.linspace(-1, 1, x.shape[1]), 60, np.inf, np.nan
    x[6] -= 1e30
    x[7, ::2] = -np.inf
    with np.errstate(invalid="ignore"):
        ulps = 1 if dtype == "bfloat16" else 16
        assert_as_on_cpu(lambda x: x.softmax(), x.astype(nbt.result_type(dtype)), ulps=ulps, scale=0)
        assert_as_on_cpu(lambda x: x.logsumexp(1), x.astype(nbt.result_type(dtype)), ulps=ulps)


@pytest.mark.parametrize("shape", [(41, 1003), (5, 50_257)])
def test_cross_entropy_and_quantization_of_rows_with_ends_to_peel(shape):
    x, labels = 4 * sample("float32", *shape), np.arange(shape[0]) * 7
    x[0, -1] = x[1, 0] = 30
    assert_as_on_cpu(functools.partial(cross_entropy, reduction="none"), x, labels, ulps=4)
    assert_as_on_cpu(lambda x: nbt.quant.quantize(x, "int8").codes, x)
    x[-1, -1] = np.inf
    with pytest.raises(ValueError, match=rf"the value at \({shape[0] - 1}, {shape[1] - 1}\) is inf"):
        nbt.quant.quantize(dense(x), "int8")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_recipes_fused_and_in_passes(dtype, axis):
    def recipes(x):
        return (
            nbt.log_softmax(x, axis),
            x.logsumexp(axis),
            x.var(axis),
            nbt.normalize(x, axis),
            nbt.linalg.vector_norm(x, axis=axis),
        )

    assert_as_on_cpu(recipes, sample(dtype, 160, 256 + 3 * axis), ulps=1 if dtype == "bfloat16" else 16)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e38), ("float32", 1e-42), ("float64", 1e307), ("float64", 1e-320)]
)
@pytest.mark.parametrize("order", [2, 3])
def test_norms_neither_overflow_nor_underflow(dtype, size, order):
    x = np.array([[size, size, 0], [0, 0, 0], [np.inf, 1, 1], [np.nan, 1, np.inf]], dtype)
    norms = lambda x: (nbt.linalg.vector_norm(x, axis=1, ord=order), nbt.normalize(x, ord=order))  # noqa: E731
    assert_as_on_cpu(norms, x, ulps=4, scale=0)


def test_normalize_keeps_a_small_element_beside_a_huge_one():
    x = np.array([[1e150, 1e-150], [1e-125, 1e-320]])
    for normalize in (nbt.normalize, nbt.fuse(lambda x: nbt.normalize(x))):
        np.testing.assert_allclose(fetched(normalize(dense(x))), x / x[:, :1], rtol=1e-15)


def test_softmax_of_infinities():
    x = np.array([[-np.inf, 0, 1], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1]], np.float32)
    assert_as_on_cpu(lambda x: (x.softmax(), x.log_softmax(), x.logsumexp(1)), x, ulps=4)


@pytest.mark.parametrize(("shape", "axis"), [(shape, axis or 0) for shape, axis in SHAPES[:-1]])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_prefix_sums(shape, axis, dtype):
    assert_as_on_cpu(lambda x: x.cumsum(axis), sample(dtype, *shape), ulps=1)
