"""Every row of the sample table, traced and then replayed on other values."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.fusion.replays import assert_row_replays
from tests.samples import TABLE

BY_DTYPE = [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in TABLE for dtype in row.dtypes]


@pytest.mark.parametrize(("row", "dtype"), BY_DTYPE)
def test_values_and_gradients(row, dtype):
    assert_row_replays(row, dtype, "cpu")


@pytest.mark.parametrize("row", [row for row in TABLE if row.bad], ids=lambda row: row.name)
@pytest.mark.filterwarnings("ignore::nbtensor.PerformanceWarning")
def test_bad_input_raises_as_in_the_eager_function(row):
    for error, call in row.bad:
        arguments = [nbt.Tensor(a) if isinstance(a, np.ndarray) else a for a in call.arguments]
        with pytest.raises(error, match=row.name):
            nbt.fuse(row.function)(*arguments, **call.options)
