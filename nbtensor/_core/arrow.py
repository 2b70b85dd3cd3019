"""Converting Arrow's arrays to NumPy's. pyarrow reads the capsules, and keeps the memory alive."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from nbtensor._base.critical_sections import imported
from nbtensor._base.dtypes import Array

_TENSOR_TYPE = "arrow.fixed_shape_tensor"


def library(op: str) -> Any:
    try:
        return imported("pyarrow")
    except ImportError as error:
        raise ImportError(f"{op}: the Arrow protocol needs pyarrow; pip install 'nbtensor[arrow]'") from error


def is_producer(value: Any) -> bool:
    return hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")


def as_array(value: Any, op: str) -> tuple[Array, bool]:
    """The values, and whether their memory may be the producer's.

    A producer's own `__array__` comes first. It needs no pyarrow, and knows what its nulls and tables mean.
    """
    if not hasattr(value, "__array__") or _converts_badly(value):
        return _joined(library(op), _column(value, op), op)
    if (array := np.asarray(value)).dtype.kind not in "OUS":
        return array.view(), True
    try:
        column = _column(value, op)
    except (ImportError, NotImplementedError, TypeError, ValueError):  # so Arrow cannot do better
        return array, True
    return _joined(library(op), column, op)


def _converts_badly(value: Any) -> bool:
    """Whether it is pyarrow's, and `__array__` would make an object of each row, or fill in nulls."""
    pa = sys.modules.get("pyarrow")
    if pa is None or not isinstance(value, pa.Array | pa.ChunkedArray):
        return False
    if isinstance(value, pa.ChunkedArray) and pa.types.is_dictionary(value.type):
        return bool(value.null_count)
    return pa.types.is_fixed_size_list(getattr(value.type, "storage_type", value.type))


def _column(value: Any, op: str) -> Any:
    pa = library(op)
    return pa.chunked_array([pa.array(value)] if hasattr(value, "__arrow_c_array__") else value)


def _joined(pa: Any, column: Any, op: str) -> tuple[Array, bool]:
    chunks = [chunk for chunk in column.chunks if len(chunk)] or [pa.nulls(0, column.type)]
    parts = [_values(pa, chunk, op) for chunk in chunks]
    if len(parts) > 1 or parts[0].dtype.kind == "b":  # bits have been unpacked
        return np.concatenate(parts), False
    return parts[0], True


def _values(pa: Any, chunk: Any, op: str) -> Array:
    kind, types = chunk.type, pa.types
    if chunk.null_count:
        raise TypeError(f"{op}: the Arrow array of {kind} has nulls; use fill_null or drop_null first")
    if getattr(kind, "extension_name", None) == _TENSOR_TYPE:
        if kind.permutation and kind.permutation != sorted(kind.permutation):  # writers differ on its meaning
            raise TypeError(
                f"{op}: Arrow's tensors must be in C order; pass the array's storage, and reshape"
            )
        return _values(pa, chunk.storage, op).reshape(len(chunk), *kind.shape)
    if types.is_fixed_size_list(kind):
        items = _values(pa, chunk.flatten(), op)
        return items.reshape(len(chunk), kind.list_size, *items.shape[1:])
    if types.is_dictionary(kind):
        return _values(pa, chunk.dictionary_decode(), op)
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return chunk.to_numpy(zero_copy_only=False)
    if types.is_list(kind) or types.is_large_list(kind):
        raise TypeError(
            f"{op}: the rows of Arrow's {kind} may differ in length; cast it to a fixed-size list"
        )
    raise TypeError(f"{op}: Arrow's {kind} is not supported; use numbers, bools, or fixed-size lists of them")
