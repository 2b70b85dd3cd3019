"""The safetensors container: the header's length in 8 bytes, a header in JSON, and the arrays end to end.

The `safetensors` package neither writes a file array by array, nor maps one into NumPy.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.disturbances import imported
from nbtensor._base.dtypes import Array, DType, float32, uint8
from nbtensor._base.shapes import Shape
from nbtensor._core.state import wrap
from nbtensor.io._source import MAX_AXES, Entry, Raw, Source, Value, checked_shape, tensor_over
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import made

METADATA = "__metadata__"
LONGEST_HEADER = 100_000_000  # as the format has it
DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"F{n}": f"float{n}" for n in (16, 32, 64)
}
DTYPES |= {f"{name[0].upper()}{n}": f"{name}{n}" for name in ("int", "uint") for n in (8, 16, 32, 64)}
CODES = {name: code for code, name in DTYPES.items()}

# Types that tensors lack, with their bits. They become quantized tensors, or float32, or else stay bytes.
NARROW = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
NARROW |= dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"), 8)
QUANTIZED = {"F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}
DECODED = {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": "float4_e2m1fn"}


class Stored(NamedTuple):
    """An array in the file, from byte `start` on."""

    code: str
    shape: Shape
    start: int

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(DTYPES.get(self.code, "uint8"), "load")

    @property
    def bits(self) -> int:
        """Of one value."""
        return NARROW.get(self.code) or 8 * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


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
            if code not in DTYPES and code not in NARROW:
                raise ValueError(f"{name!r} has the type {code!r:.40}, which tensors cannot hold")
            array = Stored(code, (), base + start)
            # Our files give a complex tensor one more axis.
            array = array._replace(shape=checked_shape(sizes, name, array.dtype.itemsize, MAX_AXES + 1))
            if math.prod(array.shape) * array.bits % 8:
                raise ValueError(f"its header is damaged: {name!r} of shape {array.shape} ends within a byte")
            if stop - start != array.nbytes:
                raise ValueError(
                    f"its header is damaged: {name!r} of shape {array.shape} needs {array.nbytes:,} bytes, "
                    f"but has {stop - start:,}"
                )
            return array
    raise ValueError(f"its header is damaged: {name!r} lacks a type, a shape or a place")


def entry_for(source: Source, name: str, array: Stored) -> Entry:
    """Of another library's file."""
    code, shape = array.code, checked_shape(array.shape, name)
    raw = Raw(code, shape, lambda: source.array(array.start, (array.nbytes,), uint8, repr(name)))
    if code in QUANTIZED:
        form = Format.of(QUANTIZED[code], shape, None, None, False, "load")

        def quantized() -> Value:
            return made(
                form, [tensor_over(raw.read().reshape(shape)), wrap(np.ones(form.scale_shape, float32))]
            )

        return Entry(shape, float32, quantized, form, raw=raw)
    if code in DECODED:
        stored_as = code.lower(), array.nbytes
        return Entry(shape, float32, lambda: tensor_over(_decoded(raw)), stored_as=stored_as, raw=raw)
    if array.bits % 8:  # the format does not say how 6-bit values are packed
        shape = (array.nbytes,)
    return Entry(
        shape, array.dtype, lambda: tensor_over(raw.read().view(array.dtype).reshape(shape)), raw=raw
    )


def _decoded(raw: Raw) -> Array:
    codes = raw.read()
    if NARROW[raw.code] == 4:  # the first of two is in the low half, as PyTorch packs them
        codes = np.stack([codes & 15, codes >> 4], -1)
    return codes.view(getattr(imported("ml_dtypes"), DECODED[raw.code])).astype(float32).reshape(raw.shape)


def write_raw(file: IO[bytes], tensors: Mapping[str, Raw], metadata: Mapping[str, str]) -> None:
    """Copy tensors of other safetensors files, one at a time, with their names, types and bytes."""
    places = laid_out({name: (raw.code, raw.shape) for name, raw in tensors.items()})
    base = file.write(header_for(places, metadata))
    for name, raw in tensors.items():
        file.seek(base + places[name].start)
        file.write(raw.read().data)


def laid_out(arrays: Mapping[str, tuple[str, Shape]]) -> dict[str, Stored]:
    """Places after the header, for type codes and shapes. The widest go first, so that all are aligned."""
    places, start = {name: Stored(*layout, 0) for name, layout in arrays.items()}, 0
    for name in sorted(places, key=lambda name: -places[name].bits):
        places[name] = places[name]._replace(start=start)
        start += places[name].nbytes
    return places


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
