"""The fields of a DLPack capsule.

NumPy makes and takes the capsules. It knows neither bfloat16 nor GPUs, so we change those fields around it.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array

HOST, CUDA, CUDA_MANAGED = 1, 2, 13  # types of device
UNSIGNED, BFLOAT = 1, 4  # and of element
_START = {b"dltensor": 0, b"dltensor_versioned": 32}  # of the fields, in what each kind of capsule points to

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Fields(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def exported(array: Array, gpu: int | None = None, **options: Any) -> Any:
    """A capsule over `array`, which says that its memory is on `gpu` if that is given."""
    brain = array.dtype.kind == "V"
    capsule = (array.view(np.uint16) if brain else array).__dlpack__(**options)
    if brain:
        _fields(capsule).code = BFLOAT
    if gpu is not None:
        _fields(capsule).device_type, _fields(capsule).device_number = CUDA, gpu
    return capsule


def imported(producer: Any, stream: int | None = None, **options: Any) -> Array:
    """NumPy's view of the memory of `producer`. With a `stream`, that is on a GPU, and must not be read."""
    source = _Source(producer, stream)
    array = np.from_dlpack(source, **options)
    return array.view(dtypes.bfloat16()) if source.brain else array


class _Source:
    def __init__(self, producer: Any, stream: int | None) -> None:
        self.producer, self.stream, self.brain = producer, stream, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options | ({"stream": self.stream} if self.stream else {}))
        if _name_of(capsule) in _START:
            fields = _fields(capsule)
            if (fields.code, fields.bits) == (BFLOAT, 16):
                fields.code, self.brain = UNSIGNED, True
            if self.stream:
                fields.device_type = HOST
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (HOST, 0) if self.stream else self.producer.__dlpack_device__()


def _fields(capsule: Any) -> _Fields:
    name = _name_of(capsule)
    return _Fields.from_address(_pointer_in(capsule, name) + _START[name])


class Loose:
    """A bare capsule, as a producer that can be asked once."""

    def __init__(self, capsule: Any) -> None:
        if type(capsule).__name__ != "PyCapsule" or _name_of(capsule) not in _START:
            raise ValueError("this is not a DLPack capsule, or it has been used already")
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _fields(self.capsule).device_type, _fields(self.capsule).device_number
