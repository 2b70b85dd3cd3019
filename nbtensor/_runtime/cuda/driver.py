"""ctypes bindings for the parts of the CUDA driver API that we call. The library loads on first use."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # attributes of a device
DEVICE_ORDINAL = 9  # an attribute of a pointer
WITHOUT_TIMING = 2  # a flag of an event
OUT_OF_MEMORY = 2  # a status

_HANDLE, _INT = POINTER(c_void_p), POINTER(c_int)
PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDeviceGetCount": [_INT],
    "cuDeviceGet": [_INT, c_int],
    "cuDeviceGetName": [c_char_p, c_int, c_int],
    "cuDeviceGetAttribute": [_INT, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxGetCurrent": [_HANDLE],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuModuleLoadData": [_HANDLE, c_char_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuPointerGetAttribute": [_INT, c_int, c_uint64],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
}
# What to add to the driver's message, by status.
HINTS = {
    3: "; a process that was forked after CUDA started cannot use it, so start workers with 'spawn'",
    222: "; the driver is older than the CUDA toolkit, so update it, or install the toolkit of its version",
}


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's shared library. Raises OSError if there is none."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def function(name: str) -> Any:
    """The driver's function `name`, which returns a status that is 0 for success."""
    return ctypes.CFUNCTYPE(c_int, *PARAMETERS[name])((name, library()))


def call(name: str, *arguments: Any) -> None:
    if status := function(name)(*arguments):
        raise error(name, status)


def result_of(name: str, *arguments: Any) -> int:
    """Call a function whose first parameter points to its result."""
    result = PARAMETERS[name][0]._type_()
    call(name, byref(result), *arguments)
    return result.value or 0


def error(name: str, status: int) -> Exception:
    text = c_char_p()
    function("cuGetErrorString")(status, byref(text))
    kind = MemoryError if status == OUT_OF_MEMORY else RuntimeError
    description = (text.value or b"unknown").decode()
    return kind(f"CUDA error {status} in {name}: {description}{HINTS.get(status, '')}")
