"""Ops that choose between NumPy and a kernel by several size thresholds, tested on each side of each one."""

import numpy as np
import pytest

import nbtensor as nbt

SHAPES = [(size // width, width) for size in 3 ** np.arange(6, 14) for width in (1, 8, 100)]
every_size = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"{shape[0]}x{shape[1]}")


def case(shape, dtype):
    """Return a table, repeating indices, and a row for each index. Integers add exactly in any order."""
    random = np.random.default_rng(0)
    table, rows = (random.integers(-3, 4, size).astype(dtype) for size in ((50, shape[1]), shape))
    return table, random.integers(-50, 50, shape[0]), rows


@every_size
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_reading_writing_and_adding_at_indices(shape, dtype):
    table, indices, rows = case(shape, dtype)
    np.testing.assert_array_equal(nbt.asarray(table)[indices], table[indices])
    total = table.copy()
    np.add.at(total, indices, rows)
    np.testing.assert_array_equal(nbt.index_add(table, indices, rows), total)
    written = nbt.Tensor(table)
    written[indices] = table[indices] = rows
    np.testing.assert_array_equal(written, table)


@every_size
@pytest.mark.parametrize(
    "read", [lambda x, indices: x[indices], lambda x, indices: nbt.take(x, indices, axis=0)]
)
def test_repeated_indices_each_add_to_the_gradient(shape, read):
    table, indices, rows = case(shape, "float32")
    x, expected = nbt.Tensor(table, requires_grad=True), np.zeros_like(table)
    (read(x, indices) * rows).sum().backward()
    np.add.at(expected, indices, rows)
    np.testing.assert_array_equal(x.grad, expected)


@every_size
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_copies_and_plain_arithmetic(shape, dtype):
    rows = case(shape, dtype)[2]
    x = nbt.Tensor(rows)
    np.testing.assert_array_equal(x.astype(nbt.float64), rows)
    np.testing.assert_array_equal(x * x - 1, rows * rows - 1)
    x += x[::-1]
    np.testing.assert_array_equal(x, rows + rows[::-1])
