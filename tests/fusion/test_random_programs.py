"""Whole programs that Hypothesis builds give the same results fused as eagerly."""

from hypothesis import given, settings

from tests.fusion.programs import PROGRAMS, assert_runs_alike


@settings(max_examples=60)
@given(PROGRAMS)
def test_random_programs(description):
    assert_runs_alike(description, "cpu")
