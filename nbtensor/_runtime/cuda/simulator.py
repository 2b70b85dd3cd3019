"""A simulated GPU, which runs the same kernels on one CPU core, at their real block sizes.

It is as adversarial as a GPU may be, to expose races. Each warp runs as far ahead as it can, the order of
blocks, warps and lanes varies, and uninitialized memory is poisoned. Misaligned vector accesses raise, as do
threads that miss a barrier or a warp collective. NumPy and SciPy stand in for NVIDIA's libraries.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.device_array import DeviceArray, unsafe_numpy_view
from nbtensor._base.dtypes import Array
from nbtensor._base.quiet import quiet
from nbtensor._runtime import native, versions
from nbtensor._runtime.cuda import blas, driver
from nbtensor._runtime.cuda.gpu import MAX_BLOCKS, MAX_THREADS, Gpu, LoadedKernel
from nbtensor._runtime.cuda.intrinsics import VECTOR_BYTES, WARP
from nbtensor._runtime.cuda.simulator_state import (
    ANSWER,
    ARGUMENTS,
    BALLOT,
    BARRIER,
    BLOCK,
    CONTINUATION,
    DIVERGED,
    ENDED,
    LANE,
    MATCH,
    MISALIGNED,
    REASON,
    RECORD,
    RECORD_WORDS,
    RECORDS,
    SHARED,
    THREAD,
    THREADS,
    VALUE,
)
from nbtensor._runtime.intrinsics import address_of, advance, call, pointer
from nbtensor._runtime.jit import Function, Pointer, jitable

COUNT = 2  # of simulated GPUs
ALIGNMENT = 256  # in bytes, as from cudaMalloc
COMPILER = "nbtensor._runtime.cuda.simulator_compiler"  # imported only on a miss in the disk cache
DIVERGENCE = "not all threads reached the same barrier or warp collective"
POISON = 0x7F  # fills uninitialized memory: it is huge both as an index and as a float


class Simulator(Gpu):
    def __init__(self, device: str, number: int) -> None:
        super().__init__(device, number)
        self.name = "a simulated GPU"
        self._state = np.zeros(RECORDS + MAX_THREADS * RECORD_WORDS, np.int64)
        # Each kernel's launch function and its number of arguments, by handle.
        self._kernels: list[tuple[Callable[..., None], int]] = []
        self._functions = {
            name: self._as_function(parameters[name], method)
            for name, parameters, method in (
                ("cuLaunchKernel", driver.PARAMETERS, self._launch),
                ("cuMemcpyDtoH_v2", driver.PARAMETERS, ctypes.memmove),
                (blas.MULTIPLY, blas.PARAMETERS, self._multiply),
            )
        }

    def allocate(self, size: int) -> tuple[int, object]:
        memory = np.full(size + ALIGNMENT, POISON, np.uint8)
        return memory.ctypes.data + ALIGNMENT & -ALIGNMENT, memory

    def write(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def read(self, address: int, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def load(
        self, name: str, description: str, make: Callable[[], Function], most_threads: int
    ) -> LoadedKernel:
        versions.require("numba")
        step = native.load(f"simulated by Numba {_numba_version()}: {description}", make, COMPILER)
        run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_scheduler())
        count = make().__code__.co_argcount

        def launch(blocks: int, threads: int, arguments: Sequence[Any]) -> None:
            words = [word if type(word) is int else word.address for word in arguments]
            if not (0 < blocks <= MAX_BLOCKS and 0 < threads <= most_threads and len(words) == count):
                raise RuntimeError(
                    f"{name}: cannot launch {blocks} x {threads} threads on {len(words)} words"
                )
            with _running:
                state = self._state
                state[: ARGUMENTS + count] = (0, 0, threads, 0, 0, 0, *words)
                run(state.ctypes.data, step, blocks)
                if state[MISALIGNED] or state[DIVERGED]:
                    fault = "a vector is misaligned" if state[MISALIGNED] else DIVERGENCE
                    raise RuntimeError(f"{name}: {fault}")

        self._kernels.append((launch, count))
        return LoadedKernel(launch, self._kernels.index((launch, count)))

    def function(self, name: str) -> Any:
        return self._functions[name]

    def blas_handle(self) -> int:
        return 0

    def error(self, status: int) -> Exception:
        return self._error

    def call(self, module: str, name: str, arrays: Sequence[DeviceArray], options: dict[str, Any]) -> Any:
        function = getattr(importlib.import_module(module if "." in module else f"numpy.{module}"), name)
        if name == "solve_triangular":
            function = _solve_triangular
        if module == "fft" and arrays[0].address % VECTOR_BYTES:
            raise RuntimeError("cuFFT would refuse a signal that is misaligned")
        result = quiet().run(function, *map(unsafe_numpy_view, arrays), **options)
        parts = [
            self.upload(np.asarray(part)) for part in (result if isinstance(result, tuple) else [result])
        ]
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    def _as_function(self, parameters: list[Any], method: Callable[..., Any]) -> Any:
        """Wrap `method` as a C function that returns a status, and keeps any exception for `error`."""

        def function(*arguments: Any) -> int:
            try:
                method(*(word or 0 for word in arguments))
            except BaseException as error:  # which ctypes would only print
                self._error: Any = error
                return 1
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(function)

    def _launch(self, handle: int, blocks: int, *rest: int) -> None:
        """Emulate `cuLaunchKernel`."""
        (launch, count), threads, places = self._kernels[handle], rest[2], rest[7]
        addresses = (ctypes.c_int64 * count).from_address(places)
        launch(blocks, threads, [ctypes.c_int64.from_address(address).value for address in addresses])

    def _multiply(
        self, _: int, transposes_a: int, transposes_b: int, m: int, n: int, k: int, *rest: int
    ) -> None:
        """Emulate cuBLAS's column-major batched product, for alpha = 1 and beta = 0."""
        count = rest[14]
        a, b = (
            self._stack(count, m, k, transposes_a, *rest[1:5]),
            self._stack(count, k, n, transposes_b, *rest[5:9]),
        )
        product = quiet().run(np.matmul, a, b, dtype=dtypes.computed(a.dtype))
        quiet().run(np.copyto, self._stack(count, m, n, 0, *rest[10:14]), product, "unsafe")

    def _stack(self, count: int, rows: int, columns: int, transposed: int, *stack: int) -> Array:
        """A NumPy view of a batch of column-major matrices, from its four arguments to cuBLAS."""
        address, code, pitch, step = stack
        if pitch < (columns if transposed else rows):
            raise RuntimeError("cuBLAS would refuse columns that overlap")
        dtype = dtypes.as_dtype(
            next(name for name, codes in blas.TYPES.items() if codes[0] == code), "matmul"
        )
        strides = [
            stride * dtype.itemsize for stride in ((step, pitch, 1) if transposed else (step, 1, pitch))
        ]
        return unsafe_numpy_view(
            DeviceArray(self, None, address, (count, rows, columns), dtype, tuple(strides))
        )


def _solve_triangular(a: Array, b: Array, *, lower: bool, unit_diagonal: bool, check_finite: bool) -> Array:
    """Emulate CuPy's version, which takes batches of one shape, and does not check for a zero diagonal."""
    trsm, out = importlib.import_module("scipy.linalg").get_blas_funcs("trsm", (a,)), np.empty_like(b)
    for k in np.ndindex(b.shape[:-2]):
        out[k] = trsm(1, a[k], b[k], lower=lower, diag=unit_diagonal)
    return out


_running = threading.Lock()


@jitable
def _record(state: Pointer, thread: int) -> Pointer:
    return advance(state, RECORDS + thread * RECORD_WORDS)


@jitable
def _run_warp(state: Pointer, step: int, first: int, order: int) -> int:
    """Run a warp until it ends or reaches a barrier, and return which. Its collectives are resolved here."""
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


@functools.cache
def _numba_version() -> str:
    return importlib.metadata.version("numba")


@native.native
def _scheduler() -> Function:
    """Run a launch. Blocks come from both ends of the grid in turn, and warps reverse at each barrier."""

    def run(address: int, step: int, blocks: int) -> None:
        state = pointer(address, np.int64)
        warps = state[THREADS] // WARP
        for iteration in range(blocks):
            state[BLOCK] = blocks - 1 - iteration // 2 if iteration & 1 else iteration // 2
            for word in range(SHARED, RECORDS):
                state[word] = POISON * 0x0101010101010101
            for thread in range(state[THREADS]):
                _record(state, thread)[CONTINUATION] = 0
            waiting, backward = warps, iteration & 1
            while waiting:
                waiting, backward = 0, backward ^ 1
                for k in range(warps):
                    warp = warps - 1 - k if backward else k
                    waiting += _run_warp(state, step, warp * WARP, 31 * backward) == BARRIER
                state[DIVERGED] |= 0 < waiting < warps
                if state[DIVERGED]:
                    return

    return run
