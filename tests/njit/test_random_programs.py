"""Random programs of loops, branches, overwrites and aliases have the gradients of finite differences."""

import numpy as np
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

from nbtensor._njit import memory
from tests.njit import random_programs
from tests.njit.checks import check, defined, is_well_conditioned


def check_random(random, **options):
    note(source := random_programs.source(random))
    function = defined(source)
    arguments = random_programs.arguments(np.random.default_rng(random.randrange(1000)))
    assume(is_well_conditioned(function, *arguments))
    check(function, *arguments, **options)


@settings(max_examples=50)
@given(st.randoms(use_true_random=True))
def test_gradients(random):
    check_random(random)


@settings(max_examples=10)
@given(st.randoms(use_true_random=True))
def test_tangents_and_second_derivatives(random):
    check_random(random, order=2)


@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_gradients_with_a_checkpoint_at_each_iteration(monkeypatch, random):
    monkeypatch.setattr(memory.CallMemory, "_checkpoint_bytes", lambda _: 0)
    check_random(random, stack_budget=64)
