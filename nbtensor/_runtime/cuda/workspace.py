"""The GPU's counterpart of `_runtime/workspace.py`: memory for the threads of an `njit` function's kernels.

All threads allocate from one zeroed arena, by an atomic add. If it runs out, the call restarts with a larger
one.
"""

from __future__ import annotations

from nbtensor._runtime.cuda.intrinsics import fetch_add
from nbtensor._runtime.jit import Pointer, jitable
from nbtensor._runtime.workspace import ADDRESS, CAPACITY, FIRST, NO_ROOM, SECOND, STATUS, TWIN

# The rest of the kernels' state: a count of failures, the bounds of the arena's free memory, and the size.
FAILURES, FREE, FREE_END, WORDS = range(SECOND + 1, SECOND + 5)


@jitable
def fail(state: Pointer, status: int, first: int, second: int) -> None:
    if fetch_add(state, FAILURES, 1) == 0:
        state[STATUS], state[FIRST], state[SECOND] = status, first, second


@jitable
def take(state: Pointer, own: Pointer, arena: int, wanted: int) -> int:
    size = min(wanted, 1 << 40) + 8 & -8
    start = fetch_add(state, FREE, size)
    if start + size > state[FREE_END]:
        fail(state, NO_ROOM, 0, 0)
        return 0
    return start


@jitable
def grow(state: Pointer, own: Pointer, block: Pointer, wanted: int, has_twin: bool) -> bool:
    size = max(wanted, 2 * block[CAPACITY]) + 8 & -8
    start = take(state, own, 0, size * (1 + has_twin))
    block[ADDRESS], block[TWIN], block[CAPACITY] = start, start + size, size
    return start != 0
