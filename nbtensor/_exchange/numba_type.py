"""Lets a tensor be passed to a user's own `@njit` function, which sees the array that `numpy()` gives.

Numba asks a tensor for its type, and only that imports this module.
"""

from __future__ import annotations

from typing import Any

import numba
from numba.core import boxing, types
from numba.extending import lower_cast, models, register_model, unbox

from nbtensor._base.dtypes import Array


class TensorType(types.Array):  # type: ignore[misc]
    def __init__(self, array: Any) -> None:
        super().__init__(array.dtype, array.ndim, array.layout, not array.mutable, f"Tensor as {array.name}")


register_model(TensorType)(models.ArrayModel)


@lower_cast(TensorType, types.Array)  # type: ignore[untyped-decorator]
@lower_cast(types.Array, TensorType)  # type: ignore[untyped-decorator]
@lower_cast(TensorType, TensorType)  # type: ignore[untyped-decorator]
def _cast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    """For a variable that holds a tensor at one time and an array at another."""
    return value


def type_of(array: Array) -> TensorType:
    return TensorType(numba.typeof(array))


@unbox(TensorType)  # type: ignore[untyped-decorator]
def _unbox(kind: TensorType, tensor: Any, context: Any) -> Any:
    array = context.pyapi.call_method(tensor, "numpy")
    value = boxing.unbox_array(kind, array, context)  # which holds the array from here on
    context.pyapi.decref(array)
    return value
