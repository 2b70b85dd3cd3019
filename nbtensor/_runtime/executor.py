"""Running a list of kernels in one call from Python, without the GIL.

A plan is a table of integers. `runner(plan)` is a built-in function of `(frame, control, *arrays)`: it puts
the address of each array into its slot of the frame, and runs the commands. It returns 0, or the number of
the command whose check failed, counted from 1, or the negated status that a command has left.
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

# The frame starts with the slots. These hold the words of the running kernel, a status, the plan, Python's
# thread state, the work and the time until signals are next looked for, zero, and the frame.
WORDS_SLOT, STATUS_SLOT, PLAN_SLOT, STATE_SLOT, WORK_SLOT, TIME_SLOT, ZERO_SLOT, FRAME_SLOT, FREE_SLOTS = (
    range(9)
)
RELEASE, ACQUIRE, TO_INT, FROM_INT, SIGNALS, CLOCK, POLL, COMMANDS, FIRST, COUNT, BINDINGS = range(
    11
)  # in a plan
FUNCTION, TASKS, WORDS, LIMIT, MOST_THREADS, COMMAND = range(6)  # in a command
CHECK, JUMP_IF, JUMP_UNLESS = range(3)  # in place of a function
RUN_JOB, BOARD, THREADS, BLAS_THREADS = range(4)  # in the control

INTERRUPTED = 1 << 32  # the status once a signal handler has raised
WORK_BETWEEN_POLLS = 1 << 20  # in cheap steps on one element
POLL_TICKS = 100 if sys.platform == "win32" else 100_000  # a tenth of a second, by the C library's `clock`

SERIAL = np.array([0, 0, 1, 1], int64)


class Command(NamedTuple):
    """A kernel with its words, or a check or jump on the byte at a slot and an offset.

    The next words of a jump are the number of its target, and the work of the iteration that it ends.
    """

    function: int
    words: Sequence[int]
    tasks: int = 1
    calls_blas: bool = False
    threads: int = 0  # at most, unless it is 0


def runner(slots: Sequence[int], commands: Sequence[Command], skipped: int = 0) -> Callable[..., int]:
    """For arrays that go into these `slots`. A negated slot takes an int instead, as an address on a GPU."""
    first = BINDINGS + len(slots)
    table, start = [*_interpreter(), first, skipped, len(commands), *slots], first + COMMAND * len(commands)
    for command in commands:
        table += [command.function, command.tasks, start, BLAS_THREADS if command.calls_blas else THREADS]
        table.append(command.threads or command.tasks)
        start += len(command.words)
    plan = np.array([*table, *(word for command in commands for word in command.words)], int64)
    return bound_to(_execute(), plan)


def control(blas_threads: int = 1) -> Array:
    """What a plan with several tasks needs to know about the pool."""
    board, threads = thread_pool.board(get_num_threads())
    return np.array([scheduler.run_job(), board, threads, min(threads, blas_threads)], int64)


@direct
def _poll() -> Function:
    """For loops to call once their work runs out. At times it takes the GIL, and runs the signal handlers."""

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
def _interpreter() -> list[Any]:
    """What a plan starts with."""
    names = "PyEval_SaveThread PyEval_RestoreThread PyLong_FromSsize_t PyLong_AsSsize_t PyErr_CheckSignals"
    clock = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).clock
    functions = [*(getattr(ctypes.pythonapi, name) for name in names.split()), clock]
    return [*(ctypes.cast(function, ctypes.c_void_p).value for function in functions), _poll()]
