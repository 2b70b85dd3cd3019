"""Compiled control flow gives what unrolled eager code does, under each transform."""

import pytest

from tests.control.programs import PROGRAMS, TRANSFORMS, assert_as_unrolled

pytestmark = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_within_fuse(program, transform):
    assert_as_unrolled(program, transform)


@pytest.mark.parametrize("transform", ["grad", "second"])
def test_outside_fuse(program, transform):
    assert_as_unrolled(program, transform, is_fused=False)
