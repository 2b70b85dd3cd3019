"""Questions about dtypes, and about what this library supports."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nbtensor._base import devices, dtypes
from nbtensor._base.dtypes import DType
from nbtensor._core.state import TensorLike, as_tensor

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "fV",
    "complex floating": "c",
    "numeric": "iufVc",
}


class FloatInfo(NamedTuple):
    """The result of `finfo`."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The result of `iinfo`."""

    bits: int
    max: int
    min: int
    dtype: DType


def finfo(kind: DTypeLike | TensorLike, /) -> FloatInfo:
    """Return the precision and range of a float type, or of the parts of a complex one.

    Examples
    --------
    >>> nbt.finfo(nbt.float16).max
    65504.0
    """
    dtype = _dtype_of(kind, "finfo")
    if dtype.kind not in "fVc":
        raise ValueError(f"finfo: needs a float or complex type, not {dtype}; use iinfo")
    info: Any = (importlib.import_module("ml_dtypes") if dtype.kind == "V" else np).finfo(dtype)
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), info.dtype
    )


def iinfo(kind: DTypeLike | TensorLike, /) -> IntegerInfo:
    """Return the range of an integer type.

    Examples
    --------
    >>> nbt.iinfo(nbt.int8).min
    -128
    """
    dtype = _dtype_of(kind, "iinfo")
    if dtype.kind not in "iu":
        raise ValueError(f"iinfo: needs an integer type, not {dtype}; use finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: DTypeLike, kind: str | DType | tuple[str | DType, ...]) -> bool:
    """Return whether `dtype` is `kind`, or one of several.

    A kind is a dtype, "bool", "signed integer", "unsigned integer", "integral", "real floating",
    "complex floating" or "numeric".

    Examples
    --------
    >>> nbt.isdtype(nbt.uint8, ("bool", "integral"))
    True
    """
    given, kinds = np.dtype(dtype), kind if isinstance(kind, tuple) else (kind,)
    for name in kinds:
        if isinstance(name, str) and name not in _KINDS:
            raise ValueError(
                f"isdtype: the kind must be a dtype or one of {', '.join(map(repr, _KINDS))}, not {name!r}"
            )
    return any(given.kind in _KINDS[name] if isinstance(name, str) else given == name for name in kinds)


def result_type(*operands: DTypeLike | TensorLike) -> DType:
    """Return the dtype that these tensors, dtypes and Python numbers promote to.

    Examples
    --------
    >>> nbt.result_type(nbt.int8, nbt.uint8, 1)
    dtype('int16')
    """
    if not operands:
        raise ValueError("result_type: needs at least one tensor or dtype")
    return dtypes.promoted(
        *(type(x) if type(x) in dtypes.WEAK else _dtype_of(x, "result_type") for x in operands)
    )


def can_cast(source: DTypeLike | TensorLike, target: DTypeLike, /) -> bool:
    """Return whether `source` promotes to `target`.

    Examples
    --------
    >>> nbt.can_cast(nbt.int32, nbt.float32)
    False
    """
    wanted = dtypes.as_dtype(target, "can_cast")
    return dtypes.promoted(_dtype_of(source, "can_cast"), wanted) == wanted


def _dtype_of(value: Any, op: str) -> DType:
    return (
        dtypes.as_dtype(value, op) if isinstance(value, np.dtype | type | str) else as_tensor(value, op).dtype
    )


class NamespaceInfo:
    """The inspection API of the Array API standard. It lists only the standard's dtypes."""

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return devices.CPU

    def devices(self) -> tuple[str, ...]:
        from nbtensor._runtime.cuda.discovery import count

        return (devices.CPU, *(devices.as_device(f"cuda:{number}", "devices") for number in range(count())))

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        devices.as_device(device or devices.CPU, "default_dtypes")
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        devices.as_device(device or devices.CPU, "dtypes")
        return {dtype.name: dtype for dtype in dtypes.STANDARD if kind is None or isdtype(dtype, kind)}
