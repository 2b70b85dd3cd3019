"""GGUF's metadata, as Python values whose types preserve the types in the file.

A number is a NumPy scalar, and an array is a NumPy vector, a list of strings, or a tuple of arrays. The
`gguf` package cannot write an empty array and loses the types in a nested one, so this module serializes them
itself.
"""

from __future__ import annotations

import base64
import contextlib
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtensor._base.dtypes import Array, float32
from nbtensor._tensor import Tensor
from nbtensor.io._source import Cursor, SourceBuffer

STRING, ARRAY = 8, 9
CODES = {"uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "uint32": 4, "int32": 5, "float32": 6, "bool": 7}
CODES |= {"uint64": 10, "int64": 11, "float64": 12}
NUMBERS = {code: np.dtype(name) for name, code in CODES.items()}
ARCHITECTURE, ALIGNMENT = "general.architecture", "general.alignment"
FILE_TYPE, QUANTIZATION_VERSION = "general.file_type", "general.quantization_version"
SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
PACKED_KEY = "nbtensor.gguf"  # a key in safetensors metadata, which holds only strings


class HeaderReader(Cursor):
    """Reads the strings and the typed values of a GGUF header."""

    def text(self, errors: str = "surrogateescape") -> str:
        """Read a string. By default, bytes that are not UTF-8 are preserved, as some tokens need."""
        if (length := self.count(1)) > 1 << 26:
            raise ValueError(f"its header is damaged: it claims a string of {length:,} bytes")
        return self.read(length).decode(errors=errors)

    def pairs(self) -> dict[str, Any]:
        """Read the number of key-value pairs, and then each pair's key, type and value."""
        return {self.text(): self._value(self.number("I")) for _ in range(self.count(13))}

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self.text()
        if kind != ARRAY:
            return self._numbers(kind, 1)[0]
        element = self.number("I")
        if element not in (STRING, ARRAY):
            return self._numbers(element, self.number("Q"))
        items = [self._value(element) for _ in range(self.count(8))]
        return items if element == STRING else tuple(items)

    def _numbers(self, kind: int, count: int) -> Array:
        if kind not in NUMBERS:
            raise ValueError(f"its header is damaged: it has a value of the unknown type {kind}")
        return np.frombuffer(self.read(count * NUMBERS[kind].itemsize), NUMBERS[kind]).copy()


def serialize(metadata: Mapping[str, Any]) -> bytes:
    """Serialize the key-value pairs as in a file, without their count."""
    pieces = []
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of GGUF's metadata are strings, not {key!r:.60}")
        try:
            kind, data = _serialize_value(value)
        except (TypeError, ValueError, OverflowError, RecursionError):
            raise TypeError(
                f"GGUF cannot hold the metadata {key!r}, which is {value!r:.60}; it takes strings, real "
                "numbers and bools, and lists of one such kind"
            ) from None
        pieces += [_serialize_value(key)[1], struct.pack("<I", kind), data]
    return b"".join(pieces)


def _serialize_value(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str):
        data = value.encode(errors="surrogateescape")
        return STRING, struct.pack("<Q", len(data)) + data
    if isinstance(value, np.ndarray) and value.dtype.kind in "UT":
        return _serialize_value(value.tolist())
    if isinstance(value, list | tuple) and not (
        value and isinstance(value[0], int | float | np.number | np.bool)
    ):
        items = [_serialize_value(item) for item in value]
        (element,) = {kind for kind, _ in items} or {STRING if isinstance(value, list) else ARRAY}
        return ARRAY, struct.pack("<IQ", element, len(items)) + b"".join(data for _, data in items)
    numbers = _as_typed_array(value)
    if numbers.ndim > 1:
        return _serialize_value(tuple(numbers))
    if (kind := CODES.get(numbers.dtype.name)) is None:
        raise TypeError
    data = numbers.astype(NUMBERS[kind]).tobytes()
    return (ARRAY, struct.pack("<IQ", kind, numbers.size) + data) if numbers.ndim else (kind, data)


def _as_typed_array(value: Any) -> Array:
    """Convert `value` to an array. Python numbers get llama.cpp's types: uint32, int32 in lists, float32."""
    numbers = np.asarray(value)
    if isinstance(value[0] if isinstance(value, list | tuple) else value, np.generic | np.ndarray | Tensor):
        return numbers
    if numbers.dtype.kind == "f":
        # NumPy chose floats because an integer overflows int64
        if numbers.ndim and all(isinstance(x, int) for x in value):
            return np.array(value, np.uint64) if min(value) >= 0 else numbers.astype(object)
        return numbers.astype(float32)
    narrow = (np.int32,) if numbers.ndim else (np.uint32, np.int32)
    fitting = (
        kind for kind in narrow if numbers.dtype.kind == "i" and (numbers.astype(kind) == numbers).all()
    )
    return numbers.astype(next(fitting, numbers.dtype))


def as_texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Encode metadata for safetensors: each scalar as text, and an exact copy of it all in `PACKED_KEY`."""
    texts = {
        _valid_utf8(key): _valid_utf8(value) if isinstance(value, str) else str(value.item())
        for key, value in metadata.items()
        if isinstance(value, str | np.generic)
    }
    return texts | {
        PACKED_KEY: base64.b64encode(struct.pack("<Q", len(metadata)) + serialize(metadata)).decode()
    }


def from_texts(texts: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `as_texts`. Keys that another program has added remain strings."""
    if PACKED_KEY not in texts:
        return dict(texts)
    try:
        with contextlib.ExitStack() as stack:
            exact = HeaderReader(SourceBuffer(base64.b64decode(texts[PACKED_KEY]), stack), 0, "it").pairs()
    except (TypeError, ValueError, RecursionError):
        raise ValueError(f"the GGUF metadata under {PACKED_KEY!r} is damaged") from None
    known = {PACKED_KEY, *map(_valid_utf8, exact)}
    return exact | {key: text for key, text in texts.items() if key not in known}


def _valid_utf8(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")
