import numpy as np
import pytest

import nbtensor as nbt
from nbtensor._runtime import launcher
from nbtensor._runtime.kernel import Kernel, Scratch

INT64 = np.dtype(np.int64)


@Kernel
def scaled(task, out, factor):
    out[task] = factor * 3 / 2


@Kernel
def counted(task, out, spare, length):
    for i in range(length):
        spare[i] = task
    for i in range(length):
        out[task] += spare[i]


def test_each_kind_of_argument_gets_its_own_code():
    for dtype in (np.float32, np.float64):
        for factor in (3, 0.5, True, np.int32(-7)):
            scaled.run(1, out := np.zeros(1, dtype), factor)
            assert out[0] == factor * 3 / 2


@pytest.mark.parametrize(("factor", "error"), [("3", TypeError), (None, TypeError), (2**63, OverflowError)])
def test_an_argument_that_does_not_fit_64_bits_is_refused(factor, error):
    with pytest.raises(error):
        scaled.run(1, np.zeros(1), factor)


def test_scratch_grows_with_its_length_and_the_threads_and_is_not_kept_when_large():
    for threads, length in ((1, 10), (4, 10), (4, 20_000), (2, 3_000_000), (3, 10)):
        nbt.set_num_threads(threads)
        counted.run(9, out := np.zeros(9, INT64), Scratch(INT64, length), length)
        assert out.tolist() == [task * length for task in range(9)]
    assert launcher._caller.context.nbytes < 2 * 8 * 3_000_000
