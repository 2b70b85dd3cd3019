"""A real GPU. We call the driver and cuBLAS ourselves. CuPy provides the allocator, cuSOLVER and cuFFT."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbtensor._base import dtypes
from nbtensor._base.critical_sections import imported, uninterrupted
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array
from nbtensor._runtime import native, progress, versions
from nbtensor._runtime.cuda import blas, driver, images
from nbtensor._runtime.cuda.gpu import MAX_ARGUMENTS, Gpu, LoadedKernel
from nbtensor._runtime.jit import Function

PACKAGES = ("numba_cuda", "cupy")
INSTALL = "run `pip install 'nbtensor[cuda13]'`, or 'nbtensor[cuda12]' for a driver older than 580"
SIMULATE = "To try CUDA code on the CPU, set NUMBA_ENABLE_CUDASIM=1"
QUEUED_BYTES = 1 << 16  # copies from the host up to this size are asynchronous
BLAS_OUT_OF_MEMORY = 3


def count() -> int:
    """How many GPUs there are. Raises RuntimeError unless one can be used."""
    missing = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
    missing_packages = f"{' and '.join(missing)}: {INSTALL}" if missing else ""
    try:
        driver.call("cuInit", 0)
        gpu_count = driver.result_of("cuDeviceGetCount")
    except (OSError, RuntimeError) as error:
        also = f" It also needs {missing_packages}." if missing_packages else ""
        raise RuntimeError(
            f"device 'cuda' needs an NVIDIA GPU with its driver installed ({error}).{also} {SIMULATE}"
        ) from None
    if missing_packages or not gpu_count:
        raise RuntimeError(f"device 'cuda' needs {missing_packages or 'an NVIDIA GPU'}. {SIMULATE}")
    versions.require(*versions.BOUNDS)
    libnvvm()
    return gpu_count


def libnvvm() -> str:
    """The path of the library that numba-cuda compiles with. Raises RuntimeError if there is none.

    numba-cuda's own search goes a little further than pathfinder's, but takes seconds to import.
    """
    with contextlib.suppress(ImportError, OSError, RuntimeError):
        return imported("cuda.pathfinder").load_nvidia_dynamic_lib("nvvm").abs_path
    try:
        return imported("nbtensor._runtime.cuda.compiler").libnvvm()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"device 'cuda' needs libNVVM to compile kernels ({error}): {INSTALL}, or set CUDA_HOME to a "
            f"CUDA toolkit. {SIMULATE}"
        ) from None


class _PerThread(threading.local):
    """Each thread's reusable buffers for a launch's arguments and for the current context."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * MAX_ARGUMENTS)()
        start = ctypes.addressof(self.words)
        self.pointers = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(start, start + 8 * MAX_ARGUMENTS, 8))
        self.context = ctypes.c_void_p()
        self.context_pointer = ctypes.byref(self.context)


_thread = _PerThread()
_NO_SWITCH = contextlib.nullcontext()


@functools.cache
def _context_getter() -> Any:
    """`cuCtxGetCurrent` with no declared parameter types, for which ctypes skips its slow conversions."""
    return driver.library()["cuCtxGetCurrent"]


@functools.cache
def _blas_function(name: str) -> Any:
    library = ctypes.CDLL(imported("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)
    return ctypes.CFUNCTYPE(ctypes.c_int, *blas.PARAMETERS[name])((name, library))


class Nvidia(Gpu):
    def __init__(self, device: str, number: int) -> None:
        super().__init__(device, number)
        self._cupy, self._blas = importlib.import_module("cupy"), 0
        handle, name = driver.result_of("cuDeviceGet", number), ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), handle)
        self.name = name.value.decode()
        self.capability = (
            driver.result_of("cuDeviceGetAttribute", driver.CAPABILITY_MAJOR, handle),
            driver.result_of("cuDeviceGetAttribute", driver.CAPABILITY_MINOR, handle),
        )
        # The primary context is the one that other libraries use too.
        self._context = driver.result_of("cuDevicePrimaryCtxRetain", handle)

    def allocate(self, size: int) -> tuple[int, object]:
        cuda = self._cupy.cuda
        if cuda.runtime.getDevice() == self.number and not cuda.get_current_stream(self.number).ptr:
            memory = cuda.alloc(size)
        else:
            with self._in_cupy():
                memory = cuda.alloc(size)
        return memory.ptr, memory

    def write(self, address: int, source: Array) -> None:
        with self.current():
            if source.nbytes > QUEUED_BYTES:
                driver.call("cuMemcpyHtoD_v2", address, source.ctypes.data, source.nbytes)
            else:  # the source is not pinned, so the driver reads it before it returns
                driver.call("cuMemcpyHtoDAsync_v2", address, source.tobytes(), source.nbytes, None)

    def read(self, address: int, target: Array) -> None:
        with self.current():
            driver.call("cuMemcpyDtoH_v2", target.ctypes.data, address, target.nbytes)

    def load(
        self, name: str, description: str, make: Callable[[], Function], most_threads: int
    ) -> LoadedKernel:
        image = self._image(name, description, make, most_threads)
        with self.current():
            module = driver.result_of("cuModuleLoadData", image)
            kernel = ctypes.c_void_p(driver.result_of("cuModuleGetFunction", module, name.encode()))
        start, get_context = driver.library()["cuLaunchKernel"], _context_getter()
        pack, context = struct.Struct(f"{make().__code__.co_argcount}q").pack_into, self._context

        def launch(blocks: int, threads: int, words: Sequence[Any]) -> None:
            get_context(_thread.context_pointer)
            if _thread.context.value != context:
                with self._in_our_context():
                    return launch(blocks, threads, words)
            pack(_thread.words, 0, *[word if type(word) is int else word.address for word in words])
            if status := start(kernel, blocks, 1, 1, threads, 1, 1, 0, None, _thread.pointers, None):
                raise driver.error(name, status)

        return LoadedKernel(launch, kernel.value or 0)

    def function(self, name: str) -> Any:
        return _blas_function(name) if name in blas.PARAMETERS else driver.function(name)

    def blas_handle(self) -> int:
        if not self._blas:
            handle = ctypes.c_void_p()
            if status := self.function("cublasCreate_v2")(ctypes.byref(handle)):
                raise self.error(blas.FAILED + status)
            if status := self.function("cublasSetMathMode")(handle, blas.FULL_PRECISION_SUMS):
                self.function("cublasDestroy_v2")(handle)
                raise self.error(blas.FAILED + status)
            self._blas = handle.value or 0
        return self._blas

    def error(self, status: int) -> Exception:
        if status < blas.FAILED:
            return driver.error("a compiled program", status)
        kind = MemoryError if status - blas.FAILED == BLAS_OUT_OF_MEMORY else RuntimeError
        return kind(f"cuBLAS error {status - blas.FAILED} on {self.device}")

    def current(self) -> contextlib.AbstractContextManager[Any]:
        _context_getter()(_thread.context_pointer)
        return _NO_SWITCH if _thread.context.value == self._context else self._in_our_context()

    def call(self, module: str, name: str, arrays: Sequence[DeviceArray], options: dict[str, Any]) -> Any:
        function = getattr(imported(f"{'cupyx' if module.startswith('scipy') else 'cupy'}.{module}"), name)
        with self._in_cupy(), importlib.import_module("cupyx").errstate(linalg="raise"):
            result = function(*map(self._to_cupy, arrays), **options)
        return tuple(map(self._from_cupy, result)) if isinstance(result, tuple) else self._from_cupy(result)

    @staticmethod
    def number_at(address: int) -> int:
        return driver.result_of("cuPointerGetAttribute", driver.DEVICE_ORDINAL, address)

    def synchronize(self) -> None:
        with self.current():
            driver.call("cuCtxSynchronize")

    def order(self, first: int, then: int) -> None:
        with self.current():
            event = driver.result_of("cuEventCreate", driver.WITHOUT_TIMING)
            try:
                driver.call("cuEventRecord", event, first)
                driver.call("cuStreamWaitEvent", then, event, 0)
            finally:
                driver.call("cuEventDestroy_v2", event)

    def empty_cache(self) -> None:
        with self._lock, self.current():
            handle, self._blas = self._blas, 0
            if handle and (status := self.function("cublasDestroy_v2")(handle)):  # this synchronizes
                raise self.error(blas.FAILED + status)
        with self._in_cupy():
            self._cupy.get_default_memory_pool().free_all_blocks()

    def _image(self, name: str, description: str, make: Callable[[], Function], most_threads: int) -> bytes:
        from nbtensor._runtime import disk_cache

        with uninterrupted(), native.compiling:
            key = disk_cache.key_for(f"{description} {most_threads} {self.capability} {_compiler_version()}")
            if (image := disk_cache.load(key)) is None:
                with progress.reported():
                    code = images.ptx(make(), name, most_threads, self.capability)
                    disk_cache.store(key, image := images.assembled(code, self.capability))
        return image

    @contextlib.contextmanager
    def _in_our_context(self) -> Iterator[None]:
        """Make our context current, and restore the previous one afterwards.

        A thread that had none keeps ours if this is the first GPU.
        """
        before = driver.result_of("cuCtxGetCurrent")
        try:
            if before != self._context:
                driver.call("cuCtxSetCurrent", self._context)
            yield
        finally:
            if before != self._context and (before or self.number):
                driver.call("cuCtxSetCurrent", before)

    @contextlib.contextmanager
    def _in_cupy(self) -> Iterator[None]:
        """Make CuPy use this GPU and our stream, whatever the user has chosen for it."""
        with self._cupy.cuda.Device(self.number), self._cupy.cuda.Stream.null:
            yield

    def _to_cupy(self, x: DeviceArray) -> Any:
        memory = self._cupy.cuda.UnownedMemory(x.address, x.nbytes, x, self.number)
        return self._cupy.ndarray(x.shape, x.dtype, self._cupy.cuda.MemoryPointer(memory, 0))

    def _from_cupy(self, x: Any) -> DeviceArray:
        return DeviceArray(self, x, x.data.ptr, x.shape, dtypes.as_dtype(x.dtype, "cuda"), x.strides)


@functools.cache
def _compiler_version() -> str:
    """The toolchain's versions, for the cache key.

    The bindings tell CUDA 12's code from 13's, and NVVM sets the PTX version. A driver may not support every
    one of those.
    """
    toolkit = ("nvidia-nvvm", "nvidia-nvjitlink", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12")
    return " ".join(
        f"{name} {package.version}"
        for name in ("numba", "numba-cuda", "cuda-bindings", *toolkit)
        for package in importlib.metadata.distributions(name=name)
    )
