"""The interface to a GPU that the kernels use. `nvidia` and `simulator` each implement it.

All work goes to the legacy default stream, which is PyTorch's and CuPy's default too. So memory may be freed
as soon as the last launch that uses it has been queued.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType
from nbtensor._base.shapes import Shape
from nbtensor._runtime import buffer_pool
from nbtensor._runtime.cuda import blas
from nbtensor._runtime.jit import Function

MAX_BLOCKS, MAX_THREADS = 2**31 - 1, 1024
MAX_ARGUMENTS = 4095  # 64-bit words, which fill the 32,764 bytes that a launch may pass
OUR_STREAM = 1  # as the driver, DLPack and the CUDA array interface all number it


class LoadedKernel(NamedTuple):
    """A kernel that can run, by `launch(blocks, threads, arguments)` or by the driver with `handle`."""

    launch: Callable[[int, int, Sequence[Any]], None]
    handle: int


class Gpu(abc.ABC):
    name: str

    def __init__(self, device: str, number: int) -> None:
        self.device, self.number = device, number
        self._lock = threading.Lock()  # threads share one cuBLAS handle, and so its workspace
        self._shared_handle: ctypes.c_void_p | None = None  # set once a compiled program uses cuBLAS

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, object]:
        """Return an address that is aligned for any vector, and the object that keeps it alive."""

    @abc.abstractmethod
    def write(self, address: int, source: Array) -> None:
        """Copy a contiguous array from the host. The caller may change it as soon as this returns."""

    @abc.abstractmethod
    def read(self, address: int, target: Array) -> None:
        """Wait for earlier work, and fill a contiguous array on the host."""

    @abc.abstractmethod
    def load(
        self, name: str, description: str, make: Callable[[], Function], most_threads: int
    ) -> LoadedKernel:
        """Compile or load the kernel that `description` identifies and `make` would return."""

    @abc.abstractmethod
    def function(self, name: str) -> Any:
        """The driver's or cuBLAS's function `name`, through ctypes. It returns 0 or an error status."""

    @abc.abstractmethod
    def blas_handle(self) -> int:
        """The cuBLAS handle, valid until `empty_cache`. Call this with the lock, within `current`."""

    @abc.abstractmethod
    def error(self, status: int) -> Exception:
        """The exception for a status of the driver, or for one of cuBLAS plus `blas.FAILED`."""

    @abc.abstractmethod
    def call(self, module: str, name: str, arrays: Sequence[DeviceArray], options: dict[str, Any]) -> Any:
        """Call this GPU's version of a function of NumPy's "linalg" or "fft", or of "scipy.linalg".

        The arrays must be contiguous.
        """

    @staticmethod
    def number_at(address: int) -> int:
        """Which GPU holds this memory."""
        return 0

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """A context manager within which the driver's and cuBLAS's functions work on this GPU."""
        return contextlib.nullcontext()

    def multiply(self, a: blas.Matrices, b: blas.Matrices, out: DeviceArray) -> None:
        """Fill the contiguous batch `out` with `a @ b`. Half-precision products are summed in float32."""
        with self._lock, self.current():
            if status := self.function(blas.MULTIPLY)(self.blas_handle(), *blas.arguments(a, b, out)):
                raise self.error(blas.FAILED + status)

    def blas_handle_address(self) -> int:
        """The address at which `execute` stores the cuBLAS handle, since commands outlive any one handle."""
        with self._lock:
            if self._shared_handle is None:
                self._shared_handle = ctypes.c_void_p()
            return ctypes.addressof(self._shared_handle)

    def execute(self, run: Callable[..., int], *arguments: Any) -> int:
        """Call a runner of the executor, whose commands work on this GPU."""
        with self._lock, self.current():
            if self._shared_handle is not None:
                self._shared_handle.value = self.blas_handle()
            if (outcome := run(*arguments)) < 0:
                raise self.error(-outcome)
        return outcome

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work on this GPU."""

    def order(self, first: int, then: int) -> None:  # noqa: B027
        """Make later work on the stream `then` wait for all work that is queued on the stream `first`."""

    def empty_cache(self) -> None:  # noqa: B027
        """Free the memory that is kept for reuse, and cuBLAS's handle with its workspace."""

    def empty(self, shape: Shape, dtype: DType) -> DeviceArray:
        size = math.prod(shape) * dtype.itemsize
        try:
            address, owner = self.allocate(size) if size else (0, None)
        except MemoryError:
            raise MemoryError(
                f"{self.device} is out of memory: no room for {size / 2**20:,.1f} MiB of {dtype} in shape "
                f"{shape}; free some tensors, or work on smaller parts"
            ) from None
        return DeviceArray(self, owner, address, shape, dtype)

    def upload(self, array: Array) -> DeviceArray:
        """Copy an array from the host to this GPU, in C order."""
        out = self.empty(array.shape, array.dtype)
        if out.size:
            self.write(out.address, buffer_pool.reclaiming(np.ascontiguousarray, array))
        return out
