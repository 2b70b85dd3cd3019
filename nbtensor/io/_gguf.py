"""GGUF files. The `gguf` package knows the types, and decodes those that we have no scheme for.

Its own reader trusts the counts in a header, so the header is walked here.
"""

from __future__ import annotations

import functools
import importlib
import math
import re
import struct
from typing import Any

import numpy as np

from nbtensor._base import dtypes
from nbtensor._base.dtypes import Array, float32, uint8
from nbtensor._base.quiet import quiet
from nbtensor._base.shapes import Shape
from nbtensor._kernels.schemes import SCHEMES
from nbtensor._runtime import buffer_pool
from nbtensor._tensor import Tensor
from nbtensor.io._source import MAX_AXES, Contents, Cursor, Entry, Source, checked_shape, tensor_over
from nbtensor.quant._format import Format
from nbtensor.quant._gguf_blocks import from_gguf

MAGIC = b"GGUF"
PLAIN = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
PLAIN |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
STRING, ARRAY = 8, 9  # types of value in the metadata
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
SPLIT_KEYS = NUMBER_KEY, COUNT_KEY, TOTAL_KEY = "split.no", "split.count", "split.tensors.count"
SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


def contents(source: Source) -> Contents:
    """Any shard of a split model stands for the whole."""
    entries, metadata = _one_file(source)
    count, names = metadata.get(COUNT_KEY), []
    if type(count) is int and count > 1:
        if not (parts := SHARD.fullmatch(source.path.name)):
            raise ValueError(
                f"it is one of {count} shards, and the others cannot be found from its name; "
                f"name them as in 'model-00001-of-{count:05}.gguf'"
            )
        total, entries, metadata = metadata.get(TOTAL_KEY), {}, {}
        for number in range(count):
            names.append(f"{parts[1]}-{number + 1:05}-of-{count:05}{parts[2]}")
            with source.shard(names[-1]) as shard:
                found, own = _one_file(shard)
                if [own.get(key) for key in SPLIT_KEYS] != [
                    number,
                    count,
                    total,
                ] or found.keys() & entries.keys():
                    raise ValueError(f"the header is not that of shard {number + 1} of this model")
            entries |= found
            metadata = own | metadata
        if total not in (None, len(entries)):
            raise ValueError(
                f"it is damaged: its shards should have {total} tensors, and have {len(entries)}"
            )
    texts = {
        key: str(value) for key, value in metadata.items() if value is not None and key not in SPLIT_KEYS
    }
    return Contents("GGUF", entries, texts, [source.path.parent / name for name in names])


def _one_file(source: Source) -> tuple[dict[str, Entry], dict[str, Any]]:
    try:
        gguf = importlib.import_module("gguf")
    except ImportError:
        raise ImportError("reading GGUF needs the gguf package: run `pip install 'nbtensor[gguf]'`") from None
    header = _Header(source, 0, "the header")
    if header.taken(len(MAGIC)) != MAGIC:
        raise ValueError("it is not GGUF")
    version = header.number("I")
    if version in (2 << 24, 3 << 24):
        raise ValueError("it is big-endian GGUF, which is not read; use the little-endian file of the model")
    if version not in (2, 3):
        raise ValueError(f"it has GGUF version {version}; only versions 2 and 3 are read")
    tensors, pairs = header.count(24), header.count(13)
    metadata = {header.text(): header.value(header.number("I")) for _ in range(pairs)}
    listed = []
    for _ in range(tensors):
        name, sizes = (
            header.text(),
            [header.number("Q") for _ in range(min(header.number("I"), MAX_AXES + 1))],
        )
        listed.append((name, checked_shape(sizes[::-1], name), header.number("I"), header.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its header is damaged: the alignment is {alignment!r:.40}")
    base = header.place + -header.place % alignment
    entries = {name: _entry(source, gguf, name, shape, code, base + at) for name, shape, code, at in listed}
    if len(entries) < len(listed):
        raise ValueError("its header is damaged: a name is repeated")
    source.require(0, sum(entry.nbytes for entry in entries.values()), "its tensors")
    return entries, metadata


def _entry(source: Source, gguf: Any, name: str, shape: Shape, code: int, start: int) -> Entry:
    if code not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{name!r} has the unknown GGUF type {code}; a newer gguf package may know it")
    kind, (block, size) = gguf.GGMLQuantizationType(code), gguf.GGML_QUANT_SIZES[code]
    if (shape or (1,))[-1] % block:
        raise ValueError(f"its header is damaged: {name!r} of shape {shape} is not whole blocks of {block}")
    nbytes = math.prod(shape) // block * size
    source.require(start, nbytes, repr(name))
    if kind.name in PLAIN:
        dtype = dtypes.as_dtype(PLAIN[kind.name], "load")
        return Entry(shape, dtype, lambda: tensor_over(source.array(start, shape, dtype, repr(name))))

    def data() -> Array:
        return source.array(start, (*shape[:-1], shape[-1] // block * size), uint8, repr(name))

    for scheme in (scheme for scheme in SCHEMES.values() if scheme.gguf_type == code):
        form = Format.of(scheme.name, shape, -1, None, False, "load")
        return Entry(shape, float32, functools.partial(lambda form: from_gguf(data(), form), form), form)

    def decoded() -> Tensor:
        try:
            return tensor_over(
                buffer_pool.reclaiming(quiet().run, gguf.quants.dequantize, data(), kind)
                if nbytes
                else np.empty(shape, float32)
            )
        except NotImplementedError:
            raise ValueError(
                f"{name!r} has the GGUF type {kind.name}, which the gguf package cannot decode"
            ) from None

    return Entry(shape, float32, decoded, stored_as=(kind.name.lower(), nbytes))


class _Header(Cursor):
    def text(self) -> str:
        if (length := self.count(1)) > 1 << 26:
            raise ValueError(f"its header is damaged: it claims a string of {length:,} bytes")
        return self.taken(length).decode(errors="replace")

    def value(self, kind: int) -> Any:
        """An array is passed over, and gives None."""
        if kind in NUMBERS or kind == STRING:
            return self.text() if kind == STRING else self.number(NUMBERS[kind])
        if kind != ARRAY:
            raise ValueError(f"its header is damaged: it has a value of the unknown type {kind}")
        if (element := self.number("I")) in NUMBERS:
            return self.skip(self.number("Q") * struct.calcsize(f"<{NUMBERS[element]}"))
        for _ in range(self.count(8)):
            self.value(element)
        return None
