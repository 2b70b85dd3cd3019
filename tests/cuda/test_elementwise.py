"""Elementwise kernels on arrays large enough for vectors, tiles and many blocks."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._kernels.cuda import offsets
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

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 1e30, -1e30, np.inf, -np.inf, np.nan]
FUNCTIONS = """pow remainder floor_divide atan2 hypot copysign maximum logaddexp exp expm1 log log1p log10
    sqrt cbrt sin tan tanh sinh asinh acosh atanh erf erfc lgamma round sign"""


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("size", [40_000, 40_003])
def test_contiguous_arrays_go_by_vectors_and_a_tail(dtype, size):
    assert_as_on_cpu(lambda x, y: x + y, sample(dtype, size), sample(dtype, size, seed=1))


@pytest.mark.parametrize(
    "shapes",
    [
        ((300, 128), (128,)),
        ((300, 128), (300, 1)),
        ((300, 1), (128,)),
        ((300, 127), (127,)),
        ((9, 5, 7, 3, 40), (5, 1, 3, 1)),
    ],
)
@pytest.mark.parametrize("layout", [dense, shifted, spaced])
def test_broadcasting(shapes, layout):
    x, y = (sample("float32", *shape, seed=k) for k, shape in enumerate(shapes))
    assert_as_on_cpu(lambda x, y: x - y, x, y, layout=layout)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("shape", [(200, 300), (17, 2000), (3, 130, 100)])
def test_transposed_operands(dtype, shape):
    x, y = sample(dtype, *shape), sample(dtype, *shape, seed=1)
    assert_agrees(dense(x) + transposed(y), x + y)
    assert_agrees(transposed(x).copy(), x)


def test_the_result_is_laid_out_as_its_inputs():
    result = transposed(sample("float32", 200, 300)) * 2
    assert result.T.reshape(-1, copy=False).shape == (60_000,)
    assert_agrees(result, sample("float32", 200, 300) * 2)


@pytest.mark.parametrize("layout", [dense, transposed, spaced])
def test_in_place_and_overlapping_writes(layout):
    def update(x):
        x *= 2
        x[1:] += x[:-1]
        x[:, :200] = x[:, :200].T
        return x

    assert_as_on_cpu(update, sample("float32", 200, 300), layout=layout)


@pytest.mark.parametrize("source", ["bool", "int8", "uint64", "float16", "bfloat16", "float32", "float64"])
def test_casts(source):
    values = np.abs(sample("float64", 33_000) * 20).astype(nbt.result_type(source))
    for target in ("bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex64"):
        assert_as_on_cpu(lambda x, target=target: x.astype(target), values)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_half_widens_and_every_tie_rounds_to_even(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(nbt.result_type(half))
    wide = nbt.astype(every, "float32").numpy()
    np.testing.assert_array_equal(fetched(dense(every).astype("float32")), wide)
    ordered = np.sort(wide[np.isfinite(wide)])
    assert_as_on_cpu(lambda x: x.astype(half), ordered[1:] / 2 + ordered[:-1] / 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS.split())
def test_special_values(name, dtype):
    values = np.array(SPECIAL, dtype)
    function = getattr(nbt, name)
    operands = (values[:, None], values) if function.__code__.co_posonlyargcount == 2 else (values,)
    scale = 1 if name == "lgamma" else np.finfo(dtype).tiny  # NVIDIA bounds no relative error near its zeros
    assert_as_on_cpu(function, *operands, ulps=8, scale=scale)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift"])
def test_integer_edges(name, dtype):
    info = np.iinfo(dtype)
    values = np.array([*np.array([0, 1, -1, 7, -7, 8, 63, 64, 65]).astype(dtype), info.min, info.max], dtype)
    assert_as_on_cpu(getattr(nbt, name), values[:, None], values)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float32_trigonometry_is_accurate_at_every_size(name):
    random = np.random.default_rng(0)
    x = random.integers(0, 0x7F800000, 100_000, np.int32).view(np.float32)
    near_zeros = (np.arange(1, 60_000) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([x, -x[:1000], near_zeros, np.float32([16367173 * 2.0**72])])  # the nearest of all
    exact = getattr(np, name)(x.astype(np.float64))
    errors = np.abs(fetched(getattr(nbt, name)(dense(x))) - exact) / np.spacing(
        np.abs(exact).astype(np.float32)
    )
    assert errors.max() <= (4 if name == "tan" else 3)


def test_complex_arithmetic():
    x, y = sample("complex64", 100), sample("complex64", 100, seed=1)
    y[:2] = 1e30 + 1e30j, 1e-30j
    assert_as_on_cpu(
        lambda x, y: (x * y, x / y, abs(y), x.conj() - 2j, x == y, x.mean(), x.real * x.imag), x, y, ulps=8
    )


def test_a_number_needs_no_memory_until_it_is_written():
    x = nbt.asarray(2.5, device="cuda")
    doubled = x * 2
    x += 1
    x[...] = x * x
    assert (doubled.item(), x.item(), x[None].tolist()) == (5, 12.25, [12.25])


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000, 2**31 - 1, 2**31 + 1, 2**40 + 3, 2**62 + 1])
def test_division_by_multiplying_is_exact_for_64_bits(size):
    reciprocal, shift = offsets.divisor(size)
    for index in (0, size - 1, size, 2**32, 2**63 - 1, (2**63 - 1) // size * size - 1):
        assert (2 * index * (reciprocal % 2**64) >> 64) >> shift == index // size
