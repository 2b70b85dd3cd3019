"""The PTX that LLVM writes, where it has been wrong. The simulator does not run that code."""

import re

import numpy as np
import pytest

from nbtensor._kernels.scalar.arithmetic import shift_left, shift_right
from nbtensor._runtime.cuda import images
from nbtensor._runtime.cuda.kernel import direct
from nbtensor._runtime.intrinsics import pointer


@pytest.mark.parametrize("integer", [np.int64, np.uint64])
@pytest.mark.parametrize("shift", [shift_left, shift_right])
def test_a_shift_compares_all_64_bits_of_its_count(shift, integer):
    def run(address):
        words = pointer(address, integer)
        words[0] = shift(words[1], words[2])

    assert re.search(r"(setp\.\w+|min)\.u64", images.ptx(direct(run), "shift", 32, (9, 0)))
