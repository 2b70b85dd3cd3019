"""One window of a plane. `rows` and `columns` each point to the first index that it has, and how many."""

from __future__ import annotations

from nbtensor._runtime.intrinsics import select
from nbtensor._runtime.jit import Pointer, Scalar, jitable


@jitable
def window_sum(plane: Pointer, width: int, rows: Pointer, columns: Pointer) -> Scalar:
    total = 0.0
    for i in range(rows[0], rows[0] + rows[1]):
        at, stop = i * width + columns[0], i * width + columns[0] + columns[1]
        while at < stop:
            total, at = total + plane[at], at + 1
    return total


@jitable
def window_peak(
    plane: Pointer, width: int, rows: Pointer, columns: Pointer, down: int, across: int
) -> tuple[Scalar, int]:
    """The first of the greatest elements, or the last NaN, and its place. Elements are so far apart."""
    place = rows[0] * width + columns[0]
    best = plane[place]
    for i in range(rows[1]):
        for j in range(columns[1]):
            at = (rows[0] + i * down) * width + columns[0] + j * across
            value = plane[at]
            wins = (value > best) | (value != value)
            best, place = select(wins, value, best), select(wins, at, place)
    return best, place
