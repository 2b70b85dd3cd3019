"""The layout of the simulator's state: an array of int64 that its scheduler shares with the kernels."""

from __future__ import annotations

from nbtensor._runtime.cuda.gpu import MAX_ARGUMENTS
from nbtensor._runtime.cuda.intrinsics import SHARED_BYTES

# The header has the running thread and block, the block's size, the address of that thread's record, and two
# error flags. The kernel's arguments, the shared memory, and a record for each thread follow.
THREAD, BLOCK, THREADS, RECORD, MISALIGNED, DIVERGED, ARGUMENTS = range(7)
SHARED = ARGUMENTS + MAX_ARGUMENTS + 1 & -2
RECORDS = SHARED + SHARED_BYTES // 8

# A thread's record has its coroutine, why it is suspended, and the operands and result of its collective.
CONTINUATION, FRAME, REASON, VALUE, LANE, ANSWER, RECORD_WORDS = range(7)
ENDED, BARRIER, SHUFFLE, BALLOT, MATCH = range(5)  # the values of REASON
