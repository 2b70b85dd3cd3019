"""An optimizer's step, in one pass over a parameter, its gradient and its states."""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType
from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.operands import bits_of, compound, define_direct
from nbtensor._kernels.scalar.update import Update
from nbtensor._runtime.cuda.kernel import THREADS, kernel_family
from nbtensor._runtime.jit import Function


def run(update: Update, arrays: Sequence[DeviceArray], numbers: Sequence[float]) -> None:
    """Apply `update` in place. `arrays` are the parameter, the gradient and the states, all contiguous."""
    first = arrays[0]
    if first.size:
        blocks = tuning.ceil_div(first.size, THREADS)
        _update(update, first.dtype).run(first.gpu, blocks, first.size, *arrays, *map(bits_of, numbers))


@kernel_family
def _update(update: Update, dtype: DType) -> Function:
    body = [
        f"i = block_index() * {THREADS} + thread_index()",
        *compound("if i < size", *update.preamble(dtype), *update.statements(dtype)),
    ]
    return define_direct(f"run(size, {update.arguments})", body)
