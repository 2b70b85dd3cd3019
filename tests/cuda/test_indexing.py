"""Reading and writing by index, and views."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nbtensor as nbt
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


def picks(size, *shape):
    return np.random.default_rng(2).integers(-size, size, shape)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex128"])
@pytest.mark.parametrize("width", [1, 6, 64])
@pytest.mark.parametrize("layout", [dense, shifted, transposed])
def test_rows_are_read_and_the_last_write_wins(dtype, width, layout):
    def read_and_write(x, index, values):
        before = x[index]
        x[index] = values
        return before, x

    assert_as_on_cpu(
        read_and_write,
        sample(dtype, 300, width),
        picks(300, 900),
        sample(dtype, 900, width, seed=1),
        layout=layout,
    )


@pytest.mark.parametrize(
    "key",
    [
        lambda i, j: (slice(None), i),
        lambda i, j: (i, slice(None), j),
        lambda i, j: (..., i[:, None], j),
        lambda i, j: (slice(None, None, -2), j, slice(1, 5)),
    ],
)
@pytest.mark.parametrize("layout", [dense, spaced])
def test_several_indices(key, layout):
    def read_and_write(x, i, j):
        before = x[key(i, j)]
        x[key(i, j)] = nbt.arange(before.size, dtype=x.dtype, device=x.device).reshape(before.shape)
        x[key(i[:3], j[:3])] = -1
        return before, x

    assert_as_on_cpu(
        read_and_write,
        sample("float32", 9, 10, 12),
        picks(9, 90),
        picks(10, 90).astype(np.int8),
        layout=layout,
    )


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(70_000,), (70, 33), (70, 16)])
def test_scatter_add_gives_the_bits_of_the_cpu(dtype, shape):
    assert_as_on_cpu(
        nbt.index_add, sample(dtype, *shape), picks(shape[0], 5000), sample(dtype, 5000, *shape[1:], seed=1)
    )


@pytest.mark.parametrize(("axis", "size"), [(0, 6), (1, 6), (0, 7)])
def test_scatter_add_with_many_duplicates_is_right_and_deterministic(axis, size):
    index = np.random.default_rng(0).permutation(np.repeat(np.arange(6), [1, 255, 257, 0, 768, 9000]))
    x, values = np.ones((6, size)), np.moveaxis(sample("float64", index.size, size), 0, axis)
    first, second = (nbt.index_add(dense(x), index, values, axis) for _ in range(2))
    assert_agrees(first, fetched(second))
    assert_agrees(first, nbt.index_add(x, index, values, axis), ulps=4000)


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
def test_masks(dtype, share):
    def masked(x, mask):
        chosen = x[mask]
        x[mask] = 3
        x[~mask] = x[~mask][::-1]
        return chosen, x, *nbt.nonzero(mask)

    assert_as_on_cpu(masked, sample(dtype, 301, 111), np.random.default_rng(0).random((301, 111)) < share)


@pytest.mark.parametrize(("bad", "dtype"), [(300, "int64"), (-301, "int16"), (2**64 - 1, "uint64")])
def test_an_index_out_of_bounds_raises_before_any_write(bad, dtype):
    x, index = nbt.zeros(300, device="cuda"), (picks(300, 50_000) % 300).astype(dtype)
    index[40_000] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 300"):
        x[dense(index)] = 1
    assert not x.any()


@given(st.data())
def test_views_are_those_of_numpy(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    a = np.arange(math.prod(shape)).reshape(shape)
    x = dense(a)
    for _ in range(2):
        key = data.draw(hnp.basic_indices(a.shape, allow_newaxis=True))
        order = data.draw(st.permutations(range(np.ndim(a[key]))))
        a, x = np.asarray(a[key]).transpose(order), nbt.permute_dims(x[key], order)
    assert_agrees(x, a)
    factors = [size for size in (2, 3, 4, 6) if a.size and a.size % size == 0]
    sizes = data.draw(st.permutations([data.draw(st.sampled_from([1, *factors])), 1, -1]))
    try:
        expected = a.reshape(sizes, copy=False)
    except ValueError:
        with pytest.raises(ValueError, match="without a copy"):
            x.reshape(sizes, copy=False)
    else:
        assert_agrees(x.reshape(sizes, copy=False), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("count", [4, 1000])
def test_scatter_add_sums_in_float64(dtype, count):
    values = dense(np.array([2**15, *[2**-12] * count, -(2**15)])).astype(dtype)
    total = nbt.index_add(nbt.zeros(2, dtype, device="cuda"), [1] * len(values), values)
    assert total.tolist() == [0, count * 2**-12]


def test_the_gradient_of_overlapping_pools_sums_in_float64():
    x = dense(np.float32([[[0, 0, 0, 0, 9, 0, 0, 0, 0]]])).requires_grad_()
    seed = dense(np.float32([[[2**24, 1, 1, 1, 1]]]))
    assert nbt.nn.functional.max_pool1d(x, 5, 1).gradient(x, gradient=seed)[0].max().item() == 2**24 + 4
