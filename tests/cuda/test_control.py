"""Control flow and `vmap` on the GPU agree with unrolled eager code."""

import pytest

from tests.control.nests import assert_nest_agrees
from tests.control.programs import PROGRAMS, assert_as_unrolled

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transform", ["grad", "jvp"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program(program, transform):
    assert_as_unrolled(program, transform, "cuda")


@pytest.mark.parametrize("seed", range(12))
def test_a_nest(seed):
    assert_nest_agrees(seed, 2, "cuda")
