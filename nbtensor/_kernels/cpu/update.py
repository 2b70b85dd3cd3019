"""An optimizer's step, in one pass over a parameter, its gradient and its states."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nbtensor._base.dtypes import Array, DType, int64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.program import define
from nbtensor._kernels.scalar.update import Update
from nbtensor._runtime.jit import Function
from nbtensor._runtime.kernel import address, kernel_family

GRAIN = 256  # tasks start at multiples of this many elements, so that no two threads write one cache line


def run(update: Update, arrays: Sequence[Array], numbers: Sequence[float]) -> None:
    """Apply `update` to `arrays`: the parameter, its gradient and its states, all contiguous."""
    size, words = arrays[0].size, np.array(numbers, float).view(int64).tolist()
    tasks = tuning.task_count(size, -(-size // GRAIN))
    _update(update, arrays[0].dtype).run(tasks, size, tasks, *map(address, arrays), *words)


@kernel_family
def _update(update: Update, dtype: DType) -> Function:
    body = [
        *update.preamble(dtype),
        f"grains = (size + {GRAIN - 1}) // {GRAIN}",
        f"for i in range(grains * task // tasks * {GRAIN}, min(size, "
        f"grains * (task + 1) // tasks * {GRAIN})):",
        *(f"    {line}" for line in update.statements(dtype)),
    ]
    return define(f"update(task, size, tasks, {update.arguments})", body)
