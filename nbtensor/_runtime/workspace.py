"""The compiled half of an `njit` call's memory management. It calls back to `_njit/memory.py`.

Each call has a record of words, its `state`. Memory comes from three bump-allocated arenas: one for local
arrays, one for their cotangents, and the stack of saved values. Nothing is freed before the call ends.
Instead, an allocation site within a loop remembers its blocks, and reuses one that no variable still refers
to.

A context holds the arenas and those blocks. The calling thread's context is part of the state, and asks
Python for more memory. Each chunk of a parallel loop has its own context, which takes its memory from the
caller's stack.
"""

from __future__ import annotations

import numpy as np

from nbtensor._runtime.hints import in_space, unlikely
from nbtensor._runtime.intrinsics import address_of, advance, atomic_swap, call, pause, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.native import direct

# The fields of the state:
#   STATUS, FIRST, SECOND     the number of the check that failed, and its two operands
#   LOCK, HAS_FAILED          a spin lock on the caller's stack, and a flag that the first failure sets
#   SERVICE, DONE, ANSWER     the callback to Python, whether it finished, and its result
#   REFILL, RENEW             the addresses of `refill` and `renew`
#   RUN_JOB, BOARD, THREADS   the thread pool
#   IS_ON_GPU                 whether the arrays are in a GPU's memory
#   CONTEXTS, CONTEXT_WORDS   the address of the chunks' contexts, and the size of each
#   FRAME                     the address of the values that are saved outside all loops
#   IS_FULL                   whether a checkpoint is due
#   OWN                       the start of the caller's own context
STATUS, FIRST, SECOND, LOCK, SERVICE, DONE, ANSWER, REFILL, RUN_JOB, BOARD, THREADS = range(11)
RENEW, HAS_FAILED, IS_ON_GPU, CONTEXTS, CONTEXT_WORDS, FRAME, IS_FULL, OWN = range(11, 19)
RAISED, NO_ROOM = -1, -2  # statuses: a callback raised, or a GPU's arena is exhausted

# A context: where each arena's free memory starts, then where it ends, and then the remembered blocks.
ARRAYS, COTANGENTS, STACK = range(3)
END, BLOCKS = 3, 6
# The fields of a remembered block. TWIN is the address of its cotangents.
ADDRESS, TWIN, CAPACITY, BLOCK_WORDS = range(4)

# The requests to Python. A request below these is the number of an arena that needs more memory.
BEGIN_SEGMENT, END_SEGMENT, READ, WRITE, LAUNCH = range(3, 8)

MIN_REFILL = 1 << 12  # the fewest bytes that a parallel context takes at a time; more means less locking
ALIGNMENT = 64


@jitable
def record(address: int) -> Pointer:
    """A pointer to words of bookkeeping, in an alias class that no array shares."""
    return in_space(pointer(address, np.int64), 0)


@jitable
def fail(state: Pointer, status: int, first: int, second: int) -> None:
    """Record an error. Only the first thread to fail has its error kept."""
    if atomic_swap(state, HAS_FAILED, 1) == 0:
        state[STATUS], state[FIRST], state[SECOND] = status, first, second


@jitable
def ask(state: Pointer, request: int, first: int, second: int) -> int:
    """Call back to Python.

    Ctrl-C can abort the callback before it starts, so the callback sets DONE at its end.
    """
    state[DONE] = 0
    call(state[SERVICE], address_of(state), request, first, second)
    if state[DONE] == 0:
        state[STATUS] = RAISED
    return state[ANSWER]


@direct
def refill() -> Function:
    """Give an arena `size` more bytes: from Python for the caller's context, or else from its stack."""

    def refill(address: int, context: int, arena: int, size: int) -> None:
        state, own = record(address), record(context)
        root = advance(state, OWN)
        if context == address_of(root):
            ask(state, arena, size, 0)
            return
        wanted = max(size, MIN_REFILL)
        while atomic_swap(state, LOCK, 1):
            pause()
        if wanted > root[END + STACK] - root[STACK]:
            ask(state, STACK, wanted, 0)
        start, fits = root[STACK], wanted <= root[END + STACK] - root[STACK]
        if fits:
            root[STACK], own[arena], own[END + arena] = start + wanted, start, start + wanted
        atomic_swap(state, LOCK, 0)
        if fits and arena == COTANGENTS:
            for k in range(wanted >> 3):
                pointer(start, np.int64)[k] = 0

    return refill


@jitable
def take(state: Pointer, own: Pointer, arena: int, wanted: int) -> int:
    """Allocate `wanted` bytes from an arena, and return their address, or 0 if there is no memory."""
    size = wanted + 7 & -8
    if unlikely(size >= own[END + arena] - own[arena]):
        call(state[REFILL], address_of(state), address_of(own), arena, size + 8)
        if size >= own[END + arena] - own[arena]:
            return 0
    own[arena] += size
    return own[arena] - size


@direct
def renew() -> Function:
    def renew(address: int, context: int, remembered: int, wanted: int, arenas: int) -> int:
        """Replace a block that is too small. A block in host memory has its size in the word before it."""
        state, own, block = record(address), record(context), record(remembered)
        size = max(wanted, 2 * block[CAPACITY]) + 8 & -8
        for arena in range(arenas):
            start = take(state, own, arena, size + ALIGNMENT)
            if start == 0:
                return 0
            block[ADDRESS + arena] = start + ALIGNMENT & -ALIGNMENT
            if state[IS_ON_GPU] == 0:
                record(block[ADDRESS + arena])[-1] = size
        block[CAPACITY] = size
        return 1

    return renew


@jitable
def grow(state: Pointer, own: Pointer, block: Pointer, size: int, has_twin: bool) -> bool:
    """Give a remembered block at least `size` bytes. Return False if there is no memory."""
    return call(state[RENEW], address_of(state), address_of(own), address_of(block), size, 1 + has_twin) != 0


@jitable
def block_size(state: Pointer, address: int) -> int:
    return record(address)[-1]


@jitable
def context(state: Pointer, number: int) -> Pointer:
    """The context of chunk `number` of a parallel loop."""
    return record(state[CONTEXTS] + 8 * number * state[CONTEXT_WORDS])


@jitable
def launch(state: Pointer, function: int, shared: Pointer, tasks: int) -> None:
    """Run the tasks of a parallel loop, each of which gets the address of the `shared` words."""
    threads = min(tasks, state[THREADS])
    if threads > 1:
        call(state[RUN_JOB], state[BOARD], function, address_of(shared), tasks, threads)
    else:
        for task in range(tasks):
            call(function, address_of(shared), task, 0)


@jitable
def begin_segment(state: Pointer, most: int) -> int:
    """Take a checkpoint, or restore one in the reverse sweep. Return the most iterations to run."""
    return ask(state, BEGIN_SEGMENT, most, 0)


@jitable
def end_segment(state: Pointer, iterations: int) -> int:
    return ask(state, END_SEGMENT, iterations, 0)


@jitable
def is_full(state: Pointer) -> int:
    return state[IS_FULL]


@jitable
def keep_frame(state: Pointer, address: int) -> int:
    """Store the address of the outermost frame of saved values, for the reverse sweep."""
    state[FRAME] = address
    return address


@jitable
def kept_frame(state: Pointer) -> int:
    return state[FRAME]
