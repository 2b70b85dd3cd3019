"""What cuBLAS is asked for: the product of two stacks of matrices."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.device_array import DeviceArray
from nbtensor._base.dtypes import Array, DType

MULTIPLY = "cublasGemmStridedBatchedEx"
FAILED = 1 << 16  # added to a status of cuBLAS, to tell it from the driver's
FULL_PRECISION_SUMS = 16  # the math mode, which also leaves TF32 off
ANY_ALGORITHM = -1

_STACK = c_void_p, c_int, c_int, c_int64  # its address, type, pitch and step
PARAMETERS: dict[str, list[Any]] = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    MULTIPLY: [c_void_p, *[c_int] * 5, c_void_p, *_STACK, *_STACK, c_void_p, *_STACK, *[c_int] * 3],
}

# For each dtype, the codes for the type of the elements and of the arithmetic.
TYPES = {
    "float16": (2, 68),
    "bfloat16": (14, 68),
    "float32": (0, 68),
    "float64": (1, 70),
    "complex64": (4, 68),
    "complex128": (5, 70),
}


class Matrices(NamedTuple):
    """A stack as cuBLAS takes it. The distances between its rows and its matrices are in elements."""

    array: DeviceArray
    transposed: bool  # then `pitch` is between columns
    pitch: int
    step: int
    depth: int  # of the product


def arguments(a: Matrices, b: Matrices, out: DeviceArray) -> tuple[int, ...]:
    """Of `MULTIPLY`, after the handle. It reads by columns, so it gets the transposes in reverse order."""
    (count, rows, columns), (element, arithmetic, one, zero, _) = out.shape, _constants(out.dtype)
    return (
        *(int(b.transposed), int(a.transposed), columns, rows, a.depth, one),
        *(b.array.address, element, b.pitch, b.step),
        *(a.array.address, element, a.pitch, a.step),
        *(zero, out.address, element, columns, rows * columns),
        *(count, arithmetic, ANY_ALGORITHM),
    )


@functools.cache
def _constants(dtype: DType) -> tuple[int, int, int, int, Array]:
    """Its two codes, the addresses of the factors 1 and 0, and what keeps those."""
    factors = np.array([1, 0], dtypes.computed(dtype))
    return *TYPES[dtype.name], factors.ctypes.data, factors.ctypes.data + factors.itemsize, factors
