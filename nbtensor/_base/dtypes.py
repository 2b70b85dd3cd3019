"""The dtypes that tensors hold, and how they promote. The rules are NumPy 2's.

bfloat16 promotes as float16 does, and the two together give float32. It comes from ml_dtypes, which is
slow to import, so that waits until it is asked for. NumPy gives it the kind "V".
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nbtensor._base.critical_sections import imported

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
# A dtype, or one of the types in WEAK for a Python number, which takes its precision from the other operands.
OperandType: TypeAlias = DType | type

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

WEAK = (int, float, complex)
SIGNED = {1: int8, 2: int16, 4: int32, 8: int64}  # by item size
STANDARD = (bool_, *SIGNED.values(), uint8, uint16, uint32, uint64, float32, float64, complex64, complex128)
_NATIVE = {dtype: dtype for dtype in (*STANDARD, float16)}


@functools.cache
def bfloat16() -> DType:
    return np.dtype(imported("ml_dtypes").bfloat16)


def as_dtype(dtype: DTypeLike, op: str) -> DType:
    """`dtype` in the machine's byte order, or a TypeError if tensors cannot hold it."""
    if isinstance(dtype, np.dtype) and (known := _NATIVE.get(dtype)) is not None:
        return known
    given = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    if not given.isnative:
        given = given.newbyteorder("=")
    if given not in _NATIVE and given.name != "bfloat16":
        raise TypeError(f"{op}: dtype {given} is not supported; use a bool, integer, float or complex type")
    return _NATIVE.get(given, given)


def is_float(dtype: DType) -> bool:
    """Whether `dtype` is a real float type."""
    return dtype.kind in "fV"


def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is a float or complex type. Only those have gradients."""
    return dtype.kind in "fVc"


def real_of(dtype: DType) -> DType:
    """The type of the real part."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind in "fV"


def require_real(dtype: DType, op: str) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{op}: not defined for {dtype}; take abs, real or imag first")


def computed(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return float32 if is_half(dtype) else dtype


def floating(dtype: DType) -> DType:
    """The result type of functions such as `exp`. Integers get float32 if it holds them, or else float64."""
    return dtype if dtype.kind in "fVc" else np.promote_types(dtype, float32)


def averaged(dtype: DType) -> DType:
    """The type of a mean."""
    return dtype if dtype.kind in "fVc" else float64


def summed(dtype: DType) -> DType:
    """The type of a sum or a product."""
    return dtype if dtype.kind in "fVc" else uint64 if dtype.kind == "u" else int64


def resolved(rule: Callable[..., Sequence[DType]], kinds: Sequence[OperandType]) -> Sequence[DType]:
    """Apply a promotion `rule` of NumPy's to `kinds`, which may include bfloat16."""
    bfloats = [kind for kind in kinds if isinstance(kind, np.dtype) and kind.kind == "V"]
    if not bfloats:
        return rule(*kinds)
    stand_in = float32 if any(kind is float16 for kind in kinds) else float16
    chosen = rule(*(stand_in if kind is bfloats[0] else kind for kind in kinds))
    return [bfloats[0] if dtype == float16 else dtype for dtype in chosen]


def promoted(*kinds: OperandType) -> DType:
    """The dtype that all of `kinds` promote to."""
    return resolved(
        lambda *kinds: [np.result_type(*(k() if isinstance(k, type) else k for k in kinds))], kinds
    )[0]


@functools.cache
def same_kind(source: DType, target: DType) -> bool:
    """Whether a result of `source` may be stored in `target` without being asked to cast."""
    return np.can_cast(computed(source), computed(target), "same_kind")


def limits(dtype: DType) -> tuple[float, float]:
    """The least and greatest values, which for floats are infinite."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
