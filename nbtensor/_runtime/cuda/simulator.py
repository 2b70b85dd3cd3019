"""A stand-in for a GPU, which runs the very same kernels on one core, at their real block sizes.

It is as awkward as a GPU may be. Each warp runs as far ahead as it can, the order of blocks, warps and lanes
changes, and fresh memory holds rubbish. It refuses misaligned vectors, and threads that miss a barrier or an
exchange. NumPy stands in for NVIDIA's libraries.
"""

from __future__ import annotations

import ctypes
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.device_array import DeviceArray, outline_of
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._runtime import native
from nbtensor._runtime.cuda.gpu import MAX_ARGUMENTS, MAX_BLOCKS, MAX_THREADS, Gpu, Launch, Matrices
from nbtensor._runtime.cuda.intrinsics import SHARED_BYTES, VECTOR_BYTES, WARP
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable

COUNT = 2  # of simulated GPUs
ALIGNMENT = 256
RUBBISH = 0x7F  # large as an index, and huge as a float

# The state: these words, the kernel's arguments, shared memory, and a record for each thread.
THREAD, BLOCK, THREADS, RECORD, MISALIGNED, DIVERGED, ARGUMENTS = range(7)
SHARED = ARGUMENTS + MAX_ARGUMENTS + 1 & -2
RECORDS = SHARED + SHARED_BYTES // 8
CONTINUATION, FRAME, REASON, VALUE, LANE, ANSWER, RECORD_WORDS = range(7)
ENDED, BARRIER, SHUFFLE, BALLOT, MATCH = range(5)  # reasons why a thread is not running


class Simulator(Gpu):
    def __init__(self, device: str, number: int) -> None:
        super().__init__(device, number)
        self.name = "a simulated GPU"
        self._state = np.zeros(RECORDS + MAX_THREADS * RECORD_WORDS, np.int64)

    def allocate(self, size: int) -> tuple[int, object]:
        memory = np.full(size + ALIGNMENT, RUBBISH, np.uint8)
        return memory.ctypes.data + ALIGNMENT & -ALIGNMENT, memory

    def write(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def read(self, address: int, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def load(self, name: str, description: str, make: Callable[[], Function], most_threads: int) -> Launch:
        step = native.load(f"simulated {description}", make, f"{__name__}_compiler")
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_scheduler())
        count = make().__code__.co_argcount

        def launch(blocks: int, threads: int, words: Sequence[int]) -> None:
            if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= most_threads and len(words) == count):
                raise RuntimeError(
                    f"{name}: cannot launch {blocks} x {threads} threads on {len(words)} words"
                )
            with _running:
                state = self._state
                state[: ARGUMENTS + count] = (0, 0, threads, 0, 0, 0, *words)
                run(state.ctypes.data, step, blocks)
                if state[MISALIGNED] or state[DIVERGED]:
                    fault = "a vector is misaligned" if state[MISALIGNED] else "threads did not all meet"
                    raise RuntimeError(f"{name}: {fault}")

        return launch

    def multiply(self, a: Matrices, b: Matrices, out: DeviceArray) -> None:
        count, rows, columns = out.shape
        left, right = _matrices(a, count, rows, a.depth), _matrices(b, count, b.depth, columns)
        outline_of(out)[...] = quiet().run(np.matmul, left, right, dtype=dtypes.computed(out.dtype))

    def call(self, module: str, name: str, arrays: Sequence[DeviceArray], options: dict[str, Any]) -> Any:
        function = getattr(importlib.import_module(f"numpy.{module}"), name)
        if module == "fft" and arrays[0].address % VECTOR_BYTES:
            raise RuntimeError("cuFFT would refuse a signal that is misaligned")
        result = quiet().run(function, *map(outline_of, arrays), **options)
        parts = [
            self.upload(np.asarray(part)) for part in (result if isinstance(result, tuple) else [result])
        ]
        return tuple(parts) if isinstance(result, tuple) else parts[0]


_running = threading.Lock()


def _matrices(x: Matrices, count: int, rows: int, columns: int) -> Array:
    """What cuBLAS would read."""
    if x.pitch < (rows if x.transposed else columns):
        raise RuntimeError("cuBLAS would refuse rows that overlap")
    strides = (x.step, 1, x.pitch) if x.transposed else (x.step, x.pitch, 1)
    return outline_of(
        x.array.restrided((count, rows, columns), [stride * x.array.itemsize for stride in strides])
    )


@jitable
def _record(state: Pointer, thread: int) -> Pointer:
    return advance(state, RECORDS + thread * RECORD_WORDS)


@jitable
def _run_warp(state: Pointer, step: int, first: int, order: int) -> int:
    """Run until the warp ends or reaches a barrier, and say which."""
    while True:
        votes = 0
        for lane in range(WARP):
            thread = first + (lane ^ order)
            record = _record(state, thread)
            state[THREAD], state[RECORD], record[REASON] = thread, address_of(record), ENDED
            call(step, address_of(state))
            votes |= (record[VALUE] & 1) << (lane ^ order)
        reason = _record(state, first)[REASON]
        for lane in range(WARP):
            record = _record(state, first + lane)
            state[DIVERGED] |= record[REASON] != reason
            record[ANSWER] = votes if reason == BALLOT else _record(state, first + (record[LANE] & 31))[VALUE]
            if reason == MATCH:
                record[ANSWER] = 0
                for other in range(WARP):
                    record[ANSWER] |= np.int64(_record(state, first + other)[VALUE] == record[VALUE]) << other
        if reason <= BARRIER or state[DIVERGED]:
            return reason


@native.native
def _scheduler() -> Function:
    def run(address: int, step: int, blocks: int) -> None:
        state = pointer(address, np.int64)
        warps = state[THREADS] // WARP
        for turn in range(blocks):
            state[BLOCK] = blocks - 1 - turn // 2 if turn & 1 else turn // 2
            for word in range(SHARED, RECORDS):
                state[word] = RUBBISH * 0x0101010101010101
            for thread in range(state[THREADS]):
                _record(state, thread)[CONTINUATION] = 0
            waiting, backward = warps, turn & 1
            while waiting:
                waiting, backward = 0, backward ^ 1
                for k in range(warps):
                    warp = warps - 1 - k if backward else k
                    waiting += _run_warp(state, step, warp * WARP, 31 * backward) == BARRIER
                state[DIVERGED] |= 0 < waiting < warps
                if state[DIVERGED]:
                    return

    return run
