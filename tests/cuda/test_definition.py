"""A reduction that has only a definition runs on a GPU, with no kernel of its own."""

import pytest

import nbtensor as nbt
from tests.ops.test_definition import VALUES, assert_right, results

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("axis", [0, 2])
def test_rows_and_strided_axes(axis):
    assert_right(results(nbt.Tensor(VALUES).to("cuda"), axis), axis)
