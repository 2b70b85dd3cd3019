"""The memory of a call whose buffers are on a GPU. The host runs the serial code, and launches the loops."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import DType, int64, uint8
from nbtensor._base.shapes import Shape
from nbtensor._core.targets import kernels_for
from nbtensor._njit.codegen import GPU_BLOCK
from nbtensor._njit.executable import Executable, function_of
from nbtensor._njit.memory import ArenaFull, CallMemory
from nbtensor._runtime import workspace
from nbtensor._runtime.cuda import intrinsics
from nbtensor._runtime.cuda import workspace as on_gpu
from nbtensor._runtime.cuda.discovery import gpu_for
from nbtensor._runtime.cuda.kernel import direct, kernel_family
from nbtensor._runtime.jit import Function


@kernel_family
def _loop(source: str) -> Function:
    return direct(function_of(source, intrinsics, on_gpu))


class GpuMemory(CallMemory):
    """The memory of a call on a GPU.

    Its kernels allocate from one arena of `arena_bytes`, which is reset after each kernel unless the call
    `saves` values for a reverse sweep.
    """

    def __init__(
        self, code: Executable, device: str, arena_bytes: int, saves: bool, written: Sequence[Any]
    ) -> None:
        self._gpu, self._kernels = gpu_for(device), kernels_for(device)
        self._arena_bytes, self._saves = arena_bytes, saves
        super().__init__(code, written=written)

    def _start(self) -> None:
        self.state[workspace.IS_ON_GPU] = 1
        self._slabs[workspace.ARRAYS] = [self.empty((0,), uint8)]
        self._arena = self.zeros((self._arena_bytes if self.code.tables.has_contexts else 0,), uint8)
        self._first_state = np.zeros(on_gpu.WORDS, int64)
        self._first_state[on_gpu.FREE :] = self._arena.address, self._arena.address + self._arena.nbytes
        self._shared_state = self._gpu.upload(self._first_state)

    def serve(self, request: int, first: int, second: int) -> int:
        word = self.state[workspace.ANSWER :].view(uint8)[:second]
        if request == workspace.READ:
            self._gpu.read(first, word)
        elif request == workspace.WRITE:
            self._gpu.write(first, word)
        elif request == workspace.LAUNCH:
            self._launch(self.code.tables.tasks[first], second)
        else:
            return super().serve(request, first, second)
        return int(self.state[workspace.ANSWER])

    def _launch(self, source: str, shared: int) -> None:
        _, threads, *words = (ctypes.c_int64 * _word_count(source)).from_address(shared)
        if not threads:
            return
        blocks = -(-threads // GPU_BLOCK)
        _loop(source).run(self._gpu, blocks, self._shared_state, threads, *words, threads=GPU_BLOCK)
        if "state" not in source.partition("own[k] = 0")[2]:  # the kernel can neither fail nor allocate
            return
        self._gpu.read(self._shared_state.address, found := np.empty_like(self._first_state))
        if found[workspace.STATUS] == workspace.NO_ROOM:
            raise ArenaFull(int(found[on_gpu.FREE]) - self._arena.address)
        self.state[: workspace.SECOND + 1] = found[: workspace.SECOND + 1]
        if not self._saves and found[on_gpu.FREE] != self._arena.address:
            self._gpu.write(self._shared_state.address, self._first_state)

    @staticmethod
    def address_of(x: Any) -> int:
        return x.address

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self._gpu.empty(shape, dtype)

    def view(self, owner_array: Any, offset: int, shape: Shape, dtype: DType) -> Any:  # type: ignore[override]
        return DeviceArray(self._gpu, owner_array.owner, owner_array.address + offset, shape, dtype)

    def copy(self, x: Any) -> Any:
        return self._kernels.elementwise.copy(x)

    def zeros(self, shape: Shape, dtype: DType) -> Any:
        return self._kernels.elementwise.assign(
            self.empty(shape, dtype), self._gpu.upload(np.zeros((), dtype))
        )


@functools.cache
def _word_count(source: str) -> int:
    return source.partition(":")[0].count("word")
