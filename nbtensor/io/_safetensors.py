"""The safetensors format: an 8-byte header length, a JSON header, and then the arrays' bytes.

It is implemented here because the `safetensors` package can neither write a file one array at a time, nor
memory-map one into NumPy.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.critical_sections import imported
from nbtensor._base.dtypes import Array, DType, float32, uint8
from nbtensor._base.shapes import Shape
from nbtensor._core.state import wrap
from nbtensor.io._source import (
    MAX_AXES,
    Entry,
    RawTensor,
    SourceFile,
    StoredValue,
    checked_shape,
    wrap_loaded,
)
from nbtensor.quant._format import Format
from nbtensor.quant._quantized_tensor import from_parts

METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit, in bytes
DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"} | {
    f"F{n}": f"float{n}" for n in (16, 32, 64)
}
DTYPES |= {f"{name[0].upper()}{n}": f"{name}{n}" for name in ("int", "uint") for n in (8, 16, 32, 64)}
CODES = {name: code for code, name in DTYPES.items()}

# Types that tensors lack, with their widths in bits. They load as quantized tensors, float32 or raw bytes.
NARROW = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
NARROW |= dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"), 8)
QUANTIZED = {"F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}
DECODED = {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": "float4_e2m1fn"}


class StoredArray(NamedTuple):
    """The type code, shape and byte offset of an array in a file."""

    code: str
    shape: Shape
    start: int

    @property
    def dtype(self) -> DType:
        return dtypes.as_dtype(DTYPES.get(self.code, "uint8"), "load")

    @property
    def bits(self) -> int:
        """The number of bits in one value."""
        return NARROW.get(self.code) or 8 * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8


def read_header(source: SourceFile) -> tuple[dict[str, StoredArray], dict[str, str]]:
    """Return the arrays and the metadata, after checking that the arrays exactly fill the file."""
    length = int.from_bytes(source.bytes(0, 8, "the header's length"), "little")
    source.require(8, length, "the header")
    if length > MAX_HEADER_BYTES:
        raise ValueError(f"its header claims {length:,} bytes, which is more than the format allows")
    header = parse_json(source.bytes(8, length, "the header"), "its header")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its header is damaged: the metadata is not all strings")
    arrays, end = (
        {name: _parse_array(name, fields, 8 + length) for name, fields in header.items()},
        8 + length,
    )
    for name, array in sorted(arrays.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        source.require(array.start, array.nbytes, repr(name))
        if array.start != end:
            raise ValueError(f"its header is damaged: {name!r} starts at byte {array.start:,}, not {end:,}")
        end += array.nbytes
    if end != source.size:
        raise ValueError(f"it is damaged: {source.size - end:,} bytes follow the last tensor")
    return arrays, metadata


def parse_json(text: bytes | str, what: str) -> dict[str, Any]:
    """Parse a JSON object, rejecting duplicate keys."""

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


def _parse_array(name: str, fields: Any, base: int) -> StoredArray:
    match fields:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(start), int(stop)]}:
            if code not in DTYPES and code not in NARROW:
                raise ValueError(f"{name!r} has the type {code!r:.40}, which tensors cannot hold")
            array = StoredArray(code, (), base + start)
            # The native format stores a complex tensor with one more axis.
            array = array._replace(shape=checked_shape(sizes, name, array.dtype.itemsize, MAX_AXES + 1))
            if math.prod(array.shape) * array.bits % 8:
                raise ValueError(f"its header is damaged: {name!r} of shape {array.shape} ends within a byte")
            if stop - start != array.nbytes:
                raise ValueError(
                    f"its header is damaged: {name!r} of shape {array.shape} needs {array.nbytes:,} bytes, "
                    f"but has {stop - start:,}"
                )
            return array
    raise ValueError(f"its header is damaged: {name!r} lacks a dtype, a shape or data_offsets")


def entry_for(source: SourceFile, name: str, array: StoredArray) -> Entry:
    """Return a lazy entry for an array in a safetensors file that another library wrote."""
    code, shape = array.code, checked_shape(array.shape, name)
    raw = RawTensor(code, shape, lambda: source.array(array.start, (array.nbytes,), uint8, repr(name)))
    if code in QUANTIZED:
        form = Format.of(QUANTIZED[code], shape, None, None, False, "load")

        def quantized() -> StoredValue:
            return from_parts(
                form, [wrap_loaded(raw.read().reshape(shape)), wrap(np.ones(form.scale_shape, float32))]
            )

        return Entry(shape, float32, quantized, form, raw=raw)
    if code in DECODED:
        stored_as = code.lower(), array.nbytes
        return Entry(shape, float32, lambda: wrap_loaded(_decode(raw)), stored_as=stored_as, raw=raw)
    if array.bits % 8:  # the format does not say how 6-bit values are packed
        shape = (array.nbytes,)
    return Entry(
        shape, array.dtype, lambda: wrap_loaded(raw.read().view(array.dtype).reshape(shape)), raw=raw
    )


def _decode(raw: RawTensor) -> Array:
    codes = raw.read()
    if NARROW[raw.code] == 4:  # the first value is in the low nibble, as PyTorch packs them
        codes = np.stack([codes & 15, codes >> 4], -1)
    return codes.view(getattr(imported("ml_dtypes"), DECODED[raw.code])).astype(float32).reshape(raw.shape)


def write_raw(file: IO[bytes], tensors: Mapping[str, RawTensor], metadata: Mapping[str, str]) -> None:
    """Copy tensors of other safetensors files, one at a time, with their names, types and bytes."""
    layouts = assign_offsets({name: (raw.code, raw.shape) for name, raw in tensors.items()})
    base = file.write(header_for(layouts, metadata))
    for name, raw in tensors.items():
        file.seek(base + layouts[name].start)
        file.write(raw.read().data)


def assign_offsets(arrays: Mapping[str, tuple[str, Shape]]) -> dict[str, StoredArray]:
    """Assign each array its offset after the header. The widest types go first, so that all are aligned."""
    layouts, start = {name: StoredArray(*layout, 0) for name, layout in arrays.items()}, 0
    for name in sorted(layouts, key=lambda name: -layouts[name].bits):
        layouts[name] = layouts[name]._replace(start=start)
        start += layouts[name].nbytes
    return layouts


def header_for(layouts: Mapping[str, StoredArray], metadata: Mapping[str, str]) -> bytes:
    """Return the header with its length prefix, padded so that the arrays start on a cache line."""
    fields = {
        name: {
            "dtype": array.code,
            "shape": array.shape,
            "data_offsets": [array.start, array.start + array.nbytes],
        }
        for name, array in layouts.items()
    }
    text = json.dumps({METADATA: metadata, **fields}, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            "save: the names and plain values take over 100 MB; put long lists of numbers in tensors"
        )
    return len(text).to_bytes(8, "little") + text
