"""The safetensors container: the header's length in 8 bytes, a header in JSON, and the arrays end to end.

The `safetensors` package neither writes a file array by array, nor maps one into NumPy.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import DType, float32
from nbtensor._base.shapes import Shape
from nbtensor._core.state import wrap
from nbtensor._tensor import Tensor
from nbtensor.io._source import Entry, Source, checked_shape, tensor_over
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import made

METADATA = "__metadata__"
LONGEST_HEADER = 100_000_000  # as the format has it
DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"F{n}": f"float{n}" for n in (16, 32, 64)
}
DTYPES |= {f"{name[0].upper()}{n}": f"{name}{n}" for name in ("int", "uint") for n in (8, 16, 32, 64)}
DTYPES["F8_E8M0"] = "uint8"  # exponents of two, as "mxfp4" keeps them
FLOAT8 = {"F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}


class Stored(NamedTuple):
    """An array in the file, from byte `start` on."""

    code: str
    shape: Shape
    start: int

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(DTYPES.get(self.code, "uint8"), "load")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(source: Source) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays, which are known to cover the rest of the file exactly, and the metadata."""
    length = int.from_bytes(source.bytes(0, 8, "the header's length"), "little")
    source.require(8, length, "the header")
    if length > LONGEST_HEADER:
        raise ValueError(f"its header claims {length:,} bytes, which is more than the format allows")
    header = parsed(source.bytes(8, length, "the header"), "its header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its header is damaged: the metadata is not all text")
    arrays, end = {name: _stored(name, fields, 8 + length) for name, fields in header.items()}, 8 + length
    for name, array in sorted(arrays.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        source.require(array.start, array.nbytes, repr(name))
        if array.start != end:
            raise ValueError(f"its header is damaged: {name!r} starts at byte {array.start:,}, not {end:,}")
        end += array.nbytes
    if end != source.size:
        raise ValueError(f"it is damaged: {source.size - end:,} bytes follow the last tensor")
    return arrays, metadata


def parsed(text: bytes | str, what: str) -> dict[str, Any]:
    """A JSON object."""

    def distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("a name is repeated")
        return found

    try:
        found = json.loads(text, object_pairs_hook=distinct)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{what} is damaged: it is not a JSON object")
    return found


def _stored(name: str, fields: Any, base: int) -> Stored:
    match fields:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(start), int(stop)]}:
            if code not in DTYPES and code not in FLOAT8:
                raise ValueError(f"{name!r} has the type {code!r:.40}, which tensors cannot hold")
            array = Stored(code, checked_shape(sizes, name), base + start)
            if stop - start != array.nbytes:
                raise ValueError(
                    f"its header is damaged: {name!r} of shape {array.shape} needs {array.nbytes:,} bytes, "
                    f"but has {stop - start:,}"
                )
            return array
    raise ValueError(f"its header is damaged: {name!r} lacks a type, a shape or a place")


def entry_for(source: Source, name: str, array: Stored) -> Entry:
    """Of another library's file. float8 becomes a quantized tensor of scale 1."""

    def read() -> Tensor:
        return tensor_over(source.array(array.start, array.shape, array.dtype, repr(name)))

    if array.code not in FLOAT8:
        return Entry(array.shape, array.dtype, read)
    form = Format.of(FLOAT8[array.code], array.shape, None, None, False, "load")
    return Entry(
        array.shape, float32, lambda: made(form, [read(), wrap(np.ones(form.scale_shape, float32))]), form
    )


def laid_out(arrays: Mapping[str, tuple[Shape, DType]]) -> dict[str, Stored]:
    """Places after the header. The widest types go first, so that every array is aligned."""
    codes, places, start = {name: code for code, name in reversed(DTYPES.items())}, {}, 0
    for name, (shape, dtype) in sorted(arrays.items(), key=lambda item: -item[1][1].itemsize):
        places[name] = Stored(codes[dtype.name], shape, start)
        start += places[name].nbytes
    return {name: places[name] for name in arrays}


def header_for(places: Mapping[str, Stored], metadata: Mapping[str, str]) -> bytes:
    """With its length, and padded so that the arrays start on a cache line."""
    fields = {
        name: {
            "dtype": array.code,
            "shape": array.shape,
            "data_offsets": [array.start, array.start + array.nbytes],
        }
        for name, array in places.items()
    }
    text = json.dumps({METADATA: metadata, **fields}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > LONGEST_HEADER:
        raise ValueError(
            "save: the names and plain values take over 100 MB; put long lists of numbers in tensors"
        )
    return len(text).to_bytes(8, "little") + text
