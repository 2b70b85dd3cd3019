"""Scatter-adds of narrow floats are summed in float64 and rounded once, on every path."""

import tracemalloc

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.nn import functional
from tests.checks import assert_same, tracked

LOST_ONES = np.float32([2**24, 1, 1, 1, 1])  # float32 rounds each 1 away


def added_in_float64(x, key, values):
    totals = x.astype(np.promote_types(x.dtype, np.float64))
    np.add.at(totals, key, values)
    return totals.astype(x.dtype)


@pytest.mark.parametrize("rows", [1, 20_000])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_small_terms_survive_a_large_one(path, rows, dtype):
    total = nbt.index_add(nbt.zeros(rows, dtype), [0, -rows, 0, 0, 0], LOST_ONES)
    assert total[0].item() == 2**24 + 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 20_000])
def test_half_precision_is_summed_in_float64(path, dtype, rows):
    values = nbt.Tensor([2**15, 2**-12, -(2**15)], dtype)
    assert nbt.index_add(nbt.zeros(rows, dtype), [0, 0, 0], values)[0].item() == 2**-12


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [((9,), 0, 300), ((3000,), 0, 40), ((30, 20), 0, 45), ((9000, 20), 0, 12_000), ((3, 40, 17), 1, 50),
     ((5, 1100), 0, 9), ((1, 20), 0, 30), ((4, 3000), 1, 70), ((6, 20), 0, 0)],
)  # fmt: skip
@pytest.mark.parametrize("order", "CF")
def test_index_add_gives_the_bits_of_a_float64_sum(path, shape, axis, count, order):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32).copy(order)
    indices = random.integers(-shape[axis], shape[axis], count)
    values = random.standard_normal(x.take(indices, axis).shape, np.float32).copy(order)
    expected = added_in_float64(x, (*[slice(None)] * axis, indices), values)
    assert_same(nbt.index_add(x, indices, values, axis), expected)


def test_rows_before_and_after_those_picked_are_copied(parallel):
    x, indices = np.arange(160, dtype=np.float32).reshape(8, 20), np.tile([2, 5], 6)
    assert_same(nbt.index_add(x, indices, 1), added_in_float64(x, indices, 1))


@pytest.mark.parametrize("rows", [4, 700])
@pytest.mark.parametrize(
    ("view", "key"),
    [
        (lambda x: x, lambda i, j: (i, j)),
        (lambda x: x, lambda i, j: (i, slice(None), j)),
        (lambda x: x[::-1, :, ::-2], lambda i, j: (i[:, None], j)),
        (lambda x: x[::-1], lambda i, j: i),
        (lambda x: x.T, lambda i, j: (..., i)),
    ],
)
def test_the_gradient_of_indexing_gives_the_bits_of_a_float64_sum(path, rows, view, key):
    random, x = np.random.default_rng(0), tracked(np.zeros((rows, 3, 18), np.float32))
    key = key(random.integers(-4, 4, 40), random.integers(-3, 3, 40))
    picked, expected = view(x)[key], np.zeros(x.shape)
    seed = random.standard_normal(picked.shape, np.float32)
    np.add.at(view(expected), key, seed)
    assert_same(picked.gradient(x, gradient=seed)[0], expected.astype(np.float32))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: nbt.take(x, [0] * 5, 0),
        lambda x: nbt.take_along_axis(x, [[0]] * 5, 0),
        lambda x: nbt.repeat(x, [5, 0, 0, 0, 0], 0),
        lambda x: functional.embedding([0] * 5, x),
        lambda x: functional.max_pool1d(nbt.pad(x.T[None], [(0, 0), (0, 0), (4, 0)]), 5, 1)[0].T,
    ],
)
def test_every_gather_has_an_accurate_gradient(path, read, create_graph):
    x = tracked([[9], [1], [1], [1], [1]], nbt.float32)
    (gradient_of_x,) = read(x).gradient(x, gradient=tracked(LOST_ONES[:, None]), create_graph=create_graph)
    assert gradient_of_x[0].item() == 2**24 + 4


@pytest.mark.parametrize("rows", [1, 5_000_000])
def test_the_mean_over_many_equal_ids_has_gradient_one(rows):
    table = nbt.zeros((rows, 1), nbt.float32, requires_grad=True)
    functional.embedding(nbt.zeros(2_000_000, nbt.int64), table).mean().backward()
    assert table.grad[0].item() == 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("count", [10, 1000])
def test_few_indices_into_a_large_table_need_no_float64_copy_of_it(dtype, count):
    table = nbt.zeros((100_000, 32), dtype, requires_grad=True)
    loss = table[np.arange(count) * 7].sum()
    loss.gradient(table)  # compiles
    nbt.empty_cache()
    tracemalloc.start()
    try:
        loss.gradient(table)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * table.nbytes
