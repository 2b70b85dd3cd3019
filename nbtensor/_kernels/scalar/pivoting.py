"""From the row exchanges of an LU factorization to the order that they leave."""

from __future__ import annotations

from nbtensor._runtime.jit import Pointer, jitable


@jitable
def permute(order: Pointer, pivots: Pointer, size: int, inverse: int) -> None:
    """Step `k` exchanges rows `k` and `pivots[k]`, which is kept in range whatever it holds."""
    for k in range(size):
        order[k] = k
    for step in range(size):
        k = size - 1 - step if inverse else step
        other = max(0, min(pivots[k], size - 1))
        order[k], order[other] = order[other], order[k]
