"""Elementwise programs in which an input is transposed relative to the result.

A thread block takes a square tile. It reads such inputs along their contiguous axis, and transposes them in
shared memory, whose rows are padded to avoid bank conflicts.
"""

from __future__ import annotations

import math
from typing import Any

from nbtensor._kernels.cuda import tuning
from nbtensor._kernels.cuda.offsets import locator, table_for
from nbtensor._kernels.cuda.operands import Form, Reader, compound, define_direct, loop
from nbtensor._kernels.layout import Axis
from nbtensor._kernels.scalar.program import Program, in_memory, stored
from nbtensor._runtime.cuda.gpu import Gpu
from nbtensor._runtime.cuda.kernel import THREADS, CudaKernel, kernel_family, min_blocks
from nbtensor._runtime.jit import Function

SHORTEST = 16  # an axis shorter than this would leave most of a tile empty


def plan(
    gpu: Gpu, program: Program, forms: tuple[Form, ...], axes: list[Axis]
) -> tuple[CudaKernel, int, tuple[Any, ...]] | None:
    """The kernel, its blocks and its leading arguments, or None if tiles are of no use."""
    *outer, column = axes
    crossing = [
        (abs(axis.strides[k]), place)
        for place, axis in enumerate(outer)
        for k in range(len(program.inputs))
        if 0 < abs(axis.strides[k]) < abs(column.strides[k]) and min(axis.size, column.size) >= SHORTEST
    ]
    if not crossing:
        return None
    row = outer.pop(min(crossing)[1])
    transposed = tuple(
        k for k in range(len(program.inputs)) if 0 < abs(row.strides[k]) < abs(column.strides[k])
    )
    input_bytes = sum(
        kind.itemsize for kind, form in zip(program.inputs, forms, strict=False) if form[2] is not None
    )
    if input_bytes > 40:  # more than shared memory holds
        return None
    side = 64 if input_bytes <= 8 and min(row.size, column.size) >= 64 else 32
    # Two extra operands count the rows and the columns.
    grid = [Axis(axis.size, (*axis.strides, 0, 0)) for axis in outer]
    for axis, counters in ((row, (1, 0)), (column, (0, 1))):
        grid.append(
            Axis(tuning.ceil_div(axis.size, side), tuple(side * step for step in axis.strides + counters))
        )
    reader = Reader.of(program.inputs, forms, None, 1, side * side // THREADS)
    arguments = row.size, column.size, table_for(gpu, grid, len(forms) + 2), *row.strides, *column.strides
    return _transposed(program, reader, transposed, side), math.prod(axis.size for axis in grid), arguments


@kernel_family
def _transposed(program: Program, reader: Reader, transposed: tuple[int, ...], side: int) -> Function:
    """A thread's `near` index runs along the contiguous axis: down a `transposed` input, across the rest."""
    last = len(program.inputs)

    def offset(k: int) -> str:
        row, column = ("near", "line") if k in transposed else ("line", "near")
        return f"at[{k}] + min({row}, height - 1) * down{k} + min({column}, width - 1) * across{k}"

    def over_lines(*lines: str) -> list[str]:
        return loop("u", reader.vectors, f"line = far + u * {THREADS // side}", *lines)

    body = [
        f"result, at = registers(np.{in_memory(program.dtype)}, 1), registers(np.int64, {last + 3})",
        *(f"tile{k} = shared(np.{in_memory(program.inputs[k])}, {side * (side + 1)})" for k in transposed),
        *reader.declarations(),
        "locate(table, block_index(), 0, block_index(), at)",
        f"height, width = min({side}, rows - at[{last + 1}]), min({side}, columns - at[{last + 2}])",
        f"near, far, e = thread_index() & {side - 1}, thread_index() >> {tuning.ceil_log2(side)}, 0",
        *over_lines(*reader.loads(offset)),
        *over_lines(*(f"tile{k}[line * {side + 1} + near] = r{k}[u]" for k in transposed)),
        "barrier()",
        *over_lines(
            *compound(
                "if (line < height) & (near < width)",
                *(f"r{k}[u] = tile{k}[near * {side + 1} + line]" for k in transposed),
                *reader.values(),
                *program.statements(),
                f"result[0] = {stored(program.dtype, program.result)}",
                f"store(out + {offset(last)}, result, 0, 1)",
            )
        ),
    ]
    strides = ", ".join(f"{name}{k}" for name in ("down", "across") for k in range(last + 1))
    signature = f"run(rows, columns, table, {strides}, {reader.parameters}, out)"
    return min_blocks(3, define_direct(signature, body, locate=locator(last + 3, 1)))
