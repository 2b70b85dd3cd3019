"""Reductions by group id, with groups that reach each level of the segment tree."""

import numpy as np
import pytest

from nbtensor import ragged
from tests.cuda.checks import assert_as_on_cpu, sample

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "function",
    [ragged.segment_sum, ragged.segment_min, lambda x, **ids: ragged.segment_top_k(x, 3, **ids)],
    ids=["sum", "min", "top_k"],
)
def test_skewed_groups(function):
    """Whole numbers add exactly in any order, and tie often."""
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(7), [0, 31, 5000, 1, 88, 1024, 2]))
    x = (10 * sample("float64", len(ids), 2)).round() + 0.0
    assert_as_on_cpu(lambda x, ids: function(x, ids=ids, num_segments=8), x, ids.astype(np.int32))
