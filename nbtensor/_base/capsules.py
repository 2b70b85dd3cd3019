"""The fields of a DLPack capsule.

NumPy makes and takes the capsules. It knows neither bfloat16 nor GPUs, so we patch those fields before and
after it runs. No variable ever holds NumPy's array over a GPU's memory: see `unsafe_numpy_view`.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.device_array import DeviceArray, unsafe_numpy_view
from nbtensor._base.dtypes import Array

HOST, CUDA, CUDA_MANAGED = 1, 2, 13  # DLPack's codes for devices
UNSIGNED, BFLOAT = 1, 4  # and for element types
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # the offset of the fields, by capsule name

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_in(capsule: Any) -> int:
    """The pointer that a capsule of any name holds."""
    return _pointer_in(capsule, _name_of(capsule))


class _Fields(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def exported(array: Array | DeviceArray, **options: Any) -> Any:
    """A capsule over `array`, on the host or on a GPU."""
    is_bfloat16 = array.dtype.kind == "V"
    if is_bfloat16:
        array = array.view(np.dtype(np.uint16))
    if isinstance(array, DeviceArray):
        capsule = unsafe_numpy_view(array).__dlpack__(**options)
        _fields(capsule).device_type, _fields(capsule).device_number = CUDA, array.gpu.number
    else:
        capsule = array.__dlpack__(**options)
    if is_bfloat16:
        _fields(capsule).code = BFLOAT
    return capsule


def imported(producer: Any, **options: Any) -> Array:
    """NumPy's view of the memory of `producer`, which is on the host."""
    with _PatchedProducer(producer, None) as source:
        array = np.from_dlpack(source, **options)
    return array.view(dtypes.bfloat16()) if source.is_bfloat16 else array


def imported_on(gpu: Any, producer: Any, stream: int) -> DeviceArray:
    """A view of the memory of `producer`, which is on `gpu`, for use on `stream`."""
    with _PatchedProducer(producer, stream) as source:
        # The bound method keeps NumPy's array alive, and printing it reads no element.
        attribute: Callable[[str], Any] = np.from_dlpack(source).__getattribute__
    address, read_only = attribute("__array_interface__")["data"]
    dtype = dtypes.bfloat16() if source.is_bfloat16 else attribute("dtype")
    array = DeviceArray(gpu, attribute, address, attribute("shape"), dtype, attribute("strides"))
    array.writeable = not read_only
    return array


class _PatchedProducer:
    """Wraps a producer, and patches its capsules for NumPy. One that NumPy refuses gets its fields back."""

    def __init__(self, producer: Any, stream: int | None) -> None:
        self.producer, self.stream, self.is_bfloat16 = producer, stream, False
        self.changed: list[tuple[Any, int, int]] = []

    def __enter__(self) -> _PatchedProducer:
        return self

    def __exit__(self, *_: object) -> None:
        for capsule, device_type, code in self.changed:
            if _name_of(capsule) in _OFFSETS:  # a consumer renames the capsule that it takes
                _fields(capsule).device_type, _fields(capsule).code = device_type, code

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options | ({"stream": self.stream} if self.stream else {}))
        if _name_of(capsule) in _OFFSETS:
            fields = _fields(capsule)
            self.changed.append((capsule, fields.device_type, fields.code))
            if (fields.code, fields.bits) == (BFLOAT, 16):
                fields.code, self.is_bfloat16 = UNSIGNED, True
            if self.stream:
                fields.device_type = HOST
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (HOST, 0) if self.stream else self.producer.__dlpack_device__()


def _fields(capsule: Any) -> _Fields:
    name = _name_of(capsule)
    return _Fields.from_address(_pointer_in(capsule, name) + _OFFSETS[name])


class CapsuleProducer:
    """A producer that hands over one existing capsule, which can be consumed only once."""

    def __init__(self, capsule: Any) -> None:
        if type(capsule).__name__ != "PyCapsule" or _name_of(capsule) not in _OFFSETS:
            raise ValueError("this is not a DLPack capsule, or it has been used already")
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _fields(self.capsule).device_type, _fields(self.capsule).device_number
