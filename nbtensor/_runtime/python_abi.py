"""Wrapping compiled code as a built-in function of Python, and reading Python objects from that code.

Such a call costs a tenth of one through ctypes, and reads arrays' fields in place. The struct layouts below
are part of the public ABIs of CPython and NumPy 2.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._runtime.intrinsics import advance, pointer
from nbtensor._runtime.jit import Pointer, Scalar, jitable

BODY = object.__basicsize__  # where an object's own fields start
FAST_CALL = 0x80  # METH_FASTCALL: the function takes a C array of arguments

# The table of a built-in function starts with the addresses of these functions of the C API.
_API = (
    "PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong", "PyLong_AsLongLong", "PyErr_Occurred",
    "PyTuple_New", "PyTuple_GetItem", "PyTuple_SetItem", "PyBytes_FromStringAndSize", "PyBytes_AsString",
    "PyBytes_Size", "Py_DecRef",
)  # fmt: skip
(
    RELEASE, ACQUIRE, NEW_INT, INT_VALUE, FAILED, NEW_TUPLE, GET_ITEM, SET_ITEM, NEW_BYTES, BYTES_START,
    BYTES_SIZE, DISCARD, API_WORDS,
) = range(len(_API) + 1)  # fmt: skip


def builtin(function: int, *words: int) -> Callable[..., Any]:
    """Wrap the C function `(bound, arguments, count)`, which returns a new reference, or 0 after an error.

    It finds the C API and `words` with `tables_of(bound)`. `arguments` points to the address of each object.
    """
    return bound_to(function, np.array([*_api(), *words], np.int64))


def bound_to(function: int, bound: object) -> Callable[..., Any]:
    """Wrap a C function as `builtin` does, but pass it the object `bound` as its first argument."""
    return _new_function(ctypes.addressof(_definition(function)), bound, None)


@jitable
def tables_of(bound: int) -> tuple[Pointer, Pointer]:
    """Pointers to the addresses of the C API's functions, and to the words that `builtin` was given."""
    api = pointer(data_of(bound), np.int64)
    return api, advance(api, API_WORDS)


@jitable
def type_of(value: int) -> int:
    return pointer(value + BODY - 8, np.int64)[0]


@jitable
def float_bits(number: int) -> int:
    return pointer(number + BODY, np.int64)[0]


@jitable
def data_of(array: int) -> int:
    """The address of the first element."""
    return pointer(array + BODY, np.int64)[0]


@jitable
def layout_of(array: int) -> tuple[Scalar, Pointer, Pointer]:
    """The number of axes, their sizes and their strides."""
    fields = pointer(array + BODY, np.int64)
    rank = np.int64(pointer(array + BODY + 8, np.int32)[0])
    return rank, pointer(fields[2], np.int64), pointer(fields[3], np.int64)


@jitable
def dtype_of(array: int) -> int:
    return pointer(array + BODY, np.int64)[5]


@jitable
def number_and_size(dtype: int) -> tuple[Scalar, int]:
    """`dtype.num` and `dtype.itemsize`."""
    return np.int64(pointer(dtype + BODY, np.int32)[3]), pointer(dtype + BODY, np.int64)[3]


class _Definition(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition(function: int) -> _Definition:
    definition = _Definition(b"compiled", function, FAST_CALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # its functions may outlive this module
    return definition


@functools.cache
def _api() -> list[Any]:
    return [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
