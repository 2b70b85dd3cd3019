"""A narrow matrix times a vector, as in a regression and its gradient, as a step of a compiled program.

A line of the matrix (a contiguous row or column) fits in registers, so the matrix is read once, in memory
order. The last register of a line overlaps the one before it, so that it needs no mask.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbtensor._base.dtypes import DType, float32, float64
from nbtensor._kernels.cpu import tuning
from nbtensor._kernels.scalar.nest import Launch

if TYPE_CHECKING:
    from nbtensor._kernels.cpu.loop_launches import LoopOperand

MAX_REGISTERS = 12  # registers for a line, of the 16 that AVX2 has
MIN_ACCUMULATORS = 3  # with fewer accumulators their latency is exposed, and BLAS is faster
BLOCK = 256  # lines that are summed before they join the total, which keeps rounding errors small


def launch(a: LoopOperand, b: LoopOperand, out: LoopOperand) -> Launch | None:
    """Return the launch for the one product on the last two axes, or None if it does not suit."""
    (rows, depth), columns, dtype = a.shape[-2:], b.shape[-1], out.dtype
    if 1 not in (rows, columns) or not a.dtype == b.dtype == dtype or dtype not in (float32, float64):
        return None
    matrix, vector, (kept, summed) = (a, b, (-2, -1)) if columns == 1 else (b, a, (-1, -2))
    if not 0 < matrix.shape[kept] * depth <= tuning.blas_task_work:
        return None
    # The matrix's axis `kept` has the length of the result. The vector and the result lie along `kept` too.
    # Each form needs a unit stride in the matrix's lines, and in the `adjacent` operand that matches them.
    for body, along, across, adjacent, stepped, fewest in (
        (_dots, summed, kept, vector, out, 1),
        (_weighted_sum, kept, summed, out, vector, MIN_ACCUMULATORS),
    ):
        size = matrix.shape[along]
        lanes = min(tuning.register_bytes() // dtype.itemsize, 1 << (size.bit_length() - 1))
        is_dense = matrix.strides[along] == adjacent.strides[kept] == dtype.itemsize
        if is_dense and size > 2 and fewest <= -(-size // lanes) <= MAX_REGISTERS:
            starts = [*map(str, range(0, size - lanes, lanes)), "last"]
            source = "\n".join([*_head(dtype, lanes), *body(starts, lanes, dtype)])
            places = [word for x in (matrix, vector, out) for word in (x.memory, x.offset)]
            steps = matrix.shape[across], matrix.strides[across], stepped.strides[kept], size - lanes
            return Launch(source, [*places, *steps], 1)
    return None


def _head(dtype: DType, lanes: int) -> list[str]:
    """Return the source that reads the launch's arguments. Addresses and strides are in bytes."""
    return [
        "matrix, vector = slots[words[0]] + words[1], slots[words[2]] + words[3]",
        "out = slots[words[4]] + words[5]",
        "lines, pitch, step, last = words[6], words[7], words[8], words[9]",
        f"zeros = splat(np.{dtype}(0), {lanes})",
    ]


def _dots(starts: Sequence[str], lanes: int, dtype: DType) -> list[str]:
    """Return the source for a product in which each line gives one element of the result."""
    terms = [f"load_lanes(line, {start}, {lanes}, {lanes}), w{k}" for k, start in enumerate(starts)]
    return [
        f"weights = pointer(vector, np.{dtype})",
        *(f"w{k} = load_lanes(weights, {start}, {lanes}, {lanes})" for k, start in enumerate(starts)),
        f"repeated = first_lanes({lanes * (len(starts) - 1)} - last, {lanes})",
        "for j in range(lines):",
        f"    line, target = pointer(matrix + j * pitch, np.{dtype}), pointer(out + j * step, np.{dtype})",
        f"    total = select(repeated, zeros, fma({terms[-1]}, zeros))",
        *(f"    total = fma({term}, total)" for term in terms[:-1]),
        "    target[0] = fold_lanes(total, 'add')",
    ]


def _weighted_sum(starts: Sequence[str], lanes: int, dtype: DType) -> list[str]:
    """Return the source for a product whose result is a weighted sum of the lines."""
    registers, kind = range(len(starts)), f"np.{dtype}"
    return [
        *(f"total{k} = zeros" for k in registers),
        f"for first in range(0, lines, {BLOCK}):",
        *(f"    part{k} = zeros" for k in registers),
        f"    for j in range(first, min(lines, first + {BLOCK})):",
        f"        line, weight = pointer(matrix + j * pitch, {kind}), pointer(vector + j * step, {kind})",
        f"        w = splat(weight[0], {lanes})",
        *(
            f"        part{k} = fma(load_lanes(line, {starts[k]}, {lanes}, {lanes}), w, part{k})"
            for k in registers
        ),
        *(f"    total{k} = {kind}(total{k} + part{k})" for k in registers),
        f"target = pointer(out, {kind})",
        *(f"store_lanes(target, {starts[k]}, {lanes}, total{k})" for k in registers),
    ]
