"""The comparison on which the smoke suite rests."""

import numpy as np
import pytest

from tests.platforms.check import _compare

EXPECTED = np.float32([0.1, 0.2])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64])
def test_a_result_of_another_dtype_is_refused(dtype):
    with pytest.raises(AssertionError, match="the dtype is"):
        _compare(EXPECTED.astype(dtype), EXPECTED)


def test_rounding_errors_pass_but_a_narrower_computation_does_not():
    _compare(np.nextafter(EXPECTED, 1), EXPECTED)
    with pytest.raises(AssertionError):
        _compare(EXPECTED.astype(np.float16).astype(np.float32), EXPECTED)
