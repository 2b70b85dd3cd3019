"""A pytest plugin that sends arrays of every size through the parallel kernels."""

import nbtensor as nbt
from nbtensor._kernels.cpu import tuning
from tests.paths import PATHS

sizes, threads = PATHS["parallel"]
vars(tuning).update(sizes)
nbt.set_num_threads(threads)
