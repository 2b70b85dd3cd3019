"""The arguments of the one cuBLAS routine that we compute with: the strided batched matrix product."""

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
FULL_PRECISION_SUMS = 16  # a math mode: no reduced-precision reductions, and no TF32
ANY_ALGORITHM = -1  # CUBLAS_GEMM_DEFAULT

_STACK = c_void_p, c_int, c_int, c_int64  # an operand's address, type, leading dimension and batch stride
PARAMETERS: dict[str, list[Any]] = {
    "cublasCreate_v2": [ctypes.POINTER(c_void_p)],
    "cublasDestroy_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    MULTIPLY: [c_void_p, *[c_int] * 5, c_void_p, *_STACK, *_STACK, c_void_p, *_STACK, *[c_int] * 3],
}

# For each dtype, the `cudaDataType` of the elements and the `cublasComputeType_t` of the arithmetic.
TYPES = {
    "float16": (2, 68),
    "bfloat16": (14, 68),
    "float32": (0, 68),
    "float64": (1, 70),
    "complex64": (4, 68),
    "complex128": (5, 70),
}


class Matrices(NamedTuple):
    """A batch of matrices as cuBLAS takes it.

    `pitch` is the leading dimension and `step` is the batch stride, both in elements.
    """

    array: DeviceArray
    transposed: bool  # then `pitch` is between columns
    pitch: int
    step: int
    depth: int  # the length of the contracted axis


def arguments(a: Matrices, b: Matrices, out: DeviceArray) -> tuple[int, ...]:
    """The arguments of `MULTIPLY` after the handle. cuBLAS is column-major, so it computes `b.T @ a.T`."""
    count, rows, columns = out.shape
    element, arithmetic, one, zero, _ = _constants(out.dtype)
    return (
        *(int(b.transposed), int(a.transposed), columns, rows, a.depth, one),
        *(b.array.address, element, b.pitch, b.step),
        *(a.array.address, element, a.pitch, a.step),
        *(zero, out.address, element, columns, rows * columns),
        *(count, arithmetic, ANY_ALGORITHM),
    )


@functools.cache
def _constants(dtype: DType) -> tuple[int, int, int, int, Array]:
    """The dtype's two cuBLAS codes, the addresses of alpha = 1 and beta = 0, and their array."""
    factors = np.array([1, 0], dtypes.computed(dtype))
    return *TYPES[dtype.name], factors.ctypes.data, factors.ctypes.data + factors.itemsize, factors
