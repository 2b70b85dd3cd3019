"""A reduction keeps a plan for each dtype, rank and choice of options, which must never serve another."""

import numpy as np
import pytest

import nbtensor as nbt
from tests.checks import assert_same


@pytest.mark.parametrize("axis", [True, 1.0, (True,), (1.0,)])
def test_an_axis_that_only_equals_an_integer_is_refused(axis):
    x = nbt.ones((2, 3))
    x.sum(1), x.sum((1,))
    with pytest.raises(TypeError, match="axis must be an integer"):
        x.sum(axis)


def test_one_plan_serves_every_shape_of_a_rank():
    for shape in ((2, 4), (3, 8), (0, 2), (4, 1)):
        x = np.arange(np.prod(shape), dtype=float).reshape(shape)
        assert_same(nbt.mean(x, 1), x.mean(1))
        assert_same(nbt.var(x, 1, keepdims=True), x.var(1, keepdims=True))
        assert_same(nbt.max(x, 1), x.max(1))
    with pytest.raises(ValueError, match="no elements"):
        nbt.max(np.ones((2, 0)), 1)
