"""Random nests of transforms and control flow agree with unrolled eager code."""

import pytest

from tests.control.nests import assert_nest_agrees


@pytest.mark.parametrize("seed", range(40))
def test_a_nest(seed):
    assert_nest_agrees(seed, 2 + (seed >= 28))
