"""Every row of the sample table, under `vmap` and in forward mode."""

import pytest

from tests.control.rows import assert_row_batches, assert_row_pushes_forward
from tests.samples import TABLE


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_vmap(row):
    assert_row_batches(row, "float64" if "float64" in row.dtypes else row.dtypes[0], "cpu")


@pytest.mark.parametrize("row", [row for row in TABLE if row.order], ids=lambda row: row.name)
def test_forward_mode(row):
    assert_row_pushes_forward(row, "cpu")
