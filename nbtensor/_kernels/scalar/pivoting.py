"""Convert the pivots of an LU factorization into a permutation of the rows."""

from __future__ import annotations

from nbtensor._runtime.jit import Pointer, jitable


@jitable
def permute(order: Pointer, pivots: Pointer, size: int, inverse: int) -> None:
    """Apply the pivots in order. Step `k` swaps rows `k` and `pivots[k]`, which is clamped into range."""
    for k in range(size):
        order[k] = k
    for step in range(size):
        k = size - 1 - step if inverse else step
        other = max(0, min(pivots[k], size - 1))
        order[k], order[other] = order[other], order[k]
