"""A trace indexes its arrays with no parsing, so they must take and refuse the keys that NumPy does."""

import itertools

import numpy as np
import pytest

from nbtensor._base.device_array import DeviceArray

ITEMS = [0, -3, 3, 2**70, np.int64(1), None, ..., 0.5, *np.s_[:, 1:, ::-2, 5:9, 2:0:-1, ::0, 0.5:]]


def test_a_key_gives_the_view_or_the_error_that_it_does_in_numpy():
    real = np.arange(12).reshape(3, 4)
    array = DeviceArray(None, None, 0, real.shape, real.dtype)
    for key in [*itertools.product(ITEMS, repeat=2), *itertools.product([1, None, ..., slice(2)], repeat=4)]:
        try:
            wanted = real[key if ... in key else (*key, ...)]
        except (IndexError, OverflowError, TypeError, ValueError):
            with pytest.raises((IndexError, TypeError, ValueError)):
                array[key]
        else:
            view = array[key]
            found = np.ndarray(view.shape, view.dtype, real, view.address, view.strides)
            np.testing.assert_array_equal(found, wanted, strict=True)
