"""Running a list of kernels in one call from Python, without the GIL.

A plan is a table of integers that holds the commands. `runner` wraps one as a built-in function of `(frame,
control, *arrays)`, which puts the address of each array into its slot of the frame, and runs the commands.
That function returns 0 on success, the 1-based number of a command whose check failed, or the negated error
status that a command set.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.dtypes import Array, int64
from nbtensor._runtime import scheduler, thread_pool
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import Function
from nbtensor._runtime.native import direct
from nbtensor._runtime.python_abi import bound_to, data_of
from nbtensor._runtime.thread_count import get_num_threads

# A frame starts with these slots: the address of the running kernel's arguments, the error status, the plan's
# address, Python's thread state, the work left until the next poll for signals, the time of the last poll,
# the constant 0, and the frame's own address. The caller's slots start at FREE_SLOTS.
WORDS_SLOT, STATUS_SLOT, PLAN_SLOT, STATE_SLOT, WORK_SLOT, TIME_SLOT, ZERO_SLOT, FRAME_SLOT, FREE_SLOTS = (
    range(9)
)
# The header of a plan: the functions that it calls, the commands' offset, the first to run, and their number.
# The slot for each array follows from BINDINGS on.
RELEASE, ACQUIRE, TO_INT, FROM_INT, SIGNALS, CLOCK, POLL, COMMANDS, FIRST, COUNT, BINDINGS = range(11)
# The fields of a command, and its size. LIMIT says which field of the control array bounds its threads.
FUNCTION, TASKS, WORDS, LIMIT, MOST_THREADS, COMMAND = range(6)
CHECK, JUMP_IF, JUMP_UNLESS = range(3)  # opcodes, which take the place of a function's address
RUN_JOB, BOARD, THREADS, BLAS_THREADS = range(4)  # the fields of the array from `control`

INTERRUPTED = 1 << 32  # the status once a signal handler has raised
# Work is counted in cheap operations on one element. A smaller budget answers Ctrl-C sooner, but reads the
# clock more often.
WORK_BETWEEN_POLLS = 1 << 20
POLL_TICKS = 100 if sys.platform == "win32" else 100_000  # a tenth of a second, by the C library's `clock`

SERIAL = np.array([0, 0, 1, 1], int64)  # the control array for a plan that needs no workers


class Command(NamedTuple):
    """A kernel with its 64-bit argument `words`, or a check or a conditional jump.

    A check or jump tests the byte that its first two words locate, as a slot and an offset. A jump has two
    more: the number of its target, and the work of the loop iteration that it ends.
    """

    function: int
    words: Sequence[int]
    tasks: int = 1
    calls_blas: bool = False
    threads: int = 0  # the most threads to use, or 0 for no limit


def runner(slots: Sequence[int], commands: Sequence[Command], skipped: int = 0) -> Callable[..., int]:
    """Build the function that runs `commands` after the first `skipped`, on arrays that go into `slots`.

    A negated slot takes an int in place of an array, such as an address on a GPU.
    """
    first = BINDINGS + len(slots)
    table, start = [*_plan_header(), first, skipped, len(commands), *slots], first + COMMAND * len(commands)
    for command in commands:
        table += [command.function, command.tasks, start, BLAS_THREADS if command.calls_blas else THREADS]
        table.append(command.threads or command.tasks)
        start += len(command.words)
    plan = np.array([*table, *(word for command in commands for word in command.words)], int64)
    return bound_to(_execute(), plan)


def control(blas_threads: int = 1) -> Array:
    """The array that describes the thread pool to a plan with parallel commands."""
    board, threads = thread_pool.board(get_num_threads())
    return np.array([scheduler.run_job(), board, threads, min(threads, blas_threads)], int64)


@direct
def _poll() -> Function:
    """Loops call this when their work budget runs out.

    Every `POLL_TICKS` it takes the GIL to handle signals.
    """

    def poll(frame: int) -> None:
        slots = pointer(frame, np.int64)
        plan, slots[WORK_SLOT] = pointer(slots[PLAN_SLOT], np.int64), WORK_BETWEEN_POLLS
        now = np.int64(np.uint32(call(plan[CLOCK])))
        if slots[TIME_SLOT] < 0:
            slots[TIME_SLOT] = now
        elif abs(now - slots[TIME_SLOT]) > POLL_TICKS:
            call(plan[ACQUIRE], slots[STATE_SLOT])
            slots[STATUS_SLOT] = INTERRUPTED * np.int64(np.int32(call(plan[SIGNALS])) != 0)
            slots[STATE_SLOT], slots[TIME_SLOT] = call(plan[RELEASE]), now

    return poll


@direct
def _execute() -> Function:
    """The interpreter of a plan. It returns a Python int, or null if a signal handler has raised."""

    def execute(table: int, arguments: int, count: int) -> int:
        plan, given = pointer(data_of(table), np.int64), pointer(arguments, np.int64)
        frame, pool = data_of(given[0]), pointer(data_of(given[1]), np.int64)
        slots, failed = pointer(frame, np.int64), 0
        slots[STATUS_SLOT], slots[ZERO_SLOT], slots[FRAME_SLOT] = 0, 0, frame
        for k in range(count - 2):
            slot = plan[BINDINGS + k]
            slots[abs(slot)] = data_of(given[2 + k]) if slot > 0 else call(plan[FROM_INT], given[2 + k])
        slots[PLAN_SLOT], slots[WORK_SLOT], slots[TIME_SLOT] = address_of(plan), WORK_BETWEEN_POLLS, -1
        slots[STATE_SLOT], at = call(plan[RELEASE]), plan[FIRST]
        while (at < plan[COUNT]) & (slots[STATUS_SLOT] == 0):
            command, at = advance(plan, plan[COMMANDS] + COMMAND * at), at + 1
            words, threads = advance(plan, command[WORDS]), min(command[MOST_THREADS], pool[command[LIMIT]])
            slots[WORDS_SLOT] = address_of(words)
            if threads > 1:
                call(pool[RUN_JOB], pool[BOARD], command[FUNCTION], frame, command[TASKS], threads)
            elif command[FUNCTION] > JUMP_UNLESS:
                for task in range(command[TASKS]):
                    call(command[FUNCTION], frame, task, 0)
            elif (pointer(slots[words[0]] + words[1], np.uint8)[0] != 0) != (
                command[FUNCTION] == JUMP_UNLESS
            ):
                if command[FUNCTION] == CHECK:
                    failed = at
                    break
                at, slots[WORK_SLOT] = words[2], slots[WORK_SLOT] - words[3]
                if slots[WORK_SLOT] < 0:
                    call(plan[POLL], frame)
        call(plan[ACQUIRE], slots[STATE_SLOT])
        if slots[STATUS_SLOT] == INTERRUPTED:
            return 0
        return call(plan[TO_INT], failed - slots[STATUS_SLOT])

    return execute


@functools.cache
def _plan_header() -> list[Any]:
    """The addresses of the functions that every plan starts with."""
    names = "PyEval_SaveThread PyEval_RestoreThread PyLong_FromSsize_t PyLong_AsSsize_t PyErr_CheckSignals"
    clock = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).clock
    functions = [*(getattr(ctypes.pythonapi, name) for name in names.split()), clock]
    return [*(ctypes.cast(function, ctypes.c_void_p).value for function in functions), _poll()]
