"""The addresses of NumPy's C loops, so that kernels can call them without the GIL.

A worker that waits for the GIL goes to sleep, and is often woken on its caller's core, where it adds no
parallelism. The struct layouts below are part of the public ABI of NumPy 2.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_char, c_char_p, c_int, c_void_p, py_object
from typing import Any

import numpy as np

GET_ARRAY_FUNCTIONS = 365  # the slot of PyDataType_GetArrFuncs in the C API's table
QUICKSORT = 21 + 12  # in PyArray_ArrFuncs: after the casts and twelve other functions


class _Ufunc(ctypes.Structure):
    """The start of PyUFuncObject."""

    _fields_ = (
        ("header", c_char * object.__basicsize__),
        ("counts", c_int * 4),
        ("loops", POINTER(c_void_p)),
        ("data", POINTER(c_void_p)),
    )


@functools.cache
def ufunc_loop(ufunc: np.ufunc, *dtypes: np.dtype[Any]) -> tuple[int, int]:
    """The addresses of the ufunc's inner loop `(pointers, sizes, strides, data)`, and of its `data`.

    `dtypes` are those of the inputs and then of the outputs.
    """
    codes = "".join(dtype.char for dtype in dtypes)
    fields = _Ufunc.from_address(id(ufunc))
    k = ufunc.types.index(f"{codes[: ufunc.nin]}->{codes[ufunc.nin :]}")
    return _checked_address(fields.loops[k], ufunc.__name__), (fields.data and fields.data[k]) or 0


@functools.cache
def sort_loop(dtype: np.dtype[Any]) -> int:
    """The address of NumPy's `sort(start, count, unused)`: a SIMD quicksort that is never quadratic."""
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    unwrap = ctypes.PYFUNCTYPE(POINTER(c_void_p), py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    functions_of = ctypes.PYFUNCTYPE(POINTER(c_void_p), py_object)(unwrap(capsule, None)[GET_ARRAY_FUNCTIONS])
    return _checked_address(functions_of(dtype)[QUICKSORT], "sort")


def _checked_address(address: int | None, name: str) -> int:
    if not address:
        raise RuntimeError(
            f"NumPy {np.__version__} does not expose its {name} loop; install an earlier NumPy 2"
        )
    return address
