"""Every row of the sample table, under `vmap` and in forward mode."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._control import entry
from nbtensor._graph import trace
from tests.control.rows import assert_row_batches, assert_row_pushes_forward
from tests.samples import TABLE


@pytest.mark.parametrize(
    ("row", "dtype"),
    [
        pytest.param(row, dtype, id=f"{row.name}-{dtype}")
        for row in TABLE
        for dtype in row.dtypes
        if row.name != "dropout" and dtype in (row.dtypes[0], "float64", "complex128")
    ],
)
def test_vmap(row, dtype):
    entry._entry.cache_clear()  # the rows share one code object, and so what its guards have learnt
    assert_row_batches(row, dtype, "cpu")


@pytest.mark.parametrize(
    "row",
    [row for row in TABLE if "float64" in row.dtypes and row.name != "dropout"],
    ids=lambda row: row.name,
)
def test_vmap_with_the_kernels_for_large_tensors(row, monkeypatch):
    monkeypatch.setattr(trace, "LARGE", 0)
    entry._entry.cache_clear()
    assert_row_batches(row, "float64", "cpu")
    entry._entry.cache_clear()


@pytest.mark.parametrize(
    ("row", "dtype"),
    [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in TABLE for dtype in row.differentiated],
)
def test_forward_mode(row, dtype):
    assert_row_pushes_forward(row, dtype, "cpu")


def test_a_kernel_of_very_many_branches_compiles():
    x = nbt.Tensor(np.random.default_rng(0).normal(size=(4, 4))).T
    hessian = nbt.hessian(lambda x: (nbt.interp(x, nbt.sort(x[0]), x[1]) ** 2).sum())
    np.testing.assert_allclose(nbt.fuse(hessian)(x).numpy(), hessian(x).numpy(), rtol=1e-9, atol=1e-9)
