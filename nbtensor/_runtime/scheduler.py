"""The compiled half of the thread pool: how a job's tasks reach the threads, without the GIL.

A job is a C function `(arguments, task, thread)` and a number of tasks. The caller publishes it on the
"board", a block of shared words that is followed by a record for each thread. Scheduling is by work stealing:
each thread starts on its own range of tasks, so it touches the same memory on every call, and then steals
from the others. The caller is thread 0, and waits only for workers that have joined the job.

All atomics are sequentially consistent. Arm reorders plain accesses, so each hand-over uses an atomic:

- A job. The caller writes the board, the records and the arguments before it swaps TICKET, and a worker
  reads them only after it has loaded that ticket.
- Its results. A worker writes them before it lowers ACTIVE, and the caller returns once it loads 0 there.
  IN_USE hands the board on to the next caller in the same way.
- Closing. The caller clears TICKET and then loads ACTIVE, while a worker raises ACTIVE and then loads TICKET.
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

LINE = 16  # words between two counters, which avoids false sharing

# The board's fields. IN_USE is the callers' lock, and ACTIVE counts the workers in the job. TICKET is the
# serial number of the open job, or 0 between jobs. WAIT, SIGNAL and YIELD are addresses of C functions.
IN_USE, ACTIVE, TICKET = 0, LINE, 2 * LINE
LAST_TICKET, FUNCTION, ARGUMENTS, TASKS, THREADS, WAIT, SIGNAL, YIELD = range(TICKET + 1, TICKET + 9)
BOARD_WORDS = 3 * LINE

# The fields of a thread's record, which takes one LINE.
NEXT_TASK, ASLEEP, SEMAPHORE, BOARD, NUMBER = range(5)

# A waiting thread spins this many times before it yields its core. That is about a microsecond on both x86
# and Arm, since `pause` takes some tens of cycles.
SPINS_PER_YIELD = 64
# A worker sleeps after this many yields, which is about a millisecond. A higher count keeps workers awake
# through longer gaps between ops, but wastes more CPU time.
YIELDS_BEFORE_SLEEP = 700


@jitable
def _worker_record(board: Pointer, thread: int) -> Pointer:
    return advance(board, BOARD_WORDS + LINE * thread)


@jitable
def _work(board: Pointer, thread: int) -> None:
    """Wake two more threads, run this thread's own tasks, and then steal from each other thread in turn."""
    tasks, threads = board[TASKS], board[THREADS]
    for child in range(2 * thread + 1, min(2 * thread + 3, threads)):  # wake-ups fan out as a tree
        record = _worker_record(board, child)
        if atomic_load(record, ASLEEP) and atomic_swap(record, ASLEEP, 0):
            call(board[SIGNAL], record[SEMAPHORE])
    for step in range(threads):
        owner = (thread + step) % threads
        stop = tasks * (owner + 1) // threads
        while True:
            task = atomic_add(_worker_record(board, owner), NEXT_TASK, 1)
            if task >= stop:
                break
            call(board[FUNCTION], board[ARGUMENTS], task, thread)


@direct
def run_job() -> Function:
    """The caller's side: publish a job, work on it as thread 0, and wait for the workers that joined."""

    def run_job(address: int, function: int, arguments: int, tasks: int, threads: int) -> None:
        board = pointer(address, np.int64)
        if atomic_swap(board, IN_USE, 1):  # another caller has the workers, so run serially
            for task in range(tasks):
                call(function, arguments, task, 0)
            return
        board[FUNCTION], board[ARGUMENTS], board[TASKS], board[THREADS] = function, arguments, tasks, threads
        for thread in range(threads):
            _worker_record(board, thread)[NEXT_TASK] = tasks * thread // threads
        board[LAST_TICKET] += 1
        atomic_swap(board, TICKET, board[LAST_TICKET])
        _work(board, 0)
        atomic_swap(board, TICKET, 0)
        spins = 0
        while atomic_load(board, ACTIVE):
            spins += 1
            pause()
            if spins > 20 * SPINS_PER_YIELD:  # the worker may be waiting for this very core
                call(board[YIELD], 0)
        atomic_swap(board, IN_USE, 0)

    return run_job


@direct
def serve() -> Function:
    """A worker's main loop: join each new job, and between jobs spin, then yield, then sleep."""

    def serve(address: int) -> None:
        record = pointer(address, np.int64)
        board, thread = pointer(record[BOARD], np.int64), record[NUMBER]
        last_seen = spins = 0
        while True:
            ticket = atomic_load(board, TICKET)
            spins += 1
            pause()
            if ticket > last_seen:
                last_seen = ticket
                atomic_add(board, ACTIVE, 1)
                if atomic_load(board, TICKET) == ticket and thread < board[THREADS]:
                    _work(board, thread)
                    spins = 0
                atomic_add(board, ACTIVE, -1)
            elif spins > SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP:
                atomic_swap(record, ASLEEP, 1)
                # If a job has just opened, stay awake, unless its wake-up signal is already on the way.
                if atomic_load(board, TICKET) <= last_seen or not atomic_swap(record, ASLEEP, 0):
                    call(board[WAIT], record[SEMAPHORE], 1)
                spins = 0
            elif spins % SPINS_PER_YIELD == 0:
                call(board[YIELD], 0)

    return serve
