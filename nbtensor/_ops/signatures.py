"""Signatures: functions from the kinds of an op's operands to their working dtypes and the result's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType, OperandType

Signature: TypeAlias = Callable[..., Sequence[DType]]


def ufunc_signature(ufunc: Any, *kinds: OperandType) -> Sequence[DType]:
    """Resolve dtypes as NumPy does, but use float32 for small integers, where it would take float16."""
    chosen = ufunc.resolve_dtypes((*kinds, None))
    if any(kind is dtypes.float16 for kind in kinds):
        return chosen
    return [dtypes.computed(dtype) for dtype in chosen]


def floating(*kinds: OperandType) -> Sequence[DType]:
    """The signature of an op that works in, and gives, the operands' common float type."""
    return [dtypes.floating(dtypes.promoted(*kinds))] * (len(kinds) + 1)


def real_floating(*kinds: OperandType) -> Sequence[DType]:
    """The `floating` signature, for an op that is not defined on complex numbers."""
    dtypes.require_real(dtypes.promoted(*kinds), "")
    return floating(*kinds)


def common(*kinds: OperandType) -> Sequence[DType]:
    """The signature of an op that works in, and gives, the operands' common type."""
    return [dtypes.promoted(*kinds)] * (len(kinds) + 1)
