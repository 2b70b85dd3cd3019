"""The compiled half of the thread pool: how a job's tasks reach the threads, without the GIL.

A job is a C function `(arguments, task, thread)` and a number of tasks. Each thread starts on its
own share of them, so it meets the same memory on every call, and then takes from the others'. The
caller is thread 0, and waits only for workers that are inside a task.

Every atomic here is sequentially consistent. Arm reorders plain reads and writes, so each rests on one:

- A job. The caller writes the board, the seats and the arguments before it swaps TICKET, and a worker reads
  them only after it has loaded that ticket.
- Its results. A worker writes them before it lowers INSIDE, and the caller returns once it loads 0 there.
  TAKEN hands the board on to the next caller in the same way.
- Closing. The caller clears TICKET and then loads INSIDE, while a worker raises INSIDE and then loads TICKET.
  One of them must see the other's write, so no late worker reads a board that is being rewritten.
- Sleep. A worker sets ASLEEP and then loads TICKET, while its waker loads ASLEEP after the ticket is set.
  Again one sees the other, and only one can swap ASLEEP back, so each wait has exactly one signal.

Acquire and release would do for the first two. The last two order a write before a read, which takes more.
"""

from __future__ import annotations

import numpy as np

from nbtensor._runtime.intrinsics import advance, atomic_add, atomic_load, atomic_swap, call, pause, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable
from nbtensor._runtime.native import direct

LINE = 16  # words that keep two counters off one cache line

# The board that all threads share. TICKET numbers the open job, and is 0 between jobs.
TAKEN, INSIDE, TICKET = 0, LINE, 2 * LINE
LAST_TICKET, FUNCTION, ARGUMENTS, TASKS, THREADS, WAIT, SIGNAL, YIELD = range(TICKET + 1, TICKET + 9)
BOARD_WORDS = 3 * LINE

# Then one line for each thread.
NEXT_TASK, ASLEEP, SEMAPHORE, BOARD, NUMBER = range(5)

# A waiting thread looks this many times between offers of its core to others: about a microsecond, on x86
# and on Arm alike, since `pause` takes some tens of cycles on both.
LOOKS = 64
# A worker sleeps after this many offers, about a millisecond.
# More bridges longer gaps between ops, and wastes more.
OFFERS = 700


@jitable
def _seat(board: Pointer, thread: int) -> Pointer:
    return advance(board, BOARD_WORDS + LINE * thread)


@jitable
def _work(board: Pointer, thread: int) -> None:
    tasks, threads = board[TASKS], board[THREADS]
    for follower in range(2 * thread + 1, min(2 * thread + 3, threads)):  # waking spreads as a tree
        seat = _seat(board, follower)
        if atomic_load(seat, ASLEEP) and atomic_swap(seat, ASLEEP, 0):
            call(board[SIGNAL], seat[SEMAPHORE])
    for step in range(threads):
        owner = (thread + step) % threads
        stop = tasks * (owner + 1) // threads
        while True:
            task = atomic_add(_seat(board, owner), NEXT_TASK, 1)
            if task >= stop:
                break
            call(board[FUNCTION], board[ARGUMENTS], task, thread)


@direct
def run_job() -> Function:
    def run_job(address: int, function: int, arguments: int, tasks: int, threads: int) -> None:
        board = pointer(address, np.int64)
        if atomic_swap(board, TAKEN, 1):  # the workers serve another caller, so the cores are in use
            for task in range(tasks):
                call(function, arguments, task, 0)
            return
        board[FUNCTION], board[ARGUMENTS], board[TASKS], board[THREADS] = function, arguments, tasks, threads
        for thread in range(threads):
            _seat(board, thread)[NEXT_TASK] = tasks * thread // threads
        board[LAST_TICKET] += 1
        atomic_swap(board, TICKET, board[LAST_TICKET])
        _work(board, 0)
        atomic_swap(board, TICKET, 0)
        looks = 0
        while atomic_load(board, INSIDE):
            looks += 1
            pause()
            if looks > 20 * LOOKS:  # the worker may be waiting for this very core
                call(board[YIELD], 0)
        atomic_swap(board, TAKEN, 0)

    return run_job


@direct
def serve() -> Function:
    def serve(address: int) -> None:
        seat = pointer(address, np.int64)
        board, thread = pointer(seat[BOARD], np.int64), seat[NUMBER]
        served = looks = 0
        while True:
            ticket = atomic_load(board, TICKET)
            looks += 1
            pause()
            if ticket > served:
                served = ticket
                atomic_add(board, INSIDE, 1)
                if atomic_load(board, TICKET) == ticket and thread < board[THREADS]:
                    _work(board, thread)
                    looks = 0
                atomic_add(board, INSIDE, -1)
            elif looks > LOOKS * OFFERS:
                atomic_swap(seat, ASLEEP, 1)
                # If a job has just opened, stay up, unless its signal is already on the way.
                if atomic_load(board, TICKET) <= served or not atomic_swap(seat, ASLEEP, 0):
                    call(board[WAIT], seat[SEMAPHORE], 1)
                looks = 0
            elif looks % LOOKS == 0:
                call(board[YIELD], 0)

    return serve
