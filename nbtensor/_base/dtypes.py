"""The dtypes that tensors hold, and how they promote. The rules are NumPy 2's."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}  # by item size
SUPPORTED = frozenset({bool_, *SIGNED.values(), uint8, uint16, uint32, uint64, float32, float64})


def as_dtype(dtype: DTypeLike, op: str) -> DType:
    """`dtype` in the machine's byte order, or a TypeError if tensors cannot hold it."""
    native = np.dtype(dtype)
    if not native.isnative:
        native = native.newbyteorder("=")
    if native not in SUPPORTED:
        raise TypeError(
            f"{op}: dtype {native} is not supported; use bool, an integer type, float32 or float64"
        )
    return native


def floating(dtype: DType) -> DType:
    """The narrowest float type that holds `dtype`: what `exp` and its kin compute in."""
    return np.promote_types(dtype, float32)


def averaged(dtype: DType) -> DType:
    """The type of a mean or a norm."""
    return dtype if dtype.kind == "f" else float64


def summed(dtype: DType) -> DType:
    """The type of a sum or a product."""
    return dtype if dtype.kind == "f" else uint64 if dtype.kind == "u" else int64


def promoted(*types: DType | type) -> DType:
    """The common dtype, where the types `int` and `float` stand for Python scalars, which are weak."""
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in types))


def limits(dtype: DType) -> tuple[float, float]:
    """The least and greatest values, which for floats are infinite."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
