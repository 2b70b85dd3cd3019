"""The sum over one pooling window. `rows` and `columns` each point to a start index and a count."""

from __future__ import annotations

from nbtensor._runtime.jit import Pointer, Scalar, jitable


@jitable
def window_sum(plane: Pointer, width: int, rows: Pointer, columns: Pointer) -> Scalar:
    total = 0.0
    for i in range(rows[0], rows[0] + rows[1]):
        at, stop = i * width + columns[0], i * width + columns[0] + columns[1]
        while at < stop:
            total, at = total + plane[at], at + 1
    return total
